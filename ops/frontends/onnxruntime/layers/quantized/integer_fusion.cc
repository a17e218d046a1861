#include "kiln/ops/frontends/onnxruntime/layers/quantized/integer_fusion.h"

#include <tuple>
#include <utility>

namespace kiln::ort {
namespace {

// An epilogue's limit. A step with two operands counts twice here, since those have a limit too.
constexpr int kMostIntegerSteps = 24;
constexpr int kStepsToStoreCodes = 3;
constexpr int kStepsToCombineCodes = 3;

// Adding this to an f32 rounds it to an integer, ties to even.
constexpr double kRoundingAddend = 0x1.8p23;

// A zero point takes one product to correct for, and a second one unless it is a number.
int StepsForZeroPoint(const Operand& zero_point) { return zero_point.is_scalar() ? 2 : 4; }

}  // namespace

void IntegerFusion::CentreWeights(ElementType type, const std::vector<double>& zero_points) {
  quantization_.w_zero_point = Integers(zero_points);
  if (type != kInt8 || zero_points != std::vector{0.0})
    state_.steps += StepsForZeroPoint(quantization_.w_zero_point);
}

void IntegerFusion::SubtractZeroPoint(const Operand& zero_point) {
  quantization_.a_zero_point = zero_point;
  state_.steps += StepsForZeroPoint(zero_point);
}

void IntegerFusion::AddToSums(const std::vector<double>& integers) {
  fusion_.epilogue().Bias(Integers(integers));
  ++state_.steps;
}

void IntegerFusion::Scale(std::vector<double> factors) { state_.factors = std::move(factors); }

void IntegerFusion::Multiply(const Operand& factor) {
  ApplyFactors();
  fusion_.epilogue().Multiply(factor);
  ++state_.steps;
}

void IntegerFusion::Add(const Operand& term) {
  ApplyFactors();
  fusion_.epilogue().Add(term);
  ++state_.steps;
}

bool IntegerFusion::StartAt(const Node& reader, const Coding& coding) {
  SubtractZeroPoint(coding.zero_point);
  return FuseReader(&reader);
}

void IntegerFusion::Finish() {
  for (bool has_grown = true; has_grown;) {
    if (FuseConversion()) continue;
    // A DequantizeLinear is taken only with a node after it. Otherwise the next layer needs it.
    const auto before = std::tuple(layer_, fusion_.epilogue(), state_);
    has_grown = state_.coding ? FuseReader(search_.SoleConsumer(result())) : FuseFloatStep();
    if (!has_grown) std::tie(layer_, fusion_.epilogue(), state_) = before;
  }
  if (state_.coding) {
    fusion_.epilogue().Requantize(
        {.rounding = Rounding::kFloat,
         .w_scale = state_.factors.empty() ? 1.0 : fusion_.PerChannel(state_.factors),
         .y_scale = state_.coding->scale,
         .y_zero_point = state_.coding->zero_point});
  } else if (!state_.factors.empty()) {
    ApplyFactors();
  }
}

Operand IntegerFusion::Integers(const std::vector<double>& values) {
  if (values.size() == 1) return values[0];
  const std::vector<int32_t>& integers = vectors_.emplace_back(values.begin(), values.end());
  return View(integers.data(), std::ssize(integers));
}

void IntegerFusion::Pass(const Node& node) {
  layer_.nodes.push_back(&node);
  layer_.outputs[0] = &node.output();
}

void IntegerFusion::ApplyFactors() {
  if (state_.is_float && state_.factors.empty()) return;
  fusion_.epilogue().Dequantize(state_.factors.empty() ? 1.0 : fusion_.PerChannel(state_.factors));
  state_.steps += std::exchange(state_.is_float, true) ? 1 : 2;
  state_.factors.clear();
}

void IntegerFusion::Decode(const Coding& read_as) {
  // Unless the codes are the sums themselves, the model has rounded them.
  if (const std::optional<Coding> made_as = std::exchange(state_.coding, std::nullopt)) {
    if (state_.factors.empty()) state_.factors = {1};
    for (double& factor : state_.factors) factor = static_cast<float>(factor) / made_as->scale;
    ApplyFactors();
    const double code_zero = kRoundingAddend - made_as->zero_point;
    fusion_.epilogue()
        .Add(kRoundingAddend)
        .Clamp(code_zero + made_as->lowest(), code_zero + made_as->highest())
        .Subtract(code_zero + read_as.zero_point);
    state_.steps += 4;
  }
  Scale({read_as.scale});
}

bool IntegerFusion::HasRoom(int steps) const {
  return state_.steps + steps + kStepsToStoreCodes <= kMostIntegerSteps;
}

bool IntegerFusion::FuseConversion() {
  const Node* cast = search_.SoleConsumer(result(), "Cast");
  if (result().type == kInt32 && cast != nullptr && cast->output().type == kFloat) {
    Pass(*cast);
    return true;
  }
  const Node* quantizer = QuantizerOf(search_, result());
  if (quantizer == nullptr) return false;
  state_.coding = Coded::Output(*quantizer, 1).coding();
  Pass(*quantizer);
  return true;
}

// Takes a node that reads the result's codes, if that leads to a step. After a failure, the layer
// and the epilogue must be restored.
bool IntegerFusion::FuseReader(const Node* reader) {
  if (reader == nullptr) return false;
  if (reader->op == "com.microsoft.QLinearAdd" || reader->op == "com.microsoft.QLinearMul")
    return FuseQLinear(*reader);
  if (reader->op != "DequantizeLinear" || DequantizerOf(search_, reader->output()) == nullptr)
    return false;
  const std::optional<Coding> coding = Coded::Input(*reader, 0).coding();
  if (!coding) return false;
  Decode(*coding);
  Pass(*reader);
  return FuseFloatStep();
}

bool IntegerFusion::FuseQLinear(const Node& node) {
  const bool is_left = node.inputs[0] == &result();
  const std::optional<Coding> own = Coded::Input(node, is_left ? 0 : 3).coding();
  const std::optional<Coding> output = Coded::Output(node, 6).coding();
  if (!own || !output) return false;
  Decode(*own);
  if (!CombineWithCodes(node.op.ends_with("Mul"), Coded::Input(node, is_left ? 3 : 0)))
    return false;
  state_.coding = output;
  Pass(node);
  return true;
}

bool IntegerFusion::FuseFloatStep() {
  if (result().type != kFloat) return false;
  const Node* node = search_.SoleConsumer(result());
  if (node != nullptr && (node->op == "Add" || node->op == "Mul")) {
    const Node* source = DequantizerOf(search_, node->other_input(result()));
    if (source != nullptr && CombineWithCodes(node->op == "Mul", Coded::Input(*source, 0))) {
      layer_.nodes.push_back(source);
      Pass(*node);
      return true;
    }
  }
  ApplyFactors();
  const int steps = HasRoom(Fusion::kMostStepsOfNode) ? fusion_.ExtendOnce() : 0;
  state_.steps += steps;
  return steps > 0;
}

// No step multiplies by a difference, but a gate's codes of u8 mostly start from zero.
bool IntegerFusion::CombineWithCodes(bool multiplies, const Coded& other) {
  const std::optional<Coding> coding = other.coding();
  if (!coding || (multiplies && coding->zero_point != 0) || !fusion_.CanMeet(*other.codes))
    return false;
  ApplyFactors();
  if (!HasRoom(kStepsToCombineCodes)) return false;
  const Operand codes = fusion_.OperandFor(*other.codes);
  if (multiplies) {
    Multiply(codes);
    Scale({coding->scale});
    return true;
  }
  fusion_.epilogue().AddProduct(codes, coding->scale);
  if (coding->zero_point != 0)
    fusion_.epilogue().Subtract(coding->zero_point * static_cast<double>(coding->scale));
  state_.steps += kStepsToCombineCodes;
  return true;
}

}  // namespace kiln::ort
