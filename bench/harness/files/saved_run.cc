#include "kiln/bench/harness/files/saved_run.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/harness/files/json_error.h"

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& from) {
    if (from) to = *from;
  }
  static void from_json(const json& from, std::optional<T>& to) {
    if (!from.is_null()) to = from.get<T>();
  }
};

namespace kiln::bench {

NLOHMANN_JSON_SERIALIZE_ENUM(Arithmetic, {{Arithmetic::kF32, "f32"},
                                          {Arithmetic::kInt8, "int8"},
                                          {Arithmetic::kNarrowInt, "narrow"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Limits, operations_per_second, dram_bytes_per_second)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Quartiles, low, median, high)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Standing, name, implementation, apart, seconds, ratio)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outcome, fastest, rival, operations, bytes, arithmetic, cold,
                                   share_of_limit, bound_by_memory, disturbed, rounds, figures)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, name, outcome, series, rows)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SavedRun, cpu, isa, threads, notes, limits, results)

namespace {

constexpr const char* kFormat = "kiln-bench-1";
constexpr const char* kFailed = "FAILED: ";

}  // namespace

SavedRun SavedRun::Start(const Context& context, const Limits& limits) {
  const ContextInfo info = context.info();
  SavedRun run = {info.cpu, IsaName(info.isa), info.threads, {{"kiln", Version()}}, limits};
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"),
               run.notes["huge pages"] = "unavailable");
  if (const char* file = std::getenv("KILN_TUNING"); file != nullptr && *file != '\0') {
    run.notes["tuning"] = file;
  }
  return run;
}

absl::StatusOr<SavedRun> SavedRun::FromJson(absl::string_view text) try {
  const nlohmann::json json = nlohmann::json::parse(text.begin(), text.end());
  if (!json.contains("format") || json["format"] != kFormat) {
    return absl::InvalidArgumentError(
        absl::StrCat("not a saved run: its \"format\" is not \"", kFormat, "\""));
  }
  SavedRun run = json.get<SavedRun>();
  for (size_t i = 0; i < run.results.size(); ++i) {
    const std::vector<Standing>& standings = run.results[i].outcome.fastest;
    const auto [low, median, high] = standings.empty() ? Quartiles{} : standings[0].seconds;
    if (0 < low && low <= median && median <= high) continue;
    return absl::InvalidArgumentError(absl::StrCat("result ", i + 1, " has no valid times"));
  }
  return run;
} catch (const nlohmann::json::exception& error) {
  return JsonError("a saved run", error);
}

const FileKind kSavedRunKind = {"a saved run", [](absl::string_view contents) {
                                  return contents.size() <= SavedRun::kMostMebibytes << 20 &&
                                         SavedRun::FromJson(contents).ok();
                                }};

void SavedRun::AddFailure(const std::string& name, const absl::Status& status) {
  notes[name] = absl::StrCat(kFailed, status.message());
}

std::vector<std::string> SavedRun::Failures() const {
  std::vector<std::string> failures;
  for (const auto& [name, note] : notes) {
    if (absl::StartsWith(note, kFailed)) failures.push_back(absl::StrCat(name, ": ", note));
  }
  return failures;
}

std::string SavedRun::ToJson() const {
  nlohmann::json json = *this;
  json["format"] = kFormat;
  return json.dump(1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string SavedRun::Conditions() const {
  return absl::StrFormat("%s, %s, %d thread%s", cpu, isa, threads, threads == 1 ? "" : "s");
}

}  // namespace kiln::bench
