#ifndef KILN_OPS_CONV_TRANSPOSED_DENSE_TRANSPOSED_H_
#define KILN_OPS_CONV_TRANSPOSED_DENSE_TRANSPOSED_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/ops/conv/transposed/transposed_method.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// The method for filters of floats whose groups fill vectors. It runs all the phases of a box of
// the output together, so the image is read and the output written once, while both are in cache.
//
// Each group is packed as ordinary panels of output channels. Their depth runs over (phase, tap of
// the phase, channel), so the filter of each phase is one stretch of it.
//
// Few output channels would leave most lanes empty. But if the taps are a multiple of the stride,
// the positions of a cell all read the same inputs. The phases are then *joined*: a column is a
// (phase, output channel), and a row of the product is a cell.
class DenseTransposed final : public TransposedMethod {
 public:
  static bool Suits(const TransposedShape& shape);

  DenseTransposed(const Context& context, const TransposedShape& shape, const TensorView& filter);

  absl::Status Run(const TransposedCall& call, const Resources& resources) const override;
  absl::StatusOr<int64_t> ScratchBytes(const TransposedCall& call, int shares) const override;
  absl::StatusOr<Description> Describe(const TransposedCall& call) const override;

  absl::Status Pack() override;
  int64_t packed_bytes() const override { return packed_.size(); }
  absl::Status Unpack(const MutableView& filter) const override;

  // The rest is for the loop.

  const TransposedShape& shape() const { return shape_; }
  bool is_packed() const { return !packed_.empty(); }
  bool joins_phases() const { return joined_phases_ > 1; }
  int64_t columns() const { return joined_phases_ * shape_.outputs; }  // Of one group.
  int64_t panel_bytes() const {
    return shape_.taps() / joined_phases_ * shape_.channels * kPanelStepBytes;
  }
  // Some panels of a group: where they are kept, or else packed into `scratch`.
  const std::byte* Panels(int64_t group, Range panels, std::byte* scratch) const;

 private:
  // Visits each weight of a group: its offset in a filter of this layout, and in the panels' bytes.
  template <typename Visit>
  void ForEachWeight(int64_t group, const Layout& layout, Visit visit) const;

  const Context& context_;
  const TransposedShape& shape_;
  int64_t joined_phases_ = 1;
  TensorView filter_;
  Blob packed_;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_DENSE_TRANSPOSED_H_
