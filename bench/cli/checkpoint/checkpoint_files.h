#ifndef KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_FILES_H_
#define KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_FILES_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kiln::cli {

struct CheckpointFiles {
  std::vector<std::string> paths;  // Of .safetensors files; at least one.
  // The path of the shard in which an index promises each tensor.
  std::map<std::string, std::string> promised;
  // A folder's further files, which belong to the model unless they repeat its tensors. Each has a
  // prefix for its tensors' names.
  std::map<std::string, std::string> extras;
};

// An index of shards gives each tensor a path, which stays within the index's folder.
using ShardOfTensor = std::map<std::string, std::string>;
absl::StatusOr<ShardOfTensor> ParseShardIndex(absl::string_view text);

// Each input is a .safetensors file, an index of shards, or a model's folder. Fails if a numbered
// shard is missing.
absl::StatusOr<CheckpointFiles> FindCheckpointFiles(const std::vector<std::string>& inputs);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_FILES_H_
