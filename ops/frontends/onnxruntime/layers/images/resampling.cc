#include "kiln/ops/frontends/onnxruntime/layers/images/resampling.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"

namespace kiln::ort {
namespace {

// Combines kCount values from each tap, where a Value is a T or a vector of them.
template <Combination kHow, typename Value, int kCount, typename T>
void CombineBlock(const T* x, int64_t stride, absl::Span<const Tap> taps, T* y) {
  constexpr int kLanes = sizeof(Value) / sizeof(T);
  const auto term = [&](const Tap& tap, int i) {
    Value value;
    std::memcpy(&value, x + tap.position * stride + i * kLanes, sizeof(value));
    if constexpr (kHow == Combination::kWeightedSum) value *= tap.weight;
    return value;
  };
  std::array<Value, kCount> results;
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) results[i] = term(taps[0], i);
  for (size_t index = 1; index < taps.size(); ++index) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const Value value = term(taps[index], i);
      if constexpr (kHow == Combination::kWeightedSum)
        results[i] += value;
      else
        results[i] = results[i] > value ? results[i] : value;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) std::memcpy(y + i * kLanes, &results[i], sizeof(Value));
}

// y[i] combines x[tap.position * stride + i]. The vectors are those that SSE2 and NEON both have,
// which keep up with the caches beyond L1.
template <Combination kHow, typename T>
void CombineRuns(const T* x, int64_t stride, absl::Span<const Tap> taps, int64_t count, T fill,
                 T* y) {
  using Vector [[gnu::vector_size(16)]] = T;
  constexpr int kLanes = 16 / sizeof(T);
  if (taps.empty()) {
    std::fill_n(y, count, fill);
    return;
  }
  int64_t i = 0;
  for (; i + 8 * kLanes <= count; i += 8 * kLanes)
    CombineBlock<kHow, Vector, 8>(x + i, stride, taps, y + i);
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    CombineBlock<kHow, Vector, 2>(x + i, stride, taps, y + i);
  for (; i + kLanes <= count; i += kLanes)
    CombineBlock<kHow, Vector, 1>(x + i, stride, taps, y + i);
  for (; i < count; ++i) CombineBlock<kHow, T, 1>(x + i, stride, taps, y + i);
}

struct ResampledAxis {
  int64_t outputs() const { return taps != nullptr ? taps->outputs() : inputs; }

  int64_t inputs;
  const AxisTaps* taps;  // Null if the axis stays as it is.
};

// Dense images, as rows of pixels of `pixel_size` elements.
struct ResampledRows {
  ResampledRows(const Resampling& resampling, const Shape& input) {
    const auto add = [&](size_t axis) {
      const std::optional<AxisTaps>& taps = resampling.axes[axis];
      outer.push_back({input[axis], taps ? &*taps : nullptr});
    };
    add(0);
    for (size_t axis = 2; axis < input.size(); ++axis) add(axis);
    add(1);
    for (; outer.back().taps == nullptr; outer.pop_back()) pixel_size *= outer.back().inputs;
    columns = outer.back();
    outer.pop_back();
  }

  // The input rows that an output row combines.
  void ListRows(int64_t row, std::vector<Tap>& rows, std::vector<Tap>& spare) const {
    rows.assign(1, {0});
    int64_t stride = 1;
    for (auto axis = outer.rbegin(); axis != outer.rend(); ++axis) {
      const Tap same = {row % axis->outputs()};
      row /= axis->outputs();
      rows.swap(spare);
      rows.clear();
      for (const Tap& tap : axis->taps ? (*axis->taps)[same.position] : absl::Span(&same, 1)) {
        for (const Tap& inner : spare)
          rows.push_back({inner.position + tap.position * stride, inner.weight * tap.weight});
      }
      stride *= axis->inputs;
    }
  }

  absl::InlinedVector<ResampledAxis, 5> outer;
  ResampledAxis columns;  // The innermost axis that has taps.
  int64_t pixel_size = 1;
};

// Writes a range of the output's pixels.
template <Combination kHow, typename T>
void ResamplePixels(const ResampledRows& shape, const Array& x, double fill, Range pixels,
                    const Array& y) {
  const int64_t pixel_size = shape.pixel_size;
  const int64_t row_size = shape.columns.inputs * pixel_size;
  const int64_t width = shape.columns.outputs();
  std::vector<Tap> rows;
  std::vector<Tap> spare;
  std::unique_ptr<T[]> combined;
  for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
    const int64_t row = pixel / width;
    shape.ListRows(row, rows, spare);
    const T* source = x.as<T>();
    if (rows.size() == 1 && rows[0].weight == 1) {
      source += rows[0].position * row_size;
    } else {
      if (!combined) combined = std::make_unique_for_overwrite<T[]>(row_size);
      CombineRuns<kHow>(source, row_size, rows, row_size, static_cast<T>(fill), combined.get());
      source = combined.get();
    }
    for (const int64_t end = std::min(pixels.end, (row + 1) * width); pixel < end; ++pixel) {
      CombineRuns<kHow>(source, pixel_size, (*shape.columns.taps)[pixel - row * width], pixel_size,
                        static_cast<T>(fill), y.as<T>() + pixel * pixel_size);
    }
  }
}

auto* PixelResamplerFor(Combination combination, ElementType type) {
  using enum Combination;
  if (combination == kWeightedSum) return &ResamplePixels<kWeightedSum, float>;
  if (type == kUint8) return &ResamplePixels<kMaximum, uint8_t>;
  return type == kInt8 ? &ResamplePixels<kMaximum, int8_t> : &ResamplePixels<kMaximum, float>;
}

bool LiesChannelsLast(const Array& image) {
  return image.channels_last || image.shape[1] == 1 ||
         image.size() == image.shape[0] * image.shape[1];
}

}  // namespace

bool CanCombine(Combination combination, ElementType type) {
  return type == kFloat ||
         (combination == Combination::kMaximum && (type == kUint8 || type == kInt8));
}

Shape Resampling::OutputShape(Shape input) const {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis]) input[axis] = axes[axis]->outputs();
  }
  return input;
}

void Resampling::Run(Call& call, const Array& x, const Array& y) const {
  if (y.size() == 0) return;
  if (std::ranges::none_of(axes, &std::optional<AxisTaps>::has_value))
    return CopyImages(call, {{x.view(), y.view()}});
  if (!LiesChannelsLast(x)) {
    const Array input = call.Temporary(x.type, x.shape, /*channels_last=*/true);
    CopyImages(call, {{x.view(), input.view()}});
    return Run(call, input, y);
  }
  if (!LiesChannelsLast(y)) {
    const Array output = call.Temporary(y.type, y.shape, /*channels_last=*/true);
    Run(call, x, output);
    return CopyImages(call, {{output.view(), y.view()}});
  }
  const ResampledRows rows(*this, x.shape);
  const auto resample = PixelResamplerFor(combination, x.type);
  call.ForRanges(y.size() / rows.pixel_size, (x.bytes() + y.bytes()) * kWorkPerByte,
                 [&](Range pixels) { resample(rows, x, fill, pixels, y); });
}

}  // namespace kiln::ort
