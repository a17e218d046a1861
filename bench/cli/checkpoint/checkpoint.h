#ifndef KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_H_
#define KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/cli/files/input_file.h"
#include "kiln/bench/cli/files/safetensors.h"

namespace kiln::cli {

// What a config.json beside the weights says. Anything that it leaves out is empty or zero.
struct ModelConfig {
  std::string model_type;
  std::string quantization;  // The scheme's name.
  int64_t hidden_size = 0;
};
absl::StatusOr<ModelConfig> ParseModelConfig(absl::string_view text);

// The headers of all of a model's files. No weights have been read.
struct Checkpoint {
  struct Tensor : Safetensor {
    bool is_float() const { return stored.ok() && IsFloat(stored->type.dtype); }

    std::string path;
    InputFile file;
  };
  using Tensors = std::map<std::string, Tensor>;

  // Takes what FindCheckpointFiles takes. Fails if a shard or a tensor is missing, comes twice or
  // is damaged.
  static absl::StatusOr<Checkpoint> Open(const std::vector<std::string>& inputs);

  // Empty if there is no such tensor.
  Shape ShapeOf(const std::string& name) const;
  // The tensors whose names start with `prefix`.
  std::vector<const Tensors::value_type*> Under(absl::string_view prefix) const;

  Tensors tensors;
  ModelConfig config;
};

// Of "a.b.c", these are "a.b." and "c".
inline absl::string_view ModulePrefix(absl::string_view name) {
  return name.substr(0, name.rfind('.') + 1);
}
inline absl::string_view LastPart(absl::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_H_
