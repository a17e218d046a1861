#ifndef KILN_OPS_TUNING_TUNING_FILE_H_
#define KILN_OPS_TUNING_TUNING_FILE_H_

// The text of tunings, and the file that keeps them, as docs/guide/tuning.md gives it.

#include <array>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "kiln/ops/planner/planner.h"

namespace kiln {

struct Knob {
  const char* name;
  int Tuning::* field;
  std::array<int, 12> values;  // Those worth trying. Zero, the planner's choice, fills the rest.
};

// In the order of the search, which starts with what matters most.
inline constexpr auto kKnobs = std::to_array<Knob>({
    {"tile_panels", &Tuning::tile_panels, {1, 2, 3, 4, 6, 8}},
    {"transpose", &Tuning::transpose, {-1, 1}},
    {"across", &Tuning::across, {-1, 1}},
    {"decode_once", &Tuning::decode_once, {-1, 1}},
    {"tasks", &Tuning::tasks, {1, 2, 4, 8, 16, 32, 64, 128, 4096}},
    {"prefetch_distance", &Tuning::prefetch_distance, {-1, 512, 1024, 2048, 4096, 8192, 16384}},
    {"depth_block", &Tuning::depth_block, {256, 512, 1024, 2048, 4096, 16384}},
    {"tile_rows", &Tuning::tile_rows, {1, 2, 3, 4, 5, 6, 8, 10, 12, 16}},
    {"unroll", &Tuning::unroll, {2, 4, 8, 16}},
    {"block_cols", &Tuning::block_cols, {64, 128, 256, 512, 1024, 2048, 8192}},
    {"chunk_rows", &Tuning::chunk_rows, {16, 32, 64, 128, 256, 512}},
    {"block_rows", &Tuning::block_rows, {64, 128, 256, 512, 2048}},
});

// Such as "tile_rows=6 unroll=8", or "default".
std::string TuningText(const Tuning& tuning);

struct TuningEntry {
  Tuning tuning;
  std::string remark;
};
using TuningsByProblem = std::map<std::string, TuningEntry>;
using TuningsByCpu = std::map<std::string, TuningsByProblem>;

// This CPU's model, as the file names it.
std::string TuningCpuName();

absl::StatusOr<TuningsByCpu> ReadTuningFile(const std::string& path);
// Adds entries for this CPU to a file, which need not exist, and keeps all others. Processes that
// do so at once take turns. With no entries it only checks that it could. A descriptor or a
// device gets just these entries, as a whole file.
absl::Status MergeIntoTuningFile(const std::string& path, const TuningsByProblem& entries);

}  // namespace kiln

#endif  // KILN_OPS_TUNING_TUNING_FILE_H_
