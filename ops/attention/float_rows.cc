#include "kiln/ops/attention/float_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/float16.h"

namespace kiln {
namespace {

constexpr int kScaleBytes = sizeof(Float16);

float AsFloat(float value) { return value; }
float AsFloat(uint8_t value) { return value; }
float AsFloat(Float16 value) { return ToFloat(value); }
float AsFloat(BFloat16 value) { return ToFloat(value); }

// Adjacent elements go 16 at a time, since loops of a fixed length become vectors.
template <typename T>
void LoadRowOf(const std::byte* row, int64_t stride, int64_t count, float factor, float* values) {
  int64_t i = 0;
  for (; stride == sizeof(T) && i + kPanelWidth <= count; i += kPanelWidth) {
    Columns<T> stored;
    for (int j = 0; j < kPanelWidth; ++j)
      std::memcpy(&stored[j], row + (i + j) * sizeof(T), sizeof(T));
    for (int j = 0; j < kPanelWidth; ++j) values[i + j] = AsFloat(stored[j]) * factor;
  }
  for (; i < count; ++i) {
    T stored;
    std::memcpy(&stored, row + i * stride, sizeof(T));
    values[i] = AsFloat(stored) * factor;
  }
}

// A block is an f16 scale and 32 codes. A byte of Q4_0 holds a code from each half of the block.
template <int kCodeBits>
void ExpandRowOf(const std::byte* __restrict block, int64_t count, float* __restrict values) {
  constexpr int kCodeBytes = kCacheBlockDepth * kCodeBits / 8;
  for (int64_t done = 0; done < count; done += kCacheBlockDepth, block += kScaleBytes + kCodeBytes) {
    Float16 scale;
    std::memcpy(&scale, block, sizeof(scale));
    const float factor = ToFloat(scale);
    for (int i = 0; i < kCodeBytes; ++i) {
      const auto code = static_cast<uint8_t>(block[kScaleBytes + i]);
      if constexpr (kCodeBits == 8) {
        values[done + i] = static_cast<float>(static_cast<int8_t>(code)) * factor;
      } else {
        values[done + i] = static_cast<float>((code & 15) - 8) * factor;
        values[done + kCodeBytes + i] = static_cast<float>((code >> 4) - 8) * factor;
      }
    }
  }
}

template <typename Narrow>
void StoreRowOf(const Columns<float>& values, int64_t count, std::byte* row, int64_t stride,
                Narrow narrow) {
  Columns<decltype(narrow(0.0F))> stored;
  for (int j = 0; j < kPanelWidth; ++j) stored[j] = narrow(values[j]);
  if (stride == sizeof(stored[0]) && count == kPanelWidth) {
    std::memcpy(row, &stored, sizeof(stored));
    return;
  }
  for (int64_t j = 0; j < count; ++j) std::memcpy(row + j * stride, &stored[j], sizeof(stored[j]));
}

}  // namespace

int CacheBlockBytes(WeightType type) {
  if (type == WeightType::kQ8_0) return kScaleBytes + kCacheBlockDepth;
  return type == WeightType::kQ4_0 ? kScaleBytes + kCacheBlockDepth / 2 : 0;
}

void LoadFloatRow(const std::byte* row, DType type, int64_t stride, int64_t count, float factor,
                  float* values) {
  RunVectorized([&](auto /*target*/) {
    if (type == DType::kF32)
      LoadRowOf<float>(row, stride, count, factor, values);
    else if (type == DType::kF16)
      LoadRowOf<Float16>(row, stride, count, factor, values);
    else if (type == DType::kBF16)
      LoadRowOf<BFloat16>(row, stride, count, factor, values);
    else
      LoadRowOf<uint8_t>(row, stride, count, factor, values);
  });
}

void ExpandBlockRows(const std::byte* first, int64_t row_bytes, int64_t rows, WeightType type,
                     int64_t count, float* values) {
  RunVectorized([=](auto /*target*/) {
    for (int64_t row = 0; row < rows; ++row) {
      if (type == WeightType::kQ8_0)
        ExpandRowOf<8>(first + row * row_bytes, count, values + row * count);
      else
        ExpandRowOf<4>(first + row * row_bytes, count, values + row * count);
    }
  });
}

bool StoreQuotients(const float* values, float divisor, int64_t count, std::byte* row, DType type,
                    int64_t stride) {
  int any_nan = 0;
  RunVectorized([&](auto /*target*/) {
    for (int64_t i = 0; i < count; i += kPanelWidth) {
      Columns<float> quotients;
      for (int j = 0; j < kPanelWidth; ++j) quotients[j] = values[i + j] / divisor;
      for (int j = 0; j < kPanelWidth; ++j) any_nan |= quotients[j] != quotients[j] ? 1 : 0;
      const int64_t some = std::min<int64_t>(kPanelWidth, count - i);
      std::byte* const first = row + i * stride;
      if (type == DType::kF32)
        StoreRowOf(quotients, some, first, stride, [](float x) { return x; });
      else if (type == DType::kF16)
        StoreRowOf(quotients, some, first, stride, [](float x) { return ToFloat16(x); });
      else
        StoreRowOf(quotients, some, first, stride, [](float x) { return ToBFloat16(x); });
    }
  });
  return any_nan != 0;
}

}  // namespace kiln
