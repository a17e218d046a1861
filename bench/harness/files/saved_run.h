#ifndef KILN_BENCH_HARNESS_FILES_SAVED_RUN_H_
#define KILN_BENCH_HARNESS_FILES_SAVED_RUN_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/harness/files/output_file.h"
#include "kiln/bench/harness/limits.h"
#include "kiln/bench/harness/outcome.h"

namespace kiln::bench {

struct Result {
  std::string name;
  Outcome outcome;
  // Results that differ only in their rows share a series. It is empty where that means nothing.
  std::string series;
  int64_t rows = 0;
};

// All that `kiln bench` or kiln_bench found. docs/frontends/benchmarking.md describes its JSON.
struct SavedRun {
  static constexpr size_t kMostMebibytes = 64;  // Of a file.

  std::string cpu;
  std::string isa;
  int threads = 0;
  std::map<std::string, std::string> notes;  // Versions and other conditions.
  Limits limits;
  std::vector<Result> results;

  // With the conditions filled in.
  static SavedRun Start(const Context& context, const Limits& limits);
  static absl::StatusOr<SavedRun> FromJson(absl::string_view text);
  std::string ToJson() const;
  // A case that failed has a note in place of a result.
  void AddFailure(const std::string& name, const absl::Status& status);
  std::vector<std::string> Failures() const;
  // Such as "AMD EPYC, avx2, 2 threads".
  std::string Conditions() const;
};

extern const FileKind kSavedRunKind;

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_FILES_SAVED_RUN_H_
