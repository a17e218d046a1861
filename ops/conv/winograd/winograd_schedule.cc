#include "kiln/ops/conv/winograd/winograd_schedule.h"

#include <algorithm>
#include <utility>

#include "kiln/ops/conv/parts/pixel_writer.h"

namespace kiln {
namespace {

// The figures here were measured on Zen 5, with AVX-512 and with AVX2.

// A unit has few tiles if its planes can then stay in L2 with most of the filter. Otherwise it has
// enough to hide the streaming of the filter: 64 were 1.2x as fast as 12, at 256 channels.
constexpr int64_t kTilesBesideFilter = 24;
constexpr int64_t kTilesForStreamedFilter = 64;
constexpr double kCachedFilterInL2s = 1.25;
// Reading the filter again takes as long as so many more tiles, and transforming the inputs again
// as long as so many more columns.
constexpr double kFilterCostInTiles = 5;
constexpr double kInputsCostInCols = 12;
// Prefetching the image and the output gained up to 1.3x beyond this size, and cost 5% below it.
constexpr double kPrefetchedImagesInL2s = 4;
// The most output channels in a unit. Each further piece transforms the inputs again.
constexpr int64_t kMostWinogradCols = 512;
// A one-shot call transforms this much of the filter at a time.
constexpr int64_t kOneShotWinogradBytes = 4 << 20;
// However many channels there are.
constexpr int64_t kMostPlanesBytes = 8 << 20;

// Rows that are a multiple of this apart compete for a few sets of L1.
int64_t PaddedRowBytes(int64_t channels) {
  const int64_t bytes = RoundUp(channels, kPanelWidth) * int64_t{sizeof(float)};
  return bytes % 1024 == 0 ? bytes + kCacheLineBytes : bytes;
}

int64_t OddLines(int64_t bytes) { return (CeilDiv(bytes, kCacheLineBytes) | 1) * kCacheLineBytes; }

}  // namespace

WinogradSchedule::WinogradSchedule(const Engine& engine, const WinogradCall& winograd, int shares)
    : call(winograd),
      tiles_down(CeilDiv(call.y.output, call.filter.tile)),
      tiles_across(CeilDiv(call.x.output, call.filter.tile)),
      fuses(!PixelWriter::IsPlanar(call.pixels) &&
            PixelWriter::EvenPixels(call.pixels) >= call.y.output * call.x.output) {
  const KernelFamily& family = engine.Family(ProductKind::kF32);
  fuses &= family.recipe != Recipe::kCompiledIn;
  const double values = static_cast<double>(tiles()) * call.filter.tile * call.filter.tile *
                        static_cast<double>(call.filter.channels + call.filter.outputs);
  prefetches_pixels =
      sizeof(float) * values > kPrefetchedImagesInL2s * static_cast<double>(HostCpu().l2_bytes);
  col_step = int64_t{family.panels} * kPanelWidth;
  CutIntoUnits(engine, shares);
  ChooseProduct(family);
  LayOutScratch();
}

void WinogradSchedule::CutIntoUnits(const Engine& engine, int shares) {
  const WinogradFilter& filter = call.filter;
  int64_t most_cols = std::min(RoundUp(filter.outputs, kPanelWidth), kMostWinogradCols);
  if (call.store == nullptr) {
    most_cols =
        std::min(most_cols, kOneShotWinogradBytes / (filter.planes() * filter.channels * 4));
  }
  const int64_t tile_bytes = filter.planes() * PaddedRowBytes(std::max(filter.channels, most_cols));
  const bool cached = static_cast<double>(filter.group_bytes()) <=
                      kCachedFilterInL2s * static_cast<double>(HostCpu().l2_bytes);
  const int64_t most_tiles = std::clamp<int64_t>(
      kMostPlanesBytes / tile_bytes, 1, cached ? kTilesBesideFilter : kTilesForStreamedFilter);

  // Copies of whole rows are the cheapest. Many threads need the finest steps instead.
  const int threads = shares > 0 ? shares : engine.threads();
  if ((!fuses || !call.image.IsReadInPlace()) && tiles_across <= most_tiles &&
      tiles() / tiles_across >= 2 * threads)
    tile_step = tiles_across;
  if (CeilDiv(filter.outputs, col_step) < 2 * threads && tiles() < most_tiles * threads &&
      threads > 1)
    col_step = kPanelWidth;
  const WorkGrid grid = {.products = filter.groups,
                         .rows = {tiles() / tile_step, most_tiles / tile_step,
                                  kFilterCostInTiles / static_cast<double>(tile_step)},
                         .cols = {CeilDiv(filter.outputs, col_step),
                                  std::max<int64_t>(1, CeilDiv(most_cols, col_step)),
                                  kInputsCostInCols / static_cast<double>(col_step)},
                         .multiplications = static_cast<double>(tiles()) *
                                            static_cast<double>(filter.groups) *
                                            static_cast<double>(filter.group_bytes()) / 4};
  const WorkGrid::Cut cut = grid.CutFor(engine, shares);
  tile_pieces = cut.row_pieces;
  col_pieces = cut.col_pieces;
  units.count = filter.groups * tile_pieces * col_pieces;
  units.tasks = cut.tasks;
}

void WinogradSchedule::ChooseProduct(const KernelFamily& family) {
  const Unit largest = UnitAt(0);
  const int64_t channels = call.filter.channels;
  const int64_t all_panels = CeilDiv(largest.cols.size(), kPanelWidth);
  const int64_t panels = CeilDiv(all_panels, CeilDiv(all_panels, family.panels));
  inputs.row_bytes = PaddedRowBytes(channels);
  products.row_bytes = PaddedRowBytes(largest.cols.size());
  product = {.family = IndexOf(family),
             .rows = family.max_rows[panels - 1],
             .cols = static_cast<uint8_t>(panels * kPanelWidth),
             .segmented = channels > kRunDepth,
             .steps = channels > kRunDepth ? TileKey::kAtRunTime : static_cast<int16_t>(channels),
             .a_row_bytes = inputs.row_bytes <= INT16_MAX ? static_cast<int16_t>(inputs.row_bytes)
                                                          : TileKey::kAtRunTime,
             .a_step_bytes = sizeof(float),
             .b_step_bytes = kPanelStepBytes,
             .epilogue = StoreOnlyEpilogue()};
  product.prefetch_lines = CeilDiv(product.unroll, CeilDiv(largest.tiles.size(), product.rows));
}

void WinogradSchedule::LayOutScratch() {
  const WinogradFilter& filter = call.filter;
  const auto reserve = [&](int64_t size) {
    return std::exchange(units.task_bytes, units.task_bytes + RoundUp(size, kCacheLineBytes));
  };
  const Unit largest = UnitAt(0);
  inputs.plane_bytes = OddLines(largest.tiles.size() * inputs.row_bytes);
  products.plane_bytes = OddLines(largest.tiles.size() * products.row_bytes);
  if (col_pieces == 1) {
    // Nothing reads the inputs twice. So each product overwrites those of the one before it, which
    // halves the scratch, and writes to lines that are in cache.
    inputs.plane_bytes = products.plane_bytes = std::max(inputs.plane_bytes, products.plane_bytes);
    products.offset = reserve(products.plane_bytes);
  } else {
    products.offset = reserve(filter.planes() * products.plane_bytes);
  }
  inputs.offset = reserve(filter.planes() * inputs.plane_bytes);
  scratch.segments = reserve(CeilDiv(filter.channels, kRunDepth) * int64_t{sizeof(Segment)});
  scratch.tile_sums = reserve(int64_t{product.rows} * product.sums_row_bytes());
  if (call.store == nullptr) {
    scratch.filter =
        reserve(filter.planes() * filter.PlaneBytes(CeilDiv(largest.cols.size(), kPanelWidth)));
    scratch.filter_panel = reserve(filter.ScratchBytes());
  }
  // Even a call that fuses needs this if there is no room for its code.
  const int64_t width = std::min(kMostCopiedTiles, tiles_across) * filter.tile + 2;
  scratch.pixels = reserve((filter.tile + 2) * width * PixelWriter::PixelBytes(kCopiedChannels));
}

// Neighbouring units share the transformed inputs, or the filter if that has to be transformed.
WinogradSchedule::Unit WinogradSchedule::UnitAt(int64_t index) const {
  const int64_t in_group = index % (tile_pieces * col_pieces);
  const bool planned = call.store != nullptr;
  const Range tile_steps = NthPiece(tiles() / tile_step, tile_pieces,
                                    planned ? in_group / col_pieces : in_group % tile_pieces);
  const Range col_steps = NthPiece(CeilDiv(call.filter.outputs, col_step), col_pieces,
                                   planned ? in_group % col_pieces : in_group / tile_pieces);
  return {index / (tile_pieces * col_pieces),
          {tile_steps.begin * tile_step, tile_steps.end * tile_step},
          {col_steps.begin * col_step, std::min(call.filter.outputs, col_steps.end * col_step)}};
}

}  // namespace kiln
