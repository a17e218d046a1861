#include "kiln/ops/matmul/matmul.h"

#include <type_traits>
#include <utility>

#include "kiln/core/base/made_once.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/epilogue/epilogue_steps.h"
#include "kiln/ops/epilogue/operand_store.h"
#include "kiln/ops/gemm/activation_quantizer.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/placeholders.h"
#include "kiln/ops/gemm/plan_cache.h"
#include "kiln/ops/gemm/scheduler.h"
#include "kiln/ops/gemm/zero_point_steps.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/tuning/tuning_problem.h"
#include "kiln/ops/tuning/tuning_table.h"

namespace kiln {
namespace {

struct Call {
  const Input& a;
  const Input& w;
  const MutableView& c;
  const MatMulOptions& options;
  absl::Span<const TensorView> operands;
  bool query_only = false;  // The views may be null.
};

absl::Status CheckLayout(const char* name, const Layout& layout) {
  if (absl::Status status = layout.Validate(); !status.ok()) {
    return absl::InvalidArgumentError(StringPrintf("MatMul: %s: %s", name, status.message()));
  }
  if (layout.rank >= 2) return absl::OkStatus();
  return absl::InvalidArgumentError(StringPrintf(
      "MatMul: %s is %s, but needs at least two axes. View a vector as one row or one column.",
      name, layout.ToString()));
}

absl::Status CheckShapes(const GemmOperand& a, const GemmOperand& w, const MutableView& c) {
  if (a.depth != w.depth) {
    const char* advice = "";
    if (a.depth == w.lines && w.kind != InputKind::kVirtual) {
      advice = w.kind == InputKind::kPacked ? " If they were stored NxK, pack their transpose."
                                            : " If they are stored NxK, pass their transpose.";
    }
    return absl::InvalidArgumentError(
        StringPrintf("MatMul: A is %dx%d but the weights are %dx%d (KxN); A needs %d columns.%s",
                     a.lines, a.depth, w.depth, w.lines, w.depth, advice));
  }
  if (c.rows() != a.lines || c.cols() != w.lines) {
    return absl::InvalidArgumentError(
        StringPrintf("MatMul: C is %dx%d, but %dx%d times %dx%d needs it to be %dx%d.", c.rows(),
                     c.cols(), a.lines, a.depth, w.depth, w.lines, a.lines, w.lines));
  }
  return absl::OkStatus();
}

absl::Status CheckQuantizedInputs(const Engine& engine, const GemmCall& product) {
  if (product.rhs.kind == InputKind::kQuantized)
    return product.Invalid("quantised activations can only be A.");
  if (product.lhs.kind != InputKind::kQuantized) return absl::OkStatus();
  if (TraitsOf(product.kind).quantized &&
      ActivationsOf(product.lhs) ==
          ActivationsFor(
              engine.Family(product.kind).ForBlocks(product.rhs.packed->quant, /*rows=*/1),
              product.rhs.packed->quant))
    return absl::OkStatus();
  return product.Invalid(
      "A was quantised for other weights, another ISA or other options. Wrap it with this context "
      "and these weights' format, and leave quantize_activations on.");
}

// Tells the product how an input moves along C's batch axes, and checks that it is apart from C.
absl::Status PlaceInput(const char* name, const Input& input, int which, const Call& call,
                        GemmCall& product) {
  const Layout& layout = input.layout();
  const int missing = call.c.rank() - layout.rank;
  for (int i = 0; i < layout.rank - 2; ++i) {
    if (missing < 0 ||
        (layout.extents[i] != 1 && layout.extents[i] != call.c.extent(i + missing))) {
      return absl::InvalidArgumentError(
          StringPrintf("MatMul: the batch axes of %s, %s, do not broadcast to those of C, %s. "
                       "Each must be 1 or equal to C's.",
                       name, layout.ToString(), call.c.layout().ToString()));
    }
    if (layout.extents[i] != 1) product.axis(i + missing).strides[which] = layout.strides[i];
  }
  const GemmOperand& operand = which == GemmCall::kLhs ? product.lhs : product.rhs;
  if (call.query_only) return absl::OkStatus();
  return product.CheckApart(name, operand, layout);
}

absl::Status Assemble(const Engine& engine, const Call& call, GemmCall& product) {
  const FpModeGuard guard(/*flush_denormals=*/false);  // Scalars are compared and rounded here.
  const MatMulOptions& options = call.options;
  product.lhs = GemmOperandOf(call.a, /*is_weights=*/false);
  product.rhs = GemmOperandOf(call.w, /*is_weights=*/true);
  KILN_RETURN_IF_ERROR(CheckShapes(product.lhs, product.rhs, call.c));
  KILN_RETURN_IF_ERROR(CheckQuantizedInputs(engine, product));
  if (product.kind == ProductKind::kInt8 && (options.alpha != 1 || options.beta != 0)) {
    return product.Invalid(
        "alpha and beta are for float products. Use the epilogue's Multiply and Add instead.");
  }
  if (options.alpha == 0) product.lhs.depth = product.rhs.depth = 0;
  if (!call.query_only) KILN_RETURN_IF_ERROR(product.CheckOutput());
  KILN_RETURN_IF_ERROR(PlaceInput("A", call.a, GemmCall::kLhs, call, product));
  KILN_RETURN_IF_ERROR(PlaceInput("W", call.w, GemmCall::kRhs, call, product));
  product.axis(call.c.rank() - 2).strides[GemmCall::kLhs] = product.lhs.line_stride;
  KILN_RETURN_IF_ERROR(AddQuantizationSteps(engine, options.quantization, call.operands, product));
  if (options.alpha != 1 && product.lhs.depth > 0)
    KILN_RETURN_IF_ERROR(product.AddStep(EpilogueOp::kMultiply, {options.alpha}));
  if (options.beta != 0)
    KILN_RETURN_IF_ERROR(product.AddStep(EpilogueOp::kAddProduct, {options.beta, call.c}));
  KILN_RETURN_IF_ERROR(product.AddSteps(options.epilogue, call.operands));
  product.may_reorder_batch = true;
  return product.Finish(call.operands);
}

ProductKind KindOf(const Engine& engine, const Call& call) {
  const Quantization& quantization = call.options.quantization;
  const QuantLayout& blocks = QuantLayoutOf(call.w);
  const DType w = call.w.layout().dtype;
  if (!blocks.empty() && quantization.quantize_activations.value_or(true))
    return KindOfQuantized(blocks);
  if (call.options.fast_math && w == DType::kBF16)
    return engine.Family(ProductKind::kFastBF16).kind;
  return KindOfProduct(call.a.layout().dtype, w, quantization);
}

// Checks the call, and hands its product to `use`.
template <typename Use>
auto WithProduct(const Context& context, const Call& call, Use use)
    -> std::invoke_result_t<Use, Engine&, GemmCall&> {
  KILN_RETURN_IF_ERROR(EngineOf(context).status());
  KILN_RETURN_IF_ERROR(CheckLayout("A", call.a.layout()));
  KILN_RETURN_IF_ERROR(CheckLayout("W", call.w.layout()));
  KILN_RETURN_IF_ERROR(CheckLayout("C", call.c.layout()));
  GemmCall product("MatMul", KindOf(EngineOf(context), call), call.c, call.c.rank() - 1);
  KILN_RETURN_IF_ERROR(Assemble(EngineOf(context), call, product));
  return use(EngineOf(context), product);
}

[[gnu::noinline]] absl::Status CheckAndRun(const Context& context, const Call& call,
                                           const Resources& resources, const SmallCall* small) {
  return WithProduct(context, call, [&](Engine& engine, GemmCall& product) {
    if (engine.tunings().recording())
      RecordMatMul(engine, call.a, call.w, call.c, call.options, resources.shares);
    return RunGemm(engine, product, resources, small);
  });
}

// `owner` is as for SmallCall, or zero if the call has none.
[[gnu::always_inline]] inline absl::Status RunCall(const Context& context, const Call& call,
                                                   const Resources& resources, uint64_t owner) try {
  const SmallCall small = {owner, call.options.alpha, call.options.beta, call.a, call.w, call.c};
  const bool own_resources =
      (resources.share | resources.shares) != 0 || resources.scratch.data() != nullptr;
  if (owner == 0 || own_resources) return CheckAndRun(context, call, resources, nullptr);
  PlanCache* const cache = Borrowed<PlanCache>::Idle();
  if (cache != nullptr && cache->Repeat(small, EngineOf(context))) return absl::OkStatus();
  return CheckAndRun(context, call, resources, small.IsCandidate() ? &small : nullptr);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

bool HasOnlyAlphaAndBeta(const MatMulOptions& options) {
  const Quantization& quantization = options.quantization;
  return StepsOf(options.epilogue).empty() && options.epilogue.status().ok() &&
         !options.fast_math && IsZero(quantization.a_zero_point) &&
         IsZero(quantization.w_zero_point) && !quantization.quantize_activations.has_value();
}

// For a question about a call, whose views may be null.
template <typename Use>
auto WithQueriedProduct(const Context& context, const Call& call, Use use) {
  return WithOperandValues(call.operands, [&](absl::Span<const TensorView> values) {
    return WithProduct(context, {call.a, call.w, call.c, call.options, values, /*query_only=*/true},
                       use);
  });
}

absl::StatusOr<int64_t> ScratchBytesOf(const Context& context, const Call& call, int shares) {
  return WithQueriedProduct(context, call, [&](Engine& engine, GemmCall& product) {
    return GemmScratchBytes(engine, product, shares);
  });
}

absl::StatusOr<Description> DescriptionOf(const Context& context, const Call& call,
                                          bool with_listing) {
  return WithQueriedProduct(context, call, [&](Engine& engine, GemmCall& product) {
    return DescribeGemm(engine, product, with_listing);
  });
}

MatMulOptions DefaultMatMulOptions() { return {}; }

}  // namespace

absl::Status MatMul(const Context& context, const Input& a, const Input& w, const MutableView& c,
                    const MatMulOptions& options, const Resources& resources) {
  const bool plain = w.kind() == InputKind::kStrided && HasOnlyAlphaAndBeta(options);
  return RunCall(context, {a, w, c, options}, resources, plain ? EngineOf(context).id() : 0);
}

absl::Status MatMul(const Input& a, const Input& w, const MutableView& c,
                    const MatMulOptions& options) try {
  return MatMul(Context::Default(), a, w, c, options);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status MatMul(const Context& context, const Input& a, const Input& w, const MutableView& c) {
  return RunCall(context, {a, w, c, MadeOnce<DefaultMatMulOptions>()}, {},
                 w.kind() == InputKind::kStrided ? EngineOf(context).id() : 0);
}

absl::Status MatMul(const Input& a, const Input& w, const MutableView& c) try {
  return MatMul(Context::Default(), a, w, c);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<int64_t> MatMulScratchBytes(const Context& context, const Input& a, const Input& w,
                                           const MutableView& c, const MatMulOptions& options,
                                           int shares) {
  return ScratchBytesOf(context, {a, w, c, options}, shares);
}

absl::StatusOr<Description> DescribeMatMul(const Context& context, const Input& a, const Input& w,
                                           const MutableView& c, const MatMulOptions& options) {
  return DescriptionOf(context, {a, w, c, options}, /*with_listing=*/true);
}

struct MatMulPlan::State {
  Context context;
  PackedWeights weights;
  Input w;
  MatMulOptions options;
  OperandStore operands;
  uint64_t id = NewId();
};

absl::Status MatMulPlan::Run(const Input& a, const MutableView& c,
                             absl::Span<const TensorView> operands,
                             const Resources& resources) const {
  return RunCall(state_->context, {a, state_->w, c, state_->options, operands}, resources,
                 operands.empty() ? state_->id : 0);
}

absl::Status MatMulPlan::Check(const Input& a, const MutableView& c,
                               absl::Span<const TensorView> operands) const {
  return WithProduct(state_->context, {a, state_->w, c, state_->options, operands},
                     [](Engine&, GemmCall&) { return absl::OkStatus(); });
}

const Context& MatMulPlan::context() const { return state_->context; }
const PackedWeights& MatMulPlan::weights() const { return state_->weights; }

absl::StatusOr<int64_t> MatMulPlan::ScratchBytes(const Input& a, const MutableView& c,
                                                 absl::Span<const TensorView> operands,
                                                 int shares) const {
  return ScratchBytesOf(state_->context, {a, state_->w, c, state_->options, operands}, shares);
}

absl::Status MatMulPlan::WarmUp(const Input& a, const MutableView& c,
                                absl::Span<const TensorView> operands,
                                const Resources& resources) const {
  return WarmUpPlan(*this, a, c, operands, resources);
}

absl::StatusOr<Description> MatMulPlan::Describe(const Input& a, const MutableView& c,
                                                 absl::Span<const TensorView> operands) const {
  return DescriptionOf(state_->context, {a, state_->w, c, state_->options, operands},
                       /*with_listing=*/true);
}

std::string MatMulPlan::Describe(int64_t rows) const {
  const PackedWeights& weights = state_->weights;
  const bool integer = !IsFloat(weights.format().dtype) &&
                       !state_->options.quantization.quantize_activations.value_or(false);
  const TensorView a(nullptr,
                     Layout::Strided(integer ? DType::kU8 : DType::kF32, {rows, weights.k()}, {}));
  const MutableView c = View(static_cast<float*>(nullptr), rows, weights.n());
  // What is passed with the call, or depends on C's type, does not change the kernel's tile.
  const MatMulOptions options = {
      .quantization = {.quantize_activations = state_->options.quantization.quantize_activations},
      .fast_math = state_->options.fast_math};
  absl::StatusOr<Description> description =
      DescriptionOf(state_->context, {a, state_->w, c, state_->options}, /*with_listing=*/false);
  if (!description.ok())
    description =
        DescriptionOf(state_->context, {a, state_->w, c, options}, /*with_listing=*/false);
  return description.ok() ? description->summary : std::string(description.status().message());
}

absl::StatusOr<MatMulPlan> PlanMatMul(const Context& context, const PackedWeights& weights,
                                      const MatMulOptions& options) try {
  KILN_RETURN_IF_ERROR(context.status());
  auto state =
      std::make_shared<MatMulPlan::State>(MatMulPlan::State{context, weights, weights, options});
  KILN_RETURN_IF_ERROR(state->operands.Adopt("PlanMatMul", weights.n(), state->options.epilogue,
                                             state->options.quantization));
  return MatMulPlan(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
