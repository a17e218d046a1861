// Convolution as an implicit GEMM. The filter is the RHS, with a column for each output channel.
// The LHS is the im2col matrix, which is never built: a pointwise convolution reads the image
// itself, and any other reads ImagePatches, a virtual input, which may stand on a staged copy of
// the image. Each group is one product of a batch. Where groups have few channels, as in depthwise
// convolution, that product is only built to check the call, and sliding kernels run instead.

#include "kiln/ops/conv/conv.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <type_traits>

#include "absl/strings/str_join.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/ops/conv/conv_shape.h"
#include "kiln/ops/conv/sliding/sliding_conv.h"
#include "kiln/ops/conv/winograd/winograd_conv.h"
#include "kiln/ops/conv/winograd/winograd_variant.h"
#include "kiln/ops/epilogue/operand_store.h"
#include "kiln/ops/epilogue/operand_values.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/placeholders.h"
#include "kiln/ops/gemm/scheduler.h"
#include "kiln/ops/gemm/zero_point_steps.h"
#include "kiln/ops/pack/relayout.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/tuning/tuning_problem.h"
#include "kiln/ops/tuning/tuning_table.h"
#include "kiln/storage/image/staged_image.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

// A filter as a matrix with a line for each output channel, in whichever form is at hand.
struct FilterLines {
  Layout layout;
  GemmOperand operand;
  int64_t group_stride = 0;  // In the units of the operand's origin.
  std::optional<SlidingFilter> sliding = {};
  const std::byte* packed_blocks = nullptr;          // A plan's, for sliding kernels.
  const WinogradFilterStore* transformed = nullptr;  // A plan's.
};

struct ConvCall {
  const TensorView& input;
  const FilterLines& filter;
  const MutableView& output;
  const ConvOptions& options;
  absl::Span<const TensorView> operands;
  bool query_only = false;  // The views may be null.
  const TensorView* unpacked_filter = nullptr;
};

GemmOperand VirtualOperand(const ImagePatches& patches) {
  GemmOperand operand = {{.dtype = patches.dtype(),
                          .lines = patches.lines(),
                          .depth = patches.depth(),
                          .line_stride = 1},
                         InputKind::kVirtual};
  operand.source = &patches;
  return operand;
}

std::optional<SlidingFilter> SlidingOn(const Context& context, const Layout& filter,
                                       const ConvOptions& options) {
  return SlidingFilter::For(filter, options, EngineOf(context).Family(ProductKind::kF32));
}

// Whether an f32 kernel is faster on a staged copy of this image than on its packed patches.
bool GainsByStaging(const ImagePatches::Geometry& g, int64_t group_outputs) {
  const bool adjacent = g.channel_stride == 1;
  if (!IsFloat(g.dtype) || (adjacent && g.dtype == DType::kF32) || !StagedImage::Suits(g))
    return false;
  const auto& [z, y, x] = g.windows;
  const int64_t taps = z.taps * y.taps * x.taps;
  if (adjacent) return taps > 1;
  // Without staging the product is transposed: pixels fill the lanes, and are stored together. That
  // wins unless their patches are costly to gather, or the last vector of few pixels is part empty.
  if (taps > 1 || x.stride > 1) return taps * g.channels * x.stride >= group_outputs;
  return g.groups == 1 && Range{17, 64}.Contains(z.input * y.input * x.input);
}

// Where the taps and channels are evenly spaced, the filter is a plain matrix.
FilterLines LinesOfFilter(const TensorView& filter, const ImagePatches& patches,
                          const ConvOptions& options) {
  const int64_t lines_per_group = filter.extent(0) / options.groups;
  const ConvAxes axes(filter.rank(), options.order);
  int64_t depth = 1;
  int64_t depth_stride = 1;
  for (int i = axes.spatial_count; i >= 0; --i) {
    const int axis = i == axes.spatial_count ? axes.channel : axes.first_spatial + i;
    if (filter.extent(axis) == 1) continue;
    if (depth == 1) depth_stride = filter.stride(axis);
    if (filter.stride(axis) != depth * depth_stride)
      return {filter.layout(), VirtualOperand(patches), lines_per_group};
    depth *= filter.extent(axis);
  }
  return {
      filter.layout(),
      {{filter.dtype(), filter.data(), 0, filter.extent(0), depth, filter.stride(0), depth_stride}},
      lines_per_group * filter.stride(0)};
}

// Tells the product how the image's lines move along the output's axes. Returns the distance
// between groups.
int64_t PlaceImage(const ConvCall& call, const ImagePatches::Geometry& g,
                   const ImagePatches& patches, bool staged, GemmCall& product) {
  const ConvAxes axes(call.input.rank(), call.options.order);
  // With one tap, no padding and no stride, the image is itself the matrix.
  const bool is_matrix = !staged && std::ranges::all_of(g.windows, [](const Window& w) {
    return w.taps == 1 && w.stride == 1 && w.output == w.input;
  });
  int64_t lines = 1;
  for (int axis = call.output.rank() - 1; axis >= 0; --axis) {
    if (axis == axes.channel) continue;
    product.axis(axis).strides[GemmCall::kLhs] = is_matrix ? call.input.stride(axis) : lines;
    lines *= call.output.extent(axis);
  }
  product.lhs = is_matrix ? GemmOperand{{.dtype = g.dtype,
                                         .data = g.data,
                                         .depth = g.channels,
                                         .depth_stride = g.channel_stride}}
                          : VirtualOperand(patches);
  return is_matrix ? g.channels * g.channel_stride : lines;
}

// Checks the call, and hands its GemmCall or its SlidingCall to `use`.
template <typename Use>
auto WithConvProduct(const Context& context, const ConvCall& call, Use use)
    -> std::invoke_result_t<Use, Engine&, GemmCall&> {
  const ConvOptions& options = call.options;
  const Layout& filter = call.filter.layout;
  KILN_RETURN_IF_ERROR(context.status());
  KILN_ASSIGN_OR_RETURN(ImagePatches::Geometry g, PatchesOfImage(call.input, filter, options));
  KILN_RETURN_IF_ERROR(call.output.layout().Validate());
  if (const Layout shape = OutputShape(g, filter, options.order);
      call.output.layout().shape() != shape.shape()) {
    return absl::InvalidArgumentError(StringPrintf(
        "Conv: the output is %s, but the input %s and the filter %s need it to be [%s].",
        call.output.layout().ToString(), call.input.layout().ToString(), filter.ToString(),
        absl::StrJoin(shape.shape(), ",")));
  }
  const ProductKind kind = KindOfProduct(g.dtype, filter.dtype, options.quantization);
  const ConvAxes axes(filter.rank, options.order);
  GemmCall product("Conv", kind, call.output, axes.channel);
  Quantization quantization = options.quantization;
  Operand& zero_point = quantization.a_zero_point;
  if (zero_point.is_per_call()) {
    KILN_ASSIGN_OR_RETURN(zero_point, product.Resolve(zero_point, call.operands));
    KILN_ASSIGN_OR_RETURN(const ValueRange values, RangeOfValues(zero_point));
    if (zero_point.view().layout().ElementCount().value_or(0) == 1) zero_point = values.low;
  }
  if (!zero_point.is_scalar() || quantization.quantize_activations.value_or(false)) {
    return absl::InvalidArgumentError(
        "Conv: the image's zero point must be a scalar, and only MatMul can quantise activations.");
  }
  g.padding = static_cast<uint8_t>(
      static_cast<int>(std::fmax(-128.0, std::fmin(zero_point.scalar(), 255.0))));

  const bool slides =
      call.filter.sliding && (call.filter.sliding->suits_any_image || g.channel_stride != 1);
  std::optional<StagedImage> staged;
  if (!slides && kind == ProductKind::kF32 && GainsByStaging(g, filter.extents[0] / options.groups))
    staged.emplace(g);
  const ImagePatches patches = staged ? staged->patches() : ImagePatches(g);
  const int64_t image_group_stride = PlaceImage(call, g, patches, staged.has_value(), product);
  if (staged) product.lhs.staged = &*staged;
  product.rhs = call.filter.operand;
  if (!call.query_only) {
    KILN_RETURN_IF_ERROR(product.CheckOutput());
    KILN_RETURN_IF_ERROR(product.CheckApart("the input", call.input.data(), call.input.layout()));
    if (const TensorView* view = call.unpacked_filter)
      KILN_RETURN_IF_ERROR(product.CheckApart("the filter", view->data(), view->layout()));
  }
  KILN_RETURN_IF_ERROR(AddQuantizationSteps(EngineOf(context), quantization, call.operands, product,
                                            WeightBatches::kNone));
  {
    const FpModeGuard guard(/*flush_denormals=*/false);  // Scalars are rounded here.
    KILN_RETURN_IF_ERROR(product.AddSteps(options.epilogue, call.operands));
  }
  if (const int tile = WinogradTileFor(g.dtype, filter, call.output.layout(), options)) {
    KILN_RETURN_IF_ERROR(product.Finish(call.operands));
    const WinogradFilter weights = {tile,
                                    g.groups,
                                    g.channels,
                                    filter.extents[0] / g.groups,
                                    call.filter.operand,
                                    call.filter.group_stride};
    const WinogradCall winograd = {{call.input, ConvAxes(filter.rank, options.order)},
                                   g.windows[1],
                                   g.windows[2],
                                   weights,
                                   call.filter.transformed,
                                   product};
    return use(EngineOf(context), winograd);
  }
  if (slides) {
    SlidingCall sliding(g, *call.filter.sliding, call.filter.packed_blocks);
    KILN_RETURN_IF_ERROR(sliding.Adopt(product, axes, quantization, call.operands));
    return use(EngineOf(context), sliding);
  }
  if (g.groups > 1) product.SplitColumns(g.groups, image_group_stride, call.filter.group_stride);
  KILN_RETURN_IF_ERROR(product.Finish(call.operands));
  return use(EngineOf(context), product);
}

// The same for a filter that is not packed.
template <typename Use>
auto WithOneShotProduct(const Context& context, const TensorView& input, const TensorView& filter,
                        const MutableView& output, const ConvOptions& options, bool query_only,
                        Use use) -> std::invoke_result_t<Use, Engine&, GemmCall&> try {
  KILN_RETURN_IF_ERROR(CheckFilter(filter.layout(), options));
  const ImagePatches patches(PatchesOfFilter(filter, options.order));
  KILN_RETURN_IF_ERROR(context.status());
  FilterLines lines = LinesOfFilter(filter, patches, options);
  lines.sliding = SlidingOn(context, filter.layout(), options);
  return WithConvProduct(context, {input, lines, output, options, {}, query_only, &filter}, use);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

// What can be done with a call, whichever method it takes.
absl::Status RunMethod(Engine& engine, GemmCall& product, const Resources& resources) {
  return RunGemm(engine, product, resources);
}
absl::Status RunMethod(Engine& engine, SlidingCall& sliding, const Resources& resources) {
  return RunSliding(engine, sliding, resources);
}
absl::Status RunMethod(Engine& engine, const WinogradCall& winograd, const Resources& resources) {
  return RunWinograd(engine, winograd, resources);
}

struct ScratchBytesOfMethod {
  absl::StatusOr<int64_t> operator()(Engine& engine, GemmCall& product) const {
    return GemmScratchBytes(engine, product, shares);
  }
  absl::StatusOr<int64_t> operator()(Engine& engine, SlidingCall& sliding) const {
    return SlidingScratchBytes(engine, sliding, shares);
  }
  absl::StatusOr<int64_t> operator()(Engine& engine, const WinogradCall& winograd) const {
    return WinogradScratchBytes(engine, winograd, shares);
  }

  int shares;
};

struct DescribeMethod {
  absl::StatusOr<Description> operator()(Engine& engine, GemmCall& product) const {
    return DescribeGemm(engine, product, /*with_listing=*/true);
  }
  absl::StatusOr<Description> operator()(Engine& engine, SlidingCall& sliding) const {
    return DescribeSliding(engine, sliding);
  }
  absl::StatusOr<Description> operator()(Engine& engine, const WinogradCall& winograd) const {
    return DescribeWinograd(engine, winograd);
  }
};

}  // namespace

absl::Status Conv(const Context& context, const TensorView& input, const TensorView& filter,
                  const MutableView& output, const ConvOptions& options,
                  const Resources& resources) {
  return WithOneShotProduct(context, input, filter, output, options, /*query_only=*/false,
                            [&](Engine& engine, auto& method) {
                              if (engine.tunings().recording())
                                RecordConv(engine, input.layout(), filter.layout(), output.layout(),
                                           options,
                                           /*one_shot=*/true, resources.shares);
                              return RunMethod(engine, method, resources);
                            });
}

absl::StatusOr<int64_t> ConvScratchBytes(const Context& context, const TensorView& input,
                                         const TensorView& filter, const MutableView& output,
                                         const ConvOptions& options, int shares) {
  return WithOneShotProduct(context, input, filter, output, options, /*query_only=*/true,
                            ScratchBytesOfMethod{shares});
}

absl::StatusOr<Description> DescribeConv(const Context& context, const TensorView& input,
                                         const TensorView& filter, const MutableView& output,
                                         const ConvOptions& options) {
  return WithOneShotProduct(context, input, filter, output, options, /*query_only=*/true,
                            DescribeMethod());
}

struct ConvPlan::State {
  // Each group is a packed matrix of its own, unless only sliding kernels will read the filter.
  absl::Status Pack(const TensorView& source);

  const State& owner() const { return original ? *original : *this; }

  Context context;
  ConvOptions options;
  FilterLines filter;
  std::shared_ptr<OperandStore> operands = std::make_shared<OperandStore>();
  // For a plan that was made from another, this holds the filter, and the rest is empty.
  std::shared_ptr<const State> original;
  Blob memory;
  Blob sliding_memory;
  std::vector<PackedMatrix> groups;
  std::unique_ptr<WinogradFilterStore> transformed;
};

absl::Status ConvPlan::State::Pack(const TensorView& source) {
  const ImagePatches patches(PatchesOfFilter(source, options.order));
  filter = LinesOfFilter(source, patches, options);
  const int64_t depth = filter.operand.depth;
  const int64_t channels = source.extent(0);
  const ProductKind kind = FitsInByte(source.dtype()) ? ProductKind::kInt8 : ProductKind::kF32;
  filter.sliding = SlidingOn(context, source.layout(), options);
  if (const std::optional<SlidingFilter>& blocks = filter.sliding) {
    int64_t bytes = 0;
    if (__builtin_mul_overflow(blocks->unit_bytes(), blocks->units(), &bytes))
      return absl::InvalidArgumentError("PlanConv: the packed filter's size overflows.");
    KILN_ASSIGN_OR_RETURN(sliding_memory, Blob::Allocate(bytes));
    filter.packed_blocks = sliding_memory.data();
    KILN_RETURN_IF_ERROR(blocks->Pack(filter.operand, {0, blocks->units()}, sliding_memory.data(),
                                      Packer(context.packers())));
    // Winograd's method, which takes no small groups, starts from the product's panels.
    if (blocks->suits_any_image && !(options.fast_math && options.groups == 1)) {
      filter.operand = {{.dtype = source.dtype(), .lines = channels, .depth = depth}};
      return absl::OkStatus();
    }
  }

  const PanelFormat format = FormatOfWeights(kind, source.dtype());
  const int64_t lines = channels / options.groups;
  KILN_ASSIGN_OR_RETURN(const PackedView shape,
                        PackedView::At(nullptr, format, source.dtype(), lines, depth));
  int64_t bytes = 0;
  if (__builtin_mul_overflow(shape.total_bytes(), options.groups, &bytes))
    return absl::InvalidArgumentError("PlanConv: the packed filter's size overflows.");
  KILN_ASSIGN_OR_RETURN(memory, Blob::Zeros(bytes));
  GemmOperand operand = filter.operand;
  for (int64_t group = 0; group < options.groups; ++group, operand.origin += filter.group_stride) {
    std::byte* data = memory.data() + group * shape.total_bytes();
    KILN_ASSIGN_OR_RETURN(const PackedView packed,
                          PackedView::At(data, format, source.dtype(), lines, depth));
    KILN_RETURN_IF_ERROR(
        operand.Fill({format,
                      {0, lines},
                      {0, depth},
                      {data, packed.panel_bytes, const_cast<int32_t*>(packed.sums)},
                      Packer(context.packers())}));
    groups.emplace_back(packed, nullptr);
  }
  filter.operand = {{.dtype = source.dtype(), .lines = lines, .depth = depth},
                    InputKind::kPacked,
                    &groups.front().view(),
                    groups.data()};
  filter.group_stride = 1;
  if (options.fast_math) transformed = std::make_unique<WinogradFilterStore>();
  filter.transformed = transformed.get();
  return absl::OkStatus();
}

absl::Status ConvPlan::Run(const TensorView& input, const MutableView& output,
                           absl::Span<const TensorView> operands, const Resources& resources) const
    try {
  return WithConvProduct(
      state_->context, {input, state_->filter, output, state_->options, operands},
      [&](Engine& engine, auto& method) {
        if (engine.tunings().recording()) {
          RecordConv(engine, input.layout(), state_->filter.layout, output.layout(),
                     state_->options, /*one_shot=*/false, resources.shares);
        }
        return RunMethod(engine, method, resources);
      });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<int64_t> ConvPlan::ScratchBytes(const TensorView& input, const MutableView& output,
                                               absl::Span<const TensorView> operands,
                                               int shares) const {
  return WithOperandValues(operands, [&](absl::Span<const TensorView> values) {
    return WithConvProduct(
        state_->context,
        {input, state_->filter, output, state_->options, values, /*query_only=*/true},
        ScratchBytesOfMethod{shares});
  });
}

absl::Status ConvPlan::WarmUp(const TensorView& input, const MutableView& output,
                              absl::Span<const TensorView> operands,
                              const Resources& resources) const {
  return WarmUpPlan(*this, input, output, operands, resources);
}

absl::StatusOr<Description> ConvPlan::Describe(const TensorView& input, const MutableView& output,
                                               absl::Span<const TensorView> operands) const {
  return WithOperandValues(operands, [&](absl::Span<const TensorView> values) {
    return WithConvProduct(
        state_->context,
        {input, state_->filter, output, state_->options, values, /*query_only=*/true},
        DescribeMethod());
  });
}

absl::StatusOr<ConvPlan> ConvPlan::WithPadding(const std::array<int64_t, 3>& pad_before,
                                               const std::array<int64_t, 3>& pad_after) const try {
  auto state = std::make_shared<State>(State{state_->context, state_->options, state_->filter,
                                             state_->operands,
                                             state_->original ? state_->original : state_});
  state->options.pad_before = pad_before;
  state->options.pad_after = pad_after;
  KILN_RETURN_IF_ERROR(CheckFilter(state->filter.layout, state->options));
  return ConvPlan(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<ConvPlan> ConvPlan::WithEpilogue(const Epilogue& epilogue,
                                                const Quantization& quantization) const try {
  auto state = std::make_shared<State>(State{state_->context, state_->options, state_->filter});
  state->original = state_->original ? state_->original : state_;
  state->options.epilogue = epilogue;
  state->options.quantization = quantization;
  KILN_RETURN_IF_ERROR(state->operands->Adopt("WithEpilogue", state->filter.layout.extents[0],
                                              state->options.epilogue,
                                              state->options.quantization));
  return ConvPlan(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

int64_t ConvPlan::packed_bytes() const {
  const State& owner = state_->owner();
  return owner.memory.size() + owner.sliding_memory.size() +
         (owner.transformed ? owner.transformed->bytes() : 0);
}

absl::Status ConvPlan::UnpackFilter(const MutableView& filter) const {
  const GemmOperand& operand = state_->filter.operand;
  // f32 holds the values of every packed type.
  Layout layout = {DType::kF32, state_->filter.layout.rank, {}, state_->filter.layout.extents};
  // Its lines are the output channels, and its depth runs over (tap, channel).
  const auto as_filter = [&](const std::byte* data, int64_t line_stride, int64_t stride) {
    const ConvAxes axes(layout.rank, state_->options.order);
    for (int i = axes.spatial_count; i >= 0; --i) {
      const int axis = i == axes.spatial_count ? axes.channel : axes.first_spatial + i;
      layout.strides[axis] = std::exchange(stride, stride * layout.extents[axis]);
    }
    layout.strides[0] = line_stride;
    return TensorView(data, layout);
  };
  const Layout group = {layout.dtype, 2, {}, {operand.lines, operand.depth}, {operand.depth, 1}};
  const int64_t line_bytes = operand.depth * BytesOf(layout.dtype);
  KILN_ASSIGN_OR_RETURN(Blob lines, Blob::Allocate(layout.extents[0] * line_bytes));
  const State& owner = state_->owner();
  if (owner.groups.empty())
    owner.filter.sliding->Unpack(owner.sliding_memory.data(),
                                 reinterpret_cast<float*>(lines.data()));
  for (int64_t i = 0; i < std::ssize(owner.groups); ++i) {
    KILN_RETURN_IF_ERROR(
        owner.groups[i].UnpackLines({lines.data() + i * operand.lines * line_bytes, group}));
  }
  return Relayout(as_filter(lines.data(), operand.depth, 1), filter);
}

absl::StatusOr<ConvPlan> PlanConv(const Context& context, const TensorView& filter,
                                  const ConvOptions& options) try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_RETURN_IF_ERROR(CheckFilter(filter.layout(), options));
  if (filter.data() == nullptr && !filter.layout().HasZeroExtent())
    return absl::InvalidArgumentError("PlanConv: the filter is null.");
  auto state = std::make_shared<ConvPlan::State>(ConvPlan::State{context, options});
  KILN_RETURN_IF_ERROR(state->operands->Adopt("PlanConv", filter.extent(0), state->options.epilogue,
                                              state->options.quantization));
  KILN_RETURN_IF_ERROR(EngineOf(context).RunTasks(1, [&](int) { return state->Pack(filter); }));
  return ConvPlan(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
