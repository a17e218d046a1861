// Quantises one column's span from floats. First it chooses the scales, in the way that suits the
// layout, and then it rounds each weight to the nearest value that those scales, as stored, allow.
//
// In a layout with block scales, each block's step and minimum are small integers times two f16
// units that the span shares. GridSearch finds each block's best grid, and the largest step and
// minimum fix the units. Each block then tries the integers around its own, since the nearest step
// and the nearest minimum need not be the best pair.

#include "kiln/storage/quant/span_quantizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/format/weight_type_table.h"
#include "kiln/core/tensor/element.h"
#include "kiln/storage/quant/grid_search.h"

namespace kiln {
namespace {

using Values = absl::Span<const float>;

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

// The same for the f16 unit that a span's block scales or minimums count in. Tiny units have few
// bits, and rounding one down by much would clip the span's largest block, or zero them all.
float PutUnit(ColumnSpan::Element& field, float unit) {
  constexpr float kSmallest = 0x1p-24F;
  const float nearest = Put(field, DType::kF16, unit);
  if (std::abs(nearest) >= 0.98F * std::abs(unit)) return nearest;
  return Put(field, DType::kF16, nearest + std::copysign(kSmallest, unit));
}

bool QuantizeQ4(Values values, ColumnSpan& span) {
  const float scale = Extreme(values) / -8;
  const float inverse = FiniteInverse(scale);
  for (size_t i = 0; i < values.size(); ++i)
    span.codes[i] = std::min(15, static_cast<int>(values[i] * inverse + 8.5F));
  return std::isfinite(Put(span.scale, DType::kF16, scale));
}

bool QuantizeQ8(Values values, ColumnSpan& span) {
  const float scale = std::abs(Extreme(values)) / 127;
  const float inverse = FiniteInverse(scale);
  for (size_t i = 0; i < values.size(); ++i) span.codes[i] = Round(values[i] * inverse) + 128;
  return std::isfinite(Put(span.scale, DType::kF16, scale));
}

// These four set every field but the codes, and return false if one does not fit its type.

bool ChooseBlockScales(const WeightTypeRow& row, const GridSearch& search, Values values,
                       ColumnSpan& span) {
  const QuantLayout& layout = row.layout;
  const auto block = [&](int i) {
    return values.subspan(static_cast<size_t>(i) * layout.block_depth, layout.block_depth);
  };
  std::array<float, kMaxSpanBlocks> steps{};
  std::array<float, kMaxSpanBlocks> minimums{};
  for (int i = 0; i < layout.span_blocks; ++i) {
    const Grid grid = search.Best(block(i));
    steps[i] = grid.step;
    minimums[i] = grid.minimum;
  }
  // Scales that come with minimums have no sign.
  const bool has_minimums = layout.has_offset();
  const int scale_count = 1 << row.ggml.BitsOf(SpanField::kBlockScales);
  const int least_scale = has_minimums ? 0 : -scale_count / 2;
  const int most_scale = least_scale + scale_count - 1;
  const int most_minimum = (1 << row.ggml.BitsOf(SpanField::kBlockMinimums)) - 1;
  const float step_unit = PutUnit(
      span.scale, Extreme(steps) / static_cast<float>(has_minimums ? most_scale : least_scale));
  const float minimum_unit =
      has_minimums ? PutUnit(span.offset, Extreme(minimums) / static_cast<float>(most_minimum)) : 0;
  if (!std::isfinite(step_unit) || !std::isfinite(minimum_unit)) return false;
  for (int i = 0; i < layout.span_blocks; ++i) {
    const int nearest_scale =
        RoundInto(steps[i] * FiniteInverse(step_unit), least_scale, most_scale);
    const int nearest_minimum =
        RoundInto(minimums[i] * FiniteInverse(minimum_unit), 0, most_minimum);
    span.block_scales[i] = static_cast<int8_t>(nearest_scale);
    span.block_minimums[i] = nearest_minimum;
    float least_error = INFINITY;
    for (const int scale : {nearest_scale, nearest_scale - 1, nearest_scale + 1}) {
      for (const int minimum : {nearest_minimum, nearest_minimum - 1, nearest_minimum + 1}) {
        if (scale < least_scale || scale > most_scale || minimum < 0 || minimum > most_minimum)
          continue;
        const Grid grid = {step_unit * static_cast<float>(scale),
                           minimum_unit * static_cast<float>(minimum)};
        const float error = search.SquaredError(block(i), grid);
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

// Rounding to f16 can spoil a grid that was searched for, so the plain one competes with it.
bool ChooseSpanGrid(const QuantLayout& layout, const GridSearch& search, Values values,
                    ColumnSpan& span) {
  const auto put = [&](Grid grid) {
    return Grid{Put(span.scale, layout.scale_type, grid.step),
                -Put(span.offset, layout.offset_type, -grid.minimum)};
  };
  const Grid plain = put(search.Plain(values));
  if (!std::isfinite(plain.step) || !std::isfinite(plain.minimum)) return false;
  const Grid best = put(search.Best(values));
  if (!(search.SquaredError(values, best) < search.SquaredError(values, plain))) put(plain);
  return true;
}

// Tries the largest power of two that clips the extreme, and the one on each side of it.
bool ChooseExponent(const GridSearch& search, Values values, ColumnSpan& span) {
  const float step = search.Plain(values).step;
  const int clipping = step == 0 ? 0 : std::clamp(std::ilogb(step) + 128, 0, 254);
  // Relative to the step, squares neither overflow nor vanish.
  std::array<float, kLongestSpan> scaled;
  for (size_t i = 0; i < values.size(); ++i) scaled[i] = values[i] / ScaleOfExponent(clipping);
  const float largest = std::abs(Extreme(values));
  float least_error = INFINITY;
  for (const int exponent : {clipping, clipping + 1, std::max(clipping - 1, 0)}) {
    // Near the largest float, a weight could round up to infinity.
    if (exponent > clipping && !std::isfinite(2 * largest)) continue;
    const float error = search.SquaredError({scaled.data(), values.size()},
                                            {std::ldexp(1.0F, exponent - clipping)});
    if (error < least_error) {
      least_error = error;
      span.scale[0] = static_cast<std::byte>(exponent);
    }
  }
  return true;
}

bool ChooseNBitsScale(const QuantLayout& layout, Values values, ColumnSpan& span) {
  const int top = (1 << layout.bits) - 1;
  const Interval interval(values);
  const float scale = Put(span.scale, layout.scale_type,
                          layout.has_offset() ? interval.Step(top)
                                              : Extreme(values) / -static_cast<float>(layout.zero));
  Put(span.offset, layout.offset_type,
      static_cast<float>(RoundInto(-interval.low * FiniteInverse(scale), 0, top)));
  return std::isfinite(scale);
}

}  // namespace

bool QuantizeSpan(const WeightFormat& format, absl::Span<const float> values, ColumnSpan& span) {
  if (format.type == WeightType::kQ4_0) return QuantizeQ4(values, span);
  if (format.type == WeightType::kQ8_0) return QuantizeQ8(values, span);
  const QuantLayout layout = QuantLayoutOf(format);
  const WeightTypeRow& row = RowOf(format.type);
  const int largest_code =
      row.ggml.largest_code != 0 ? row.ggml.largest_code : (1 << layout.bits) - 1;
  const GridSearch search(layout, largest_code);
  const auto choose_scales = [&] {
    if (IsNBits(format.type)) return ChooseNBitsScale(layout, values, span);
    if (layout.has_block_scales()) return ChooseBlockScales(row, search, values, span);
    if (layout.scale_type == QuantLayout::kExponent) return ChooseExponent(search, values, span);
    return ChooseSpanGrid(layout, search, values, span);
  };
  if (!choose_scales()) return false;
  for (int block = 0; block < layout.span_blocks; ++block) {
    const ColumnSpan::Terms terms = span.TermsOf(layout, block);
    const float inverse = FiniteInverse(terms.scale);
    for (int k = block * layout.block_depth; k < (block + 1) * layout.block_depth; ++k) {
      span.codes[k] =
          layout.has_codebook()
              ? search.NearestCode(terms.scale == 0 ? 0 : values[k] / terms.scale)
              : RoundInto((values[k] + terms.minimum) * inverse + terms.zero, 0, largest_code);
    }
  }
  return true;
}

}  // namespace kiln
