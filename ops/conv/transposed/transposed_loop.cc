//     for each phase of the box             its patches are sorted into patterns, as Conv's are
//       for each strip of the filter        stays in L2
//         for each pattern                  its segments skip the taps that lie off the image
//           for each tile of gathered rows  each of which knows its own place in the output

#include "kiln/ops/conv/transposed/transposed_loop.h"

#include <algorithm>
#include <cstring>

#include "kiln/ops/gemm/segments.h"

namespace kiln {

TransposedLoop::TransposedLoop(const DenseTransposed& filter, const TransposedCall& call,
                               const TransposedSchedule& schedule, KernelCache& kernels,
                               std::byte* scratch)
    : filter_(filter),
      shape_(filter.shape()),
      pixels_(call.pixels),
      schedule_(schedule),
      kernels_(kernels),
      scratch_(scratch),
      tiles_(schedule.tile, kernels) {
  if (schedule.buffered) writer_.emplace(pixels_, schedule.tile.kernel_family(), kernels);
  args_.b_panel_bytes = filter.panel_bytes();
  args_.b_step_bytes = kPanelStepBytes;
  args_.segments = scratch_.At<Segment>(schedule.scratch.segments);
  args_.sums = scratch_.At(schedule.scratch.tile_sums);
}

void TransposedLoop::Run(int64_t unit_index) {
  const TransposedSchedule::Unit last = std::exchange(unit_, schedule_.UnitAt(unit_index));
  if (unit_.group != last.group || unit_.panels != last.panels)
    panels_ = filter_.Panels(unit_.group, unit_.panels, scratch_.At(schedule_.scratch.panels));
  if (unit_.group != last.group || unit_.box_index != last.box_index) FetchInput();

  int64_t first_pixel = 0;
  for (int64_t i = 3, pitch = 1; i >= 0; --i) {
    row_pitches_[i] = pitch;
    first_pixel += unit_.box[i].begin * pitch;
    pitch *= writer_ ? unit_.box[i].size() : schedule_.output.extents[i];
  }
  if (filter_.joins_phases()) {
    RunJoinedPhases();
    return WriteSums({0, shape_.outputs});
  }
  const Range cols = {unit_.panels.begin * kPanelWidth,
                      std::min(shape_.outputs, unit_.panels.end * kPanelWidth)};
  const int64_t group_begin = unit_.group * shape_.outputs;
  if (!writer_) {
    first_row_ = PixelWriter::Locate(pixels_, first_pixel, args_.matrices);
    first_col_ = group_begin;
    return RunPhases(cols);
  }
  for (int64_t col = cols.begin; col < cols.end; col += PixelWriter::kMostChannels) {
    const Range some = {col, std::min(cols.end, col + PixelWriter::kMostChannels)};
    args_.matrices[0] = {scratch_.At(schedule_.scratch.sums), PixelWriter::PixelBytes(some.size()),
                         4};
    first_col_ = -col;
    RunPhases(some);
    WriteSums({group_begin + some.begin, group_begin + some.end});
  }
}

void TransposedLoop::FetchInput() {
  const ImageBatch& input = schedule_.input;
  PixelBox box = unit_.box;
  for (int i = 0; i < 4; ++i) {
    if (i > 0) box[i] = input.Clipped(i, shape_.spatial[i - 1].InputsUnder(box[i]));
    first_input_[i] = box[i].begin;
  }
  const Range channels = {unit_.group * shape_.channels, (unit_.group + 1) * shape_.channels};
  image_ = {.data = input.At(first_input_, channels.begin),
            .images = box[0].size(),
            .channels = shape_.channels,
            .channel_stride = 1};
  Position strides = input.strides;
  if (const int width = schedule_.copy_width; width > 0) {
    const PanelTarget copy = {scratch_.At(schedule_.scratch.copy),
                              schedule_.scratch.copy_panel_bytes};
    input.Copy(box, channels, width, copy, Packer(kernels_));
    image_.data = copy.data;
    if (width < shape_.channels) image_.panels = {width, copy.panel_bytes};
    for (int64_t i = 3, stride = width; i >= 0; stride *= box[i--].size()) strides[i] = stride;
  }
  image_.image_stride = strides[0];
  for (int i = 0; i < 3; ++i) {
    image_.windows[i] = {.input = box[i + 1].size(),
                         .dilation = shape_.spatial[i].input_step,
                         .element_stride = strides[i + 1]};
  }
}

void TransposedLoop::RunPhases(Range cols) {
  const auto phases = [&](int i) { return std::min(schedule_.cell_size[i], unit_.box[i].size()); };
  for (int64_t z = 0; z < phases(1); ++z) {
    for (int64_t y = 0; y < phases(2); ++y) {
      for (int64_t x = 0; x < phases(3); ++x) RunPhase({0, z, y, x}, cols);
    }
  }
}

// `first` is the phase's first position in the box.
void TransposedLoop::RunPhase(const Position& first, Range cols) {
  ImagePatches::Geometry geometry = image_;
  std::array<int64_t, 3> indices = {};
  int64_t depth = shape_.channels;
  for (int i = 0; i < 3; ++i) {
    const TransposedAxis& axis = shape_.spatial[i];
    const TransposedAxis::Phase phase = axis.PhaseAt(unit_.box[i + 1].begin + first[i + 1]);
    Window& window = geometry.windows[i];
    window.output = CeilDiv(unit_.box[i + 1].size() - first[i + 1], axis.stride);
    window.taps = std::max<int64_t>(1, phase.taps);
    window.pad_before = phase.taps > 0 ? first_input_[i + 1] - phase.first_input : 0;
    indices[i] = phase.index;
    depth *= phase.taps;
  }
  Multiply(geometry, &first, depth,
           panels_ + shape_.TapsBefore(indices) * shape_.channels * kPanelStepBytes, cols);
}

void TransposedLoop::RunJoinedPhases() {
  ImagePatches::Geometry geometry = image_;
  // Counted from the padding, a position over the stride is its cell, and the rest its phase.
  std::array<Range, 3> positions;
  for (int i = 0; i < 3; ++i) {
    const TransposedAxis& axis = shape_.spatial[i];
    positions[i] = {unit_.box[i + 1].begin + axis.pad_before,
                    unit_.box[i + 1].end + axis.pad_before};
    const int64_t first_cell = positions[i].begin / axis.stride;
    positions[i] = {positions[i].begin - first_cell * axis.stride,
                    positions[i].end - first_cell * axis.stride};
    Window& window = geometry.windows[i];
    window.output = CeilDiv(positions[i].end, axis.stride);
    window.taps = axis.TapsOf(0);
    window.pad_before = first_input_[i + 1] - (first_cell - (window.taps - 1));
  }
  const int64_t phase_bytes = shape_.outputs * 4;
  const int64_t cell_bytes = filter_.columns() * 4;
  std::byte* const cells = scratch_.At(schedule_.scratch.cell_sums);
  args_.matrices[0] = {cells, cell_bytes, 4};
  Multiply(geometry, nullptr, shape_.most_taps() * shape_.channels, panels_,
           {0, filter_.columns()});

  const auto& [z_cells, y_cells, x_cells] = geometry.windows;
  const Position& size = schedule_.cell_size;
  std::byte* pixel = scratch_.At(schedule_.scratch.sums);
  for (int64_t image = 0; image < geometry.images; ++image) {
    for (int64_t z = positions[0].begin; z < positions[0].end; ++z) {
      for (int64_t y = positions[1].begin; y < positions[1].end; ++y) {
        const std::byte* cell =
            cells +
            ((image * z_cells.output + z / size[1]) * y_cells.output + y / size[2]) *
                x_cells.output * cell_bytes +
            (z % size[1] * size[2] + y % size[2]) * size[3] * phase_bytes;
        for (int64_t i = 0, phase = positions[2].begin; i < positions[2].size();
             ++i, pixel += kPanelStepBytes) {
          std::memcpy(pixel, cell + phase * phase_bytes, kPanelStepBytes / 2);
          if (++phase < size[3]) continue;
          phase = 0;
          cell += cell_bytes;
        }
      }
    }
  }
}

void TransposedLoop::Multiply(const ImagePatches::Geometry& geometry, const Position* first,
                              int64_t depth, const std::byte* filter, Range cols) {
  const ImagePatches patches(geometry);
  FetchedBlock lhs;
  lhs.locator = patches.locator();
  lhs.step_bytes = args_.a_step_bytes = lhs.locator->step_bytes();
  FetchedBlock rhs;
  rhs.step_bytes = kPanelStepBytes;
  auto* const rows = scratch_.At<GatheredRow>(schedule_.scratch.rows);
  auto* const groups = scratch_.At<RowLocator::Group>(schedule_.scratch.row_groups);
  const int64_t group_count = lhs.locator->SortLines({0, patches.lines()}, 0, rows, groups);
  if (first != nullptr) PlaceRows(geometry, *first, patches.lines());

  args_.a = lhs.locator->base();
  const TileKey& tile = schedule_.tile;
  for (int64_t col = cols.begin; col < cols.end; col += tile.cols) {
    args_.b = filter + (col / kPanelWidth - unit_.panels.begin) * args_.b_panel_bytes;
    args_.col = first_col_ + col;
    for (const RowLocator::Group& group : absl::MakeSpan(groups, group_count)) {
      if (col == cols.begin || group_count > 1) {
        ListSegments(tile, {0, depth}, depth, lhs, rhs, group.pattern,
                     scratch_.At<Segment>(schedule_.scratch.segments));
      }
      args_.gathered = rows + group.first;
      tiles_.RunStrip(group.count, std::min<int64_t>(tile.cols, cols.end - col), args_);
    }
  }
}

// Turns each gathered row from a position of the phase into a row of the output.
void TransposedLoop::PlaceRows(const ImagePatches::Geometry& phase, const Position& first,
                               int64_t count) {
  const auto& [z, y, x] = phase.windows;
  const Position& steps = schedule_.cell_size;
  Range line;  // The positions that share the last one's line along x.
  int64_t line_row = 0;
  for (GatheredRow& row : absl::MakeSpan(scratch_.At<GatheredRow>(schedule_.scratch.rows), count)) {
    if (!line.Contains(row.row)) {
      const int64_t index = row.row / x.output;
      const int64_t plane = index / y.output;
      line = {index * x.output, (index + 1) * x.output};
      line_row = first_row_ + plane / z.output * row_pitches_[0] +
                 (first[1] + plane % z.output * steps[1]) * row_pitches_[1] +
                 (first[2] + index % y.output * steps[2]) * row_pitches_[2] + first[3];
    }
    row.row = line_row + (row.row - line.begin) * steps[3];
  }
}

void TransposedLoop::WriteSums(Range channels) {
  const PixelBox& box = unit_.box;
  const Position& extents = schedule_.output.extents;
  // The box's pixels are consecutive in the output, up to the innermost axis that it cuts.
  int cut = 3;
  while (cut > 0 && box[cut].size() == extents[cut]) --cut;
  const int64_t stretch = box[cut].size() * row_pitches_[cut];
  for (int64_t row = 0; row < box[0].size() * row_pitches_[0]; row += stretch) {
    int64_t pixel = 0;
    for (int i = 0; i < 4; ++i)
      pixel = pixel * extents[i] + box[i].begin + row / row_pitches_[i] % box[i].size();
    writer_->Write(
        scratch_.At(schedule_.scratch.sums) + row * PixelWriter::PixelBytes(channels.size()),
        {pixel, pixel + stretch}, channels);
  }
}

}  // namespace kiln
