#ifndef KILN_BENCH_CLI_WORKLOAD_GGUF_LAYERS_H_
#define KILN_BENCH_CLI_WORKLOAD_GGUF_LAYERS_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/workload/workload.h"

namespace kiln::cli {

// Each distinct shape and type that a GGUF model multiplies by, cold, for each of `rows`. If that
// is empty, for the rows that llama.cpp uses most. What it has to leave out is added to `notes`.
absl::StatusOr<std::vector<Workload>> LayersOfGguf(const std::string& path,
                                                   std::vector<int64_t> rows,
                                                   std::set<std::string>& notes);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_WORKLOAD_GGUF_LAYERS_H_
