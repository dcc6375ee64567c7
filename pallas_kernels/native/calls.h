// What the FFI handlers hand to the kernels. Every shape and index in these has been checked.
#pragma once

#include <cstdint>

namespace pallas_kernels {

constexpr int kLanes = 16;

enum class Type { kFloat32, kBFloat16, kFloat16, kFloat8 };  // only a cache is float8
enum class Activation { kSilu, kGelu, kClamped };
enum class Pointwise { kGelu, kGeluTanh, kRelu, kTanh };
enum class Pooling { kMean, kMax, kMeanSqrtLength, kWeightedMean };

// Sixteen bfloat16 values are stored as lanes 0, 8, 1, 9, ...: one shift and one mask then widen them all.
static constexpr int paired_slot(int lane) { return lane % 8 * 2 + lane / 8; }

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class Codes { kInt8, kInt4, kFp8, kNone };

constexpr int kBlockInputs = 32;   // activations that are rounded with one scale
constexpr int kRoundedBytes = 80;  // the most that they then take

// How to read quantized weights. quantized/cpu.h has the layout.
struct Scaling {
  Codes codes = Codes::kNone;
  Type type;  // of the scales
  const void* scales;
  const int8_t* zeros;    // or null
  void* rounded;          // scratch for the activations, `rounded_bytes` a row
  int64_t group, groups;  // a group of 0 inputs is the whole row
  int64_t width, blocks, group_blocks;  // a block has `width` inputs, and a group `group_blocks` blocks
  int64_t panel_bytes, rounded_bytes;
  bool vnni;
};

static constexpr Scaling scaling_for(Codes codes, int64_t group, int64_t inputs) {
  Scaling scaling{codes};
  scaling.group = group, scaling.groups = group ? ceil_div(inputs, group) : 1;
  scaling.width = (group | kBlockInputs) & -(group | kBlockInputs);  // their greatest common divisor
  scaling.blocks = ceil_div(inputs, scaling.width);
  scaling.group_blocks = group ? group / scaling.width : scaling.blocks;
  scaling.panel_bytes = codes == Codes::kFp8 ? inputs * kLanes : scaling.blocks * (codes == Codes::kInt4 ? 256 : 512);
  scaling.rounded_bytes = codes == Codes::kFp8 ? 0 : scaling.blocks * kRoundedBytes;
  return scaling;
}

struct MatmulCall {
  const float* x;       // [rows, inputs]
  const void* weights;  // [panels, inputs, 16]
  Type type;
  const float* bias;  // [features], twice over if gated; or null
  float* out;         // [rows, features]
  int64_t rows, inputs, features;
  bool gated;
  Activation activation = Activation::kSilu;
  Scaling scaling = {};  // if `weights` are codes, which have no `type`
};

struct PerHeadCall {
  MatmulCall all;  // `x` and `out` are [rows, heads, ...], and the weights are the first head's
  int64_t heads, head_bytes;
};

struct RouteCall {
  const float* logits;
  int32_t* choices;
  float* gates;
  int64_t rows, experts, top_k;
  bool renormalize;
};

struct GroupRouteCall {
  RouteCall route;
  const float* biases;  // [experts]
  int64_t groups, top_groups;
  float scale;
};

struct ExpertsCall {
  const float *x, *gates;
  const int64_t* places;             // see `SortedAssignments`
  const MatmulCall *first, *second;  // per chosen expert. The first reads `sorted`, and the second overwrites it.
  int64_t* task_ends;                // scratch, per chosen expert
  float *sorted, *out;
  int64_t chosen, rows, hidden, top_k;
};

// Tokens that have one adapter.
struct AdapterTile {
  const int64_t* tokens;
  int64_t count, adapter;
};

constexpr int64_t kAdapterTileRows = 16;

struct LowRankCall {
  const float *y, *x;
  const void *down, *up;  // [adapters, parts, rank, inputs] and [adapters, rank, outputs]
  Type type;
  const int32_t *ranks, *widths;  // [adapters, parts] and [parts]
  const AdapterTile* tiles;
  float* out;  // it can be `y`, unless gated
  int64_t tile_count, adapters, parts, rank, inputs, outputs;
  bool gated;
  Activation activation;
};

struct NormCall {
  const float *x, *residual, *weight;
  float *out, *total;
  int64_t rows, hidden;
  float eps;
};

// One layer of the cache, `[pages, kv_heads, 2, page_size, head_dim]`; or of latents, `[pages, page_size, head_dim]`.
struct Cache {
  void* data;
  Type type;
  int64_t pages, kv_heads, page_size, head_dim;
  int64_t latent_size = 0;  // if it holds latents: the features of an entry that are also its value
};

struct RotaryCall {
  const float *qkv, *rotation;
  const float* head_norms;  // [2, head_dim], or null
  const int32_t* destinations;
  float* queries;
  Cache cache;
  int64_t rows, heads;
  float eps;
};

struct LatentCall {
  const float *heads, *latents, *rotation, *norm;
  const int32_t* destinations;
  float* queries;
  Cache cache;
  int64_t rows, query_heads;
  float eps;
};

// Queries of one sequence that share a KV head are numbered `token * group + head in the group`.
struct QueryTile {
  const int32_t* pages;
  int64_t first_row, first_position;  // of the sequence's first token in this step
  int64_t begin, end;
  float* sums = nullptr;  // if set, it attends to one split alone, and leaves `[heads, sums_size]` here
  int64_t split_start = 0;
};

// A decode token whose splits are separate tiles.
struct SplitToken {
  float* sums;  // [splits, heads, sums_size]
  int64_t splits, row;
};

constexpr int64_t kMaxTileQueries = 48;
constexpr int64_t kSplitKeys = 512;  // changing this changes bits

static constexpr int64_t sums_size(int64_t head_dim) { return (ceil_div(head_dim, kLanes) + 2) * kLanes; }

struct AttentionCall {
  const float* queries;
  float* out;
  Cache cache;
  const QueryTile* tiles;
  int64_t tile_count, heads;
  int64_t reach;  // how many positions a query sees
  float scale;
  float soft_cap = 0;
  const float* sinks = nullptr;  // [heads]
  const SplitToken* split_tokens = nullptr;
  int64_t split_count = 0;
};

struct BidirectionalCall {
  const float* qkv;       // [tokens, 3, heads, head_dim]
  const int32_t* starts;  // [sequences + 1]
  const float* bias;      // [heads, 2 * reach + 1], or null
  float* out;
  int64_t sequences, heads, head_dim, reach;
  float scale;
};

struct PointwiseCall {
  float* x;
  int64_t count;
  Pointwise function;
};

struct PoolCall {
  const float* x;
  const int32_t* starts;  // [sequences + 1]
  float* out;
  int64_t sequences, hidden;
  Pooling mode;
};

struct SampleCall {
  const float *logits, *temperature, *top_p, *min_p;
  const int32_t* top_k;
  const uint32_t* keys;
  int32_t* tokens;
  float* floors;
  int64_t rows, vocabulary;
};

struct LogsumexpCall {
  const float* logits;
  float* out;
  int64_t rows, vocabulary;
};

// The kernels as compiled for one instruction set.
struct Kernels {
  void (*matmul)(const MatmulCall&);
  void (*quantized_matmul)(const MatmulCall&);
  void (*matmul_per_head)(const PerHeadCall&);
  void (*route)(const RouteCall&);
  void (*route_by_group)(const GroupRouteCall&);
  void (*apply_experts)(const ExpertsCall&);
  void (*add_low_rank)(const LowRankCall&);
  void (*rms_norm)(const NormCall&);
  void (*rotate_and_store)(const RotaryCall&);
  void (*rotate_and_store_latent)(const LatentCall&);
  void (*attention)(const AttentionCall&);
  void (*sample)(const SampleCall&);
  void (*logsumexp)(const LogsumexpCall&);
  void (*layer_norm)(const NormCall&);
  void (*pointwise)(const PointwiseCall&);
  void (*bidirectional_attention)(const BidirectionalCall&);
  void (*pool)(const PoolCall&);
  float (*read_memory)(const float* data, int64_t count);
  float (*multiply_in_registers)(int64_t count);
};

extern const Kernels portable, avx2, avx512;

}  // namespace pallas_kernels
