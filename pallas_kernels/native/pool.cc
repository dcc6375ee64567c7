// A pool for calls that last microseconds, on cores that it does not own.
//
// A caller posts a job and works on it too. It waits only for tasks that a worker has already started, so a worker
// that is asleep or descheduled costs its share of the speed and nothing more. Waiting threads spin briefly, offering
// their core to any other thread as they do, and then sleep.

#include "pallas_kernels/native/pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pallas_kernels {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr microseconds kYieldAfter{10};
constexpr microseconds kWorkerSleepsAfter{300};  // longer than the gaps between the calls of one step
constexpr microseconds kCallerSleepsAfter{200};
constexpr microseconds kCrowdLasts{20'000};
constexpr int kMaxJobs = 8;

// XLA flushes subnormals on some of its threads. A result must not depend on which thread computed it.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(mode()) {
    if ((saved_ & kFlush) != kFlush) set_mode(saved_ | kFlush);
  }
  ~FlushSubnormals() {
    if ((saved_ & kFlush) != kFlush) set_mode(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "the CPU kernels are written for x86-64 and AArch64"
#endif
  const uint64_t saved_;
};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("yield");
#endif
}

// Where threads wait for a condition on atomics. Whoever makes it true then calls `wake`.
class Waiters {
 public:
  template <class Ready> void wait(microseconds patience, Ready ready) {
    if (ready()) return;
    const auto start = Clock::now();
    for (auto waited = Clock::duration::zero(); waited < patience; waited = Clock::now() - start) {
      if (waited > kYieldAfter) std::this_thread::yield();
      for (int i = 0; i < 16; ++i) {
        if (ready()) return;
        relax();
      }
    }
    std::unique_lock lock(mutex_);
    do {
      asleep_ = true;
      if (ready()) return;
      woken_.wait(lock);
    } while (!ready());
  }

  void wake() {
    if (!asleep_ || !asleep_.exchange(false)) return;
    { std::lock_guard lock(mutex_); }
    woken_.notify_all();
  }

 private:
  alignas(64) std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

struct alignas(64) Job {
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::atomic<bool> taken{false};  // by a caller
  std::atomic<bool> open{false};   // to workers
  std::atomic<int> visitors{0};    // workers that may be reading the fields below
  int width;
  void (*task)(const void*, int64_t);
  const void* context;
  Run runs[kMaxThreads];

  void work(int home) {
    for (int i = 0; i < width; ++i) {
      Run& run = runs[(home + i) % width];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t index = run.next.fetch_add(1, std::memory_order_relaxed);
        if (index < run.end) task(context, index);
      }
    }
  }
};

class Pool {
 public:
  std::atomic<int> threads{1};

  void run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    const int all = threads, callers = recent_callers(++callers_);
    const int width = std::min<int64_t>(count, all / callers);
    Job* job = width > 1 ? take_job() : nullptr;
    if (job == nullptr) {
      for (int64_t i = 0; i < count; ++i) task(context, i);
    } else {
      if (started_ < all - 1) start_workers(all - 1);
      job->width = width, job->task = task, job->context = context;
      for (int i = 0; i < width; ++i) {
        job->runs[i].next.store(count * i / width, std::memory_order_relaxed);
        job->runs[i].end = count * (i + 1) / width;
      }
      if (wanted_ != all - callers) wanted_ = all - callers, benched_.wake();
      job->open = true;
      ++posted_;
      idle_.wake();
      job->work(0);
      job->open = false;
      finishing_.wait(kCallerSleepsAfter, [&] { return job->visitors == 0; });
      job->taken = false;
    }
    --callers_;
  }

 private:
  // Simulated devices and other engines call at the same time. They keep their cores between calls too.
  int recent_callers(int now_inside) {
    if (now_inside == 1 && crowd_ == 1) return 1;
    const auto now = Clock::now();
    if (now_inside >= crowd_ || now > crowd_ends_.load()) crowd_ = now_inside, crowd_ends_ = now + kCrowdLasts;
    return crowd_;
  }

  Job* take_job() {
    for (Job& job : jobs_) {
      if (!job.taken.exchange(true)) return &job;
    }
    return nullptr;
  }

  void start_workers(int count) {
    std::lock_guard lock(starting_);
    try {
      for (; started_ < count; ++started_) std::thread(&Pool::serve, this, started_ + 1).detach();
    } catch (const std::system_error&) {
      threads = started_ + 1;  // the system allows no more
    }
  }

  void serve(int rank) {
#if defined(__linux__)
    pthread_setname_np(pthread_self(), "pallas_kernels");
#endif
    const FlushSubnormals flush;
    for (;;) {
      benched_.wait(microseconds(0), [&] { return rank <= wanted_; });
      const uint64_t seen = posted_;
      for (int i = 0; i < kMaxJobs; ++i) {
        Job& job = jobs_[(rank - 1 + i) % kMaxJobs];
        if (!job.open) continue;
        ++job.visitors;
        if (job.open) job.work(rank);
        if (--job.visitors == 0) finishing_.wake();
      }
      idle_.wait(kWorkerSleepsAfter, [&] { return posted_ != seen; });
    }
  }

  alignas(64) std::atomic<uint64_t> posted_{0};
  std::atomic<int> wanted_{0};  // workers of a higher rank stay asleep
  alignas(64) std::atomic<int> callers_{0};
  std::atomic<int> crowd_{1}, started_{0};
  std::atomic<Clock::time_point> crowd_ends_{};
  std::mutex starting_;
  Waiters idle_, benched_, finishing_;
  Job jobs_[kMaxJobs];
};

Pool* pool = new Pool;  // never destroyed: its workers outlive `main`

// A forked child has none of the workers, and any lock or job may have been held by one.
void restart_in_child() {
  const int threads = pool->threads;
  pool = new Pool;
  pool->threads = threads;
}

[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, restart_in_child);

}  // namespace

void set_thread_count(int count) { pool->threads = std::clamp(count, 1, kMaxThreads); }

int thread_count() { return pool->threads; }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) noexcept {
  const FlushSubnormals flush;
  pool->run(count, task, context);
}

float* scratch(int64_t floats) {
  struct alignas(64) Line { float values[16]; };
  thread_local std::vector<Line> lines;
  if (lines.size() <= size_t(floats / 16)) lines.resize(floats / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace pallas_kernels
