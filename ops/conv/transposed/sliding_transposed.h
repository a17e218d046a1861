#ifndef KILN_OPS_CONV_TRANSPOSED_SLIDING_TRANSPOSED_H_
#define KILN_OPS_CONV_TRANSPOSED_SLIDING_TRANSPOSED_H_

#include <cstddef>
#include <cstdint>

#include "kiln/ops/conv/transposed/transposed_method.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// The method for small filters of floats whose groups fit in a vector, such as depthwise ones. Like
// the dense method it runs all the phases of a box together, but on sliding kernels.
//
// A *block* is one vector of output channels, from whole groups. Packed, it is a vector of f32 for
// each (phase, tap of the phase, channel of a group).
class SlidingTransposed final : public TransposedMethod {
 public:
  static bool Suits(const Context& context, const TransposedShape& shape);

  SlidingTransposed(const Context& context, const TransposedShape& shape, const TensorView& filter);

  absl::Status Run(const TransposedCall& call, const Resources& resources) const override;
  absl::StatusOr<int64_t> ScratchBytes(const TransposedCall& call, int shares) const override;
  absl::StatusOr<Description> Describe(const TransposedCall& call) const override;

  absl::Status Pack() override;
  int64_t packed_bytes() const override { return packed_.size(); }
  absl::Status Unpack(const MutableView& filter) const override;

  // The rest is for the loop.

  const TransposedShape& shape() const { return shape_; }
  const KernelFamily& family() const { return family_; }
  bool is_packed() const { return !packed_.empty(); }
  int64_t block_groups() const { return block_groups_; }
  int64_t blocks() const { return CeilDiv(shape_.groups, block_groups_); }
  int64_t tap_bytes() const { return shape_.channels * family_.lanes * int64_t{sizeof(float)}; }
  int64_t block_bytes() const { return shape_.taps() * tap_bytes(); }
  // Some blocks: where they are kept, or else packed into `scratch`.
  const std::byte* Blocks(Range some, std::byte* scratch) const;

 private:
  // Visits each weight of these blocks: its offset in a filter of this layout, and its index among
  // their floats.
  template <typename Visit>
  void ForEachWeight(Range some, const Layout& layout, Visit visit) const;

  const Context& context_;
  const TransposedShape& shape_;
  const KernelFamily& family_;
  int64_t block_groups_;
  TensorView filter_;
  Blob packed_;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_SLIDING_TRANSPOSED_H_
