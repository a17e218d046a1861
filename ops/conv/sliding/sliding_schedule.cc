// Plans a sliding convolution, by a few rules and with no search, so each call can afford to.
// The figures were measured on Zen 5, with AVX-512 and with AVX2.

#include "kiln/ops/conv/sliding/sliding_schedule.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <ranges>
#include <utility>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/ops/planner/core_model.h"

namespace kiln {
namespace {

// A window has all the filter's rows up to this many. Each way that they meet the padding is a
// kernel of its own.
constexpr int64_t kMostWindowRows = 7;
// It has a whole row up to this depth, and otherwise a part of about half as much.
constexpr int64_t kMostWindowRowDepth = 128;
constexpr int64_t kMostWindowColumns = 64;
// A kernel's constant offsets stay under this.
constexpr int64_t kMostBakedBytes = int64_t{1} << 26;
// As many rows as a kernel has pointers for.
constexpr int64_t kMostTileRows = 5;
// Pixels this far apart fall in one or two sets of L1.
constexpr int64_t kAliasingElements = 512;
// The input under a band of rows stays in L2, while the band's edges and middle take turns.
constexpr double kBandBytes = 64 << 10;
// Twice the FMAs that are in flight on two ports, less some that reordering finds.
constexpr int64_t kWantedChains = 12;

// A piece's copies take this share of L2, and so may the part of the filter that a task prepares.
// Pieces that fit L1 were up to a third slower.
constexpr double kL2ShareOfCopies = 3.0 / 8;
// Shorter rows than this are slow to transpose.
constexpr int64_t kLeastCopiedRow = 64;
// So the busiest task has at most a fifth more than its part, and a fast one can help a slow one.
constexpr int64_t kLeastPiecesPerTask = 5;
constexpr double kCyclesPerOutputVector = 4;

// The size of equal parts that are at most `most`.
int64_t EqualPart(int64_t count, int64_t most) { return CeilDiv(count, CeilDiv(count, most)); }

int64_t CountOf(const SlidingSchedule::Extents& extents) {
  int64_t count = 1;
  for (const int64_t extent : extents) count *= extent;
  return count;
}

SlidingKey::Axis KernelAxis(const Window& window, int64_t outputs, int64_t taps) {
  return {static_cast<int32_t>(outputs), static_cast<int32_t>(taps),
          static_cast<int32_t>(window.stride), static_cast<int32_t>(window.dilation)};
}

}  // namespace

MatrixShape::Spacing SpacingOfColumns(int64_t bytes, DType type) {
  if (bytes == 0) return MatrixShape::Spacing::kSame;
  return bytes == BytesOf(type) ? MatrixShape::Spacing::kAdjacent : MatrixShape::Spacing::kStrided;
}

SlidingSchedule::SlidingSchedule(const SlidingCall& call, const KernelFamily& f32_family,
                                 int threads, bool all_threads) {
  const ImagePatches::Geometry& g = call.image;
  const SlidingFilter& filter = call.filter;
  const auto& [z, y, x] = g.windows;
  const SlidingCall::Matrix& output = call.matrices[0];
  const int64_t output_bytes = BytesOf(output.dtype);
  copies_input = g.channel_stride != 1 && g.groups * g.channels > 1;
  transposes_output = output.pixel_bytes[2] == output_bytes && output.channel_bytes != 0;
  prepares_filter = call.packed_filter == nullptr || call.has_filter_zero_points();
  extents = piece = {filter.units(), g.images, z.output, y.output, x.output};
  piece[kImage] = 1;

  key.family = IndexOf(f32_family);
  key.image = copies_input ? DType::kF32 : g.dtype;
  key.groups = static_cast<uint8_t>(filter.unit_groups);
  key.group_inputs = static_cast<uint8_t>(filter.group_inputs);
  key.cols = static_cast<uint8_t>(std::min(filter.unit_outputs(), filter.lanes));
  key.integer = call.integer;
  key.zero_point = call.image_zero_point != 0;
  key.has_runs = filter.depth > kRunDepth;

  const double cycles = static_cast<double>(CountOf(extents) * filter.unit_blocks) *
                        (static_cast<double>(filter.depth) / 2 + kCyclesPerOutputVector);
  tasks =
      all_threads
          ? threads
          : static_cast<int>(std::clamp<double>(cycles / CoreModel().cycles_per_task, 1, threads));
  // With nothing in scratch, pieces that differ only in their units run as one.
  if (!copies_input && !transposes_output && !prepares_filter) order = {kImage, kZ, kY, kX, kUnit};
  ChooseTile(call);
  CutForCache(call);
  CutForTasks();
  for (int axis = 0; axis < kAxes; ++axis) pieces *= CeilDiv(extents[axis], piece[axis]);
  if (copies_input) box = ImageBox(g, {piece[kZ], piece[kY], piece[kX]}, filter.unit_inputs());
  FitWindowToInput(call);
  ChooseOrder();
  const double tile_row_bytes =
      static_cast<double>(key.y.outputs * y.stride * x.stride) * static_cast<double>(piece[kX]) *
      static_cast<double>(piece[kUnit] * filter.unit_inputs() * BytesOf(g.dtype));
  band_tiles = copies_input ? piece[kY] : 1 + static_cast<int64_t>(kBandBytes / tile_row_bytes);
  DescribeEpilogue(call);
  LayOutScratch(call);
}

void SlidingSchedule::ChooseTile(const SlidingCall& call) {
  const auto& [z, y, x] = call.image.windows;
  const int64_t inputs = call.filter.group_inputs;
  const bool whole_row = x.taps <= kMostWindowColumns && x.taps * inputs <= kMostWindowRowDepth;
  const bool whole_plane = whole_row && y.taps <= kMostWindowRows && !key.has_runs;
  const int64_t window_columns =
      whole_row
          ? x.taps
          : std::max<int64_t>(1, std::min(kMostWindowColumns, kMostWindowRowDepth / inputs) / 2);

  // The registers that the sums leave hold weights and inputs, and later serve the epilogue.
  const bool few_registers = call.filter.lanes == 8;
  int64_t pixels = few_registers ? 12 : 20;
  int64_t rows = few_registers ? 3 : 2;
  int64_t most_rows = kMostTileRows;
  if (inputs == 1 && !whole_plane) {
    // Rows would share only weights, and near the padding they would take single steps.
    rows = most_rows = 1;
    pixels = few_registers ? 10 : 14;
  } else if (inputs == 1 && !few_registers) {
    rows = y.output % 4 == 0 || y.output > 16 ? 4 : 3;
    pixels = 21;
  } else if (inputs == 1 && !copies_input && x.element_stride % kAliasingElements == 0) {
    // Each line is read again for the next block, so a tile should take few ways of its set.
    rows = 2;
    pixels = 8;
  }
  const int64_t columns = EqualPart(x.output, pixels / std::min(rows, y.output));
  rows = EqualPart(y.output, std::min(most_rows, pixels / columns));
  key.y = KernelAxis(y, rows, whole_plane ? y.taps : 1);
  key.x = KernelAxis(x, columns, window_columns);
}

void SlidingSchedule::CutForCache(const SlidingCall& call) {
  const SlidingFilter& filter = call.filter;
  const double limit = kL2ShareOfCopies * static_cast<double>(HostCpu().l2_bytes);
  double most_units = prepares_filter ? limit / static_cast<double>(filter.unit_bytes())
                                      : static_cast<double>(extents[kUnit]);
  const auto outputs = [](const Extents& part) {
    return static_cast<double>(part[kZ] * part[kY] * part[kX]);
  };
  const auto bytes = [&](const Extents& part) {
    const double inputs =
        copies_input ? ImageBox(call.image, {part[kZ], part[kY], part[kX]}, 1).pixels() : 0;
    return sizeof(float) *
           (inputs * static_cast<double>(filter.unit_inputs()) +
            (transposes_output
                 ? outputs(part) * static_cast<double>(filter.unit_blocks * filter.lanes)
                 : 0));
  };
  if (copies_input || transposes_output) {
    double size = bytes(piece);
    while (size > limit) {
      // Halves the axis that adds least overlap.
      Extents best = piece;
      double best_cost = HUGE_VAL;
      for (const auto& [axis, unit] :
           {std::pair{kZ, 1}, {kY, key.y.outputs}, {kX, key.x.outputs}}) {
        Extents half = piece;
        half[axis] = RoundUp(CeilDiv(piece[axis], 2), piece[axis] > unit ? unit : 1);
        if (half[axis] >= piece[axis]) continue;
        const bool short_rows = axis == kX && half[kX] < kLeastCopiedRow;
        const double cost = bytes(half) / outputs(half) * (axis != kX ? 1 : (short_rows ? 2 : 1.1));
        if (cost >= best_cost) continue;
        best = half;
        best_cost = cost;
      }
      if (best == piece) break;
      piece = best;
      size = bytes(piece);
    }
    most_units = std::min(most_units, limit / std::max(size, 1.0));
  }
  piece[kUnit] = EqualPart(
      extents[kUnit],
      static_cast<int64_t>(std::clamp(most_units, 1.0, static_cast<double>(extents[kUnit]))));
}

// Cuts first where it costs nothing, and through tiles only at the last.
void SlidingSchedule::CutForTasks() {
  if (tasks == 1) return;
  const int64_t limit = std::max<int64_t>(1, CountOf(extents) / (kLeastPiecesPerTask * tasks));
  const std::pair<Axis, int64_t> cuts[] = {{kUnit, copies_input ? 1 : extents[kUnit]},
                                           {kZ, 1},
                                           {kY, key.y.outputs},
                                           {kX, 4 * key.x.outputs},

                                           {kX, key.x.outputs},
                                           {kUnit, 1},
                                           {kY, 1},
                                           {kX, 1}};
  for (const auto& [axis, least] : cuts) {
    const int64_t outputs = CountOf(piece);
    if (outputs <= limit) return;
    const int64_t fits = limit / (outputs / piece[axis]);
    piece[axis] = std::min(piece[axis], std::max(least, fits - fits % least));
  }
}

// A window needs its taps at constant distances. Without those, each tap is a pass.
void SlidingSchedule::FitWindowToInput(const SlidingCall& call) {
  const ImagePatches::Geometry& g = call.image;
  const int64_t pixel_bytes =
      copies_input ? box.pixel_bytes() : g.windows[2].element_stride * BytesOf(g.dtype);
  const auto too_far = [&] {
    const int64_t last = key.x.Position(key.x.outputs - 1, key.x.taps - 1);
    return last > 0 && std::abs(pixel_bytes) > kMostBakedBytes / last;
  };
  if (box.has_stretch_for_each_tap(2) || too_far()) key.x.taps = key.y.taps = 1;
  if (box.has_stretch_for_each_tap(1)) key.y.taps = 1;
  if (too_far()) key.x.outputs = 1;
  if (key.x.outputs > 1 || key.x.taps > 1) key.pixel_bytes = static_cast<int32_t>(pixel_bytes);
}

void SlidingSchedule::ChooseOrder() {
  const SlidingKey::Axis& x = key.x;
  int64_t stretch = x.outputs;
  if (key.group_inputs > 1) {
    // All the channels of an input go to the same few accumulators, each in one chain.
    const int64_t stretches = CeilDiv(kWantedChains * x.stride, int64_t{key.y.outputs} * x.taps);
    stretch = x.dilation > 1 ? 1 : std::max<int64_t>(2, CeilDiv(x.outputs, stretches));
  } else if (key.y.taps * x.taps <= 9) {
    stretch = 0;
  }
  key.stretch = static_cast<uint8_t>(stretch);
}

void SlidingSchedule::DescribeEpilogue(const SlidingCall& call) {
  using Spacing = MatrixShape::Spacing;
  if (transposes_output) {
    key.epilogue.matrix_count = 1;
    key.epilogue.matrices[0] = {call.integer ? DType::kI32 : DType::kF32, Spacing::kStrided,
                                Spacing::kAdjacent};
    return;
  }
  key.epilogue = call.epilogue;
  for (int i = 0; i < call.epilogue.matrix_count; ++i) {
    const SlidingCall::Matrix& matrix = call.matrices[i];
    const bool same_pixels = matrix.pixel_bytes[1] == 0 && matrix.pixel_bytes[2] == 0;
    key.epilogue.matrices[i] = {matrix.dtype, same_pixels ? Spacing::kSame : Spacing::kStrided,
                                SpacingOfColumns(matrix.channel_bytes, matrix.dtype)};
  }
}

void SlidingSchedule::LayOutScratch(const SlidingCall& call) {
  const SlidingFilter& filter = call.filter;
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(scratch_bytes, scratch_bytes + RoundUp(bytes, kCacheLineBytes));
  };
  reserve((filter.depth + filter.depth / kRunDepth + 1) * int64_t{sizeof(SlidingPass)});
  if (prepares_filter) filter_offset = reserve(piece[kUnit] * filter.unit_bytes());
  if (copies_input) input_offset = reserve(piece[kUnit] * box.panel_bytes());
  if (!transposes_output) return;
  sums_pixel_bytes = RoundUp(piece[kUnit] * filter.unit_outputs(), filter.lanes) * 4;
  // So that the pixels do not fall in few cache sets.
  if (sums_pixel_bytes % 256 == 0) sums_pixel_bytes += kCacheLineBytes;
  sums_offset = reserve(piece[kZ] * piece[kY] * piece[kX] * sums_pixel_bytes);
}

SlidingSchedule::Piece SlidingSchedule::TakePiece(Range& indices) const {
  Piece ranges;
  int64_t index = indices.begin++;
  for (const Axis axis : order | std::views::reverse) {
    int64_t first = 0;
    if (piece[axis] < extents[axis]) {
      const int64_t count = CeilDiv(extents[axis], piece[axis]);
      first = index % count * piece[axis];
      index /= count;
    }
    ranges[axis] = {first, std::min(extents[axis], first + piece[axis])};
  }
  if (order.back() == kUnit) {
    Range& units = ranges[kUnit];
    const int64_t more =
        std::min(indices.size(), CeilDiv(extents[kUnit] - units.end, piece[kUnit]));
    units.end = std::min(extents[kUnit], units.end + more * piece[kUnit]);
    indices.begin += more;
  }
  return ranges;
}

// Counting outputs piece by piece, it is the piece that holds the first of the part's.
int64_t SlidingSchedule::FirstPieceOf(int64_t part, int64_t parts) const {
  if (part == 0 || part == parts) return part == 0 ? 0 : pieces;
  int64_t outputs = CountOf(extents);  // Of the pieces that have the same place on the axes so far.
  int64_t before = outputs / parts * part + outputs % parts * part / parts;
  int64_t index = 0;
  for (const Axis axis : order) {
    const int64_t slice = outputs / extents[axis];
    const int64_t place = before / (slice * piece[axis]);
    before %= slice * piece[axis];
    outputs = slice * std::min(piece[axis], extents[axis] - place * piece[axis]);
    index = index * CeilDiv(extents[axis], piece[axis]) + place;
  }
  return index;
}

Range SlidingSchedule::PiecesOf(int64_t part, int64_t parts) const {
  return {FirstPieceOf(part, parts), FirstPieceOf(part + 1, parts)};
}

std::string SlidingSchedule::Describe(const SlidingCall& call) const {
  const SlidingFilter& filter = call.filter;
  return StringPrintf(
      "Sliding kernels for %s, with %d of %d lanes in use: tiles of %dx%d pixels, and passes of "
      "%dx%d taps. %d pieces of %dx%dx%d pixels by %d channels, on %d task%s. The image is %s; the "
      "filter is %s%s.",
      filter.group_inputs == 1 ? "a depthwise filter"
                               : StringPrintf("groups of %d channels", filter.group_inputs),
      key.cols, filter.lanes, key.y.outputs, key.x.outputs, key.y.taps, key.x.taps, pieces,
      piece[kZ], piece[kY], piece[kX], filter.OutputsOf({0, piece[kUnit]}).size(), tasks,
      tasks == 1 ? "" : "s", copies_input ? "copied, a box of pixels at a time" : "read in place",
      prepares_filter ? "prepared by each task" : "prepacked, read in place",
      transposes_output ? "; the sums are transposed" : "");
}

}  // namespace kiln
