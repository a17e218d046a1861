#ifndef KILN_BENCH_CLI_WORKLOAD_MODEL_LAYERS_H_
#define KILN_BENCH_CLI_WORKLOAD_MODEL_LAYERS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/cli/workload/workload.h"

namespace kiln::cli {

std::string ModelNames();

// Each distinct layer of a model, otherwise like `defaults`. A transformer's are given for each of
// `rows`, or for a usual few if that is empty.
absl::StatusOr<std::vector<Workload>> LayersOf(absl::string_view model, std::vector<int64_t> rows,
                                               const Workload& defaults);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_WORKLOAD_MODEL_LAYERS_H_
