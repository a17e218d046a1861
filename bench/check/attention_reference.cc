#include "kiln/bench/check/attention_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <optional>
#include <vector>

#include "kiln/core/portable/epilogue.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"
#include "kiln/core/tensor/float16.h"

namespace kiln {
namespace {

// A place in [..., heads, rows, elements], from the last axis to the first.
using Place = std::array<int64_t, kMaxRank>;

int64_t SizeAlong(const TensorView& view, int from_last) {
  return from_last < view.rank() ? view.extent(view.rank() - 1 - from_last) : 1;
}

int64_t OffsetOf(const TensorView& view, const Place& place) {
  int64_t offset = 0;
  for (int i = 0; i < view.rank(); ++i) {
    if (SizeAlong(view, i) > 1) offset += place[i] * view.stride(view.rank() - 1 - i);
  }
  return offset;
}

float ValueAt(const TensorView& view, const Place& place) {
  return static_cast<float>(ReadElement(view.data(), view.dtype(), OffsetOf(view, place)));
}

// Every value of the row at `place`.
std::vector<float> RowAt(const TensorView& view, WeightType blocks, Place place) {
  std::vector<float> row;
  if (blocks == WeightType::kAuto) {
    for (place[0] = 0; place[0] < SizeAlong(view, 0); ++place[0])
      row.push_back(ValueAt(view, place));
    return row;
  }
  const bool bytes = blocks == WeightType::kQ8_0;
  for (place[0] = 0; place[0] < SizeAlong(view, 0); place[0] += bytes ? 34 : 18) {
    const std::byte* const block = view.data() + OffsetOf(view, place);
    const auto scale = static_cast<float>(ReadElement(block, DType::kF16, 0));
    for (int i = 0; i < 32; ++i) {
      const int code = bytes ? static_cast<int>(ReadElement(block + 2, DType::kI8, i))
                             : (static_cast<int>(block[2 + i % 16]) >> i / 16 * 4 & 15) - 8;
      row.push_back(static_cast<float>(code) * scale);
    }
  }
  return row;
}

float CappedScore(float x, float cap) {
  LaneSlots slots = {};
  slots[0][0] = std::bit_cast<uint32_t>(x);
  Interpret(LaneProgramOf(EpilogueOp::kTanh, /*on_float=*/true), slots, 1);
  return std::bit_cast<float>(slots[0][0]) * cap;
}

// exp(score - maximum)
float WeightOf(float score, float maximum) {
  const float power = (score - maximum) * 1.44269504F;
  if (std::isnan(power)) return power;
  // Adding 127 before rounding sends a tie to the odd neighbour.
  const float whole =
      static_cast<float>(std::nearbyint(double{std::max(power, -127.0F)} + 127) - 127);
  if (whole == -127) return 0;
  float fraction = 0x1.5bba24p-10F;
  for (const float term : {0x1.3cea9p-7F, 0x1.c6b752p-5F, 0x1.ebf9bcp-3F, 0x1.62e42ap-1F, 1.0F})
    fraction = std::fma(fraction, power - whole, term);
  return fraction * std::ldexp(1.0F, static_cast<int>(whole));
}

// What is added to a score before its slope, or nothing if the key is masked. `place` is the
// mask's.
std::optional<float> BiasAt(const AttentionInputs& inputs, const AttentionOptions& options,
                            const Place& place) {
  const int64_t distance = place[1] + SizeAlong(inputs.k, 1) - SizeAlong(inputs.q, 1) - place[0];
  if ((options.causal && distance < 0) ||
      (options.window > 0 && std::abs(distance) >= options.window))
    return std::nullopt;
  const TensorView& mask = inputs.mask;
  if (mask.rank() != 0 && IsFloat(mask.dtype())) {
    const float value = ValueAt(mask, place);
    float lowest = std::numeric_limits<float>::lowest();
    if (mask.dtype() == DType::kF16) lowest = -65504;
    if (mask.dtype() == DType::kBF16) lowest = -0x1.FEp127F;
    return value <= lowest ? std::nullopt : std::optional(value);
  }
  if (mask.rank() != 0 && ValueAt(mask, place) == 0) return std::nullopt;
  return options.alibi_slopes.rank() != 0 ? -static_cast<float>(std::abs(distance)) : 0;
}

// `place` is the query's.
std::vector<float> AttendOnce(const AttentionInputs& inputs, const AttentionOptions& options,
                              const Place& place, int64_t value_depth) {
  std::vector<float> query = RowAt(inputs.q, WeightType::kAuto, place);
  float factor = options.scale.value_or(1 / std::sqrt(static_cast<float>(query.size())));
  if (options.soft_cap > 0) factor /= options.soft_cap;
  for (float& element : query) element *= factor;
  const auto of_head = [&](const TensorView& values) { return ValueAt(values, {place[2]}); };

  std::vector<float> scores;
  std::vector<std::vector<float>> values;
  for (int64_t key = 0; key < SizeAlong(inputs.k, 1); ++key) {
    Place other = place;
    other[0] = key;
    const std::optional<float> bias = BiasAt(inputs, options, other);
    if (!bias) continue;
    other[1] = key;
    other[2] /= SizeAlong(inputs.q, 2) / SizeAlong(inputs.k, 2);
    const std::vector<float> row = RowAt(inputs.k, options.k_type, other);
    float score = 0;
    for (size_t i = 0; i < query.size(); ++i) score = std::fma(query[i], row[i], score);
    if (options.soft_cap > 0) score = CappedScore(score, options.soft_cap);
    const float slope = options.alibi_slopes.rank() != 0 ? of_head(options.alibi_slopes) : 1;
    scores.push_back(std::fma(slope, *bias, score));
    values.push_back(RowAt(inputs.v, options.v_type, other));
  }
  if (options.sinks.rank() != 0) {
    scores.push_back(of_head(options.sinks));
    values.emplace_back(value_depth, 0);
  }

  float maximum = std::numeric_limits<float>::lowest();
  for (const float score : scores) maximum = std::max(maximum, score);
  std::vector<float> sums(value_depth);
  double high = 0;
  double low = 0;
  for (size_t key = 0; key < scores.size(); ++key) {
    const float weight = WeightOf(scores[key], maximum);
    for (int64_t j = 0; j < value_depth; ++j) sums[j] = std::fma(weight, values[key][j], sums[j]);
    const double units = std::nearbyint(weight * 0x1p20);
    high += units;
    low += std::nearbyint((weight - units * 0x1p-20) * 0x1p42);
  }
  const float total = std::max(static_cast<float>(high * 0x1p-20 + low * 0x1p-42), 1.0F);
  for (float& sum : sums) sum /= total;
  return sums;
}

}  // namespace

void ReferenceAttention(const AttentionInputs& inputs, const MutableView& output,
                        const AttentionOptions& options) {
  int64_t rows = 1;
  for (int i = 1; i < kMaxRank; ++i) rows *= SizeAlong(output, i);
  for (int64_t row = 0; row < rows; ++row) {
    Place place = {};
    for (int64_t i = 1, rest = row; i < kMaxRank; rest /= SizeAlong(output, i++))
      place[i] = rest % SizeAlong(output, i);
    std::vector<float> result;
    RunVectorized([&](auto /*target*/) {  // For its FMA instruction.
      result = AttendOnce(inputs, options, place, SizeAlong(output, 0));
    });
    for (const float value : result) {
      WriteElement(output.data(), output.dtype(), OffsetOf(output, place), value);
      ++place[0];
    }
  }
}

}  // namespace kiln
