#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_

// What the layers that convolve have in common.

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "kiln/ops/frontends/onnxruntime/layers/fused_output.h"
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
  // `options` gives the epilogue, the quantisation and fast_math.
  Convolution(const Context& context, const TensorView& filter, const ConvGeometry& geometry,
              ConvOptions options, FusedOutput output);

  // Writes the layer's first output.
  void Run(Call& call, const Array& image) const;

 private:
  ConvGeometry geometry_;
  Layout filter_;
  ConvOptions planned_;  // Only the geometry.
  ConvPlan plan_;
  FusedOutput output_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_CONVOLUTION_H_
