#include "kiln/ops/tuning/timed_call.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {

absl::StatusOr<Input> TimedCall::Make(const TunedCall::Factor& factor) {
  const Layout layout = factor.packed
                            ? Layout::Strided(DType::kU8, {factor.packed->total_bytes()}, {})
                            : factor.layout;
  KILN_ASSIGN_OR_RETURN(const MutableView view, memory_.Make(layout));
  // A modest, normal number in every type. Kernels may skip work on zeros.
  const Range bytes = layout.Span()->bytes;
  if (bytes.size() > 0) std::memset(view.data() + bytes.begin, 0x3C, bytes.size());
  if (!factor.packed) return Input(view);
  PackedView packed = *factor.packed;
  packed.data = view.data();
  if (packed.format.sums)
    packed.sums = reinterpret_cast<const int32_t*>(view.data() + RoundUp(packed.data_bytes(), 4));
  return Input(packed);
}

absl::Status TimedCall::Prepare(const Context& context, const TunedCall& call, bool cold) {
  KILN_ASSIGN_OR_RETURN(const Input a, Make(call.a));
  KILN_ASSIGN_OR_RETURN(const MutableView c, memory_.Make(call.c));
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, call.w.layout.Span());
  const int64_t bytes = call.w.packed ? call.w.packed->total_bytes() : span.bytes.size();
  const int64_t cold_bytes = std::clamp<int64_t>(4 * HostCpu().l3_bytes, 128 << 20, 1 << 30);
  const int64_t copies = cold ? CeilDiv(cold_bytes, std::max<int64_t>(bytes, 32 << 10)) : 1;
  const TensorView image(a.data(), a.layout());
  const bool packs_filter = call.conv && !call.one_shot_conv;
  for (std::optional<Input> w; std::ssize(calls_) < copies;) {
    if (!w || !packs_filter) {
      KILN_ASSIGN_OR_RETURN(w, Make(call.w));
    }
    const TensorView filter(w->data(), w->layout());
    if (packs_filter) {
      KILN_ASSIGN_OR_RETURN(const ConvPlan plan, PlanConv(context, filter, *call.conv));
      calls_.emplace_back([=] { return plan.Run(image, c); });
    } else if (call.conv) {
      calls_.emplace_back([=, &call] { return Conv(context, image, filter, c, *call.conv); });
    } else if (call.w.packed) {
      const PackedWeights weights({*GemmOperandOf(*w, /*is_weights=*/true).packed, nullptr});
      KILN_ASSIGN_OR_RETURN(const MatMulPlan plan, PlanMatMul(context, weights, call.options));
      calls_.emplace_back([=] { return plan.Run(a, c); });
    } else {
      calls_.emplace_back([=, &call] { return MatMul(context, a, filter, c, call.options); });
    }
  }
  return absl::OkStatus();
}

}  // namespace kiln
