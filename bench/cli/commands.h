#ifndef KILN_BENCH_CLI_COMMANDS_H_
#define KILN_BENCH_CLI_COMMANDS_H_

// The commands of the kiln program. They print results to stdout and notices to stderr.

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kiln/ops/context.h"

namespace kiln::cli {

struct MatMulArguments {
  // Operands are FILE.npy or FILE.safetensors:TENSOR.
  std::string a;
  std::string w;
  std::optional<std::string> bias;
  std::string output;
  bool transpose_w = false;
  float alpha = 1;
};

struct DumpArguments {
  std::string shape;
  bool prepacked = false;
  bool transpose_w = false;
};

absl::Status RunMatMul(const Context& context, const MatMulArguments& arguments);
absl::Status RunInfo(const Context& context);
absl::Status RunDump(const Context& context, const DumpArguments& arguments);
absl::Status RunCheck(const Context& context);
absl::Status RunDemo(const Context& context);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_COMMANDS_H_
