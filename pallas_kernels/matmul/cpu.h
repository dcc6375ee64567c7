// Matmul over packed weights.
//
// Layout: `[panels, inputs, 16]`; a panel is 16 output features. Panels come in pairs: 32 neighbouring features, or 16
// gates and the 16 features that they multiply.
// Grid: one task per pair of panels and block of rows. A task prefetches the next pair, evenly over its own time.
// With so few rows that memory is the only limit, a task reads two pairs side by side instead.
// Order: each output sums its inputs from first to last, then adds its bias (see product.h).
#pragma once

#include "pallas_kernels/native/pool.h"
#include "pallas_kernels/native/product.h"

namespace pallas_kernels {
namespace {

constexpr int kPair = 2 * kLanes;
constexpr int64_t kBlockRows = 16 * kTileRows;
constexpr int kStreamRows = kWidth == 16 ? 4 : 1;  // the most whose sums over two pairs stay in registers
constexpr int kStreamLead = 256;                   // bytes

// A core reads memory fastest as several streams, so this visits the two panels of a pair in turn.
struct Lookahead {
  uintptr_t address, other;
  int64_t step;  // bytes to advance for each cache line that is multiplied

  INLINE void advance() {
    prefetch(address);
    *this = {other, address + step, step};
  }
};

template <int Rows, class T>
__attribute__((noinline)) void multiply_pair(const float* x, const T* pair, int64_t inputs, float* out,
                                             Lookahead& lookahead) {
  constexpr int kPanels = tile_panels(Rows);
  Lookahead ahead = lookahead;
  for (int panel = 0; panel < 2; panel += kPanels) {
    Sums<Rows, kPanels> sums;
    sums.clear();
    sums.add(x, inputs, pair + panel * inputs * kLanes, inputs * kLanes, inputs, [&]() INLINED {
      UNROLL for (size_t line = 0; line < kPanels * sizeof(T) / 2; ++line) ahead.advance();
    });
    sums.store_to(out + panel * kLanes, kPair);
  }
  lookahead = ahead;
}

INLINE void finish_pair(const MatmulCall& call, const float* sums, int64_t row, int64_t pair) {
  float* out = call.out + row * call.features;
  if (call.gated) {
    const Vec gate = load(sums), silu = gate / (splat(1) + exp(min(splat(88), splat(0) - gate)));
    return store_first(out + pair * kLanes, silu * load(sums + kLanes), call.features - pair * kLanes);
  }
  for (int64_t first = pair * kPair, i = 0; i < kPair && first + i < call.features; i += kLanes) {
    const int64_t left = call.features - first - i;
    const Vec sum = load(sums + i);
    store_first(out + first + i, call.bias ? sum + load_first(call.bias + first + i, left) : sum, left);
  }
}

// The hardware's prefetcher keeps more reads in flight than prefetch instructions can, so these only lead it a little.
template <int Rows, int Pairs, class T>
__attribute__((noinline)) void stream_pairs(const MatmulCall& call, const T* weights, int64_t first) {
  const int64_t panel_size = call.inputs * kLanes;
  const T* panels = weights + 2 * first * panel_size;
  uintptr_t ahead = uintptr_t(panels) + kStreamLead;
  Sums<Rows, 2 * Pairs> sums;
  sums.clear();
  sums.add(call.x, call.inputs, panels, panel_size, call.inputs, [&]() INLINED {
    UNROLL for (size_t line = 0; line < sizeof(T) / 2; ++line, ahead += 64) {
      UNROLL for (int p = 0; p < 2 * Pairs; ++p) prefetch_near(ahead + p * panel_size * sizeof(T));
    }
  });
  alignas(64) float out[Rows * Pairs * kPair];
  sums.store_to(out, Pairs * kPair);
  for (int i = 0; i < Rows * Pairs; ++i) finish_pair(call, out + i * kPair, i / Pairs, first + i % Pairs);
}

template <class T> void multiply_few_rows(const MatmulCall& call, const T* weights, int64_t pairs) {
  const int64_t threads = thread_count(), tasks = lesser(ceil_div(pairs, 2 * threads) * threads, pairs);
  parallel_for(tasks, [&](int64_t task) {
    const int64_t first = task * pairs / tasks, count = (task + 1) * pairs / tasks - first;
    with_rows<kStreamRows>(call.rows, [&](auto rows) {
      count == 2 ? stream_pairs<rows, 2>(call, weights, first) : stream_pairs<rows, 1>(call, weights, first);
    });
  });
}

template <class T> void multiply_many_rows(const MatmulCall& call, const T* weights, int64_t pairs) {
  const int64_t pair_size = call.inputs * kPair, blocks = ceil_div(call.rows, kBlockRows);
  const int64_t block_rows = ceil_div(call.rows, blocks * kTileRows) * kTileRows;
  parallel_for(ceil_div(call.rows, block_rows) * pairs, [&](int64_t task) {
    const int64_t pair = task % pairs, first = task / pairs * block_rows, rows = lesser(block_rows, call.rows - first);
    const T* panels = weights + pair * pair_size;
    const uintptr_t next = uintptr_t(panels + pair_size);
    Lookahead ahead{next, next + pair_size / 2 * sizeof(T), ceil_div(64, ceil_div(rows, kTileRows))};
    for_each_tile(rows, [&](int64_t offset, auto count) {
      const int64_t row = first + offset, width = call.gated ? kLanes : kPair;
      // The output's cache lines are far apart, and often in another core: fetch them while the sums are made.
      for (int r = 0; r < count; ++r) {
        const float* out = call.out + (row + r) * call.features + pair * width;
        prefetch_near(uintptr_t(out)), prefetch_near(uintptr_t(out + width - 1));
      }
      alignas(64) float sums[count * kPair];
      multiply_pair<count>(call.x + row * call.inputs, panels, call.inputs, sums, ahead);
      for (int r = 0; r < count; ++r) finish_pair(call, sums + r * kPair, row + r, pair);
    });
  });
}

void matmul(const MatmulCall& call) {
  if (call.rows == 0) return;
  const int64_t pairs = ceil_div(call.features, call.gated ? kLanes : kPair);
  with_type(call.type, [&](auto element) {
    const auto* weights = static_cast<const decltype(element)*>(call.weights);
    call.rows <= kStreamRows ? multiply_few_rows(call, weights, pairs) : multiply_many_rows(call, weights, pairs);
  });
}

}  // namespace
}  // namespace pallas_kernels
