// Products and convolutions whose activations have a constant scale: the QLinear operators, and
// their spelling in a QDQ model.

#include <cmath>

#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/quantized/integer_layer.h"

namespace kiln::ort {
namespace {

// Whether a DequantizeLinear has one scale, or one for each index of this axis.
bool ScalesFollow(const Node& dequantizer, int axis) {
  const int64_t own = dequantizer.Int("axis", 1);
  return dequantizer.input(1).scalar() || own == axis || own == axis - dequantizer.input(0).rank();
}

// Quantisers give a bias the scale of the sums, so that it can be added to them exactly. Any other
// is added in f32.
void AddQdqBias(const Search& search, const Node& node, const std::vector<double>& sum_scales,
                IntegerLayer& builder) {
  const Value& bias = node.input(2);
  const Node* dequantizer = DequantizerOf(search, bias);
  const Coded coded = dequantizer != nullptr ? Coded::Input(*dequantizer, 0) : Coded{&bias};
  const int64_t channels = builder.channels();
  IntegerFusion& fusion = builder.fusion();
  // ONNX Runtime makes a Gemm of a MatMul and its residual.
  if (node.op == "Gemm" && (!coded.codes->is_constant || coded.codes->extent(-2) != 1)) {
    Require(node.Float("beta", 1) == 1, "it scales a matrix by beta");
    return fusion.Add(fusion.floats().OperandFor(bias));
  }
  if (dequantizer != nullptr) {
    Require(ScalesFollow(*dequantizer, coded.codes->rank() - 1), "its bias has scales by row");
    builder.layer().nodes.push_back(dequantizer);
  }
  const std::vector<double> codes = ChannelValues(coded.codes, channels, 0);
  const std::vector<double> scales = ChannelValues(coded.scale, channels, 1);
  const std::vector<double> zero_points = ChannelValues(coded.zero_point, channels, 0);
  bool is_in_units_of_sums = coded.codes->type == kInt32;
  std::vector<double> values(channels);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto own = [i](const std::vector<double>& all) { return all[i % all.size()]; };
    const double scale = node.Float("beta", 1) * own(scales);
    values[i] = (own(codes) - own(zero_points)) * scale;
    // A bias near the limit of i32 could overflow the sum.
    is_in_units_of_sums &= own(zero_points) == 0 && std::abs(own(codes)) < 1 << 30 &&
                           std::abs(scale - own(sum_scales)) <= 1e-6 * scale;
  }
  is_in_units_of_sums ? fusion.AddToSums(codes) : fusion.Add(fusion.floats().PerChannel(values));
}

}  // namespace

Layer MatchQLinearProduct(const Search& search, const Node& node) {
  const bool is_gemm = node.op == "com.microsoft.QGemm";
  if (is_gemm) node.RequireOnly(9, {"alpha", "transA", "transB"});
  const Coding activations = Coded::Input(node, 0).RequireCoding();
  IntegerLayer builder(search, node, node.input(0), Coded::Input(node, 3));
  IntegerFusion& fusion = builder.fusion();
  fusion.SubtractZeroPoint(activations.zero_point);
  if (const Value* bias = node.optional_input(is_gemm ? 6 : 8))
    fusion.AddToSums(ChannelValues(bias, builder.channels(), 0));
  fusion.Scale(builder.SumScales(node.Float("alpha", 1) * activations.scale));
  if (!is_gemm || node.output().type != kFloat)
    fusion.Quantize(Coded::Output(node, is_gemm ? 7 : 6).RequireCoding());
  return builder.Finish();
}

Layer MatchQdqProduct(const Search& search, const Node& node) {
  const Node* a = DequantizerOf(search, node.input(0));
  const Node* w = DequantizerOf(search, node.input(1));
  Require(a != nullptr && w != nullptr, "");  // The row for floats has the reason.
  Require(ScalesFollow(*w, IntegerLayer::ChannelAxis(node)), "its weights' scales vary with depth");
  const Coding activations = Coded::Input(*a, 0).RequireCoding();
  IntegerLayer builder(search, node, a->input(0), Coded::Input(*w, 0), {a, w});
  const std::vector<double> scales = builder.SumScales(node.Float("alpha", 1) * activations.scale);
  builder.fusion().SubtractZeroPoint(activations.zero_point);
  builder.fusion().Scale(scales);
  if (node.optional_input(2) != nullptr) AddQdqBias(search, node, scales, builder);
  return builder.Finish();
}

}  // namespace kiln::ort
