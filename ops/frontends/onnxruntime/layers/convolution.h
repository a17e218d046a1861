#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_

// What the layers that convolve have in common.

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "kiln/ops/frontends/onnxruntime/layers/fused_output.h"

namespace kiln::ort {

// The strides, dilations, padding and groups of a node that convolves `image` with a filter of this
// shape. Throws if they are wrong, or depend on a size that is not known yet.
ConvOptions ReadConvGeometry(const Node& node, const Value& image, const Shape& filter);

class Convolution {
 public:
  Convolution(const Context& context, const TensorView& filter, const ConvOptions& options,
              FusedOutput output);

  // Writes the layer's first output.
  void Run(Call& call, const Array& image) const;

 private:
  ConvPlan plan_;
  Layout filter_;
  ConvOptions geometry_;
  FusedOutput output_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_
