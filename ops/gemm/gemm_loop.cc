// The loop nest is the one drawn at Schedule: BLIS's, with the loop over tiles of rows inside the
// microkernel, so that one call covers a whole strip of a chunk. Where the schedule says `across`,
// the last two loops swap, and a call covers a row of tiles instead.
//
// Nothing here knows how an operand is stored. An OperandReader hands over each cache block as a
// pointer and strides, or as a locator whose rows fall into groups with the same padding. Partial
// sums between depth blocks wait in scratch, never in C, and segments.h keeps their order.

#include "kiln/ops/gemm/gemm_loop.h"

#include <algorithm>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/portable/tile.h"
#include "kiln/jit/runtime/kernel_cache.h"
#include "kiln/ops/gemm/recorded_call.h"
#include "kiln/ops/gemm/segments.h"

namespace kiln {

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): RunBlock sets what kernels will read.
GemmLoop::GemmLoop(const GemmCall& call, const PreparedGemm& gemm, KernelProvider& kernels,
                   std::byte* scratch, bool query_only)
    : call_(call),
      gemm_(gemm),
      schedule_(gemm.schedule()),
      layout_(gemm.scratch()),
      kernels_(kernels),
      scratch_(scratch),
      query_only_(query_only),
      lhs_(call.lhs),
      rhs_(call.rhs) {
  args_.segments = scratch_.At<Segment>(layout_.segments);
  args_.decoded = scratch_.At(layout_.decoded);
  args_.open_run_bytes = layout_.open_run_bytes;
  args_.prefetch_offset = args_.prefetch_turn_bytes = args_.prefetch_tile_bytes = 0;
}

void GemmLoop::Locate(int64_t product) {
  product_ = product;
  call_.Locate(product, lhs_, rhs_, args_.matrices);
}

RowTerms GemmLoop::RowTermsOf(Range block_rows) const {
  if (shared_ == nullptr) return {call_, schedule_, block_rows, scratch_.At(layout_.row_terms)};
  return {call_,
          schedule_,
          {0, lhs_.lines},
          shared_ + product_ * layout_.shared.product_bytes + layout_.shared.terms};
}

PanelTarget GemmLoop::SharedLhsAt(int64_t row, int64_t depth) const {
  const int width = schedule_.lhs_format.width;
  return {shared_ + product_ * layout_.shared.product_bytes +
              row / width * layout_.shared.panel_bytes + width * schedule_.tile.BytesOfA(depth),
          layout_.shared.panel_bytes};
}

absl::Status GemmLoop::ConvertSharedLhs(int64_t product, Range rows) {
  Locate(product);
  const RowTerms terms = RowTermsOf(rows);
  if (TraitsOf(call_.kind).row_col_terms) terms.Begin(lhs_, rows, args_.matrices);
  FetchedBlock converted;
  return OperandReader::For(schedule_.lhs)
      .Fetch(lhs_, {rows, {0, lhs_.depth}, schedule_.lhs_format, schedule_.tile},
             {terms.For(SharedLhsAt(rows.begin, 0), rows.begin), kernels_}, converted);
}

absl::Status GemmLoop::RunBlock(const OutputBlock& block) {
  if (block.rows.empty()) return absl::OkStatus();
  Locate(block.product);
  for (Range rows = block.rows; !rows.empty(); rows = {rows.end, block.rows.end})
    KILN_RETURN_IF_ERROR(RunFirstRows(rows, block.cols));
  return absl::OkStatus();
}

absl::Status GemmLoop::RunFirstRows(Range& rows, Range cols) {
  block_first_row_ = rows.begin;

  const RowTerms row_terms = RowTermsOf(rows);
  const ColumnTerms col_terms(call_, schedule_, scratch_.At(layout_.col_terms));
  if (TraitsOf(call_.kind).row_col_terms && !query_only_) {
    if (shared_ == nullptr) row_terms.Begin(lhs_, rows, args_.matrices);
    row_terms.Supply(args_.matrices);
    col_terms.Begin(rhs_, cols, args_.matrices);
  }
  const PanelTarget rhs_scratch = {scratch_.At(layout_.rhs.offset), layout_.rhs.size.panel_bytes};

  depth_ = {};
  do {  // Even with no depth, the epilogue runs.
    depth_ = {depth_.end, std::min(lhs_.depth, depth_.end + schedule_.depth_block)};
    KILN_RETURN_IF_ERROR(FetchRhs(cols, col_terms.For(rhs_scratch)));
    for (int64_t row = rows.begin; row < rows.end; row += a_.lines) {
      KILN_RETURN_IF_ERROR(
          FetchLhs({row, std::min(rows.end, row + schedule_.chunk_rows)}, row_terms));
      // Scratch holds one band of an image, which every depth block would otherwise copy again.
      if (schedule_.lhs == Access::kStaging && depth_.end < lhs_.depth) rows.end = row + a_.lines;
      RunChunk({row, row + a_.lines}, cols);
    }
  } while (depth_.end < lhs_.depth);
  return absl::OkStatus();
}

absl::Status GemmLoop::FetchRhs(Range cols, PanelTarget scratch) {
  b_.lines = cols.size();
  KILN_RETURN_IF_ERROR(OperandReader::For(schedule_.rhs)
                           .Fetch(rhs_, {cols, depth_, schedule_.rhs_format, schedule_.tile},
                                  {scratch, kernels_, query_only_}, b_));
  args_.b_col_bytes = b_.panel_bytes;
  args_.b_panel_bytes = b_.panel_bytes * (b_.panel_lines == 1 ? kPanelWidth : 1);
  args_.b_step_bytes = b_.step_bytes;
  args_.b_tile_bytes = args_.b_panel_bytes * schedule_.tile.panels();
  return absl::OkStatus();
}

absl::Status GemmLoop::FetchLhs(Range rows, const RowTerms& terms) {
  a_.lines = rows.size();
  const PanelTarget scratch =
      shared_ != nullptr
          ? SharedLhsAt(rows.begin, depth_.begin)
          : terms.For({scratch_.At(layout_.lhs.offset), layout_.lhs.size.panel_bytes}, rows.begin);
  KILN_RETURN_IF_ERROR(OperandReader::For(schedule_.lhs)
                           .Fetch(lhs_, {rows, depth_, schedule_.lhs_format, schedule_.tile},
                                  {scratch, kernels_, query_only_, shared_ != nullptr}, a_));
  args_.a_step_bytes = a_.step_bytes;
  args_.a_row_bytes =
      a_.panel_lines == 1 ? a_.panel_bytes : schedule_.tile.kernel_family().a_step_bytes();
  if (schedule_.tile.b_layout == TileKey::BLayout::kDots) lhs_col_bytes_ = a_.panel_bytes;
  return absl::OkStatus();
}

void GemmLoop::RunChunk(Range rows, Range cols) {
  const TileKey& tile = schedule_.tile;
  RowLocator::Group all_rows = {0, 0, rows.size()};
  absl::Span<RowLocator::Group> groups(&all_rows, 1);
  if (a_.locator != nullptr) {
    auto* const first = scratch_.At<RowLocator::Group>(layout_.row_groups);
    groups = absl::MakeSpan(
        first,
        a_.locator->SortLines({lhs_.origin + rows.begin, lhs_.origin + rows.end}, lhs_.origin,
                              scratch_.At<GatheredRow>(layout_.gathered_rows), first));
  }
  chunk_first_row_ = rows.begin;
  if (schedule_.looks_ahead() && !query_only_) AimLookaheads(rows, cols);
  // Every group takes a strip while it is in cache.
  for (int64_t col = cols.begin; col < cols.end; col += strips_ * tile.cols) {
    BeginStrip(col, rows, cols);
    for (const RowLocator::Group& group : groups) {
      if (col == cols.begin || groups.size() > 1) {
        ListSegments(tile, depth_, lhs_.depth, a_, b_, group.pattern,
                     scratch_.At<Segment>(layout_.segments));
      }
      if (tile.decoding == TileKey::Decoding::kFromScratch) DecodeStrip();
      RunRows(group.first, group.count);
    }
  }
}

void GemmLoop::BeginStrip(int64_t col, Range rows, Range cols) {
  const int64_t panel = (col - cols.begin) / kPanelWidth;
  strip_cols_ = std::min<int64_t>(schedule_.tile.cols, cols.end - col);
  strips_ = schedule_.tile.across ? (cols.end - col) / strip_cols_ : 1;
  args_.col = col;
  args_.b = b_.data + panel * args_.b_panel_bytes;
  strip_sums_ = scratch_.At(layout_.sums);
  if (layout_.sums_outlive_call) {
    strip_sums_ += 4 * (panel * kPanelWidth * schedule_.block_rows +
                        (rows.begin - block_first_row_) * RoundUp(strip_cols_, kPanelWidth));
  }
  if (schedule_.tile.prefetch_lines > 0) AimPrefetch({col, col + strip_cols_}, cols, rows.size());
}

TileKey GemmLoop::KeyOf(int64_t rows) const {
  TileKey key = schedule_.tile;
  key.rows = static_cast<uint8_t>(rows);
  key.cols = static_cast<uint8_t>(strip_cols_);
  if (!strip_decoded_) key.decoding = TileKey::Decoding::kEveryTile;
  if (rows > 0) return key;
  key.decoding = TileKey::Decoding::kToScratch;
  key.prefetch_lines = 0;
  key.prefetches_output = false;
  key.lookahead_lines = {};
  key.epilogue = {};
  return key;
}

const TileKernel& GemmLoop::KernelOf(int64_t rows) {
  const bool narrow = strip_cols_ != schedule_.tile.cols;
  // While the decoder is delayed so are the tiles, since those remembered read a decoded strip.
  if (delayed_kernels_[narrow] || delayed_kernels_[2 * rows + narrow])
    return KernelCache::kCompiledInForNow;
  std::atomic<const TileKernel*>& slot = gemm_.KernelSlot(rows, narrow);
  const TileKernel* kernel = slot.load(std::memory_order_acquire);
  if (kernel != nullptr) return *kernel;
  const TileKernel& found = kernels_.FindTile(KeyOf(rows));
  if (&found == &KernelCache::kCompiledInForNow) {
    delayed_kernels_[2 * rows + narrow] = true;
    return found;
  }
  // The first to find one decides, so that all tasks agree on whether there is a decoder.
  return slot.compare_exchange_strong(kernel, &found) ? found : *kernel;
}

void GemmLoop::DecodeStrip() {
  const TileFunction decode = KernelOf(0).function;
  strip_decoded_ = decode != nullptr || query_only_;
  args_.tiles = 1;
  if (decode != nullptr) decode(&args_);
}

// Cuts `count` of the chunk's rows into tiles, none of which straddles panels of the LHS.
void GemmLoop::RunRows(int64_t first, int64_t count) {
  const int64_t width = a_.panel_lines;
  if (width == 1) return RunEvenTiles(first, count, a_.data + args_.col * lhs_col_bytes_);
  const int64_t whole = width == schedule_.tile.rows ? count / width : 0;
  RunTiles(width, whole, 0, a_.data, a_.panel_bytes);
  for (int64_t panel = whole; panel * width < count; ++panel) {
    RunEvenTiles(panel * width, std::min(width, count - panel * width),
                 a_.data + panel * a_.panel_bytes);
  }
}

// Tiles of nearly equal height all have enough rows to keep the arithmetic units busy.
void GemmLoop::RunEvenTiles(int64_t first, int64_t count, const std::byte* a) {
  const auto run = [&](int64_t rows, int64_t tiles) {
    RunTiles(rows, tiles, first, a, rows * args_.a_row_bytes);
    a += tiles * rows * args_.a_row_bytes;
    first += tiles * rows;
  };
  if (count <= schedule_.tile.rows) return run(count, 1);
  const int64_t tiles = CeilDiv(count, schedule_.tile.rows);
  run(count / tiles + 1, count % tiles);
  run(count / tiles, tiles - count % tiles);
}

void GemmLoop::RunTiles(int64_t rows, int64_t tiles, int64_t first, const std::byte* a,
                        int64_t a_tile_bytes) {
  if (tiles == 0) return;
  const TileKernel& kernel = KernelOf(rows);
  const bool across = schedule_.tile.across;
  const int64_t sums_row_bytes =
      layout_.sums_outlive_call ? 4 * RoundUp(strip_cols_, kPanelWidth) : 0;
  args_.tiles = across ? strips_ : tiles;
  args_.sums_tile_bytes = sums_row_bytes * (across ? schedule_.block_rows : rows);
  args_.a_tile_bytes = across ? strip_cols_ * lhs_col_bytes_ : a_tile_bytes;
  for (int64_t call = 0; call < (across ? tiles : 1); ++call, first += rows) {
    args_.a = a + call * a_tile_bytes;
    args_.row = chunk_first_row_ + first;
    args_.gathered = scratch_.At<GatheredRow>(layout_.gathered_rows) + first;
    args_.sums = strip_sums_ + first * sums_row_bytes;
    if (kernel.has_epilogue)
      kernel.function(&args_);
    else if (!query_only_)
      RunTilesWithPortableHelp(kernel, KeyOf(rows), args_);
    if (recording_ != nullptr) recording_->Add(kernel, args_);
  }
  args_.prefetch_offset += tiles * prefetch_bytes_per_tile_;
  for (int i = 0; i < kMaxLookaheads && lookahead_turns_ > 0; ++i)
    args_.lookaheads[i].next += tiles * lookahead_turns_ * args_.lookaheads[i].turn_bytes;
}

// While the tiles of one chunk run, they fetch the next chunk's rows, each a share of them.
void GemmLoop::AimLookaheads(Range rows, Range cols) {
  const TileKey& tile = schedule_.tile;
  lookahead_turns_ = depth_.size() / tile.unroll;
  const int64_t turns =
      lookahead_turns_ * CeilDiv(rows.size(), tile.rows) * CeilDiv(cols.size(), tile.cols);
  const int64_t next_rows = std::min(rows.size(), lhs_.lines - rows.end);
  for (int i = 0; i < kMaxLookaheads; ++i) {
    const auto [matrix, row_bytes] = schedule_.lookaheads[i];
    const bool is_lhs = matrix == Schedule::Lookahead::kLhs;
    TileArgs::Lookahead& lookahead = args_.lookaheads[i] = {a_.data, 0};
    if (next_rows == 0 || (!is_lhs && args_.matrices[matrix].row_bytes != row_bytes)) continue;
    lookahead = {is_lhs ? a_.data + rows.size() * row_bytes
                        : args_.matrices[matrix].data + rows.end * row_bytes,
                 next_rows * row_bytes / turns};
  }
}

// While the tiles of one strip run, they fetch the strip that comes next, each a share of it.
void GemmLoop::AimPrefetch(Range strip, Range cols, int64_t rows) {
  if (schedule_.prefetch_distance > 0) {
    args_.prefetch_offset = schedule_.prefetch_distance;
    return;
  }
  const TileKey& tile = schedule_.tile;
  const int64_t turn_depth = int64_t{tile.unroll} * tile.kernel_family().depth_group();
  const int64_t slice_bytes = tile.BytesOfB(depth_.size());
  // After the block's last strip comes its next depth, or the block to its right.
  const bool next_depth = strip.end == cols.end && depth_.end < lhs_.depth;
  const int64_t next_col = next_depth ? cols.begin : (strip.end == rhs_.lines ? 0 : strip.end);
  const int64_t depth_bytes = tile.BytesOfB(depth_.begin);
  args_.prefetch_offset = (next_col - strip.begin) / kPanelWidth * b_.panel_bytes;
  if (strip.end == cols.end) args_.prefetch_offset += next_depth ? slice_bytes : -depth_bytes;
  const int64_t turn_bytes = tile.BytesOfB(turn_depth);
  const int64_t streams = tile.prefetch_streams;
  const int64_t fetched_per_turn = CeilDiv(turn_bytes, CeilDiv(rows, tile.rows) * streams);
  args_.prefetch_stream_bytes = slice_bytes / streams;
  args_.prefetch_turn_bytes =
      fetched_per_turn - turn_bytes - (streams - 1) * args_.prefetch_stream_bytes;
  args_.prefetch_tile_bytes = slice_bytes;
  prefetch_bytes_per_tile_ =
      depth_.size() / turn_depth * (fetched_per_turn - turn_bytes) + slice_bytes;
}

}  // namespace kiln
