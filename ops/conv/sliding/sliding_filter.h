#ifndef KILN_OPS_CONV_SLIDING_SLIDING_FILTER_H_
#define KILN_OPS_CONV_SLIDING_SLIDING_FILTER_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {

// How a filter's output channels are dealt to the vectors, or blocks, of sliding kernels.
//
// A *unit* is the blocks that read the same input channels: one block of as many whole groups as
// fit, or the several blocks of one group that is wider than a vector. Packed, a block is a whole
// vector of f32 for each (tap, channel of a group), with zeros in the lanes that it does not use.
struct SlidingFilter {
  // Empty if a matrix product suits this filter, which has been checked, better.
  static std::optional<SlidingFilter> For(const Layout& filter, const ConvOptions& options,
                                          const KernelFamily& f32_family);

  int64_t units() const { return CeilDiv(groups, unit_groups); }
  int64_t unit_inputs() const { return unit_groups * group_inputs; }
  int64_t unit_outputs() const { return unit_groups * group_outputs; }
  Range InputsOf(Range some_units) const { return ChannelsOf(some_units, group_inputs); }
  Range OutputsOf(Range some_units) const { return ChannelsOf(some_units, group_outputs); }
  Range OutputsOfBlock(int64_t block) const;
  int64_t block_bytes() const { return depth * lanes * int64_t{sizeof(float)}; }
  int64_t unit_bytes() const { return unit_blocks * block_bytes(); }

  // `lines` has a line for each output channel.
  absl::Status Pack(const GemmOperand& lines, Range some_units, std::byte* packed,
                    const Packer& packer) const;
  // Writes all those lines back, one after another.
  void Unpack(const std::byte* packed, float* lines) const;

  int64_t lanes;
  int64_t depth;
  int64_t groups;
  int64_t group_inputs;
  int64_t group_outputs;
  int64_t unit_groups;
  int64_t unit_blocks;
  // If not, a product is faster where the channels are adjacent, and a plan packs for both.
  bool suits_any_image = true;

 private:
  Range ChannelsOf(Range some_units, int64_t per_group) const {
    return {some_units.begin * unit_groups * per_group,
            std::min(some_units.end * unit_groups, groups) * per_group};
  }
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_SLIDING_SLIDING_FILTER_H_
