// Layer and RMS normalisation of f32 along the last axis, as operators and as exporters spell them
// out. ONNX Runtime's own loops for them would take up to a tenth of a transformer's time.

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/widest_vectors.h"

namespace kiln::ort {
namespace {

// Loops over this many columns become vectors of any width, so every CPU sums in the same order.
constexpr int kLanes = 16;

// The term may read the column that it replaces.
template <typename Term>
void SetColumns(float* row, int64_t width, Term term) {
  int64_t col = 0;
  for (; col + kLanes <= width; col += kLanes) {
    std::array<float, kLanes> values;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) values[i] = term(col + i);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) row[col + i] = values[i];
  }
  for (; col < width; ++col) row[col] = term(col);
}

template <typename Term>
float MeanOfColumns(int64_t width, Term term) {
  // Long rows are summed in pieces, so that the error does not grow with them.
  constexpr int64_t kPiece = 4096;
  double total = 0;
  int64_t col = 0;
  while (col + kLanes <= width) {
    std::array<float, kLanes> sums = {};
    for (const int64_t end = std::min(width, col + kPiece); col + kLanes <= end; col += kLanes) {
      for (int i = 0; i < kLanes; ++i) sums[i] += term(col + i);
    }
    for (int i = 0; i < 8; ++i) sums[i] += sums[i + 8];
    for (int i = 0; i < 4; ++i) sums[i] += sums[i + 4];
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; col < width; ++col) total += term(col);
  return static_cast<float>(total * (1 / static_cast<double>(width)));
}

struct NormalizationKernel {
  void operator()(Call& call) const {
    const Array x = call.Input(0);
    const int64_t width = std::ssize(scale);
    if (x.rank() == 0 || x.shape.back() != width) {
      throw std::runtime_error(
          absl::StrCat("cannot normalise ", ShapeText(x.shape), " with ", width, " scales"));
    }
    const Array skip = has_skip ? call.Input(1) : x;
    Require(skip.size() == x.size()
                ? Broadcast(x.shape, skip.shape) == x.shape
                : x.rank() == 3 && Padded(skip.shape, 3) == Shape{1, x.shape[1], width},
            "a skip connection has another shape than the input");
    const Array y = call.Output(0, x.shape);
    const Array sums = gives_sums && call.IsRead(1) ? call.Output(1, x.shape) : y;
    if (y.size() == 0) return;
    const int64_t skip_size = skip.size();
    call.ForRanges(y.size() / width, 2 * y.bytes() * kWorkPerByte, [&](Range rows) {
      int64_t in_skip = rows.begin * width % skip_size;
      for (int64_t first = rows.begin * width; first < rows.end * width; first += width) {
        WithWidestVectors([&](auto /*bytes*/) {
          NormalizeRow(x.as<float>() + first, skip.as<float>() + in_skip, sums.as<float>() + first,
                       y.as<float>() + first);
        });
        in_skip = in_skip + width == skip_size ? 0 : in_skip + width;
      }
    });
  }

  // `sums` may be `y`.
  void NormalizeRow(const float* x, const float* skip, float* sums, float* y) const {
    const int64_t width = std::ssize(scale);
    if (has_skip) {
      SetColumns(sums, width,
                 [=, add = bias.data()](int64_t col) { return x[col] + skip[col] + add[col]; });
      x = sums;
    }
    const float mean = centres ? MeanOfColumns(width, [=](int64_t col) { return x[col]; }) : 0;
    const float variance =
        MeanOfColumns(width, [=](int64_t col) { return (x[col] - mean) * (x[col] - mean); });
    const float factor = 1 / std::sqrt(variance + epsilon);
    SetColumns(y, width, [=, times = scale.data(), plus = shift.data()](int64_t col) {
      return (x[col] - mean) * factor * times[col] + plus[col];
    });
  }

  bool centres = false;     // RMS normalisation does not.
  bool has_skip = false;    // Input 1 and the bias are then added first.
  bool gives_sums = false;  // Of those, as output 1.
  float epsilon = 0;
  std::vector<float> scale;
  std::vector<float> shift;
  std::vector<float> bias;
};

bool IsConstantRow(const Value& value) {
  return value.is_constant && value.type == kFloat && value.rank() == 1 && value.extent(0) > 1;
}

// Zeros if there is no such value.
std::vector<float> ConstantRow(const Value* value, int64_t width) {
  if (value == nullptr) return std::vector<float>(width);
  Require(IsConstantRow(*value) && value->extent(0) == width,
          "its weights are not constant rows of f32");
  const float* const first = value->constant().as<float>();
  return {first, first + width};
}

void SetNormalizationWeights(NormalizationKernel& kernel, const Value& x, const Value& scale,
                             const Value* shift) {
  Require(x.type == kFloat, "it is not of f32");
  const int64_t width = x.extent(-1) == kUnknown ? scale.extent(-1) : x.extent(-1);
  kernel.scale = ConstantRow(&scale, width);
  kernel.shift = ConstantRow(shift, width);
}

bool IsLastAxis(const Value& value, int64_t axis) {
  return axis == -1 || (value.shape && axis == value.rank() - 1);
}

// The ReduceMean over the last axis that alone makes this value, or null.
const Node* MeanOfRows(const Search& search, const Value& value) {
  const Node* mean = search.ExclusiveProducer(value, "ReduceMean");
  if (mean == nullptr || mean->Int("keepdims", 1) == 0) return nullptr;
  const Shape listed = mean->Ints("axes");
  std::optional<double> axis;
  if (listed.size() == 1) axis = static_cast<double>(listed[0]);
  if (const Value* given = mean->optional_input(1)) axis = given->scalar();
  return axis && IsLastAxis(mean->input(0), static_cast<int64_t>(*axis)) ? mean : nullptr;
}

// Of a constant that adds no axes.
std::optional<double> PlainNumber(const Value& value) {
  return value.rank() <= 1 ? value.scalar() : std::nullopt;
}

}  // namespace

Layer MatchNormalization(const Search& /*search*/, const Node& node) {
  NormalizationKernel kernel = {.centres = !node.op.ends_with("SimplifiedLayerNormalization") &&
                                           node.op != "RMSNormalization",
                                .has_skip = node.op.starts_with("com.microsoft.Skip")};
  const size_t scale = kernel.has_skip ? 2 : 1;
  const size_t bias = scale + (kernel.centres ? 2 : 1);
  node.RequireOnly(bias + (kernel.has_skip ? 1 : 0), {"axis", "epsilon", "stash_type"});
  Require(IsLastAxis(node.input(0), node.Int("axis", -1)), "it is not along the last axis");
  Require(node.Int("stash_type", kFloat) == kFloat, "it is not computed in f32");
  kernel.epsilon = node.Float("epsilon", kernel.has_skip ? 1e-12F : 1e-5F);
  SetNormalizationWeights(kernel, node.input(0), node.input(scale),
                          kernel.centres ? node.optional_input(scale + 1) : nullptr);
  // If the mean or the deviation is read, the layer is refused for lacking that output.
  Layer layer = {.nodes = {&node}, .inputs = {&node.input(0)}, .outputs = {&node.output()}};
  if (kernel.has_skip) {
    layer.AddInput(node.input(1));
    kernel.bias = ConstantRow(node.optional_input(bias), std::ssize(kernel.scale));
    kernel.gives_sums = node.optional_output(3) != nullptr;
    if (kernel.gives_sums) layer.AddOutput(node.output(3));
  }
  layer.kernel = kernel;
  return layer;
}

// d / Sqrt(mean(d^2) + epsilon) * scale + shift, where d is x or x - mean(x).
Layer MatchSpeltNormalization(const Search& search, const Node& node) {
  Layer layer = {.nodes = {&node}};
  const auto take = [&](const Node* part) -> const Node& {
    Require(part != nullptr, "it is no part of a normalisation");
    return *layer.nodes.emplace_back(part);
  };
  const Node& add = take(search.ExclusiveProducer(node.input(0), "Add"));
  const Value& epsilon = add.input(add.input(0).is_constant ? 0 : 1);
  const Node& variance = take(MeanOfRows(search, add.other_input(epsilon)));
  const Node& square = take(search.ExclusiveProducer(variance.input(0), "Pow"));
  const Value& deviation = square.input(0);

  const Node* quotient = &take(search.SoleConsumer(node.output()));
  const bool inverts = quotient->op == "Reciprocal" ||
                       (quotient->op == "Div" && PlainNumber(quotient->input(0)) == 1);
  const Value& divisor = inverts ? quotient->output() : node.output();
  if (inverts) quotient = &take(search.SoleConsumer(divisor, "Mul"));
  const std::optional<double> least_variance = PlainNumber(epsilon);
  Require(least_variance && PlainNumber(square.input(1)) == 2 &&
              (inverts || (quotient->op == "Div" && quotient->inputs[1] == &divisor)) &&
              &quotient->other_input(divisor) == &deviation && quotient->since_version >= 7,
          "it is no part of a normalisation");

  const Node& times = take(search.SoleConsumer(quotient->output(), "Mul"));
  const Value& scale = times.other_input(quotient->output());
  const Node* plus = search.SoleConsumer(times.output(), "Add");
  const Value* shift = plus != nullptr ? &plus->other_input(times.output()) : nullptr;
  if (shift != nullptr && (!IsConstantRow(*shift) || shift->shape != scale.shape)) shift = nullptr;
  layer.AddOutput(shift != nullptr ? take(plus).output() : times.output());

  NormalizationKernel kernel = {.epsilon = static_cast<float>(least_variance.value_or(0))};
  const Node* difference = deviation.producer;
  if (difference != nullptr && difference->op == "Sub" && search.IsFree(*difference) &&
      deviation.consumers.size() == 2 && !deviation.is_graph_output) {
    const Node* mean = MeanOfRows(search, difference->input(1));
    kernel.centres = mean != nullptr && mean->inputs[0] == difference->inputs[0];
    if (kernel.centres) layer.nodes.insert(layer.nodes.end(), {mean, difference});
  }
  layer.AddInput(kernel.centres ? difference->input(0) : deviation);
  SetNormalizationWeights(kernel, deviation, scale, shift);
  layer.kernel = kernel;
  return layer;
}

}  // namespace kiln::ort
