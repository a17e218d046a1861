#include "kiln/ops/frontends/python/steps.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kiln::python {
namespace {

struct Activation {
  const char* name;
  Steps::Append append;
};
constexpr Activation kActivations[] = {
    {"relu", &Epilogue::Relu},           {"gelu", &Epilogue::Gelu},
    {"gelu_tanh", &Epilogue::GeluTanh},  {"silu", &Epilogue::Silu},
    {"sigmoid", &Epilogue::Sigmoid},     {"tanh", &Epilogue::Tanh},
    {"hard_swish", &Epilogue::HardSwish}};

}  // namespace

Steps::Append ReadActivation(nb::handle activation) {
  const bool is_text = nb::isinstance<nb::str>(activation);
  for (const auto& [name, append] : kActivations) {
    if (is_text && PyUnicode_CompareWithASCIIString(activation.ptr(), name) == 0) return append;
  }
  std::string names;
  for (const Activation& each : kActivations) absl::StrAppend(&names, "'", each.name, "', ");
  Raise(is_text ? PyExc_ValueError : PyExc_TypeError,
        absl::StrFormat("activation is %s, but must be %sor None.", nb::repr(activation).c_str(),
                        names));
}

Steps ReadSteps(const nb::tuple& given, Arrays& arrays) {
  Steps steps;
  if (!given[0].is_none()) steps.scale = arrays.ReadOperand("scale", given[0]);
  if (!given[1].is_none()) steps.bias = arrays.ReadOperand("bias", given[1]);
  if (!given[2].is_none()) steps.activation = ReadActivation(given[2]);
  steps.a_zero_point = arrays.ReadOperand("a_zero_point", given[3]);
  steps.w_zero_point = arrays.ReadOperand("w_zero_point", given[4]);
  return steps;
}

bool IsExactProduct(DType a, DType w) {
  if (IsFloat(a) || IsFloat(w)) return false;
  if (FitsInByte(a) && FitsInByte(w)) return true;
  Raise(PyExc_TypeError,
        absl::StrFormat("a is %s and w is %s, but an exact product needs int8 or uint8 on both "
                        "sides. Convert them to those, or to float32.",
                        DTypeName(a), DTypeName(w)));
}

void Steps::AddTo(bool is_exact, Epilogue& epilogue, Quantization& quantization) const {
  if (scale) is_exact ? epilogue.Dequantize(*scale) : epilogue.Multiply(*scale);
  if (bias) epilogue.Bias(*bias);
  if (activation != nullptr) (epilogue.*activation)();
  quantization.a_zero_point = a_zero_point;
  quantization.w_zero_point = w_zero_point;
}

}  // namespace kiln::python
