#include "kiln/ops/frontends/onnxruntime/layers/attention/spelling.h"

#include <algorithm>
#include <cmath>

namespace kiln::ort {
namespace {

// No exporter puts more nodes than this between the first product and Softmax.
constexpr int kMostScoreNodes = 10;
// A score that is replaced by this much leaves its key no weight beside any that is not.
constexpr double kHighestMaskingFill = -1e4;
// Beside this much, a score is lost in rounding, so to add it is to replace the score.
constexpr double kHighestAbsorbingFill = -1e30;

bool IsMatMul(const Node& node) {
  return node.op == "MatMul" || node.op == "com.microsoft.FusedMatMul";
}

bool IsCastOfFloats(const Node& node) {
  return node.op == "Cast" && node.input(0).type == kFloat && node.output().type == kFloat;
}

// Whether it is one number, which adds no axes to a matrix.
bool IsOneNumber(const Value& value) {
  return value.shape && value.rank() <= 2 && std::ranges::count(*value.shape, 1) == value.rank();
}

class SpellingFinder {
 public:
  SpellingFinder(const Search& search, Layer& layer, std::vector<const Value*>& operands)
      : search_(search), layer_(layer), operands_(operands) {}

  AttentionSpelling Find(const Node& softmax) {
    const Value& scores = softmax.input(0);
    const int64_t axis = softmax.Int("axis", softmax.since_version < 13 ? 1 : -1);
    RequireF32(scores);
    Require(axis == -1 || (scores.shape && axis == scores.rank() - 1),
            "it is not along the last axis");
    Require(TraceScores(scores, kMostScoreNodes), "no product leads to it alone");
    operands_.resize(3);
    AddFirstProduct(*path_[0]);
    for (size_t i = 1; i < path_.size(); ++i) i += AddScoreNode(i);
    layer_.nodes.insert(layer_.nodes.end(), path_.begin(), path_.end());
    layer_.nodes.push_back(&softmax);
    CheckReshapes(scores);
    CheckFills();
    AddSecondProduct(SkipToWeights(softmax.output()));
    for (const Value* operand : absl::MakeSpan(operands_).first(3)) {
      Require(operand->type == kFloat && (!operand->shape || operand->rank() >= 2) &&
                  operand->rank() <= kMaxRank,
              "its products are not of matrices");
    }
    return spelling_;
  }

 private:
  int AddOperand(const Value& value) {
    operands_.push_back(&value);
    return static_cast<int>(operands_.size()) - 1;
  }

  const Node* ProducerOf(const Value& value) const {
    return value.producer == nullptr ? nullptr
                                     : search_.ExclusiveProducer(value, value.producer->op);
  }

  // Lists the nodes from a product of two activations up to this value, if there is one.
  bool TraceScores(const Value& value, int most_nodes) {
    const Node* node = ProducerOf(value);
    if (node == nullptr || most_nodes == 0) return false;
    const auto through = [&](size_t input) {
      return TraceScores(node->input(input), most_nodes - 1);
    };
    bool is_found = false;
    if (IsMatMul(*node))
      is_found = !node->input(1).is_constant;
    else if (node->op == "Add" || node->op == "Mul")
      is_found = node->since_version >= 7 && (through(0) || through(1));
    else if (node->op == "Where")
      is_found = through(1) || through(2);
    else if (node->op == "Div" || node->op == "Tanh" || node->op == "Reshape" ||
             IsCastOfFloats(*node))
      is_found = through(0);
    if (is_found) path_.push_back(node);
    return is_found;
  }

  // If the node multiplies or divides `scaled` by one number, that joins the scale.
  bool AddScale(const Node& node, const Value& scaled) {
    const bool divides = node.op == "Div" && node.inputs[0] == &scaled;
    if ((node.op != "Mul" && !divides) || !IsOneNumber(node.other_input(scaled))) return false;
    const Value& factor = node.other_input(scaled);
    if (const std::optional<double> number = factor.scalar())
      spelling_.scale *= divides ? 1 / *number : *number;
    else
      spelling_.scales.push_back({AddOperand(factor), divides});
    return true;
  }

  void AddFirstProduct(const Node& product) {
    spelling_.scale = product.Float("alpha", 1);
    spelling_.transpositions[0] = {product.Int("transA") != 0, product.Int("transBatchA") != 0};
    spelling_.transpositions[1] = {product.Int("transB") != 0, product.Int("transBatchB") != 0};
    for (const int side : {0, 1}) {
      const Value* value = &product.input(side);
      while (const Node* node = ProducerOf(*value)) {
        if (node->inputs.size() != 2 || (node->op != "Mul" && node->op != "Div")) break;
        value = &node->input(IsOneNumber(node->input(0)) ? 1 : 0);
        if (!AddScale(*node, *value)) {
          value = &node->output();
          break;
        }
        layer_.nodes.push_back(node);
      }
      operands_[side] = value;
    }
  }

  // Gives the number of later nodes of the path that it has dealt with too.
  size_t AddScoreNode(size_t index) {
    const Node& node = *path_[index];
    const Value& scores = path_[index - 1]->output();
    const bool is_plain = spelling_.steps.empty() && spelling_.soft_cap == 0;
    if (node.op == "Add") {
      spelling_.steps.push_back({AddOperand(node.other_input(scores))});
    } else if (node.op == "Where") {
      const bool fills_where = node.inputs[2] == &scores;
      const Value& other = node.input(fills_where ? 1 : 2);
      const double fill = IsOneNumber(other) ? other.scalar().value_or(0) : 0;
      Require(fill <= kHighestMaskingFill, "its scores are replaced by no constant that masks");
      spelling_.steps.push_back({.operand = AddOperand(node.input(0)),
                                 .fills_where = fills_where,
                                 .fill = static_cast<float>(fill)});
    } else if (node.op == "Reshape") {
      spelling_.steps.push_back({.operand = AddOperand(node.input(1)),
                                 .reshapes = true,
                                 .allows_zero = node.Int("allowzero") != 0});
    } else if (node.op == "Tanh") {
      const Node* next = index + 1 < path_.size() ? path_[index + 1] : nullptr;
      const Value* cap = next && next->op == "Mul" ? &next->other_input(node.output()) : nullptr;
      spelling_.soft_cap =
          static_cast<float>(cap && IsOneNumber(*cap) ? cap->scalar().value_or(0) : 0);
      Require(is_plain && spelling_.soft_cap > 0, "its Tanh is no soft cap");
      spelling_.scale *= spelling_.soft_cap;
      return 1;
    } else if (node.op != "Cast") {
      Require(is_plain && AddScale(node, scores), "its scores are scaled in an unusual way");
    }
    return 0;
  }

  // A model that merges the batch with the heads parts them for its masks, and merges them again.
  void CheckReshapes(const Value& scores) const {
    const std::vector<AttentionSpelling::Step>& steps = spelling_.steps;
    const auto count = std::ranges::count(steps, true, &AttentionSpelling::Step::reshapes);
    Require(count % 2 == 0, "its scores are reshaped");
    for (const Node* node : path_) {
      for (const int axis : {-2, -1}) {
        const int64_t extent = node->output().extent(axis);
        Require(count == 0 || extent == kUnknown || scores.extent(axis) == kUnknown ||
                    extent == scores.extent(axis),
                "its scores are reshaped");
      }
    }
  }

  void CheckFills() {
    for (AttentionSpelling::Step& step : spelling_.steps) {
      if (step.fill <= kHighestAbsorbingFill) continue;
      Require(spelling_.steps.size() == 1, "one of its masks may outweigh another");
      step.fill = kLowestFloat;
    }
  }

  // Passes over casts, and over Where(IsNaN(x), 0, x).
  const Value& SkipToWeights(const Value& value) {
    if (const Node* cast = search_.SoleConsumer(value); cast != nullptr && IsCastOfFloats(*cast)) {
      layer_.nodes.push_back(cast);
      return SkipToWeights(cast->output());
    }
    for (const Node* test : value.consumers) {
      const Node* where =
          test->op == "IsNaN" ? search_.SoleConsumer(test->output(), "Where") : nullptr;
      if (where == nullptr || where->inputs[2] != &value || !IsOneNumber(where->input(1)) ||
          where->input(1).scalar() != 0) {
        continue;
      }
      layer_.nodes.insert(layer_.nodes.end(), {test, where});
      spelling_.masked_rows = MaskedRows::kAsSoftmaxOrZeros;
      return SkipToWeights(where->output());
    }
    return value;
  }

  void AddSecondProduct(const Value& weights) {
    const Node* product = search_.SoleConsumer(weights);
    Require(product != nullptr && IsMatMul(*product) && product->inputs[0] == &weights &&
                !product->input(1).is_constant && product->Float("alpha", 1) == 1 &&
                product->Int("transA") == 0 && product->Int("transBatchA") == 0,
            "its result goes elsewhere than to one product with values");
    layer_.nodes.push_back(product);
    operands_[AttentionSpelling::kV] = &product->input(1);
    spelling_.transpositions[2] = {product->Int("transB") != 0, product->Int("transBatchB") != 0};
    const Node* transpose = search_.SoleConsumer(product->output(), "Transpose");
    const Shape axes = transpose != nullptr ? transpose->Ints("perm") : Shape();
    // Rows of the output are fastest to write whole.
    if (!axes.empty() && axes.back() == std::ssize(axes) - 1) {
      layer_.nodes.push_back(transpose);
      spelling_.output_axes = axes;
    }
    layer_.AddOutput(layer_.nodes.back()->output());
  }

  const Search& search_;
  Layer& layer_;
  std::vector<const Value*>& operands_;
  std::vector<const Node*> path_;  // From the first product to just before Softmax.
  AttentionSpelling spelling_;
};

}  // namespace

AttentionSpelling FindSpeltAttention(const Search& search, const Node& softmax, Layer& layer,
                                     std::vector<const Value*>& operands) {
  return SpellingFinder(search, layer, operands).Find(softmax);
}

}  // namespace kiln::ort
