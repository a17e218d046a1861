#ifndef KILN_CORE_TENSOR_FLOAT16_H_
#define KILN_CORE_TENSOR_FLOAT16_H_

#include <bit>
#include <cstdint>

#include "kiln/core/tensor/dtype.h"

namespace kiln {

// Widening is exact. Narrowing rounds to nearest, ties to even, and NaN stays NaN. None of these
// depends on the floating-point mode.

constexpr float ToFloat(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

constexpr float ToFloat(Float16 value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000U} << 16;
  const uint32_t magnitude = value.bits & 0x7FFFU;
  // A denormal counts units of 2^-24, and is a normal float.
  const auto denormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 255 - 31 : 127 - 15) << 23);
  // With a mask in place of a branch, loops over this become vectors.
  const uint32_t is_denormal = -static_cast<uint32_t>(magnitude < 0x0400);
  return std::bit_cast<float>(sign | (denormal & is_denormal) | (normal & ~is_denormal));
}

namespace internal {

// value / 2^shift, to nearest even.
constexpr uint32_t ShiftRightToEven(uint32_t value, uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

}  // namespace internal

constexpr BFloat16 ToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return {
      static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40 : internal::ShiftRightToEven(bits, 16))};
}

constexpr Float16 ToFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const uint32_t exponent = magnitude >> 23;
  uint32_t result = 0;
  if (magnitude > 0x7F800000) {  // NaN.
    result = 0x7E00 | ((magnitude >> 13) & 0x3FF);
  } else if (exponent > 127 + 15) {  // Too large, or infinite.
    result = 0x7C00;
  } else if (exponent > 127 - 15) {  // Normal. Rounding may carry into the exponent.
    result = internal::ShiftRightToEven(magnitude - ((127 - 15) << 23), 13);
  } else if (exponent >= 127 - 25) {  // Denormal.
    result = internal::ShiftRightToEven((magnitude & 0x7FFFFF) | 0x800000, 126 - exponent);
  }
  return {static_cast<uint16_t>(((bits >> 16) & 0x8000) | result)};
}

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_FLOAT16_H_
