// Conv with a constant filter of floats, and the FusedConv that ONNX Runtime makes of it.

#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"
#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {

Layer MatchConv(const Search& search, const Node& node) {
  node.RequireOnly(4, {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides",
                       "activation", "activation_params"});
  const Value& image = node.input(0);
  RequireF32(image);
  const Array filter = node.input(1).constant();
  Require(filter.rank() > 2, "its filter has no spatial axis");

  Layer layer = {.nodes = {&node},
                 .inputs = {&image},
                 .outputs = {&node.output()},
                 .images = Images::kConvolution};
  Fusion fusion(search, layer, ResultKind::kImage, filter.shape[0]);
  if (const Value* bias = node.optional_input(2))
    fusion.epilogue().Bias(fusion.PerChannel(bias->constant().Numbers()));
  if (const Value* residual = node.optional_input(3))
    fusion.epilogue().Add(fusion.OperandFor(*residual));
  if (const std::string activation = node.Text("activation"); !activation.empty()) {
    std::vector<float> parameters = node.Get("activation_params", std::vector<float>());
    parameters.resize(2);
    fusion.AddNamedActivation(activation, parameters[0], parameters[1]);
  }
  fusion.Extend();

  const Convolution convolution(search.session(), node, node.input(1), fusion);
  layer.kernel = [convolution](Call& call) { convolution.Run(call, call.Input(0)); };
  return layer;
}

}  // namespace kiln::ort
