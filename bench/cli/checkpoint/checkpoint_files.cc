// Links are never resolved here: in a Hugging Face cache, a snapshot's files are links to blobs
// whose names and neighbours mean nothing.

#include "kiln/bench/cli/checkpoint/checkpoint_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/files/input_file.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/harness/files/json_error.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWholeModel = "model.safetensors";
constexpr const char* kUsualIndex = "model.safetensors.index.json";
constexpr const char* kShardPattern = "*-[0-9]*-of-[0-9]*.safetensors";

absl::StatusOr<ShardOfTensor> ReadShardIndex(const fs::path& path) {
  return ParseFile(path.string(), /*most_mebibytes=*/256, ParseShardIndex);
}

absl::Status AddIndexedShards(const fs::path& index, const ShardOfTensor& shards,
                              CheckpointFiles& files) {
  std::set<std::string> paths;
  for (const auto& [tensor, shard] : shards)
    paths.insert(files.promised[tensor] = (index.parent_path() / shard).string());
  for (const std::string& path : paths) {
    if (std::error_code error; !fs::exists(path, error))
      return absl::NotFoundError(absl::StrCat(index.string(), ": the shard ", path, " is missing"));
    files.paths.push_back(path);
  }
  return absl::OkStatus();
}

// Shards are named like model-00002-of-00005.safetensors. A few models, such as gpt-oss, have a
// number 0 as well.
absl::Status CheckShardNumbers(const std::vector<std::string>& paths) {
  std::set<std::string> names;
  for (const std::string& path : paths) names.insert(fs::path(path).filename().string());
  for (const std::string& path : paths) {
    const std::string name = fs::path(path).filename().string();
    if (fnmatch(kShardPattern, name.c_str(), 0) != 0) continue;
    const size_t of = name.rfind("-of-");
    const size_t digits = name.rfind('-', of - 1) + 1;
    int count = 0;
    if (!absl::SimpleAtoi(name.substr(of + 4, name.find('.', of) - of - 4), &count)) continue;
    for (int number = 0; number <= count; ++number) {
      const std::string wanted =
          absl::StrFormat("%s%0*d%s", name.substr(0, digits), static_cast<int>(of - digits), number,
                          name.substr(of));
      if (names.contains(wanted)) continue;
      if (std::error_code error;
          number > 0 || fs::exists(fs::path(path).replace_filename(wanted), error)) {
        return absl::NotFoundError(absl::StrCat("the shard ", Quote(wanted),
                                                " is missing. Name every shard, or their folder"));
      }
    }
  }
  return absl::OkStatus();
}

// Hidden files are left out, such as the "._" ones that macOS adds.
std::set<std::string> NamesInFolder(const fs::path& folder, const char* pattern) {
  std::set<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0) names.insert(name);
  }
  return names;
}

// Whether the file holds the same model as others beside it: in Mistral's own naming, in another
// precision, as model.fp16.safetensors does, or in shards.
bool IsSecondCopy(const std::string& name, const std::set<std::string>& all) {
  if (absl::StartsWith(name, "consolidated"))
    return std::ranges::any_of(all,
                               [](const std::string& n) { return absl::StartsWith(n, "model"); });
  const std::string plain = name.substr(0, name.find_first_of(".-")) + ".safetensors";
  if (plain == name || !all.contains(plain)) return false;
  return fnmatch(kShardPattern, name.c_str(), 0) == 0 ||
         fnmatch("*.[fb][pf][13][62].safetensors", name.c_str(), 0) == 0;
}

// Adds the shards of the folder's index. Returns false if none applies.
absl::StatusOr<bool> AddFolderByIndex(const fs::path& folder, bool has_whole_model,
                                      CheckpointFiles& files) {
  const std::set<std::string> indexes = NamesInFolder(folder, "*.safetensors.index*.json");
  if (indexes.empty()) return false;
  if (indexes.size() > 1 && !indexes.contains(kUsualIndex)) {
    return absl::InvalidArgumentError(absl::StrCat(
        folder.string(), ": it has several indexes. Name one, such as ", Quote(*indexes.begin())));
  }
  const fs::path index = folder / (indexes.size() == 1 ? *indexes.begin() : kUsualIndex);
  KILN_ASSIGN_OR_RETURN(const ShardOfTensor shards, ReadShardIndex(index));
  // As in transformers, a whole model wins over an index that was left beside it.
  const auto is_whole_model = [](const auto& entry) { return entry.second == kWholeModel; };
  if (has_whole_model && std::ranges::none_of(shards, is_whole_model)) return false;
  KILN_RETURN_IF_ERROR(AddIndexedShards(index, shards, files));
  return true;
}

// A model's folder in a Hugging Face cache stands for the snapshot of its main branch.
fs::path SnapshotOrSame(const fs::path& folder) {
  const absl::StatusOr<std::string> commit =
      ParseFile((folder / "refs/main").string(), /*most_mebibytes=*/1, [](absl::string_view text) {
        return absl::StatusOr<std::string>(std::string(absl::StripAsciiWhitespace(text)));
      });
  return commit.ok() && std::ranges::all_of(*commit, absl::ascii_isalnum)
             ? folder / "snapshots" / *commit
             : folder;
}

// Those in the folder and, as the parts of a pipeline are, one level down.
std::vector<std::string> SafetensorsUnder(const fs::path& folder) {
  std::vector<std::string> paths;
  for (const std::string& name : NamesInFolder(folder, "*")) {
    if (absl::EndsWith(name, ".safetensors")) paths.push_back((folder / name).string());
    for (const std::string& inner : NamesInFolder(folder / name, "*.safetensors"))
      paths.push_back((folder / name / inner).string());
  }
  return paths;
}

absl::Status AddModelFolder(const fs::path& folder, CheckpointFiles& files) {
  const std::set<std::string> names = NamesInFolder(folder, "*.safetensors");
  const std::vector<std::string> all = SafetensorsUnder(folder);
  KILN_ASSIGN_OR_RETURN(const bool indexed,
                        AddFolderByIndex(folder, names.contains(kWholeModel), files));
  if (!indexed && names.empty()) {
    return absl::NotFoundError(absl::StrCat(
        folder.string(), ": it holds no .safetensors file",
        all.empty() ? ". Name a .gguf file itself; other formats, such as .bin, are not read"
                    : ". Name one of its parts, such as " + Quote(all.front())));
  }
  if (!indexed) {
    std::vector<std::string> paths;
    for (const std::string& name : names) {
      if (!IsSecondCopy(name, names)) paths.push_back((folder / name).string());
    }
    KILN_RETURN_IF_ERROR(About(folder.string(), CheckShardNumbers(paths)));
    files.paths.insert(files.paths.end(), paths.begin(), paths.end());
  }
  for (const std::string& path : all) {
    if (std::ranges::count(files.paths, path) > 0) continue;
    const fs::path name = fs::path(path).lexically_relative(folder);
    if (fnmatch("[0-9]*_*/model.safetensors", name.c_str(), 0) == 0) {
      // A later stage of a sentence-transformers model, such as 2_Dense.
      files.extras[path] = name.parent_path().string() + ".";
    } else if (!name.has_parent_path() && !IsSecondCopy(name.string(), names)) {
      files.extras[path] = "";
    } else {
      Note(absl::StrCat("left out ", Quote(name.string()),
                        ", which is another copy or another model"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ShardOfTensor> ParseShardIndex(absl::string_view text) try {
  const auto index = nlohmann::json::parse(text.begin(), text.end(), /*cb=*/nullptr,
                                           /*allow_exceptions=*/true, /*ignore_comments=*/true);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty())
    return absl::InvalidArgumentError(
        "not an index of shards: it has no \"weight_map\" of tensors");
  ShardOfTensor shards;
  for (const auto& [tensor, shard] : map->get_ref<const nlohmann::json::object_t&>()) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    const fs::path path = fs::path(name).lexically_normal();
    if (name.empty() || path.is_absolute() || *path.begin() == ".." ||
        std::ranges::any_of(name, absl::ascii_iscntrl)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the shard of ", Quote(tensor), " is not a file in the index's folder"));
    }
    shards[tensor] = path.string();
  }
  return shards;
} catch (const nlohmann::json::exception& error) {
  return bench::JsonError("an index of shards", error);
}

absl::StatusOr<CheckpointFiles> FindCheckpointFiles(const std::vector<std::string>& inputs) {
  CheckpointFiles files;
  std::vector<std::string> named;
  for (const std::string& input : inputs) {
    if (std::error_code error; fs::is_directory(input, error)) {
      KILN_RETURN_IF_ERROR(AddModelFolder(SnapshotOrSame(input), files));
    } else if (absl::EndsWithIgnoreCase(input, ".json")) {
      KILN_ASSIGN_OR_RETURN(const ShardOfTensor shards, ReadShardIndex(input));
      KILN_RETURN_IF_ERROR(AddIndexedShards(input, shards, files));
    } else {
      named.push_back(input);
    }
  }
  KILN_RETURN_IF_ERROR(CheckShardNumbers(named));
  // A pattern such as model* names the shards along with their index.
  const std::set<std::string> indexed(files.paths.begin(), files.paths.end());
  std::ranges::copy_if(named, std::back_inserter(files.paths),
                       [&](const std::string& path) { return !indexed.contains(path); });
  return files;
}

}  // namespace kiln::cli
