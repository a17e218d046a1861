#include "kiln/bench/cli/workload/gguf_layers.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kiln/bench/cli/checkpoint/gguf_model.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

// Decoding, and a full micro-batch of a prompt.
constexpr std::array<int64_t, 2> kUsualLlamaRows = {1, 512};
constexpr absl::string_view kGgufHead = "output.weight";
constexpr absl::string_view kGgufTokenTable = "token_embd.weight";

// Other matrices are tables to look rows up in, or are applied element by element.
bool IsMultiplied(const GgufMatrix& matrix) {
  const auto is_in_name = [&](const char* word) { return absl::StrContains(matrix.tensor, word); };
  return !matrix.is_filter && absl::EndsWith(matrix.tensor, "weight") &&
         std::ranges::none_of(std::array{"_embd.", "token_types", "conv", "norm", "lerp"},
                              is_in_name);
}

// "blk.7.ffn_up.weight" gives "ffn_up".
std::string LabelOfTensor(absl::string_view name) {
  absl::ConsumeSuffix(&name, ".weight");
  if (absl::ConsumePrefix(&name, "blk.")) name.remove_prefix(name.find('.') + 1);
  return absl::CHexEscape(name.substr(0, 64));
}

}  // namespace

absl::StatusOr<std::vector<Workload>> LayersOfGguf(const std::string& path,
                                                   std::vector<int64_t> rows,
                                                   std::set<std::string>& notes) {
  KILN_ASSIGN_OR_RETURN(const GgufModel model, GgufModel::Open({path}));
  for (const std::string& sentence : model.DescribeUnsupported())
    notes.insert(absl::StrCat(path, ": left out ", sentence));
  if (rows.empty()) rows.assign(kUsualLlamaRows.begin(), kUsualLlamaRows.end());
  // A model without a head multiplies by its table of tokens.
  const bool has_head = model.unsupported.contains(std::string(kGgufHead)) ||
                        std::ranges::count(model.matrices, kGgufHead, &GgufMatrix::tensor) > 0;

  std::vector<Workload> workloads;
  std::set<std::tuple<int64_t, int64_t, int64_t, WeightType>> seen;
  for (const GgufMatrix& matrix : model.matrices) {
    const bool is_head = matrix.tensor == (has_head ? kGgufHead : kGgufTokenTable);
    if (!is_head && !IsMultiplied(matrix)) continue;
    for (const int64_t wanted : rows) {
      const int64_t m = is_head ? 1 : wanted;  // A decoder needs logits only for the last row.
      if (!seen.emplace(m, matrix.n, matrix.k, matrix.type).second) continue;
      Workload workload = {.label = is_head ? "output" : LabelOfTensor(matrix.tensor),
                           .cold = true};
      KILN_ASSIGN_OR_RETURN(workload.shape,
                            ParseAnyShape(absl::StrCat(m, "x", matrix.n, "x", matrix.k)));
      KILN_ASSIGN_OR_RETURN(workload.type, bench::ParseProductType(WeightTypeName(matrix.type)));
      workloads.push_back(workload);
    }
  }
  if (!workloads.empty()) return workloads;
  std::string message = path + ": it has no matrix that Kiln can multiply by";
  for (const std::string& sentence : model.DescribeUnsupported())
    absl::StrAppend(&message, ". It has ", sentence);
  return absl::NotFoundError(message);
}

}  // namespace kiln::cli
