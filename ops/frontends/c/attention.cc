#include "kiln/ops/attention/attention.h"

#include <cstdio>
#include <memory>

#include "kiln/core/base/string_printf.h"
#include "kiln/ops/frontends/c/boundary.h"

struct kiln_attention_plan {
  std::shared_ptr<kiln::Executor> executor;
  kiln::AttentionPlan plan;
};

namespace kiln::c {
namespace {

// Data without a rank is a mistake, which must not pass for an absent view.
absl::StatusOr<TensorView> OptionalView(const char* name, const kiln_view& view) {
  if (view.rank != 0) return ToView(view);
  if (view.data == nullptr) return TensorView();
  return absl::InvalidArgumentError(StringPrintf("%s has data but a rank of 0.", name));
}

absl::StatusOr<AttentionOptions> ToAttentionOptions(const kiln_attention_options* tagged) {
  KILN_ASSIGN_OR_RETURN(const kiln_attention_options given, ReadOptions(tagged));
  AttentionOptions options = {
      .causal = given.causal != 0, .window = given.window, .soft_cap = given.soft_cap};
  KILN_ASSIGN_OR_RETURN(options.k_type,
                        ParseWeightType(given.k_type != nullptr ? given.k_type : "auto"));
  KILN_ASSIGN_OR_RETURN(options.v_type,
                        ParseWeightType(given.v_type != nullptr ? given.v_type : "auto"));
  if (given.scale != nullptr) options.scale = *given.scale;
  KILN_ASSIGN_OR_RETURN(options.alibi_slopes, OptionalView("alibi_slopes", given.alibi_slopes));
  KILN_ASSIGN_OR_RETURN(options.sinks, OptionalView("sinks", given.sinks));
  return options;
}

// Hands `use` the C++ form of a call's inputs and resources.
template <typename Use>
absl::Status WithAttention(const kiln_attention_inputs& given, const kiln_call* tagged, Use use) {
  KILN_ASSIGN_OR_RETURN(const kiln_call call, ReadOptions(tagged));
  if (call.operand_count != 0)
    return absl::InvalidArgumentError("attention takes no operands. The mask is among its inputs.");
  KILN_ASSIGN_OR_RETURN(const TensorView mask, OptionalView("the mask", given.mask));
  KILN_ASSIGN_OR_RETURN(const TensorView key_rows, OptionalView("key_rows", given.key_rows));
  return use(AttentionInputs{ToView(given.q), ToView(given.k), ToView(given.v), mask, key_rows},
             ToResources(call));
}

}  // namespace

extern "C" {

KILN_API kiln_status kiln_attention(const kiln_context* context,
                                    const kiln_attention_inputs* inputs, const kiln_view* output,
                                    const kiln_attention_options* options, const kiln_call* call) {
  return Guard(__func__, {{"inputs", inputs}, {"output", output}}, [&] {
    KILN_ASSIGN_OR_RETURN(const AttentionOptions read, ToAttentionOptions(options));
    return WithAttention(
        *inputs, call, [&](const AttentionInputs& views, const Resources& resources) {
          return Attention(ToContext(context), views, ToView(*output), read, resources);
        });
  });
}

KILN_API kiln_status kiln_attention_scratch_bytes(const kiln_context* context,
                                                  const kiln_attention_inputs* inputs,
                                                  const kiln_view* output,
                                                  const kiln_attention_options* options,
                                                  const kiln_call* call, size_t* bytes) {
  return Guard(__func__, {{"inputs", inputs}, {"output", output}, {"bytes", bytes}}, [&] {
    KILN_ASSIGN_OR_RETURN(const AttentionOptions read, ToAttentionOptions(options));
    return WithAttention(
        *inputs, call, [&](const AttentionInputs& views, const Resources& resources) {
          return StoreSize(AttentionScratchBytes(ToContext(context), views, ToView(*output), read,
                                                 resources.shares),
                           bytes);
        });
  });
}

KILN_API kiln_status kiln_plan_attention(const kiln_context* context,
                                         const kiln_attention_options* options,
                                         kiln_attention_plan** plan) {
  return Guard(__func__, {{"plan", plan}}, [&] {
    KILN_ASSIGN_OR_RETURN(const AttentionOptions read, ToAttentionOptions(options));
    KILN_ASSIGN_OR_RETURN(const AttentionPlan made, PlanAttention(ToContext(context), read));
    *plan = new kiln_attention_plan{context != nullptr ? context->executor : nullptr, made};
    return absl::OkStatus();
  });
}

KILN_API kiln_status kiln_attention_plan_run(const kiln_attention_plan* plan,
                                             const kiln_attention_inputs* inputs,
                                             const kiln_view* output, const kiln_call* call) {
  return Guard(__func__, {{"plan", plan}, {"inputs", inputs}, {"output", output}}, [&] {
    return WithAttention(*inputs, call,
                         [&](const AttentionInputs& views, const Resources& resources) {
                           return plan->plan.Run(views, ToView(*output), resources);
                         });
  });
}

KILN_API kiln_status kiln_attention_plan_scratch_bytes(const kiln_attention_plan* plan,
                                                       const kiln_attention_inputs* inputs,
                                                       const kiln_view* output,
                                                       const kiln_call* call, size_t* bytes) {
  return Guard(
      __func__, {{"plan", plan}, {"inputs", inputs}, {"output", output}, {"bytes", bytes}}, [&] {
        return WithAttention(
            *inputs, call, [&](const AttentionInputs& views, const Resources& resources) {
              return StoreSize(plan->plan.ScratchBytes(views, ToView(*output), resources.shares),
                               bytes);
            });
      });
}

KILN_API kiln_status kiln_attention_plan_warm_up(const kiln_attention_plan* plan,
                                                 const kiln_attention_inputs* inputs,
                                                 const kiln_view* output, const kiln_call* call) {
  return Guard(__func__, {{"plan", plan}, {"inputs", inputs}, {"output", output}}, [&] {
    return WithAttention(*inputs, call,
                         [&](const AttentionInputs& views, const Resources& resources) {
                           return plan->plan.WarmUp(views, ToView(*output), resources);
                         });
  });
}

KILN_API kiln_status kiln_attention_plan_describe(const kiln_attention_plan* plan,
                                                  const kiln_attention_inputs* inputs,
                                                  const kiln_view* output, char* text,
                                                  size_t capacity) {
  return Guard(
      __func__, {{"plan", plan}, {"inputs", inputs}, {"output", output}, {"text", text}}, [&] {
        return WithAttention(*inputs, nullptr,
                             [&](const AttentionInputs& views, const Resources& /*resources*/) {
                               const absl::StatusOr<Description> description =
                                   plan->plan.Describe(views, ToView(*output));
                               if (description.ok())
                                 std::snprintf(text, capacity, "%s", description->summary.c_str());
                               return description.status();
                             });
      });
}

KILN_API void kiln_attention_plan_destroy(kiln_attention_plan* plan) { delete plan; }
}
}  // namespace kiln::c
