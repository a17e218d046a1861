//     for each row of the unit's tiles     transform the inputs, into a row of each plane
//     for each plane                       multiply it by the filter's, in ordinary microkernels
//     for each row of the unit's tiles     transform the products, and run the epilogue
//
// A tile at the image's edge has a transform of its own, which knows where the padding is.

#include "kiln/ops/conv/winograd/winograd_loop.h"

#include <algorithm>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/portable/winograd.h"
#include "kiln/ops/gemm/segments.h"

namespace kiln {
namespace {

// Those of `side` positions from `first` that lie in 0..extent, counted from `first`.
Range PartInside(int64_t first, int64_t side, int64_t extent) {
  const Range inside = {std::max<int64_t>(0, -first), std::min(side, extent - first)};
  return inside.empty() ? Range{} : inside;
}

// The positions of the image that so many outputs read, from this one on.
Range InputsUnder(const Window& window, int64_t output, int64_t count) {
  const int64_t first = output - window.pad_before;
  return {std::clamp<int64_t>(first, 0, window.input),
          std::clamp<int64_t>(first + count + 2, 0, window.input)};
}

WinogradKey::Part PartOf(Range rows, Range cols) {
  if (rows.empty() || cols.empty()) return {};
  return {static_cast<uint8_t>(rows.begin), static_cast<uint8_t>(rows.end),
          static_cast<uint8_t>(cols.begin), static_cast<uint8_t>(cols.end)};
}

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only what is used of known_ is set.
WinogradLoop::WinogradLoop(Engine& engine, const WinogradCall& call,
                           const WinogradSchedule& schedule, const std::byte* planes,
                           std::byte* scratch)
    : engine_(engine),
      call_(call),
      schedule_(schedule),
      tile_(call.filter.tile),
      lanes_(schedule.product.kernel_family().lanes),
      planes_(planes),
      scratch_(scratch),
      products_(schedule.product, engine.cache()) {
  FetchedBlock lhs;
  FetchedBlock rhs;
  lhs.step_bytes = sizeof(float);
  rhs.step_bytes = kPanelStepBytes;
  ListSegments(schedule.product, {0, call.filter.channels}, call.filter.channels, lhs, rhs,
               /*pattern=*/0, reinterpret_cast<Segment*>(scratch + schedule.scratch.segments));
  args_.line_rows = call.x.output;
}

absl::Status WinogradLoop::Run(int64_t unit_index) {
  const WinogradSchedule::Unit last = std::exchange(unit_, schedule_.UnitAt(unit_index));
  if (planes_ == nullptr && (unit_.group != last.group || unit_.cols != last.cols)) {
    const Range panels = {unit_.cols.begin / kPanelWidth, CeilDiv(unit_.cols.end, kPanelWidth)};
    KILN_RETURN_IF_ERROR(call_.filter.Transform(
        engine_, unit_.group, panels, scratch_ + schedule_.scratch.filter,
        call_.filter.PlaneBytes(panels.size()), scratch_ + schedule_.scratch.filter_panel));
  }
  if (unit_.group != last.group || unit_.tiles != last.tiles) TransformInputs();
  Multiply();
  TransformOutputs();
  return absl::OkStatus();
}

template <typename Visit>
void WinogradLoop::ForEachTileRow(Range tiles, int64_t most_tiles, Visit visit) const {
  for (int64_t tile = tiles.begin, count = 0; tile < tiles.end; tile += count) {
    const int64_t row = tile / schedule_.tiles_across;
    const int64_t col = tile % schedule_.tiles_across;
    count = std::min({most_tiles, tiles.end - tile, schedule_.tiles_across - col});
    visit(TileRow{row / schedule_.tiles_down, row % schedule_.tiles_down * tile_, col * tile_,
                  count, tile - tiles.begin});
  }
}

WinogradArgs::Grid WinogradLoop::GridOf(const WinogradSchedule::Planes& planes, int64_t row,
                                        int64_t channel) const {
  return {scratch_ + planes.offset + row * planes.row_bytes + channel * 4,
          (tile_ + 2) * planes.plane_bytes, planes.plane_bytes, planes.row_bytes};
}

void WinogradLoop::TransformInputs() {
  const ImageBatch& image = call_.image;
  const int64_t channels = call_.filter.channels;
  const int64_t group_begin = unit_.group * channels;
  const bool in_place = image.IsReadInPlace();
  ForEachTileRow(
      unit_.tiles, in_place ? INT64_MAX : WinogradSchedule::kMostCopiedTiles,
      [&](const TileRow& row) {
        const Range ys = InputsUnder(call_.y, row.y, tile_);
        const Range xs = InputsUnder(call_.x, row.x, row.count * tile_);
        if (in_place) {
          const std::byte* first = image.At({row.image, 0, ys.begin, xs.begin}, group_begin);
          return TransformInputRow(
              row, {const_cast<std::byte*>(first), image.strides[2] * 4, image.strides[3] * 4},
              xs.begin, {0, channels});
        }
        std::byte* const copy = scratch_ + schedule_.scratch.pixels;
        for (int64_t c = 0; c < channels; c += WinogradSchedule::kCopiedChannels) {
          const int64_t count = std::min(channels - c, WinogradSchedule::kCopiedChannels);
          const int64_t pixel_bytes = PixelWriter::PixelBytes(count);
          image.Copy({Range{row.image, row.image + 1}, {0, 1}, ys, xs},
                     {group_begin + c, group_begin + c + count}, static_cast<int>(pixel_bytes / 4),
                     {copy, 0}, Packer(engine_.cache()));
          TransformInputRow(row, {copy, xs.size() * pixel_bytes, pixel_bytes}, xs.begin,
                            {c, c + count});
        }
      });
}

// `pixels` start at the first row of the image under these tiles, and at the column `first_x`.
void WinogradLoop::TransformInputRow(const TileRow& row, const WinogradArgs::Grid& pixels,
                                     int64_t first_x, Range channels) {
  const int64_t side = tile_ + 2;
  const Range rows = PartInside(row.y - call_.y.pad_before, side, call_.y.input);
  for (int64_t done = 0, count = 0; done < row.count; done += count) {
    const int64_t x = row.x + done * tile_ - call_.x.pad_before;
    const Range cols = PartInside(x, side, call_.x.input);
    count =
        cols.size() < side ? 1 : std::min(row.count - done, (call_.x.input - side - x) / tile_ + 1);
    args_.source = {pixels.data + (cols.empty() ? 0 : x + cols.begin - first_x) * pixels.col_bytes,
                    pixels.row_bytes, pixels.col_bytes, tile_ * pixels.col_bytes};
    args_.target = GridOf(schedule_.inputs, row.first + done, channels.begin);
    args_.tiles = count;
    Transform({.stage = WinogradStage::kInput, .part = PartOf(rows, cols)}, channels.size());
  }
}

// This unit's outputs and the next one's inputs, where their rows are dense.
void WinogradLoop::ListPixelsToCome(LinePrefetcher& prefetcher) {
  std::array<MatrixRef, kMaxMatrices>& matrices = args_.output.matrices;
  ForEachTileRow(unit_.tiles, INT64_MAX, [&](const TileRow& row) {
    const int64_t width = std::min(row.count * tile_, call_.x.output - row.x);
    const int64_t first = PixelWriter::Locate(
        call_.pixels, (row.image * call_.y.output + row.y) * call_.x.output + row.x, matrices);
    const MatrixRef& output = matrices[0];
    if (!schedule_.fuses || output.row_bytes != unit_.cols.size() * output.col_bytes) return;
    for (int64_t y = 0; y < std::min(tile_, call_.y.output - row.y); ++y)
      prefetcher.Add(output.data + (first + y * call_.x.output) * output.row_bytes,
                     width * output.row_bytes);
  });
  const ImageBatch& image = call_.image;
  if (!image.IsReadInPlace() || image.strides[3] != call_.filter.channels) return;
  const Range next = {unit_.tiles.end,
                      std::min(schedule_.tiles(), unit_.tiles.end + unit_.tiles.size())};
  ForEachTileRow(next, INT64_MAX, [&](const TileRow& row) {
    const Range ys = InputsUnder(call_.y, row.y, tile_);
    const Range xs = InputsUnder(call_.x, row.x, row.count * tile_);
    // The tiles above have read the first two rows.
    for (int64_t y = row.y > 0 ? ys.begin + 2 : ys.begin; y < ys.end; ++y)
      prefetcher.Add(image.At({row.image, 0, y, xs.begin}, 0), xs.size() * image.strides[3] * 4);
  });
}

void WinogradLoop::Multiply() {
  const WinogradFilter& filter = call_.filter;
  const TileKey& key = schedule_.product;
  const int64_t rows = unit_.tiles.size();
  const int64_t cols = RoundUp(unit_.cols.size(), lanes_);
  const int64_t plane_bytes =
      filter.PlaneBytes(planes_ != nullptr ? filter.panels() : CeilDiv(cols, kPanelWidth));
  const std::byte* b = planes_ != nullptr
                           ? planes_ + unit_.group * filter.group_bytes() +
                                 unit_.cols.begin / kPanelWidth * filter.panel_bytes()
                           : scratch_ + schedule_.scratch.filter;
  TileArgs& args = args_.output;
  args.a_row_bytes = schedule_.inputs.row_bytes;
  args.a_step_bytes = sizeof(float);
  args.b_panel_bytes = filter.panel_bytes();
  args.b_step_bytes = kPanelStepBytes;
  args.segments = reinterpret_cast<const Segment*>(scratch_ + schedule_.scratch.segments);
  args.sums = scratch_ + schedule_.scratch.tile_sums;
  // While the tiles of one strip run, they fetch the next strip, each a share of it.
  const int64_t turn_bytes = int64_t{key.unroll} * kPanelStepBytes;
  args.prefetch_turn_bytes = CeilDiv(turn_bytes, CeilDiv(rows, key.rows)) - turn_bytes;
  args.prefetch_tile_bytes = filter.panel_bytes();
  const int64_t prefetch_bytes =
      filter.channels / key.unroll * args.prefetch_turn_bytes + args.prefetch_tile_bytes;

  LinePrefetcher pixels;
  if (schedule_.prefetches_pixels) ListPixelsToCome(pixels);
  pixels.SpreadOver(filter.planes() * CeilDiv(cols, key.cols));

  for (int64_t plane = 0; plane < filter.planes(); ++plane, b += plane_bytes) {
    args.matrices[0] = {
        scratch_ + schedule_.products.offset + plane * schedule_.products.plane_bytes,
        schedule_.products.row_bytes, sizeof(float)};
    for (int64_t col = 0; col < cols; col += key.cols) {
      const int64_t b_offset = col / kPanelWidth * filter.panel_bytes();
      args.a = scratch_ + schedule_.inputs.offset + plane * schedule_.inputs.plane_bytes;
      args.b = b + b_offset;
      args.row = 0;
      args.col = col;
      args.prefetch_offset =
          col + key.cols < cols ? key.panels() * filter.panel_bytes() : plane_bytes - b_offset;
      pixels.Step();
      products_.RunStrip(rows, std::min<int64_t>(key.cols, cols - col), args, prefetch_bytes);
    }
  }
}

void WinogradLoop::TransformOutputs() {
  ForEachTileRow(unit_.tiles, WinogradSchedule::kMostCopiedTiles, [&](const TileRow& row) {
    if (!schedule_.fuses || !TransformOutputRow(row, unit_.cols, nullptr)) WriteThroughScratch(row);
  });
}

bool WinogradLoop::TransformOutputRow(const TileRow& row, Range cols,
                                      const WinogradArgs::Grid* pixels) {
  const bool fused = pixels == nullptr;
  const int64_t width = std::min(row.count * tile_, call_.x.output - row.x);
  const auto variety = [&](int64_t tile_width) {
    return Variety{WinogradStage::kOutput, fused, 0,
                   PartOf(PartInside(row.y, tile_, call_.y.output), {0, tile_width})};
  };
  // The whole tiles, and then one that the image's edge cuts: their width, and how many they are.
  const std::array<std::pair<int64_t, int64_t>, 2> stretches = {
      {{tile_, width / tile_}, {width % tile_, width % tile_ > 0 ? 1 : 0}}};
  int64_t first_row = 0;
  if (fused) {
    // An operand may be the output itself, so nothing may be done twice.
    for (const auto& [tile_width, count] : stretches) {
      for (const int64_t channels : {std::min(lanes_, cols.size()), cols.size() % lanes_}) {
        Variety wanted = variety(tile_width);
        wanted.channels = static_cast<uint8_t>(channels);
        if (count > 0 && channels > 0 && Find(wanted) == nullptr) return false;
      }
    }
    first_row = PixelWriter::Locate(call_.pixels,
                                    (row.image * call_.y.output + row.y) * call_.x.output + row.x,
                                    args_.output.matrices);
  }
  int64_t done = 0;
  for (const auto& [tile_width, count] : stretches) {
    if (count == 0) continue;
    args_.source = GridOf(schedule_.products, row.first + done, cols.begin - unit_.cols.begin);
    if (!fused) {
      args_.target = *pixels;
      args_.target.data += done * pixels->tile_bytes;
    }
    args_.output.row = first_row + done * tile_;
    args_.output.col = unit_.group * call_.filter.outputs + cols.begin;
    args_.tiles = count;
    Transform(variety(tile_width), cols.size());
    done += count;
  }
  return true;
}

void WinogradLoop::WriteThroughScratch(const TileRow& row) {
  if (!writer_) {
    writer_.emplace(call_.pixels, schedule_.product.kernel_family(), engine_.cache());
  }
  const int64_t width = std::min(row.count * tile_, call_.x.output - row.x);
  const int64_t height = std::min(tile_, call_.y.output - row.y);
  const int64_t lines_at_once = width == call_.x.output ? height : 1;
  const int64_t group_begin = unit_.group * call_.filter.outputs;
  for (int64_t col = unit_.cols.begin; col < unit_.cols.end;
       col += WinogradSchedule::kCopiedChannels) {
    const Range cols = {col, std::min(unit_.cols.end, col + WinogradSchedule::kCopiedChannels)};
    const int64_t pixel_bytes = PixelWriter::PixelBytes(cols.size());
    const WinogradArgs::Grid pixels = {scratch_ + schedule_.scratch.pixels, width * pixel_bytes,
                                       pixel_bytes, tile_ * pixel_bytes};
    TransformOutputRow(row, cols, &pixels);
    for (int64_t line = 0; line < height; line += lines_at_once) {
      const int64_t first = (row.image * call_.y.output + row.y + line) * call_.x.output + row.x;
      writer_->Write(pixels.data + line * pixels.row_bytes, {first, first + lines_at_once * width},
                     {group_begin + cols.begin, group_begin + cols.end});
    }
  }
}

WinogradKey WinogradLoop::KeyOf(const Variety& variety) const {
  return {variety.stage,
          static_cast<uint8_t>(tile_),
          schedule_.product.family,
          variety.channels,
          variety.part,
          variety.fused ? call_.pixels.epilogue : EpilogueKey()};
}

WinogradFunction WinogradLoop::Find(const Variety& variety) {
  for (size_t i = 0; i < std::min(known_count_, known_.size()); ++i) {
    if (known_[i].variety == variety) return known_[i].function;
  }
  const WinogradFunction function = engine_.cache().FindWinograd(KeyOf(variety));
  known_[known_count_++ % known_.size()] = {variety, function};
  return function;
}

void WinogradLoop::Transform(Variety variety, int64_t channels) {
  const auto run = [&](int64_t vectors, int64_t lanes) {
    if (vectors == 0 || lanes == 0) return;
    args_.vectors = vectors;
    variety.channels = static_cast<uint8_t>(lanes);
    if (const WinogradFunction function = Find(variety))
      function(&args_);
    else
      RunPortableWinograd(KeyOf(variety), args_);
    args_.source.data += vectors * lanes * 4;
    args_.output.col += vectors * lanes;
    if (!variety.fused) args_.target.data += vectors * lanes * 4;
  };
  run(channels / lanes_, lanes_);
  run(1, channels % lanes_);
}

}  // namespace kiln
