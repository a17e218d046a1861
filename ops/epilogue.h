#ifndef KILN_OPS_EPILOGUE_H_
#define KILN_OPS_EPILOGUE_H_

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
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

// The conventions for rounding a scaled i32 disagree, so the caller must choose.
enum class Rounding : uint8_t {
  kDouble,  // gemmlowp's, and TFLite's by default: a fixed-point multiply, then a rounding shift.
  kSingle,  // TFLite's build option: one rounding of the whole product, ties up.
  kFloat,   // ONNX's: in f32, ties to even.
};

// y = round(x * a_scale * w_scale / y_scale) + y_zero_point, saturated to the output's type, which
// has 8 or 16 bits. The scales are numbers or views, and are read at once.
struct Requantization {
  Rounding rounding;
  Operand a_scale = 1.0;
  Operand w_scale = 1.0;
  Operand y_scale = 1.0;
  int32_t y_zero_point = 0;
};

// A real multiplier as multiplier * 2^(exponent - 31), with 31 significant bits.
struct FixedPoint {
  int32_t multiplier = 0;
  int exponent = 0;
};
FixedPoint ToFixedPoint(double multiplier);

// Steps that run, in order, on each element of the result once its sum is complete. They are
// generated into the kernel. A one-shot call borrows the views; a plan copies their values.
class Epilogue {
 public:
  // What else a call must check about a step's operand.
  enum class Role : uint8_t { kPlain, kScale, kZeroPoint };
  struct Step {
    EpilogueOp op;
    std::array<Operand, 2> operands;
    Role role = Role::kPlain;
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

  // For the i32 sums of an integer product.
  Epilogue& Dequantize(const Operand& scale);  // To f32, times the scale.
  Epilogue& Requantize(const Requantization& requantization);
  // gemmlowp's output stages. Its shift n is the exponent -n; its casts are the output's type.
  Epilogue& IntegerScale(const Operand& offset, const Operand& multiplier, const Operand& shift);
  Epilogue& FixedPointScale(const Operand& multiplier, const Operand& exponent, int32_t offset = 0);

  absl::Span<const Step> steps() const { return steps_; }
  // The first mistake made in building it. Any call that is given this epilogue returns it.
  const absl::Status& status() const { return status_; }

 private:
  friend class OperandStore;

  Epilogue& Append(EpilogueOp op, const Operand& first = {}, const Operand& second = {}) {
    steps_.push_back({op, {first, second}});
    return *this;
  }

  bool Require(const absl::Status& status);
  // An operand, owned by this object, that is `formula` of the broadcast sources.
  Operand Derive(DType dtype, absl::Span<const Operand> sources,
                 absl::FunctionRef<double(absl::Span<const double>)> formula);

  absl::InlinedVector<Step, 4> steps_;
  std::vector<std::shared_ptr<const void>> derived_;
  absl::Status status_;
};

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_H_
