#include "kiln/ops/frontends/onnxruntime/layers/activation.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numbers>
#include <string_view>

namespace kiln::ort {
namespace {

// The longest spelling, of GELU by tanh with its cube written out, has eleven.
constexpr size_t kMostActivationNodes = 12;

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

struct KnownActivation {
  Epilogue& (Epilogue::*append)();
  double (*function)(double);
};

constexpr KnownActivation kKnownActivations[] = {
    {&Epilogue::HardSwish, [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }},
    {&Epilogue::Silu, [](double x) { return x * Logistic(x); }},
    {&Epilogue::Gelu, [](double x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2)); }},
    {&Epilogue::GeluTanh,
     [](double x) {
       const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
       return x / 2 * (1 + std::tanh(inner));
     }},
};

using Formula = std::function<double(double a, double b)>;

// Null for a node that has no place in an activation.
Formula FormulaOf(const Node& node) {
  if (node.op == "HardSigmoid") {
    return [alpha = node.Float("alpha", 0.2F), beta = node.Float("beta", 0.5F)](double a, double) {
      return std::clamp(alpha * a + beta, 0.0, 1.0);
    };
  }
  if (const auto bounds = node.op == "Clip" ? BoundsOfClip(node) : std::nullopt)
    return [bounds](double a, double) { return std::min(std::max(a, bounds->low), bounds->high); };
  static constexpr std::pair<std::string_view, double (*)(double, double)> kFormulas[] = {
      {"Add", [](double a, double b) { return a + b; }},
      {"Sub", [](double a, double b) { return a - b; }},
      {"Mul", [](double a, double b) { return a * b; }},
      {"Div", [](double a, double b) { return a / b; }},
      {"Pow", [](double a, double b) { return std::pow(a, b); }},
      {"Neg", [](double a, double) { return -a; }},
      {"Erf", [](double a, double) { return std::erf(a); }},
      {"Tanh", [](double a, double) { return std::tanh(a); }},
      {"Sigmoid", [](double a, double) { return Logistic(a); }},
  };
  for (const auto& [op, formula] : kFormulas) {
    if (node.op == op) return formula;
  }
  return nullptr;
}

// From 1/64 to 4096, of either sign, and the ends of the range, which show any clamp.
std::vector<double> Probes() {
  std::vector<double> probes = {-0x1p127, 0x1p127};
  for (int quarter = -24; quarter <= 48; ++quarter) {
    probes.push_back(std::exp2(quarter / 4.0));
    probes.push_back(-probes.back());
  }
  return probes;
}

// Functions of x, by their values at the probes.
class Evaluation {
 public:
  explicit Evaluation(const Value& x) : x_(x), samples_{{&x, Probes()}} {}

  const std::vector<const Node*>& nodes() const { return nodes_; }

  // Evaluates one more node, of those that read only constants and what is known.
  bool Advance(const Search& search) {
    const Node* first = nullptr;
    for (const auto& [value, samples] : samples_) {
      for (const Node* node : value->consumers) {
        if (IsReady(search, *node) && (first == nullptr || node->position < first->position))
          first = node;
      }
    }
    if (first == nullptr) return false;
    const Formula formula = FormulaOf(*first);
    std::vector<double> results = SamplesOf(*first->inputs.front());
    const Value* second = first->optional_input(1);
    std::ranges::transform(results, second != nullptr ? SamplesOf(*second) : results,
                           results.begin(), formula);
    samples_[&first->output()] = std::move(results);
    nodes_.push_back(first);
    return true;
  }

  // Whether nothing but the last result is read by other nodes.
  bool IsClosed() const {
    const auto is_inside = [&](const Node* node) { return std::ranges::count(nodes_, node) > 0; };
    return std::ranges::all_of(samples_, [&](const auto& entry) {
      const Value& value = *entry.first;
      return &value == &nodes_.back()->output() ||
             (!value.is_graph_output && std::ranges::all_of(value.consumers, is_inside));
    });
  }

  // To within the rounding of the spelling's constants.
  bool LastIs(double (*function)(double)) const {
    constexpr double kTolerance = 1e-6;
    return std::ranges::equal(
        samples_.at(&x_), samples_.at(&nodes_.back()->output()),
        [&](double x, double y) { return std::abs(y - function(x)) <= kTolerance * std::abs(x); });
  }

 private:
  bool IsReady(const Search& search, const Node& node) const {
    if (!search.IsFree(node) || FormulaOf(node) == nullptr || samples_.contains(&node.output()))
      return false;
    // A constant of higher rank would add axes to the result.
    return std::ranges::all_of(node.inputs, [&](const Value* input) {
      return input == nullptr || samples_.contains(input) ||
             (input->scalar() && input->rank() <= std::max(x_.rank(), 0));
    });
  }

  std::vector<double> SamplesOf(const Value& value) const {
    if (samples_.contains(&value)) return samples_.at(&value);
    return std::vector<double>(samples_.at(&x_).size(), *value.scalar());
  }

  const Value& x_;
  std::map<const Value*, std::vector<double>> samples_;
  std::vector<const Node*> nodes_;
};

}  // namespace

std::optional<ClipBounds> BoundsOfClip(const Node& node) {
  const auto bound = [&](size_t input, const char* attribute, float otherwise) {
    const Value* value = node.optional_input(input);
    return value != nullptr ? value->scalar() : node.Float(attribute, otherwise);
  };
  const std::optional<double> low = bound(1, "min", std::numeric_limits<float>::lowest());
  const std::optional<double> high = bound(2, "max", std::numeric_limits<float>::max());
  if (!low || !high) return std::nullopt;
  return ClipBounds{*low, *high};
}

std::optional<SpeltActivation> FindActivation(const Search& search, const Value& x) {
  Evaluation evaluation(x);
  while (evaluation.nodes().size() < kMostActivationNodes) {
    if (!evaluation.Advance(search)) break;
    if (!evaluation.IsClosed()) continue;
    for (const auto& [append, function] : kKnownActivations) {
      if (evaluation.LastIs(function))
        return SpeltActivation{append, evaluation.nodes(), &evaluation.nodes().back()->output()};
    }
  }
  return std::nullopt;
}

}  // namespace kiln::ort
