#include "kiln/ops/conv/transposed/transposed_schedule.h"

#include <algorithm>
#include <utility>

#include "kiln/core/base/string_printf.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/conv/parts/pixel_writer.h"
#include "kiln/storage/input/row_locator.h"

namespace kiln {
namespace {

// A box has as many cells as keep its inputs within this share of L2, but at least enough to repay
// streaming the filter.
constexpr int64_t kL2OverBoxInputs = 4;
constexpr int64_t kFewestBoxCells = 48;
constexpr int64_t kMostBoxCells = 512;
// Of a box whose sums wait in scratch, unless that leaves a phase less than two tiles.
constexpr int64_t kMostBufferedPixels = 1024;
constexpr int64_t kFewestBufferedCells = 16;
// A one-shot call packs this much of the filter at a time.
constexpr int64_t kOneShotTransposedBytes = 1 << 20;
constexpr int64_t kMostCopyWidth = 64;

}  // namespace

TransposedSchedule::TransposedSchedule(const Engine& engine, const DenseTransposed& dense,
                                       const TransposedCall& call, int shares)
    : filter(dense),
      input(call.input, dense.shape().axes),
      output(call.output, dense.shape().axes) {
  const TransposedShape& shape = filter.shape();
  if (!input.IsReadInPlace()) {
    const int64_t even = CeilDiv(shape.channels, CeilDiv(shape.channels, kMostCopyWidth));
    copy_width = static_cast<int>(std::min(shape.channels, RoundUp(even, 8)));
  }
  const KernelFamily& family = engine.Family(ProductKind::kF32);
  // The strip of one phase should stay in L2.
  const int64_t phase_panel_bytes = shape.most_taps() * shape.channels * kPanelStepBytes;
  int64_t panels = family.panels;
  while (panels > 2 && panels * phase_panel_bytes > HostCpu().l2_bytes / 2) panels /= 2;
  panels = std::min(panels, CeilDiv(filter.columns(), kPanelWidth));
  tile = {.family = IndexOf(family),
          .rows = family.max_rows[panels - 1],
          .cols = static_cast<uint8_t>(std::min(filter.columns(), panels * kPanelWidth)),
          .segmented = true,
          .gathered = true,
          // With one channel, a step is to the next tap.
          .a_step_bytes = shape.channels > 1 ? int16_t{4} : TileKey::kAtRunTime,
          .b_step_bytes = kPanelStepBytes};
  ChooseBoxes(engine, call.pixels, shares);
  tile.epilogue = buffered ? StoreOnlyEpilogue() : call.pixels.epilogue;
  LayOutScratch();
}

int64_t TransposedSchedule::strip_panels() const {
  return filter.joins_phases() ? CeilDiv(filter.columns(), kPanelWidth) : tile.panels();
}

void TransposedSchedule::ChooseBoxes(const Engine& engine, const GemmCall& pixels, int shares) {
  const TransposedShape& shape = filter.shape();
  int64_t all_cells = 1;
  int64_t phases = 1;
  for (int i = 0; i < 4; ++i) {
    if (i > 0) phases *= cell_size[i] = shape.spatial[i - 1].stride;
    all_cells *= cells[i] = CeilDiv(output.extents[i], cell_size[i]);
  }
  // A microkernel can write a box only if its pixels are evenly spaced.
  const int64_t image_pixels = output.extents[1] * output.extents[2] * output.extents[3];
  buffered = filter.joins_phases() || PixelWriter::IsPlanar(pixels) ||
             PixelWriter::EvenPixels(pixels) < image_pixels;
  const bool joins_images = buffered || PixelWriter::EvenPixels(pixels) > image_pixels;

  int64_t most_cells = std::clamp<int64_t>(
      HostCpu().l2_bytes / kL2OverBoxInputs / (4 * shape.channels), kFewestBoxCells, kMostBoxCells);
  if (buffered && !filter.joins_phases())
    most_cells = std::clamp(kMostBufferedPixels / phases, kFewestBufferedCells, most_cells);
  const int64_t panels = CeilDiv(filter.columns(), kPanelWidth);
  const int64_t strips = CeilDiv(panels, strip_panels());
  const int64_t strip_bytes = strip_panels() * filter.panel_bytes();
  const WorkGrid grid = {
      .products = shape.groups,
      .rows = {all_cells, most_cells, /*overhead=*/6},
      .cols = {strips,
               filter.is_packed() ? strips
                                  : std::max<int64_t>(1, kOneShotTransposedBytes / strip_bytes),
               /*overhead=*/(copy_width > 0 ? 8.0 : 4.0) / tile.cols},
      .multiplications = static_cast<double>(all_cells) *
                         static_cast<double>(shape.groups * panels) *
                         static_cast<double>(filter.panel_bytes()) / 4};
  const WorkGrid::Cut cut = grid.CutFor(engine, shares);
  col_pieces = cut.col_pieces;

  // Inner axes are whole in each box, outer ones have one cell, and the one between is cut evenly.
  boxes = cells;
  int64_t outer_cells = all_cells;
  for (int i = 3; i >= (joins_images ? 0 : 1); --i) {
    outer_cells /= cells[i];
    boxes[i] = std::min(cells[i], CeilDiv(cut.row_pieces, outer_cells));
    if (boxes[i] > 1) break;
  }
  units.count = shape.groups * col_pieces * boxes[0] * boxes[1] * boxes[2] * boxes[3];
  units.tasks = cut.tasks;
}

void TransposedSchedule::LayOutScratch() {
  const TransposedShape& shape = filter.shape();
  const auto reserve = [&](int64_t size) {
    return std::exchange(units.task_bytes, units.task_bytes + RoundUp(size, kCacheLineBytes));
  };
  int64_t box_cells = 1;
  int64_t box_pixels = 1;
  int64_t box_inputs = 1;
  for (int i = 0; i < 4; ++i) {
    const int64_t count = CeilDiv(cells[i], boxes[i]);
    const TransposedAxis axis = i > 0 ? shape.spatial[i - 1] : TransposedAxis();
    // Joined cells start where the padding does, so a box may cut one at each end.
    box_cells *= count + (filter.joins_phases() && axis.pad_before % axis.stride != 0 ? 1 : 0);
    box_pixels *= std::min(output.extents[i], count * cell_size[i]);
    box_inputs *= std::min(input.extents[i], count + axis.overlap());
  }
  const int64_t copy_panels = copy_width > 0 ? CeilDiv(shape.channels, copy_width) : 0;
  const int64_t most_segments =
      shape.most_taps() * (1 + copy_panels) + shape.most_taps() * shape.channels / kRunDepth + 2;
  scratch.rows = reserve(box_cells * int64_t{sizeof(GatheredRow)});
  scratch.row_groups = reserve(box_cells * int64_t{sizeof(RowLocator::Group)});
  scratch.segments = reserve(most_segments * int64_t{sizeof(Segment)});
  scratch.tile_sums = reserve(int64_t{tile.rows} * tile.sums_row_bytes());
  scratch.panels = reserve(filter.is_packed() ? 0 : UnitAt(0).panels.size() * filter.panel_bytes());
  // An odd number of cache lines, so that the panels fall in different sets.
  scratch.copy_panel_bytes =
      (CeilDiv(box_inputs * copy_width * 4, kCacheLineBytes) | 1) * kCacheLineBytes;
  scratch.copy = reserve(copy_panels * scratch.copy_panel_bytes);
  if (filter.joins_phases())  // With room to read a pixel's channels as half a panel.
    scratch.cell_sums = reserve(box_cells * filter.columns() * 4 + kPanelStepBytes);
  if (!buffered) return;
  scratch.sums = reserve(
      box_pixels * PixelWriter::PixelBytes(std::min(shape.outputs, PixelWriter::kMostChannels)));
}

// Neighbouring units share the box, or the panels if those have to be packed.
TransposedSchedule::Unit TransposedSchedule::UnitAt(int64_t index) const {
  const auto take = [&](int64_t count) { return std::exchange(index, index / count) % count; };
  int64_t col_piece = filter.is_packed() ? take(col_pieces) : 0;
  Unit unit = {.box_index = index % (boxes[0] * boxes[1] * boxes[2] * boxes[3])};
  for (int i = 3; i >= 0; --i) {
    const Range piece = NthPiece(cells[i], boxes[i], take(boxes[i]));
    unit.box[i] = {piece.begin * cell_size[i],
                   std::min(output.extents[i], piece.end * cell_size[i])};
  }
  if (!filter.is_packed()) col_piece = take(col_pieces);
  unit.group = index;
  const int64_t panels = CeilDiv(filter.columns(), kPanelWidth);
  const Range strips = NthPiece(CeilDiv(panels, strip_panels()), col_pieces, col_piece);
  unit.panels = {strips.begin * strip_panels(), std::min(panels, strips.end * strip_panels())};
  return unit;
}

Description TransposedSchedule::Describe(const Engine& engine) const {
  KernelLister lister(engine.isa().isa);
  lister.FindTile(tile);
  const Unit unit = UnitAt(0);
  return {
      StringPrintf("Transposed, in %d phases: kernel %s. %d units of %dx%dx%dx%d pixels and %d "
                   "channels, on %d thread%s. The image is %s, and the output is written %s. "
                   "ISA: %s",
                   cell_size[1] * cell_size[2] * cell_size[3], tile.ToString(), units.count,
                   unit.box[0].size(), unit.box[1].size(), unit.box[2].size(), unit.box[3].size(),
                   std::min(filter.shape().outputs, unit.panels.size() * kPanelWidth), units.tasks,
                   units.tasks == 1 ? "" : "s",
                   copy_width > 0 ? "copied a box at a time" : "read in place",
                   buffered ? "through scratch" : "directly", engine.isa().reason),
      lister.listing()};
}

}  // namespace kiln
