// Keyed sampling and the softmax normalizer.
//
// Grid: one task per row. A cut-off is found by the reference's bisection, but each pass drops the chunks of 16 logits
// that have fallen wholly below the floor. Noise is hashed 16 tokens at a time, and its logarithms are taken only for
// the few tokens that could lead.
// Order: token i is summed in lane i % 16, and a dropped chunk would have added zeros.
#pragma once

#include "pallas_kernels/native/pool.h"
#include "pallas_kernels/native/simd.h"

namespace pallas_kernels {
namespace {

// A row of logits in chunks of 16, the last one filled up with -inf.
class Logits {
 public:
  const int64_t chunks;

  Logits(const float* row, int64_t size) : chunks(ceil_div(size, kLanes)), row_(row), whole_(size / kLanes) {
    store(last_, load_first(row + whole_ * kLanes, size % kLanes, -kInfinity));
  }

  INLINE const float* at(int64_t chunk) const { return chunk < whole_ ? row_ + chunk * kLanes : last_; }
  INLINE Vec operator[](int64_t chunk) const { return load(at(chunk)); }

  // The highest logit, or NaN if there is one.
  float peak() const {
    Vec peaks = splat(-kInfinity);
    Bits broken = splat_bits(0);
    for (int64_t i = 0; i < chunks; ++i) peaks = max(peaks, (*this)[i]), broken = broken | is_nan((*this)[i]);
    return any(broken) ? __builtin_nanf("") : max_of(peaks);
  }

  int32_t find(float peak) const {
    int64_t chunk = 0, lane = 0;
    while (!any((*this)[chunk] >= splat(peak))) ++chunk;
    while (at(chunk)[lane] < peak) ++lane;
    return chunk * kLanes + lane;
  }

 private:
  const float* row_;
  const int64_t whole_;
  float last_[kLanes];
};

// The tokens still in the draw: those at or above `floor`, all of which lie in the chunks listed in `live`.
class Candidates {
 public:
  float floor = -__FLT_MAX__;

  Candidates(const Logits& logits, float peak, float temperature)
      : logits_(logits), peak_(peak), temperature_(temperature), count_(logits.chunks) {
    masses_ = scratch(count_ * (kLanes + 2));
    live_ = reinterpret_cast<int32_t*>(masses_ + count_ * kLanes), spare_ = live_ + count_;
    for (int64_t i = 0; i < count_; ++i) live_[i] = i;
  }

  // Computes the masses, and drops the tokens whose mass is below `min_p`.
  void weigh(float min_p) {
    const Vec peak = splat(peak_), temperature = splat(temperature_), least = splat(floor);
    Vec lowest = peak;
    int64_t kept_chunks = 0;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t chunk = live_[i];
      const Vec logits = logits_[chunk], mass = exp((logits - peak) / temperature);
      const Bits kept = (mass >= splat(min_p)) & (logits >= least);
      store(masses_ + chunk * kLanes, mass);
      lowest = min(lowest, select(kept, logits, peak));
      live_[kept_chunks] = chunk;
      kept_chunks += any(kept);
    }
    floor = min_of(lowest), count_ = kept_chunks;
  }

  void keep_top_k(int32_t k) {
    Vec lowest = splat(peak_);
    for (int64_t i = 0; i < count_; ++i) {
      lowest = min(lowest, select(logits_[i] >= splat(floor), logits_[i], lowest));
    }
    floor = min_of(lowest);
    raise_floor(k, [](int64_t) { return splat(1); });
  }

  void keep_top_p(float top_p) {
    const auto mass = [masses = masses_](int64_t chunk) { return load(masses + chunk * kLanes); };
    raise_floor(top_p * split(floor, mass).weight, mass);
  }

  int32_t draw(const uint32_t* key) const {
    constexpr uint32_t kOrder[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits first_ids = read<Bits>(kOrder) + splat_bits(key[0]);
    float best = -3, bound = bound_for(best);  // the peak scores more than this, whatever its noise
    int32_t token = -1;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t chunk = live_[i];
      const Bits bits = mix(mix(first_ids + splat_bits(chunk * kLanes)) ^ splat_bits(key[1]));
      const Vec uniform = (to_floats(bits >> 1) + splat(0.5f)) * splat(0x1p-31f);
      const float* masses = masses_ + chunk * kLanes;
      if (!any((load(masses) * splat(bound) > uniform) & (logits_[chunk] >= splat(floor)))) continue;
      float v[kLanes];
      store(v, min(uniform, splat(1 - 0x1p-24f)));
      for (int lane = 0; lane < kLanes; ++lane) {
        const float logit = logits_.at(chunk)[lane];
        if (logit < floor || masses[lane] * bound <= v[lane]) continue;
        // Rounded from double, so that no library's last bit shows.
        const float score = (logit - peak_) / temperature_ + float(-__builtin_log(-__builtin_log1p(-double(v[lane]))));
        if (score > best) best = score, bound = bound_for(best), token = chunk * kLanes + lane;
      }
    }
    return token;
  }

 private:
  struct Split {
    float weight, lowest_kept, highest_dropped;
    int64_t chunks;  // listed in `spare_`
  };

  static INLINE Bits mix(Bits x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
  }

  // Noise is below -log(v), so only a token with v < mass * bound can score more than `best`.
  static float bound_for(float best) { return 1.001 * __builtin_exp(-double(best)); }

  template <class Weight> Split split(float threshold, Weight weight) {
    Vec total = splat(0), lowest = splat(kInfinity), highest = splat(-kInfinity);
    int64_t chunks = 0;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t chunk = live_[i];
      const Vec logits = logits_[chunk];
      const Bits kept = logits >= splat(threshold);
      total = total + as_floats(as_bits(weight(chunk)) & kept);
      lowest = min(lowest, select(kept, logits, splat(kInfinity)));
      highest = max(highest, select(kept, splat(-kInfinity), logits));
      spare_[chunks] = chunk;
      chunks += any(kept);
    }
    return {sum_of(total), min_of(lowest), max_of(highest), chunks};
  }

  // Raises the floor to the highest logit at or above which the weights still add up to `wanted`.
  template <class Weight> void raise_floor(float wanted, Weight weight) {
    for (float high = peak_; floor < high;) {
      const float middle = floor / 2 + high / 2;
      const Split result = split(middle > floor && middle <= high ? middle : high, weight);
      if (result.weight >= wanted) {
        int32_t* const old = live_;
        floor = result.lowest_kept, count_ = result.chunks, live_ = spare_, spare_ = old;
      } else {
        high = result.highest_dropped;
      }
    }
  }

  const Logits& logits_;
  const float peak_, temperature_;
  int64_t count_;
  float* masses_;
  int32_t *live_, *spare_;
};

void sample(const SampleCall& call) {
  parallel_for(call.rows, [&](int64_t row) {
    const Logits logits(call.logits + row * call.vocabulary, call.vocabulary);
    const float peak = logits.peak();
    call.floors[row] = -kInfinity;
    if (!__builtin_isfinite(peak)) {
      call.tokens[row] = -1;
    } else if (!(call.temperature[row] > 0)) {
      call.tokens[row] = logits.find(peak);
    } else {
      // Min-p and top-k each keep the higher of their floors, so top-k may go first and spare most exponentials.
      Candidates candidates(logits, peak, call.temperature[row]);
      if (call.top_k[row] > 0) candidates.keep_top_k(call.top_k[row]);
      candidates.weigh(lesser(1.0f, call.min_p[row]));
      if (call.top_p[row] < 1) candidates.keep_top_p(call.top_p[row]);
      call.tokens[row] = candidates.draw(call.keys + 2 * row);
      call.floors[row] = candidates.floor;
    }
  });
}

void logsumexp(const LogsumexpCall& call) {
  parallel_for(call.rows, [&](int64_t row) {
    const Logits logits(call.logits + row * call.vocabulary, call.vocabulary);
    const float peak = logits.peak();
    double mass = 0;  // float32 would lose the many tiny terms once the peak's is in
    for (int64_t first = 0; first < logits.chunks; first += 32) {
      Vec part = splat(0);
      for (int64_t i = first; i < lesser(first + 32, logits.chunks); ++i) part = part + exp(logits[i] - splat(peak));
      mass += sum_of(part);
    }
    call.out[row] = peak + __builtin_log(mass);
  });
}

}  // namespace
}  // namespace pallas_kernels
