#ifndef KILN_BENCH_CLI_COMMANDS_H_
#define KILN_BENCH_CLI_COMMANDS_H_

// The commands of the kiln program. They print results to stdout and notices to stderr.

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kiln/ops/context.h"
#include "kiln/ops/self_check.h"

namespace kiln::cli {

struct MatMulArguments {
  // Operands are FILE.npy or FILE.safetensors:TENSOR.
  std::string a;
  std::string w;
  std::optional<std::string> bias;
  std::string output;
  bool transpose_w = false;
  std::optional<float> alpha;
  // Each is a number or an operand.
  std::optional<std::string> a_zero_point;
  std::optional<std::string> w_zero_point;
};

struct DumpArguments {
  std::string shape;
  std::string type = "f32";
  bool prepacked = false;
  bool transpose_w = false;
};

struct PackArguments {
  std::vector<std::string> inputs;
  std::string output;
  std::string type = "auto";
  // Shell patterns, of the names of tensors.
  std::vector<std::string> kxn;
  std::vector<std::string> skip;
};

absl::Status RunPack(const Context& context, const PackArguments& arguments);
absl::Status RunInspect(const std::string& path);
absl::Status RunMatMul(const Context& context, const MatMulArguments& arguments);
absl::Status RunInfo(const Context& context);
absl::Status RunDump(const Context& context, const DumpArguments& arguments);
absl::Status RunCheck(const Context& context, const SelfCheckOptions& options);
absl::Status RunDemo(const Context& context);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_COMMANDS_H_
