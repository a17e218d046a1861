#include "kiln/ops/conv/transposed/dense_transposed.h"

#include <algorithm>
#include <cstring>

#include "absl/hash/hash.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/conv/transposed/transposed_loop.h"
#include "kiln/ops/runtime/verbose.h"

namespace kiln {
namespace {

// Narrower groups are faster in Conv's kernels, which fill vectors across groups.
constexpr int64_t kMostSlidingGroup = 8;
// Each box of the output visits every phase, whether it has taps or not.
constexpr int64_t kMostDensePhases = 4096;
// Keeps the sizes of panels and of scratch far from overflow.
constexpr int64_t kMostDenseWeights = int64_t{1} << 40;
constexpr int64_t kMostJoinedColumns = 256;

}  // namespace

bool DenseTransposed::Suits(const TransposedShape& shape) {
  const auto& [z, y, x] = shape.spatial;
  return IsFloat(shape.filter.dtype) && !shape.filter.HasZeroExtent() &&
         (shape.groups == 1 || std::max(shape.channels, shape.outputs) > kMostSlidingGroup) &&
         z.stride * y.stride * x.stride <= kMostDensePhases &&
         *shape.filter.ElementCount() <= kMostDenseWeights;
}

DenseTransposed::DenseTransposed(const Context& context, const TransposedShape& shape,
                                 const TensorView& filter)
    : context_(context), shape_(shape), filter_(filter) {
  const auto& [z, y, x] = shape.spatial;
  const int64_t phases = z.stride * y.stride * x.stride;
  const bool alike = std::ranges::all_of(shape.spatial, [](const TransposedAxis& axis) {
    return axis.dilation == 1 && axis.taps % axis.stride == 0;
  });
  if (alike && shape.groups == 1 &&
      2 * shape.outputs <= EngineOf(context).Family(ProductKind::kF32).lanes &&
      phases * shape.outputs <= kMostJoinedColumns)
    joined_phases_ = phases;
}

template <typename Visit>
void DenseTransposed::ForEachWeight(int64_t group, const Layout& layout, Visit visit) const {
  const int64_t column_taps = shape_.taps() / joined_phases_;
  const int64_t bytes = panel_bytes();
  shape_.ForEachTap(layout, [&](int64_t offset, int64_t place) {
    for (int64_t out = 0; out < shape_.outputs; ++out) {
      const int64_t column = place / column_taps * shape_.outputs + out;
      const int64_t from = offset + group * shape_.channels * layout.strides[0] +
                           out * layout.strides[shape_.axes.channel];
      const int64_t to = column / kPanelWidth * bytes + column % kPanelWidth * 4 +
                         place % column_taps * shape_.channels * kPanelStepBytes;
      for (int64_t channel = 0; channel < shape_.channels; ++channel)
        visit(from + channel * layout.strides[0], to + channel * kPanelStepBytes);
    }
  });
}

const std::byte* DenseTransposed::Panels(int64_t group, Range panels, std::byte* scratch) const {
  if (is_packed()) {
    return packed_.data() +
           (group * CeilDiv(columns(), kPanelWidth) + panels.begin) * panel_bytes();
  }
  if (joins_phases()) {  // Then all the panels are asked for.
    std::memset(scratch, 0, panels.size() * panel_bytes());
    ForEachWeight(group, shape_.filter, [&](int64_t offset, int64_t bytes) {
      WriteElement(scratch + bytes, DType::kF32, 0,
                   ReadElement(filter_.data(), filter_.dtype(), offset));
    });
    return scratch;
  }
  const PanelFormat format = FormatOfFloatWeights(DType::kF32);
  const Packer packer(EngineOf(context_).cache());
  shape_.ForEachTap(shape_.filter, [&](int64_t offset, int64_t place) {
    const StridedLines tap = {
        filter_.dtype(),  filter_.data(),  offset + group * shape_.channels * filter_.stride(0),
        shape_.outputs,   shape_.channels, filter_.stride(shape_.axes.channel),
        filter_.stride(0)};
    packer.PackBlock(
        tap.Segment({panels.begin * kPanelWidth, panels.end * kPanelWidth}, {0, shape_.channels}),
        format, PanelTarget{scratch, panel_bytes()}.From(format, 0, place * shape_.channels));
  });
  return scratch;
}

absl::Status DenseTransposed::Pack() {
  const int64_t panels = CeilDiv(columns(), kPanelWidth);
  const int64_t at_once = joins_phases() ? panels : 1;
  KILN_ASSIGN_OR_RETURN(Blob packed, Blob::Allocate(shape_.groups * panels * panel_bytes()));
  KILN_RETURN_IF_ERROR(EngineOf(context_).RunRanges(
      shape_.groups * panels / at_once, packed.size(), [&](Range some) {
        for (int64_t i = some.begin * at_once; i < some.end * at_once; i += at_once)
          Panels(i / panels, {i % panels, i % panels + at_once}, packed.data() + i * panel_bytes());
        return absl::OkStatus();
      }));
  packed_ = std::move(packed);
  filter_ = {};
  return absl::OkStatus();
}

absl::Status DenseTransposed::Unpack(const MutableView& filter) const {
  for (int64_t group = 0; group < shape_.groups; ++group) {
    const std::byte* const panels = Panels(group, {}, nullptr);
    ForEachWeight(group, filter.layout(), [&](int64_t offset, int64_t bytes) {
      std::memcpy(filter.data() + 4 * offset, panels + bytes, 4);
    });
  }
  return absl::OkStatus();
}

absl::Status DenseTransposed::Run(const TransposedCall& call, const Resources& resources) const {
  Engine& engine = EngineOf(context_);
  const TransposedSchedule schedule(engine, *this, call, resources.shares);
  ReportPlanIfNew(engine, absl::HashOf(schedule.cells, schedule.boxes, schedule.units.task_bytes),
                  [&] { return schedule.Describe(engine).summary; });
  return RunWorkUnits(engine, kConvTransposeName, schedule.units, resources,
                      [&](NextUnit next, std::byte* scratch) {
                        TransposedLoop loop(*this, call, schedule, engine.cache(), scratch);
                        while (const std::optional<int64_t> unit = next()) loop.Run(*unit);
                        return absl::OkStatus();
                      });
}

absl::StatusOr<int64_t> DenseTransposed::ScratchBytes(const TransposedCall& call,
                                                      int shares) const {
  return TransposedSchedule(EngineOf(context_), *this, call, shares).units.ScratchBytes(shares);
}

absl::StatusOr<Description> DenseTransposed::Describe(const TransposedCall& call) const {
  const Engine& engine = EngineOf(context_);
  return TransposedSchedule(engine, *this, call, /*shares=*/0).Describe(engine);
}

}  // namespace kiln
