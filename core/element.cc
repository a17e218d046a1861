#include "kiln/core/element.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kiln/core/float16.h"

namespace kiln {
namespace {

template <typename T>
T Load(const std::byte* base, int64_t offset) {
  T value;
  std::memcpy(&value, base + offset * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
void Store(std::byte* base, int64_t offset, T value) {
  std::memcpy(base + offset * int64_t{sizeof(T)}, &value, sizeof(T));
}

uint32_t LoadBits(const std::byte* base, int bits, int64_t offset) {
  if (bits == 32) return Load<uint32_t>(base, offset);
  if (bits == 16) return Load<uint16_t>(base, offset);
  const int64_t position = offset * bits;
  return (Load<uint8_t>(base, position >> 3) >> (position & 7)) & ((1U << bits) - 1);
}

void StoreBits(std::byte* base, int bits, int64_t offset, uint32_t value) {
  if (bits == 32) {
    Store(base, offset, value);
  } else if (bits == 16) {
    Store(base, offset, static_cast<uint16_t>(value));
  } else {
    const int64_t position = offset * bits;
    const uint32_t mask = ((1U << bits) - 1) << (position & 7);
    const uint32_t others = bits == 8 ? 0 : Load<uint8_t>(base, position >> 3) & ~mask;
    Store(base, position >> 3, static_cast<uint8_t>(others | ((value << (position & 7)) & mask)));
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

uint32_t Encode(DType type, double value) {
  if (type == DType::kF32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (type == DType::kF16) return ToFloat16(RoundToOdd(value)).bits;
  if (type == DType::kBF16) return ToBFloat16(RoundToOdd(value)).bits;
  if (std::isnan(value)) return 0;
  return static_cast<uint32_t>(std::llrint(
      std::clamp(value, static_cast<double>(MinOf(type)), static_cast<double>(MaxOf(type)))));
}

}  // namespace

double ReadElement(const std::byte* base, DType type, int64_t element_offset) {
  const uint32_t bits = LoadBits(base, BitsOf(type), element_offset);
  if (type == DType::kF32) return std::bit_cast<float>(bits);
  if (type == DType::kF16) return ToFloat(Float16{static_cast<uint16_t>(bits)});
  if (type == DType::kBF16) return ToFloat(BFloat16{static_cast<uint16_t>(bits)});
  const int unused = 32 - BitsOf(type);
  return IsSigned(type) ? static_cast<int32_t>(bits << unused) >> unused
                        : static_cast<int32_t>(bits);
}

void WriteElement(std::byte* base, DType type, int64_t element_offset, double value) {
  StoreBits(base, BitsOf(type), element_offset, Encode(type, value));
}

}  // namespace kiln
