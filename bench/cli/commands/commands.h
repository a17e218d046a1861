#ifndef KILN_BENCH_CLI_COMMANDS_COMMANDS_H_
#define KILN_BENCH_CLI_COMMANDS_COMMANDS_H_

// The commands of the kiln program. They print results to stdout and notes to stderr.

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kiln/bench/check/self_check.h"
#include "kiln/bench/cli/workload/workload_choice.h"
#include "kiln/ops/runtime/context.h"

namespace kiln::cli {

struct MatMulArguments {
  // Operands are FILE.npy or FILE.safetensors:TENSOR. W may also be FILE.kiln:NAME.
  std::string a;
  std::string w;
  std::optional<std::string> bias;
  std::string output;
  bool transpose_w = false;
  bool verify = true;
  std::optional<float> alpha;
  // Each is a number or an operand.
  std::optional<std::string> a_zero_point;
  std::optional<std::string> w_zero_point;
};

struct DumpArguments {
  std::string shape;
  std::string type = "f32";
  bool one_shot = false;
  bool transpose_w = false;  // Implies one_shot.
  bool fast_math = false;
};

struct PackArguments {
  std::vector<std::string> inputs;
  std::string output;
  std::vector<std::string> types;  // Each is NAME or PATTERN=NAME.
  // Shell patterns, of the names of tensors.
  std::vector<std::string> kxn;
  std::vector<std::string> nxk;
  std::vector<std::string> skip;
};

// An empty path, here and below, means that no such file is wanted.
struct BenchArguments {
  WorkloadChoice choice;
  bool list_only = false;
  int rounds = 0;
  std::string json;
  std::string html;
};

struct TuneArguments {
  WorkloadChoice choice;
  double seconds = 10;
  std::string output;
};

struct ReportArguments {
  std::string run;
  std::string html;
};

struct CompareArguments {
  std::string before;
  std::string after;
  double least_percent = 5;
};

absl::Status RunMatMul(const Context& context, const MatMulArguments& arguments);
absl::Status RunPack(const Context& context, const PackArguments& arguments);
absl::Status RunInspect(const std::string& path);
absl::Status RunDump(const Context& context, const DumpArguments& arguments);
absl::Status RunBench(const Context& context, const BenchArguments& arguments);
absl::Status RunTune(const Context& context, const TuneArguments& arguments);
absl::Status RunReport(const ReportArguments& arguments);
absl::Status RunCompare(const CompareArguments& arguments);
absl::Status RunInfo(const Context& context);
absl::Status RunCheck(const Context& context, const SelfCheckOptions& options);
absl::Status RunDemo(const Context& context);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_COMMANDS_COMMANDS_H_
