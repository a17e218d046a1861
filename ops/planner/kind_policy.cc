#include "kiln/ops/planner/kind_policy.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace kiln {
namespace {

using BLayout = TileKey::BLayout;

// Reads each operand from its panels if the family can, and else packs it.
void UsePanelsOrPack(Draft& draft, DType lhs_values, const PanelFormat& rhs_format) {
  const Problem& problem = draft.problem;
  Schedule& s = draft.schedule;
  s.lhs_format = draft.family.FormatOfA(lhs_values, 1);
  s.lhs_format.sums = problem.needs_lhs_sums;
  s.rhs_format = rhs_format;
  s.rhs_format.sums = problem.needs_rhs_sums;
  const bool lhs_panels = problem.lhs.panels.Serve(s.lhs_format) && !problem.needs_lhs_sums;
  const bool rhs_panels =
      problem.rhs.panels.Serve(s.rhs_format) && problem.rhs.panels.width == kPanelWidth;
  s.lhs = lhs_panels ? Access::kPanels : Access::kPacking;
  s.rhs = rhs_panels ? Access::kPanels : Access::kPacking;
}

Access GatheringOf(const OperandShape& lhs) {
  return lhs.form == OperandForm::kStagedImage ? Access::kStaging : Access::kGathered;
}

bool IsPlain(const OperandShape& operand, DType type) {
  return operand.form == OperandForm::kStrided && operand.dtype == type;
}

// Whether the RHS is f32 whose rows a tile can load as vectors.
bool HasContiguousRows(const Draft& draft) {
  const OperandShape& rhs = draft.problem.rhs;
  return IsPlain(rhs, DType::kF32) && (rhs.line_stride == 1 || draft.n == 1);
}

void ReadRhsInPlace(Draft& draft, BLayout layout) {
  draft.schedule.rhs = Access::kStrided;
  draft.schedule.tile.b_layout = layout;
}

// Of f32, from its first depth to its last.
int64_t SpanBytes(const Draft& draft, const OperandShape& operand) {
  return std::abs(operand.depth_stride) * draft.k * BytesOf(DType::kF32);
}

// Across a large stride, an operand is worth reading in place only if little of it is read twice.
bool IsCompact(const Draft& draft, const OperandShape& operand) {
  return SpanBytes(draft, operand) <= draft.cpu.l1_bytes * draft.core.in_place_span_in_l1s;
}

// Whether all its depths fall in a few sets of the caches.
bool Aliases(const Draft& draft, const OperandShape& operand) {
  return operand.depth_stride % (draft.core.aliasing_stride / 2) == 0;
}

// Each step of an f32 microkernel takes one value of each row, so it can follow any strides.
class F32Policy final : public KindPolicy {
 public:
  void ChooseAccess(Draft& draft) const override {
    const OperandShape& lhs = draft.problem.lhs;
    const OperandShape& rhs = draft.problem.rhs;
    // Gathered rows may start at any depth, even in the middle of a bf16 pair.
    const bool widens = IsFloat(rhs.dtype) && rhs.panels.width == kPanelWidth &&
                        rhs.panels.Serve(FormatOfFloatWeights(rhs.dtype)) && !lhs.has_locator();
    draft.schedule.tile.b_stored = widens ? rhs.dtype : DType::kF32;
    UsePanelsOrPack(draft, lhs.dtype, FormatOfFloatWeights(draft.schedule.tile.b_stored));
    ChooseLhsInPlace(draft);
    ChooseRhsInPlace(draft);
    if (draft.problem.dots) ReadRhsInPlace(draft, BLayout::kDots);
  }

  bool MayTranspose(const Problem& problem) const override {
    return problem.lhs.form != OperandForm::kStagedImage && !problem.dots;
  }

 private:
  static void ChooseLhsInPlace(Draft& draft) {
    const OperandShape& lhs = draft.problem.lhs;
    if (lhs.has_locator() && lhs.dtype == DType::kF32) draft.schedule.lhs = GatheringOf(lhs);
    const bool one_strip = draft.n <= draft.family.panels * kPanelWidth;
    if (IsPlain(lhs, DType::kF32) && (lhs.depth_stride == 1 || IsCompact(draft, lhs) || one_strip))
      draft.schedule.lhs = Access::kStrided;
  }

  static void ChooseRhsInPlace(Draft& draft) {
    const OperandShape& rhs = draft.problem.rhs;
    const KernelFamily& family = draft.family;
    const bool gathers = GathersRows(draft.schedule.lhs);
    const bool few_tiles =
        draft.m <= draft.core.in_place_rhs_tiles * family.max_rows[family.panels - 1];
    const bool cached = SpanBytes(draft, rhs) <= draft.ShareOfL2(draft.core.in_place_share_of_l2);
    const bool few_rereads = cached &&
                             draft.m <= draft.core.in_place_rows_per_panel * family.panels &&
                             !Aliases(draft, rhs);
    if (HasContiguousRows(draft) && !draft.problem.dots &&
        (IsCompact(draft, rhs) || few_tiles || few_rereads)) {
      ReadRhsInPlace(draft, BLayout::kRows);
      // Many rows' sums cost more to put away every few steps than a cached RHS does to wait for.
      const bool waits = few_rereads || (cached && draft.m > family.max_rows[0]);
      draft.streams_rhs_rows = !IsCompact(draft, rhs) && !waits &&
                               draft.n >= draft.core.streamed_rows_least_cols && !gathers;
    } else if (IsPlain(rhs, DType::kF32) && rhs.depth_stride == 1 && draft.m < family.max_rows[0] &&
               !gathers && family.recipe != Recipe::kCompiledIn) {
      ReadRhsInPlace(draft, BLayout::kColumns);
    }
  }
};

// For int8 and bf16 dot products, whose steps take several adjacent values of each row.
class DotProductPolicy final : public KindPolicy {
 public:
  void ChooseAccess(Draft& draft) const override {
    const Problem& problem = draft.problem;
    const OperandShape& lhs = problem.lhs;
    Schedule& s = draft.schedule;
    UsePanelsOrPack(draft, draft.quantizes_lhs() ? DType::kI8 : lhs.dtype,
                    FormatOfWeights(problem.kind, problem.rhs.dtype));
    if (s.lhs == Access::kPanels && lhs.panels.width > 1 && draft.needs_plain_rows())
      s.lhs = Access::kPacking;
    if (IsPlain(lhs, draft.family.a_type) && lhs.depth_stride == 1 && !problem.needs_lhs_sums &&
        s.lhs_format.PaddedDepth(draft.k) == draft.k)
      s.lhs = Access::kStrided;
    if (lhs.serves_bytes && lhs.dtype == DType::kU8 && draft.family.a_type == DType::kU8 &&
        !problem.needs_lhs_sums && !draft.needs_plain_rows())
      s.lhs = Access::kGathered;
  }
};

// Block-quantised weights are always prepacked, and a depth block is whole spans of them.
class QuantizedPolicy final : public KindPolicy {
 public:
  void ChooseAccess(Draft& draft) const override {
    Schedule& s = draft.schedule;
    const bool in_place =
        draft.problem.lhs.form == OperandForm::kQuantizedRows && !UsesTiles(draft);
    s.lhs = in_place ? Access::kQuantizedRows : Access::kQuantizing;
    s.rhs = Access::kQuantizedWeights;
    s.tile.b_layout = BLayout::kQuantized;
    s.tile.quant = draft.problem.rhs.quant;
  }

  int64_t DepthLimit(const Draft& draft) const override {
    if (UsesTiles(draft)) return kMostTileDepth;
    return draft.task_rows <= draft.schedule.tile.rows ? draft.core.lone_tile_depth
                                                       : draft.core.quantized_depth;
  }

  void ChooseDepthLoop(Draft& draft) const override {
    TileKey& tile = draft.schedule.tile;
    tile.a_step_bytes = static_cast<int16_t>(draft.family.a_step_bytes());
    tile.b_step_bytes = kPanelStepBytes;
    tile.segmented = tile.suspends = true;
    tile.unroll = QuantizedUnroll(tile.quant);
    int64_t& depth_block = draft.schedule.depth_block;
    if (UsesTiles(draft)) FixRowDistance(draft);
    if (depth_block < draft.k) depth_block = RoundUp(depth_block, tile.quant.span_depth());
    if (RepaysDecodingEarly(draft)) tile.decoding = TileKey::Decoding::kFromScratch;
  }

 private:
  // A chunk of A and a decoded strip then stay in L2.
  static constexpr int64_t kMostTileDepth = 4096;
  // The distance between longer rows would not fit the key.
  static constexpr int64_t kMostSharedTileDepth = 16384;

  static bool UsesTiles(const Draft& draft) { return draft.family.recipe == Recipe::kTileMatrix; }

  // AMX has too many rows for a pointer to each. Few distances are used, so that keys stay few, and
  // each is an odd number of cache lines.
  static void FixRowDistance(Draft& draft) {
    Schedule& s = draft.schedule;
    s.depth_block = std::min(s.depth_block, kMostTileDepth);
    if (draft.k > kMostSharedTileDepth) s.shared_lhs = false;
    const int64_t held = s.shared_lhs ? draft.k : s.depth_block;
    const auto depth = std::bit_ceil<uint64_t>(std::max<int64_t>(held, kLongestSpan));
    const int64_t bytes = s.tile.BytesOfA(static_cast<int64_t>(depth)) +
                          int64_t{kBlocksAhead} * s.tile.activations().block_bytes();
    s.tile.a_row_bytes =
        static_cast<int16_t>((CeilDiv(bytes, kCacheLineBytes) | 1) * kCacheLineBytes);
  }

  // Codes that come in pieces, or through a codebook, are worth decoding once for only two tiles of
  // rows. Measured on Zen 5 with AVX2, at 8 to 24 rows: 1.03x to 1.3x. With AVX-512 it loses.
  static bool RepaysDecodingEarly(const Draft& draft) {
    const TileKey& tile = draft.schedule.tile;
    // The families with matrix instructions are chosen only where it does.
    if (UsesTiles(draft) || draft.family.recipe == Recipe::kByteMatrix)
      return draft.tuning.decode_once == 0;
    return (tile.quant.has_codebook() || tile.quant.shared_words() > 1) && draft.m > tile.rows &&
           draft.family.lanes < kPanelWidth && draft.tuning.decode_once == 0 &&
           tile.CanDecodeOnce();
  }
};

constexpr F32Policy kF32Policy;
constexpr DotProductPolicy kDotProductPolicy;
constexpr QuantizedPolicy kQuantizedPolicy;

// Whether the RHS is packed from a row-major source, and few rows share the cost of that.
bool PacksWide(const Draft& draft) {
  return draft.schedule.rhs == Access::kPacking && draft.problem.rhs.line_stride == 1 &&
         draft.m <= draft.core.wide_packing_rows;
}

// The distances between a tile's rows and steps, where they are the same in every call.
void FixDistances(Draft& draft) {
  const OperandShape& lhs = draft.problem.lhs;
  Schedule& s = draft.schedule;
  TileKey& tile = s.tile;
  const auto step_bytes = static_cast<int16_t>(draft.family.a_step_bytes());
  if (s.lhs == Access::kPanels || s.lhs == Access::kPacking) {
    const int width = s.lhs == Access::kPanels ? lhs.panels.width : s.lhs_format.width;
    tile.a_step_bytes = static_cast<int16_t>(width * step_bytes);
    if (width > 1) tile.a_row_bytes = step_bytes;
  } else if (lhs.depth_stride == 1) {
    tile.a_step_bytes = step_bytes;
    // Short rows that lie end to end are k apart, which is a constant already.
    if (draft.family.multiplies_f32() && s.lhs == Access::kStrided && lhs.line_stride == draft.k &&
        draft.k <= draft.core.baked_row_depth && !tile.expands())
      tile.a_row_bytes = static_cast<int16_t>(draft.k * step_bytes);
  } else if (lhs.line_stride == 1 && !tile.gathered) {
    tile.a_row_bytes = step_bytes;
    if (lhs.depth_stride == tile.rows)
      tile.a_step_bytes = static_cast<int16_t>(tile.rows * step_bytes);
  }
  const auto panel_row_bytes = static_cast<int16_t>(kPanelWidth * BytesOf(tile.b_stored));
  (tile.b_layout == BLayout::kPanels ? tile.b_step_bytes : tile.b_panel_bytes) = panel_row_bytes;
  if (tile.transposes()) tile.b_step_bytes = sizeof(float);
  if (tile.b_layout == BLayout::kRows && draft.problem.rhs.depth_stride == tile.cols)
    tile.b_step_bytes = static_cast<int16_t>(tile.cols * sizeof(float));
}

// A few rows of floats times prepacked integer weights, which the microkernel expands itself.
class ExpandingPolicy final : public KindPolicy {
 public:
  static bool Serves(const Draft& draft) {
    const OperandShape& lhs = draft.problem.lhs;
    const OperandShape& rhs = draft.problem.rhs;
    PanelFormat bytes = FormatOfWeights(ProductKind::kInt8, rhs.dtype);
    bytes.sums = false;
    const bool integers = rhs.form == OperandForm::kQuantizedWeights ||
                          (rhs.panels.width == kPanelWidth && rhs.panels.Serve(bytes));
    return draft.problem.kind == ProductKind::kF32 && integers && draft.k > 0 &&
           !lhs.has_locator() && lhs.form != OperandForm::kPanels &&
           draft.m <= (draft.family.lanes == kPanelWidth ? kMostRowsWith512Bits : kMostRows);
  }

  void ChooseAccess(Draft& draft) const override {
    const OperandShape& rhs = draft.problem.rhs;
    Schedule& s = draft.schedule;
    kF32Policy.ChooseAccess(draft);
    s.rhs = Access::kQuantizedWeights;
    s.tile.b_layout = BLayout::kExpanded;
    s.tile.quant = rhs.quant;
    if (rhs.quant.empty()) s.tile.b_stored = rhs.panels.shift != 0 ? DType::kU8 : DType::kI8;
  }

  int64_t DepthLimit(const Draft& draft) const override { return draft.core.lone_tile_depth; }

  void ChooseDepthLoop(Draft& draft) const override {
    TileKey& tile = draft.schedule.tile;
    FixDistances(draft);
    tile.b_panel_bytes = TileKey::kAtRunTime;
    tile.b_step_bytes = kPanelStepBytes;
    tile.segmented = true;
    tile.unroll = ExpandedUnroll(tile.quant);
    int64_t& depth_block = draft.schedule.depth_block;
    if (depth_block < draft.k) depth_block = RoundUp(depth_block, tile.quant.span_depth());
  }

 private:
  // Each tile expands the weights again. Past this many rows, expanding them into scratch is
  // faster. From the speeds of both at 20 rows on Zen 5. The latter uses at most 256 bits.
  static constexpr int kMostRows = 24;
  static constexpr int kMostRowsWith512Bits = 56;
};

constexpr ExpandingPolicy kExpandingPolicy;

}  // namespace

const KindPolicy& KindPolicy::For(const Draft& draft) {
  return ExpandingPolicy::Serves(draft) ? kExpandingPolicy : Of(draft.problem.kind);
}

const KindPolicy& KindPolicy::Of(ProductKind kind) {
  switch (kind) {
    case ProductKind::kInt8:
    case ProductKind::kFastBF16:
      return kDotProductPolicy;
    case ProductKind::kNarrowBlocks:
    case ProductKind::kByteBlocks:
      return kQuantizedPolicy;
    case ProductKind::kF32:
      break;
  }
  return kF32Policy;
}

int64_t KindPolicy::DepthLimit(const Draft& draft) const {
  const CoreModel& core = draft.core;
  const Schedule& s = draft.schedule;
  if (PacksWide(draft)) return kRunDepth;
  const bool reads_rhs_once = draft.m <= s.tile.rows && !GathersRows(s.lhs) &&
                              (s.rhs == Access::kPanels || s.tile.transposes());
  if (reads_rhs_once) return core.lone_tile_depth;
  const int64_t strip_runs =
      draft.ShareOfL2(core.strip_share_of_l2) / (draft.col_unit() * draft.RhsBytes(kRunDepth));
  const int64_t limit =
      std::min(strip_runs * kRunDepth, core.most_lhs_row_bytes / BytesOf(draft.family.a_type));
  if (s.rhs != Access::kPacking) return limit;
  return std::min(limit, core.packed_rhs_steps * draft.family.depth_group());
}

int64_t KindPolicy::ColumnLimit(const Draft& draft) const {
  const CoreModel& core = draft.core;
  const Schedule& s = draft.schedule;
  const int64_t least = Converts(s.lhs) && !s.shared_lhs && draft.m > core.converted_lhs_rows
                            ? core.converted_lhs_cols
                            : 0;
  if (s.columns_outermost)
    return draft.ShareOfL2(core.shared_rhs_share_of_l2) /
           std::max<int64_t>(1, draft.RhsBytes(draft.k));
  if (s.rhs != Access::kPacking) {
    const bool cheap_sums = draft.m <= core.cheap_sums_rows || draft.k <= core.shallow_depth ||
                            (draft.quantizes_lhs() && draft.k <= s.depth_block);
    return cheap_sums ? core.cheap_sums_cols : std::max(least, core.usual_cols);
  }
  double share =
      draft.m > core.tall_rows ? core.tall_packed_rhs_share_of_l2 : core.packed_rhs_share_of_l2;
  if (PacksWide(draft)) share = core.wide_packed_rhs_share_of_l2;
  return std::max(least, draft.ShareOfL2(share) / draft.RhsBytes(draft.sizing_depth()));
}

void KindPolicy::ChooseDepthLoop(Draft& draft) const {
  const KernelFamily& family = draft.family;
  const CoreModel& core = draft.core;
  TileKey& tile = draft.schedule.tile;
  FixDistances(draft);

  // The depth of a segment is a constant if all have the same, and it is short.
  const int64_t run = TraitsOf(family.kind).order == SumOrder::kRuns ? kRunDepth : draft.k;
  const int64_t segment = std::min({draft.k, run, draft.schedule.depth_block});
  const bool equal_segments = !tile.gathered && draft.k > 0 && draft.k % segment == 0 &&
                              segment <= kRunDepth * family.depth_group();
  if (equal_segments) tile.steps = static_cast<int16_t>(CeilDiv(segment, family.depth_group()));
  tile.segmented = !equal_segments || draft.k > segment || family.recipe == Recipe::kTileMatrix;
  tile.suspends = draft.schedule.depth_block < kRunDepth;

  constexpr int kMostUnroll = 16;
  const bool small_tile = tile.rows * tile.cols / family.lanes <= core.small_tile_vectors;
  // An even number, since two steps of bf16 weights share a word.
  tile.unroll = TunedOr(std::min(draft.tuning.unroll / 2 * 2, kMostUnroll),
                        small_tile ? core.small_tile_unroll : core.large_tile_unroll);
  // A turn uses up a cache line of each column.
  if (tile.transposes()) tile.unroll = kCacheLineBytes / sizeof(float);
}

// Going down a strip reuses the RHS. Going across follows C's rows, and takes fewer calls.
bool KindPolicy::RunsAcross(const Draft& draft) const {
  const bool output_is_cached =
      draft.m <= draft.cpu.l2_bytes / 16 / draft.n && draft.m > draft.core.few_rows;
  return draft.m <= draft.schedule.tile.rows || draft.streams_rhs_rows ||
         (draft.k <= draft.core.shallow_depth && draft.n > draft.core.shallow_least_cols &&
          !output_is_cached);
}

}  // namespace kiln
