#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_COPYING_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_COPYING_H_

#include "absl/types/span.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"

namespace kiln::ort {

// Two views of one shape and type, with any strides.
struct ImageCopy {
  TensorView from;
  MutableView to;
};

// Each thread takes the same band of every image.
void CopyImages(Call& call, absl::Span<const ImageCopy> copies);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_IMAGES_COPYING_H_
