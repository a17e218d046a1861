#include "kiln/bench/cli/checkpoint/checkpoint_matrices.h"

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace kiln::cli {
namespace {

// In a tensor of three axes, a last one shorter than this is taken for a filter's taps.
constexpr int64_t kLeastExpertDepth = 16;

// GPT-2 and its kin save their causal mask, [1, 1, T, T], under the name "bias".
bool IsCausalMask(absl::string_view name, const Shape& shape) {
  return shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3] &&
         (LastPart(name) == "bias" || absl::EndsWith(name, "mask"));
}

bool HasAnyWord(absl::string_view name, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words,
                             [&](const char* word) { return absl::StrContains(name, word); });
}

bool HasExpertsName(absl::string_view name) {
  return HasAnyWord(name, {"expert", "moe", "_exps", "switch_mlp"});
}

bool IsStackOfMatrices(absl::string_view name, const Shape& shape) {
  if (shape.size() != 3) return false;
  if (HasExpertsName(name)) return true;
  // Such as a scale for each head, shaped to broadcast.
  if (shape[0] != 1 && (shape[1] == 1 || shape[2] == 1)) return false;
  return !absl::StrContains(name, "conv") && !absl::StrContains(name, "Conv") &&
         (shape[2] >= kLeastExpertDepth || !absl::StrContains(name, "weight"));
}

// DBRX joins its experts' rows, as [E * I, H]. Returns E, or zero for any other matrix.
int64_t CountOfJoinedExperts(const Checkpoint& checkpoint, absl::string_view name, int64_t rows) {
  absl::string_view block = ModulePrefix(name);
  if (!absl::ConsumeSuffix(&block, "ffn.experts.mlp.")) return 0;
  const Shape router = checkpoint.ShapeOf(absl::StrCat(block, "ffn.router.layer.weight"));
  return router.size() == 2 && router[0] > 0 && rows % router[0] == 0 ? router[0] : 0;
}

std::vector<CheckpointMatrix> SplitStack(const std::string& name, StoredArray stored,
                                         const Shape& shape, std::optional<WeightOrder> order) {
  std::vector<CheckpointMatrix> matrices;
  stored.shape = {shape[1], shape[2]};
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    matrices.push_back({absl::StrCat(name, ".", expert), name, stored, order});
    stored.offset += shape[1] * shape[2] * stored.type.bytes;
  }
  return matrices;
}

}  // namespace

bool IsTransposedFilter(absl::string_view name, const Shape& shape,
                        absl::FunctionRef<Shape(const std::string&)> shape_of) {
  // With weight normalisation, the filter is the second or the third.
  const bool is_weight = absl::ConsumeSuffix(&name, "weight") ||
                         absl::ConsumeSuffix(&name, "weight_v") ||
                         absl::ConsumeSuffix(&name, "parametrizations.weight.original1");
  if (!is_weight || shape.size() < 3 || shape[1] == 0 || HasExpertsName(name)) return false;
  // A bias has a value for each output channel, and those are any other filter's first axis.
  if (const Shape bias = shape_of(absl::StrCat(name, "bias"));
      bias.size() == 1 && bias[0] != shape[0])
    return bias[0] > 0 && bias[0] % shape[1] == 0 && shape[0] % (bias[0] / shape[1]) == 0;
  // A depthwise filter is the same matrix either way.
  return shape[1] > 1 &&
         HasAnyWord(absl::AsciiStrToLower(name),
                    {"deconv", "convtr", "conv_tr", "transposed_conv", "transpose_conv"});
}

std::vector<CheckpointMatrix> MatricesOf(const Checkpoint& checkpoint, const WeightOrders& orders,
                                         const std::string& name) {
  const Checkpoint::Tensor& tensor = checkpoint.tensors.at(name);
  const Shape& shape = tensor.shape;
  if (!tensor.is_float() || shape.size() < 2 || IsCausalMask(name, shape)) return {};
  StoredArray stored = *tensor.stored;
  if (shape.size() == 2) {
    const int64_t experts = tensor.bytes > 0 ? CountOfJoinedExperts(checkpoint, name, shape[0]) : 0;
    if (experts == 0) return {{name, name, stored, orders.OfMatrix(name)}};
    return SplitStack(name, stored, {experts, shape[0] / experts, shape[1]},
                      LastPart(name) == "w2" ? WeightOrder::kKxN : WeightOrder::kNxK);
  }
  if (tensor.bytes == 0) return {};
  const bool transposed = IsTransposedFilter(
      name, shape, [&](const std::string& other) { return checkpoint.ShapeOf(other); });
  if (transposed || !IsStackOfMatrices(name, shape)) {
    stored.shape = {shape[0],
                    std::reduce(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies())};
  } else if (shape[0] == 1 && !absl::StrContains(name, "expert")) {
    stored.shape = {shape[1], shape[2]};  // Such as a table of positions with a batch axis.
  } else {
    return SplitStack(name, stored, shape, orders.OfExperts(name));
  }
  return {{name, name, stored, transposed ? WeightOrder::kKxN : WeightOrder::kNxK}};
}

}  // namespace kiln::cli
