#include "kiln/ops/frontends/onnxruntime/layers/attention/score_mask.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {
namespace {

// Rows are counted through all the axes but the last.
int64_t RowsOfMask(const TensorView& mask) {
  return ElementsIn(mask.layout().shape().first(mask.rank() - 1));
}

template <typename T>
const T* MaskRow(const TensorView& mask, int64_t row) {
  int64_t offset = 0;
  for (int axis = mask.rank() - 2; axis >= 0; row /= mask.extent(axis--))
    offset += row % mask.extent(axis) * mask.stride(axis);
  return reinterpret_cast<const T*>(mask.data() + offset * BytesOf(mask.dtype()));
}

bool MasksEveryKey(const float* row, int64_t keys, int64_t stride = 1) {
  for (int64_t key = 0; key < keys; ++key) {
    if (!(row[key * stride] <= kLowestFloat)) return false;
  }
  return true;
}

// Exporters repeat a mask of padding for each query, and every head would read all those rows.
TensorView WithoutRepeatedRows(const TensorView& mask) {
  if (mask.rank() < 2 || mask.rows() < 2 || mask.cols() == 0 || mask.stride(mask.rank() - 1) != 1)
    return mask;
  const int64_t element_bytes = BytesOf(mask.dtype());
  const int64_t row_bytes = mask.stride(mask.rank() - 2) * element_bytes;
  const TensorView first_rows = Check(mask.Sliced(mask.rank() - 2, {0, 1}));
  for (int64_t i = 0; i < RowsOfMask(first_rows); ++i) {
    const std::byte* const first = MaskRow<std::byte>(first_rows, i);
    for (int64_t row = 1; row < mask.rows(); ++row) {
      if (std::memcmp(first, first + row * row_bytes, mask.cols() * element_bytes) != 0)
        return mask;
    }
  }
  return first_rows;
}

// Whether Kiln gives the wanted results with the step's values as its mask.
bool ServesAsItIs(const MaskStep& step, MaskedRows masked_rows) {
  const TensorView& mask = step.values;
  if (masked_rows == MaskedRows::kZeros) return !step.fills_where;
  if (mask.dtype() != DType::kF32) return false;
  const int last = mask.rank() - 1;
  for (int64_t row = RowsOfMask(mask); row-- > 0;) {
    if (MasksEveryKey(MaskRow<float>(mask, row), mask.extent(last), mask.stride(last)))
      return false;
  }
  return true;
}

// Replaces each bias by update(bias, value). Loops of a fixed length become vectors.
template <typename T, typename Update>
void UpdateBiases(float* __restrict biases, int64_t keys, const T* __restrict values,
                  int64_t stride, Update update) {
  constexpr int kRun = 16;
  int64_t key = 0;
  for (; stride == 1 && key + kRun <= keys; key += kRun) {
    for (int i = 0; i < kRun; ++i) biases[key + i] = update(biases[key + i], values[key + i]);
  }
  for (; key < keys; ++key) biases[key] = update(biases[key], values[key * stride]);
}

void ApplyMaskStep(const MaskStep& step, int64_t row, float* biases) {
  const TensorView& mask = step.values;
  const int last = mask.rank() - 1;
  const auto update = [&](const auto* values, auto function) {
    UpdateBiases(biases, mask.extent(last), values, mask.stride(last), function);
  };
  if (mask.dtype() == DType::kF32) {
    update(MaskRow<float>(mask, row), [](float bias, float value) { return bias + value; });
  } else if (mask.dtype() == DType::kF16) {
    update(MaskRow<Float16>(mask, row), [](float bias, Float16 x) { return bias + ToFloat(x); });
  } else {
    update(MaskRow<uint8_t>(mask, row),
           [where = step.fills_where, fill = step.fill](float bias, uint8_t condition) {
             return (condition != 0) == where ? fill : bias;
           });
  }
}

// Softmax weighs such a row's keys equally, since a score vanishes beside the lowest float. So it
// does beside the next one up, which Kiln does not take for a mask.
void ReviveMaskedRow(absl::Span<float> biases, MaskedRows masked_rows) {
  if (std::ranges::find(biases, kLowestFloat) != biases.end())
    std::ranges::replace(biases, kLowestFloat, std::nextafter(kLowestFloat, 0.0F));
  else if (masked_rows == MaskedRows::kAsSoftmax)
    std::ranges::fill(biases, NAN);
}

}  // namespace

TensorView CombineMasks(Call& call, MaskSteps steps, MaskedRows masked_rows) {
  if (steps.empty()) return {};
  for (MaskStep& step : steps) step.values = WithoutRepeatedRows(step.values);
  if (steps.size() == 1 && ServesAsItIs(steps[0], masked_rows)) return steps[0].values;
  Shape shape;
  for (const MaskStep& step : steps) shape = Broadcast(shape, step.values.layout().shape());
  const Array mask = call.Temporary(kFloat, shape);
  if (mask.size() == 0) return mask.view();
  for (MaskStep& step : steps) step.values = Check(step.values.BroadcastTo(shape));
  const int64_t keys = shape.back();
  const int64_t work = std::ssize(steps) * mask.bytes() * kWorkPerByte;
  call.ForRanges(mask.size() / keys, work, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const absl::Span<float> biases(mask.as<float>() + row * keys, keys);
      std::ranges::fill(biases, 0.0F);
      for (const MaskStep& step : steps) ApplyMaskStep(step, row, biases.data());
      if (masked_rows != MaskedRows::kZeros && MasksEveryKey(biases.data(), keys))
        ReviveMaskedRow(biases, masked_rows);
    }
  });
  return mask.view();
}

}  // namespace kiln::ort
