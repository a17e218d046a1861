#include "kiln/ops/attention/float_rows.h"

#include <algorithm>
#include <array>
#include <bit>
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

template <typename T>
float FloatAt(const std::byte* element) {
  T stored;
  std::memcpy(&stored, element, sizeof(T));
  return AsFloat(stored);
}

// Adjacent elements go 16 at a time, since loops of a fixed length become vectors.
template <typename T>
void LoadRowOf(const std::byte* __restrict row, int64_t stride, int64_t count, float factor,
               float* __restrict values) {
  int64_t i = 0;
  for (; stride == sizeof(T) && i + kPanelWidth <= count; i += kPanelWidth) {
    for (int j = 0; j < kPanelWidth; ++j)
      values[i + j] = FloatAt<T>(row + (i + j) * sizeof(T)) * factor;
  }
  for (; i < count; ++i) values[i] = FloatAt<T>(row + i * stride) * factor;
}

// A block is an f16 scale and 32 codes. A byte of Q4_0 holds a code from each half of the block.
template <int kCodeBits>
void ExpandRowOf(const std::byte* __restrict block, int64_t count, float* __restrict values) {
  constexpr int kCodeBytes = kCacheBlockDepth * kCodeBits / 8;
  for (int64_t done = 0; done < count;
       done += kCacheBlockDepth, block += kScaleBytes + kCodeBytes) {
    const float factor = FloatAt<Float16>(block);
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

// Returns whether any quotient is NaN.
template <typename Narrow>
bool StoreRowOf(const float* __restrict values, float divisor, int64_t count,
                std::byte* __restrict row, int64_t stride, Narrow narrow) {
  constexpr int64_t kBytes = sizeof(narrow(0.0F));
  const auto store = [=](int64_t i, int64_t offset) {
    const float quotient = values[i] / divisor;
    const auto stored = narrow(quotient);
    std::memcpy(row + offset, &stored, kBytes);
    return quotient != quotient ? 1 : 0;
  };
  int any_nan = 0;
  int64_t i = 0;
  for (; stride == kBytes && i + kPanelWidth <= count; i += kPanelWidth) {
    for (int j = 0; j < kPanelWidth; ++j) any_nan |= store(i + j, (i + j) * kBytes);
  }
  for (; i < count; ++i) any_nan |= store(i, i * stride);
  return any_nan != 0;
}

}  // namespace

int CacheBlockBytes(WeightType type) {
  if (type == WeightType::kQ8_0) return kScaleBytes + kCacheBlockDepth;
  return type == WeightType::kQ4_0 ? kScaleBytes + kCacheBlockDepth / 2 : 0;
}

void LoadFloatRows(absl::Span<const std::byte* const> rows, DType type, int64_t stride,
                   int64_t count, float factor, float* values, int64_t pitch) {
  RunVectorized([=](auto /*target*/) {
    const auto load = [=]<typename T>(T /*type*/) {
      for (int64_t row = 0; row < std::ssize(rows); ++row)
        LoadRowOf<T>(rows[row], stride, count, factor, values + row * pitch);
    };
    if (type == DType::kF32)
      load(float{});
    else if (type == DType::kF16)
      load(Float16{});
    else if (type == DType::kBF16)
      load(BFloat16{});
    else
      load(uint8_t{});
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

void StoreQuotients(const float* values, int64_t pitch, const float* divisors, Range cols,
                    absl::Span<std::byte* const> rows, DType type, int64_t stride, bool* has_nan) {
  RunVectorized([=](auto /*target*/) {
    const auto store = [=](auto narrow) {
      for (int64_t row = 0; row < std::ssize(rows); ++row) {
        has_nan[row] |= StoreRowOf(values + row * pitch, divisors[row], cols.size(),
                                   rows[row] + cols.begin * stride, stride, narrow);
      }
    };
    if (type == DType::kF32)
      store([](float x) { return x; });
    else if (type == DType::kF16)
      store([](float x) { return ToFloat16(x); });
    else
      store([](float x) { return ToBFloat16(x); });
  });
}

}  // namespace kiln
