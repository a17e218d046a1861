#ifndef KILN_OPS_CONV_TRANSPOSED_PHASE_CONVS_H_
#define KILN_OPS_CONV_TRANSPOSED_PHASE_CONVS_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/ops/conv/transposed/transposed_method.h"

namespace kiln {

// Runs each phase as a Conv into a strided view of the output, and so serves any type and shape.
class PhaseConvs final : public TransposedMethod {
 public:
  PhaseConvs(const Context& context, const TransposedShape& shape, const TensorView& filter,
             const ConvTransposeOptions& options)
      : context_(context), shape_(shape), filter_(filter), options_(options) {}

  absl::Status Run(const TransposedCall& call, const Resources& resources) const override;
  absl::StatusOr<int64_t> ScratchBytes(const TransposedCall& call, int shares) const override;
  absl::StatusOr<Description> Describe(const TransposedCall& call) const override;

  absl::Status Pack() override;
  int64_t packed_bytes() const override;
  absl::Status Unpack(const MutableView& filter) const override;

 private:
  struct PhaseCall;

  // The phases with taps are numbered from zero. This number stands for all the others.
  int64_t TaplessPhase() const;
  void SetGeometry(int64_t phase, ConvOptions& options) const;
  // Of the filter as Conv takes it.
  template <typename View>
  View PartOfFilter(int64_t phase, const View& filter) const;
  // Zero unless a one-shot call must copy the filter to get that.
  int64_t CopyBytes() const;
  // `copy` has room for CopyBytes(). If it is null, so is the result.
  absl::StatusOr<TensorView> FilterForConv(std::byte* copy) const;
  absl::Status ForEachPhase(const TransposedCall& call, const TensorView& filter,
                            absl::FunctionRef<absl::Status(const PhaseCall&)> visit) const;

  const Context& context_;
  const TransposedShape& shape_;
  TensorView filter_;
  const ConvTransposeOptions& options_;
  std::vector<ConvPlan> plans_;  // For each phase, once packed.
  std::vector<Operand> slots_;   // What their PerCall operands stand for, in the whole output.
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_PHASE_CONVS_H_
