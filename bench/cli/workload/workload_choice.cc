#include "kiln/bench/cli/workload/workload_choice.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "kiln/bench/cli/files/gguf.h"
#include "kiln/bench/cli/files/input_file.h"
#include "kiln/bench/cli/files/shape_list.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/cli/workload/gguf_layers.h"
#include "kiln/bench/cli/workload/model_layers.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

absl::StatusOr<std::vector<Workload>> Collect(const WorkloadChoice& choice,
                                              const Workload& defaults,
                                              std::set<std::string>& notes) {
  std::vector<Workload> all;
  for (const std::string& text : choice.shapes) {
    if (IsGguf(text)) {
      KILN_ASSIGN_OR_RETURN(const auto layers, LayersOfGguf(text, choice.rows, notes));
      all.insert(all.end(), layers.begin(), layers.end());
      if (choice.one_shot || choice.types != WorkloadChoice().types)
        notes.insert(absl::StrCat(text, ": --type and --one-shot do not apply to it"));
      continue;
    }
    Workload workload = defaults;
    KILN_ASSIGN_OR_RETURN(workload.shape, ParseAnyShape(text));
    const auto* product = std::get_if<bench::MatMulShape>(&workload.shape);
    if (product == nullptr || choice.rows.empty()) {
      all.push_back(workload);
      continue;
    }
    for (bench::MatMulShape shape = *product; const int64_t m : choice.rows) {
      shape.m = m;
      KILN_ASSIGN_OR_RETURN(all.emplace_back(defaults).shape, ParseAnyShape(shape.ToString()));
    }
  }
  for (const std::string& suite : choice.suites) {
    KILN_ASSIGN_OR_RETURN(const auto layers, LayersOf(suite, choice.rows, defaults));
    all.insert(all.end(), layers.begin(), layers.end());
  }
  for (const std::string& path : choice.csv_files) {
    std::vector<std::string> ignored;
    const auto read = [&](absl::string_view bytes) -> absl::StatusOr<std::vector<Workload>> {
      KILN_ASSIGN_OR_RETURN(const std::vector<CsvRow> rows, ParseCsv(bytes));
      return ReadShapeList(rows, defaults, ignored);
    };
    KILN_ASSIGN_OR_RETURN(const auto listed, ParseFile(path, /*most_mebibytes=*/1, read));
    all.insert(all.end(), listed.begin(), listed.end());
    if (std::ranges::any_of(listed,
                            [](const Workload& one) { return one.label.starts_with('#'); })) {
      notes.insert(
          absl::StrCat(path, ": a name starts with #. A comment starts with # and a space"));
    }
    if (!choice.rows.empty()) notes.insert(absl::StrCat(path, ": --rows does not apply to it"));
    for (const std::string& column : ignored) {
      notes.insert(absl::StrCat(path, ": ignoring the column ", Quote(column)));
    }
  }
  return all;
}

// The library knows at which depth 8-bit sums could overflow, so it is asked about a single one.
absl::Status CheckDepth(const Context& context, const Workload& workload) {
  if (IsFloat(workload.type.w)) return absl::OkStatus();
  const auto* conv = std::get_if<bench::ConvShape>(&workload.shape);
  const int64_t k =
      conv != nullptr ? conv->depth() : std::get<bench::MatMulShape>(workload.shape).k;
  KILN_ASSIGN_OR_RETURN(
      const NullOperands sum,
      NullOperandsOf({.shape = bench::MatMulShape{1, 1, k}, .type = workload.type}));
  return DescribeMatMul(context, sum.a, sum.w, sum.c, workload.type.options()).status();
}

}  // namespace

absl::StatusOr<std::vector<Workload>> ChosenWorkloads(const Context& context,
                                                      const WorkloadChoice& choice) {
  std::vector<Workload> distinct;
  std::set<std::string> names;
  std::set<std::string> notes;
  for (const std::string& type : choice.types) {
    Workload defaults = {.cold = choice.cold, .one_shot = choice.one_shot};
    KILN_ASSIGN_OR_RETURN(defaults.type, bench::ParseProductType(type));
    KILN_ASSIGN_OR_RETURN(std::vector<Workload> workloads, Collect(choice, defaults, notes));
    for (Workload& workload : workloads) {
      if (choice.fast_math && !workload.AllowFastMath()) notes.insert(kFastMathNote);
      KILN_RETURN_IF_ERROR(About(workload.Name(), workload.Validate()));
      KILN_RETURN_IF_ERROR(About(workload.Name(), CheckDepth(context, workload)));
      if (workload.cold && !workload.CanBeCold()) {
        workload.cold = false;
        notes.insert(absl::StrCat("cases with fewer than ", bench::kFewestColdWeights,
                                  " weights are timed hot"));
      }
      if (!std::holds_alternative<bench::MatMulShape>(workload.shape)) {
        const std::string kind =
            std::holds_alternative<bench::ConvShape>(workload.shape) ? "convolutions" : "attention";
        if (choice.one_shot) notes.insert("--one-shot does not apply to " + kind);
        if (!choice.rows.empty()) notes.insert("--rows does not apply to " + kind);
      }
      if (names.insert(workload.Name()).second) distinct.push_back(workload);
    }
  }
  for (const std::string& note : notes) Note(note);
  if (!distinct.empty()) return distinct;
  return absl::InvalidArgumentError(
      "give a shape, such as 128x3072x768, a GGUF file, or --suite or --csv");
}

}  // namespace kiln::cli
