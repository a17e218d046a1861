#include <vector>

#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/matmul/expert_matmul.h"

namespace kiln::c {
namespace {

// Hands `use` the C++ form of the arguments.
template <typename Use>
absl::Status WithExperts(const kiln_input& a, const kiln_weights* const* experts, size_t count,
                         const kiln_expert_options* options, const kiln_call* call, Use use) {
  KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(call));
  KILN_ASSIGN_OR_RETURN(const Input input, ToInput(a));
  KILN_ASSIGN_OR_RETURN(const kiln_expert_options given, ReadOptions(options));
  const Borrowed<std::vector<const PackedWeights*>> list;
  list->clear();
  for (const kiln_weights* expert : absl::MakeSpan(experts, count))
    list->push_back(expert != nullptr ? &expert->weights : nullptr);
  return use(input, *list, ExpertOptions{given.quantize_activations >= 0, given.fast_math != 0},
             resources);
}

}  // namespace

extern "C" {

KILN_API kiln_status kiln_matmul_experts(const kiln_context* context, const kiln_input* a,
                                         const kiln_weights* const* experts, size_t count,
                                         const kiln_view* ids, const kiln_view* c,
                                         const kiln_expert_options* options,
                                         const kiln_call* call) {
  return Guard(__func__, {{"a", a}, {"experts", experts}, {"ids", ids}, {"c", c}}, [&] {
    return WithExperts(*a, experts, count, options, call,
                       [&](auto& input, auto& list, const auto& read, auto& resources) {
                         return MatMulExperts(ToContext(context), input, list, ToView(*ids),
                                              ToView(*c), read, resources);
                       });
  });
}

KILN_API kiln_status kiln_matmul_experts_scratch_bytes(
    const kiln_context* context, const kiln_input* a, const kiln_weights* const* experts,
    size_t count, const kiln_view* ids, const kiln_view* c, const kiln_expert_options* options,
    const kiln_call* call, size_t* bytes) {
  return Guard(
      __func__, {{"a", a}, {"experts", experts}, {"ids", ids}, {"c", c}, {"bytes", bytes}}, [&] {
        return WithExperts(*a, experts, count, options, call,
                           [&](auto& input, auto& list, const auto& read, auto& resources) {
                             return StoreSize(MatMulExpertsScratchBytes(
                                                  ToContext(context), input, list, ToView(*ids),
                                                  ToView(*c), read, resources.shares),
                                              bytes);
                           });
      });
}
}
}  // namespace kiln::c
