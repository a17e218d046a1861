#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_ELEMENTWISE_CODES_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_ELEMENTWISE_CODES_H_

// The elementwise nodes between the convolutions of a quantised model.

#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

// For a free node that reads an image. Null unless it works on codes.
Matcher MatcherOfElementwiseCodes(const Node& node);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_ELEMENTWISE_CODES_H_
