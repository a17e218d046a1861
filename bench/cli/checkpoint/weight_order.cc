// Names alone don't tell the order. GPT-2's c_attn, c_fc and c_proj are KxN, but StarCoder, GPT-Neo
// and Qwen give the same names to NxK layers. experts.gate_up_proj is [E, K, N] in gpt-oss and
// Llama 4, and [E, N, K] in most others. So shapes come first: a bias has N values, and a layer
// that is square follows its neighbours.

#include "kiln/bench/cli/checkpoint/weight_order.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kiln/ops/weights/output_heads.h"

namespace kiln::cli {
namespace {

bool IsAmong(absl::string_view word, std::initializer_list<absl::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

absl::string_view LayerPath(absl::string_view name) { return absl::StripSuffix(name, ".weight"); }
absl::string_view LayerName(absl::string_view name) { return LastPart(LayerPath(name)); }

bool HasGpt2Name(absl::string_view name) {
  return IsAmong(LayerName(name), {"c_attn", "q_attn", "c_fc", "c_proj"});
}
// Of an expert's layers, whether it reads the hidden state, or writes it.
bool IsUpProjection(absl::string_view name) {
  return IsAmong(LayerName(name), {"gate_up_proj", "gate_proj", "up_proj", "gate_and_up_projs",
                                   "input_linear", "fc1", "w1", "w3", "w13", "wi"});
}
bool IsDownProjection(absl::string_view name) {
  return IsAmong(LayerName(name), {"down_proj", "down_projs", "output_linear", "fc2", "w2", "wo"});
}

// The name up to its first index, such as "transformer.h". A checkpoint may join several models.
std::string BlockListOf(absl::string_view name) {
  for (size_t i = 0; i + 1 < name.size(); ++i) {
    if (name[i] == '.' && absl::ascii_isdigit(name[i + 1])) return std::string(name.substr(0, i));
  }
  return "";
}

// The order, if just one of the last two axes has the extent `n`.
std::optional<WeightOrder> OrderGivenN(const Shape& shape, int64_t n) {
  const bool first = shape.rbegin()[1] == n;
  if (first == (shape.back() == n)) return std::nullopt;
  return first ? WeightOrder::kNxK : WeightOrder::kKxN;
}

std::optional<WeightOrder> OrderGivenK(const Shape& shape, int64_t k) {
  return OrderGivenN({shape.back(), shape.rbegin()[1]}, k);
}

// A gated expert's first layer has N = 2I and K = H, and its second N = H and K = I.
std::optional<WeightOrder> OrderOfGatedPair(const Shape& up, const Shape& down) {
  if (up[1] - down[2] == down[2] && up[2] == down[1]) return WeightOrder::kNxK;
  if (up[2] - down[1] == down[1] && up[1] == down[2]) return WeightOrder::kKxN;
  return std::nullopt;
}

}  // namespace

WeightOrders::WeightOrders(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (tensor.shape.size() != 2) continue;
    if (IsTokenTable(name) && table_width_ == 0) table_width_ = tensor.shape[1];
    if (!HasGpt2Name(name)) continue;
    Votes& votes = votes_[BlockListOf(name)];
    if (const auto order = FromOwnShapes(name)) votes.certain.insert(*order);
    // A feed-forward network nearly always widens, and then narrows.
    const int64_t wide = std::ranges::max(tensor.shape);
    std::optional<WeightOrder> likely;
    if (LayerName(name) == "c_fc") likely = OrderGivenN(tensor.shape, wide);
    if (absl::EndsWith(LayerPath(name), "mlp.c_proj")) likely = OrderGivenK(tensor.shape, wide);
    if (likely) votes.likely.insert(*likely);
  }
}

std::optional<WeightOrder> WeightOrders::FromOwnShapes(const std::string& name) const {
  const Shape shape = checkpoint_.ShapeOf(name);
  const Shape bias = checkpoint_.ShapeOf(absl::StrCat(LayerPath(name), ".bias"));
  if (bias.size() == 1) return OrderGivenN(shape, bias[0]);
  // It gives queries, keys and values, and so widens.
  if (LayerName(name) == "c_attn") return OrderGivenN(shape, std::ranges::max(shape));
  return std::nullopt;
}

std::optional<WeightOrder> WeightOrders::OfMatrix(const std::string& name) const {
  if (IsTokenTable(name)) return WeightOrder::kNxK;  // As a head, it has an output for each token.
  // Flax's layers, the projections of CLIP, X-CLIP and Gemma 3, and a part of MobileBERT's head.
  if (IsAmong(LastPart(name), {"kernel", "text_projection", "prompts_visual_projection",
                               "mm_input_projection_weight"}) ||
      absl::EndsWith(name, "/kernel") || absl::EndsWith(name, "visual.proj") ||
      absl::EndsWith(name, "cls.predictions.dense.weight")) {
    return WeightOrder::kKxN;
  }
  if (const auto order = FromOwnShapes(name)) return order;
  if (!HasGpt2Name(name)) return WeightOrder::kNxK;

  const Votes& votes = votes_.at(BlockListOf(name));
  if (votes.certain.size() > 1) return std::nullopt;
  if (votes.certain.size() == 1) return *votes.certain.begin();
  const std::string& model = checkpoint_.config.model_type;
  if (IsAmong(model, {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}))
    return WeightOrder::kKxN;
  if (IsAmong(model, {"gpt_bigcode", "starcoder2", "gpt_neo", "qwen", "exaone"}))
    return WeightOrder::kNxK;
  if (votes.likely.size() == 1) return *votes.likely.begin();
  return std::nullopt;
}

// Zero if it is unknown.
int64_t WeightOrders::HiddenSizeAt(const std::string& experts) const {
  const absl::string_view module = ModulePrefix(LayerPath(experts));
  // The router is [E, H], beside the experts' module or in it.
  for (const absl::string_view prefix : {ModulePrefix(absl::StripSuffix(module, ".")), module}) {
    for (const char* router : {"gate.weight", "router.weight", "router.layer.weight"}) {
      const Shape shape = checkpoint_.ShapeOf(absl::StrCat(prefix, router));
      if (shape.size() == 2 && shape[0] == checkpoint_.ShapeOf(experts)[0]) return shape[1];
    }
  }
  return checkpoint_.config.hidden_size != 0 ? checkpoint_.config.hidden_size : table_width_;
}

std::optional<WeightOrder> WeightOrders::FromExpertShapes(const std::string& name) const {
  const Shape shape = checkpoint_.ShapeOf(name);
  for (const char* suffix : {"_bias", ".bias"}) {
    const Shape bias = checkpoint_.ShapeOf(absl::StrCat(LayerPath(name), suffix));
    if (bias.size() == 2) return OrderGivenN(shape, bias[1]);
  }
  if (IsUpProjection(name)) return OrderGivenK(shape, HiddenSizeAt(name));
  if (IsDownProjection(name)) return OrderGivenN(shape, HiddenSizeAt(name));
  return std::nullopt;
}

std::optional<WeightOrder> WeightOrders::OfExperts(const std::string& name) const {
  std::vector<std::string> stacks;  // Those of its module, this one first.
  Shape up;
  Shape down;
  const absl::string_view module = ModulePrefix(LayerPath(name));
  for (const auto* entry : checkpoint_.Under(module)) {
    const auto& [other, tensor] = *entry;
    if (tensor.shape.size() != 3 || ModulePrefix(LayerPath(other)) != module) continue;
    stacks.insert(other == name ? stacks.begin() : stacks.end(), other);
    if (IsUpProjection(other)) up = tensor.shape;
    if (IsDownProjection(other)) down = tensor.shape;
  }
  if (!up.empty() && !down.empty()) {
    if (const auto order = OrderOfGatedPair(up, down)) return order;
  }
  for (const std::string& stack : stacks) {
    if (const auto order = FromExpertShapes(stack)) return order;
  }
  const std::string& model = checkpoint_.config.model_type;
  if (IsAmong(model, {"gpt_oss", "llama4", "llama4_text", "aria", "aria_text", "ergo"}))
    return WeightOrder::kKxN;
  // The names that only JetMoE and Granite, GGUF, and MLX give their stacks.
  if (model == "nemotron_h" || IsAmong(LayerName(name), {"input_linear", "output_linear"}) ||
      absl::EndsWith(LayerName(name), "_exps") || absl::EndsWith(module, "switch_mlp.")) {
    return WeightOrder::kNxK;
  }
  return std::nullopt;
}

}  // namespace kiln::cli
