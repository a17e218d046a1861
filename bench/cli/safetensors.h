#ifndef KILN_BENCH_CLI_SAFETENSORS_H_
#define KILN_BENCH_CLI_SAFETENSORS_H_

#include <string>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/array.h"

namespace kiln::cli {

// Reads one tensor, and of the rest of the file only the header. If no tensor has the name, the
// error lists the nearest names.
absl::StatusOr<Array> ReadSafetensor(const std::string& path, const std::string& name);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_SAFETENSORS_H_
