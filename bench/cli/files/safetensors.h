#ifndef KILN_BENCH_CLI_FILES_SAFETENSORS_H_
#define KILN_BENCH_CLI_FILES_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/files/array.h"

namespace kiln::cli {

// What the header says of a tensor.
struct Safetensor {
  // Or why it cannot be read. If that is Unimplemented, for its type, the other fields still hold.
  absl::StatusOr<StoredArray> stored = absl::UnknownError("");
  std::string dtype;
  Shape shape;
  uint64_t offset = 0;  // In the file.
  uint64_t bytes = 0;
};

struct SafetensorsHeader {
  std::map<std::string, Safetensor> tensors;
  uint64_t data_offset = 0;
};
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const InputFile& file);

// Reads one tensor, and of the rest of the file only the header. If no tensor has the name, the
// error lists the nearest names.
absl::StatusOr<Array> ReadSafetensor(const std::string& path, const std::string& name);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_SAFETENSORS_H_
