#ifndef KILN_OPS_EPILOGUE_EPILOGUE_H_
#define KILN_OPS_EPILOGUE_EPILOGUE_H_

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Stands for the view at this index of the operands passed to Run.
struct PerCall {
  int index;
};

// What an epilogue step combines with the result. A view broadcasts against the output as in NumPy:
// [N] gives a value per column, [M, 1] one per row and [M, N] one per element. It may be the
// output itself, but may not overlap it in any other way.
class Operand {
 public:
  Operand() = default;  // The number zero.
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(double value) : scalar_(value) {}
  Operand(const TensorView& values) : kind_(Kind::kView), view_(values) {}
  Operand(const MutableView& values) : kind_(Kind::kView), view_(values) {}
  Operand(PerCall slot) : kind_(Kind::kPerCall), index_(slot.index) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_scalar() const { return kind_ == Kind::kScalar; }
  bool is_view() const { return kind_ == Kind::kView; }
  bool is_per_call() const { return kind_ == Kind::kPerCall; }
  // Each is zero, or of rank 0, for an operand of another kind.
  double scalar() const { return scalar_; }
  const TensorView& view() const { return view_; }
  int index() const { return index_; }

 private:
  enum class Kind : uint8_t { kScalar, kView, kPerCall };

  Kind kind_ = Kind::kScalar;
  int index_ = 0;
  double scalar_ = 0;
  TensorView view_;
};

// The conventions for rounding a scaled i32 disagree, so the caller must choose.
enum class Rounding : uint8_t {
  kDouble =
      1,    // gemmlowp's, and TFLite's by default: a fixed-point multiply, then a rounding shift.
  kSingle,  // TFLite's build option: one rounding of the whole product, ties up.
  kFloat,   // ONNX's: in f32, ties to even.
};

// y = round(x * a_scale * w_scale / y_scale) + y_zero_point, saturated to the output's type, which
// has 8 or 16 bits. The scales are numbers or views, and are read when the step is added.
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
// Gives zero for a magnitude below 2^-32, and for a value that is not finite.
KILN_API FixedPoint ToFixedPoint(double multiplier);

enum class EpilogueOp : uint8_t;

namespace internal {

struct EpilogueStep {
  // What else a call must check about the first operand.
  enum class Role : uint8_t { kPlain, kScale, kZeroPoint };

  EpilogueOp op;
  Role role;
  uint8_t operand_count;
  std::array<Operand, 2> operands;
};

}  // namespace internal

// Steps that run, in order, on each element of the result once its sum is complete. They are
// generated into the kernel. It borrows its operands' views, until a plan copies their values. One
// thread builds it, and then any may use it.
class Epilogue {
 public:
  Epilogue& Bias(const Operand& y) { return Add(y); }
  KILN_API Epilogue& Add(const Operand& y);
  KILN_API Epilogue& Subtract(const Operand& y);
  KILN_API Epilogue& SubtractFrom(const Operand& y);
  KILN_API Epilogue& Multiply(const Operand& y);
  // Adds p * q, rounding once. With p of [M, 1] and q of [N], that is an outer product.
  KILN_API Epilogue& AddProduct(const Operand& p, const Operand& q);

  // These and the activations keep a NaN a NaN.
  KILN_API Epilogue& Min(const Operand& y);
  KILN_API Epilogue& Max(const Operand& y);
  Epilogue& Clamp(const Operand& low, const Operand& high) { return Max(low).Min(high); }
  KILN_API Epilogue& Relu();

  // For floats only.
  KILN_API Epilogue& LeakyRelu(const Operand& slope);
  KILN_API Epilogue& Sigmoid();
  KILN_API Epilogue& Tanh();
  KILN_API Epilogue& Silu();
  KILN_API Epilogue& Gelu();
  KILN_API Epilogue& GeluTanh();
  KILN_API Epilogue& HardSwish();

  // For the i32 sums of an integer product.
  KILN_API Epilogue& Dequantize(const Operand& scale);  // To f32, times the scale.
  KILN_API Epilogue& Requantize(const Requantization& requantization);
  // gemmlowp's output stages. Its shift n is the exponent -n; its casts are the output's type. The
  // shift and the exponent cannot be PerCall.
  KILN_API Epilogue& IntegerScale(const Operand& offset, const Operand& multiplier,
                                  const Operand& shift);
  KILN_API Epilogue& FixedPointScale(const Operand& multiplier, const Operand& exponent,
                                     int32_t offset = 0);

  // The first mistake made in building it. Any call that is given this epilogue returns it.
  const absl::Status& status() const { return status_; }

 private:
  friend class OperandStore;
  friend absl::Span<const internal::EpilogueStep> StepsOf(const Epilogue& epilogue);

  template <typename... Operands>
  Epilogue& Append(EpilogueOp op, const Operands&... operands);
  bool Require(const absl::Status& status);
  // An operand, owned by this object, that is `formula` of the broadcast sources.
  Operand Derive(DType dtype, absl::Span<const Operand> sources,
                 absl::FunctionRef<double(absl::Span<const double>)> formula);

  absl::InlinedVector<internal::EpilogueStep, 4> steps_;
  std::vector<std::shared_ptr<const void>> derived_;
  absl::Status status_;
};

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_EPILOGUE_H_
