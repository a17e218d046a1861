#include "kiln/core/tensor/element.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kiln/core/tensor/float16.h"

namespace kiln {
namespace {

// Calls body(type) with the type as a constant, so that loops inside it test nothing about it.
template <typename Body>
void WithConstant(DType type, Body body) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((static_cast<size_t>(type) == kIndex
          ? body(std::integral_constant<DType, static_cast<DType>(kIndex)>())
          : void()),
     ...);
  }(std::make_index_sequence<internal::kDTypes.size()>());
}

template <int kBits>
uint32_t LoadBits(const std::byte* base, int64_t offset) {
  const int64_t position = offset * kBits;
  if constexpr (kBits < 8) {
    return (static_cast<uint32_t>(base[position >> 3]) >> (position & 7)) & ((1U << kBits) - 1);
  } else {
    static_assert(std::endian::native == std::endian::little);
    uint32_t pattern = 0;
    std::memcpy(&pattern, base + (position >> 3), kBits / 8);
    return pattern;
  }
}

template <int kBits>
void StoreBits(std::byte* base, int64_t offset, uint32_t pattern) {
  const int64_t position = offset * kBits;
  std::byte& first = base[position >> 3];
  if constexpr (kBits < 8) {
    const auto mask = static_cast<std::byte>(((1U << kBits) - 1) << (position & 7));
    first = (first & ~mask) | (static_cast<std::byte>(pattern << (position & 7)) & mask);
  } else {
    std::memcpy(&first, &pattern, kBits / 8);
  }
}

// An inexact result gets an odd last bit, so that rounding it again to fewer bits gives what
// rounding the double itself would.
float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = std::bit_cast<uint32_t>(nearest);
  if (nearest == value || std::isnan(value) || (bits & 1) != 0) return nearest;
  return std::bit_cast<float>(std::abs(nearest) < std::abs(value) ? bits + 1 : bits - 1);
}

template <DType kType>
double Decode(uint32_t pattern) {
  if (kType == DType::kF32) return std::bit_cast<float>(pattern);
  if (kType == DType::kF16) return ToFloat(Float16{static_cast<uint16_t>(pattern)});
  if (kType == DType::kBF16) return ToFloat(BFloat16{static_cast<uint16_t>(pattern)});
  if (!IsSigned(kType)) return pattern;
  constexpr int kUnusedBits = 32 - BitsOf(kType);
  return static_cast<int32_t>(pattern << kUnusedBits) >> kUnusedBits;
}

template <DType kType>
uint32_t Encode(double value) {
  if (kType == DType::kF32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (kType == DType::kF16) return ToFloat16(RoundToOdd(value)).bits;
  if (kType == DType::kBF16) return ToBFloat16(RoundToOdd(value)).bits;
  if (std::isnan(value)) return 0;
  // The sum's last place is 1, so its low bits are the rounded integer, in two's complement.
  const double sum = std::clamp<double>(value, MinOf(kType), MaxOf(kType)) + 0x1.8p52;
  return static_cast<uint32_t>(std::bit_cast<uint64_t>(sum));
}

}  // namespace

double ReadElement(const std::byte* base, DType type, int64_t element_offset) {
  double value = 0;
  ReadElements(base, type, element_offset, 0, {&value, 1});
  return value;
}

void WriteElement(std::byte* base, DType type, int64_t element_offset, double value) {
  WriteElements(base, type, element_offset, 0, {&value, 1});
}

void ReadElements(const std::byte* base, DType type, int64_t element_offset, int64_t stride,
                  absl::Span<double> values) {
  WithConstant(type, [=]<DType kType>(std::integral_constant<DType, kType>) {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = Decode<kType>(LoadBits<BitsOf(kType)>(base, element_offset + i * stride));
    }
  });
}

void WriteElements(std::byte* base, DType type, int64_t element_offset, int64_t stride,
                   absl::Span<const double> values) {
  WithConstant(type, [=]<DType kType>(std::integral_constant<DType, kType>) {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      StoreBits<BitsOf(kType)>(base, element_offset + i * stride, Encode<kType>(values[i]));
    }
  });
}

void ReadElementBits(const std::byte* base, DType type, int64_t element_offset, int64_t stride,
                     absl::Span<uint32_t> patterns) {
  WithConstant(type, [=]<DType kType>(std::integral_constant<DType, kType>) {
    for (int64_t i = 0; i < std::ssize(patterns); ++i) {
      patterns[i] = LoadBits<BitsOf(kType)>(base, element_offset + i * stride);
    }
  });
}

}  // namespace kiln
