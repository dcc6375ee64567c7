// Low-rank terms: see reference.py.
//
// Layout: not packed, so that a part's rank says how much of it to read. Its `down` rows run along the inputs, and its
// `up` rows along the outputs.
// Grid: one task per few tokens of one adapter. It does both products, so threads meet only at the end.
// Order: in the first product each lane sums its inputs in turn, and the lanes are then folded. The second sums over
// the rank in turn, and is added to `y` last.
#pragma once

#include "pallas_kernels/activation/cpu.h"
#include "pallas_kernels/native/pool.h"
#include "pallas_kernels/native/product.h"

namespace pallas_kernels {
namespace {

constexpr int kLowRows = kWidth == 16 ? 4 : 2, kLowVectors = kWidth == 16 ? 4 : 2;  // of sums, in registers

template <class T> INLINE Vec load_in_order(const T* from) { return load(from); }
template <> INLINE Vec load_in_order(const BFloat16* from) {
  EACH_PART(Vec, Floats(__builtin_convertvector(read<Halves>(from + i * kWidth), Words) << 16));
}

template <class T> INLINE Vec load_in_order(const T* from, int64_t count) {
  if (count >= kLanes) return load_in_order(from);
  T lanes[kLanes] = {};
  memcpy(lanes, from, count * sizeof(T));
  return load_in_order(lanes);
}

// `low[row * stride + r]`, for `kLowVectors` ranks at a time. Meanwhile it fetches the next, and their rows of `up`.
template <int Rows, class T>
void shrink(const LowRankCall& call, const int64_t* tokens, const T* down, const T* up, int64_t width, int64_t rank,
            float* low) {
  const int64_t inputs = call.inputs, up_step = ceil_div(width * sizeof(T), ceil_div(inputs, kLanes));
  for (int64_t first = 0; first < rank; first += kLowVectors, down += kLowVectors * inputs) {
    Sums<Rows, kLowVectors> sums;
    sums.clear();
    uintptr_t ahead = uintptr_t(up + first * call.outputs);
    const auto add = [&](int64_t at, int64_t count) INLINED {
      UNROLL for (int v = 0; v < kLowVectors; ++v) {
        prefetch_near(uintptr_t(down + (v + kLowVectors) * inputs + at));
        for (int64_t byte = 0; byte < up_step; byte += 64) prefetch(ahead + v * call.outputs * sizeof(T) + byte);
        const Vec weights = load_in_order(down + v * inputs + at, count);
        UNROLL for (int r = 0; r < Rows; ++r) {
          accumulate(sums.at[r][v], load_first(call.x + tokens[r] * inputs + at, count), weights);
        }
      }
      ahead += up_step;
    };
    int64_t at = 0;
    for (; at + kLanes <= inputs; at += kLanes) add(at, kLanes);
    if (at < inputs) add(at, inputs - at);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kLowVectors; ++v) low[r * call.rank + first + v] = sum_of(sums.at[r][v]);
    }
  }
}

// `Vectors` of a part's columns, the last of which has `count`.
template <int Rows, int Vectors, class T>
INLINE void expand(const LowRankCall& call, const int64_t* tokens, const T* up, int64_t rank, const float* low,
                   int64_t column, int64_t count, float* const* totals) {
  Sums<Rows, Vectors> sums;
  sums.clear();
  for (int64_t k = 0; k < rank; ++k) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec weights = load_in_order(up + k * call.outputs + column + v * kLanes, count);
      UNROLL for (int r = 0; r < Rows; ++r) accumulate(sums.at[r][v], splat(low[r * call.rank + k]), weights);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) {
    const int64_t at = column + v * kLanes;
    store_first(totals[r] + at, load_first(call.y + tokens[r] * call.outputs + at, count) + sums.at[r][v], count);
  }
}

template <int Rows, class T> void add_to_rows(const LowRankCall& call, const int64_t* tokens, int64_t adapter) {
  float *low = scratch(Rows * (call.rank + call.outputs)), *totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    totals[r] = call.gated ? low + Rows * call.rank + r * call.outputs : call.out + tokens[r] * call.outputs;
  }
  for (int64_t part = 0, column = 0; part < call.parts; column += call.widths[part++]) {
    const int64_t own = adapter * call.parts + part, end = column + call.widths[part];
    const int64_t rank = adapter < call.adapters ? call.ranks[own] : 0;
    if (rank == 0) {
      for (int r = 0; r < Rows; ++r) {
        const float* y = call.y + tokens[r] * call.outputs;
        if (y != totals[r]) memcpy(totals[r] + column, y + column, call.widths[part] * sizeof(float));
      }
      continue;
    }
    const T* up = static_cast<const T*>(call.up) + adapter * call.rank * call.outputs;
    const T* down = static_cast<const T*>(call.down) + own * call.rank * call.inputs;
    shrink<Rows>(call, tokens, down, up + column, call.widths[part], rank, low);
    int64_t at = column;
    for (; at + kLowVectors * kLanes <= end; at += kLowVectors * kLanes) {
      expand<Rows, kLowVectors>(call, tokens, up, rank, low, at, kLanes, totals);
    }
    for (; at < end; at += kLanes) expand<Rows, 1>(call, tokens, up, rank, low, at, end - at, totals);
  }
  for (int64_t r = 0, half = call.outputs / 2; call.gated && r < Rows; ++r) {
    for (int64_t at = 0; at < half; at += kLanes) {
      const Vec gate = load_first(totals[r] + at, half - at), up = load_first(totals[r] + half + at, half - at);
      store_first(call.out + tokens[r] * half + at, activate(gate, up, call.activation), half - at);
    }
  }
}

void add_low_rank(const LowRankCall& call) {
  parallel_for(call.tile_count, [&](int64_t task) {
    const AdapterTile& tile = call.tiles[task];
    with_type(call.type, [&](auto element) {
      for (int64_t first = 0; first < tile.count; first += kLowRows) {
        with_rows<kLowRows>(lesser<int64_t>(kLowRows, tile.count - first), [&](auto rows) {
          add_to_rows<rows, decltype(element)>(call, tile.tokens + first, tile.adapter);
        });
      }
    });
  });
}

}  // namespace
}  // namespace pallas_kernels
