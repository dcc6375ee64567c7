// The inner loop of matmul and of both products in attention: a few rows times a few 16-column panels, in registers.
//
// Each lane is one output, and sums its terms one after another with fused multiply-adds. There is no sum across
// lanes, so a result cannot depend on the tile's shape, the thread or the register width.
#pragma once

#include <type_traits>

#include "pallas_kernels/native/simd.h"

namespace pallas_kernels {
namespace {

// The largest tiles whose sums stay in registers.
#if defined(__AVX512F__)
constexpr int kTileRows = 8;
constexpr int tile_panels(int) { return 2; }
#elif defined(__AVX2__) || defined(__aarch64__)
constexpr int kTileRows = 6;
constexpr int tile_panels(int rows) { return rows <= 2 ? 2 : 1; }
#else
constexpr int kTileRows = 2;
constexpr int tile_panels(int) { return 1; }
#endif

// Calls `body` with `rows` as a compile-time constant.
template <int Rows = kTileRows, class Body> INLINE void with_rows(int64_t rows, Body body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>());
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// Splits `rows` into the fewest tiles, of nearly equal size, and calls `body(first row, rows as a constant)`.
template <class Body> INLINE void for_each_tile(int64_t rows, Body body) {
  for (int64_t first = 0, left = ceil_div(rows, kTileRows); left > 0; --left) {
    const int64_t count = ceil_div(rows - first, left);
    with_rows(count, [&](auto constant) { body(first, constant); });
    first += count;
  }
}

template <int Rows, int Panels> struct Sums {
  Vec at[Rows][Panels];

  INLINE void clear() {
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int p = 0; p < Panels; ++p) at[r][p] = splat(0);
  }

  INLINE void load_from(const float* from, int64_t stride) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int p = 0; p < Panels; ++p) at[r][p] = load(from + r * stride + p * kLanes);
    }
  }

  INLINE void store_to(float* to, int64_t stride) const {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int p = 0; p < Panels; ++p) store(to + r * stride + p * kLanes, at[r][p]);
    }
  }

  // One term: at[r][p] += x[r * x_stride] * (the 16 values at w + p * panel_stride).
  template <class T> INLINE void add_term(const float* x, int64_t x_stride, const T* w, int64_t panel_stride) {
    Vec columns[Panels];
    UNROLL for (int p = 0; p < Panels; ++p) columns[p] = load(w + p * panel_stride);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec value = splat(x[r * x_stride]);
      UNROLL for (int p = 0; p < Panels; ++p) accumulate(at[r][p], value, columns[p]);
    }
  }

  // `depth` terms, moving along `x` and down the panels. `prefetch()` is called once for every two.
  template <class T, class Prefetch>
  INLINE void add(const float* x, int64_t x_stride, const T* w, int64_t panel_stride, int64_t depth,
                  Prefetch prefetch) {
    for (const float* end = x + (depth & -2); x != end; x += 2, w += 2 * kLanes) {
      prefetch();
      add_term(x, x_stride, w, panel_stride);
      add_term(x + 1, x_stride, w + kLanes, panel_stride);
    }
    if (depth & 1) add_term(x, x_stride, w, panel_stride);
  }
};

// A prefetch never faults, so `address` may be anything.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }
INLINE void prefetch_near(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3); }

}  // namespace
}  // namespace pallas_kernels
