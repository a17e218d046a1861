#include "kiln/ops/tuning/tuning_file.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/atomic_file.h"
#include "kiln/core/platform/mappable_file.h"
#include "kiln/core/platform/output_place.h"

namespace kiln {
namespace {

constexpr int kFileVersion = 1;
constexpr int64_t kLargestFile = 16 << 20;
constexpr int kLargestValue = 1 << 20;

using Words = absl::Span<const absl::string_view>;

absl::Status Unexpected(absl::string_view expected, absl::string_view found) {
  return absl::DataLossError(StringPrintf("expected %s, but found \"%s\".", expected,
                                          absl::CHexEscape(found.substr(0, 80))));
}

absl::Status ParseVersion(Words words) {
  int version = 0;
  if (words.size() != 2 || words[0] != "kiln-tuning" || !absl::SimpleAtoi(words[1], &version) ||
      version < 1)
    return Unexpected("\"kiln-tuning 1\"", absl::StrJoin(words, " "));
  if (version <= kFileVersion) return absl::OkStatus();
  return absl::UnimplementedError(StringPrintf(
      "version %d needs a newer Kiln, since this one reads %d.", version, kFileVersion));
}

absl::StatusOr<Tuning> ParseChoice(Words words) {
  Tuning tuning;
  if (words.size() == 1 && words[0] == "default") return tuning;
  for (const absl::string_view word : words) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(word, absl::MaxSplits('=', 1));
    const auto* knob =
        std::ranges::find_if(kKnobs, [&](const Knob& known) { return known.name == parts.first; });
    if (knob == kKnobs.end()) return Unexpected("a setting such as tile_rows=6", word);
    int& value = tuning.*knob->field;
    if (!absl::SimpleAtoi(parts.second, &value) || value < -1 || value > kLargestValue)
      return Unexpected(absl::StrCat("a value from -1 to ", kLargestValue), word);
  }
  return tuning;
}

absl::Status ParseEntry(Words words, absl::string_view remark, TuningsByProblem& entries) {
  constexpr std::array<absl::string_view, 7> kStarts = {"", "", "a=", "w=", "c=", "threads=", "->"};
  if (words.size() <= kStarts.size() ||
      !std::equal(kStarts.begin(), kStarts.end(), words.begin(),
                  [](auto start, auto word) { return absl::StartsWith(word, start); })) {
    return Unexpected("FAMILY MxNxK a=... w=... c=... threads=N -> SETTINGS",
                      absl::StrJoin(words, " "));
  }
  KILN_ASSIGN_OR_RETURN(const Tuning tuning, ParseChoice(words.subspan(kStarts.size())));
  entries[absl::StrJoin(words.first(kStarts.size() - 1), " ")] = {
      tuning, std::string(absl::StripAsciiWhitespace(remark))};
  return absl::OkStatus();
}

// A file of nothing but comments loads as empty. It may not be a tuning file at all, so with
// `to_replace` it is refused.
absl::StatusOr<TuningsByCpu> ParseTunings(const std::string& path, absl::string_view text,
                                          bool to_replace) {
  TuningsByCpu all;
  TuningsByProblem* section = nullptr;
  bool has_version = false;
  int number = 0;
  const std::string plain =
      absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\uFEFF", ""}, {"\u00A0", " "}});
  for (const absl::string_view line : absl::StrSplit(plain, '\n')) {
    ++number;
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(line, absl::MaxSplits('#', 1));
    const std::vector<absl::string_view> words =
        absl::StrSplit(parts.first, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (words.empty()) continue;
    absl::Status status;
    if (std::ranges::any_of(line, [](char c) { return absl::ascii_iscntrl(c) && c != '\t'; })) {
      status = Unexpected("text without control codes", line);
    } else if (!std::exchange(has_version, true) || words[0] == "kiln-tuning") {
      status = ParseVersion(words);  // It comes again where files were joined.
    } else if (words[0] == "cpu" && words.size() > 1) {
      section = &all[absl::StrJoin(Words(words).subspan(1), " ")];
    } else {
      status = section != nullptr ? ParseEntry(words, parts.second, *section)
                                  : Unexpected("\"cpu MODEL\"", line);
    }
    if (!status.ok())
      return absl::Status(status.code(),
                          absl::StrCat(path, ", line ", number, ": ", status.message()));
  }
  if (to_replace && !has_version && !absl::StripAsciiWhitespace(plain).empty())
    return absl::DataLossError(path + " is no tuning file: it lacks the line \"kiln-tuning 1\".");
  return all;
}

std::string TextOfFile(const TuningsByCpu& all) {
  std::string text = absl::StrCat("kiln-tuning ", kFileVersion, "\n");
  for (const auto& [cpu, entries] : all) {
    absl::StrAppend(&text, "\ncpu ", cpu, "\n");
    for (const auto& [problem, entry] : entries) {
      absl::StrAppend(&text, problem, " -> ", TuningText(entry.tuning),
                      entry.remark.empty() ? "" : "  # ", entry.remark, "\n");
    }
  }
  return text;
}

absl::StatusOr<TuningsByCpu> ReadTunings(const std::string& path, bool to_replace) {
  KILN_ASSIGN_OR_RETURN(const MappableFile file, MappableFile::Open(path));
  if (file.size() > kLargestFile)
    return absl::InvalidArgumentError(path + " is over 16 MiB, so it is no tuning file.");
  std::string text(file.size(), '\0');
  KILN_RETURN_IF_ERROR(file.Read(0, {reinterpret_cast<std::byte*>(text.data()), text.size()}));
  return ParseTunings(path, text, to_replace);
}

}  // namespace

std::string TuningText(const Tuning& tuning) {
  std::string text;
  for (const Knob& knob : kKnobs) {
    if (tuning.*knob.field != 0)
      absl::StrAppend(&text, text.empty() ? "" : " ", knob.name, "=", tuning.*knob.field);
  }
  return text.empty() ? "default" : text;
}

std::string TuningCpuName() {
  // Virtual machines often name only the brand, and then the caches tell its models apart.
  const CpuFacts& cpu = HostCpu();
  const std::string name =
      StringPrintf("%s, L1 %d KiB, L2 %d KiB", cpu.name, cpu.l1_bytes >> 10, cpu.l2_bytes >> 10);
  return absl::StrJoin(absl::StrSplit(name, absl::ByAnyChar(" \t#"), absl::SkipEmpty()), " ");
}

absl::StatusOr<TuningsByCpu> ReadTuningFile(const std::string& path) {
  return ReadTunings(path, /*to_replace=*/false);
}

absl::Status MergeIntoTuningFile(const std::string& path, const TuningsByProblem& entries) {
  const auto named = [&](const absl::Status& status) {
    return absl::Status(status.code(), absl::StrCat("Cannot write ", path, ": ", status.message()));
  };
  const absl::StatusOr<OutputPlace> place = OutputPlace::Find(path);
  if (!place.ok()) return named(place.status());
  const OutputLock lock(*place);

  absl::StatusOr<TuningsByCpu> all =
      place->is_file() ? ReadTunings(path, /*to_replace=*/true) : TuningsByCpu();
  if (absl::IsNotFound(all.status())) all = TuningsByCpu();
  KILN_RETURN_IF_ERROR(all.status());
  for (const auto& [problem, entry] : entries) (*all)[TuningCpuName()][problem] = entry;
  AtomicFile file;
  absl::Status status = file.Open(path);
  status.Update(file.Write(TextOfFile(*all)));
  if (!entries.empty()) status.Update(file.Commit());
  return named(status);
}

}  // namespace kiln
