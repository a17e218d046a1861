// Products and convolutions whose activations may get a new scale and zero point in each run. ONNX
// Runtime's DynamicQuantizeLinear finds those, unless the product has it built in.

#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/product.h"
#include "kiln/ops/frontends/onnxruntime/layers/quantized/dynamic_quantizer.h"
#include "kiln/ops/frontends/onnxruntime/layers/quantized/integer_layer.h"

namespace kiln::ort {
namespace {

void ScaleAndBias(IntegerLayer& builder, const Operand& activation_scale, const Value* bias) {
  Require(builder.layer().outputs[0]->type == kFloat, "it is not of f32");
  IntegerFusion& fusion = builder.fusion();
  const bool is_constant = activation_scale.is_scalar();
  fusion.Scale(builder.SumScales(is_constant ? static_cast<float>(activation_scale.scalar()) : 1));
  if (!is_constant) fusion.Multiply(activation_scale);
  if (bias != nullptr) fusion.Add(fusion.floats().OperandFor(*bias));
}

}  // namespace

Layer MatchIntegerProduct(const Search& search, const Node& node) {
  IntegerLayer builder(search, node, node.input(0),
                       {.codes = &node.input(1), .zero_point = node.optional_input(3)});
  builder.fusion().SubtractZeroPoint(builder.Scalar(node.optional_input(2), 0));
  return builder.Finish();
}

Layer MatchMatMulIntegerToFloat(const Search& search, const Node& node) {
  node.RequireOnly(7, {});
  IntegerLayer builder(search, node, node.input(0),
                       {&node.input(1), &node.input(3), node.optional_input(5)});
  builder.fusion().SubtractZeroPoint(builder.Scalar(node.optional_input(4), 0));
  ScaleAndBias(builder, builder.Scalar(&node.input(2), 1), node.optional_input(6));
  return builder.Finish();
}

Layer MatchDynamicQuantizeMatMul(const Search& search, const Node& node) {
  node.RequireOnly(5, {});
  IntegerLayer builder(search, node, node.input(0), Coded::Input(node, 1));
  Fusion& floats = builder.fusion().floats();
  builder.fusion().SubtractZeroPoint(floats.OwnSlot());
  ScaleAndBias(builder, floats.OwnSlot(), node.optional_input(4));
  const MatMulPlan plan = builder.FinishPlan();
  builder.layer().kernel = [plan, output = floats.output()](Call& call) {
    const Array x = call.Input(0);
    const Array codes = call.Temporary(kUint8, x.shape);
    const Coding coding = QuantizeDynamically(call, x, codes);
    RunProduct(call, plan, output, codes, /*is_transposed=*/false,
               {View(&coding.zero_point, 1), View(&coding.scale, 1)});
  };
  return builder.layer();
}

}  // namespace kiln::ort
