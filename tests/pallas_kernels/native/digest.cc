// Runs every kernel on fixed inputs of awkward sizes and prints a hash of each result, so that builds which Python
// cannot load (for Arm, or with a sanitizer) can be compared with one that it can. Buffers have no slack.

#include <cstdio>
#include <cstring>
#include <vector>

#include "pallas_kernels/native/calls.h"
#include "pallas_kernels/native/attention_tasks.h"
#include "pallas_kernels/native/experts.h"
#include "pallas_kernels/native/pool.h"

using namespace pallas_kernels;
using Floats = std::vector<float>;

static uint32_t next() {
  static uint32_t state = 1;
  return (state = state * 1664525 + 1013904223) >> 8;
}

static Floats floats(int64_t count) {
  Floats values(count);
  for (float& value : values) value = (int32_t(next()) - (1 << 23)) * 0x1p-23f;
  return values;
}

// The bytes of `count` values below 1 in size.
static std::vector<uint16_t> stored(Type type, int64_t count) {
  std::vector<uint16_t> words(type == Type::kFloat32 ? 2 * count : count);
  for (uint16_t& word : words) word = (next() & 0x81FF) | (type == Type::kFloat16 ? 0x3400 : 0x3C00);
  return words;
}

template <class T> static void report(const char* name, const std::vector<T>& values) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(T); ++i) hash = (hash ^ bytes[i]) * 0x100000001B3;
  printf("%s %016llx\n", name, static_cast<unsigned long long>(hash));
}

static void matmul(Type type, int64_t rows, bool gated) {
  const int64_t inputs = 37, features = 75;
  const auto weights = stored(type, ceil_div(features, gated ? 16 : 32) * 32 * inputs);
  Floats x = floats(rows * inputs), bias = floats(features), out(rows * features);
  const float* added = gated ? nullptr : bias.data();
  ISA.matmul({x.data(), weights.data(), type, added, out.data(), rows, inputs, features, gated});
  report("matmul", out);
}

static void quantized(Codes codes, int64_t group, int64_t rows) {
  const int64_t inputs = 141, features = 75, panels = 6;
  Scaling scaling = scaling_for(codes, group, inputs);
  std::vector<uint8_t> weights(panels * scaling.panel_bytes), rounded(rows * scaling.rounded_bytes);
  std::vector<int8_t> zeros(panels * scaling.groups * kLanes);
  for (uint8_t& code : weights) code = next();
  for (int8_t& zero : zeros) zero = int(next() % 16) - 8;
  const auto scales = stored(scaling.type = group == 32 ? Type::kFloat16 : Type::kFloat32, zeros.size());
  scaling.scales = scales.data(), scaling.rounded = rounded.data();
  scaling.zeros = codes == Codes::kFp8 || group == 32 ? nullptr : zeros.data();
  Floats x = floats(rows * inputs), out(rows * features);
  ISA.quantized_matmul({x.data(), weights.data(), {}, nullptr, out.data(), rows, inputs, features, false, {}, scaling});
  report("quantized", out);
}

static void experts(Type type, int64_t rows, Activation activation) {
  const int64_t count = 5, top_k = 2, hidden = 37, inner = 21, bytes = type == Type::kFloat32 ? 4 : 2;
  Floats logits = floats(rows * count), gates(rows * top_k), x = floats(rows * hidden), out(x.size());
  std::vector<int32_t> choices(gates.size());
  ISA.route({logits.data(), choices.data(), gates.data(), rows, count, top_k, rows % 2 == 0});
  const auto gate_up = stored(type, count * 64 * hidden), down = stored(type, count * 64 * inner);
  Floats bias = floats(count * 2 * inner), sorted(rows * top_k * hidden), middle(rows * top_k * inner);
  const SortedAssignments assignments(choices.data(), choices.size(), count);
  const auto first = assignments.products(
      {sorted.data(), gate_up.data(), type, bias.data(), middle.data(), 0, hidden, inner, true, activation},
      64 * hidden * bytes);
  const auto second = assignments.products(
      {middle.data(), down.data(), type, nullptr, sorted.data(), 0, inner, hidden, false}, 64 * inner * bytes);
  std::vector<int64_t> ends(first.size());
  ISA.apply_experts({x.data(), gates.data(), assignments.places.data(), first.data(), second.data(), ends.data(),
                     sorted.data(), out.data(), int64_t(first.size()), rows, hidden, top_k});
  report("gates", gates), report("experts", out);
}

static void low_rank(Type type, bool gated) {
  const int64_t rows = 9, inputs = 37, rank = 8, adapters = 2, tokens[] = {0, 2, 3, 5, 8, 7, 1, 4, 6};
  const int32_t widths[] = {75, 75}, ranks[] = {3, 0, 8, 5};
  const auto down = stored(type, adapters * 2 * rank * inputs), up = stored(type, adapters * rank * 150);
  const AdapterTile tiles[] = {{tokens, 5, 1}, {tokens + 5, 1, 0}, {tokens + 6, 3, adapters}};
  Floats y = floats(rows * 150), x = floats(rows * inputs), out(rows * (gated ? 75 : 150));
  ISA.add_low_rank({y.data(), x.data(), down.data(), up.data(), type, ranks, widths, tiles, out.data(), 3, adapters, 2,
                    rank, inputs, 150, gated, Activation::kGelu});
  report("low rank", out);
}

static void attention(Type type, int64_t head_dim, int64_t reach) {
  const int64_t rows = 580, heads = 6, kv_heads = 2, group = 3, pages = 37;
  auto pool = stored(type, pages * kv_heads * 2 * 16 * head_dim);
  const Cache cache{pool.data(), type, pages, kv_heads, 16, head_dim};
  std::vector<int32_t> table(pages), destinations(rows);
  for (int i = 0; i < pages; ++i) table[i] = i * 7 % pages;
  for (int i = 0; i < rows; ++i) destinations[i] = table[i / 16] * 16 + i % 16;
  Floats qkv = floats(rows * (heads + 2 * kv_heads) * head_dim), rotation = floats(rows * head_dim);
  Floats norms = floats(2 * head_dim), queries(rows * heads * head_dim), out(queries.size());
  ISA.rotate_and_store(
      {qkv.data(), rotation.data(), norms.data(), destinations.data(), queries.data(), cache, rows, heads, 1e-5f});
  report("queries", queries), report("cache", pool);

  std::vector<QueryTile> tiles;
  for (int64_t end = rows * group, size = 1; end > 0; end -= size, size = size % kMaxTileQueries + 1) {
    tiles.push_back({table.data(), 0, 0, end > size ? end - size : 0, end});
  }
  const Floats sinks = floats(heads);
  ISA.attention({queries.data(), out.data(), cache, tiles.data(), int64_t(tiles.size()), heads, reach, 0.7f,
                 head_dim % 16 ? 3.f : 0.f, head_dim % 16 ? sinks.data() : nullptr});
  report("attention", out);

  const AttentionTasks last({{table.data(), rows - 1, rows - 1, 0, group}}, cache, heads, reach, 4);
  ISA.attention({queries.data(), out.data(), cache, last.tiles.data(), int64_t(last.tiles.size()), heads, reach, 0.7f, 0,
                 nullptr, last.split_tokens.data(), int64_t(last.split_tokens.size())});
  report("split decode", out);
}

static void latents(Type type, int64_t latent, int64_t rotary) {
  const int64_t rows = 579, heads = 3, width = latent + rotary, pages = 37, features = 21, experts = 21;
  auto pool = stored(type, pages * 16 * width);
  const Cache cache{pool.data(), type, pages, 1, 16, width, latent};
  std::vector<int32_t> table(pages), destinations(rows), choices(rows * 4);
  for (int i = 0; i < pages; ++i) table[i] = i * 7 % pages;
  for (int i = 0; i < rows; ++i) destinations[i] = table[i / 16] * 16 + i % 16;
  Floats turning = floats(rows * (heads + 1) * rotary), x = floats(rows * latent), rotation = floats(rows * rotary);
  Floats norm = floats(latent), turned(rows * heads * rotary), queries = floats(rows * heads * width);
  ISA.rotate_and_store_latent({turning.data(), x.data(), rotation.data(), norm.data(), destinations.data(),
                               turned.data(), cache, rows, heads, 1e-6f});
  report("turned", turned), report("latents", pool);

  Floats out(rows * heads * latent), values(rows * heads * features);
  const AttentionTasks tasks({{table.data(), 0, 0, 0, rows * heads}}, cache, heads, 1 << 30, 4);
  ISA.attention({queries.data(), out.data(), cache, tasks.tiles.data(), int64_t(tasks.tiles.size()), heads, 1 << 30, 1});
  const auto weights = stored(type, heads * 32 * latent);
  ISA.matmul_per_head({{out.data(), weights.data(), type, nullptr, values.data(), rows, latent, features, false},
                       heads, int64_t(2 * weights.size() / heads)});
  report("latent attention", out), report("per head", values);

  Floats logits = floats(rows * experts), biases = floats(experts), gates(choices.size());
  ISA.route_by_group({{logits.data(), choices.data(), gates.data(), rows, experts, 4, true}, biases.data(), 7, 2, 2.5f});
  report("choices by group", choices), report("their gates", gates);
}

static void norm_and_sampling() {
  const int64_t rows = 24, size = 1003;
  Floats x = floats(rows * size), residual = floats(rows * size), weight = floats(size), out(x.size()), total(x.size());
  ISA.rms_norm({x.data(), residual.data(), weight.data(), out.data(), total.data(), rows, size, 1e-5f});
  report("norm", out), report("total", total);

  Floats temperature(rows), top_p(rows), min_p(rows), floors(rows), normalizers(rows);
  std::vector<int32_t> top_k(rows), tokens(rows);
  std::vector<uint32_t> keys(2 * rows);
  for (uint32_t& key : keys) key = next();
  for (int i = 0; i < rows; ++i) {
    temperature[i] = i % 3 * 0.3f, top_k[i] = i & 1 ? 40 : 0, top_p[i] = i & 2 ? 0.8f : 1, min_p[i] = i & 4 ? 0.1f : 0;
  }
  ISA.sample({out.data(), temperature.data(), top_p.data(), min_p.data(), top_k.data(), keys.data(), tokens.data(),
              floors.data(), rows, size});
  ISA.logsumexp({out.data(), normalizers.data(), rows, size});
  report("tokens", tokens), report("floors", floors), report("logsumexp", normalizers);
}

static void encoder(int64_t head_dim, int64_t reach) {
  const std::vector<int32_t> starts = {0, 1, 1, 18, 83};
  const int64_t rows = starts.back(), sequences = 4, heads = 3, hidden = heads * head_dim;
  Floats qkv = floats(rows * 3 * hidden), bias = floats(heads * (2 * reach + 1)), attended(rows * hidden);
  ISA.bidirectional_attention({qkv.data(), starts.data(), reach ? bias.data() : nullptr, attended.data(), sequences,
                               heads, head_dim, reach, 0.5f});
  Floats residual = floats(rows * hidden), weight = floats(2 * hidden), out(rows * hidden), pooled(sequences * hidden);
  ISA.layer_norm({attended.data(), residual.data(), weight.data(), out.data(), nullptr, rows, hidden, 1e-5f});
  report("bidirectional", attended), report("layer norm", out);
  for (int kind = 0; kind < 4; ++kind) {
    Floats x = out;
    ISA.pointwise({x.data(), rows * hidden, Pointwise(kind)});
    ISA.pool({out.data(), starts.data(), pooled.data(), sequences, hidden, Pooling(kind)});
    report("pointwise", x), report("pooled", pooled);
  }
}

int main() {
  set_thread_count(3);
  for (Type type : {Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
    for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 17, 203}) matmul(type, rows, false), matmul(type, rows, true);
    experts(type, 1, Activation::kGelu), experts(type, 30, Activation::kClamped);
    low_rank(type, false), low_rank(type, true);
    attention(type, 64, 1 << 30), attention(type, 58, 100);
    latents(type, 32, 16), latents(type, 35, 6);
  }
  for (Codes codes : {Codes::kInt8, Codes::kInt4, Codes::kFp8}) {
    for (int64_t rows : {1, 9, 203}) quantized(codes, 32, rows), quantized(codes, 0, rows), quantized(codes, 24, rows);
  }
  norm_and_sampling();
  encoder(32, 0), encoder(21, 20);
}
