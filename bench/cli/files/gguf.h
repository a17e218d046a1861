#ifndef KILN_BENCH_CLI_FILES_GGUF_H_
#define KILN_BENCH_CLI_FILES_GGUF_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/files/array.h"
#include "kiln/bench/cli/files/input_file.h"

namespace kiln::cli {

struct GgufTensor {
  std::string name;
  Shape shape;        // Outermost axis first, as in NumPy, so K is last. Its product fits 63 bits.
  uint32_t type = 0;  // ggml's number for it.
  uint64_t offset = 0;  // In the file, and not past its end.
};

struct GgufHeader {
  std::vector<GgufTensor> tensors;
  // A model may be split into parts, each a GGUF file.
  uint64_t part = 0;
  uint64_t parts = 0;                 // Zero or one if it is whole.
  uint64_t tensors_in_all_parts = 0;  // Zero if the file does not say.
};

// Whether the path ends in .gguf, or names a file that starts as one does.
bool IsGguf(const std::string& path);

// Reads no weights, and keeps no other metadata.
absl::StatusOr<GgufHeader> ReadGgufHeader(const InputFile& file);

// Such as "q4_k", or "number 99" for one that is newer than this program.
std::string GgmlTypeName(uint32_t type);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_GGUF_H_
