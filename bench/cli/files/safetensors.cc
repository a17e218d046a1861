// A .safetensors file is the length of the header, the header and the little-endian elements.
// The header is JSON: {"name": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}, ...}

#include "kiln/bench/cli/files/safetensors.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::json;

constexpr int kLengthBytes = 8;
constexpr uint64_t kLongestJson = 100'000'000;  // The format's own limit.

size_t EditDistance(absl::string_view from, absl::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replace = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replace, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

absl::Status NoSuchTensor(const std::map<std::string, Safetensor>& tensors,
                          absl::string_view wanted) {
  constexpr size_t kListed = 5;
  constexpr size_t kComparedLetters = 200;
  std::vector<std::pair<size_t, absl::string_view>> ranked;
  for (const auto& [key, entry] : tensors) {
    const absl::string_view name = key;
    // A prefix left out or added, such as "transformer.", is the commonest slip.
    const bool nested = absl::StrContains(name, wanted) || absl::StrContains(wanted, name);
    ranked.emplace_back(
        nested ? 0
               : EditDistance(name.substr(0, kComparedLetters), wanted.substr(0, kComparedLetters)),
        name);
  }
  std::ranges::sort(ranked);
  std::string message = wanted.empty() ? "name a tensor, as in FILE.safetensors:TENSOR"
                                       : absl::StrCat("no tensor is named ", Quote(wanted));
  absl::StrAppend(&message, ". The file has ", ranked.size(), " tensor(s)");
  if (!ranked.empty()) absl::StrAppend(&message, wanted.empty() ? ", such as:" : "; the nearest:");
  for (size_t i = 0; i < std::min(kListed, ranked.size()); ++i) {
    absl::StrAppend(&message, "\n  ", Quote(ranked[i].second));
  }
  return absl::NotFoundError(message);
}

std::optional<Shape> Sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape sizes;
  for (const Json& item : *list) {
    const auto* size = item.get_ptr<const Json::number_unsigned_t*>();
    if (size == nullptr || !std::in_range<int64_t>(*size)) return std::nullopt;
    sizes.push_back(static_cast<int64_t>(*size));
  }
  return sizes;
}

absl::StatusOr<StoredArray> StoredArrayOf(const Safetensor& tensor, const Shape& range) {
  const absl::string_view type_name = tensor.dtype;
  const auto type = std::ranges::find(StoredTypes(), type_name, &StoredType::safetensors);
  if (type == StoredTypes().end()) {
    std::string message = absl::StrCat("the type ", Quote(type_name), " is not supported, only");
    for (const StoredType& known : StoredTypes()) absl::StrAppend(&message, " ", known.safetensors);
    return absl::UnimplementedError(message);
  }
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, SizeInBytes(tensor.shape, type->bytes));
  if (range.back() - range.front() != bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("damaged header: ", type_name, " ", ShapeText(tensor.shape), " takes ", bytes,
                     " bytes, but its data_offsets are ", ShapeText(range)));
  }
  return StoredArray{*type, tensor.shape, tensor.offset};
}

Safetensor ParseEntry(const Json& entry, uint64_t data_offset) {
  const auto dtype = entry.find("dtype");
  const std::optional<Shape> shape = Sizes(entry, "shape");
  const std::optional<Shape> range = Sizes(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !range || range->size() != 2) {
    return {absl::InvalidArgumentError(
        "damaged header: the tensor needs a dtype, a shape and two data_offsets, none negative")};
  }
  Safetensor tensor = {.dtype = dtype->get<std::string>(),
                       .shape = *shape,
                       .offset = data_offset + range->front(),
                       .bytes = static_cast<uint64_t>(range->back() - range->front())};
  tensor.stored = StoredArrayOf(tensor, *range);
  return tensor;
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const InputFile& file) {
  KILN_ASSIGN_OR_RETURN(const uint64_t length,
                        file.ReadLittleEndian(0, kLengthBytes, "the header's length"));
  if (length > kLongestJson) {
    KILN_ASSIGN_OR_RETURN(const std::string start,
                          file.ReadText(0, std::min<uint64_t>(file.size(), 32), "the start"));
    return absl::InvalidArgumentError(absl::StrCat("not a safetensors file: it starts with ",
                                                   Quote(start), ", which claims a header of ",
                                                   length, " bytes"));
  }
  KILN_ASSIGN_OR_RETURN(const std::string text, file.ReadText(kLengthBytes, length, "the header"));
  Json header = Json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false);
  auto* tensors = header.get_ptr<Json::object_t*>();
  if (tensors == nullptr) return absl::InvalidArgumentError("damaged header: not a JSON object");
  tensors->erase("__metadata__");
  SafetensorsHeader listed = {.data_offset = kLengthBytes + length};
  for (const auto& [name, entry] : *tensors)
    listed.tensors.emplace(name, ParseEntry(entry, listed.data_offset));
  return listed;
}

absl::StatusOr<Array> ReadSafetensor(const std::string& path, const std::string& name) {
  KILN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  KILN_ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadSafetensorsHeader(file));
  const auto entry = header.tensors.find(name);
  if (entry == header.tensors.end()) return NoSuchTensor(header.tensors, name);
  KILN_ASSIGN_OR_RETURN(const StoredArray stored, entry->second.stored);
  return ReadArray(file, stored);
}

}  // namespace kiln::cli
