// The threads that kernels run on.
#pragma once

#include <cstdint>

namespace pallas_kernels {

constexpr int kMaxThreads = 64;

// Counts the calling thread. It may be changed at any time, and never changes a result.
void set_thread_count(int count);
int thread_count();

// Runs `task(context, i)` for each i below `count`, with subnormal floats flushed to zero, and waits for them all.
// Each thread starts on its own run of consecutive tasks, then takes from the others'. Any thread may call this.
// A task must not throw, since other threads would go on using `context`.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) noexcept;

template <class Task> static void parallel_for(int64_t count, const Task& task) {
  run_tasks(count, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// This thread's working memory, aligned to a cache line and valid until the next call.
float* scratch(int64_t floats);

}  // namespace pallas_kernels
