#include "kiln/ops/tuning/tuning_problem.h"

#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/tuning/tuning_table.h"
#include "kiln/ops/weights/weight_packing.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {
namespace {

using Factor = TunedCall::Factor;

absl::StatusOr<Factor> FactorOf(const Input& input) {
  if (input.kind() == InputKind::kStrided) return Factor{input.layout()};
  if (input.kind() == InputKind::kQuantized)
    return Factor{Layout::Strided(DType::kF32, input.layout().shape(), {})};
  if (input.kind() == InputKind::kVirtual || input.layout().rank != 2) {
    return absl::UnimplementedError(
        "The tuner cannot stand in for a virtual input or a batch of packed matrices.");
  }
  PackedView packed = *GemmOperandOf(input, /*is_weights=*/true).packed;
  packed.data = nullptr;
  packed.sums = nullptr;
  return Factor{input.layout(), packed};
}

std::string NameOf(const Factor& factor) {
  if (!factor.packed) return factor.layout.ToString();
  const PackedView& packed = *factor.packed;
  return StringPrintf(
      "packed %s[%d,%d]",
      packed.quant.empty() ? DTypeName(packed.source_dtype) : BlocksName(packed.quant).data(),
      packed.lines, packed.depth);
}

// Scalar zero points are kept, since they decide whether the packers sum rows and columns. A view
// would dangle.
Quantization WithoutViews(Quantization quantization) {
  for (Operand* zero_point : {&quantization.a_zero_point, &quantization.w_zero_point}) {
    if (!zero_point->is_scalar()) *zero_point = 0.0;
  }
  return quantization;
}

// Without its epilogue, a float product cannot give integers.
Layout OutputWithoutEpilogue(Layout c, DType a, DType w) {
  if (!IsFloat(c.dtype) && !(FitsInByte(a) && FitsInByte(w))) c.dtype = DType::kF32;
  return c;
}

}  // namespace

TuningProblem ProblemOfCall(const TunedCall& call) {
  return TuningProblem(std::make_shared<const TunedCall>(call));
}

absl::StatusOr<TuningProblem> TuningProblem::OfMatMul(const Input& a, const Input& w,
                                                      const MutableView& c,
                                                      const MatMulOptions& options) {
  for (const Layout& layout : {a.layout(), w.layout(), c.layout()})
    KILN_RETURN_IF_ERROR(layout.Validate());
  KILN_ASSIGN_OR_RETURN(const Factor left, FactorOf(a));
  KILN_ASSIGN_OR_RETURN(const Factor right, FactorOf(w));
  return ProblemOfCall(
      {left,
       right,
       OutputWithoutEpilogue(c.layout(), a.layout().dtype, w.layout().dtype),
       {.quantization = WithoutViews(options.quantization), .fast_math = options.fast_math}});
}

absl::StatusOr<TuningProblem> TuningProblem::OfLayer(int64_t m, int64_t n, int64_t k,
                                                     const WeightFormat& format) {
  const bool integer = format.type == WeightType::kInt8;
  const WeightFormat resolved =
      ResolveWeightFormat(format, !integer                      ? DType::kF32
                                  : format.dtype == DType::kF32 ? DType::kI8
                                                                : format.dtype);
  KILN_ASSIGN_OR_RETURN(const PackedView weights, PackedViewOf(resolved, n, k, nullptr));
  return OfMatMul(
      TensorView(nullptr, Layout::Strided(integer ? DType::kU8 : DType::kF32, {m, k}, {})),
      Input(weights), {nullptr, Layout::Strided(integer ? DType::kI32 : DType::kF32, {m, n}, {})});
}

TuningProblem TuningProblem::OfConv(const Layout& input, const Layout& filter, const Layout& output,
                                    const ConvOptions& options) {
  TunedCall call = {{input}, {filter}, output, {}, options};
  if (IsKnown(input.dtype) && IsKnown(filter.dtype) && IsKnown(output.dtype))
    call.c = OutputWithoutEpilogue(output, input.dtype, filter.dtype);
  call.conv->epilogue = {};
  call.conv->quantization = WithoutViews(options.quantization);
  return ProblemOfCall(call);
}

std::string TuningProblem::ToString() const {
  const TunedCall& call = *call_;
  std::string text = absl::StrCat(call.conv ? "Conv " : "MatMul ", NameOf(call.a), " x ",
                                  NameOf(call.w), " -> ", call.c.ToString());
  if (call.conv) {
    absl::StrAppend(&text, " strides=", absl::StrJoin(call.conv->strides, ","),
                    call.one_shot_conv ? " one-shot" : "");
  }
  if (const std::optional<bool> quantizes = call.options.quantization.quantize_activations)
    absl::StrAppend(&text, " quantize_activations=", *quantizes);
  if (call.options.fast_math) text += " fast_math";
  if (call.shares > 0) absl::StrAppend(&text, " shares=", call.shares);
  return text;
}

void StartRecording(const Context& context) {
  EngineOf(context).tunings().StartRecording();
  EngineOf(context).NextEpoch();
}

std::vector<TuningProblem> StopRecording(const Context& context) {
  return EngineOf(context).tunings().StopRecording();
}

void RecordMatMul(Engine& engine, const Input& a, const Input& w, const MutableView& c,
                  const MatMulOptions& options, int shares) {
  const absl::StatusOr<TuningProblem> problem = TuningProblem::OfMatMul(a, w, c, options);
  if (!problem.ok()) return;
  TunedCall call = CallOf(*problem);
  call.shares = shares;
  engine.tunings().Record(ProblemOfCall(call));
}

void RecordConv(Engine& engine, const Layout& input, const Layout& filter, const Layout& output,
                const ConvOptions& options, bool one_shot, int shares) {
  TunedCall call = CallOf(TuningProblem::OfConv(input, filter, output, options));
  call.one_shot_conv = one_shot;
  call.shares = shares;
  engine.tunings().Record(ProblemOfCall(call));
}

}  // namespace kiln
