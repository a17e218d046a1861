#include "kiln/ops/frontends/onnxruntime/layers/images/resampling.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"
#include "kiln/ops/frontends/onnxruntime/layers/widest_vectors.h"

namespace kiln::ort {
namespace {

// With more taps for each output, it is faster to take one axis at a time.
constexpr double kMostTapsInOnePass = 12;

// The inputs of one output pixel. Each pair of a row and a column is a tap.
template <typename T>
struct PixelTaps {
  const T* image;
  absl::Span<const Tap> rows;  // Their positions count elements.
  absl::Span<const Tap> columns;
  int64_t pixel_size;
};

// Combines kCount values from `first` on, where a Value is a T or a vector of them.
template <Combination kHow, typename Value, int kCount, typename T>
void CombineBlock(const PixelTaps<T>& taps, int64_t first, T* y) {
  using Limits = std::numeric_limits<T>;
  constexpr int kLanes = sizeof(Value) / sizeof(T);  // NOLINT(bugprone-sizeof-expression)
  constexpr T kLeast = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  Value results[kCount];
#pragma GCC unroll 8
  for (Value& result : results) result = Value{} + (kHow == Combination::kMaximum ? kLeast : T{0});
  for (const Tap& row : taps.rows) {
    for (const Tap& column : taps.columns) {
      const T* x = taps.image + (row.position + column.position * taps.pixel_size + first);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        Value value;
        std::memcpy(&value, x + i * kLanes, sizeof(value));
        const Value so_far = results[i];
        if constexpr (kHow == Combination::kWeightedSum)
          results[i] = so_far + value * (row.weight * column.weight);
        else
          results[i] = so_far > value ? so_far : value;
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) {
    const Value result = results[i];
    std::memcpy(y + first + i * kLanes, &result, sizeof(result));
  }
}

// Takes ever smaller blocks: of kCount vectors of kBytes, then fewer, then narrower.
template <Combination kHow, int kBytes, int kCount, typename T>
void CombinePixel(const PixelTaps<T>& taps, int64_t first, T* y) {
  using Vector [[gnu::vector_size(kBytes)]] = T;
  constexpr int kSize = kCount * kBytes / sizeof(T);
  for (; first + kSize <= taps.pixel_size; first += kSize)
    CombineBlock<kHow, Vector, kCount>(taps, first, y);
  if (first == taps.pixel_size) return;
  if constexpr (kCount > 1) {
    CombinePixel<kHow, kBytes, kCount / 2>(taps, first, y);
  } else if constexpr (kBytes > 16) {
    CombinePixel<kHow, kBytes / 2, 1>(taps, first, y);
  } else {
    for (; first < taps.pixel_size; ++first) CombineBlock<kHow, T, 1>(taps, first, y);
  }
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

  // The input rows that an output row combines, by their first elements.
  void ListRows(int64_t row, std::vector<Tap>& rows, std::vector<Tap>& spare) const {
    rows.assign(1, {0});
    int64_t stride = columns.inputs * pixel_size;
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

struct ResamplingTask {
  const ResampledRows& shape;
  const Array& x;
  const Array& y;
  double fill;
  Range pixels;  // Of the output.
};

template <Combination kHow, typename T, int kBytes>
void ResamplePixels(const ResamplingTask& task) {
  const ResampledRows& shape = task.shape;
  const int64_t width = shape.columns.outputs();
  std::vector<Tap> rows;
  std::vector<Tap> spare;
  PixelTaps<T> taps = {.image = task.x.as<T>(), .pixel_size = shape.pixel_size};
  T* y = task.y.as<T>() + task.pixels.begin * taps.pixel_size;
  for (int64_t pixel = task.pixels.begin; pixel < task.pixels.end;) {
    const int64_t row = pixel / width;
    shape.ListRows(row, rows, spare);
    taps.rows = rows;
    for (const int64_t end = std::min(task.pixels.end, (row + 1) * width); pixel < end; ++pixel) {
      taps.columns = (*shape.columns.taps)[pixel - row * width];
      if (taps.rows.empty() || taps.columns.empty())
        std::fill_n(y, taps.pixel_size, static_cast<T>(task.fill));
      else
        CombinePixel<kHow, kBytes, 8>(taps, 0, y);
      y += taps.pixel_size;
    }
  }
}

template <Combination kHow, typename T>
void ResampleWithWidestVectors(const ResamplingTask& task) {
  WithWidestVectors([&](auto bytes) { ResamplePixels<kHow, T, bytes()>(task); });
}

void Resample(Combination combination, const ResamplingTask& task) {
  using enum Combination;
  if (combination == kWeightedSum) return ResampleWithWidestVectors<kWeightedSum, float>(task);
  if (task.x.type == kUint8) return ResampleWithWidestVectors<kMaximum, uint8_t>(task);
  if (task.x.type == kInt8) return ResampleWithWidestVectors<kMaximum, int8_t>(task);
  ResampleWithWidestVectors<kMaximum, float>(task);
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
  double taps = 1;
  std::vector<int> changed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (const std::optional<AxisTaps>& each = axes[axis]) {
      taps *= static_cast<double>(each->total_taps()) / static_cast<double>(each->outputs());
      changed.push_back(axis);
    }
  }
  if (changed.size() > 1 && taps > kMostTapsInOnePass) {
    // The innermost axis goes first, so that threads can share the rows of a single image.
    Resampling first(combination, x.rank());
    first.fill = fill;
    Resampling rest = *this;
    first.axes[changed.back()].swap(rest.axes[changed.back()]);
    const Array between =
        call.Temporary(x.type, first.OutputShape(x.shape), /*channels_last=*/true);
    first.Run(call, x, between);
    return rest.Run(call, between, y);
  }
  const ResampledRows rows(*this, x.shape);
  call.ForRanges(y.size() / rows.pixel_size, (x.bytes() + y.bytes()) * kWorkPerByte,
                 [&](Range pixels) { Resample(combination, {rows, x, y, fill, pixels}); });
}

}  // namespace kiln::ort
