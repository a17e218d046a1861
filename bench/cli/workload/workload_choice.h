#ifndef KILN_BENCH_CLI_WORKLOAD_WORKLOAD_CHOICE_H_
#define KILN_BENCH_CLI_WORKLOAD_WORKLOAD_CHOICE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/cli/workload/workload.h"
#include "kiln/ops/runtime/context.h"

namespace kiln::cli {

// The arguments that `kiln bench` and `kiln tune` share.
struct WorkloadChoice {
  std::vector<std::string> shapes;  // Or paths of GGUF files.
  std::vector<std::string> suites;
  std::vector<std::string> csv_files;
  std::vector<std::string> types = {"f32"};
  std::vector<int64_t> rows;
  bool cold = false;
  bool one_shot = false;
  bool fast_math = false;
};

// Each once, and all valid, so that no mistake shows only after minutes. It prints a note about
// whatever was asked for and does not apply.
absl::StatusOr<std::vector<Workload>> ChosenWorkloads(const Context& context,
                                                      const WorkloadChoice& choice);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_WORKLOAD_WORKLOAD_CHOICE_H_
