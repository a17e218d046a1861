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
  Epilogue& Subtract(const Operand& y) { return Append(EpilogueOp::kSubtract, y); }
  Epilogue& SubtractFrom(const Operand& y) { return Append(EpilogueOp::kSubtractFrom, y); }
  Epilogue& Multiply(const Operand& y) { return Append(EpilogueOp::kMultiply, y); }
  // Adds p * q, rounding once. With p of [M, 1] and q of [N], that is an outer product.
  Epilogue& AddProduct(const Operand& p, const Operand& q) {
    return Append(EpilogueOp::kAddProduct, p, q);
  }

  // These and the activations keep a NaN a NaN.
  Epilogue& Min(const Operand& y) { return Append(EpilogueOp::kMin, y); }
  Epilogue& Max(const Operand& y) { return Append(EpilogueOp::kMax, y); }
  Epilogue& Clamp(const Operand& low, const Operand& high) { return Max(low).Min(high); }
  Epilogue& Relu() { return Append(EpilogueOp::kRelu); }

  // For floats only.
  Epilogue& LeakyRelu(const Operand& slope) { return Append(EpilogueOp::kLeakyRelu, slope); }
  Epilogue& Sigmoid() { return Append(EpilogueOp::kSigmoid); }
  Epilogue& Tanh() { return Append(EpilogueOp::kTanh); }
  Epilogue& Silu() { return Append(EpilogueOp::kSilu); }
  Epilogue& Gelu() { return Append(EpilogueOp::kGelu); }
  Epilogue& GeluTanh() { return Append(EpilogueOp::kGeluTanh); }

  absl::Span<const Step> steps() const { return steps_; }

 private:
  friend class OperandStore;

  Epilogue& Append(EpilogueOp op, const Operand& first = {}, const Operand& second = {}) {
    steps_.push_back({op, {first, second}});
    return *this;
  }

  absl::InlinedVector<Step, 4> steps_;
};

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_H_
