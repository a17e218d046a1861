// The search rounds a block to several grids about as wide as its values. For each set of codes
// that gives, it fits the step and the minimum by least squares, and it keeps the best fit.
// Clipping an extreme a little often pays, and pays more the fewer codes there are.

#include "kiln/storage/quant/grid_search.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kiln {
namespace {

// For each codebook, the code that is nearest to each half of an integer among its entries. Entries
// are integers, so the boundaries between them fall on halves.
constexpr auto kNearestCodes = [] {
  std::array<std::array<uint8_t, 2 * 256>, kCodebooks.size()> nearest = {};
  for (size_t id = 0; id < kCodebooks.size(); ++id) {
    const auto& entries = kCodebooks[id].entries;
    for (int half = 0; half < 2 * 256; ++half) {
      const auto distance = [&](int entry) {
        const int quarters = 4 * entry - (2 * half + 1);
        return quarters * quarters;
      };
      nearest[id][half] = std::ranges::min_element(entries, {}, distance) - entries.begin();
    }
  }
  return nearest;
}();

}  // namespace

GridSearch::GridSearch(const QuantLayout& layout, int largest_code)
    : layout_(layout),
      low_(layout.has_offset() ? 0 : -static_cast<float>(layout.zero)),
      high_(low_ +
            static_cast<float>(layout.has_codebook() ? LargestLevel(layout) : largest_code)) {}

int GridSearch::NearestCode(float steps) const {
  const auto half = static_cast<int>(2 * (std::clamp(steps, low_, high_) - low_));
  return kNearestCodes[layout_.codebook][half];
}

GridSearch::Rounded GridSearch::Round(Block block, Grid grid) const {
  // Four chains, so that the sums are fast and still have one order on every CPU.
  using Lanes = float __attribute__((vector_size(16)));
  constexpr float kRounder = 0x1.8p23F;  // Adding it drops a small number's fraction.
  const Lanes low = Lanes{} + low_;
  const Lanes high = Lanes{} + high_;
  const float inverse = FiniteInverse(grid.step);
  Lanes codes{}, code_squares{}, misses{}, miss_squares{}, products{};
  for (size_t i = 0; i < block.size(); i += 4) {
    Lanes value;
    std::memcpy(&value, &block[i], sizeof value);
    value += grid.minimum;
    Lanes code = value * inverse;
    code = code > low ? code : low;
    code = code < high ? code : high;
    if (layout_.has_codebook()) {
      const auto level = [&](int lane) {
        return static_cast<float>(LevelOf(layout_, NearestCode(code[lane])));
      };
      code = low + Lanes{level(0), level(1), level(2), level(3)};
    } else {
      code = code + kRounder - kRounder;
    }
    const Lanes miss = value - code * grid.step;
    codes += code;
    code_squares += code * code;
    misses += miss;
    miss_squares += miss * miss;
    products += code * miss;
  }
  const auto sum = [](Lanes x) { return x[0] + x[1] + (x[2] + x[3]); };

  // Regresses the misses on the codes, and on a constant if the format has a minimum.
  const auto count = static_cast<float>(block.size());
  const float determinant = count * sum(code_squares) - sum(codes) * sum(codes);
  float slope = sum(products) * FiniteInverse(sum(code_squares));
  float shift = 0;
  if (layout_.has_offset() && determinant > 0) {
    shift = (sum(code_squares) * sum(misses) - sum(codes) * sum(products)) / determinant;
    // A block minimum is never negative.
    if (layout_.has_block_scales()) shift = std::min(grid.minimum, shift);
    slope = (sum(products) - shift * sum(codes)) / sum(code_squares);
  }
  const float error = sum(miss_squares);
  const float gain =
      slope * (sum(products) - shift * sum(codes)) + shift * (2 * sum(misses) - shift * count);
  return {error, {grid.step + slope, grid.minimum - shift}, error - gain};
}

Grid GridSearch::Plain(Block block) const {
  const auto [least, most] = std::ranges::minmax(block);
  if (layout_.has_offset()) {
    const float bottom = layout_.has_block_scales() ? std::min(least, 0.0F) : least;
    return {most / high_ - bottom / high_, -bottom};
  }
  // The extreme goes to the longer side. With equal sides, the step may as well be positive.
  const float extreme = -least > most ? least : most;
  return {-low_ == high_ ? std::abs(extreme) / high_ : extreme / low_};
}

Grid GridSearch::Best(Block block) const {
  const Grid plain = Plain(block);
  // Values that are already on a grid fit several. Noise must not choose among those, since blocks
  // with equal steps lose nothing to the span's units.
  const float noise = 1e-4F * plain.step * plain.step;
  Rounded best = {.fitted = plain, .fitted_error = INFINITY};
  const auto consider = [&](Grid grid) {
    const Rounded rounded = Round(block, grid);
    if (rounded.fitted_error + noise < best.fitted_error) best = rounded;
  };
  consider(plain);
  if (layout_.has_offset()) {
    // The values span this many steps more than the grid has, and lie this far off its centre.
    for (const float excess : {-1.0F, -0.5F, 0.0F, 0.5F, 1.0F, 1.5F}) {
      const float step = plain.step * high_ / (high_ + excess);
      for (const float offset : {-0.33F, 0.0F, 0.33F}) {
        const float minimum = plain.minimum - (excess / 2 + offset) * step;
        consider({step, layout_.has_block_scales() ? std::max(0.0F, minimum) : minimum});
      }
    }
  } else if (layout_.has_codebook()) {
    // The extreme lies near either end, since a codebook need not be symmetric.
    for (const float end : {low_, high_}) {
      for (int percent = 86; percent <= 118; percent += 4)
        consider({plain.step * low_ / (end * static_cast<float>(percent) / 100)});
    }
  } else {
    // The extreme lies from some thirds of a step inside the grid's longer side to some past its
    // end. A grid of three values for a whole span may clip a lot.
    const int inside = layout_.bits > 3 ? 12 : layout_.zero - 1;
    const int past = layout_.bits > 3 ? 2 : (layout_.bits == 3 ? 4 : 12);
    for (int thirds = -inside; thirds <= past; ++thirds)
      consider({plain.step * low_ / (low_ - static_cast<float>(thirds) / 3)});
  }
  consider(best.fitted);
  return best.fitted;
}

}  // namespace kiln
