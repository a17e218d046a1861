#include "kiln/ops/tuning/tuning_table.h"

#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/platform/process.h"
#include "kiln/ops/tuning/tuning_file.h"

namespace kiln {
namespace {

constexpr size_t kMostRecorded = 4096;

// For changing any table. A fork waits for it, so that the child finds it free and the tables
// whole.
std::mutex tables_mutex;

[[gnu::constructor]] void HoldTablesAcrossForks() {
  const auto unlock = [] { tables_mutex.unlock(); };
  CallAroundForks([] { tables_mutex.lock(); }, unlock, unlock);
}

template <size_t kSize, typename... Arguments>
std::array<char, kSize> Printed(const absl::FormatSpec<Arguments...>& format,
                                const Arguments&... arguments) {
  std::array<char, kSize> text = {};
  absl::SNPrintF(text.data(), kSize, format, arguments...);
  return text;
}

std::array<char, 64> OperandName(const OperandShape& operand, int64_t depth) {
  const char* type = DTypeName(operand.dtype);
  switch (operand.form) {
    case OperandForm::kStrided:
      return Printed<64>("%s/%d,%d", type, operand.line_stride, operand.depth_stride);
    case OperandForm::kPanels:
      return Printed<64>("%s/panels,%d", type, operand.panels.width);
    case OperandForm::kQuantizedWeights:
      return Printed<64>("%s", BlocksName(operand.quant).data());
    case OperandForm::kQuantizedRows:  // They share the tuning of the row-major floats.
      return Printed<64>("f32/%d,1", operand.lines > 1 ? depth : 0);
    case OperandForm::kVirtual:
    case OperandForm::kLocated:
    case OperandForm::kStagedImage:
      break;
  }
  return Printed<64>("%s/virtual,%d", type, operand.depth_stride);
}

}  // namespace

std::array<char, 32> BlocksName(const QuantLayout& blocks) {
  for (const WeightType type : WeightTypes()) {
    if (HasGgmlBlocks(type) && QuantLayoutOf({type}) == blocks)
      return Printed<32>("%s", WeightTypeName(type));
  }
  return Printed<32>("nbits%d/%d%s", blocks.bits, blocks.span_depth(),
                     blocks.has_offset() ? ",offset" : "");
}

std::array<char, 320> TuningKey(const Problem& problem, const KernelFamily& family, int threads) {
  return Printed<320>("%s %s%dx%dx%d a=%s w=%s c=%s threads=%d", family.name,
                      problem.batch > 1 ? Printed<24>("%dx", problem.batch).data() : "",
                      problem.lhs.lines, problem.rhs.lines, problem.depth,
                      OperandName(problem.lhs, problem.depth).data(),
                      OperandName(problem.rhs, problem.depth).data(),
                      problem.output_is_strided() ? "strided" : "rows", threads);
}

absl::Status TuningTable::Load(const std::string& path) {
  KILN_ASSIGN_OR_RETURN(const TuningsByCpu all, ReadTuningFile(path));
  for (const auto& [cpu, entries] : all) {
    if (cpu != TuningCpuName()) {
      absl::StrAppend(&ignored_, " Ignored ", entries.size(), " for another CPU (", cpu, ").");
      continue;
    }
    for (const auto& [key, entry] : entries) Add(key, entry.tuning);
  }
  newest_loaded_ = newest_;
  return absl::OkStatus();
}

const TuningTable::Entry* TuningTable::Search(const Entry* newest, const Problem& problem,
                                              const KernelFamily& family, int threads) {
  if (newest == nullptr) return nullptr;
  const auto text = TuningKey(problem, family, threads);
  const absl::string_view key = text.data();
  while (newest != nullptr && newest->key != key) newest = newest->older;
  return newest;
}

Tuning TuningTable::Find(const Problem& problem, const KernelFamily& family, int threads,
                         bool only_loaded) {
  if (trial_) {
    trial_->planned = problem;
    return trial_->tuning;
  }
  const Entry* entry =
      Search(only_loaded ? newest_loaded_ : newest_.load(), problem, family, threads);
  return entry != nullptr ? entry->tuning : Tuning();
}

std::string TuningTable::Describe(const Problem& problem, const KernelFamily& family, int threads,
                                  bool only_loaded) const {
  if (newest_ == nullptr && ignored_.empty()) return "";
  const Entry* entry =
      Search(only_loaded ? newest_loaded_ : newest_.load(), problem, family, threads);
  return absl::StrCat(
      " Tuning: ", entry != nullptr ? TuningText(entry->tuning) : "none for this problem", ".",
      ignored_);
}

void TuningTable::Add(const std::string& key, const Tuning& tuning) {
  const std::lock_guard lock(tables_mutex);
  newest_ = &entries_.emplace_back(Entry{key, tuning, newest_});
}

void TuningTable::Record(const TuningProblem& problem) {
  const std::string name = problem.ToString();
  const std::lock_guard lock(tables_mutex);
  if (recording_ && recorded_.size() < kMostRecorded) recorded_.try_emplace(name, problem);
}

std::vector<TuningProblem> TuningTable::StopRecording() {
  const std::lock_guard lock(tables_mutex);
  recording_ = false;
  std::vector<TuningProblem> problems;
  problems.reserve(recorded_.size());
  for (const auto& [name, problem] : recorded_) problems.push_back(problem);
  recorded_.clear();
  return problems;
}

}  // namespace kiln
