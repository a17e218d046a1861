#include "kiln/ops/conv/transposed/dense_transposed.h"

#include <algorithm>
#include <cstring>

#include "kiln/core/base/status_macros.h"
#include "kiln/ops/conv/transposed/transposed_loop.h"

namespace kiln {
namespace {

// Narrower groups are faster in Conv's kernels, which fill vectors across groups.
constexpr int64_t kMostSlidingGroup = 8;
// Each box of the output visits every phase, whether it has taps or not.
constexpr int64_t kMostDensePhases = 4096;
// Keeps the sizes of panels and of scratch far from overflow.
constexpr int64_t kMostDenseWeights = int64_t{1} << 40;

}  // namespace

bool DenseTransposed::Suits(const TransposedShape& shape) {
  const auto& [z, y, x] = shape.spatial;
  return IsFloat(shape.filter.dtype) && !shape.filter.HasZeroExtent() &&
         (shape.groups == 1 || std::max(shape.channels, shape.outputs) > kMostSlidingGroup) &&
         z.stride * y.stride * x.stride <= kMostDensePhases &&
         *shape.filter.ElementCount() <= kMostDenseWeights;
}

const std::byte* DenseTransposed::Panels(int64_t group, Range panels, std::byte* scratch) const {
  if (is_packed()) {
    return packed_.data() +
           (group * CeilDiv(shape_.outputs, kPanelWidth) + panels.begin) * panel_bytes();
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
  const int64_t panels = CeilDiv(shape_.outputs, kPanelWidth);
  KILN_ASSIGN_OR_RETURN(Blob packed, Blob::Allocate(shape_.groups * panels * panel_bytes()));
  KILN_RETURN_IF_ERROR(
      EngineOf(context_).RunRanges(shape_.groups * panels, packed.size(), [&](Range some) {
        for (int64_t i = some.begin; i < some.end; ++i)
          Panels(i / panels, {i % panels, i % panels + 1}, packed.data() + i * panel_bytes());
        return absl::OkStatus();
      }));
  packed_ = std::move(packed);
  filter_ = {};
  return absl::OkStatus();
}

absl::Status DenseTransposed::Unpack(const MutableView& filter) const {
  shape_.ForEachTap(filter.layout(), [&](int64_t offset, int64_t place) {
    for (int64_t channel = 0; channel < filter.extent(0); ++channel) {
      const std::byte* step =
          Panels(channel / shape_.channels, {}, nullptr) +
          (place * shape_.channels + channel % shape_.channels) * kPanelStepBytes;
      for (int64_t out = 0; out < shape_.outputs; ++out) {
        const int64_t to =
            offset + channel * filter.stride(0) + out * filter.stride(shape_.axes.channel);
        std::memcpy(filter.data() + 4 * to,
                    step + out / kPanelWidth * panel_bytes() + out % kPanelWidth * 4, 4);
      }
    }
  });
  return absl::OkStatus();
}

absl::Status DenseTransposed::Run(const TransposedCall& call, const Resources& resources) const {
  Engine& engine = EngineOf(context_);
  const TransposedSchedule schedule(engine, *this, call, resources.shares);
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
