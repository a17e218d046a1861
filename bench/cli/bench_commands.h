#ifndef KILN_BENCH_CLI_BENCH_COMMANDS_H_
#define KILN_BENCH_CLI_BENCH_COMMANDS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/bench/cli/workload.h"
#include "kiln/ops/context.h"

namespace kiln::cli {

// Where a run goes besides stdout. An empty path is nowhere.
struct ReportFiles {
  std::string json;
  std::string html;
};

struct BenchArguments {
  std::vector<std::string> shapes;
  std::vector<std::string> suites;
  std::vector<std::string> lists;  // CSV files.
  std::vector<std::string> types = {"f32"};
  std::vector<int64_t> rows;
  bool cold = false;
  bool one_shot = false;
  bool list_only = false;
  int rounds = 0;
  ReportFiles files;
};

struct CompareArguments {
  std::string before;
  std::string after;
  double least_percent = 5;
};

struct TuneArguments {
  BenchArguments cases;
  double seconds = 10;
  std::string output;
};

// Each once, and all valid, so that no mistake shows only after minutes.
absl::StatusOr<std::vector<Workload>> Workloads(const BenchArguments& arguments);

absl::Status RunTune(const Context& context, const TuneArguments& arguments);
absl::Status RunBench(const Context& context, const BenchArguments& arguments);
absl::Status RunReport(const std::string& saved_run, const ReportFiles& files);
absl::Status RunCompare(const CompareArguments& arguments);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_BENCH_COMMANDS_H_
