// Matmul over packed weights.
//
// Layout: `[panels, inputs, 16]`; a panel is 16 output features. Panels come in pairs: 32 neighbouring features, or 16
// gates and the 16 features that they multiply.
// Grid: one task per pair of panels and block of rows. A task prefetches the next pair, evenly over its own time.
// Order: each output sums its inputs from first to last, then adds its bias (see product.h).
#pragma once

#include "pallas_kernels/native/pool.h"
#include "pallas_kernels/native/product.h"

namespace pallas_kernels {
namespace {

constexpr int kPair = 2 * kLanes;
constexpr int64_t kBlockRows = 16 * kTileRows;

struct Lookahead {
  uintptr_t address;
  int64_t step;  // bytes to advance for each cache line that is multiplied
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
      UNROLL for (size_t line = 0; line < kPanels * sizeof(T) / 2; ++line) prefetch(ahead.address += ahead.step);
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

template <class T> void matmul_as(const MatmulCall& call, const T* weights) {
  const int64_t pairs = ceil_div(call.features, call.gated ? kLanes : kPair), pair_size = call.inputs * kPair;
  const int64_t blocks = ceil_div(call.rows, kBlockRows);
  const int64_t block_rows = ceil_div(call.rows, blocks * kTileRows) * kTileRows;
  parallel_for(ceil_div(call.rows, block_rows) * pairs, [&](int64_t task) {
    const int64_t pair = task % pairs, first = task / pairs * block_rows, rows = lesser(block_rows, call.rows - first);
    const T* panels = weights + pair * pair_size;
    Lookahead ahead{uintptr_t(panels + pair_size), ceil_div(64, ceil_div(rows, kTileRows))};
    alignas(64) float sums[kBlockRows * kPair];
    for_each_tile(rows, [&](int64_t row, auto count) {
      multiply_pair<count>(call.x + (first + row) * call.inputs, panels, call.inputs, sums + row * kPair, ahead);
    });
    for (int64_t row = 0; row < rows; ++row) finish_pair(call, sums + row * kPair, first + row, pair);
  });
}

void matmul(const MatmulCall& call) {
  if (call.rows == 0) return;
  with_type(call.type, [&](auto element) { matmul_as(call, static_cast<const decltype(element)*>(call.weights)); });
}

}  // namespace
}  // namespace pallas_kernels
