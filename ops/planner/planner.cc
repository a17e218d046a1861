#include "kiln/ops/planner/planner.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "kiln/core/base/arithmetic.h"

namespace kiln {
namespace {

using Spacing = MatrixShape::Spacing;

// The size of `parts` equal pieces, in whole units, with as few pieces as keeps them under `limit`.
int64_t EvenPiece(int64_t total, int64_t limit, int64_t unit) {
  const int64_t units = std::max<int64_t>(1, CeilDiv(total, unit));
  return CeilDiv(units, CeilDiv(units, std::max<int64_t>(1, limit / unit))) * unit;
}

int64_t Or(int64_t tuned, int64_t planned) { return tuned > 0 ? tuned : planned; }

Problem Transposed(Problem problem) {
  std::swap(problem.left, problem.right);
  for (MatrixShape& shape : problem.epilogue.matrices) std::swap(shape.rows, shape.columns);
  return problem;
}

// Plans one orientation of a problem, and estimates its cost in cycles.
class Planner {
 public:
  Planner(const Problem& problem, const KernelFamily& family, const CpuFacts& cpu, int threads,
          const Tuning& tuning)
      : problem_(problem),
        tuning_(tuning),
        family_(family),
        cpu_(cpu),
        m_(problem.left.lines),
        n_(problem.right.lines),
        k_(problem.depth) {
    s_.tile.family = IndexOf(family_);
    ChooseAccess();
    ChooseTile();
    ChooseDecoding();
    ChooseBlocks();
    ChooseTasks(threads);
    CompleteKey();
    s_.staged_bytes = problem.staged.panel_bytes *
                      (StagesByColumns() ? s_.block_cols / kPanelWidth : problem.staged.panels);
  }

  const Schedule& schedule() const { return s_; }

  double Cycles() const {
    const double outputs = static_cast<double>(m_) * static_cast<double>(n_);
    const bool scattered = problem_.epilogue.matrices[0].columns == Spacing::kStrided;
    return Steps() * TileCycles(s_.tile.panels(), s_.tile.rows) + (scattered ? 2 * outputs : 0) +
           FetchCycles(problem_.left, s_.left) + FetchCycles(problem_.right, s_.right);
  }

 private:
  bool Quantizes() const {
    return IsBlockKind(problem_.kind) || (IsFloat(problem_.left.dtype) && !IsFloat(family_.a_type));
  }
  // Matrix instructions load whole rows, and quantising packers take one row's scale at a time.
  bool NeedsPlainRows() const { return family_.recipe == Recipe::kTileMatrix || Quantizes(); }
  bool StagesByColumns() const { return problem_.staged.pixels > 0 && problem_.staged.panels == 0; }
  double Steps() const { return static_cast<double>(k_) / family_.depth_group(); }
  // Of one column of B as the kernel reads it.
  int64_t WeightBytes(int64_t depth) const {
    return s_.tile.blocks.empty() ? depth * BytesOf(s_.right_format.dtype)
                                  : s_.tile.BytesOfB(depth) / kPanelWidth;
  }
  int64_t ActivationBytes(int64_t depth) const {
    return s_.tile.blocks.empty() ? depth * BytesOf(family_.a_type)
                                  : s_.tile.activations().RowBytes(depth);
  }

  bool WeightsFitCache() const {
    return static_cast<double>(n_) * static_cast<double>(WeightBytes(k_)) <=
           static_cast<double>(cpu_.l2_bytes) / 2;
  }

  // To bring a whole side into scratch once, or to read it against the grain.
  double FetchCycles(const SideShape& side, Access access) const {
    const double elements = static_cast<double>(side.lines) * static_cast<double>(k_);
    if (access == Access::kGathered) return side.depth_stride == 1 ? 0 : 2 * elements;
    if (by_columns_ && &side == &problem_.right) return elements / 8;
    if (access != Access::kScratch) return 0;
    if (!side.blocks.empty()) return &side == &problem_.right ? elements / 4 : 4 * elements;
    if (side.kind == InputKind::kPacked) return 2 * elements;
    return side.kind == InputKind::kVirtual || side.line_stride == 1 || side.depth_stride == 1
               ? elements / 6
               : elements;
  }

  // For one step of every tile. A core does two FMAs of latency four, or two loads, a cycle, and
  // brings about 24 bytes a cycle from L2.
  double TileCycles(int panels, int max_rows) const {
    const auto strip = [&](int64_t cols) {
      const auto vectors = static_cast<double>(CeilDiv(cols, family_.lanes));
      const auto tiles = static_cast<double>(CeilDiv(m_, max_rows));
      const double rows = static_cast<double>(m_) / tiles;
      const double loads = (rows + vectors) / 2;
      return cols == 0
                 ? 0
                 : tiles *
                       (std::max({rows * vectors / 2, loads, 4.0, vectors * family_.lanes / 6}) +
                        loads / 8);
    };
    const int64_t cols = int64_t{panels} * kPanelWidth;
    const int64_t full_strips = n_ / cols;
    return static_cast<double>(full_strips) * strip(cols) + strip(n_ % cols);
  }

  bool ReadsPanelsOf(const SideShape::Panels& have, const PanelFormat& want) const {
    return have.width != 0 && have.dtype == want.dtype && have.depth_group == want.depth_group &&
           have.order == want.order && have.shift == want.shift && (have.sums || !want.sums) &&
           have.depth_multiple % std::max(want.depth_multiple, 1) == 0;
  }

  void ChooseAccess() {
    const SideShape& a = problem_.left;
    const SideShape& b = problem_.right;
    const int max_rows = family_.max_rows[family_.panels - 1];
    s_.left_format = family_.FormatOfA(Quantizes() ? DType::kI8 : a.dtype, 1);
    s_.left_format.sums = problem_.needs_left_sums;
    s_.right_format = FormatOfWeights(problem_.kind, b.dtype);
    s_.right_format.sums = problem_.needs_right_sums;

    // Across a large stride, a side is worth reading in place only if little of it is read twice.
    const auto is_small = [&](const SideShape& side) {
      return std::abs(side.depth_stride) * k_ * 4 <= cpu_.l1_bytes * 4;
    };
    s_.left = s_.right = Access::kScratch;
    if (IsBlockKind(problem_.kind)) {
      s_.right = Access::kPanels;
      s_.tile.blocks = b.blocks;
      return;
    }
    // Gathered rows may start at any depth, even in the middle of a bf16 pair.
    if (problem_.kind == ProductKind::kF32 && b.panels.width == kPanelWidth && !a.has_locator &&
        IsFloat(b.dtype) && ReadsPanelsOf(b.panels, FormatOfFloatWeights(b.dtype))) {
      s_.right_format = FormatOfFloatWeights(b.dtype);
      s_.tile.b_stored = b.dtype;
    }
    if (a.kind == InputKind::kPacked && !problem_.needs_left_sums &&
        ReadsPanelsOf(a.panels, s_.left_format) && (a.panels.width == 1 || !NeedsPlainRows()))
      s_.left = Access::kPanels;
    if (problem_.kind == ProductKind::kDepthwiseF32) {
      s_.left = Access::kGathered;
      s_.tile.a_stored = a.dtype;
    } else if (a.dtype == family_.a_type && s_.left_format.PaddedDepth(k_) == k_ &&
               !problem_.needs_left_sums) {
      if (a.has_locator && family_.multiplies_f32()) s_.left = Access::kGathered;
      if (a.kind == InputKind::kStrided &&
          (a.depth_stride == 1 ||
           (family_.multiplies_f32() && (is_small(a) || n_ <= family_.panels * kPanelWidth)))) {
        s_.left = Access::kInPlace;
      }
    }
    if (b.kind == InputKind::kPacked && b.panels.width == kPanelWidth &&
        ReadsPanelsOf(b.panels, s_.right_format)) {
      s_.right = Access::kPanels;
    }
    if (b.kind == InputKind::kStrided && family_.multiplies_f32() && b.dtype == DType::kF32 &&
        (b.line_stride == 1 || n_ == 1) &&
        (is_small(b) || problem_.kind == ProductKind::kDepthwiseF32 || m_ <= 2 * max_rows)) {
      s_.right = Access::kInPlace;
      streams_rows_ = !is_small(b) && n_ >= 256 && s_.left != Access::kGathered;
    } else if (b.kind == InputKind::kStrided && problem_.kind == ProductKind::kF32 &&
               b.dtype == DType::kF32 && b.depth_stride == 1 && m_ < family_.max_rows[0] &&
               s_.left != Access::kGathered && family_.recipe != Recipe::kCompiledIn) {
      s_.right = Access::kInPlace;
      by_columns_ = true;
    }
  }

  void ChooseTile() {
    // Each panel is a stream, and memory serves a few streams faster than one, or than many.
    int most_panels = kMaxTilePanels;
    const bool streams = s_.right == Access::kPanels && !WeightsFitCache() && m_ <= 32;
    if (streams) {
      // One panel of 16-bit floats has too few sums to hide the latency of their FMAs.
      const bool one = cpu_.prefers_one_stream && m_ <= family_.max_rows[0] &&
                       s_.tile.b_stored == DType::kF32 && problem_.kind != ProductKind::kFastBF16;
      most_panels = one ? 1 : 2;
    }
    int best = std::min(family_.panels, most_panels);
    for (int panels = 1; panels <= most_panels && family_.max_rows[panels - 1] != 0; ++panels) {
      if (TileCycles(panels, family_.max_rows[panels - 1]) <
          0.97 * TileCycles(best, family_.max_rows[best - 1]))
        best = panels;
    }
    if (streams && m_ == 1 && !cpu_.prefers_one_stream) best = 4;
    // Rows of A that are whole pages apart compete for one set of L1, so a tile takes fewer.
    // Not with f16 weights: converting them takes the FMAs' ports, and fewer rows share that cost.
    if (s_.left == Access::kInPlace && problem_.left.line_stride % 1024 == 0 && m_ > 32 &&
        family_.multiplies_f32() && s_.tile.b_stored != DType::kF16)
      best = std::max(best, 2);
    if (streams_rows_) best = std::max(1, family_.lanes / 8);
    const int64_t widest = by_columns_ || StagesByColumns()
                               ? 1
                               : std::ranges::find(family_.max_rows, 0) - family_.max_rows.begin();
    best = static_cast<int>(
        std::min({Or(tuning_.tile_panels, best), widest, CeilDiv(n_, kPanelWidth)}));
    const int max_rows = family_.max_rows[best - 1];
    s_.tile.cols = static_cast<uint8_t>(std::min<int64_t>(n_, int64_t{best} * kPanelWidth));
    s_.tile.rows = static_cast<uint8_t>(
        EvenPiece(m_, std::min<int64_t>(Or(tuning_.tile_rows, max_rows), max_rows), 1));
    if (s_.left == Access::kPanels && problem_.left.panels.width > 1) {
      s_.tile.rows = static_cast<uint8_t>(std::min<int>(problem_.left.panels.width, max_rows));
    }
    // A source that runs across its rows is copied as it comes, a tile's rows at a time.
    if (s_.left == Access::kScratch && problem_.left.kind == InputKind::kStrided &&
        problem_.left.line_stride == 1 && problem_.left.depth_stride != 1 && !NeedsPlainRows()) {
      s_.left_format.width = s_.tile.rows;
    }
  }

  void ChooseDecoding() {
    const TileKey& tile = s_.tile;
    const bool widens = family_.decoded_parts() > 1;
    const bool narrow = widens || (!tile.blocks.empty() && tile.blocks.bits < 8);
    // A wider tile may have no register left to point at the scratch.
    if (!narrow || family_.recipe == Recipe::kCompiledIn || tile.panels() > family_.panels ||
        tile.rows + tile.panels() > (tile.blocks.span_blocks > 1 ? 9 : 10) ||
        tuning_.decode_once < 0)
      return;
    // With 512-bit vectors, reading more from L2 costs as much as unpacking nibbles does.
    if (tuning_.decode_once > 0 || (m_ > 4 * int64_t{tile.rows} && (widens || family_.lanes < 16)))
      s_.tile.decoding = TileKey::Decoding::kFromScratch;
  }

  // Blocks and chunks start at a tile of rows, and at a panel if the left side has them.
  int64_t RowUnit() const {
    return s_.left == Access::kPanels && problem_.left.panels.width > 1 ? problem_.left.panels.width
                                                                        : s_.tile.rows;
  }
  int64_t ColUnit() const { return int64_t{s_.tile.panels()} * kPanelWidth; }

  void ChooseBlocks() {
    const int64_t l2 = cpu_.l2_bytes;
    const bool one_tile = m_ <= s_.tile.rows;
    // A strip of B, and the next, share L2 with a chunk of A.
    int64_t depth_limit = std::min<int64_t>(
        l2 / 8 / (ColUnit() * WeightBytes(kRunDepth)) * kRunDepth, 4096 / BytesOf(family_.a_type));
    if (IsBlockKind(problem_.kind)) depth_limit = 4096;
    if (one_tile && (s_.right == Access::kPanels || by_columns_) && s_.left != Access::kGathered)
      depth_limit = 16384;
    if (s_.right == Access::kScratch)
      depth_limit = std::min<int64_t>(depth_limit, 512 * family_.depth_group());
    // With few rows to share its cost, packing matters, and is fastest along long rows of the
    // source.
    const bool wide = s_.right == Access::kScratch && problem_.right.line_stride == 1 && m_ <= 256;
    if (wide) depth_limit = kRunDepth;
    s_.depth_block = EvenPiece(k_, Or(tuning_.depth_block, depth_limit), kRunDepth);
    // Rows of B that come from memory are read a few at a time, from end to end.
    if (streams_rows_) s_.depth_block = 8;
    const int64_t depth = std::max<int64_t>(64, std::min(k_, s_.depth_block));

    // Gathered rows are an image's patches, which overlap. Decoding is paid once a chunk.
    const bool tall =
        s_.left == Access::kGathered || s_.tile.decoding != TileKey::Decoding::kEveryTile;
    const int64_t chunk_bytes = tall ? l2 * 9 / 4 : l2 * 3 / 8;
    const int64_t chunk_limit =
        std::max(std::min<int64_t>(chunk_bytes / ActivationBytes(depth), 512),
                 StagesByColumns() ? problem_.staged.pixels * 2 / 3 : 0);
    s_.chunk_rows = EvenPiece(m_, Or(tuning_.chunk_rows, chunk_limit), RowUnit());
    s_.block_rows = s_.chunk_rows;
    int64_t col_limit = 512;
    if (s_.right == Access::kScratch) {
      // Packing B is paid once a block, so the block is tall.
      s_.block_rows = EvenPiece(m_, 2048, s_.chunk_rows);
      col_limit = l2 * (wide ? 3 : (m_ > 512 ? 8 : 1)) / 4 / WeightBytes(depth);
    }
    // Packing A is paid once a block too.
    if (s_.left == Access::kScratch) col_limit = std::max<int64_t>(col_limit, m_ > 64 ? 1024 : 0);
    // Without a second block of depth, a wide block needs no more scratch.
    if ((m_ <= 16 || (Quantizes() && k_ <= s_.depth_block)) && s_.right != Access::kScratch)
      col_limit = 4096;
    if (problem_.kind == ProductKind::kDepthwiseF32) col_limit = 2048;
    if (StagesByColumns()) col_limit = l2 / 4 / problem_.staged.panel_bytes * kPanelWidth;
    s_.block_rows = EvenPiece(m_, Or(tuning_.block_rows, s_.block_rows), s_.chunk_rows);
    s_.block_cols = EvenPiece(n_, Or(tuning_.block_cols, col_limit), ColUnit());
  }

  void ChooseTasks(int threads) {
    // Waking a thread costs about as much as this many cycles of work.
    constexpr double kCyclesPerTask = 6000;
    const auto batch = static_cast<double>(problem_.batch);
    const double work = batch * (Cycles() + static_cast<double>(m_) * static_cast<double>(n_) / 4);
    s_.tasks = static_cast<int>(std::clamp<double>(work / kCyclesPerTask, 1, threads));
    if (tuning_.tasks > 0) s_.tasks = std::min(tuning_.tasks, threads);
    if (s_.tasks == 1) return;

    // Cut further until the tasks' shares are nearly even. A cut makes each block fetch the other
    // side again, so it goes where that costs least. One between columns also costs for each row of
    // C, since a core's prefetcher runs on into the cache lines that another is writing.
    constexpr double kSharedRowCycles = 200;
    const double left_cost = FetchCycles(problem_.left, s_.left) +
                             static_cast<double>(m_) * (Steps() / 16 + kSharedRowCycles);
    const double right_cost =
        FetchCycles(problem_.right, s_.right) + static_cast<double>(n_) * Steps() / 8;
    const int64_t row_units = CeilDiv(m_, RowUnit());
    const int64_t col_units = CeilDiv(n_, ColUnit());
    int64_t row_blocks = CeilDiv(m_, s_.block_rows);
    int64_t col_blocks = CeilDiv(n_, s_.block_cols);
    const auto estimate = [&](int64_t rows, int64_t cols) {
      const auto blocks = static_cast<double>(CeilDiv(problem_.batch * rows * cols, s_.tasks));
      const double row_share =
          static_cast<double>(CeilDiv(row_units, rows)) / static_cast<double>(row_units);
      const double col_share =
          static_cast<double>(CeilDiv(col_units, cols)) / static_cast<double>(col_units);
      return blocks * (work / batch * row_share * col_share + left_cost * row_share +
                       right_cost * col_share);
    };
    const int64_t first_rows = row_blocks;
    const int64_t first_cols = col_blocks;
    for (int64_t rows = first_rows; rows <= std::min(row_units, first_rows + s_.tasks); ++rows) {
      for (int64_t cols = first_cols;
           cols <= std::min(col_units, first_cols + 2 * s_.tasks / (rows - first_rows + 1));
           ++cols) {
        if (estimate(rows, cols) < 0.99 * estimate(row_blocks, col_blocks)) {
          row_blocks = rows;
          col_blocks = cols;
        }
      }
    }
    s_.block_rows = CeilDiv(row_units, row_blocks) * RowUnit();
    s_.block_cols = CeilDiv(col_units, col_blocks) * ColUnit();
    s_.chunk_rows = EvenPiece(s_.block_rows, s_.chunk_rows, RowUnit());
    s_.tasks = static_cast<int>(std::min<int64_t>(
        s_.tasks, problem_.batch * CeilDiv(m_, s_.block_rows) * CeilDiv(n_, s_.block_cols)));
  }

  void CompleteKey() {
    TileKey& key = s_.tile;
    const SideShape& a = problem_.left;
    const int step_bytes = family_.a_step_bytes();
    key.epilogue = problem_.epilogue;
    for (MatrixShape& shape : key.epilogue.matrices) {
      if (shape.rows == Spacing::kAdjacent)
        shape.rows = Spacing::kStrided;  // Kernels treat them alike.
    }

    key.gathered = s_.left == Access::kGathered;
    if (s_.left == Access::kInPlace || key.gathered) {
      if (a.depth_stride == 1)
        key.a_step_bytes = static_cast<int16_t>(step_bytes);
      else if (a.line_stride == 1 && !key.gathered)
        key.a_row_bytes = static_cast<int16_t>(step_bytes);
    } else {
      const int width = s_.left == Access::kPanels ? a.panels.width : s_.left_format.width;
      key.a_step_bytes = static_cast<int16_t>(width * step_bytes);
      if (width > 1) key.a_row_bytes = static_cast<int16_t>(step_bytes);
    }
    key.b_padded = s_.right != Access::kInPlace;
    (key.b_padded ? key.b_step_bytes : key.b_panel_bytes) =
        static_cast<int16_t>(kPanelWidth * BytesOf(key.b_stored));
    if (by_columns_) key.b_step_bytes = sizeof(float);

    // k is baked where every segment has the same.
    const int64_t segment =
        std::min<int64_t>({k_, family_.multiplies_f32() ? kRunDepth : k_, s_.depth_block});
    key.segmented = k_ > segment || family_.recipe == Recipe::kTileMatrix;
    if (!key.gathered && key.blocks.empty() && k_ > 0 && k_ % segment == 0 &&
        segment <= kRunDepth * family_.depth_group())
      key.steps = static_cast<int16_t>(CeilDiv(segment, family_.depth_group()));
    else
      key.segmented = true;
    key.unroll = static_cast<uint8_t>(Or(std::min(tuning_.unroll / 2 * 2, 16),
                                         key.rows * key.cols / family_.lanes <= 12 ? 8 : 4));
    if (by_columns_) key.unroll = kCacheLineBytes / sizeof(float);
    if (problem_.kind == ProductKind::kDepthwiseF32) BakeDepthwiseSteps();
    if (!key.blocks.empty()) key.unroll = key.blocks.block_depth / family_.depth_group();
    ChoosePrefetch();
    ChooseOrderOfTiles();
  }

  // Going down a strip reuses B. Going across follows C's rows, and takes fewer calls if M is
  // small.
  void ChooseOrderOfTiles() {
    TileKey& key = s_.tile;
    if (key.prefetch_lines > 0 || key.decoding != TileKey::Decoding::kEveryTile ||
        family_.recipe == Recipe::kTileMatrix || n_ < 2 * ColUnit() || tuning_.across < 0)
      return;
    const bool depthwise = problem_.kind == ProductKind::kDepthwiseF32 && n_ >= 4 * ColUnit();
    key.across = tuning_.across > 0 || m_ <= key.rows || streams_rows_ || depthwise ||
                 (k_ <= 16 && n_ > 128);
  }

  // A segment is only one row of the filter, so the loop would cost as much as the arithmetic.
  void BakeDepthwiseSteps() {
    TileKey& key = s_.tile;
    key.unroll = k_ % 3 == 0 ? 3 : (k_ % 5 == 0 ? 5 : 1);
    const auto baked = [](const SideShape& side) {
      const bool fits = side.depth_stride > 1 && side.depth_stride < 8192;
      return static_cast<int16_t>(fits ? side.depth_stride * BytesOf(side.dtype)
                                       : TileKey::kAtRunTime);
    };
    key.a_step_bytes = baked(problem_.left);
    if (s_.right == Access::kInPlace) key.b_step_bytes = baked(problem_.right);
  }

  void ChoosePrefetch() {
    TileKey& key = s_.tile;
    const int64_t tiles = CeilDiv(std::min(m_, s_.chunk_rows), key.rows);
    const bool in_cache = s_.right == Access::kScratch || WeightsFitCache();
    if (tuning_.prefetch_distance < 0 || in_cache || s_.right == Access::kInPlace) return;
    const int64_t turn_bytes = key.BytesOfB(key.unroll * family_.depth_group());
    // A tile that mostly waits for memory is best served by the core's own prefetcher. A busier one
    // has to fetch the next strip while it computes.
    const bool waits = m_ == 1 ? key.panels() > 2
                               : m_ == 2 && family_.multiplies_f32() && key.b_stored == DType::kF32;
    if (tiles == 1 && cpu_.prefers_one_stream) s_.prefetch_distance = 8192 / key.panels();
    if (waits && !cpu_.prefers_one_stream) s_.prefetch_distance = 256;
    if (tiles == 1) s_.prefetch_distance = Or(tuning_.prefetch_distance, s_.prefetch_distance);
    if (tiles <= 2 && s_.prefetch_distance == 0 && !cpu_.prefers_one_stream)
      key.prefetch_streams = 2;
    key.prefetch_lines =
        static_cast<uint8_t>(CeilDiv(turn_bytes, tiles * key.prefetch_streams * kCacheLineBytes));
  }

  const Problem& problem_;
  const Tuning& tuning_;
  const KernelFamily& family_;
  const CpuFacts& cpu_;
  const int64_t m_;
  const int64_t n_;
  const int64_t k_;
  bool streams_rows_ = false;
  bool by_columns_ = false;
  Schedule s_;
};

}  // namespace

Schedule Plan(const Problem& problem, const KernelFamily& family, const CpuFacts& cpu, int threads,
              const Tuning& tuning) {
  // Matrix instructions would read past the end of bf16 panels. The next row has vector ones.
  if (problem.kind == ProductKind::kFastBF16 && family.recipe == Recipe::kTileMatrix &&
      problem.depth % 32 != 0)
    return Plan(problem, KernelFamilies()[IndexOf(family) + 1], cpu, threads, tuning);
  const Planner direct(problem, family, cpu, threads, tuning);
  // The transposed product has the same bits, and suits a narrow N or a column-major output.
  if (problem.kind != ProductKind::kF32 || tuning.transpose < 0 || problem.staged.pixels > 0)
    return direct.schedule();
  const Problem other = Transposed(problem);
  const Planner transposed(other, family, cpu, threads, tuning);
  if (tuning.transpose == 0 && transposed.Cycles() > 0.8 * direct.Cycles())
    return direct.schedule();
  Schedule schedule = transposed.schedule();
  schedule.transposed = true;
  return schedule;
}

}  // namespace kiln
