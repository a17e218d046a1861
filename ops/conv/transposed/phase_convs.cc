#include "kiln/ops/conv/transposed/phase_convs.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/epilogue/operand_store.h"
#include "kiln/ops/pack/relayout.h"
#include "kiln/ops/runtime/resource_checks.h"

namespace kiln {
namespace {

// `count` indices of an axis, `step` apart. A null view stays null.
template <typename View>
View EveryNth(const View& view, int axis, int64_t first, int64_t step, int64_t count) {
  Layout layout = view.layout();
  layout.format = {};
  const int64_t offset = first * layout.strides[axis] * BytesOf(layout.dtype);
  layout.extents[axis] = count;
  if (count > 1) layout.strides[axis] *= step;
  return {view.data() != nullptr ? view.data() + offset : nullptr, layout};
}

// How far a phase reads past each end of an image of any size. Where that is negative, it leaves
// some of the image out.
std::pair<int64_t, int64_t> PhaseMargins(const TransposedAxis& axis, int64_t first_output) {
  const TransposedAxis::Phase phase = axis.PhaseAt(first_output);
  const int64_t rest = axis.outputs_of_one - first_output;
  const int64_t outputs_of_one = rest > 0 ? CeilDiv(rest, axis.stride) : rest / axis.stride;
  return {-phase.first_input,
          phase.first_input + (phase.taps - 1) * axis.input_step + outputs_of_one - 1};
}

// A transposed filter with the axes of a Conv's filter for one group, and then one for the groups.
Layout GroupsOfTransposed(Layout layout, const TransposedShape& shape) {
  layout.format = {};
  layout.extents[0] = shape.channels;
  layout.extents[layout.rank] = shape.groups;
  layout.strides[layout.rank++] = shape.channels * layout.strides[0];
  std::swap(layout.extents[0], layout.extents[shape.axes.channel]);
  std::swap(layout.strides[0], layout.strides[shape.axes.channel]);
  return layout;
}

// The same axes for a dense copy, whose channels are adjacent.
Layout GroupsOfCopy(DType dtype, const TransposedShape& shape) {
  Layout layout = GroupsOfTransposed(shape.filter, shape);
  layout.dtype = dtype;
  int64_t stride = 1;
  const auto place = [&](int axis) {
    layout.strides[axis] =
        std::exchange(stride, stride * std::max<int64_t>(1, layout.extents[axis]));
  };
  place(shape.axes.channel);
  for (int i = 2; i >= shape.first_spatial(); --i) place(shape.AxisOf(i));
  place(0);
  place(layout.rank - 1);
  return layout;
}

// Makes one axis of the groups and their outputs, which must be evenly spaced.
Layout GroupsJoined(Layout layout) {
  const int group_axis = --layout.rank;
  if (layout.extents[0] == 1) layout.strides[0] = layout.strides[group_axis];
  layout.extents[0] *= std::exchange(layout.extents[group_axis], 0);
  return layout;
}

}  // namespace

// One phase of a call. It has a plan, or else a filter and options.
struct PhaseConvs::PhaseCall {
  TensorView input;
  MutableView output;
  const ConvPlan* plan = nullptr;
  absl::Span<const TensorView> operands;
  TensorView filter;
  const ConvOptions* options = nullptr;
};

int64_t PhaseConvs::TaplessPhase() const {
  const auto& [z, y, x] = shape_.spatial;
  return shape_.filter.HasZeroExtent() ? 0 : z.phases() * y.phases() * x.phases();
}

// Where there are no taps, a pointwise convolution over no channels runs the epilogue.
void PhaseConvs::SetGeometry(int64_t phase, ConvOptions& options) const {
  const bool has_taps = phase != TaplessPhase();
  options.order = options_.order;
  options.groups = has_taps ? shape_.groups : 1;
  options.dilations = {1, 1, 1};
  options.pad_before = options.pad_after = {};
  for (int i = 2; i >= shape_.first_spatial() && has_taps; phase /= shape_.spatial[i--].phases()) {
    const TransposedAxis& axis = shape_.spatial[i];
    const auto [before, after] = PhaseMargins(axis, axis.FirstOutputOf(phase % axis.phases()));
    options.dilations[i - shape_.first_spatial()] = axis.input_step;
    options.pad_before[i - shape_.first_spatial()] = std::max<int64_t>(0, before);
    options.pad_after[i - shape_.first_spatial()] = std::max<int64_t>(0, after);
  }
}

template <typename View>
View PhaseConvs::PartOfFilter(int64_t phase, const View& filter) const {
  const bool has_taps = phase != TaplessPhase();
  View part = has_taps ? filter : EveryNth(filter, shape_.axes.channel, 0, 1, 0);
  for (int i = 2; i >= shape_.first_spatial(); phase /= shape_.spatial[i--].phases()) {
    const TransposedAxis& axis = shape_.spatial[i];
    const int64_t lowest = has_taps ? phase % axis.phases() : 0;
    const int64_t taps = has_taps ? axis.TapsOf(lowest) : 1;
    part =
        EveryNth(part, shape_.AxisOf(i), lowest + (taps - 1) * axis.tap_step, -axis.tap_step, taps);
  }
  return part;
}

int64_t PhaseConvs::CopyBytes() const {
  if (!plans_.empty() || shape_.groups == 1 || shape_.outputs == 1) return 0;
  // A broadcast filter may be larger than any memory.
  return std::min(*shape_.filter.ElementCount(), INT64_MAX / 16) * BytesOf(shape_.filter.dtype);
}

absl::StatusOr<TensorView> PhaseConvs::FilterForConv(std::byte* copy) const {
  const TensorView groups(filter_.data(), GroupsOfTransposed(shape_.filter, shape_));
  if (CopyBytes() == 0) return TensorView(groups.data(), GroupsJoined(groups.layout()));
  const Layout dense = GroupsOfCopy(shape_.filter.dtype, shape_);
  if (copy != nullptr) KILN_RETURN_IF_ERROR(Relayout(groups, {copy, dense}));
  return TensorView(copy, GroupsJoined(dense));
}

absl::Status PhaseConvs::ForEachPhase(
    const TransposedCall& call, const TensorView& filter,
    absl::FunctionRef<absl::Status(const PhaseCall&)> visit) const {
  std::array<int64_t, 3> outputs = {1, 1, 1};
  std::array<int64_t, 3> first = {};  // The phase's first output.
  for (int i = shape_.first_spatial(); i < 3; ++i)
    outputs[i] = call.output.extent(shape_.AxisOf(i));
  // The part of the output, or of an operand that broadcasts against it.
  const auto part_of = [&](auto view) {
    for (int i = shape_.first_spatial(); i < 3 && view.rank() > 1; ++i) {
      const int axis = shape_.AxisOf(i) - (call.output.rank() - view.rank());
      const int64_t stride = shape_.spatial[i].stride;
      if (axis >= 0 && view.extent(axis) > 1)
        view = EveryNth(view, axis, first[i], stride, CeilDiv(outputs[i] - first[i], stride));
    }
    return view;
  };
  const Borrowed<ConvOptions> options;  // Its epilogue has room from earlier calls.
  absl::InlinedVector<TensorView, kMaxMatrices> operands;

  for (int carry = 0; carry >= 0;) {
    PhaseCall phase = {.input = call.input, .output = part_of(call.output)};
    int64_t number = 0;
    bool has_taps = TaplessPhase() > 0;
    for (int i = shape_.first_spatial(); i < 3 && has_taps; ++i) {
      const TransposedAxis& axis = shape_.spatial[i];
      const TransposedAxis::Phase taps = axis.PhaseAt(first[i]);
      const auto [before, after] = PhaseMargins(axis, first[i]);
      const Range read = {std::max<int64_t>(0, -before),
                          call.input.extent(shape_.AxisOf(i)) + std::min<int64_t>(0, after)};
      number = number * axis.phases() + taps.index;
      has_taps = taps.taps > 0 && !read.empty();
      if (has_taps)
        phase.input = EveryNth(phase.input, shape_.AxisOf(i), read.begin, 1, read.size());
    }
    if (!has_taps) {
      number = TaplessPhase();
      Layout nothing = {call.input.dtype(), call.input.rank(), {}, phase.output.layout().extents};
      nothing.extents[shape_.axes.channel] = 0;
      phase.input = {nullptr, nothing};
    }

    if (plans_.empty()) {
      SetGeometry(number, *options);
      options->epilogue = options_.epilogue;
      options->quantization = options_.quantization;
      OperandStore::ForEachOperand(options->epilogue, options->quantization, [&](Operand& operand) {
        if (operand.is_view()) operand = part_of(operand.view());
      });
      phase.options = &*options;
      phase.filter = PartOfFilter(number, filter);
    } else {
      operands.clear();
      for (const Operand& slot : slots_)
        operands.push_back(part_of(slot.is_view() ? slot.view() : call.operands[slot.index()]));
      phase.plan = &plans_[number];
      phase.operands = operands;
    }
    KILN_RETURN_IF_ERROR(visit(phase));

    for (carry = 2; carry >= 0; first[carry--] = 0) {
      if (++first[carry] < std::min(shape_.spatial[carry].stride, outputs[carry])) break;
    }
  }
  return absl::OkStatus();
}

absl::Status PhaseConvs::Run(const TransposedCall& call, const Resources& resources) const {
  Resources rest = resources;
  const Borrowed<Blob> own;
  std::byte* copy = resources.scratch.data();
  if (copy == nullptr) {
    KILN_RETURN_IF_ERROR(own->Ensure(CopyBytes()));
    copy = own->data();
  } else {
    // For every phase, before the first writes anything.
    KILN_ASSIGN_OR_RETURN(const int64_t bytes, ScratchBytes(call, resources.shares));
    KILN_RETURN_IF_ERROR(CheckScratch(kConvTransposeName, resources, bytes));
    if (CopyBytes() > 0) {
      copy += -reinterpret_cast<uintptr_t>(copy) % kCacheLineBytes;
      rest.scratch.remove_prefix(CopyBytes() + kCacheLineBytes);
    }
  }
  KILN_ASSIGN_OR_RETURN(const TensorView filter, FilterForConv(copy));
  return ForEachPhase(call, filter, [&](const PhaseCall& phase) {
    return phase.plan != nullptr
               ? phase.plan->Run(phase.input, phase.output, phase.operands, rest)
               : Conv(context_, phase.input, phase.filter, phase.output, *phase.options, rest);
  });
}

absl::StatusOr<int64_t> PhaseConvs::ScratchBytes(const TransposedCall& call, int shares) const {
  int64_t most = 0;
  KILN_ASSIGN_OR_RETURN(const TensorView filter, FilterForConv(nullptr));
  KILN_RETURN_IF_ERROR(ForEachPhase(call, filter, [&](const PhaseCall& phase) {
    const absl::StatusOr<int64_t> bytes =
        phase.plan != nullptr
            ? phase.plan->ScratchBytes(phase.input, phase.output, phase.operands, shares)
            : ConvScratchBytes(context_, phase.input, phase.filter, phase.output, *phase.options,
                               shares);
    most = std::max(most, bytes.value_or(0));
    return bytes.status();
  }));
  return most + (CopyBytes() > 0 ? CopyBytes() + kCacheLineBytes : 0);
}

absl::StatusOr<Description> PhaseConvs::Describe(const TransposedCall& call) const {
  absl::StatusOr<Description> first;
  int64_t phases = 0;
  KILN_ASSIGN_OR_RETURN(const TensorView filter, FilterForConv(nullptr));
  KILN_RETURN_IF_ERROR(ForEachPhase(call, filter, [&](const PhaseCall& phase) {
    if (phases++ > 0) return absl::OkStatus();
    first = phase.plan != nullptr
                ? phase.plan->Describe(phase.input, phase.output, phase.operands)
                : DescribeConv(context_, phase.input, phase.filter, phase.output, *phase.options);
    return first.status();
  }));
  first->summary = StringPrintf("Transposed, as %d convolution%s. The first is %s", phases,
                                phases == 1 ? "" : "s", first->summary);
  return first;
}

absl::Status PhaseConvs::Pack() {
  KILN_ASSIGN_OR_RETURN(Blob copy, Blob::Allocate(CopyBytes()));
  KILN_ASSIGN_OR_RETURN(const TensorView filter, FilterForConv(copy.data()));
  // An operand that may vary by pixel is cut anew for each phase of each call.
  ConvOptions options = {.epilogue = options_.epilogue, .quantization = options_.quantization};
  OperandStore::ForEachOperand(options.epilogue, options.quantization, [&](Operand& operand) {
    if (!operand.is_per_call() && operand.view().rank() < 2) return;
    slots_.push_back(std::exchange(operand, PerCall{static_cast<int>(slots_.size())}));
  });
  for (int64_t phase = 0; phase <= TaplessPhase(); ++phase) {
    SetGeometry(phase, options);
    KILN_ASSIGN_OR_RETURN(const ConvPlan plan,
                          PlanConv(context_, PartOfFilter(phase, filter), options));
    plans_.push_back(plan);
  }
  filter_ = {};
  return absl::OkStatus();
}

int64_t PhaseConvs::packed_bytes() const {
  int64_t bytes = 0;
  for (const ConvPlan& plan : plans_) bytes += plan.packed_bytes();
  return bytes;
}

absl::Status PhaseConvs::Unpack(const MutableView& filter) const {
  const Layout dense = GroupsOfCopy(DType::kF32, shape_);
  KILN_ASSIGN_OR_RETURN(Blob copy, Blob::Allocate(*dense.ElementCount() * BytesOf(dense.dtype)));
  const MutableView joined(copy.data(), GroupsJoined(dense));
  for (int64_t phase = 0; phase < TaplessPhase(); ++phase)
    KILN_RETURN_IF_ERROR(plans_[phase].UnpackFilter(PartOfFilter(phase, joined)));
  return Relayout(TensorView(copy.data(), dense),
                  {filter.data(), GroupsOfTransposed(filter.layout(), shape_)});
}

}  // namespace kiln
