//     copy the inputs under the box, as f32, with zeros around the image
//     for each row of the box
//       for each phase along the row     a sliding kernel writes every stride-th pixel
//
// The inputs are a fraction of the outputs, so the copy is cheap, and it spares the kernels both
// the image's edges and its layout. The phases of a row meet in L1.

#include "kiln/ops/conv/transposed/sliding_transposed_loop.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/portable/sliding.h"
#include "kiln/jit/runtime/kernel_lister.h"

namespace kiln {
namespace {

// A unit with channels last takes long stretches of each pixel, for the hardware to prefetch.
constexpr int64_t kMostAdjacentChannels = 256;
constexpr int64_t kMostRowCells = 128;
// Of a box's copy, or of its sums if they wait in scratch.
constexpr int64_t kSlidingBoxBytes = 128 << 10;
// Storing a vector of outputs takes as long as this many of its multiply-adds.
constexpr double kStepsForAStore = 8;

}  // namespace

SlidingTransposedSchedule::SlidingTransposedSchedule(const Engine& engine,
                                                     const SlidingTransposed& sliding,
                                                     const TransposedCall& call, int shares)
    : filter(sliding),
      pixels(call.pixels),
      input(call.input, sliding.shape().axes),
      output(call.output, sliding.shape().axes),
      buffered(PixelWriter::IsPlanar(call.pixels)) {
  const TransposedShape& shape = filter.shape();
  const auto& [z, y, x] = shape.spatial;
  const int64_t lanes = filter.family().lanes;
  const int64_t phases = z.stride * y.stride * x.stride;
  boxes = cells = {output.extents[0], CeilDiv(output.extents[1], z.stride),
                   CeilDiv(output.extents[2], y.stride), CeilDiv(output.extents[3], x.stride)};
  const int64_t most_blocks = std::min(
      filter.blocks(),
      (buffered || !input.IsReadInPlace() ? PixelWriter::kMostChannels : kMostAdjacentChannels) /
          lanes);
  const int64_t most_cells =
      std::max<int64_t>(1, kSlidingBoxBytes / (most_blocks * lanes * 4 * (buffered ? phases : 1)));
  // A single row is cut like the rows of an image.
  const int cut_axis = cells[2] > 1 ? 2 : 3;
  boxes[3] = CeilDiv(cells[3], std::min(most_cells, kMostRowCells));
  const int64_t row_cells = CeilDiv(cells[3], boxes[3]);
  const WorkGrid grid = {
      .products = cells[0] * cells[1] * (cut_axis == 2 ? boxes[3] : 1),
      .rows = {cells[cut_axis], cut_axis == 2 ? most_cells / row_cells : row_cells,
               /*overhead=*/cut_axis == 2 ? 0.25 : 4},
      .cols = {filter.blocks(), most_blocks, /*overhead=*/1},
      .multiplications = static_cast<double>(cells[0] * cells[1] * cells[2] * cells[3]) *
                         static_cast<double>(filter.blocks() * lanes) *
                         (static_cast<double>(shape.taps() * shape.channels) +
                          kStepsForAStore * static_cast<double>(phases))};
  const WorkGrid::Cut cut = grid.CutFor(engine, shares);
  boxes[cut_axis] = cut.row_pieces;
  block_pieces = cut.col_pieces;
  units.count = grid.products * cut.row_pieces * cut.col_pieces;
  units.tasks = cut.tasks;

  const int64_t blocks = CeilDiv(filter.blocks(), block_pieces);
  const int64_t groups = std::min(shape.groups, blocks * filter.block_groups());
  const int64_t height = CeilDiv(cells[2], boxes[2]);
  const int64_t width = CeilDiv(cells[3], boxes[3]);
  copy_width = groups * shape.channels;
  tile_pixels = lanes == 8 ? 10 : 16;  // These leave registers for the window and any epilogue.
  const auto reserve = [&](int64_t size) {
    return std::exchange(units.task_bytes, units.task_bytes + RoundUp(size, kCacheLineBytes));
  };
  scratch.passes = reserve((z.TapsOf(0) + 1) * int64_t{sizeof(SlidingPass)});
  scratch.blocks = reserve(filter.is_packed() ? 0 : blocks * filter.block_bytes());
  scratch.copy =
      reserve((1 + z.overlap()) * (height + y.overlap()) * (width + x.overlap()) * copy_width * 4);
  if (!buffered) return;
  scratch.sums = reserve(height * width * phases * PixelWriter::PixelBytes(groups * shape.outputs));
}

SlidingKey SlidingTransposedSchedule::KeyOf(const Variety& variety) const {
  const TransposedShape& shape = filter.shape();
  const auto axis = [&](int i, int64_t outputs, int64_t taps) {
    const int64_t step = taps > 1 ? shape.spatial[i].input_step : 1;
    return SlidingKey::Axis{.outputs = static_cast<int32_t>(outputs),
                            .taps = static_cast<int32_t>(taps),
                            .dilation = static_cast<int32_t>(step),
                            .end = static_cast<int32_t>(outputs + (taps - 1) * step)};
  };
  SlidingKey key = {.y = axis(1, 1, variety.y_taps),
                    .x = axis(2, variety.pixels, variety.x_taps),
                    .pixel_bytes = static_cast<int32_t>(copy_width * 4),
                    .family = IndexOf(filter.family()),
                    .groups = static_cast<uint8_t>(variety.groups),
                    .group_inputs = static_cast<uint8_t>(shape.channels),
                    .cols = static_cast<uint8_t>(variety.groups * shape.outputs),
                    .epilogue = buffered ? StoreOnlyEpilogue() : pixels.epilogue};
  key.stretch = static_cast<uint8_t>(shape.channels == 1 ? variety.pixels : 1);
  return key;
}

Description SlidingTransposedSchedule::Describe(const Engine& engine) const {
  const auto& [z, y, x] = filter.shape().spatial;
  const int64_t width = CeilDiv(cells[3], boxes[3]);
  const SlidingKey key =
      KeyOf({y.TapsOf(0), x.TapsOf(0), CeilDiv(width, CeilDiv(width, tile_pixels)),
             filter.block_groups()});
  KernelLister lister(engine.isa().isa);
  if (engine.isa().isa != Isa::kPortable) lister.FindSliding(key);
  return {
      StringPrintf("Transposed, in %d phases: kernel %s. %d units, on %d thread%s. The image is "
                   "copied a box at a time, and the output is written %s. ISA: %s",
                   z.stride * y.stride * x.stride, key.ToString(), units.count, units.tasks,
                   units.tasks == 1 ? "" : "s", buffered ? "through scratch" : "directly",
                   engine.isa().reason),
      lister.listing()};
}

SlidingTransposedLoop::SlidingTransposedLoop(const SlidingTransposedSchedule& schedule,
                                             KernelCache& kernels, std::byte* scratch)
    : schedule_(schedule),
      filter_(schedule.filter),
      shape_(filter_.shape()),
      kernels_(kernels),
      scratch_(scratch),
      matrix_count_(schedule.buffered ? 1 : schedule.pixels.epilogue.matrix_count) {
  if (schedule.buffered) writer_.emplace(schedule.pixels, filter_.family(), kernels);
  args_.passes = reinterpret_cast<SlidingPass*>(scratch + schedule.scratch.passes);
  args_.image_block_bytes = filter_.block_groups() * shape_.channels * 4;
  args_.filter_block_bytes = filter_.block_bytes();
}

void SlidingTransposedLoop::Run(int64_t unit_index) {
  for (int i = 3; i >= 0; unit_index /= schedule_.boxes[i--]) {
    const TransposedAxis axis = i > 0 ? shape_.spatial[i - 1] : TransposedAxis();
    const Range piece =
        NthPiece(schedule_.cells[i], schedule_.boxes[i], unit_index % schedule_.boxes[i]);
    box_[i] = schedule_.output.Clipped(i, {piece.begin * axis.stride, piece.end * axis.stride});
    inputs_[i] = axis.InputsUnder(box_[i]);
  }
  const Range blocks = NthPiece(filter_.blocks(), schedule_.block_pieces, unit_index);
  if (std::exchange(blocks_, blocks) != blocks)
    weights_ = filter_.Blocks(blocks, scratch_ + schedule_.scratch.blocks);
  groups_ = {blocks.begin * filter_.block_groups(),
             std::min(shape_.groups, blocks.end * filter_.block_groups())};
  for (int64_t i = 0;
       i < std::min({std::ssize(first_phases_), shape_.spatial[2].stride, box_[3].size()}); ++i)
    first_phases_[i] = RowPhaseAt(i);
  CopyInputs();
  for (int64_t z = box_[1].begin; z < box_[1].end; ++z) {
    for (int64_t y = box_[2].begin; y < box_[2].end; ++y) RunRow(z, y);
  }
  if (writer_) WriteSums();
}

SlidingTransposedLoop::RowPhase SlidingTransposedLoop::RowPhaseAt(int64_t first) const {
  const TransposedAxis& axis = shape_.spatial[2];
  const TransposedAxis::Phase taps = axis.PhaseAt(box_[3].begin + first);
  const int64_t count = CeilDiv(box_[3].size() - first, axis.stride);
  const int64_t tiles = CeilDiv(count, schedule_.tile_pixels);
  return {taps,
          shape_.TapsBefore({0, 0, taps.index}) /
              (shape_.spatial[0].TapsOf(0) * shape_.spatial[1].TapsOf(0)),
          count / tiles, count % tiles, tiles - count % tiles};
}

void SlidingTransposedLoop::CopyInputs() {
  const ImageBatch& input = schedule_.input;
  const Range channels = {groups_.begin * shape_.channels, groups_.end * shape_.channels};
  const Range xs = input.Clipped(3, inputs_[3]);
  const int64_t pixel_bytes = schedule_.copy_width * 4;
  const int64_t row_bytes = inputs_[3].size() * pixel_bytes;
  std::byte* row = scratch_ + schedule_.scratch.copy;
  for (int64_t z = inputs_[1].begin; z < inputs_[1].end; ++z) {
    for (int64_t y = inputs_[2].begin; y < inputs_[2].end; ++y, row += row_bytes) {
      if (xs.empty() || !Range{0, input.extents[1]}.Contains(z) ||
          !Range{0, input.extents[2]}.Contains(y)) {
        std::memset(row, 0, row_bytes);
        continue;
      }
      std::byte* const first = row + (xs.begin - inputs_[3].begin) * pixel_bytes;
      std::memset(row, 0, first - row);
      std::memset(first + xs.size() * pixel_bytes, 0, (inputs_[3].end - xs.end) * pixel_bytes);
      if (!input.IsReadInPlace()) {
        input.Copy({box_[0], {z, z + 1}, {y, y + 1}, xs}, channels,
                   static_cast<int>(schedule_.copy_width), {first, 0}, Packer(kernels_));
        continue;
      }
      const std::byte* const source = input.At({box_[0].begin, z, y, xs.begin}, channels.begin);
      const bool dense =
          input.strides[3] == channels.size() && channels.size() == schedule_.copy_width;
      const int64_t at_once = dense ? xs.size() : 1;
      for (int64_t i = 0; i < xs.size(); i += at_once)
        std::memcpy(first + i * pixel_bytes, source + i * input.strides[3] * 4,
                    at_once * channels.size() * 4);
    }
  }
}

// The number of the box's first pixel in that row, among the output's.
int64_t SlidingTransposedLoop::PixelAt(int64_t z, int64_t y) const {
  const std::array<int64_t, 4>& extents = schedule_.output.extents;
  return ((box_[0].begin * extents[1] + z) * extents[2] + y) * extents[3] + box_[3].begin;
}

void SlidingTransposedLoop::RunRow(int64_t z, int64_t y) {
  if (writer_) {
    const int64_t bytes = PixelWriter::PixelBytes(groups_.size() * shape_.outputs);
    const int64_t index = (z - box_[1].begin) * box_[2].size() + y - box_[2].begin;
    row_[0] = {scratch_ + schedule_.scratch.sums + index * box_[3].size() * bytes, bytes, 4};
  } else {
    const int64_t first = PixelWriter::Locate(schedule_.pixels, PixelAt(z, y), row_);
    for (MatrixRef& matrix : absl::MakeSpan(row_.data(), matrix_count_))
      matrix.data += first * matrix.row_bytes + groups_.begin * shape_.outputs * matrix.col_bytes;
  }
  const auto& [z_axis, y_axis, x_axis] = shape_.spatial;
  const TransposedAxis::Phase deep = z_axis.PhaseAt(z);
  const TransposedAxis::Phase down = y_axis.PhaseAt(y);
  const int64_t taps_before = shape_.TapsBefore({deep.index, down.index, 0});
  const int64_t pixel_bytes = schedule_.copy_width * 4;
  args_.image_row_bytes = inputs_[3].size() * pixel_bytes;
  const int64_t plane_bytes = inputs_[2].size() * args_.image_row_bytes;

  for (int64_t first = 0; first < std::min(x_axis.stride, box_[3].size()); ++first) {
    const RowPhase phase =
        first < std::ssize(first_phases_) ? first_phases_[first] : RowPhaseAt(first);
    const TransposedAxis::Phase& along = phase.taps;
    const int64_t window_taps = down.taps * along.taps;
    const std::byte* image = scratch_ + schedule_.scratch.copy;
    auto* pass = reinterpret_cast<SlidingPass*>(scratch_ + schedule_.scratch.passes);
    if (deep.taps * window_taps > 0) {
      image += (deep.first_input - inputs_[1].begin) * plane_bytes +
               (down.first_input - inputs_[2].begin) * args_.image_row_bytes +
               (along.first_input - inputs_[3].begin) * pixel_bytes;
      for (int64_t k = 0; k < deep.taps; ++k)
        *pass++ = {SlidingPass::kWindow, k * z_axis.input_step * plane_bytes,
                   k * window_taps * filter_.tap_bytes()};
    }
    *pass = {SlidingPass::kEnd};
    const std::byte* const weights =
        weights_ + (taps_before + deep.taps * down.taps * phase.taps_before) * filter_.tap_bytes();

    int64_t done = 0;
    for (const auto& [size, how_many] : {std::pair{phase.small_tile + 1, phase.large_tiles},
                                         {phase.small_tile, phase.small_tiles}}) {
      RunTiles({std::max<int64_t>(1, down.taps), std::max<int64_t>(1, along.taps), size, 0},
               how_many, first + done * x_axis.stride, image + done * pixel_bytes, weights);
      done += size * how_many;
    }
  }
}

void SlidingTransposedLoop::RunTiles(Variety variety, int64_t tiles, int64_t x,
                                     const std::byte* image, const std::byte* weights) {
  args_.tiles = tiles;
  args_.image_tile_bytes = variety.pixels * schedule_.copy_width * 4;
  const auto run = [&](int64_t first_block, int64_t blocks, int64_t groups) {
    if (tiles == 0 || blocks == 0 || groups == 0) return;
    const int64_t channel = first_block * filter_.block_groups() * shape_.outputs;
    for (int i = 0; i < matrix_count_; ++i) {
      const auto& [data, row_bytes, col_bytes] = row_[i];
      args_.output.matrices[i] = {data + x * row_bytes + channel * col_bytes,
                                  shape_.spatial[2].stride * row_bytes, col_bytes};
    }
    args_.blocks = blocks;
    args_.image = image + first_block * args_.image_block_bytes;
    args_.filter = weights + first_block * args_.filter_block_bytes;
    variety.groups = groups;
    auto known = std::ranges::find(known_, variety, &KnownKernel::variety);
    if (known == known_.end()) {
      known = known_.begin() + known_count_++ % known_.size();
      *known = {variety, kernels_.FindSliding(schedule_.KeyOf(variety))};
    }
    if (known->function != nullptr)
      known->function(&args_);
    else
      SlidePortably(schedule_.KeyOf(variety), args_);
  };
  const int64_t whole = groups_.size() / filter_.block_groups();
  run(0, whole, filter_.block_groups());
  run(whole, 1, groups_.size() % filter_.block_groups());
}

void SlidingTransposedLoop::WriteSums() {
  const Range channels = {groups_.begin * shape_.outputs, groups_.end * shape_.outputs};
  const int64_t rows_at_once = box_[3].size() == schedule_.output.extents[3] ? box_[2].size() : 1;
  const int64_t count = rows_at_once * box_[3].size();
  std::byte* sums = scratch_ + schedule_.scratch.sums;
  for (int64_t z = box_[1].begin; z < box_[1].end; ++z) {
    for (int64_t y = box_[2].begin; y < box_[2].end; y += rows_at_once) {
      writer_->Write(sums, {PixelAt(z, y), PixelAt(z, y) + count}, channels);
      sums += count * PixelWriter::PixelBytes(channels.size());
    }
  }
}

}  // namespace kiln
