// Calls the C functions for a language model's layers with arguments that are nearly right.

#include <array>
#include <vector>

#include "kiln/tests/fuzz/c_checks.h"
#include "kiln/tests/fuzz/targets.h"

namespace kiln::fuzz {
namespace {

int32_t AnyFloat(CArguments& draw) { return KILN_F32 + draw.Below(3); }

void Attend(CArguments& draw, const kiln_context* context) {
  const int64_t kv_heads = 1 + draw.Below(2);
  const auto heads = draw.Mostly(kv_heads * (1 + draw.Below(3)));
  const auto queries = draw.Mostly<int64_t>(1 + draw.Below(20));
  const int rows = 1 + draw.Below(100);
  const int64_t depth = std::array{32, 5, 64, 1}[draw.Below(4)];
  const auto batch = draw.Mostly<int64_t>(1 + draw.Below(2));
  const auto scale = static_cast<float>(draw.Scalar());
  kiln_attention_options options = {.size = draw.Size<kiln_attention_options>(),
                                    .scale = draw.Below(2) == 1 ? &scale : nullptr,
                                    .causal = draw.Below(2),
                                    .window = draw.Mostly<int64_t>(int64_t{7} * draw.Below(3))};
  if (draw.Below(4) == 1) options.soft_cap = static_cast<float>(draw.Scalar());
  if (draw.Below(4) == 1) options.alibi_slopes = draw.View(AnyFloat(draw), {heads});
  if (draw.Below(4) == 1) options.sinks = draw.View(AnyFloat(draw), {heads});
  const auto cache = [&](const char*& type) {
    const int kind = draw.Below(6);
    type = std::array<const char*, 6>{nullptr, nullptr, nullptr, "q8_0", "q4_0", "q4_k"}[kind];
    const int64_t elements = kind < 3 ? depth : depth / 32 * (kind == 3 ? 34 : 18);
    return draw.View(kind < 3 ? KILN_F32 + kind : KILN_U8,
                     {batch, kv_heads, draw.Mostly<int64_t>(rows), elements});
  };
  kiln_attention_inputs inputs = {draw.View(AnyFloat(draw), {batch, heads, queries, depth}),
                                  cache(options.k_type), cache(options.v_type)};
  int64_t keys = rows;
  if (draw.Below(3) == 1) {
    keys = draw.Mostly<int64_t>(draw.Below(100));
    inputs.key_rows = draw.Indices({keys}, rows);
  }
  if (const int mask = draw.Below(4); mask > 0)
    inputs.mask = draw.View(std::array{KILN_F32, KILN_F16, KILN_U8}[mask - 1], {queries, keys});
  const kiln_view output =
      draw.Rarely() ? inputs.q : draw.View(AnyFloat(draw), {batch, heads, queries, depth});
  kiln_call call = draw.Call(depth);
  LendExactScratch(draw, call, [&](size_t* bytes) {
    return kiln_attention_scratch_bytes(context, &inputs, &output, &options, &call, bytes);
  });
  RunInto(output, [&] {
    return kiln_attention(context, draw.MostlyNotNull(&inputs), &output, &options, &call);
  });

  Handle<kiln_attention_plan, kiln_attention_plan_destroy> plan;
  Succeeds(kiln_plan_attention(context, &options, draw.MostlyNotNull(&plan.pointer)));
  size_t bytes = 0;
  Succeeds(kiln_attention_plan_scratch_bytes(plan.pointer, &inputs, &output, &call, &bytes));
  std::array<char, 16> text;
  Succeeds(kiln_attention_plan_describe(plan.pointer, &inputs, &output, text.data(), text.size()));
  // A warm-up makes its own operands, and takes as long as they are large.
  const bool is_small = inputs.q.data != nullptr && inputs.k.data != nullptr &&
                        inputs.v.data != nullptr && output.data != nullptr && keys <= 100;
  if (is_small && draw.Below(4) == 1)
    Succeeds(kiln_attention_plan_warm_up(plan.pointer, &inputs, &output, &call));
  RunInto(output, [&] { return kiln_attention_plan_run(plan.pointer, &inputs, &output, &call); });
}

constexpr int64_t kExpertDepth = 256;

// Of any type, from bytes that are all alike.
void WrapExpert(CArguments& draw, int32_t type, int64_t n, kiln_weights** weights) {
  kiln_weight_type_info info = {.size = draw.Size<kiln_weight_type_info>()};
  if (!Succeeds(kiln_weight_type_get_info(draw.Mostly(type), &info))) return;
  Succeeds(kiln_weight_type_of_ggml(draw.Mostly(info.ggml_type), &info));
  kiln_pack_options options = {.size = sizeof options, .type = info.name};
  if (!Succeeds(kiln_packed_weights_bytes(n, kExpertDepth, &options, &options.memory_bytes)))
    return;
  // The memory ends at a guard page, and must start at a multiple of 64.
  options.memory_bytes += -options.memory_bytes % 64;
  options.memory = draw.Memory(options.memory_bytes);
  Succeeds(kiln_weights_wrap(n, kExpertDepth, &options, weights));
}

void ReadBack(CArguments& draw, const kiln_weights* weights, int n) {
  const std::array<int32_t, 2> columns = {draw.Mostly(draw.Below(n)), draw.Mostly(n - 1)};
  const kiln_view rows = draw.View(AnyFloat(draw), {2, kExpertDepth});
  RunInto(rows, [&] {
    return kiln_weights_unpack_columns(weights, draw.MostlyNotNull(columns.data()), 2, &rows);
  });
  kiln_weights_info info = {.size = sizeof info};
  size_t bytes = 0;
  if (Succeeds(kiln_weights_get_info(weights, &info)))
    Succeeds(kiln_block_bytes(info.type, n, kExpertDepth, &bytes));
  bytes = draw.Mostly(bytes);
  Succeeds(kiln_weights_export_blocks(weights, draw.MostlyNotNull(draw.Memory(bytes)), bytes));
}

void Route(CArguments& draw, const kiln_context* context) {
  const int32_t type = draw.Below(kiln_weight_type_count());
  const int n = 1 + draw.Below(40);
  std::array<WeightsHandle, 2> experts;
  for (WeightsHandle& expert : experts) WrapExpert(draw, type, n, &expert.pointer);
  ReadBack(draw, experts[0].pointer, n);

  const auto tokens = draw.Mostly<int64_t>(1 + draw.Below(14));
  const int64_t slots = 1 + draw.Below(3);
  const int64_t rows = tokens > 0 && tokens < 100 && draw.Below(2) == 1 ? tokens * slots : tokens;
  kiln_input a = {draw.View(AnyFloat(draw), {rows, kExpertDepth})};
  kiln_call call = draw.Call(n);
  Handle<kiln_activations, kiln_activations_destroy> activations;
  if (size_t bytes = 0;
      draw.Below(2) == 1 &&
      Succeeds(kiln_activations_bytes(context, experts[0].pointer, draw.Mostly(rows), &bytes))) {
    bytes = draw.Mostly(bytes);
    Succeeds(kiln_activations_wrap(context, experts[0].pointer, draw.Mostly(rows),
                                   draw.Memory(bytes), bytes, &activations.pointer));
    Succeeds(kiln_activations_quantize(activations.pointer, draw.MostlyNotNull(&a), &call));
    kiln_activations_suit(activations.pointer, experts[1].pointer);
    a = {.source = kiln_activations_source(activations.pointer)};
    const kiln_input w = {.weights = experts[1].pointer};
    const kiln_view product = draw.View(KILN_F32, {rows, n});
    RunInto(product,
            [&] { return kiln_matmul(AnyContext(draw), &a, &w, &product, nullptr, &call); });
  }

  const std::array<const kiln_weights*, 2> list = {experts[0].pointer, experts[1].pointer};
  const size_t count = draw.Rarely() ? draw.Below(2) : 2;
  const kiln_view ids = draw.Indices({tokens, slots}, 2);
  const kiln_view c = draw.View(AnyFloat(draw), {tokens, slots, n});
  const kiln_expert_options options = {draw.Size<kiln_expert_options>(),
                                       std::array{0, 1, -1}[draw.Below(3)], draw.Below(2)};
  LendExactScratch(draw, call, [&](size_t* bytes) {
    return kiln_matmul_experts_scratch_bytes(context, &a, list.data(), count, &ids, &c, &options,
                                             &call, bytes);
  });
  RunInto(c, [&] {
    return kiln_matmul_experts(context, &a, draw.MostlyNotNull(list.data()), count, &ids, &c,
                               &options, &call);
  });
}

}  // namespace

void CAttention(absl::string_view bytes) {
  CArguments draw(bytes);
  Attend(draw, AnyContext(draw));
}

void CExperts(absl::string_view bytes) {
  CArguments draw(bytes);
  Route(draw, AnyContext(draw));
}

}  // namespace kiln::fuzz
