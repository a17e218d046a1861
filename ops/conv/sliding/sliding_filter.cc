#include "kiln/ops/conv/sliding/sliding_filter.h"

#include <cstring>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/ops/conv/conv_shape.h"

namespace kiln {
namespace {

// A task's scratch grows with the depth.
constexpr double kMostSlidingDepth = 1 << 20;

bool SlidesFaster(int64_t groups, int64_t inputs, int64_t outputs, DType type) {
  if (groups == 1) return false;
  return inputs <= 16 && outputs <= (IsFloat(type) ? 64 : 16);
}

}  // namespace

std::optional<SlidingFilter> SlidingFilter::For(const Layout& filter, const ConvOptions& options,
                                                const KernelFamily& f32_family) {
  if (filter.HasZeroExtent()) return std::nullopt;
  double depth = 1;
  for (int axis = 1; axis < filter.rank; ++axis) depth *= static_cast<double>(filter.extents[axis]);
  const int64_t lanes = f32_family.lanes;
  const int64_t inputs = filter.extents[ConvAxes(filter.rank, options.order).channel];
  const int64_t outputs = filter.extents[0] / options.groups;
  if (depth > kMostSlidingDepth || !SlidesFaster(options.groups, inputs, outputs, filter.dtype))
    return std::nullopt;
  return SlidingFilter{
      .lanes = lanes,
      .depth = static_cast<int64_t>(depth),
      .groups = options.groups,
      .group_inputs = inputs,
      .group_outputs = outputs,
      .unit_groups = std::clamp<int64_t>(lanes / std::max(inputs, outputs), 1, options.groups),
      .unit_blocks = CeilDiv(outputs, lanes)};
}

Range SlidingFilter::OutputsOfBlock(int64_t block) const {
  const Range unit = OutputsOf({block / unit_blocks, block / unit_blocks + 1});
  const int64_t first = unit.begin + block % unit_blocks * lanes;
  return {first, std::min(unit.end, first + lanes)};
}

absl::Status SlidingFilter::Pack(const GemmOperand& lines, Range some_units, std::byte* packed,
                                 const Packer& packer) const {
  const PanelFormat format = {.dtype = DType::kF32, .width = static_cast<int>(lanes)};
  // A unit that does not fill its vectors starts a panel of its own.
  const int64_t at_once = unit_outputs() % lanes == 0 ? some_units.size() : 1;
  for (int64_t unit = some_units.begin; unit < some_units.end; unit += at_once) {
    const Range outputs = OutputsOf({unit, unit + at_once});
    std::byte* const target = packed + (unit - some_units.begin) * unit_bytes();
    KILN_RETURN_IF_ERROR(
        lines.Fill({format, outputs, {0, depth}, {target, block_bytes()}, packer}));
  }
  return absl::OkStatus();
}

void SlidingFilter::Unpack(const std::byte* packed, float* lines) const {
  for (int64_t block = 0; block < units() * unit_blocks; ++block) {
    const Range outputs = OutputsOfBlock(block);
    for (int64_t lane = 0; lane < outputs.size(); ++lane) {
      for (int64_t k = 0; k < depth; ++k) {
        std::memcpy(&lines[(outputs.begin + lane) * depth + k],
                    packed + ((block * depth + k) * lanes + lane) * sizeof(float), sizeof(float));
      }
    }
  }
}

}  // namespace kiln
