#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_DYNAMIC_QUANTIZER_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_DYNAMIC_QUANTIZER_H_

#include "kiln/ops/frontends/onnxruntime/layers/quantized/coding.h"

namespace kiln::ort {

// ONNX's DynamicQuantizeLinear, from f32 to u8: the codes span zero and all the values.
Coding QuantizeDynamically(Call& call, const Array& values, const Array& codes);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_DYNAMIC_QUANTIZER_H_
