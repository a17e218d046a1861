#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_JOINING_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_JOINING_H_

#include <vector>

#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

// Merges into each Concat of channels the convolutions whose results nothing else reads. They then
// write straight into its output.
void JoinConvolutionsWithConcats(std::vector<Layer>& layers);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_JOINING_H_
