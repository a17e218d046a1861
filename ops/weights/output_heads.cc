#include "kiln/ops/weights/output_heads.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln {
namespace {

// How the paths of heads end in transformers, timm, torchvision, GGUF and the models' own
// repositories. Inner layers use some of the same words, so these count only outside the blocks.
// clang-format off
constexpr absl::string_view kHeadEndings[] = {
    // Language models.
    "head", "heads", "lm_heads", "embed_out", "output", "output_layer", "output_projection",
    "proj_out", "ff_out", "decoder", "vocab_projector", "lm_loss", "unembed", "logits_proj",
    "pred_layer.proj", "lm_head.out_proj", "lm_head.linear", "lm_head.additional_fc",
    "cls.predictions.dense",
    // Classifiers.
    "classifier", "classifier.out_proj", "classification_head.out_proj", "classif", "score", "cls",
    "qa_outputs", "summary", "seq_relationship", "class_embed", "class_predictor", "fc",
    "last_linear", "head_dist", "head.fc2", "head.fc.fc2", "head.l", "head.linear", "head.proj",
    "head_dist.l", "head_dist.linear"};
// These name heads wherever they are. Multi-token predictors keep theirs in a numbered block.
constexpr absl::string_view kHeadEndingsAnywhere[] = {"lm_head", "shared_head.head"};
// Parts of a block, for a model that is a single block and so numbers none.
constexpr absl::string_view kBlockParts[] = {
    "attention", "attn", "self_attn", "self_attention", "mlp", "ffn", "feed_forward"};
constexpr absl::string_view kTokenTableEndings[] = {
    "wte", "embed_tokens", "word_embeddings", "word_embedding", "shared", "tok_embeddings",
    "tok_emb", "embed_in", "token_embd", "token_embedding", "token_embeddings", "tokens_embed",
    "embeddings", "embedding", "embed", "emb", "embedder", "entity_embeddings",
    "embed_audio_tokens", "additional_embedding", "transformer.w"};
// clang-format on

bool IsModuleIndex(absl::string_view part) {
  return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
}

// Without ".weight", and without the index of one in a list, as in "lm_heads.2".
absl::string_view ModulePath(absl::string_view name) {
  absl::ConsumeSuffix(&name, ".weight");
  const size_t dot = name.rfind('.');
  return dot != name.npos && IsModuleIndex(name.substr(dot + 1)) ? name.substr(0, dot) : name;
}

bool EndsWithModules(absl::string_view path, absl::Span<const absl::string_view> endings) {
  return std::ranges::any_of(endings, [path](absl::string_view ending) {
    absl::string_view rest = path;
    return absl::ConsumeSuffix(&rest, ending) && (rest.empty() || rest.back() == '.');
  });
}

bool IsInsideBlock(absl::string_view path) {
  const std::vector<absl::string_view> parts = absl::StrSplit(path, '.');
  // A leading index is that of a whole model in a torch.nn.Sequential.
  return std::any_of(parts.begin() + 1, parts.end(), IsModuleIndex) ||
         std::ranges::find_first_of(parts, kBlockParts) != parts.end();
}

}  // namespace

bool IsOutputHead(absl::string_view name) {
  const absl::string_view path = ModulePath(name);
  if (EndsWithModules(path, kHeadEndingsAnywhere)) return true;
  if (IsInsideBlock(path)) return false;
  // Such as "generator_lm_head", "ctc_head" and "distillation_classifier". DistilBERT's
  // "pre_classifier" is a hidden layer.
  if (absl::EndsWith(path, "_head")) return true;
  if (absl::EndsWith(path, "_classifier")) return !absl::EndsWith(path, "pre_classifier");
  return EndsWithModules(path, kHeadEndings);
}

bool IsTokenTable(absl::string_view name) {
  return EndsWithModules(ModulePath(name), kTokenTableEndings);
}

WeightType HeadTypeFor(WeightType type) {
  const int bits = QuantLayoutOf({.type = type}).bits;  // Zero unless block-quantised.
  if (bits == 0 || bits >= 8) return type;
  return IsNBits(type) ? WeightType::kNBits8 : WeightType::kQ8_0;
}

}  // namespace kiln
