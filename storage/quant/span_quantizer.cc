// The K formats give each block a grid of evenly spaced values, whose step and minimum are small
// integers times two f16 units that the span shares. Their quantiser lowers the squared error in
// two stages:
//
//  1. For each block, it rounds to several grids about as wide as the values, fits a grid to each
//     set of codes by least squares, and keeps the best. Clipping an extreme a little often pays.
//  2. The largest step and minimum fix the units. Each block then tries the integers around its
//     own, since the nearest step and the nearest minimum need not be the best pair.

#include "kiln/storage/quant/span_quantizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/format/quant_formats.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

using Values = absl::Span<const float>;

float Inverse(float scale) { return std::isfinite(1 / scale) ? 1 / scale : 0; }

// Ties go away from zero. Unlike std::round, it needs no call.
int Round(float value) {
  const auto whole = static_cast<int>(value);
  const float rest = value - static_cast<float>(whole);
  return whole + static_cast<int>(rest >= 0.5F) - static_cast<int>(rest <= -0.5F);
}

int RoundInto(float value, int low, int high) {
  return Round(std::clamp(value, static_cast<float>(low), static_cast<float>(high)));
}

// The first of the greatest magnitude, with its sign.
float Extreme(Values values) {
  float extreme = 0;
  for (const float value : values) extreme = std::abs(value) > std::abs(extreme) ? value : extreme;
  return extreme;
}

// Always includes zero, so that zero has a code.
struct Interval {
  explicit Interval(Values values) {
    for (const float value : values) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  float Step(int steps) const {
    return high / static_cast<float>(steps) - low / static_cast<float>(steps);
  }

  float low = 0;
  float high = 0;
};

// Returns the value as it was stored.
float Put(ColumnSpan::Element& field, DType type, float value) {
  WriteElement(field.data(), type, 0, value);
  return static_cast<float>(ReadElement(field.data(), type, 0));
}

bool QuantizeQ4(Values values, ColumnSpan& span) {
  const float scale = Extreme(values) / -8;
  const float inverse = Inverse(scale);
  for (size_t i = 0; i < values.size(); ++i)
    span.codes[i] = std::min(15, static_cast<int>(values[i] * inverse + 8.5F));
  return std::isfinite(Put(span.scale, DType::kF16, scale));
}

bool QuantizeQ8(Values values, ColumnSpan& span) {
  const float scale = std::abs(Extreme(values)) / 127;
  const float inverse = Inverse(scale);
  for (size_t i = 0; i < values.size(); ++i) span.codes[i] = Round(values[i] * inverse) + 128;
  return std::isfinite(Put(span.scale, DType::kF16, scale));
}

// A value is code * step - minimum. The code has had the layout's zero taken off.
struct Grid {
  float step = 0;
  float minimum = 0;
};

// What rounding a block to a grid gives.
struct RoundedBlock {
  float error = 0;  // The sum of squares.
  // A grid that suits the same codes at least as well, and its error.
  Grid fitted;
  float fitted_error = 0;
};

RoundedBlock RoundToGrid(const QuantLayout& layout, Values block, Grid grid) {
  // Four chains, so that the sums are fast and still have one order on every CPU.
  using Lanes = float __attribute__((vector_size(16)));
  constexpr float kRounder = 0x1.8p23F;  // Adding it drops a small number's fraction.
  const Lanes low = Lanes{} - static_cast<float>(layout.zero);
  const Lanes high = low + static_cast<float>((1 << layout.bits) - 1);
  const float inverse = Inverse(grid.step);
  Lanes codes{}, code_squares{}, misses{}, miss_squares{}, products{};
  for (size_t i = 0; i < block.size(); i += 4) {
    Lanes value;
    std::memcpy(&value, &block[i], sizeof value);
    value += grid.minimum;
    Lanes code = value * inverse;
    code = code > low ? code : low;
    code = code < high ? code : high;
    code = code + kRounder - kRounder;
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
  float slope = sum(products) * Inverse(sum(code_squares));
  float shift = 0;
  if (layout.has_offset() && determinant > 0) {
    // A minimum is never negative.
    shift = std::min(grid.minimum,
                     (sum(code_squares) * sum(misses) - sum(codes) * sum(products)) / determinant);
    slope = (sum(products) - shift * sum(codes)) / sum(code_squares);
  }
  const float error = sum(miss_squares);
  const float gain =
      slope * (sum(products) - shift * sum(codes)) + shift * (2 * sum(misses) - shift * count);
  return {error, {grid.step + slope, grid.minimum - shift}, error - gain};
}

Grid SearchGrid(const QuantLayout& layout, Values block) {
  const auto top = static_cast<float>((1 << layout.bits) - 1);
  const auto zero = static_cast<float>(layout.zero);
  const auto [least, most] = std::ranges::minmax(block);
  const float low = std::min(least, 0.0F);  // A minimum is never negative.
  const float extreme = -least > most ? least : most;
  const Grid plain =
      layout.has_offset() ? Grid{most / top - low / top, -low} : Grid{extreme / -zero};
  // Values that are already on a grid fit several. Noise must not choose among those, since blocks
  // with equal steps lose nothing to the span's units.
  const float noise = 1e-4F * plain.step * plain.step;
  RoundedBlock best = {.fitted = plain, .fitted_error = INFINITY};
  const auto consider = [&](Grid grid) {
    const RoundedBlock rounded = RoundToGrid(layout, block, grid);
    if (rounded.fitted_error + noise < best.fitted_error) best = rounded;
  };
  consider(plain);
  if (layout.has_offset()) {
    // The values span this many steps more than the grid has, and lie this far off its centre.
    for (const float excess : {-1.0F, -0.5F, 0.0F, 0.5F, 1.0F, 1.5F}) {
      const float step = plain.step * top / (top + excess);
      for (const float offset : {-0.33F, 0.0F, 0.33F})
        consider({step, std::max(0.0F, -low - (excess / 2 + offset) * step)});
    }
  } else {
    // The extreme lies from four steps inside the grid's longer side to a little past its end.
    for (int thirds = -12; thirds <= 2; ++thirds)
      consider({extreme / -(zero + static_cast<float>(thirds) / 3)});
  }
  consider(best.fitted);
  return best.fitted;
}

// These two set every field but the codes.

bool ChooseBlockScales(const QuantLayout& layout, Values values, ColumnSpan& span) {
  const auto block = [&](int i) {
    return values.subspan(static_cast<size_t>(i) * layout.block_depth, layout.block_depth);
  };
  std::array<float, kMaxSpanBlocks> steps{};
  std::array<float, kMaxSpanBlocks> minimums{};
  for (int i = 0; i < layout.span_blocks; ++i) {
    const Grid grid = SearchGrid(layout, block(i));
    steps[i] = grid.step;
    minimums[i] = grid.minimum;
  }
  // Scales that come with minimums have six bits and no sign.
  const bool has_minimums = layout.has_offset();
  const int least_scale = has_minimums ? 0 : -128;
  const int most_scale = has_minimums ? 63 : 127;
  const int most_minimum = has_minimums ? 63 : 0;
  const float step_unit =
      Put(span.scale, layout.scale_type, Extreme(steps) / (has_minimums ? 63.0F : -128.0F));
  const float minimum_unit =
      has_minimums ? Put(span.offset, layout.offset_type, Extreme(minimums) / 63) : 0;
  if (!std::isfinite(step_unit) || !std::isfinite(minimum_unit)) return false;
  for (int i = 0; i < layout.span_blocks; ++i) {
    const int nearest_scale = RoundInto(steps[i] * Inverse(step_unit), least_scale, most_scale);
    const int nearest_minimum = RoundInto(minimums[i] * Inverse(minimum_unit), 0, most_minimum);
    span.block_scales[i] = static_cast<int8_t>(nearest_scale);
    span.block_minimums[i] = nearest_minimum;
    float least_error = INFINITY;
    for (const int scale : {nearest_scale, nearest_scale - 1, nearest_scale + 1}) {
      for (const int minimum : {nearest_minimum, nearest_minimum - 1, nearest_minimum + 1}) {
        if (scale < least_scale || scale > most_scale || minimum < 0 || minimum > most_minimum)
          continue;
        const Grid grid = {step_unit * static_cast<float>(scale),
                           minimum_unit * static_cast<float>(minimum)};
        const float error = RoundToGrid(layout, block(i), grid).error;
        if (error < least_error) {
          least_error = error;
          span.block_scales[i] = static_cast<int8_t>(scale);
          span.block_minimums[i] = minimum;
        }
      }
    }
  }
  return true;
}

bool ChooseSpanScale(const QuantLayout& layout, Values values, ColumnSpan& span) {
  const int top = (1 << layout.bits) - 1;
  const Interval interval(values);
  const float scale = Put(span.scale, layout.scale_type,
                          layout.has_offset() ? interval.Step(top)
                                              : Extreme(values) / -static_cast<float>(layout.zero));
  Put(span.offset, layout.offset_type,
      static_cast<float>(RoundInto(-interval.low * Inverse(scale), 0, top)));
  return std::isfinite(scale);
}

}  // namespace

bool QuantizeSpan(const WeightFormat& format, absl::Span<const float> values, ColumnSpan& span) {
  if (format.type == WeightType::kQ4_0) return QuantizeQ4(values, span);
  if (format.type == WeightType::kQ8_0) return QuantizeQ8(values, span);
  const QuantLayout layout = QuantLayoutOf(format);
  const auto choose_scales = layout.block_scales ? ChooseBlockScales : ChooseSpanScale;
  if (!choose_scales(layout, values, span)) return false;
  for (int block = 0; block < layout.span_blocks; ++block) {
    const ColumnSpan::Terms terms = span.TermsOf(layout, block);
    const float inverse = Inverse(terms.scale);
    for (int k = block * layout.block_depth; k < (block + 1) * layout.block_depth; ++k) {
      span.codes[k] =
          RoundInto((values[k] + terms.minimum) * inverse + terms.zero, 0, (1 << layout.bits) - 1);
    }
  }
  return true;
}

}  // namespace kiln
