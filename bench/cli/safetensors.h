#ifndef KILN_BENCH_CLI_SAFETENSORS_H_
#define KILN_BENCH_CLI_SAFETENSORS_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/array.h"

namespace kiln::cli {

// What the header says of each tensor, or why that one cannot be read: Unimplemented for its type.
using Safetensors = std::map<std::string, absl::StatusOr<StoredArray>>;
absl::StatusOr<Safetensors> ListSafetensors(const InputFile& file);

// Reads one tensor, and of the rest of the file only the header. If no tensor has the name, the
// error lists the nearest names.
absl::StatusOr<Array> ReadSafetensor(const std::string& path, const std::string& name);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_SAFETENSORS_H_
