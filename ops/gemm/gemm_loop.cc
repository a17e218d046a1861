#include "kiln/ops/gemm/gemm_loop.h"

#include <algorithm>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/portable/tile.h"
#include "kiln/jit/runtime/kernel_cache.h"
#include "kiln/ops/gemm/activation_quantizer.h"
#include "kiln/ops/gemm/row_col_terms.h"

namespace kiln {

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): Run sets what kernels will read.
BlockRunner::BlockRunner(const Product& product, const Program& program, KernelProvider& kernels,
                         std::byte* scratch, bool dry)
    : product_(product),
      program_(program),
      schedule_(program.schedule),
      kernels_(kernels),
      scratch_(scratch),
      dry_(dry),
      left_(product.left),
      right_(product.right) {
  args_.segments = reinterpret_cast<const Segment*>(scratch + program.scratch.segments);
  args_.decoded = scratch + program.scratch.decoded;
  args_.a_zero_point.fill(product.lane_zero_points[Product::kLeft]);
  args_.b_zero_point.fill(product.lane_zero_points[Product::kRight]);
  args_.open_run_bytes = program.scratch.open_run_bytes;
  args_.prefetch_offset = args_.prefetch_turn_bytes = args_.prefetch_tile_bytes = 0;
}

absl::Status BlockRunner::Run(int64_t block) {
  const ScratchLayout& layout = program_.scratch;
  const int64_t per_product = program_.row_blocks * program_.col_blocks;
  product_.Locate(block / per_product, left_, right_, args_.matrices);
  block_first_row_ = block % per_product / program_.col_blocks * schedule_.block_rows;
  const int64_t first_col = block % per_product % program_.col_blocks * schedule_.block_cols;
  const Range rows = {block_first_row_,
                      std::min(left_.lines, block_first_row_ + schedule_.block_rows)};
  const Range cols = {first_col, std::min(right_.lines, first_col + schedule_.block_cols)};

  LineTerms terms(product_, schedule_, scratch_ + layout.line_terms);
  if (product_.kind == ProductKind::kInt8 && !dry_)
    terms.Begin(left_, right_, rows, cols, args_.matrices);

  depth_ = {};
  do {  // Even with no depth, the epilogue runs.
    depth_ = {depth_.end, std::min(left_.depth, depth_.end + schedule_.depth_block)};
    KILN_RETURN_IF_ERROR(Fetch(right_, schedule_.right, schedule_.right_format, cols,
                               terms.ForRight({scratch_ + layout.right, layout.right_panel_bytes}),
                               b_));
    args_.b_col_bytes = b_.panel_bytes;
    args_.b_panel_bytes = b_.panel_bytes * (schedule_.right == Access::kInPlace ? kPanelWidth : 1);
    args_.b_step_bytes = b_.step_bytes;
    args_.b_tile_bytes = args_.b_panel_bytes * schedule_.tile.panels();
    for (Range chunk = {rows.begin, rows.begin}; chunk.end < rows.end;) {
      const int64_t row = chunk.end;
      chunk = {row, std::min(rows.end, row + schedule_.chunk_rows)};
      KILN_RETURN_IF_ERROR(Fetch(
          left_, schedule_.left, schedule_.left_format, chunk,
          terms.ForLeft({scratch_ + layout.left, layout.left_panel_bytes}, row - rows.begin), a_));
      if (product_.staged_image != nullptr) chunk = StageImage(chunk, cols);
      args_.a_step_bytes = a_.step_bytes;
      if (schedule_.left == Access::kPanels || schedule_.left == Access::kScratch)
        left_width_ = a_.step_bytes / schedule_.tile.kernel_family().a_step_bytes();
      RunChunk(chunk, cols);
    }
  } while (depth_.end < left_.depth);
  return absl::OkStatus();
}

absl::Status BlockRunner::Fetch(const Side& side, Access access, const PanelFormat& format,
                                Range lines, PanelTarget scratch, Fetched& fetched) {
  const TileKey& tile = schedule_.tile;
  const int64_t group = tile.kernel_family().depth_group();
  if (access == Access::kInPlace) {
    const int64_t bytes = BytesOf(side.dtype);
    fetched = {side.At(lines.begin, depth_.begin), side.line_stride * bytes,
               side.depth_stride * group * bytes};
  } else if (access == Access::kGathered) {
    const RowLocator& locator = *side.source->locator();
    fetched = {locator.base(), 0, locator.step_bytes()};
  } else if (access == Access::kPanels) {
    const PackedView packed = side.Packed();
    const int64_t record_bytes = int64_t{packed.format.width} * BytesOf(format.dtype);
    fetched = {
        packed.data + lines.begin / packed.format.width * packed.panel_bytes +
            (tile.blocks.empty() ? depth_.begin * record_bytes : tile.BytesOfB(depth_.begin)),
        packed.panel_bytes, record_bytes * group};
  } else {
    fetched = {scratch.data, scratch.panel_bytes, format.width * group * BytesOf(format.dtype)};
    if (dry_ && (side.kind != InputKind::kStrided || !Packer::IsGeneratedFor(side) ||
                 tile.kernel_family().recipe == Recipe::kCompiledIn)) {
      return absl::OkStatus();
    }
    if (!tile.blocks.empty())
      return QuantizeActivations(side, lines, depth_, tile.activations(), scratch, kernels_);
    if (replay_ != nullptr) replay_->NotePacking(side, format, scratch);
    return side.Fill({format, lines, depth_, scratch, Packer(kernels_)});
  }
  return absl::OkStatus();
}

// Points A at a copy of what the first of `rows` read, and returns those.
Range BlockRunner::StageImage(Range rows, Range cols) {
  std::byte* const copy = scratch_ + program_.scratch.left;
  a_.data = copy;
  if (dry_ && schedule_.tile.kernel_family().recipe == Recipe::kCompiledIn) return rows;
  const StagedImage& image = *product_.staged_image;
  const std::pair wanted = {Range{left_.origin + rows.begin, left_.origin + rows.end},
                            image.ChannelsFor(cols)};
  // Each block of depth reads the same band.
  if (std::exchange(staged_for_, wanted) != wanted)
    band_ = image.Copy(wanted.first, wanted.second, copy, Packer(kernels_));
  a_.data -= band_.first_byte + cols.begin * BytesOfAPerColumn();
  return {rows.begin, rows.begin + band_.lines.size()};
}

int64_t BlockRunner::BytesOfAPerColumn() const {
  if (product_.kind != ProductKind::kDepthwiseF32) return 0;
  return product_.staged_image != nullptr ? product_.staged_image->size().panel_bytes / kPanelWidth
                                          : BytesOf(left_.dtype);
}

void BlockRunner::RunChunk(Range rows, Range cols) {
  const ScratchLayout& layout = program_.scratch;
  const TileKey& tile = schedule_.tile;
  const RowLocator* locator = tile.gathered ? left_.source->locator() : nullptr;
  auto* table = reinterpret_cast<GatheredRow*>(scratch_ + layout.gathered_rows);
  RowLocator::Group all_rows = {0, 0, rows.size()};
  absl::Span<RowLocator::Group> groups(&all_rows, 1);
  if (locator != nullptr) {
    auto* first = reinterpret_cast<RowLocator::Group*>(scratch_ + layout.row_groups);
    groups = absl::MakeSpan(first,
                            locator->SortLines({left_.origin + rows.begin, left_.origin + rows.end},
                                               left_.origin, table, first));
  }
  chunk_first_row_ = rows.begin;
  // A depthwise strip of B is only a few vectors, so there it is the segments that are worth
  // reusing.
  const size_t groups_at_once = product_.kind == ProductKind::kDepthwiseF32 ? 1 : groups.size();
  for (size_t first = 0; first < groups.size(); first += groups_at_once) {
    for (int64_t col = cols.begin; col < cols.end; col += strips_ * tile.cols) {
      BeginStrip(col, rows, cols);
      for (const RowLocator::Group& group : groups.subspan(first, groups_at_once)) {
        if (col == cols.begin || groups_at_once > 1) ListSegments(locator, group.pattern);
        if (tile.decoding == TileKey::Decoding::kFromScratch) DecodeStrip();
        RunGroup(group.first, group.count);
      }
    }
  }
}

void BlockRunner::BeginStrip(int64_t col, Range rows, Range cols) {
  const ScratchLayout& layout = program_.scratch;
  const int64_t panel = (col - cols.begin) / kPanelWidth;
  strip_cols_ = std::min<int64_t>(schedule_.tile.cols, cols.end - col);
  strips_ = schedule_.tile.across ? (cols.end - col) / strip_cols_ : 1;
  args_.col = col;
  args_.b = b_.data + panel * args_.b_panel_bytes;
  strip_sums_ = scratch_ + layout.sums;
  if (layout.sums_outlive_call) {
    strip_sums_ += 4 * (panel * kPanelWidth * schedule_.block_rows +
                        (rows.begin - block_first_row_) * RoundUp(strip_cols_, kPanelWidth));
  }
  if (schedule_.tile.prefetch_lines > 0) AimPrefetch({col, col + strip_cols_}, cols, rows.size());
}

TileKey BlockRunner::KeyOf(int64_t rows) const {
  TileKey key = schedule_.tile;
  key.rows = static_cast<uint8_t>(rows);
  key.cols = static_cast<uint8_t>(strip_cols_);
  if (!strip_decoded_) key.decoding = TileKey::Decoding::kEveryTile;
  if (rows > 0) return key;
  key.decoding = TileKey::Decoding::kToScratch;
  key.prefetch_lines = 0;
  key.epilogue = {};
  return key;
}

const TileKernel& BlockRunner::KernelOf(int64_t rows) {
  const int strip = strip_cols_ == schedule_.tile.cols ? 0 : 1;
  // While the decoder is delayed so are the tiles, since the program's are for a decoded strip.
  if (delayed_kernels_[strip] || delayed_kernels_[2 * rows + strip])
    return KernelCache::kCompiledInForNow;
  std::atomic<const TileKernel*>& slot = program_.kernels[rows][strip];
  const TileKernel* kernel = slot.load(std::memory_order_acquire);
  if (kernel != nullptr) return *kernel;
  const TileKernel& found = kernels_.FindTile(KeyOf(rows));
  if (&found == &KernelCache::kCompiledInForNow) {
    delayed_kernels_[2 * rows + strip] = true;
    return found;
  }
  // The first to find one decides, so that all tasks agree on whether there is a decoder.
  return slot.compare_exchange_strong(kernel, &found) ? found : *kernel;
}

void BlockRunner::DecodeStrip() {
  const TileFunction decode = KernelOf(0).function;
  strip_decoded_ = decode != nullptr || dry_;
  args_.tiles = 1;
  if (decode != nullptr) decode(&args_);
}

// Cuts `count` of the chunk's rows into tiles.
void BlockRunner::RunGroup(int64_t first, int64_t count) {
  const TileKey& tile = schedule_.tile;
  const auto run_evenly = [&](int64_t first_row, int64_t rows, const std::byte* a) {
    const auto run = [&](int64_t tile_rows, int64_t tile_count) {
      RunTilesOf(tile_rows, tile_count, first_row, {a, tile_rows * args_.a_row_bytes});
      a += tile_count * tile_rows * args_.a_row_bytes;
      first_row += tile_count * tile_rows;
    };
    if (rows <= tile.rows) return run(rows, 1);
    // Tiles of nearly equal height all have enough rows to keep the arithmetic units busy.
    const int64_t tiles = CeilDiv(rows, tile.rows);
    run(rows / tiles + 1, rows % tiles);
    run(rows / tiles, tiles - rows % tiles);
  };
  if (left_width_ == 1) {
    args_.a_row_bytes = a_.panel_bytes;
    run_evenly(first, count, a_.data + args_.col * BytesOfAPerColumn());
    return;
  }
  const int64_t width = left_width_;
  // A tile cannot straddle panels.
  args_.a_row_bytes = tile.kernel_family().a_step_bytes();
  const int64_t whole = width == tile.rows ? count / width : 0;
  RunTilesOf(width, whole, 0, a_);
  for (int64_t panel = whole; panel * width < count; ++panel) {
    run_evenly(panel * width, std::min(width, count - panel * width),
               a_.data + panel * a_.panel_bytes);
  }
}

// `a` has a panel for each tile.
void BlockRunner::RunTilesOf(int64_t rows, int64_t tiles, int64_t first, Fetched a) {
  if (tiles == 0) return;
  const TileKernel& kernel = KernelOf(rows);
  const bool across = schedule_.tile.across;
  const int64_t sums_row_bytes =
      program_.scratch.sums_outlive_call ? 4 * RoundUp(strip_cols_, kPanelWidth) : 0;
  args_.tiles = across ? strips_ : tiles;
  args_.sums_tile_bytes = sums_row_bytes * (across ? schedule_.block_rows : rows);
  args_.a_tile_bytes = across ? BytesOfAPerColumn() * strip_cols_ : a.panel_bytes;
  for (int64_t call = 0; call < (across ? tiles : 1); ++call, first += rows) {
    args_.a = a.data + call * a.panel_bytes;
    args_.row = chunk_first_row_ + first;
    args_.gathered =
        reinterpret_cast<const GatheredRow*>(scratch_ + program_.scratch.gathered_rows) + first;
    args_.sums = strip_sums_ + first * sums_row_bytes;
    if (kernel.has_epilogue)
      kernel.function(&args_);
    else if (!dry_)
      RunTilesWithPortableHelp(kernel, KeyOf(rows), args_);
    if (replay_ != nullptr) replay_->NoteKernel(kernel, args_);
  }
  args_.prefetch_offset += tiles * prefetch_bytes_per_tile_;
}

// This is where the order of sums is decided: a segment never crosses the end of a run.
void BlockRunner::ListSegments(const RowLocator* locator, int64_t pattern) {
  auto* const first = reinterpret_cast<Segment*>(scratch_ + program_.scratch.segments);
  const TileKey& tile = schedule_.tile;
  if (!tile.blocks.empty()) {  // The blocks are one chain, from the first to the last.
    const int64_t resume = depth_.begin > 0 ? Segment::kResume : 0;
    const int64_t end = depth_.end < left_.depth ? Segment::kSuspend : Segment::kFinish;
    *first = {.steps = RoundUp(depth_.size(), tile.blocks.span_depth()) /
                       tile.kernel_family().depth_group(),
              .flags = resume | end | Segment::kLast};
    return;
  }
  // Integer sums are exact, and fast_math promises no order, so only f32 has runs.
  const KernelFamily& family = tile.kernel_family();
  const int64_t run_mask = family.multiplies_f32() ? kRunDepth - 1 : INT64_MAX / 2;
  const int group_shift = family.depth_group() / 2;
  Segment* next = first;
  bool has_total = depth_.begin >= kRunDepth;
  int64_t run = 0;
  const auto close_run = [&](int64_t flag) {
    next[-1].flags |= (has_total ? Segment::kAddTotal : 0) | flag;
    has_total = true;
  };
  const auto add_stretch = [&](Range stretch, int64_t a_offset) {
    for (int64_t k = stretch.begin, end = 0; k < stretch.end; k = end) {
      end = std::min(stretch.end, (k | run_mask) + 1);
      if (std::exchange(run, k | run_mask) != (k | run_mask) && next != first)
        close_run(Segment::kSaveTotal);
      *next++ = {a_offset + ((k - stretch.begin) >> group_shift) * a_.step_bytes,
                 ((k - depth_.begin) >> group_shift) * b_.step_bytes,
                 ((end - k - 1) >> group_shift) + 1, 0};
    }
  };
  if (locator != nullptr)
    locator->ForEachStretch(pattern, depth_, add_stretch);
  else
    add_stretch(depth_, 0);
  if (next == first) *next++ = {};

  if (depth_.begin % kRunDepth != 0) first->flags |= Segment::kResume;
  if (depth_.end == left_.depth)
    close_run(Segment::kFinish);
  else if (depth_.end % kRunDepth == 0)
    close_run(Segment::kSaveTotal);
  else
    next[-1].flags |= Segment::kSuspend;
  next[-1].flags |= Segment::kLast;
}

// While the tiles of one strip run, they fetch the strip that comes next, each a share of it.
void BlockRunner::AimPrefetch(Range strip, Range cols, int64_t rows) {
  if (schedule_.prefetch_distance > 0) {
    args_.prefetch_offset = schedule_.prefetch_distance;
    return;
  }
  const TileKey& tile = schedule_.tile;
  const int64_t turn_depth = int64_t{tile.unroll} * tile.kernel_family().depth_group();
  const int64_t slice_bytes = tile.BytesOfB(depth_.size());
  // After the block's last strip comes its next depth, or the block to its right.
  const bool next_depth = strip.end == cols.end && depth_.end < left_.depth;
  const int64_t next_col = next_depth ? cols.begin : (strip.end == right_.lines ? 0 : strip.end);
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
