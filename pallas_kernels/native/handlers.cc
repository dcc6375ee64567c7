// The FFI handlers. Each checks every shape and index that its kernel will follow, then calls it.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "pallas_kernels/native/attention_tasks.h"
#include "pallas_kernels/native/experts.h"
#include "pallas_kernels/native/host.h"
#include "pallas_kernels/native/pool.h"
#include "pallas_kernels/quantized/cpu_rows.h"
#include "xla/ffi/api/ffi.h"

namespace pallas_kernels {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Scalar = ffi::BufferR0<ffi::S32>;
template <size_t Rank> using Floats = ffi::Buffer<ffi::F32, Rank>;
template <size_t Rank> using Ints = ffi::Buffer<ffi::S32, Rank>;
template <class Buffer> using Out = ffi::Result<Buffer>;

constexpr int64_t kAnySize = -1;

[[noreturn]] void refuse(const std::string& message) { throw std::invalid_argument(message); }

int64_t within(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return value;
  refuse(std::string(name) + " must be from " + std::to_string(low) + " to " + std::to_string(high) + ", got " +
         std::to_string(value));
}

template <class Sizes> std::string describe(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  return "[" + text + "]";
}

template <class Buffer>
void expect_shape(const char* name, const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto actual = buffer.dimensions();
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAnySize || size == wanted; };
  if (std::equal(actual.begin(), actual.end(), shape.begin(), shape.end(), fits)) return;
  refuse(std::string(name) + " must have shape " + describe(shape) + ", got " + describe(actual));
}

template <class Buffer> int64_t size(const Buffer& buffer, int axis) { return buffer.dimensions()[axis]; }

template <class Buffer> int64_t real_rows(Scalar rows, const Buffer& x) {
  return within("rows", *rows.typed_data(), 0, size(x, 0));
}

// Entry `layer` of a stack.
template <class Buffer> void* at_layer(const Buffer& stack, Scalar layer) {
  const int64_t layers = size(stack, 0), index = within("layer", *layer.typed_data(), 0, layers - 1);
  return static_cast<char*>(stack.untyped_data()) + stack.size_bytes() / layers * index;
}

// An optional argument is passed as an empty array.
template <size_t Rank>
const float* optional_at_layer(const char* name, Floats<Rank> stack, std::initializer_list<int64_t> shape,
                               Scalar layer) {
  if (stack.element_count() == 0) return nullptr;
  expect_shape(name, stack, shape);
  return static_cast<const float*>(at_layer(stack, layer));
}

Type type_of(const char* name, Any buffer) {
  if (buffer.element_type() == ffi::BF16) return Type::kBFloat16;
  if (buffer.element_type() == ffi::F16) return Type::kFloat16;
  if (buffer.element_type() == ffi::F32) return Type::kFloat32;
  refuse(std::string(name) + " must be bfloat16, float16 or float32");
}

const Kernels& kernels(int64_t isa) {
  if (const Kernels* found = kernels_for(isa)) return *found;
  refuse("this program was compiled for an instruction set that this CPU lacks; compile it again here");
}

Cache cache_at(Any cache, Scalar layer, int64_t latent_size = 0) {
  const int64_t kv_heads = latent_size ? 1 : kAnySize, planes = latent_size ? 1 : 2;
  expect_shape("the cache", cache, {kAnySize, kAnySize, kv_heads, planes, kAnySize, kAnySize});
  const int64_t page_size = size(cache, 4), head_dim = size(cache, 5);
  if (page_size < kLanes || page_size & (page_size - 1)) {
    refuse("the page size must be a power of two of at least 16, got " + std::to_string(page_size));
  }
  if (cache.element_count() == 0 || (head_dim - latent_size) % 2) {
    refuse("the cache must not be empty and its head size must be even, got " + describe(cache.dimensions()));
  }
  const Type type = cache.element_type() == ffi::F8E4M3FN ? Type::kFloat8 : type_of("the cache", cache);
  return {at_layer(cache, layer), type, size(cache, 1), size(cache, 2), page_size, head_dim,
          within("the latent size", latent_size, 0, head_dim - 1)};
}

Activation activation_of(int64_t code) { return Activation(within("the activation", code, 0, 2)); }

int64_t count_panels(int64_t features, bool gated) { return 2 * ceil_div(features, gated ? kLanes : 2 * kLanes); }

void matmul(Floats<2> x, Any weights, Floats<2> bias, Scalar layer, Scalar rows, Out<Floats<2>> out, int64_t isa,
            bool gated, int64_t activation) {
  const int64_t inputs = size(x, 1), features = size(*out, 1);
  const int64_t panels = count_panels(features, gated);
  expect_shape("packed weights for these inputs and features", weights, {kAnySize, panels, inputs, kLanes});
  kernels(isa).matmul({x.typed_data(), at_layer(weights, layer), type_of("weights", weights),
                       gated ? nullptr : optional_at_layer("bias", bias, {kAnySize, features}, layer),
                       out->typed_data(), real_rows(rows, x), inputs, features, gated, activation_of(activation)});
}

void matmul_per_head(Floats<3> x, Any weights, Scalar layer, Scalar rows, Out<Floats<3>> out, int64_t isa) {
  const int64_t heads = size(x, 1), inputs = size(x, 2), features = size(*out, 2);
  expect_shape("packed weights for these heads, inputs and features", weights,
               {kAnySize, heads, count_panels(features, false), inputs, kLanes});
  if (weights.element_count() == 0) refuse("the heads' weights must not be empty");
  kernels(isa).matmul_per_head({{x.typed_data(), at_layer(weights, layer), type_of("weights", weights), nullptr,
                                 out->typed_data(), real_rows(rows, x), inputs, features, false},
                                heads, int64_t(weights.size_bytes() / size(weights, 0) / heads)});
}

void route(Floats<2> logits, Scalar rows, Out<Ints<2>> choices, Out<Floats<2>> gates, int64_t isa, bool renormalize) {
  const int64_t experts = size(logits, 1), top_k = within("top_k", size(*choices, 1), 1, experts);
  kernels(isa).route({logits.typed_data(), choices->typed_data(), gates->typed_data(), real_rows(rows, logits), experts,
                      top_k, renormalize});
}

void route_by_group(Floats<2> logits, Floats<2> biases, Scalar layer, Scalar rows, Out<Ints<2>> choices,
                    Out<Floats<2>> gates, int64_t isa, int64_t groups, int64_t top_groups, bool renormalize,
                    float scale) {
  const int64_t experts = size(logits, 1), group_size = experts / within("groups", groups, 1, experts / 2);
  const int64_t top_k = within("top_k", size(*choices, 1), 1, within("top_groups", top_groups, 1, groups) * group_size);
  expect_shape("biases", biases, {kAnySize, groups * group_size});
  expect_shape("logits", logits, {kAnySize, groups * group_size});
  kernels(isa).route_by_group({{logits.typed_data(), choices->typed_data(), gates->typed_data(),
                                real_rows(rows, logits), experts, top_k, renormalize},
                               static_cast<const float*>(at_layer(biases, layer)), groups, top_groups, scale});
}

// A call with the first expert's weights, and the bytes from one expert's to the next.
using ExpertWeights = std::pair<MatmulCall, int64_t>;

// `sorted` and `activations` are scratch, with a row per assignment.
void run_experts(Floats<2> x, Ints<2> choices, Floats<2> gates, ExpertWeights first, ExpertWeights second,
                 int64_t layers, int64_t experts, Floats<3> first_bias, Floats<3> second_bias, Scalar layer,
                 Scalar rows, Floats<2> out, Floats<2> sorted, Floats<2> activations, int64_t isa, int64_t activation) {
  const int64_t hidden = size(x, 1), inner = size(activations, 1), count = real_rows(rows, x);
  const int64_t top_k = within("top_k", size(choices, 1), 1, std::numeric_limits<int32_t>::max());
  MatmulCall &up = first.first, &down = second.first;
  up.x = down.out = sorted.typed_data(), down.x = up.out = activations.typed_data();
  up.inputs = down.features = hidden, down.inputs = up.features = inner;
  up.bias = optional_at_layer("the first bias", first_bias, {layers, experts, 2 * inner}, layer);
  down.bias = optional_at_layer("the second bias", second_bias, {layers, experts, hidden}, layer);
  up.gated = true, up.activation = activation_of(activation);

  const SortedAssignments assignments(choices.typed_data(), count * top_k, experts);
  const auto ups = assignments.products(up, first.second), downs = assignments.products(down, second.second);
  std::vector<int64_t> task_ends(ups.size());
  kernels(isa).apply_experts({x.typed_data(), gates.typed_data(), assignments.places.data(), ups.data(), downs.data(),
                              task_ends.data(), sorted.typed_data(), out.typed_data(), int64_t(ups.size()), count,
                              hidden, top_k});
}

void apply_experts(Floats<2> x, Ints<2> choices, Floats<2> gates, Any gate_up, Any down, Floats<3> first_bias,
                   Floats<3> second_bias, Scalar layer, Scalar rows, Out<Floats<2>> out, Out<Floats<2>> sorted,
                   Out<Floats<2>> activations, int64_t isa, int64_t activation) {
  const int64_t hidden = size(x, 1), inner = size(*activations, 1);
  expect_shape("down", down, {kAnySize, kAnySize, count_panels(hidden, false), inner, kLanes});
  const int64_t layers = size(down, 0), experts = size(down, 1);
  expect_shape("gate_up", gate_up, {layers, experts, count_panels(inner, true), hidden, kLanes});
  if (down.element_count() == 0) refuse("the experts' weights must not be empty");
  const auto weights = [&](const char* name, Any stack) -> ExpertWeights {
    return {{nullptr, at_layer(stack, layer), type_of(name, stack)}, int64_t(stack.size_bytes() / layers / experts)};
  };
  run_experts(x, choices, gates, weights("gate_up", gate_up), weights("down", down), layers, experts, first_bias,
              second_bias, layer, rows, *out, *sorted, *activations, isa, activation);
}

void add_low_rank(Floats<2> y, Floats<2> x, Any down, Any up, Ints<3> ranks, Ints<1> choices, Ints<1> widths,
                  Scalar layer, Scalar rows, Out<Floats<2>> out, int64_t isa, bool gated, int64_t activation) {
  const int64_t layers = size(ranks, 0), adapters = size(ranks, 1), parts = size(ranks, 2), count = real_rows(rows, x);
  const int64_t tokens = size(x, 0), inputs = within("the inputs", size(x, 1), 1, 1 << 30), outputs = size(y, 1);
  expect_shape("up", up, {layers, adapters, kAnySize, outputs});
  const int64_t rank = size(up, 2);
  expect_shape("down", down, {layers, adapters, parts, rank / 8 * 8, inputs});
  expect_shape("up", up, {layers, adapters, rank / 8 * 8, outputs});
  expect_shape("y", y, {tokens, outputs});
  expect_shape("the choices", choices, {tokens});
  expect_shape("the widths", widths, {parts});
  expect_shape("the result", *out, {tokens, gated ? outputs / 2 : outputs});
  if (down.element_type() != up.element_type()) refuse("down and up must have one type");
  const auto* own_ranks = static_cast<const int32_t*>(at_layer(ranks, layer));
  int64_t total = 0;
  for (int64_t part = 0; part < parts; ++part) total += within("a width", widths.typed_data()[part], 0, outputs);
  within("the sum of the widths", total, outputs, outputs);

  const SortedAssignments sorted(choices.typed_data(), count, adapters + 1);
  std::vector<int64_t> order(count);
  for (int64_t row = 0; row < count; ++row) order[within("an adapter's run", sorted.places[row], 0, count - 1)] = row;
  std::vector<AdapterTile> tiles;
  for (int64_t adapter = 0; adapter <= adapters; ++adapter) {
    for (int64_t at = sorted.starts[adapter], end = sorted.starts[adapter + 1]; at < end; at += kAdapterTileRows) {
      for (int64_t i = 0; adapter < adapters && i < parts; ++i) within("a rank", own_ranks[adapter * parts + i], 0, rank);
      tiles.push_back({order.data() + at, std::min(kAdapterTileRows, end - at), adapter});
    }
  }
  kernels(isa).add_low_rank({y.typed_data(), x.typed_data(), at_layer(down, layer), at_layer(up, layer),
                             type_of("a bank", down), own_ranks, widths.typed_data(), tiles.data(), out->typed_data(),
                             int64_t(tiles.size()), adapters, parts, rank, inputs, outputs, gated,
                             activation_of(activation)});
}

// A call with only its weights set, from entry `layer` of their stacks. With `experts`, that axis follows the layers.
MatmulCall quantized_at(Any codes, Any scales, Any zeros, int64_t kind, int64_t group, int64_t panels, int64_t inputs,
                        int64_t layer, int64_t experts = 0) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  Scaling scaling = scaling_for(Codes(within("the kind of codes", kind, 0, 2)), within("the group", group, 0, kMost),
                                within("the number of inputs", inputs, 1, kMost));
  const int64_t layers = codes.dimensions().size() ? size(codes, 0) : 0;
  const auto at = [&](const char* name, Any stack, bool typed, int64_t lines, int64_t line) {
    if (experts) expect_shape(name, stack, {layers, experts, panels, lines, line});
    if (!experts) expect_shape(name, stack, {layers, panels, lines, line});
    if (!typed) refuse("packed codes must be uint8, their scales float16 or float32, and zero points int8");
    const int64_t index = within("layer", layer, 0, layers - 1);
    return static_cast<const char*>(stack.untyped_data()) + stack.size_bytes() / layers * index;
  };
  const int64_t line = scaling.codes == Codes::kFp8 ? kLanes : 4 * kLanes;
  const void* weights = at("packed codes for these inputs and features", codes, codes.element_type() == ffi::U8,
                           scaling.panel_bytes / line, line);
  scaling.type = type_of("scales", scales);
  scaling.scales = at("packed scales", scales, scaling.type != Type::kBFloat16, scaling.groups, kLanes);
  if (zeros.element_count()) {
    const char* found = at("packed zero points", zeros, zeros.element_type() == ffi::S8, scaling.groups, kLanes);
    scaling.zeros = reinterpret_cast<const int8_t*>(found);
  }
  MatmulCall call{nullptr, weights};
  call.scaling = scaling;
  return call;
}

void give_scratch(Scaling& scaling, Any rounded, int64_t rows, bool vnni) {
  within("the bytes of scratch", rows * scaling.rounded_bytes, 0, rounded.size_bytes());
  scaling.rounded = rounded.untyped_data(), scaling.vnni = vnni && has_vnni();
}

void quantized_matmul(Floats<2> x, Any codes, Any scales, Any zeros, Floats<2> bias, Scalar layer, Scalar rows,
                      Out<Floats<2>> out, Out<Any> rounded, int64_t isa, int64_t kind, int64_t group, bool vnni,
                      bool gated, int64_t activation) {
  const int64_t inputs = size(x, 1), features = size(*out, 1), panels = count_panels(features, gated);
  MatmulCall call = quantized_at(codes, scales, zeros, kind, group, panels, inputs, *layer.typed_data());
  call.x = x.typed_data(), call.out = out->typed_data(), call.rows = real_rows(rows, x);
  call.inputs = inputs, call.features = features, call.gated = gated, call.activation = activation_of(activation);
  call.bias = gated ? nullptr : optional_at_layer("bias", bias, {kAnySize, features}, layer);
  give_scratch(call.scaling, *rounded, call.rows, vnni);
  kernels(isa).quantized_matmul(call);
}

void quantized_experts(Floats<2> x, Ints<2> choices, Floats<2> gates, Any codes, Any scales, Any zeros, Any down_codes,
                       Any down_scales, Any down_zeros, Floats<3> first_bias, Floats<3> second_bias, Scalar layer,
                       Scalar rows, Out<Floats<2>> out, Out<Floats<2>> sorted, Out<Floats<2>> activations,
                       Out<Any> rounded, int64_t isa, int64_t kind, int64_t group, int64_t down_kind,
                       int64_t down_group, bool vnni, int64_t activation) {
  const int64_t hidden = size(x, 1), inner = size(*activations, 1), index = *layer.typed_data();
  expect_shape("the experts' packed codes", codes, {kAnySize, kAnySize, kAnySize, kAnySize, kAnySize});
  if (codes.element_count() == 0) refuse("the experts' weights must not be empty");
  const int64_t layers = size(codes, 0), experts = size(codes, 1);
  const int64_t panels = count_panels(inner, true), down_panels = count_panels(hidden, false);
  MatmulCall up = quantized_at(codes, scales, zeros, kind, group, panels, hidden, index, experts);
  MatmulCall down =
      quantized_at(down_codes, down_scales, down_zeros, down_kind, down_group, down_panels, inner, index, experts);
  for (MatmulCall* call : {&up, &down}) give_scratch(call->scaling, *rounded, choices.element_count(), vnni);
  run_experts(x, choices, gates, {up, panels * up.scaling.panel_bytes}, {down, down_panels * down.scaling.panel_bytes},
              layers, experts, first_bias, second_bias, layer, rows, *out, *sorted, *activations, isa, activation);
}

void quantized_take_rows(Any codes, Any scales, Any zeros, Ints<1> ids, Out<Floats<2>> out, int64_t kind,
                         int64_t group) {
  const int64_t inputs = size(*out, 1), count = size(ids, 0);
  expect_shape("packed codes", codes, {1, kAnySize, kAnySize, kAnySize});
  const MatmulCall table = quantized_at(codes, scales, zeros, kind, group, size(codes, 1), inputs, 0);
  for (int64_t row = 0; row < count; ++row) within("a token id", ids.typed_data()[row], 0, size(codes, 1) * kLanes - 1);
  parallel_for(ceil_div(count, kLanes), [&](int64_t task) {
    for (int64_t row = task * kLanes; row < std::min(count, (task + 1) * kLanes); ++row) {
      dequantize_row(table.weights, table.scaling, ids.typed_data()[row], inputs, out->typed_data() + row * inputs);
    }
  });
}

template <class T> void copy_row(const void* weights, int64_t id, int64_t inputs, bool paired, void* out, int64_t row) {
  const int lane = id % kLanes;
  const T* from = static_cast<const T*>(weights) + (id - lane) * inputs + (paired ? paired_slot(lane) : lane);
  for (int64_t k = 0; k < inputs; ++k) static_cast<T*>(out)[row * inputs + k] = from[k * kLanes];
}

void take_rows(Any weights, Ints<1> ids, Out<Any> out) {
  const int64_t inputs = size(*out, 1), count = size(ids, 0);
  expect_shape("packed weights for these features", weights, {1, kAnySize, inputs, kLanes});
  const Type type = type_of("weights", weights);
  for (int64_t row = 0; row < count; ++row) {
    within("a token id", ids.typed_data()[row], 0, size(weights, 1) * kLanes - 1);
  }
  const auto copy = type == Type::kFloat32 ? copy_row<uint32_t> : copy_row<uint16_t>;
  parallel_for(ceil_div(count, kLanes), [&](int64_t task) {
    for (int64_t row = task * kLanes; row < std::min(count, (task + 1) * kLanes); ++row) {
      copy(weights.untyped_data(), ids.typed_data()[row], inputs, type == Type::kBFloat16, out->untyped_data(), row);
    }
  });
}

void rms_norm(Floats<2> x, Floats<2> residual, Floats<2> weights, Scalar layer, Scalar rows, Out<Floats<2>> out,
              Out<Floats<2>> total, int64_t isa, float eps) {
  const int64_t hidden = within("the hidden size", size(x, 1), 1, std::numeric_limits<int32_t>::max());
  expect_shape("residual", residual, {size(x, 0), hidden});
  expect_shape("weights", weights, {kAnySize, hidden});
  kernels(isa).rms_norm({x.typed_data(), residual.typed_data(), static_cast<const float*>(at_layer(weights, layer)),
                         out->typed_data(), total->typed_data(), real_rows(rows, x), hidden, eps});
}

const int32_t* checked_destinations(Ints<1> destinations, int64_t tokens, int64_t rows, const Cache& cache) {
  expect_shape("destinations", destinations, {tokens});
  for (int64_t row = 0; row < rows; ++row) {
    within("a destination", destinations.typed_data()[row], -1, cache.pages * cache.page_size - 1);
  }
  return destinations.typed_data();
}

// The first argument is the cache, which is the same buffer as the result `stack`.
void rotate_and_store(Any, Floats<2> qkv, Floats<2> rotation, Floats<3> head_norms, Ints<1> destinations, Scalar layer,
                      Scalar rows, Out<Floats<3>> queries, Out<Any> stack, int64_t isa, float eps) {
  const Cache cache = cache_at(*stack, layer);
  const int64_t tokens = size(qkv, 0), heads = size(*queries, 1), count = real_rows(rows, qkv);
  expect_shape("qkv", qkv, {tokens, (heads + 2 * cache.kv_heads) * cache.head_dim});
  expect_shape("rotation", rotation, {tokens, cache.head_dim});
  const int32_t* places = checked_destinations(destinations, tokens, count, cache);
  const float* norms = optional_at_layer("head_norms", head_norms, {kAnySize, 2, cache.head_dim}, layer);
  kernels(isa).rotate_and_store({qkv.typed_data(), rotation.typed_data(), norms, places, queries->typed_data(), cache,
                                 count, heads, eps});
}

void rotate_and_store_latent(Any, Floats<3> heads, Floats<2> latents, Floats<2> rotation, Floats<2> norms,
                             Ints<1> destinations, Scalar layer, Scalar rows, Out<Floats<3>> queries, Out<Any> stack,
                             int64_t isa, float eps) {
  const int64_t latent = within("the latent size", size(latents, 1), 1, std::numeric_limits<int32_t>::max());
  const Cache cache = cache_at(*stack, layer, latent);
  const int64_t tokens = size(latents, 0), query_heads = size(*queries, 1), count = real_rows(rows, latents);
  expect_shape("heads", heads, {tokens, query_heads + 1, cache.head_dim - latent});
  expect_shape("rotation", rotation, {tokens, cache.head_dim - latent});
  expect_shape("norms", norms, {kAnySize, latent});
  kernels(isa).rotate_and_store_latent({heads.typed_data(), latents.typed_data(), rotation.typed_data(),
                                        static_cast<const float*>(at_layer(norms, layer)),
                                        checked_destinations(destinations, tokens, count, cache),
                                        queries->typed_data(), cache, count, query_heads, eps});
}

// A result that is narrower than the queries means that the cache holds latents of that size.
void attention(Floats<3> queries, Any stack, Ints<1> query_starts, Ints<1> kv_lengths, Ints<2> page_table,
               Floats<2> sinks, Scalar layer, Scalar window, Out<Floats<3>> out, int64_t isa, float scale,
               float soft_cap) {
  const Cache cache = cache_at(stack, layer, size(*out, 2) == size(queries, 2) ? 0 : size(*out, 2));
  const int64_t heads = size(queries, 1), group = heads / cache.kv_heads, sequences = size(kv_lengths, 0);
  expect_shape("queries", queries, {kAnySize, std::max<int64_t>(group, 1) * cache.kv_heads, cache.head_dim});
  expect_shape("query_starts", query_starts, {sequences + 1});
  expect_shape("page_table", page_table, {sequences, kAnySize});
  const int64_t reach = *window.typed_data() > 0 ? *window.typed_data() : std::numeric_limits<int32_t>::max();
  const int32_t* starts = query_starts.typed_data();

  std::vector<QueryTile> whole;
  for (int64_t i = 0; i < sequences; ++i) {
    const int64_t start = within("a query start", starts[i], 0, size(queries, 0));
    const int64_t count = within("a query start", starts[i + 1], start, size(queries, 0)) - start;
    const int64_t length = kv_lengths.typed_data()[i];
    if (count == 0 || length == 0) continue;
    within("a sequence's length", length, count, size(page_table, 1) * cache.page_size);
    const int32_t* pages = page_table.typed_data() + i * size(page_table, 1);
    const int64_t first_key = std::max<int64_t>(length - count + 1 - reach, 0);
    for (int64_t page = first_key / cache.page_size; page * cache.page_size < length; ++page) {
      within("a page id", pages[page], 0, cache.pages - 1);
    }
    whole.push_back({pages, start, length - count, 0, count * group});
  }
  const AttentionTasks tasks(whole, cache, heads, reach, thread_count());
  kernels(isa).attention({queries.typed_data(), out->typed_data(), cache, tasks.tiles.data(),
                          int64_t(tasks.tiles.size()), heads, reach, scale, soft_cap,
                          optional_at_layer("sinks", sinks, {kAnySize, heads}, layer), tasks.split_tokens.data(),
                          int64_t(tasks.split_tokens.size())});
}

void sample(Floats<2> logits, Floats<1> temperature, Ints<1> top_k, Floats<1> top_p, Floats<1> min_p,
            ffi::BufferR2<ffi::U32> keys, Scalar rows, Out<Ints<1>> tokens, Out<Floats<1>> floors, int64_t isa) {
  const int64_t padded = size(logits, 0), count = real_rows(rows, logits);
  expect_shape("temperature", temperature, {padded});
  expect_shape("top_k", top_k, {padded});
  expect_shape("top_p", top_p, {padded});
  expect_shape("min_p", min_p, {padded});
  expect_shape("keys", keys, {padded, 2});
  kernels(isa).sample({logits.typed_data(), temperature.typed_data(), top_p.typed_data(), min_p.typed_data(),
                       top_k.typed_data(), keys.typed_data(), tokens->typed_data(), floors->typed_data(), count,
                       size(logits, 1)});
  // Padding rows get a valid token, so that a caller may look all of them up.
  std::fill(tokens->typed_data() + count, tokens->typed_data() + padded, 0);
  std::fill(floors->typed_data() + count, floors->typed_data() + padded, 0);
}

void logsumexp(Floats<2> logits, Scalar rows, Out<Floats<1>> out, int64_t isa) {
  kernels(isa).logsumexp({logits.typed_data(), out->typed_data(), real_rows(rows, logits), size(logits, 1)});
}

void layer_norm(Floats<2> x, Floats<2> residual, Floats<2> weights, Scalar layer, Scalar rows, Out<Floats<2>> out,
                int64_t isa, float eps) {
  const int64_t hidden = within("the hidden size", size(x, 1), 1, std::numeric_limits<int32_t>::max());
  expect_shape("residual", residual, {size(x, 0), hidden});
  expect_shape("weights", weights, {kAnySize, 2 * hidden});
  kernels(isa).layer_norm({x.typed_data(), residual.typed_data(), static_cast<const float*>(at_layer(weights, layer)),
                           out->typed_data(), nullptr, real_rows(rows, x), hidden, eps});
}

// The first argument is the same buffer as the result.
void pointwise(Floats<2>, Scalar rows, Out<Floats<2>> x, int64_t isa, int64_t function) {
  const auto chosen = Pointwise(within("the function", function, 0, 3));
  kernels(isa).pointwise({x->typed_data(), real_rows(rows, *x) * size(*x, 1), chosen});
}

// How many sequences there are, up to the last that has a row.
int64_t checked_sequences(Ints<1> starts, int64_t tokens) {
  int64_t sequences = 0;
  for (int64_t i = 0, previous = 0; i < size(starts, 0); ++i) {
    const int64_t start = within("a sequence's start", starts.typed_data()[i], previous, tokens);
    if (start > previous) sequences = i;
    previous = start;
  }
  return sequences;
}

void bidirectional_attention(Floats<2> qkv, Ints<1> starts, Floats<2> bias, Out<Floats<2>> out, int64_t isa,
                             int64_t heads, float scale) {
  const int64_t head_dim = size(*out, 1) / within("heads", heads, 1, size(*out, 1)), reach = size(bias, 1) / 2;
  expect_shape("qkv", qkv, {size(*out, 0), 3 * heads * head_dim});
  if (bias.element_count()) expect_shape("bias", bias, {heads, 2 * reach + 1});
  kernels(isa).bidirectional_attention({qkv.typed_data(), starts.typed_data(),
                                        bias.element_count() ? bias.typed_data() : nullptr, out->typed_data(),
                                        checked_sequences(starts, size(qkv, 0)), heads, head_dim, reach, scale});
}

void pool(Floats<2> x, Ints<1> starts, Out<Floats<2>> out, int64_t isa, int64_t mode) {
  expect_shape("the result", *out, {size(starts, 0) - 1, size(x, 1)});
  checked_sequences(starts, size(x, 0));
  kernels(isa).pool({x.typed_data(), starts.typed_data(), out->typed_data(), size(*out, 0), size(x, 1),
                     Pooling(within("the mode", mode, 0, 3))});
}

// Asks for huge pages where the system has them. With small ones, every 16 keys would cost a TLB miss.
void allocate([[maybe_unused]] Out<Any> out) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = uintptr_t(out->untyped_data());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + out->size_bytes()) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Makes a handler of a function that throws.
template <auto Function> struct Handler;
template <class... Arguments, void (*Function)(Arguments...)> struct Handler<Function> {
  static ffi::Error call(Arguments... arguments) {
    try {
      Function(arguments...);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(error.what());
    }
  }
};

}  // namespace

#define HANDLER(name, binding)                                        \
  EXPORT XLA_FFI_Error* pallas_##name(XLA_FFI_CallFrame* call_frame); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(pallas_##name, Handler<name>::call, ffi::Ffi::Bind() binding)

HANDLER(matmul, .Arg<Floats<2>>().Arg<Any>().Arg<Floats<2>>().Arg<Scalar>().Arg<Scalar>()
                .Ret<Floats<2>>().Attr<int64_t>("isa").Attr<bool>("gated").Attr<int64_t>("activation"));
HANDLER(matmul_per_head, .Arg<Floats<3>>().Arg<Any>().Arg<Scalar>().Arg<Scalar>()
                         .Ret<Floats<3>>().Attr<int64_t>("isa"));
HANDLER(route, .Arg<Floats<2>>().Arg<Scalar>().Ret<Ints<2>>().Ret<Floats<2>>()
               .Attr<int64_t>("isa").Attr<bool>("renormalize"));
HANDLER(route_by_group, .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Scalar>().Arg<Scalar>().Ret<Ints<2>>().Ret<Floats<2>>()
                        .Attr<int64_t>("isa").Attr<int64_t>("groups").Attr<int64_t>("top_groups")
                        .Attr<bool>("renormalize").Attr<float>("scale"));
HANDLER(apply_experts, .Arg<Floats<2>>().Arg<Ints<2>>().Arg<Floats<2>>().Arg<Any>().Arg<Any>()
                       .Arg<Floats<3>>().Arg<Floats<3>>().Arg<Scalar>().Arg<Scalar>()
                       .Ret<Floats<2>>().Ret<Floats<2>>().Ret<Floats<2>>()
                       .Attr<int64_t>("isa").Attr<int64_t>("activation"));
HANDLER(add_low_rank, .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Any>().Arg<Any>().Arg<Ints<3>>().Arg<Ints<1>>()
                      .Arg<Ints<1>>().Arg<Scalar>().Arg<Scalar>()
                      .Ret<Floats<2>>().Attr<int64_t>("isa").Attr<bool>("gated").Attr<int64_t>("activation"));
HANDLER(quantized_matmul, .Arg<Floats<2>>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Floats<2>>()
                          .Arg<Scalar>().Arg<Scalar>().Ret<Floats<2>>().Ret<Any>()
                          .Attr<int64_t>("isa").Attr<int64_t>("codes").Attr<int64_t>("group").Attr<bool>("vnni")
                          .Attr<bool>("gated").Attr<int64_t>("activation"));
HANDLER(quantized_experts, .Arg<Floats<2>>().Arg<Ints<2>>().Arg<Floats<2>>()
                           .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>()
                           .Arg<Floats<3>>().Arg<Floats<3>>().Arg<Scalar>().Arg<Scalar>()
                           .Ret<Floats<2>>().Ret<Floats<2>>().Ret<Floats<2>>().Ret<Any>()
                           .Attr<int64_t>("isa").Attr<int64_t>("codes").Attr<int64_t>("group")
                           .Attr<int64_t>("down_codes").Attr<int64_t>("down_group")
                           .Attr<bool>("vnni").Attr<int64_t>("activation"));
HANDLER(quantized_take_rows, .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Ints<1>>().Ret<Floats<2>>()
                             .Attr<int64_t>("codes").Attr<int64_t>("group"));
HANDLER(take_rows, .Arg<Any>().Arg<Ints<1>>().Ret<Any>());
HANDLER(rms_norm, .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Scalar>().Arg<Scalar>()
                  .Ret<Floats<2>>().Ret<Floats<2>>().Attr<int64_t>("isa").Attr<float>("eps"));
HANDLER(rotate_and_store, .Arg<Any>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<3>>().Arg<Ints<1>>()
                          .Arg<Scalar>().Arg<Scalar>()
                          .Ret<Floats<3>>().Ret<Any>().Attr<int64_t>("isa").Attr<float>("eps"));
HANDLER(rotate_and_store_latent, .Arg<Any>().Arg<Floats<3>>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<2>>()
                                 .Arg<Ints<1>>().Arg<Scalar>().Arg<Scalar>()
                                 .Ret<Floats<3>>().Ret<Any>().Attr<int64_t>("isa").Attr<float>("eps"));
HANDLER(attention, .Arg<Floats<3>>().Arg<Any>().Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<2>>().Arg<Floats<2>>()
                   .Arg<Scalar>().Arg<Scalar>()
                   .Ret<Floats<3>>().Attr<int64_t>("isa").Attr<float>("scale").Attr<float>("soft_cap"));
HANDLER(sample, .Arg<Floats<2>>().Arg<Floats<1>>().Arg<Ints<1>>().Arg<Floats<1>>().Arg<Floats<1>>()
                .Arg<ffi::BufferR2<ffi::U32>>().Arg<Scalar>().Ret<Ints<1>>().Ret<Floats<1>>().Attr<int64_t>("isa"));
HANDLER(logsumexp, .Arg<Floats<2>>().Arg<Scalar>().Ret<Floats<1>>().Attr<int64_t>("isa"));
HANDLER(layer_norm, .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Scalar>().Arg<Scalar>()
                    .Ret<Floats<2>>().Attr<int64_t>("isa").Attr<float>("eps"));
HANDLER(pointwise, .Arg<Floats<2>>().Arg<Scalar>().Ret<Floats<2>>().Attr<int64_t>("isa").Attr<int64_t>("function"));
HANDLER(bidirectional_attention, .Arg<Floats<2>>().Arg<Ints<1>>().Arg<Floats<2>>()
                                 .Ret<Floats<2>>().Attr<int64_t>("isa").Attr<int64_t>("heads").Attr<float>("scale"));
HANDLER(pool, .Arg<Floats<2>>().Arg<Ints<1>>().Ret<Floats<2>>().Attr<int64_t>("isa").Attr<int64_t>("mode"));
HANDLER(allocate, .Ret<Any>());

}  // namespace pallas_kernels
