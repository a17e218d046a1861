// The loops around a sliding kernel:
//
//     for each piece                   prepare its filter, and copy its input, if need be
//       for each plane, band of rows
//         for each run of like tiles   list their passes
//           for each row of tiles      one call for all the whole blocks
//       transpose its sums, if need be

#include "kiln/ops/conv/sliding/sliding_loop.h"

#include <algorithm>
#include <cstring>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/portable/sliding.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// With sixteen registers, as many as leave room for any epilogue.
constexpr int64_t kTransposedChannels = 8;

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): RunPiece sets what kernels will read.
SlidingLoop::SlidingLoop(const SlidingCall& call, const SlidingSchedule& schedule,
                         const Means& means)
    : call_(call), schedule_(schedule), means_(means), key_(schedule.key) {
  args_.passes = reinterpret_cast<SlidingPass*>(means.scratch);
  args_.filter_block_bytes = call.filter.block_bytes();
  args_.zero_point.fill(call.image_zero_point);
}

absl::Status SlidingLoop::RunPieces(Range indices) {
  while (!indices.empty()) {
    piece_ = schedule_.TakePiece(indices);
    KILN_RETURN_IF_ERROR(RunPiece());
  }
  return absl::OkStatus();
}

absl::Status SlidingLoop::RunPiece() {
  using enum SlidingSchedule::Axis;
  const ImagePatches::Geometry& g = call_.image;
  channels_ = call_.filter.OutputsOf(piece_[kUnit]);
  KILN_RETURN_IF_ERROR(PrepareFilter(piece_[kUnit]));

  const Range inputs = call_.filter.InputsOf(piece_[kUnit]);
  if (schedule_.copies_input) {
    input_ =
        schedule_.box.Copy(g, piece_[kImage].begin, {piece_[kZ], piece_[kY], piece_[kX]}, inputs,
                           means_.scratch + schedule_.input_offset, Packer(means_.packers));
    input_unit_bytes_ = schedule_.box.panel_bytes();
  } else {
    input_ = PixelMap::InPlace(g, piece_[kImage].begin, inputs.begin);
    input_unit_bytes_ = call_.filter.unit_inputs() * BytesOf(g.dtype);
  }
  const int64_t pixel_bytes = schedule_.sums_pixel_bytes;
  const int64_t row_bytes = piece_[kX].size() * pixel_bytes;
  sums_ = {means_.scratch + schedule_.sums_offset,
           DType::kF32,
           0,
           {piece_[kY].size() * row_bytes, row_bytes, pixel_bytes},
           sizeof(float)};

  // Every row has the same runs of tiles, and they are slow to find if the filter is dilated.
  std::array<TileRun, 16> first_runs;
  size_t known_runs = 0;
  for (int64_t z = piece_[kZ].begin; z < piece_[kZ].end; ++z) {
    for (Range ys = piece_[kY]; !ys.empty();) {
      const TileRun rows =
          TileRun::First(g.windows[1], ys, schedule_.key.y.outputs, schedule_.band_tiles);
      size_t run = 0;
      for (Range xs = piece_[kX]; !xs.empty(); ++run) {
        const TileRun columns =
            run < known_runs ? first_runs[run]
                             : TileRun::First(g.windows[2], xs, schedule_.key.x.outputs, xs.size());
        if (run == known_runs && run < first_runs.size()) first_runs[known_runs++] = columns;
        RunTiles(z, rows, columns);
        xs.begin = columns.end();
      }
      ys.begin = rows.end();
    }
  }
  if (schedule_.transposes_output) TransposeSums();
  return absl::OkStatus();
}

absl::Status SlidingLoop::PrepareFilter(Range units) {
  const std::byte* packed = call_.packed_filter;
  if (packed != nullptr) packed += units.begin * call_.filter.unit_bytes();
  std::byte* const prepared = means_.scratch + schedule_.filter_offset;
  filter_ = schedule_.prepares_filter ? prepared : packed;
  if (!schedule_.prepares_filter || units == prepared_units_) return absl::OkStatus();
  prepared_units_ = units;
  // A query's generated packers do nothing, but any other code would read the filter.
  if (packed == nullptr && (!means_.query_only || call_.filter_lines.kind == InputKind::kStrided))
    KILN_RETURN_IF_ERROR(
        call_.filter.Pack(call_.filter_lines, units, prepared, Packer(means_.packers)));
  if (call_.has_filter_zero_points() && !means_.query_only)
    SubtractZeroPoints(units, packed != nullptr ? packed : prepared, prepared);
  return absl::OkStatus();
}

void SlidingLoop::SubtractZeroPoints(Range units, const std::byte* packed,
                                     std::byte* target) const {
  const SlidingFilter& filter = call_.filter;
  const SlidingCall::Matrix& given = call_.filter_zero_points;
  std::array<double, kPanelWidth> values;
  values.fill(call_.filter_zero_point);
  for (int64_t block = units.begin * filter.unit_blocks; block < units.end * filter.unit_blocks;
       ++block) {
    if (given.data != nullptr) {
      const Range outputs = filter.OutputsOfBlock(block);
      ReadElements(given.data + outputs.begin * given.channel_bytes, given.dtype, 0,
                   given.channel_bytes / BytesOf(given.dtype),
                   absl::MakeSpan(values.data(), outputs.size()));
    }
    // Every ISA's vector is a whole number of these.
    using Quad [[gnu::vector_size(16)]] = float;
    std::array<Quad, kPanelWidth / 4> zero_points;
    for (int64_t lane = 0; lane < filter.lanes; ++lane)
      zero_points[lane / 4][lane % 4] = static_cast<float>(values[lane]);
    for (int64_t i = 0; i < filter.depth * filter.lanes / 4; ++i) {
      Quad weights;
      std::memcpy(&weights, packed, sizeof(weights));
      weights -= zero_points[i & (filter.lanes / 4 - 1)];
      std::memcpy(target, &weights, sizeof(weights));
      packed += sizeof(weights);
      target += sizeof(weights);
    }
  }
}

void SlidingLoop::RunTiles(int64_t z, const TileRun& rows, const TileRun& columns) {
  const SlidingFilter& filter = call_.filter;
  ListPasses(call_, input_, z, rows, columns, key_, reinterpret_cast<SlidingPass*>(means_.scratch));
  place_ = {z, rows.first, columns.first};
  place_bytes_ = input_.origin_bytes;
  for (int axis = 0; axis < 3; ++axis)
    place_bytes_ += place_[axis] * call_.image.windows[axis].stride * input_.position_bytes[axis];
  args_.image_row_bytes = input_.position_bytes[1];
  args_.image_tile_bytes = columns.size * key_.x.stride * input_.position_bytes[2];
  args_.tiles = columns.tiles;
  tile_rows_ = rows.tiles;

  if (filter.unit_blocks == 1) {
    args_.image_block_bytes = input_unit_bytes_;
    const int64_t whole = channels_.size() / filter.unit_outputs();
    RunBlocks(0, whole, filter.unit_outputs());
    RunBlocks(whole, 1, channels_.size() - whole * filter.unit_outputs());
    return;
  }
  args_.image_block_bytes = 0;
  const int64_t whole = filter.group_outputs / filter.lanes;
  for (int64_t unit = 0; unit < piece_[SlidingSchedule::kUnit].size(); ++unit) {
    RunBlocks(unit * filter.unit_blocks, whole, filter.lanes);
    RunBlocks(unit * filter.unit_blocks + whole, 1, filter.group_outputs % filter.lanes);
  }
}

void SlidingLoop::RunBlocks(int64_t block, int64_t count, int64_t cols) {
  if (count == 0 || cols == 0) return;
  const SlidingFilter& filter = call_.filter;
  const int64_t unit = block / filter.unit_blocks;
  const int64_t channel = unit * filter.unit_outputs() + block % filter.unit_blocks * filter.lanes;
  key_.cols = static_cast<uint8_t>(cols);
  key_.groups = static_cast<uint8_t>(CeilDiv(cols, filter.group_outputs));
  args_.blocks = count;
  args_.image = input_.data + (place_bytes_ + unit * input_unit_bytes_);
  args_.filter = filter_ + block * args_.filter_block_bytes;
  for (int i = 0; i < key_.epilogue.matrix_count; ++i) {
    const SlidingCall::Matrix& matrix = schedule_.transposes_output ? sums_ : call_.matrices[i];
    args_.output.matrices[i] = {Locate(matrix, place_, channels_.begin + channel),
                                matrix.pixel_bytes[2], matrix.channel_bytes};
    args_.wrap_bytes[i] = matrix.pixel_bytes[1] - (key_.x.outputs - 1) * matrix.pixel_bytes[2];
  }
  const SlidingFunction kernel = KernelOf(key_);
  for (int64_t row = 1;; ++row) {
    Call(kernel, key_);
    if (row == tile_rows_) return;
    args_.image += int64_t{key_.y.outputs} * key_.y.stride * args_.image_row_bytes;
    for (int i = 0; i < key_.epilogue.matrix_count; ++i) {
      const SlidingCall::Matrix& matrix = schedule_.transposes_output ? sums_ : call_.matrices[i];
      args_.output.matrices[i].data += key_.y.outputs * matrix.pixel_bytes[1];
    }
  }
}

// The sums start at the piece's corner, and any other matrix at the output's.
const std::byte* SlidingLoop::Locate(const SlidingCall::Matrix& matrix,
                                     const std::array<int64_t, 3>& place, int64_t channel) const {
  const bool in_piece = &matrix == &sums_;
  int64_t bytes = piece_[SlidingSchedule::kImage].begin * matrix.image_bytes +
                  (channel - (in_piece ? channels_.begin : 0)) * matrix.channel_bytes;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t corner = in_piece ? piece_[SlidingSchedule::kZ + axis].begin : 0;
    bytes += (place[axis] - corner) * matrix.pixel_bytes[axis];
  }
  return matrix.data + bytes;
}

void SlidingLoop::TransposeSums() {
  using enum SlidingSchedule::Axis;
  SlidingKey key = {.job = SlidingKey::Job::kTranspose,
                    .family = key_.family,
                    .integer = key_.integer,
                    .epilogue = call_.epilogue};
  const int64_t columns = piece_[kX].size();
  bool rows_adjoin = true;
  for (int i = 0; i < key.epilogue.matrix_count; ++i) {
    const SlidingCall::Matrix& matrix = call_.matrices[i];
    key.epilogue.matrices[i] = {
        matrix.dtype,
        matrix.channel_bytes == 0 ? MatrixShape::Spacing::kSame : MatrixShape::Spacing::kStrided,
        SpacingOfColumns(matrix.pixel_bytes[2], matrix.dtype)};
    rows_adjoin &= matrix.pixel_bytes[1] == columns * matrix.pixel_bytes[2];
  }
  const int64_t rows = rows_adjoin ? piece_[kY].size() : 1;
  args_.image_row_bytes = schedule_.sums_pixel_bytes;
  for (int64_t z = piece_[kZ].begin; z < piece_[kZ].end; ++z) {
    for (int64_t y = piece_[kY].begin; y < piece_[kY].end; y += rows)
      TransposeStretch(key, {z, y, piece_[kX].begin}, rows * columns);
  }
}

// The pixels from `place` on are evenly spaced in every matrix.
void SlidingLoop::TransposeStretch(SlidingKey& key, std::array<int64_t, 3> place, int64_t pixels) {
  const int64_t first_x = place[2];
  for (int64_t channel = channels_.begin; channel < channels_.end;) {
    const int64_t rows = std::min(kTransposedChannels, channels_.end - channel);
    key.y.outputs = static_cast<int32_t>(rows);
    args_.blocks = (channels_.end - channel) / rows;
    for (int64_t pixel = 0; pixel < pixels; pixel += args_.tiles * key.cols) {
      key.cols = static_cast<uint8_t>(std::min(call_.filter.lanes, pixels - pixel));
      args_.tiles = (pixels - pixel) / key.cols;
      place[2] = first_x + pixel;
      args_.image = Locate(sums_, place, channel);
      for (int i = 0; i < key.epilogue.matrix_count; ++i) {
        const SlidingCall::Matrix& matrix = call_.matrices[i];
        args_.output.matrices[i] = {Locate(matrix, place, channel), matrix.channel_bytes,
                                    matrix.pixel_bytes[2]};
      }
      Call(KernelOf(key), key);
    }
    channel += args_.blocks * rows;
  }
}

SlidingFunction SlidingLoop::KernelOf(const SlidingKey& key) {
  const auto real = [](const SlidingKey::Axis& axis) {
    return int64_t{axis.first} << 32 | axis.end;
  };
  const Variant variant = {real(key.y), real(key.x),
                           key.y.outputs << 24 | key.x.outputs << 16 | key.cols << 8 |
                               static_cast<int>(key.job) << 1 | (key.has_steps ? 1 : 0)};
  const auto end = known_.begin() + std::min(lookups_, known_.size());
  auto known = std::ranges::find(known_.begin(), end, variant, &KnownKernel::variant);
  if (known == end) {
    known = known_.begin() + lookups_++ % known_.size();
    *known = {variant, means_.find_kernel(key)};
  }
  return known->function;
}

void SlidingLoop::Call(SlidingFunction kernel, const SlidingKey& key) const {
  if (kernel != nullptr)
    kernel(&args_);
  else if (!means_.query_only)
    SlidePortably(key, args_);
}

}  // namespace kiln
