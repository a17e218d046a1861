#include <algorithm>
#include <cstdio>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/frontends/c/options.h"
#include "kiln/ops/matmul/grouped_matmul.h"

struct kiln_plan {
  std::shared_ptr<kiln::Executor> executor;
  std::variant<kiln::MatMulPlan, kiln::ConvPlan, kiln::ConvTransposePlan> plan;
};

namespace kiln::c {
namespace {

absl::Status CheckOperands(const kiln_view* operands, size_t count) {
  if (count <= (operands != nullptr ? kMaxMatrices : 0)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("operand_count is %d, but operands is %p and the limit is %d.", count, operands,
                   kMaxMatrices));
}

struct Call {
  absl::Status Read(const kiln_call* tagged) {
    KILN_ASSIGN_OR_RETURN(const kiln_call given, ReadOptions(tagged));
    KILN_RETURN_IF_ERROR(CheckOperands(given.operands, given.operand_count));
    for (size_t i = 0; i < given.operand_count; ++i) operands.push_back(ToView(given.operands[i]));
    resources = ToResources(given);
    return absl::OkStatus();
  }

  absl::InlinedVector<TensorView, kMaxMatrices> operands;
  Resources resources;
};

// Hands `use` the C++ form of a one-shot product's arguments.
template <typename Use>
absl::Status WithMatMul(const kiln_input& a, const kiln_input& w, const kiln_matmul_options* given,
                        const kiln_call* tagged, Use use) {
  KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(tagged));
  KILN_ASSIGN_OR_RETURN(const Input left, ToInput(a));
  KILN_ASSIGN_OR_RETURN(const Input right, ToInput(w));
  KILN_ASSIGN_OR_RETURN(const MatMulOptions options, ToOptions(given));
  return use(left, right, options, resources);
}

// The same for any kind of plan.
template <typename Use>
absl::Status WithPlan(const kiln_plan& plan, const kiln_input& input, const kiln_call* tagged,
                      Use use) {
  Call call;
  KILN_RETURN_IF_ERROR(call.Read(tagged));
  KILN_ASSIGN_OR_RETURN(const Input a, ToInput(input));
  if (const auto* matmul = std::get_if<MatMulPlan>(&plan.plan)) return use(*matmul, a, call);
  if (a.kind() != InputKind::kStrided)
    return absl::InvalidArgumentError("a convolution's input must be a view.");
  if (const auto* conv = std::get_if<ConvPlan>(&plan.plan))
    return use(*conv, ToView(input.view), call);
  return use(std::get<ConvTransposePlan>(plan.plan), ToView(input.view), call);
}

struct Groups {
  absl::Status Read(absl::Span<const kiln_matmul_group> given) {
    for (const kiln_matmul_group& group : given) {
      KILN_RETURN_IF_ERROR(CheckOperands(group.operands, group.operand_count));
      for (size_t i = 0; i < group.operand_count; ++i)
        operands.push_back(ToView(group.operands[i]));
    }
    const TensorView* next = operands.data();
    for (const kiln_matmul_group& group : given) {
      const MatMulPlan* plan =
          group.plan != nullptr ? std::get_if<MatMulPlan>(&group.plan->plan) : nullptr;
      if (plan == nullptr) {
        return absl::InvalidArgumentError(
            StringPrintf("group %d needs a plan from kiln_plan_matmul.", list.size()));
      }
      KILN_ASSIGN_OR_RETURN(const Input a, ToInput(group.input));
      list.push_back({plan, a, ToView(group.output), {next, group.operand_count}});
      next += group.operand_count;
    }
    return absl::OkStatus();
  }

  std::vector<MatMulGroup> list;
  std::vector<TensorView> operands;
};

absl::Status WithGroups(
    const kiln_matmul_group* given, size_t count, const kiln_call* tagged,
    absl::FunctionRef<absl::Status(absl::Span<const MatMulGroup>, const Resources&)> use) {
  Call call;
  KILN_RETURN_IF_ERROR(call.Read(tagged));
  if (!call.operands.empty())
    return absl::InvalidArgumentError("the call has operands. Give each group its own.");
  if (given == nullptr && count != 0) return absl::InvalidArgumentError("groups is NULL.");
  const Borrowed<Groups> groups;
  const absl::Cleanup forget = [&] {
    groups->list.clear();
    groups->operands.clear();
  };
  KILN_RETURN_IF_ERROR(groups->Read({given, count}));
  return use(groups->list, call.resources);
}

template <typename Plan>
absl::Status StorePlan(const kiln_context* context, const absl::StatusOr<Plan>& plan,
                       kiln_plan** handle) {
  if (plan.ok()) *handle = new kiln_plan{context != nullptr ? context->executor : nullptr, *plan};
  return plan.status();
}

}  // namespace

extern "C" {

KILN_API kiln_status kiln_matmul(const kiln_context* context, const kiln_input* a,
                                 const kiln_input* w, const kiln_view* c,
                                 const kiln_matmul_options* options, const kiln_call* call) {
  return Guard(__func__, {{"a", a}, {"w", w}, {"c", c}}, [&] {
    return WithMatMul(*a, *w, options, call,
                      [&](auto& left, auto& right, auto& read, auto& resources) {
                        return MatMul(ToContext(context), left, right, ToView(*c), read, resources);
                      });
  });
}

KILN_API kiln_status kiln_matmul_scratch_bytes(const kiln_context* context, const kiln_input* a,
                                               const kiln_input* w, const kiln_view* c,
                                               const kiln_matmul_options* options,
                                               const kiln_call* call, size_t* bytes) {
  return Guard(__func__, {{"a", a}, {"w", w}, {"c", c}, {"bytes", bytes}}, [&] {
    return WithMatMul(*a, *w, options, call,
                      [&](auto& left, auto& right, auto& read, auto& resources) {
                        return StoreSize(MatMulScratchBytes(ToContext(context), left, right,
                                                            ToView(*c), read, resources.shares),
                                         bytes);
                      });
  });
}

KILN_API kiln_status kiln_conv(const kiln_context* context, const kiln_view* input,
                               const kiln_view* filter, const kiln_view* output,
                               const kiln_conv_options* options, const kiln_call* call) {
  return Guard(__func__, {{"input", input}, {"filter", filter}, {"output", output}}, [&] {
    KILN_ASSIGN_OR_RETURN(const ConvOptions read, ToOptions(options));
    KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(call));
    return Conv(ToContext(context), ToView(*input), ToView(*filter), ToView(*output), read,
                resources);
  });
}

KILN_API kiln_status kiln_conv_scratch_bytes(const kiln_context* context, const kiln_view* input,
                                             const kiln_view* filter, const kiln_view* output,
                                             const kiln_conv_options* options,
                                             const kiln_call* call, size_t* bytes) {
  return Guard(
      __func__, {{"input", input}, {"filter", filter}, {"output", output}, {"bytes", bytes}}, [&] {
        KILN_ASSIGN_OR_RETURN(const ConvOptions read, ToOptions(options));
        KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(call));
        return StoreSize(ConvScratchBytes(ToContext(context), ToView(*input), ToView(*filter),
                                          ToView(*output), read, resources.shares),
                         bytes);
      });
}

KILN_API kiln_status kiln_conv_output_shape(const kiln_view* input, const kiln_view* filter,
                                            const kiln_conv_options* options, int64_t* extents) {
  return Guard(__func__, {{"input", input}, {"filter", filter}, {"extents", extents}}, [&] {
    KILN_ASSIGN_OR_RETURN(const ConvOptions read, ToOptions(options));
    const auto shape = ConvOutputShape(ToView(*input).layout(), ToView(*filter).layout(), read);
    if (shape.ok()) std::ranges::copy(*shape, extents);
    return shape.status();
  });
}

KILN_API kiln_status kiln_conv_transpose(const kiln_context* context, const kiln_view* input,
                                         const kiln_view* filter, const kiln_view* output,
                                         const kiln_conv_options* options, const kiln_call* call) {
  return Guard(__func__, {{"input", input}, {"filter", filter}, {"output", output}}, [&] {
    KILN_ASSIGN_OR_RETURN(const ConvTransposeOptions read, ToTransposeOptions(options));
    KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(call));
    return ConvTranspose(ToContext(context), ToView(*input), ToView(*filter), ToView(*output), read,
                         resources);
  });
}

KILN_API kiln_status kiln_conv_transpose_scratch_bytes(const kiln_context* context,
                                                       const kiln_view* input,
                                                       const kiln_view* filter,
                                                       const kiln_view* output,
                                                       const kiln_conv_options* options,
                                                       const kiln_call* call, size_t* bytes) {
  return Guard(
      __func__, {{"input", input}, {"filter", filter}, {"output", output}, {"bytes", bytes}}, [&] {
        KILN_ASSIGN_OR_RETURN(const ConvTransposeOptions read, ToTransposeOptions(options));
        KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(call));
        return StoreSize(
            ConvTransposeScratchBytes(ToContext(context), ToView(*input), ToView(*filter),
                                      ToView(*output), read, resources.shares),
            bytes);
      });
}

KILN_API kiln_status kiln_conv_transpose_output_shape(const kiln_view* input,
                                                      const kiln_view* filter,
                                                      const kiln_conv_options* options,
                                                      int64_t* extents) {
  return Guard(__func__, {{"input", input}, {"filter", filter}, {"extents", extents}}, [&] {
    KILN_ASSIGN_OR_RETURN(const ConvTransposeOptions read, ToTransposeOptions(options));
    const auto shape =
        ConvTransposeOutputShape(ToView(*input).layout(), ToView(*filter).layout(), read);
    if (shape.ok()) std::ranges::copy(*shape, extents);
    return shape.status();
  });
}

KILN_API kiln_status kiln_plan_matmul(const kiln_context* context, const kiln_weights* weights,
                                      const kiln_matmul_options* options, kiln_plan** plan) {
  return Guard(__func__, {{"weights", weights}, {"plan", plan}}, [&] {
    KILN_ASSIGN_OR_RETURN(const MatMulOptions read, ToOptions(options));
    return StorePlan(context, PlanMatMul(ToContext(context), weights->weights, read), plan);
  });
}

KILN_API kiln_status kiln_plan_conv(const kiln_context* context, const kiln_view* filter,
                                    const kiln_conv_options* options, kiln_plan** plan) {
  return Guard(__func__, {{"filter", filter}, {"plan", plan}}, [&] {
    KILN_ASSIGN_OR_RETURN(const ConvOptions read, ToOptions(options));
    return StorePlan(context, PlanConv(ToContext(context), ToView(*filter), read), plan);
  });
}

KILN_API kiln_status kiln_plan_conv_transpose(const kiln_context* context, const kiln_view* filter,
                                              const kiln_conv_options* options, kiln_plan** plan) {
  return Guard(__func__, {{"filter", filter}, {"plan", plan}}, [&] {
    KILN_ASSIGN_OR_RETURN(const ConvTransposeOptions read, ToTransposeOptions(options));
    return StorePlan(context, PlanConvTranspose(ToContext(context), ToView(*filter), read), plan);
  });
}

KILN_API kiln_status kiln_plan_run(const kiln_plan* plan, const kiln_input* input,
                                   const kiln_view* output, const kiln_call* call) {
  return Guard(__func__, {{"plan", plan}, {"input", input}, {"output", output}}, [&] {
    return WithPlan(*plan, *input, call, [&](const auto& layer, const auto& a, const Call& read) {
      return layer.Run(a, ToView(*output), read.operands, read.resources);
    });
  });
}

KILN_API kiln_status kiln_plan_scratch_bytes(const kiln_plan* plan, const kiln_input* input,
                                             const kiln_view* output, const kiln_call* call,
                                             size_t* bytes) {
  return Guard(
      __func__, {{"plan", plan}, {"input", input}, {"output", output}, {"bytes", bytes}}, [&] {
        return WithPlan(
            *plan, *input, call, [&](const auto& layer, const auto& a, const Call& read) {
              return StoreSize(
                  layer.ScratchBytes(a, ToView(*output), read.operands, read.resources.shares),
                  bytes);
            });
      });
}

KILN_API kiln_status kiln_plan_warm_up(const kiln_plan* plan, const kiln_input* input,
                                       const kiln_view* output, const kiln_call* call) {
  return Guard(__func__, {{"plan", plan}, {"input", input}, {"output", output}}, [&] {
    return WithPlan(*plan, *input, call, [&](const auto& layer, const auto& a, const Call& read) {
      return layer.WarmUp(a, ToView(*output), read.operands, read.resources);
    });
  });
}

KILN_API kiln_status kiln_plan_describe(const kiln_plan* plan, const kiln_input* input,
                                        const kiln_view* output, const kiln_call* call, char* text,
                                        size_t capacity) {
  return Guard(__func__, {{"plan", plan}, {"input", input}, {"output", output}, {"text", text}},
               [&] {
                 return WithPlan(
                     *plan, *input, call, [&](const auto& layer, const auto& a, const Call& read) {
                       const auto description = layer.Describe(a, ToView(*output), read.operands);
                       if (description.ok())
                         std::snprintf(text, capacity, "%s", description->summary.c_str());
                       return description.status();
                     });
               });
}

KILN_API void kiln_plan_destroy(kiln_plan* plan) { delete plan; }

KILN_API kiln_status kiln_matmul_groups(const kiln_matmul_group* groups, size_t count,
                                        const kiln_call* call) {
  return Guard(__func__, {}, [&] { return WithGroups(groups, count, call, MatMulGroups); });
}

KILN_API kiln_status kiln_matmul_groups_scratch_bytes(const kiln_matmul_group* groups, size_t count,
                                                      const kiln_call* call, size_t* bytes) {
  return Guard(__func__, {{"bytes", bytes}}, [&] {
    return WithGroups(groups, count, call, [&](auto list, const Resources& resources) {
      return StoreSize(MatMulGroupsScratchBytes(list, resources.shares), bytes);
    });
  });
}
}
}  // namespace kiln::c
