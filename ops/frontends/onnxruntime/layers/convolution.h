#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_

// What the layers that convolve have in common.

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/windows.h"

namespace kiln::ort {

struct ConvGeometry {
  Windows windows;
  int64_t groups = 1;
};

// Of a node whose filter has this shape. Throws if its attributes are wrong.
ConvGeometry ReadConvGeometry(const Node& node, const Shape& filter);

class Convolution {
 public:
  // Of a node with a constant filter, which is packed once for all the layers that have it.
  Convolution(Session& session, const Node& node, const Value& filter, Fusion& fusion,
              const Quantization& quantization = {});
  // The plan has this filter and geometry, with the padding of an image that the strides divide.
  Convolution(ConvPlan plan, const Layout& filter, const ConvGeometry& geometry,
              FusedOutput output);

  // Writes the layer's first output.
  void Run(Call& call, const Array& image) const;

 private:
  ConvGeometry geometry_;
  Layout filter_;
  ConvOptions planned_;  // Only the geometry.
  ConvPlan plan_;
  FusedOutput output_;
};

// Applies the epilogue to a layer's first input, an image of floats or bytes, by way of a depthwise
// filter of single ones. The model may leave its channels unknown, or declare them wrongly.
Kernel EpilogueKernel(const Context& context, const Value& image, Fusion& fusion,
                      const Quantization& quantization = {});

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_
