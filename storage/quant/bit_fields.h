#ifndef KILN_STORAGE_QUANT_BIT_FIELDS_H_
#define KILN_STORAGE_QUANT_BIT_FIELDS_H_

// Eight narrow fields at a time, in a little-endian 64-bit integer.

#include <cstdint>
#include <cstring>

namespace kiln {

template <int kCount>
uint64_t LoadBytes(const void* address) {
  static_assert(kCount <= 8);
  uint64_t bytes = 0;
  std::memcpy(&bytes, address, kCount);
  return bytes;
}

template <int kCount>
void StoreBytes(uint64_t bytes, void* address) {
  static_assert(kCount <= 8);
  std::memcpy(address, &bytes, kCount);
}

// The low `bits` bits of each unit of 8, 16 or 32 bits.
constexpr uint64_t LowBitsOfEach(int unit, int bits) {
  return UINT64_MAX / ((uint64_t{1} << unit) - 1) * ((uint64_t{1} << bits) - 1);
}

// From eight adjacent fields to one in each byte, by halving three times. Higher bits are zero.
template <int kBits>
constexpr uint64_t SpreadToBytes(uint64_t x) {
  if constexpr (kBits == 1) {
    // Quicker: byte i keeps bit i of a copy, and adding 127 carries that to the byte's top.
    constexpr uint64_t kOnes = LowBitsOfEach(8, 1);
    return ((x * kOnes & 0x8040201008040201) + 127 * kOnes) >> 7 & kOnes;
  }
  const auto halve = [&](int unit) {
    const int bits = unit / 8 * kBits;
    const uint64_t low = LowBitsOfEach(unit, bits);
    const uint64_t even_units = unit == 32 ? UINT32_MAX : LowBitsOfEach(2 * unit, unit);
    x = (x & low & even_units) | (x << (unit - bits) & low & ~even_units);
  };
  halve(32);
  halve(16);
  halve(8);
  return x;
}

// The reverse. It ignores each byte's bits above its field.
template <int kBits>
constexpr uint64_t GatherFromBytes(uint64_t x) {
  const auto join = [&](int unit) {
    const int bits = unit / 8 * kBits;
    const uint64_t low = LowBitsOfEach(unit, bits);
    const uint64_t even_units = unit == 32 ? UINT32_MAX : LowBitsOfEach(2 * unit, unit);
    x = (x & low & even_units) | (x & low & ~even_units) >> (unit - bits);
  };
  join(8);
  join(16);
  join(32);
  return x;
}

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_BIT_FIELDS_H_
