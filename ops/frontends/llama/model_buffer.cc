#include "kiln/ops/frontends/llama/model_buffer.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kiln/ops/frontends/llama/available_memory.h"
#include "kiln/ops/frontends/llama/ggml_library.h"
#include "kiln/ops/frontends/llama/operation.h"

namespace kiln::llama {
namespace {

// A mapped file's pages give way when memory runs short, and packed weights do not. So a model is
// packed whole only if it leaves a fifth of the available memory for the context, which comes
// later.
constexpr double kShareForWholeModel = 0.8;
// Otherwise the rest is read from its file for each token, and needs room to be cached.
constexpr double kShareForPartOfModel = 0.5;

using WeightList = std::vector<const Weight*>;

int64_t PackedBytesOf(const WeightList& weights) {
  int64_t bytes = 0;
  for (const Weight* weight : weights) bytes += weight->packed_bytes();
  return bytes;
}

std::string Mebibytes(int64_t bytes) { return absl::StrCat(CeilDiv(bytes, 1 << 20), " MiB"); }

// A table that is only looked up in gains nothing from packing.
WeightList WorthPacking(const std::deque<Weight>& weights) {
  const bool has_head = std::ranges::any_of(weights, [](const Weight& weight) {
    return weight.tensor().name == absl::string_view("output.weight");
  });
  WeightList chosen;
  for (const Weight& weight : weights) {
    if (Weight::CanPack(weight.tensor()) && !(has_head && weight.tensor().name == kEmbeddingsName))
      chosen.push_back(&weight);
  }
  return chosen;
}

// Small weights go first. Stacks of experts, of which a token reads only a few, are the largest.
WeightList ThoseThatFit(WeightList weights, int64_t available) {
  const auto room = [&](double share) { return static_cast<double>(available) * share; };
  if (static_cast<double>(PackedBytesOf(weights)) <= room(kShareForWholeModel)) return weights;
  std::ranges::sort(weights, {}, [](const Weight* weight) {
    return std::pair(weight->packed_bytes(), std::string_view(weight->tensor().name));
  });
  double total = 0;
  size_t count = 0;
  for (const Weight* weight : weights) {
    total += static_cast<double>(weight->packed_bytes());
    if (total <= room(kShareForPartOfModel)) ++count;
  }
  weights.resize(count);
  return weights;
}

std::string Describe(const WeightList& weights) {
  std::set<std::string> types;
  for (const Weight* weight : weights) types.insert(ggml.ggml_type_name(weight->tensor().type));
  return absl::StrCat(weights.size(), " weights (", Mebibytes(PackedBytesOf(weights)),
                      types.empty() ? "" : " of ", absl::StrJoin(types, ", "), ")");
}

}  // namespace

void ModelBuffer::Place() {
  placed_ = true;
  const int64_t available = AvailableMemoryBytes();
  const WeightList wanted = WorthPacking(weights_);
  WeightList taken = ThoseThatFit(wanted, available);
  if (!packed_.Ensure(PackedBytesOf(taken)).ok()) taken.clear();
  absl::Span<std::byte> rest = packed_.bytes();
  for (const Weight* weight : taken) {
    places_[weight] = rest.first(weight->packed_bytes());
    rest.remove_prefix(weight->packed_bytes());
  }
  loads_left_ = std::ssize(taken);

  std::string line =
      absl::StrCat("took ", Describe(taken), ", to run on ", IsaName(SerialContext().info().isa));
  if (taken.size() < wanted.size()) {
    absl::StrAppend(&line, "; the other ", wanted.size() - taken.size(), " (",
                    Mebibytes(PackedBytesOf(wanted) - PackedBytesOf(taken)),
                    ") stay with ggml, since they would not fit the ", Mebibytes(available),
                    " of memory available");
  }
  Log(line);
}

absl::Status ModelBuffer::Load(Weight& weight, const std::byte* source) {
  if (!placed_) Place();
  const auto place = places_.find(&weight);
  if (place == places_.end()) return weight.Keep(source);
  if (!packing_context_) packing_context_.emplace();
  const Context context = packing_context_->status().ok() ? *packing_context_ : SerialContext();
  --loads_left_;
  if (loads_left_ <= 0) packing_context_.reset();
  return weight.Pack(context, source, place->second);
}

absl::Status ModelBuffer::Fill(std::byte value) {
  for (Weight& weight : weights_) {
    if (absl::Status status = weight.MakeWritable(); !status.ok()) return status;
    const ggml_tensor& tensor = weight.tensor();
    std::fill_n(static_cast<std::byte*>(tensor.data), ggml.ggml_nbytes(&tensor), value);
  }
  return absl::OkStatus();
}

}  // namespace kiln::llama
