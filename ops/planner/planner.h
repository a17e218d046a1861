#ifndef KILN_OPS_PLANNER_PLANNER_H_
#define KILN_OPS_PLANNER_PLANNER_H_

#include "kiln/core/kernel/kernel_family.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/ops/planner/problem.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// Overrides of the planner's choices. Zero leaves a choice to it, and any other value is brought
// within what the problem and the registers allow.
struct Tuning {
  int tile_rows = 0;
  int tile_panels = 0;
  int unroll = 0;
  int prefetch_distance = 0;  // Negative for none.
  int depth_block = 0;
  int chunk_rows = 0;
  int block_rows = 0;
  int block_cols = 0;
  int decode_once = 0;  // Positive to decode narrow weights once a strip, negative for every tile.
  int transpose = 0;    // Positive to run the transposed product, negative for never.
  int across = 0;       // Positive to run the tiles of a chunk row by row, negative strip by strip.
  int tasks = 0;

  friend bool operator==(const Tuning&, const Tuning&) = default;
};

// A pure function. The problem has at least one output.
Schedule ChooseSchedule(const Problem& problem, const KernelFamily& family, const CpuFacts& cpu,
                        Workers workers, const Tuning& tuning = {});

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_PLANNER_H_
