// Loops that do nothing but read memory or multiply, to measure what the kernels could reach at best.
#pragma once

#include "pallas_kernels/native/pool.h"
#include "pallas_kernels/native/product.h"

namespace pallas_kernels {
namespace {

// Each thread adds up its share of `count` floats, as several streams. Returns the sum of all that were read.
float read_memory(const float* data, int64_t count) {
  constexpr int kStreams = 4;
  const int64_t threads = thread_count(), length = count / (threads * kStreams) & -kLanes;
  float totals[kMaxThreads], total = 0;
  parallel_for(threads, [&](int64_t thread) {
    Vec sums[kStreams] = {};
    for (const float *at = data + thread * kStreams * length, *end = at + length; at < end; at += kLanes) {
      UNROLL for (int s = 0; s < kStreams; ++s) sums[s] = sums[s] + load(at + s * length);
    }
    totals[thread] = sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  });
  for (int64_t i = 0; i < threads; ++i) total += totals[i];
  return total;
}

// Each thread does `count` multiply-adds of 16 lanes, in independent chains. The result only keeps them alive.
float multiply_in_registers(int64_t count) {
  constexpr int kChains = kTileRows * tile_panels(kTileRows);
  const int64_t threads = thread_count();
  float totals[kMaxThreads], total = 0;
  parallel_for(threads, [&](int64_t thread) {
    float starts[kChains * kLanes];
    for (int i = 0; i < kChains * kLanes; ++i) starts[i] = thread + i;
    Vec sums[kChains], factor = splat(1.0f / count);
    UNROLL for (int c = 0; c < kChains; ++c) sums[c] = load(starts + c * kLanes);
    for (int64_t i = 0; i < count; i += kChains) {
      UNROLL for (int c = 0; c < kChains; ++c) sums[c] = multiply_add(sums[c], factor, sums[c]);
    }
    UNROLL for (int c = 1; c < kChains; ++c) sums[0] = sums[0] + sums[c];
    totals[thread] = sum_of(sums[0]);
  });
  for (int64_t i = 0; i < threads; ++i) total += totals[i];
  return total;
}

}  // namespace
}  // namespace pallas_kernels
