// A microkernel prefetches between its products, in up to three ways:
//
//   The RHS      The next strip of packed weights, or their next lines for a tile that only waits.
//   Lookaheads   Where the weights stay in cache and the rows are many, as in a pointwise
//                convolution, it is the LHS, the output and a residual that come from afar. A strip
//                crosses them at a stride that the core's own prefetcher does not follow. So chunks
//                are short, and each fetches the next one's rows in order.
//   The output   Failing that, a tile asks for its own part of a residual and of the output.

#include "kiln/ops/planner/prefetching.h"

#include <algorithm>
#include <array>
#include <span>

#include "kiln/ops/planner/cost_model.h"

namespace kiln {
namespace {

// The shallowest product whose depth loop has a whole turn, however far that is unrolled.
constexpr int64_t kLeastLookaheadDepth = 16;

bool HasRowsOfItsOwn(const MatrixShape& shape) {
  return shape.rows_differ() && shape.columns == MatrixShape::Spacing::kAdjacent;
}

// In bytes ahead of the tile itself. Zero if it should fetch the next strip instead.
int64_t PrefetchDistance(const Draft& draft, int64_t tiles) {
  const CoreModel& core = draft.core;
  const TileKey& tile = draft.schedule.tile;
  if (tiles == 1 && draft.tuning.prefetch_distance > 0) return draft.tuning.prefetch_distance;
  if (tiles == 1 && core.lone_tile_prefetch > 0) return core.lone_tile_prefetch / tile.panels();
  const bool waits =
      draft.regime == Regime::kOneRow
          ? tile.panels() > core.few_rows_panels
          : draft.m == 2 && draft.family.multiplies_f32() && tile.b_stored == DType::kF32;
  const bool fetches_strips = draft.task_cols / tile.cols >= core.least_fetched_strips &&
                              tile.cols * draft.RhsBytes(draft.sizing_depth()) <=
                                  draft.ShareOfL2(core.fetched_strip_share_of_l2);
  return waits && !fetches_strips ? core.waiting_tile_prefetch : 0;
}

bool PrefetchesRhs(const Draft& draft) {
  // Weights that would fit in L2 are not there either, if a model's other layers have run since.
  const bool may_start_cold =
      draft.regime == Regime::kManyRows && draft.m <= draft.core.cold_rhs_rows &&
      draft.rhs_is_prepacked() &&
      Real(draft.n) * Real(draft.RhsBytes(draft.k)) > Real(draft.cpu.l1_bytes);
  return draft.streams_rhs_panels() || may_start_cold;
}

// The tiles of a strip share the work of prefetching as many bytes as the strip has.
void PrefetchRhs(Draft& draft) {
  Schedule& s = draft.schedule;
  const int64_t tiles = CeilDiv(std::min(draft.task_rows, s.chunk_rows), s.tile.rows);
  s.prefetch_distance = PrefetchDistance(draft, tiles);
  if (tiles <= 2 && s.prefetch_distance == 0)
    s.tile.prefetch_streams = draft.core.next_strip_streams;
  const int64_t turn_bytes = s.tile.BytesOfB(s.tile.unroll * draft.family.depth_group());
  s.tile.prefetch_lines = CeilDiv(turn_bytes, tiles * s.tile.prefetch_streams * kCacheLineBytes);
}

void SpreadLookaheads(Draft& draft) {
  Schedule& s = draft.schedule;
  const int64_t turns = draft.k / s.tile.unroll * CeilDiv(draft.task_cols, s.tile.cols);
  for (int i = 0; i < kMaxLookaheads; ++i) {
    s.tile.lookahead_lines[i] = static_cast<int16_t>(
        CeilDiv(s.lookaheads[i].row_bytes * s.tile.rows, turns * kCacheLineBytes));
  }
}

// A store that misses the cache waits in a queue, but a load of the residual stalls a short tile.
void PrefetchOutput(Draft& draft) {
  const CoreModel& core = draft.core;
  TileKey& tile = draft.schedule.tile;
  const auto matrices = std::span(tile.epilogue.matrices).first(tile.epilogue.matrix_count);
  tile.prefetches_output =
      draft.regime == Regime::kManyRows && draft.family.multiplies_f32() &&
      draft.k <= std::min(core.output_prefetch_depth, draft.schedule.depth_block) &&
      4 * Real(draft.m) * Real(draft.n) > Real(draft.ShareOfL2(core.cached_output_share_of_l2)) &&
      std::ranges::count_if(matrices, HasRowsOfItsOwn) > 1;
}

}  // namespace

int64_t ChooseLookaheads(Draft& draft) {
  const CoreModel& core = draft.core;
  Schedule& s = draft.schedule;
  // Short chunks would decode each strip, or fetch it from afar, too often.
  if (draft.tuning.prefetch_distance < 0 || !draft.family.multiplies_f32() ||
      s.tile.decoding != TileKey::Decoding::kEveryTile || s.rhs != Access::kPanels ||
      PrefetchesRhs(draft) || draft.k < kLeastLookaheadDepth || draft.k > s.depth_block ||
      draft.task_rows < 2 * core.least_lookahead_rows)
    return 0;

  std::array<Schedule::Lookahead, kMaxLookaheads> lookaheads{};
  int count = 0;
  int64_t all_row_bytes = 0;
  const auto add_if_large = [&](int matrix, int64_t row_bytes) {
    const bool is_large =
        Real(draft.m) * Real(row_bytes) > Real(draft.ShareOfL2(core.distant_rows_share_of_l2));
    if (!is_large || count == kMaxLookaheads) return;
    lookaheads[count++] = {matrix, row_bytes};
    all_row_bytes += row_bytes;
  };
  const OperandShape& lhs = draft.problem.lhs;
  if (s.lhs == Access::kStrided && lhs.depth_stride == 1 && lhs.line_stride == draft.k)
    add_if_large(Schedule::Lookahead::kLhs, draft.LhsBytes(draft.k));
  for (int i = 0; i < s.tile.epilogue.matrix_count && draft.task_cols == draft.n; ++i) {
    const MatrixShape& shape = s.tile.epilogue.matrices[i];
    if (HasRowsOfItsOwn(shape)) add_if_large(i, draft.n * BytesOf(shape.dtype));
  }
  if (count == 0) return 0;
  const int64_t rows = draft.ShareOfL2(core.lookahead_share_of_l2) / all_row_bytes;
  if (2 * rows < core.least_lookahead_rows) return 0;
  s.lookaheads = lookaheads;
  return std::clamp(rows, core.least_lookahead_rows, core.most_chunk_rows);
}

void ChoosePrefetching(Draft& draft) {
  if (draft.tuning.prefetch_distance >= 0 && PrefetchesRhs(draft)) PrefetchRhs(draft);
  if (draft.schedule.looks_ahead())
    SpreadLookaheads(draft);
  else
    PrefetchOutput(draft);
}

}  // namespace kiln
