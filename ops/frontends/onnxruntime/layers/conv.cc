// Conv with a constant filter of floats.

#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"
#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {

Layer MatchConv(const Search& search, const Node& node) {
  const Value& image = node.input(0);
  Require(image.is_float(), "it is not of f32 or f16");
  const Array filter = node.input(1).constant();
  ConvOptions options = ReadConvGeometry(node, image, filter.shape);

  Layer layer = {.nodes = {&node},
                 .inputs = {&image},
                 .outputs = {&node.output()},
                 .images = Images::kConvolution};
  Fusion fusion(search, layer, ResultKind::kImage, filter.shape[0]);
  if (const Value* bias = node.optional_input(2))
    fusion.epilogue().Bias(fusion.PerChannel(bias->constant().Numbers()));
  fusion.Extend();

  options.epilogue = fusion.epilogue();
  options.fast_math = search.session().fast_math();
  const Convolution convolution(search.session().context(), filter.view(), options,
                                fusion.output());
  layer.kernel = [convolution](Call& call) { convolution.Run(call, call.Input(0)); };
  return layer;
}

}  // namespace kiln::ort
