// Runs attention that an exporter has spelt out.
//
// The axes before the matrices only number the heads, so they may be regrouped at will. They are
// cut wherever an operand's strides change. Then heads that are merged with the batch, or repeated,
// are read where they lie.
//
// A run may show that the scores are no plain product of Q and K: an operand is a vector, or a
// Reshape mixes queries with keys. They are then computed in full, and become one more mask.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "kiln/ops/frontends/onnxruntime/layers/attention/attend.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/rearrangements.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/spelling.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {
namespace {

// `shape` with other extents in its last two axes.
Shape WithMatrix(Shape shape, int64_t rows, int64_t cols) {
  shape[shape.size() - 2] = rows;
  shape.back() = cols;
  return shape;
}

int64_t RowsIn(const Shape& shape) { return shape[shape.size() - 2]; }

// The shape of a product, which lacks an axis for each operand that is a vector.
Shape WithoutVectorAxes(Shape shape, bool is_left_vector, bool is_right_vector) {
  if (is_left_vector) shape.erase(shape.end() - 2);
  if (is_right_vector) shape.pop_back();
  return shape;
}

void TransposeOperand(Call& call, Rearranged& operand, bool matrix, bool batch) {
  Require(operand.rank() >= 2, "attention's operands must be matrices");
  if (!matrix && !batch) return;
  Shape axes(operand.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (batch) std::rotate(axes.begin(), axes.begin() + 1, axes.end() - 1);
  if (matrix) std::swap(axes[axes.size() - 2], axes.back());
  operand.Permute(call, axes);
}

// Leading axes in which as many operands as possible need no copy, and the first never does.
Shape RegroupedHeads(absl::Span<Rearranged* const> operands) {
  const Shape& first = operands[0]->shape();
  Shape cuts = {1, ElementsIn(WithMatrix(first, 1, 1))};
  for (const Rearranged* operand : operands) {
    const int64_t matrix = RowsIn(operand->shape()) * operand->shape().back();
    for (const int64_t seam : operand->Seams()) {
      const int64_t cut = seam / matrix;
      const auto above = std::ranges::lower_bound(cuts, cut);
      if (seam % matrix == 0 && *above != cut && *above % cut == 0 && cut % above[-1] == 0 &&
          cuts.size() < kMaxRank - 1) {
        cuts.insert(above, cut);
      }
    }
  }
  Shape shape;
  for (size_t i = cuts.size() - 1; i > 0; --i) shape.push_back(cuts[i] / cuts[i - 1]);
  shape.insert(shape.end(), {1, 1});
  return shape;
}

// The same view with one element along an axis that only repeats it.
TensorView Unrepeated(const TensorView& view, int axis) {
  Layout layout = view.layout();
  if (layout.strides[axis] == 0) layout.extents[axis] = std::min<int64_t>(layout.extents[axis], 1);
  return {view.data(), layout};
}

class SpeltAttentionRun {
 public:
  SpeltAttentionRun(Call& call, const Context& context, const AttentionSpelling& spelling,
                    Rearrangements::Operands operands)
      : call_(call),
        context_(context),
        spelling_(spelling),
        operands_(std::move(operands)),
        options_{.scale = Scale(), .soft_cap = spelling.soft_cap} {}

  void Run() {
    const bool is_q_vector = MakeMatrix(AttentionSpelling::kQ);
    const bool is_k_vector = MakeMatrix(AttentionSpelling::kK);
    const bool is_v_vector = MakeMatrix(AttentionSpelling::kV);
    Require(q().shape().back() == k().shape().back(), "Q and K differ in depth");
    scores_ = WithMatrix(q().shape(), RowsIn(q().shape()), RowsIn(k().shape()));
    Widen(WithMatrix(k().shape(), 1, 1));
    if (is_q_vector || is_k_vector || !std::isfinite(*options_.scale))
      ReshapeProduct(WithoutVectorAxes(scores_, is_q_vector, is_k_vector));
    for (const AttentionSpelling::Step& step : spelling_.steps) Follow(step);
    const bool has_one_query = scores_.size() < 2;
    Widen(WithMatrix(v().shape(), 1, 1));
    Require(RowsIn(v().shape()) == scores_.back(), "K and V differ in their number of keys");
    v().Expand(call_, WithMatrix(scores_, 1, 1));
    if (product_) {
      q() = Rearranged(Array{.shape = WithMatrix(scores_, RowsIn(scores_), 0)});
      k() = Rearranged(Array{.shape = WithMatrix(scores_, scores_.back(), 0)});
    }
    const Shape matrices = WithMatrix(scores_, RowsIn(scores_), v().shape().back());
    Rearranged y = Output(WithoutVectorAxes(matrices, has_one_query, is_v_vector));
    y.Reshape(matrices);
    if (ElementsIn(y.shape()) == 0) return;

    absl::InlinedVector<Rearranged*, 8> all = {&y, &k(), &v(), &q()};
    all.insert(all.end(), masks_.begin(), masks_.end());
    Regroup(all, RegroupedHeads(all));
    Attend(call_, context_, JobFor(y));
  }

 private:
  Rearranged& q() { return operands_[AttentionSpelling::kQ]; }
  Rearranged& k() { return operands_[AttentionSpelling::kK]; }
  Rearranged& v() { return operands_[AttentionSpelling::kV]; }

  static void Regroup(absl::Span<Rearranged* const> operands, const Shape& like) {
    for (Rearranged* operand : operands)
      operand->Reshape(WithMatrix(like, RowsIn(operand->shape()), operand->shape().back()));
  }

  // Gives whether the operand was a vector.
  bool MakeMatrix(AttentionSpelling::Operand which) {
    Rearranged& operand = operands_[which];
    if (operand.rank() == 1) {
      const int64_t size = operand.shape()[0];
      operand.Reshape(which == AttentionSpelling::kV ? Shape{size, 1} : Shape{1, size});
      return true;
    }
    // Kiln takes the keys as rows, where the product has them as columns.
    const auto [matrix, batch] = spelling_.transpositions[which];
    TransposeOperand(call_, operand, matrix != (which == AttentionSpelling::kK), batch);
    return false;
  }

  // Computes the scaled and capped product, which leaves Q and K nothing to add.
  void Multiply() {
    const Array scores = call_.Temporary(kFloat, scores_);
    const auto matrices = [batch = ElementsIn(WithMatrix(scores_, 1, 1))](const Array& array) {
      return array.Reshaped({batch, RowsIn(array.shape), array.shape.back()});
    };
    Check(MatMul(context_, matrices(q().Contiguous(call_)),
                 matrices(k().Contiguous(call_)).Transposed(), matrices(scores)));
    for (float& score : absl::MakeSpan(scores.as<float>(), scores.size())) {
      score *= *options_.scale;
      if (options_.soft_cap > 0) score = options_.soft_cap * std::tanh(score / options_.soft_cap);
    }
    options_ = {.scale = 1};
    masks_.push_back(&product_.emplace(scores));
  }

  void ReshapeProduct(const Shape& shape) {
    if (!product_) Multiply();
    scores_ = shape;
    for (Rearranged* mask : masks_) mask->Reshape(shape);
  }

  // Broadcasts the scores, and so all that they are made of, against this shape.
  void Widen(const Shape& shape) {
    scores_ = Broadcast(scores_, shape);
    for (Rearranged* mask : masks_) mask->Expand(call_, scores_);
    if (product_) return;
    q().Expand(call_, WithMatrix(scores_, RowsIn(scores_), 1));
    k().Expand(call_, WithMatrix(scores_, scores_.back(), 1));
  }

  void Follow(const AttentionSpelling::Step& step) {
    Rearranged& operand = operands_[step.operand];
    if (!step.reshapes) {
      masks_.push_back(&operand);
      return Widen(operand.shape());
    }
    const Shape shape = ResolveShape(scores_, operand.Contiguous(call_), step.allows_zero);
    if (product_ || shape.size() < 2 || shape != WithMatrix(shape, RowsIn(scores_), scores_.back()))
      return ReshapeProduct(shape);
    scores_ = shape;
    Regroup({&q(), &k()}, shape);
    Regroup(masks_, shape);
  }

  // In the axes of the second product.
  Rearranged Output(const Shape& shape) {
    const Shape& axes = spelling_.output_axes;
    if (axes.empty()) return Rearranged(call_.Output(0, shape));
    Rearranged transposed(Array{.shape = shape});
    transposed.Permute(call_, axes);
    Shape inverse(axes.size());
    for (int axis = 0; axis < std::ssize(axes); ++axis) inverse[axes[axis]] = axis;
    Rearranged y(call_.Output(0, transposed.shape()));
    y.Permute(call_, inverse);
    return y;
  }

  float Scale() {
    double scale = spelling_.scale;
    for (const auto [operand, divides] : spelling_.scales) {
      const Array array = operands_[operand].Contiguous(call_);
      Require(array.size() == 1, "attention's scale is not one number");
      const double factor = *array.as<float>();
      scale *= divides ? 1 / factor : factor;
    }
    return static_cast<float>(scale);
  }

  AttentionJob JobFor(Rearranged& y) {
    AttentionJob job = {.q = q().View(call_),
                        .k = k().View(call_),
                        .v = v().View(call_),
                        .y = y.View(call_),
                        .options = options_,
                        .masked_rows = spelling_.masked_rows};
    // Heads that share their keys and values are a group, which reads them once.
    const int heads = job.k.rank() - 3;
    if (job.k.stride(heads) == 0 && job.v.stride(heads) == 0) {
      job.k = Unrepeated(job.k, heads);
      job.v = Unrepeated(job.v, heads);
    }
    const auto unrepeated = [&](Rearranged& operand) {
      TensorView mask = operand.View(call_);
      for (int axis = 0; axis < mask.rank(); ++axis) mask = Unrepeated(mask, axis);
      return mask;
    };
    if (product_) job.masks.push_back({unrepeated(*product_)});
    for (const AttentionSpelling::Step& step : spelling_.steps) {
      if (!step.reshapes)
        job.masks.push_back({unrepeated(operands_[step.operand]), step.fills_where, step.fill});
    }
    return job;
  }

  Call& call_;
  const Context& context_;
  const AttentionSpelling& spelling_;
  Rearrangements::Operands operands_;
  AttentionOptions options_;
  Shape scores_;
  std::optional<Rearranged> product_;
  absl::InlinedVector<Rearranged*, 4> masks_;  // Those met so far.
};

// With no copy of a Transpose to spare, Kiln ran these at 0.5 to 0.7 of ONNX Runtime's speed on
// Zen 5: it packs K for each head, and its softmax takes 64 keys at a time.
void RequireWorthwhile(const Layer& layer, const Value& scores) {
  constexpr int64_t kFewestKeys = 32;
  const bool is_small =
      scores.extent(-2) == 1 || (scores.extent(-1) != kUnknown && scores.extent(-1) < kFewestKeys);
  const auto transposes = [](const Node* node) { return node->op == "Transpose"; };
  Require(!is_small || std::ranges::any_of(layer.nodes, transposes),
          "it is too small to gain anything");
}

}  // namespace

Layer MatchSpeltAttention(const Search& search, const Node& node) {
  const Context& context = search.session().context();
  Layer layer;
  std::vector<const Value*> operands;
  const AttentionSpelling spelling = FindSpeltAttention(search, node, layer, operands);
  const AttentionOptions options = {.scale = spelling.scale, .soft_cap = spelling.soft_cap};
  Check(PlanAttention(context, options).status());
  layer.kernel = [context, spelling, inputs = Rearrangements(search, layer, operands)](Call& call) {
    SpeltAttentionRun(call, context, spelling, inputs.Run(call)).Run();
  };
  RequireWorthwhile(layer, node.input(0));
  return layer;
}

}  // namespace kiln::ort
