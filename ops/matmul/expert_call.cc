#include "kiln/ops/matmul/expert_call.h"

#include <array>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/gemm/activation_quantizer.h"
#include "kiln/ops/matmul/quantized_activations.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {
namespace {

absl::Status InvalidExperts(absl::string_view message) {
  return absl::InvalidArgumentError(StringPrintf("MatMulExperts: %s", message));
}

absl::Status CheckFloatRows(const char* name, const Layout& layout) {
  const int last = layout.rank - 1;
  if (IsFloat(layout.dtype) && (layout.extents[last] <= 1 || layout.strides[last] == 1))
    return absl::OkStatus();
  return InvalidExperts(
      StringPrintf("%s is %s, but needs contiguous rows of floats.", name, layout.ToString()));
}

absl::Status CheckExpertInput(const ExpertCall& call) {
  if (call.a.kind() == InputKind::kStrided) return CheckFloatRows("A", call.a.layout());
  if (call.a.kind() != InputKind::kQuantized)
    return InvalidExperts("A must be a view or quantised activations.");
  const absl::StatusOr<QuantizedActivations> wanted = QuantizedActivations::Wrap(
      call.context, call.first().weight_format(), 0, call.first().k(), {});
  if (wanted.ok() && call.options.quantize_activations &&
      ActivationsOf(GemmOperandOf(*wanted, /*is_weights=*/false)) ==
          ActivationsOf(GemmOperandOf(call.a, /*is_weights=*/false))) {
    return absl::OkStatus();
  }
  return InvalidExperts(
      "A was quantised for other weights, another ISA or other options. Wrap it with this context "
      "and the experts' format, and leave quantize_activations on.");
}

absl::Status CheckChosenExpert(const ExpertCall& call, int32_t route, int32_t id) {
  if (id == -1) return absl::OkStatus();
  if (id < 0 || id >= std::ssize(call.experts)) {
    return absl::OutOfRangeError(
        StringPrintf("MatMulExperts: ids[%d, %d] is %d, but there are %d experts.",
                     route / call.slots(), route % call.slots(), id, call.experts.size()));
  }
  const PackedWeights& first = call.first();
  const PackedWeights* expert = call.experts[id];
  if (expert != nullptr && expert->weight_format() == first.weight_format() &&
      expert->n() == first.n() && expert->k() == first.k())
    return absl::OkStatus();
  return InvalidExperts(StringPrintf("expert %d is not %s with N = %d and K = %d, as expert 0 is.",
                                     id, first.weight_format().ToString(), first.n(), first.k()));
}

// Only the experts that are chosen are read, since a token's few are a small part of them all.
absl::Status CheckChosenExperts(const ExpertCall& call) {
  absl::Status status;
  std::array<int32_t, 256> checked;  // The last id of each remainder.
  checked.fill(-1);
  call.ForEachRoute([&](int32_t route, int32_t id) {
    if (std::exchange(checked[static_cast<uint8_t>(id)], id) != id && status.ok())
      status = CheckChosenExpert(call, route, id);
  });
  return status;
}

}  // namespace

absl::Status ExpertCall::CheckShapes() const {
  KILN_RETURN_IF_ERROR(context.status());
  if (experts.empty() || experts[0] == nullptr) return InvalidExperts("there is no expert 0.");
  const WeightType type = first().weight_format().type;
  if (type == WeightType::kAuto || type == WeightType::kInt8)
    return InvalidExperts(
        "the experts must be packed floats or blocks. Use MatMulGroups for others.");
  for (const Layout* layout : {&a.layout(), &ids.layout(), &c.layout()}) {
    if (absl::Status status = layout->Validate(); !status.ok())
      return InvalidExperts(status.message());
  }
  if (ids.rank() != 2 || ids.dtype() != DType::kI32 || routes() > INT32_MAX) {
    return InvalidExperts(
        StringPrintf("ids is %s, but must be i32[tokens, slots], with fewer than 2^31 elements.",
                     ids.layout().ToString()));
  }
  if (c.rank() != 3 || c.extent(0) != ids.rows() || c.extent(1) != slots() ||
      c.extent(2) != first().n()) {
    return InvalidExperts(StringPrintf("C is %s, but must be [%d, %d, %d]: tokens, slots and N.",
                                       c.layout().ToString(), ids.rows(), slots(), first().n()));
  }
  const int64_t rows = a.layout().extents[0];
  if (a.layout().rank != 2 || a.layout().extents[1] != first().k() ||
      (routes() > 0 && (rows == 0 || rows % ids.rows() != 0 || routes() % rows != 0))) {
    return InvalidExperts(StringPrintf(
        "A is %s, but needs %d columns, and a row for each of the %d tokens or each of their %d "
        "slots.",
        a.layout().ToString(), first().k(), ids.rows(), slots()));
  }
  KILN_RETURN_IF_ERROR(CheckFloatRows("C", c.layout()));
  return CheckExpertInput(*this);
}

absl::Status ExpertCall::CheckData() const {
  if (c.data() == nullptr || ids.data() == nullptr || (a.data() == nullptr && first().k() > 0))
    return InvalidExperts("A, ids or C is null.");
  const Layout input =
      a.kind() == InputKind::kStrided
          ? a.layout()
          : Layout{DType::kU8, 1, {}, {GemmOperandOf(a, false).packed->data_bytes()}, {1}};
  if (FindSelfOverlap(c.layout()) != Overlap::kNo ||
      FindOverlap(c.data(), c.layout(), a.data(), input) != Overlap::kNo ||
      FindOverlap(c.data(), c.layout(), ids.data(), ids.layout()) != Overlap::kNo) {
    return InvalidExperts("C shares elements with A, ids or itself. Give it its own memory.");
  }
  return CheckChosenExperts(*this);
}

}  // namespace kiln
