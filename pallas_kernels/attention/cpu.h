// Ragged paged attention.
//
// Layout: see rotary/cpu.h. Both products run straight from the cache, through product.h.
// Grid: one task per KV head and tile of up to 48 queries of one sequence.
// Order: keys are walked in blocks aligned to absolute position, with a running softmax. A score sums over features in
// order, an output over keys in order, and the softmax mass in lane `position % 16`. A key that a query cannot see adds
// an exact zero, so prefill and decode give the same bits.
#pragma once

#include "pallas_kernels/native/product.h"
#include "pallas_kernels/rotary/cpu.h"

namespace pallas_kernels {
namespace {

constexpr int64_t kKeyBlock = 256;
constexpr int64_t kScoreStride = kKeyBlock + 2 * kLanes;  // room for one panel too many

// One query's running softmax. Positions count from the start of the sequence.
struct Softmax {
  Vec mass;
  float peak;
  int64_t first, end;  // the keys that it sees
};

// The part of one block of keys that some query in a task sees. Positions count from the start of the block.
template <class T> struct KeyBlock {
  static constexpr int kPanelCount = kKeyBlock / kLanes + 4;
  const T* panels[kPanelCount];  // past the last key, the last panel again
  const T* values[kKeyBlock];
  uintptr_t upcoming[kKeyBlock / kLanes];  // the panels that this thread is likely to score next
  int64_t start, head_dim, to_values;
};

// The first and the last position that some query in a tile sees.
struct Seen {
  int64_t first, last;

  Seen(const AttentionCall& call, const QueryTile& tile) {
    const int64_t group = call.heads / call.cache.kv_heads;
    first = greater<int64_t>(tile.first_position + tile.begin / group + 1 - call.reach, 0);
    last = tile.first_position + (tile.end - 1) / group;
  }
};

// Finds the panels of keys from position `start` on. Pages that the tile does not see are not looked up.
template <class T, class Pointer, int Count>
void find_panels(const AttentionCall& call, int64_t task, Seen seen, int64_t start, Pointer (&panels)[Count]) {
  const Cache& cache = call.cache;
  const int32_t* pages = call.tiles[task % call.tile_count].pages;
  const int64_t kv_head = task / call.tile_count, page_bits = __builtin_ctzll(cache.page_size);
  for (int i = 0; i < Count; ++i) {
    const int64_t held = lesser(greater(start + i * kLanes, seen.first), seen.last);
    panels[i] = Pointer(key_panel<T>(cache, pages[held >> page_bits], kv_head, held & (cache.page_size - 1)));
  }
}

template <class T> void locate(KeyBlock<T>& block, const AttentionCall& call, int64_t task, Seen seen) {
  find_panels<T>(call, task, seen, block.start, block.panels);
  for (int64_t key = 0; key < lesser(seen.last + 1 - block.start, kKeyBlock); key += kLanes) {
    const T* values = block.panels[key / kLanes] + block.to_values;
    for (int i = 0; i < kLanes; ++i) block.values[key + i] = values + i * block.head_dim;
  }
  if (block.start + kKeyBlock <= seen.last) {
    find_panels<T>(call, task, seen, block.start + kKeyBlock, block.upcoming);
  } else {
    const int64_t next = lesser(task + 1, call.cache.kv_heads * call.tile_count - 1);
    const Seen next_seen(call, call.tiles[next % call.tile_count]);
    find_panels<T>(call, next, next_seen, next_seen.first & -kLanes, block.upcoming);
  }
}

template <int Rows, class T>
__attribute__((noinline)) void score(const KeyBlock<T>& block, int64_t first, int64_t end, const float* queries,
                                     int64_t stride, float* scores) {
  constexpr int kPanels = tile_panels(Rows);
  for (int64_t panel = first / kLanes; panel * kLanes < end; panel += kPanels) {
    const T* const* keys = block.panels + panel;
    const int64_t apart = keys[kPanels - 1] - keys[0];
    uintptr_t offset = 0;
    Sums<Rows, kPanels> sums;
    sums.clear();
    sums.add(queries, stride, keys[0], apart, block.head_dim, [&]() INLINED {
      UNROLL for (size_t line = 0; line < sizeof(T) / 2; ++line, offset += 64) {
        UNROLL for (int p = 0; p < kPanels; ++p) {
          prefetch(uintptr_t(keys[p] + block.to_values) + offset);
          prefetch(uintptr_t(keys[p + kPanels]) + offset);
        }
      }
    });
    sums.store_to(scores + panel * kLanes, kScoreStride);
  }
}

// Turns one query's scores in `[first, end)` into weights, and rescales what it has summed so far to match.
void soften(Softmax& softmax, int64_t start, int64_t first, int64_t end, float* scores, float* out, int64_t width) {
  first &= -kLanes, end = ceil_div(end, kLanes) * kLanes;
  for (int64_t i = first; i < lesser(softmax.first - start, end); ++i) scores[i] = -kInfinity;
  for (int64_t i = greater(softmax.end - start, first); i < end; ++i) scores[i] = -kInfinity;
  Vec peaks = splat(softmax.peak);
  for (int64_t i = first; i < end; i += kLanes) peaks = max(load(scores + i), peaks);
  const float peak = max_of(peaks);
  Vec mass = softmax.mass;
  if (peak != softmax.peak) {
    const Vec decay = exp2(splat(softmax.peak - peak));
    mass = mass * decay;
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(out + i) * decay);
  }
  for (int64_t i = first; i < end; i += kLanes) {
    const Vec weights = exp2(load(scores + i) - splat(peak));
    mass = mass + weights;
    store(scores + i, weights);
  }
  softmax.mass = mass, softmax.peak = peak;
}

// Adds the weighted values of keys `[first, end)` to `Panels * 16` features of `out`, starting at `feature`.
template <int Rows, int Panels, class T>
__attribute__((noinline)) void weigh(const KeyBlock<T>& block, int64_t first, int64_t end, const float* weights,
                                     int64_t feature, float* out, int64_t stride) {
  Sums<Rows, Panels> sums;
  sums.load_from(out + feature, stride);
  for (int64_t key = first; key < end; ++key) {
    const T* values = block.values[key] + feature;
    if constexpr (Rows * Panels < 6) prefetch(block.upcoming[uint64_t(key) / kLanes] + (uint64_t(key) % kLanes * block.head_dim + feature) * sizeof(T));
    sums.add_term(weights + key, kScoreStride, values, kLanes);
  }
  sums.store_to(out + feature, stride);
}

// The same for the last features of a head whose size is not a multiple of 16.
template <class T>
void weigh_rest(const KeyBlock<T>& block, int64_t first, int64_t end, const float* weights, float* out) {
  const int64_t feature = block.head_dim & -kLanes;
  Vec sum = load(out + feature);
  for (int64_t key = first; key < end; ++key) {
    const T* values = block.values[key] + feature;
    T lanes[kLanes] = {};
    for (int i = 0; i < block.head_dim % kLanes; ++i) lanes[slot<T>(i)] = values[i];
    sum = multiply_add(splat(weights[key]), load(lanes), sum);
  }
  store(out + feature, sum);
}

template <int Rows, class T>
void attend_block(const KeyBlock<T>& block, Softmax* softmax, const float* queries, float* out, int64_t width) {
  constexpr int kPanels = tile_panels(Rows);
  const int64_t first = greater<int64_t>(softmax[0].first - block.start, 0);
  const int64_t end = lesser(softmax[Rows - 1].end - block.start, kKeyBlock);
  if (first >= end) return;
  alignas(64) float scores[Rows * kScoreStride];
  score<Rows>(block, first, end, queries, width, scores);
  for (int r = 0; r < Rows; ++r) {
    soften(softmax[r], block.start, first, end, scores + r * kScoreStride, out + r * width, width);
  }
  int64_t feature = 0;
  for (; feature + kPanels * kLanes <= block.head_dim; feature += kPanels * kLanes) {
    weigh<Rows, kPanels>(block, first, end, scores, feature, out, width);
  }
  if (feature + kLanes <= block.head_dim) weigh<Rows, 1>(block, first, end, scores, feature, out, width);
  for (int r = 0; r < Rows && block.head_dim % kLanes; ++r) {
    weigh_rest(block, first, end, scores + r * kScoreStride, out + r * width);
  }
}

template <class T> void attend_tile(const AttentionCall& call, int64_t task) {
  const QueryTile& tile = call.tiles[task % call.tile_count];
  const int64_t kv_head = task / call.tile_count;
  const Vec scale = splat(call.scale * 1.44269504f);  // scores are powers of 2, not of e
  const Cache& cache = call.cache;
  const int64_t size = cache.head_dim, width = ceil_div(size, kLanes) * kLanes;
  const int64_t group = call.heads / cache.kv_heads, count = tile.end - tile.begin;
  float *queries = scratch(2 * count * width), *out = queries + count * width;
  Softmax softmax[kMaxTileQueries];
  int64_t offsets[kMaxTileQueries];
  for (int64_t q = 0; q < count; ++q) {
    const int64_t token = (tile.begin + q) / group, head = kv_head * group + (tile.begin + q) % group;
    const int64_t end = tile.first_position + token + 1;
    softmax[q] = {splat(0), -__FLT_MAX__, greater<int64_t>(end - call.reach, 0), end};
    offsets[q] = ((tile.first_row + token) * call.heads + head) * size;
    for (int64_t i = 0; i < size; i += kLanes) {
      store(queries + q * width + i, load_first(call.queries + offsets[q] + i, size - i) * scale);
      store(out + q * width + i, splat(0));
    }
  }

  const Seen seen(call, tile);
  KeyBlock<T> block;
  block.head_dim = size, block.to_values = cache.page_size * size;
  for (block.start = seen.first & -kKeyBlock; block.start <= seen.last; block.start += kKeyBlock) {
    locate(block, call, task, seen);
    for_each_tile(count, [&](int64_t q, auto rows) {
      attend_block<rows>(block, softmax + q, queries + q * width, out + q * width, width);
    });
  }

  for (int64_t q = 0; q < count; ++q) {
    const Vec share = splat(1 / sum_of(softmax[q].mass));
    for (int64_t i = 0; i < size; i += kLanes) {
      store_first(call.out + offsets[q] + i, load(out + q * width + i) * share, size - i);
    }
  }
}

void attention(const AttentionCall& call) {
  // Neighbouring tasks share a KV head, so a prefix that sequences share is still in the core's cache.
  parallel_for(call.cache.kv_heads * call.tile_count, [&](int64_t task) {
    with_type(call.cache.type, [&](auto element) { attend_tile<decltype(element)>(call, task); });
  });
}

}  // namespace
}  // namespace pallas_kernels
