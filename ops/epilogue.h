#ifndef KILN_OPS_EPILOGUE_H_
#define KILN_OPS_EPILOGUE_H_

#include <array>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kiln/core/epilogue_op.h"
#include "kiln/storage/view.h"

namespace kiln {

// Stands for the view at this index of the operands passed to Run.
struct PerCall {
  int index;
};

// What an epilogue step combines with the result. A view broadcasts against the output as in NumPy:
// [N] gives a value per column, [M, 1] one per row and [M, N] one per element. It may be the
// output itself, but may not overlap it in any other way.
struct Operand {
  enum class Kind : uint8_t { kNone, kScalar, kView, kPerCall };

  Operand() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(double value) : kind(Kind::kScalar), scalar(value) {}
  Operand(const TensorView& values) : kind(Kind::kView), view(values) {}
  Operand(const MutableView& values) : kind(Kind::kView), view(values) {}
  Operand(PerCall slot) : kind(Kind::kPerCall), index(slot.index) {}
  // NOLINTEND(google-explicit-constructor)

  Kind kind = Kind::kNone;
  int index = 0;
  double scalar = 0;
  TensorView view;
};

// Steps that run, in order, on each element of the result once its sum is complete. They are
// generated into the kernel. A one-shot call borrows the views; a plan copies their values.
class Epilogue {
 public:
  struct Step {
    EpilogueOp op;
    std::array<Operand, 2> operands;
  };

  Epilogue& Bias(const Operand& y) { return Add(y); }
  Epilogue& Add(const Operand& y) { return Append(EpilogueOp::kAdd, y); }

  absl::Span<const Step> steps() const { return steps_; }

 private:
  Epilogue& Append(EpilogueOp op, const Operand& first = {}, const Operand& second = {}) {
    steps_.push_back({op, {first, second}});
    return *this;
  }

  absl::InlinedVector<Step, 4> steps_;
};

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_H_
