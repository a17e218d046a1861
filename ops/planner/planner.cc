// The planner classifies a problem, and then makes its choices in a fixed order, each from those
// before it:
//
//   1. The regime: one row, a few or many (draft.h).
//   2. How each operand is read: in place, or through scratch (the kind's policy).
//   3. The tile, MR x NR: for a few rows the one that streams best, else the one that computes
//   best.
//   4. The tasks and their regions, and a narrower tile if that evens them out (sharing_out.cc).
//   5. The cache blocks of a region: KC, MC and NC, from the sizes of the caches.
//   6. The microkernel's loop, its prefetching (prefetching.cc), and the order of the tiles.
//
// If the kind allows it, the transposed product is planned too, and runs if it is clearly cheaper.
// Every number is a field of CoreModel.

#include "kiln/ops/planner/planner.h"

#include <algorithm>

#include "kiln/ops/planner/cost_model.h"
#include "kiln/ops/planner/draft.h"
#include "kiln/ops/planner/kind_policy.h"
#include "kiln/ops/planner/prefetching.h"
#include "kiln/ops/planner/sharing_out.h"

namespace kiln {
namespace {

using Decoding = TileKey::Decoding;

int FastestPanels(const Draft& draft, int most) {
  const auto cycles = [&](int panels) {
    return StepCycles(draft, panels, draft.family.max_rows[panels - 1]);
  };
  int best = std::min(draft.family.panels, most);
  for (int panels = 1; panels <= std::min(most, draft.family.most_panels()); ++panels) {
    if (cycles(panels) < draft.core.other_tile_threshold * cycles(best)) best = panels;
  }
  return best;
}

// Each panel is a stream, and memory serves a few streams faster than one, or than many.
int PanelsForStreaming(const Draft& draft) {
  const CoreModel& core = draft.core;
  if (draft.regime == Regime::kOneRow && core.one_row_panels > 0) return core.one_row_panels;
  // One panel of floats has too few sums to hide the latency of their products. On Zen 5, two are
  // up to 12% slower for f32 from memory, and 1.4x to 2x faster from a cache. For a row or two of
  // bytes, two are as fast from memory, and 1.45x as fast from L3.
  const bool few_sums =
      IsFloat(draft.family.b_type) || (draft.problem.kind == ProductKind::kInt8 &&
                                       draft.family.recipe == Recipe::kByteDot && draft.m <= 2);
  const bool one_stream = core.prefers_one_stream && !draft.schedule.columns_outermost &&
                          draft.m <= draft.family.max_rows[0] && !few_sums;
  return FastestPanels(draft, one_stream ? 1 : core.few_rows_panels);
}

// Rows of the LHS that are whole pages apart compete for one set of L1, so a tile should take
// fewer. Not with f16 weights: converting them takes the FMAs' ports, and fewer rows would share
// that cost.
bool LhsRowsAlias(const Draft& draft) {
  return draft.schedule.lhs == Access::kStrided && draft.family.multiplies_f32() &&
         draft.problem.lhs.line_stride % draft.core.aliasing_stride == 0 &&
         draft.schedule.tile.b_stored != DType::kF16;
}

// A second panel hides the latency of a few rows' sums, unless the columns compete for one set of
// L1. A wider tile would have no registers left to transpose in.
int PanelsForTransposing(const Draft& draft) {
  const bool waits = draft.m * kPanelWidth / draft.family.lanes < draft.core.transposing_vectors;
  return waits && draft.problem.rhs.line_stride % draft.core.aliasing_stride != 0 ? 2 : 1;
}

int PanelsForRegime(const Draft& draft) {
  if (draft.streams_rhs_rows)
    return std::max(1, draft.core.streamed_rows_vectors * draft.family.lanes / kPanelWidth);
  if (draft.regime == Regime::kManyRows)
    return std::max(FastestPanels(draft, kMaxTilePanels), LhsRowsAlias(draft) ? 2 : 1);
  return draft.streams_rhs_panels() ? PanelsForStreaming(draft)
                                    : FastestPanels(draft, kMaxTilePanels);
}

// Four vectors hide the latency of one row's sums. Fewer leave room for more rows to share the work
// of expanding.
int64_t PanelsForExpanding(const Draft& draft) {
  const int panels = 4 * draft.family.lanes / kPanelWidth;
  return draft.m <= draft.family.MostExpandingRows(panels) ? panels : std::max(1, panels / 2);
}

int64_t PanelsOfTile(const Draft& draft) {
  if (draft.schedule.tile.expands())
    return std::min(PanelsForExpanding(draft), CeilDiv(draft.n, kPanelWidth));
  const int64_t wanted = draft.schedule.tile.transposes()
                             ? PanelsForTransposing(draft)
                             : TunedOr(draft.tuning.tile_panels, PanelsForRegime(draft));
  return std::min<int64_t>({wanted, draft.family.most_panels(), CeilDiv(draft.n, kPanelWidth)});
}

void SetTile(Draft& draft, int64_t panels) {
  const OperandShape& lhs = draft.problem.lhs;
  Schedule& s = draft.schedule;
  const int64_t max_rows = s.tile.expands()
                               ? draft.family.MostExpandingRows(static_cast<int>(panels))
                               : draft.family.max_rows[panels - 1];
  s.tile.cols = std::min(draft.n, panels * kPanelWidth);
  s.tile.rows =
      draft.lhs_panel_rows() > 1
          ? std::min<int64_t>(draft.lhs_panel_rows(), max_rows)
          : EvenPiece(draft.m, std::min(TunedOr(draft.tuning.tile_rows, max_rows), max_rows), 1);
  // A column-major LHS is copied as it comes, a tile's rows at a time.
  if (s.lhs == Access::kPacking && lhs.form == OperandForm::kStrided && lhs.line_stride == 1 &&
      lhs.depth_stride != 1 && !draft.needs_plain_rows())
    s.lhs_format.width = s.tile.rows;
}

// Tasks have whole tiles, so where each has few, narrower ones may divide more evenly.
void ChooseTileAndTasks(Draft& draft) {
  const int64_t widest = PanelsOfTile(draft);
  const auto cycles = [&](int64_t panels) {
    SetTile(draft, panels);
    return DivideAmongTasks(draft);
  };
  int64_t best = widest;
  double best_cycles = cycles(widest);
  if (best_cycles == 0 || widest == 1 || draft.tuning.tile_panels > 0) return;
  for (int64_t panels = widest - 1; panels > 0; --panels) {
    const double narrower = cycles(panels);
    if (narrower == 0 || narrower >= draft.core.narrower_tile_threshold * best_cycles) continue;
    best = panels;
    best_cycles = narrower;
  }
  cycles(best);
}

void ChooseDecoding(Draft& draft) {
  const KernelFamily& family = draft.family;
  TileKey& tile = draft.schedule.tile;
  if (!tile.CanDecodeOnce() || draft.tuning.decode_once < 0) return;
  if (family.multiplies_f32()) {
    if (draft.tuning.decode_once > 0 ||
        (family.lanes == kPanelWidth &&
         draft.task_rows / tile.rows > draft.core.tiles_worth_widening))
      tile.decoding = Decoding::kFromScratch;
    return;
  }
  // With 512-bit vectors, reading more from L2 costs as much as unpacking nibbles does.
  const bool costly = family.decoded_parts() > 1 || family.lanes < kPanelWidth;
  // More than nibbles take enough of Intel's two 512-bit ports to be worth it, by llvm-mca. On Zen
  // 5 it breaks even from about four times as many tiles.
  const bool intricate =
      tile.quant.has_codebook() || tile.quant.has_block_scales() || tile.quant.shared_words() > 1;
  const int64_t least_tiles = draft.core.tiles_worth_decoding * (costly ? 1 : 4);
  if (draft.tuning.decode_once > 0 ||
      ((costly || intricate) && draft.task_rows > least_tiles * tile.rows))
    tile.decoding = Decoding::kFromScratch;
}

int64_t ChunkLimit(const Draft& draft) {
  const CoreModel& core = draft.core;
  const Schedule& s = draft.schedule;
  const bool tall = GathersRows(s.lhs) ||
                    (s.tile.decoding != Decoding::kEveryTile && !draft.family.multiplies_f32());
  const int64_t bytes =
      draft.ShareOfL2(tall ? core.tall_chunk_share_of_l2 : core.chunk_share_of_l2);
  return std::min(bytes / draft.LhsBytes(draft.sizing_depth()), core.most_chunk_rows);
}

void ChooseCacheBlocks(Draft& draft, const KindPolicy& policy) {
  const Tuning& tuning = draft.tuning;
  Schedule& s = draft.schedule;
  s.depth_block =
      draft.streams_rhs_rows
          ? draft.core.streamed_rows_at_once
          : EvenPiece(draft.k, TunedOr(tuning.depth_block, policy.DepthLimit(draft)), kRunDepth);
  const int64_t lookahead_rows = ChooseLookaheads(draft);
  const int64_t chunk_limit = s.looks_ahead() ? lookahead_rows : ChunkLimit(draft);
  s.chunk_rows =
      EvenPiece(draft.task_rows, TunedOr(tuning.chunk_rows, chunk_limit), draft.row_unit());
  const int64_t row_limit = s.rhs == Access::kPacking ? draft.core.packed_rhs_rows : s.chunk_rows;
  s.block_rows = EvenPiece(draft.task_rows, TunedOr(tuning.block_rows, row_limit), s.chunk_rows);
  const int64_t col_limit =
      s.looks_ahead() ? RoundUp(draft.task_cols, draft.col_unit()) : policy.ColumnLimit(draft);
  s.block_cols =
      EvenPiece(draft.task_cols, TunedOr(tuning.block_cols, col_limit), draft.col_unit());
}

void ChooseOrderOfTiles(Draft& draft, const KindPolicy& policy) {
  TileKey& tile = draft.schedule.tile;
  // Prefetching, decoding and the matrix unit all work a strip at a time.
  const bool can = tile.prefetch_lines == 0 && !draft.schedule.looks_ahead() &&
                   tile.decoding == Decoding::kEveryTile &&
                   draft.family.recipe != Recipe::kTileMatrix && draft.n >= 2 * draft.col_unit();
  tile.across =
      can && (draft.tuning.across == 0 ? policy.RunsAcross(draft) : draft.tuning.across > 0);
}

void Complete(Draft& draft) {
  const KindPolicy& policy = KindPolicy::For(draft);
  TileKey& tile = draft.schedule.tile;
  tile.family = IndexOf(draft.family);
  tile.epilogue = draft.problem.epilogue;
  for (MatrixShape& shape : tile.epilogue.matrices) {
    // Microkernels treat these alike, so they share one.
    if (shape.rows == MatrixShape::Spacing::kAdjacent) shape.rows = MatrixShape::Spacing::kStrided;
  }
  policy.ChooseAccess(draft);
  tile.gathered = GathersRows(draft.schedule.lhs);
  // But they store neighbouring rows of a column-major output together.
  if (draft.problem.output_is_strided() && !tile.gathered)
    tile.epilogue.matrices[0] = draft.problem.epilogue.matrices[0];
  draft.schedule.columns_outermost = draft.problem.batch_shares_rhs &&
                                     draft.regime != Regime::kManyRows &&
                                     draft.streams_rhs_panels();
  ChooseTileAndTasks(draft);
  ChooseDecoding(draft);
  ChooseCacheBlocks(draft, policy);
  CutBlocksForStealing(draft);
  policy.ChooseDepthLoop(draft);
  ChoosePrefetching(draft);
  ChooseOrderOfTiles(draft, policy);
}

}  // namespace

Schedule ChooseSchedule(const Problem& problem, const KernelFamily& family, const CpuFacts& cpu,
                        Workers workers, const Tuning& tuning) {
  const KernelFamily& suited =
      family.ForDepth(problem.depth).ForBlocks(problem.rhs.quant, problem.lhs.lines);
  Draft direct = {problem, suited, cpu, workers, tuning};
  Complete(direct);
  if (tuning.transpose < 0 || !KindPolicy::Of(problem.kind).MayTranspose(problem))
    return direct.schedule;
  // This suits a narrow N or a column-major output.
  const Problem other = problem.Transposed();
  Draft transposed = {other, direct.family, cpu, workers, tuning};
  Complete(transposed);
  transposed.schedule.transposed = true;
  const bool cheaper =
      ProductCycles(transposed) <= direct.core.transposed_threshold * ProductCycles(direct);
  return cheaper || tuning.transpose > 0 ? transposed.schedule : direct.schedule;
}

}  // namespace kiln
