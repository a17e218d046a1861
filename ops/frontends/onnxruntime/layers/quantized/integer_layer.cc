#include "kiln/ops/frontends/onnxruntime/layers/quantized/integer_layer.h"

#include <algorithm>
#include <utility>

#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"
#include "kiln/ops/frontends/onnxruntime/layers/product.h"

namespace kiln::ort {
namespace {

// Kiln refuses a depth at which a sum could overflow.
constexpr int64_t kMostIntegerDepth = INT32_MAX / (255 * 255);

bool Convolves(const Node& node) { return node.op.find("Conv") != std::string::npos; }

int64_t CheckedChannels(const Node& node, const Value& weights) {
  Require(weights.is_constant, "its second operand is not constant");
  Require(IsBytes(weights), "its weights are not of 8 bits");
  const Array array = weights.constant();
  Require(Convolves(node) ? array.rank() > 2 : array.rank() == 2,
          "its weights have the wrong rank");
  Require(array.size() > 0, "it has no weights");
  const int64_t channels = array.shape[IntegerLayer::ChannelAxis(node)];
  Require(array.size() / channels <= kMostIntegerDepth, "its sums could overflow");
  return channels;
}

// Without VNNI, ONNX Runtime multiplies u8 by s8 with an instruction that saturates pairs of
// products at 16 bits. On Zen 5 that is 1.5 times as fast as an exact product, which fusion does
// not win back. So Kiln then takes only the integer operators that it could get wrong.
bool IsBetterLeft(const Session& session, const Node& node, const Value& activations,
                  const Value& weights) {
  const Isa isa = session.context().info().isa;
  // Its ConvInteger is slow, as is all else with this setting. It runs part of a QDQ model of s8 in
  // floats.
  if ((isa != Isa::kAvx2 && isa != Isa::kAvx512) || activations.type == kInt8 ||
      weights.type != kInt8 || node.op == "ConvInteger" ||
      session.Setting("session.x64quantprecision", "0") == "1") {
    return false;
  }
  if (node.op == "MatMul" || node.op == "Gemm" || node.op == "Conv") return true;
  const Array array = weights.constant();
  return std::ranges::all_of(absl::MakeSpan(array.as<int8_t>(), array.size()),
                             [](int8_t weight) { return weight >= -64 && weight <= 64; });
}

}  // namespace

IntegerLayer::IntegerLayer(const Search& search, const Node& node, const Value& activations,
                           const Coded& weights, std::vector<const Node*> others)
    : search_(search),
      node_(node),
      weights_(weights),
      channels_(CheckedChannels(node, *weights.codes)),
      layer_{.nodes = std::move(others),
             .inputs = {&activations},
             .outputs = {&node.output()},
             .images = Convolves(node) ? Images::kConvolution : Images::kNone},
      fusion_(search, layer_, Convolves(node) ? ResultKind::kImage : ResultKind::kRows, channels_) {
  Require(!IsBetterLeft(search.session(), node, activations, *weights.codes),
          "without VNNI, ONNX Runtime is faster");
  fusion_.CentreWeights(weights.codes->type, ChannelValues(weights.zero_point, channels_, 0));
  layer_.nodes.push_back(&node);
}

int IntegerLayer::ChannelAxis(const Node& node) {
  return Convolves(node) || node.Int("transB") != 0 ? 0 : 1;
}

Operand IntegerLayer::Scalar(const Value* value, double otherwise) {
  if (value == nullptr) return otherwise;
  Require(value->shape == Shape() || value->shape == Shape{1},
          "its activations may have more than one scale or zero point");
  Require(node_.output().rank() <= kMaxRank, "it has too many axes");
  return fusion_.floats().OperandFor(*value);
}

std::vector<double> IntegerLayer::SumScales(float activation_scale) const {
  Require(weights_.scale == nullptr || weights_.scale->type == kFloat, "a scale is not of f32");
  std::vector<double> scales = ChannelValues(weights_.scale, channels_, 1);
  for (double& scale : scales) scale = activation_scale * static_cast<float>(scale);
  return scales;
}

MatMulPlan IntegerLayer::FinishPlan() {
  fusion_.Finish();
  Session& session = search_.session();
  const bool is_transposed = ChannelAxis(node_) == 0;
  const PackedWeights weights =
      session.PackOnce({weights_.codes}, is_transposed ? "NxK" : "KxN", [&] {
        const TensorView w = weights_.codes->constant().view();
        return PackWeights(session.context(), is_transposed ? w.Transposed() : w);
      });
  return Check(PlanMatMul(
      session.context(), weights,
      {.epilogue = fusion_.floats().epilogue(), .quantization = fusion_.quantization()}));
}

Layer IntegerLayer::Finish() {
  Require(IsBytes(*layer_.inputs[0]), "its activations are not of 8 bits");
  if (!Convolves(node_)) {
    const MatMulPlan plan = FinishPlan();
    layer_.kernel = [plan, output = fusion_.floats().output(), is_gemm = node_.op.ends_with("Gemm"),
                     is_transposed = node_.Int("transA") != 0](Call& call) {
      const Array a = call.Input(0);
      Require(!is_gemm || a.rank() == 2, "Gemm's first operand is not a matrix");
      RunProduct(call, plan, output, a, is_transposed);
    };
    return layer_;
  }
  fusion_.Finish();
  const Convolution convolution(search_.session(), node_, *weights_.codes, fusion_.floats(),
                                fusion_.quantization());
  layer_.kernel = [convolution](Call& call) { convolution.Run(call, call.Input(0)); };
  return layer_;
}

}  // namespace kiln::ort
