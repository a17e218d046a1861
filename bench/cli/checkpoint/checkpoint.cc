#include "kiln/bench/cli/checkpoint/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kiln/bench/cli/checkpoint/checkpoint_files.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/harness/files/json_error.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

// Null if `object` is no object, or lacks the key.
const nlohmann::json& ConfigField(const nlohmann::json& object, const char* key) {
  static const nlohmann::json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

std::string ConfigText(const nlohmann::json& object, const char* key) {
  const nlohmann::json& field = ConfigField(object, key);
  return field.is_string() ? field.get<std::string>() : "";
}

// One that cannot be read is no error: whatever only it could have settled is refused later.
ModelConfig ConfigBeside(const std::string& weights) {
  const std::string path = std::filesystem::path(weights).replace_filename("config.json").string();
  if (std::error_code error; !std::filesystem::exists(path, error)) return {};
  const absl::StatusOr<ModelConfig> config =
      ParseFile(path, /*most_mebibytes=*/64, ParseModelConfig);
  if (!config.ok()) Note(absl::StrCat("ignored ", config.status().message()));
  return config.value_or(ModelConfig());
}

// The format allows no gaps. One is what a name that comes twice in the header leaves.
absl::Status CheckNoBytesUnclaimed(const SafetensorsHeader& header, uint64_t file_bytes) {
  std::vector<std::pair<uint64_t, uint64_t>> ranges = {{file_bytes, file_bytes}};
  for (const auto& [name, tensor] : header.tensors)
    ranges.emplace_back(tensor.offset, tensor.offset + tensor.bytes);
  std::ranges::sort(ranges);
  uint64_t claimed = header.data_offset;
  for (const auto& [begin, end] : ranges) {
    if (begin > claimed) {
      return absl::DataLossError(absl::StrCat("damaged header: no tensor has the ", begin - claimed,
                                              " bytes from offset ", claimed,
                                              ". A name may come twice"));
    }
    claimed = std::max(claimed, end);
  }
  return absl::OkStatus();
}

absl::Status AddShardTensors(const std::string& path, Checkpoint::Tensors& tensors) {
  KILN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  KILN_ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadSafetensorsHeader(file));
  for (const auto& [name, tensor] : header.tensors) {
    if (!tensor.stored.ok() && !absl::IsUnimplemented(tensor.stored.status()))
      return About(Quote(name), tensor.stored.status());
    KILN_RETURN_IF_ERROR(file.Holds(tensor.offset, tensor.bytes, Quote(name)));
    const auto [first, is_new] = tensors.emplace(name, Checkpoint::Tensor{tensor, path, file});
    if (!is_new) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quote(name), " comes twice: it is in ", first->second.path, " already"));
    }
  }
  return CheckNoBytesUnclaimed(header, file.size());
}

absl::Status AddExtraTensors(const std::string& path, const std::string& prefix,
                             Checkpoint::Tensors& tensors) {
  Checkpoint::Tensors extra;
  KILN_RETURN_IF_ERROR(AddShardTensors(path, extra));
  if (std::ranges::any_of(extra,
                          [&](const auto& one) { return tensors.contains(prefix + one.first); })) {
    Note(absl::StrCat("left out ", Quote(std::filesystem::path(path).filename().string()),
                      ", which the index omits and which repeats the model's tensors"));
    return absl::OkStatus();
  }
  for (const auto& [name, tensor] : extra) tensors.emplace(prefix + name, tensor);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelConfig> ParseModelConfig(absl::string_view text) try {
  // Python writes these two words, as in Mamba's configurations, though JSON lacks them.
  const auto json = nlohmann::json::parse(
      absl::StrReplaceAll(text, {{"Infinity", "0"}, {"NaN", "0"}}), /*cb=*/nullptr,
      /*allow_exceptions=*/true, /*ignore_comments=*/true);
  if (!json.is_object()) return absl::InvalidArgumentError("not a JSON object");
  ModelConfig config = {ConfigText(json, "model_type"),
                        ConfigText(ConfigField(json, "quantization_config"), "quant_method")};
  // A model that also takes images keeps its language model's settings apart.
  for (const nlohmann::json* part : {&json, &ConfigField(json, "text_config")}) {
    const nlohmann::json& size = ConfigField(*part, "hidden_size");
    if (size.is_number_integer()) config.hidden_size = size.get<int64_t>();
  }
  return config;
} catch (const nlohmann::json::exception& error) {
  return bench::JsonError("JSON", error);
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::vector<std::string>& inputs) {
  KILN_ASSIGN_OR_RETURN(const CheckpointFiles files, FindCheckpointFiles(inputs));
  Checkpoint checkpoint;
  for (const std::string& path : files.paths)
    KILN_RETURN_IF_ERROR(About(path, AddShardTensors(path, checkpoint.tensors)));
  for (const auto& [name, path] : files.promised) {
    if (checkpoint.tensors.contains(name)) continue;
    return absl::NotFoundError(
        absl::StrCat(path, ": ", Quote(name), " is missing, though the index puts it here"));
  }
  for (const auto& [path, prefix] : files.extras)
    KILN_RETURN_IF_ERROR(About(path, AddExtraTensors(path, prefix, checkpoint.tensors)));
  checkpoint.config = ConfigBeside(files.paths.front());
  return checkpoint;
}

Shape Checkpoint::ShapeOf(const std::string& name) const {
  const auto found = tensors.find(name);
  return found != tensors.end() ? found->second.shape : Shape();
}

std::vector<const Checkpoint::Tensors::value_type*> Checkpoint::Under(
    absl::string_view prefix) const {
  std::vector<const Tensors::value_type*> found;
  for (auto at = tensors.lower_bound(std::string(prefix));
       at != tensors.end() && absl::StartsWith(at->first, prefix); ++at) {
    found.push_back(&*at);
  }
  return found;
}

}  // namespace kiln::cli
