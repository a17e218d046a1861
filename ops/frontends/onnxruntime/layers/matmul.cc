// MatMul and Gemm with constant weights of floats, and the forms that ONNX Runtime fuses them into.

#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/product.h"

namespace kiln::ort {

Layer MatchMatMul(const Search& search, const Node& node) {
  node.RequireOnly(3, {"alpha", "beta", "transA", "transB", "transBatchA", "transBatchB",
                       "activation", "activation_alpha", "activation_beta"});
  const Value& a = node.input(0);
  const Value& b = node.input(1);
  const bool is_gemm = node.op.ends_with("Gemm");
  const bool transposes_a = node.Int("transA") != 0;
  const bool transposes_b = node.Int("transB") != 0;
  RequireF32(a);
  Require(b.is_constant, "its second operand is not constant");
  Require(b.rank() == 2, "its weights are not one matrix");
  Require(node.Int("transBatchA") == 0 && node.Int("transBatchB") == 0 &&
              (!transposes_a || is_gemm || a.rank() == 2),
          "it transposes a batch");

  Session& session = search.session();
  const PackedWeights weights = session.PackOnce({&b}, transposes_b ? "NxK" : "KxN", [&] {
    const TensorView w = b.constant().view();
    return PackWeights(session.context(), transposes_b ? w.Transposed() : w);
  });

  Layer layer = {.nodes = {&node}, .inputs = {&a}, .outputs = {&node.output()}};
  Fusion fusion(search, layer, ResultKind::kRows, weights.n());
  if (const float alpha = node.Float("alpha", 1); alpha != 1) fusion.epilogue().Multiply(alpha);
  if (const float beta = node.Float("beta", 1); node.optional_input(2) != nullptr && beta != 0) {
    const Operand c = fusion.OperandFor(node.input(2));
    beta == 1 ? fusion.epilogue().Add(c) : fusion.epilogue().AddProduct(c, beta);
  }
  if (const std::string activation = node.Text("activation"); !activation.empty()) {
    const bool is_leaky = activation == "LeakyRelu";
    fusion.AddNamedActivation(activation, node.Float("activation_alpha", is_leaky ? 0.01F : 0.2F),
                              node.Float("activation_beta", 0.5F));
  }
  fusion.Extend();

  const MatMulPlan plan =
      Check(PlanMatMul(session.context(), weights, {.epilogue = fusion.epilogue()}));
  layer.kernel = [plan, output = fusion.output(), is_gemm, transposes_a](Call& call) {
    const Array x = call.Input(0);
    Require(!is_gemm || x.rank() == 2, "Gemm's first operand is not a matrix");
    RunProduct(call, plan, output, x, transposes_a);
  };
  return layer;
}

}  // namespace kiln::ort
