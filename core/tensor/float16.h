#ifndef KILN_CORE_TENSOR_FLOAT16_H_
#define KILN_CORE_TENSOR_FLOAT16_H_

#include <algorithm>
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

// It has no branch, so that loops of it become vectors.
constexpr Float16 ToFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  // A denormal keeps its leading one, and is shifted further.
  const uint32_t exponent = std::min(magnitude >> 23, 127U - 14);
  const uint32_t shift = std::min(126 - exponent, 25U);
  const uint32_t rounded = internal::ShiftRightToEven(magnitude - ((exponent - 1) << 23), shift);
  const uint32_t nan = (0x200 | (magnitude >> 13 & 0x3FF)) & -uint32_t{magnitude > 0x7F800000};
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | std::min(rounded, 0x7C00U) | nan)};
}

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_FLOAT16_H_
