#include "kiln/ops/conv/sliding/sliding_filter.h"

#include <cstring>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/ops/conv/conv_shape.h"

namespace kiln {
namespace {

// A task's scratch grows with the depth.
constexpr double kMostSlidingDepth = 1 << 20;

enum class SlidesFaster : uint8_t { kNever, kWithChannelsApart, kAlways };

// A product has few lanes in use if the outputs are few, and short segments if the inputs are. With
// channels first, it also gathers few inputs slowly, and scatters its outputs. Measured on Zen 5.
SlidesFaster CompareWithProduct(const SlidingFilter& filter, DType type) {
  const int64_t inputs = filter.group_inputs;
  const int64_t outputs = filter.group_outputs;
  const bool pointwise = filter.depth == inputs;
  const bool one_vector = outputs <= filter.lanes;
  if (inputs > 16 || outputs > 256) return SlidesFaster::kNever;
  // A product of bytes takes four of them in each lane.
  if (!IsFloat(type))
    return filter.groups > 1 && (outputs <= 16 || inputs < 4) ? SlidesFaster::kAlways
                                                              : SlidesFaster::kNever;
  if (pointwise && inputs > 8) return SlidesFaster::kNever;
  if (filter.groups > 1 && (one_vector || inputs < 12 || (filter.lanes == 16 && outputs <= 32)))
    return SlidesFaster::kAlways;
  if (pointwise) return SlidesFaster::kNever;
  if (filter.groups == 1 &&
      (inputs == 1 ? outputs >= 8 : one_vector && outputs > 1 && outputs < 16))
    return SlidesFaster::kAlways;
  return (inputs <= 8 || one_vector) && outputs >= 8 ? SlidesFaster::kWithChannelsApart
                                                     : SlidesFaster::kNever;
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
  if (depth > kMostSlidingDepth) return std::nullopt;
  SlidingFilter blocks = {
      .lanes = lanes,
      .depth = static_cast<int64_t>(depth),
      .groups = options.groups,
      .group_inputs = inputs,
      .group_outputs = outputs,
      .unit_groups = std::clamp<int64_t>(lanes / std::max(inputs, outputs), 1, options.groups),
      .unit_blocks = CeilDiv(outputs, lanes)};
  const SlidesFaster when = CompareWithProduct(blocks, filter.dtype);
  if (when == SlidesFaster::kNever) return std::nullopt;
  blocks.suits_any_image = when == SlidesFaster::kAlways;
  return blocks;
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
