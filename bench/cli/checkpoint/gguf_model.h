#ifndef KILN_BENCH_CLI_CHECKPOINT_GGUF_MODEL_H_
#define KILN_BENCH_CLI_CHECKPOINT_GGUF_MODEL_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/files/array.h"
#include "kiln/bench/cli/files/input_file.h"
#include "kiln/ops/weights/packed_weights.h"

namespace kiln::cli {

// A tensor of a GGUF file, or one expert's part of it. It is stored as N rows of K.
struct GgufMatrix {
  bool is_quantized() const;
  // For floats.
  StoredArray AsArray() const;
  // For quantised weights, whose blocks it keeps exactly.
  absl::StatusOr<PackedWeights> PackItsBlocks(const Context& context) const;

  std::string name;  // The tensor's, with ".0", ".1" and so on for a stack's.
  std::string tensor;
  WeightType type = WeightType::kAuto;
  int64_t n = 0;
  int64_t k = 0;
  bool is_filter = false;             // Of a convolution, with a row for each output channel.
  bool is_transposed_filter = false;  // Then the rows are the input channels, which are summed.
  std::string path;
  InputFile file;
  uint64_t offset = 0;
};

// The headers of a model's GGUF files. Each tensor is in exactly one of the three lists.
struct GgufModel {
  // Any part of a split model stands for all of them. Fails if a part or a tensor is missing, comes
  // twice or is damaged.
  static absl::StatusOr<GgufModel> Open(const std::vector<std::string>& paths);

  // A sentence for each type in `unsupported`, which names all its tensors.
  std::vector<std::string> DescribeUnsupported() const;

  std::vector<GgufMatrix> matrices;
  std::vector<std::string> others;                 // Vectors, indices and empty tensors.
  std::map<std::string, std::string> unsupported;  // Tensors, with their types, which Kiln lacks.
};

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CHECKPOINT_GGUF_MODEL_H_
