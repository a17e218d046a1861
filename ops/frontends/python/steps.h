#ifndef KILN_OPS_FRONTENDS_PYTHON_STEPS_H_
#define KILN_OPS_FRONTENDS_PYTHON_STEPS_H_

#include <optional>

#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {

// The options that products and convolutions share.
struct Steps {
  using Append = Epilogue& (Epilogue::*)();

  void AddTo(bool is_exact, Epilogue& epilogue, Quantization& quantization) const;
  DType ResultType(bool is_exact) const { return is_exact && !scale ? DType::kI32 : DType::kF32; }

  std::optional<Operand> scale;
  std::optional<Operand> bias;
  Append activation = nullptr;
  Operand a_zero_point;
  Operand w_zero_point;
};

// From a name such as "relu".
Steps::Append ReadActivation(nb::handle activation);

// `given` is (scale, bias, activation, a_zero_point, w_zero_point).
Steps ReadSteps(const nb::tuple& given, Arrays& arrays);

// Whether these types give exact integer sums. Raises for integers that are too wide for that.
bool IsExactProduct(DType a, DType w);

}  // namespace kiln::python

#endif  // KILN_OPS_FRONTENDS_PYTHON_STEPS_H_
