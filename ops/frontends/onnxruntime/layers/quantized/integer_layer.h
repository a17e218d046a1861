#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_INTEGER_LAYER_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_INTEGER_LAYER_H_

#include <cstdint>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/layers/quantized/integer_fusion.h"

namespace kiln::ort {

// Builds the layer for a product or a convolution of bytes, however the model spells it.
class IntegerLayer {
 public:
  // `node` has the attributes of MatMul, Gemm or Conv. `others` are the layer's nodes before it.
  // Throws unless the weights are constant bytes.
  IntegerLayer(const Search& search, const Node& node, const Value& activations,
               const Coded& weights, std::vector<const Node*> others = {});
  IntegerLayer(const IntegerLayer&) = delete;

  // Of the weights' output channels.
  static int ChannelAxis(const Node& node);

  int64_t channels() const { return channels_; }
  IntegerFusion& fusion() { return fusion_; }
  // A number if it is constant, or null. Otherwise each run reads it.
  Operand Scalar(const Value* value, double otherwise);
  // What one unit of a sum is worth, when the activations have this scale.
  std::vector<double> SumScales(float activation_scale) const;

  // Each packs the weights and ends the building.
  Layer Finish();
  // For a product whose kernel is the caller's own.
  MatMulPlan FinishPlan();
  Layer& layer() { return layer_; }

 private:
  const Search& search_;
  const Node& node_;
  Coded weights_;
  int64_t channels_;
  Layer layer_;
  IntegerFusion fusion_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_QUANTIZED_INTEGER_LAYER_H_
