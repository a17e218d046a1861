#include "kiln/bench/harness/conv_problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>

#include "absl/strings/str_format.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/tensor/element.h"

namespace kiln::bench {
namespace {

int64_t FilterBytes(const ConvShape& shape, const ProductType& type) {
  return ProductOf(shape.FilterExtents()) * BytesOf(type.w);
}

// With channels last. The pixels of an image are evenly spaced in either order.
std::vector<double> ValuesOf(const TensorView& view, const std::vector<int64_t>& extents) {
  std::vector<double> values(ProductOf(extents));
  const int last = view.rank() - 1;
  const int64_t per_image = std::ssize(values) / extents.front();
  for (int64_t i = 0; i < std::ssize(values); i += extents.back()) {
    const int64_t pixel = i % per_image / extents.back();
    ReadElements(view.data(), view.dtype(), i - i % per_image + pixel * view.stride(last - 1),
                 view.stride(last), absl::MakeSpan(&values[i], extents.back()));
  }
  return values;
}

// The pixel of the image that a tap meets for a pixel of the output, unless it is padding.
std::optional<int64_t> PixelUnder(const ConvShape& shape, int64_t output_pixel, int64_t tap) {
  int64_t pixel = 0;
  int64_t stride = 1;
  for (auto axis = shape.axes.rbegin(); axis != shape.axes.rend(); ++axis) {
    const int64_t position = output_pixel % axis->output();
    const int64_t shift = tap % axis->filter * axis->dilation - axis->padding;
    if (axis->transposed && (position - shift) % axis->stride != 0) return std::nullopt;
    const int64_t at =
        axis->transposed ? (position - shift) / axis->stride : position * axis->stride + shift;
    if (at < 0 || at >= axis->image) return std::nullopt;
    pixel += at * stride;
    stride *= axis->image;
    output_pixel /= axis->output();
    tap /= axis->filter;
  }
  return pixel + output_pixel * stride;  // What is left is the place in the batch.
}

// From [C, taps, O / groups] to [O, taps, C / groups].
std::vector<double> ByOutputChannel(const ConvShape& shape, const std::vector<double>& transposed) {
  const int64_t channels = shape.in_channels / shape.groups;
  const int64_t outputs = shape.out_channels / shape.groups;
  const int64_t taps = ProductOf(shape.Each(&ConvShape::Axis::filter));
  std::vector<double> filter(transposed.size());
  for (int64_t i = 0; i < std::ssize(filter); ++i) {
    const int64_t channel = i / outputs / taps;
    const int64_t out = channel / channels * outputs + i % outputs;
    filter[(out * taps + i / outputs % taps) * channels + channel % channels] = transposed[i];
  }
  return filter;
}

}  // namespace

ConvProblem::ConvProblem(const ConvShape& shape, const ProductType& type, bool cold,
                         ChannelOrder in_memory, size_t layers)
    : shape_(shape),
      type_(type),
      cold_(cold),
      in_memory_(in_memory),
      copies_(cold ? ColdCopies(FilterBytes(shape, type)) : layers),
      image_(RandomOperand(type.a, shape.ImageExtents(), in_memory)),
      filter_(RandomOperand(type.w, shape.FilterExtents(), ChannelOrder::kLast)),
      output_(RandomOperand(type.c(), shape.OutputExtents(), in_memory)) {
  ComputeExpected();
}

MutableView ConvProblem::RandomOperand(DType dtype, const std::vector<int64_t>& extents,
                                       ChannelOrder in_memory) {
  const int64_t count = ProductOf(extents);
  std::byte* data = memory_.emplace_back(Allocate<std::byte>(count * BytesOf(dtype))).get();
  if (IsFloat(dtype)) {
    const auto values = RandomFloats(count, memory_.size());
    for (int64_t i = 0; i < count; ++i) WriteElement(data, dtype, i, values.get()[i]);
  } else {
    FillWithRandomBytes(absl::MakeSpan(data, count), memory_.size());
  }
  Layout layout = Layout::Strided(dtype, extents, {});
  if (in_memory == ChannelOrder::kFirst) {
    for (int axis = 1; axis < layout.rank - 1; ++axis) layout.strides[axis] /= extents.back();
    layout.strides[layout.rank - 1] = layout.strides[0] / extents.back();
  }
  return {data, layout};
}

void ConvProblem::ComputeExpected() {
  const std::vector<double> image = ValuesOf(image_, shape_.ImageExtents());
  std::vector<double> filter = ValuesOf(filter_, shape_.FilterExtents());
  if (shape_.transposed()) filter = ByOutputChannel(shape_, filter);
  const int64_t channels = shape_.in_channels / shape_.groups;
  const int64_t depth = std::ssize(filter) / shape_.out_channels;
  const int64_t outputs = shape_.out_channels;
  expected_.assign(ProductOf(shape_.OutputExtents()), 0);
  for (int64_t pixel = 0; pixel < std::ssize(expected_) / outputs; ++pixel) {
    for (int64_t tap = 0; tap < depth / channels; ++tap) {
      const std::optional<int64_t> under = PixelUnder(shape_, pixel, tap);
      for (int64_t out = 0; under && out < outputs; ++out) {
        const double* weights = &filter[out * depth + tap * channels];
        const int64_t group = out / (outputs / shape_.groups);
        expected_[pixel * outputs + out] +=
            std::transform_reduce(weights, weights + channels,
                                  &image[*under * shape_.in_channels + group * channels], 0.0);
      }
    }
  }
}

absl::Status ConvProblem::Check(const Contender& contender) const {
  std::memset(output_.data(), 0xFF, 4 * expected_.size());  // NaN, for floats.
  KILN_RETURN_IF_ERROR(contender.call());
  const double error = shape_.fast_math ? 1e-4 : 1e-5;
  const double tolerance = IsFloat(type_.a) ? error * std::sqrt(shape_.depth()) : 0;
  const std::vector<double> actual = ValuesOf(output_, shape_.OutputExtents());
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected_[i]) <= tolerance) continue;
    return absl::InternalError(
        absl::StrFormat("output %d is %.9g, not %.9g", i, actual[i], expected_[i]));
  }
  return absl::OkStatus();
}

Contest ContestOn(const std::shared_ptr<ConvProblem>& problem) {
  const ConvShape& shape = problem->shape();
  return {.check = [problem](const Contender& one) { return problem->Check(one); },
          .operations = 2 * shape.multiplications(),
          .bytes = static_cast<double>(FilterBytes(shape, problem->type())),
          .bytes_come_from_dram = problem->cold(),
          .arithmetic = problem->type().arithmetic};
}

}  // namespace kiln::bench
