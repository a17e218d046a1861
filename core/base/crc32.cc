// The functions here work on the remainder, which is the complement of the checksum. Its bits are
// reflected: the lowest one is the coefficient of x^31.

#include "kiln/core/base/crc32.h"

#include <array>
#include <cstring>

#include "kiln/core/platform/cpu.h"

#if defined(__x86_64__)
#include <wmmintrin.h>
#endif

namespace kiln {
namespace {

constexpr uint32_t RemainderTimesX(uint32_t remainder) {
  return (remainder >> 1) ^ (remainder % 2 * 0xEDB88320);
}

// Table i gives the remainder of a byte that i zero bytes follow, so eight bytes take one step.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables = {};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = RemainderTimesX(remainder);
      table[byte] = remainder;
    }
  }
  return tables;
}();

uint32_t RemainderByTable(absl::Span<const std::byte> bytes, uint32_t remainder) {
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    word ^= remainder;
    remainder = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) remainder ^= kTables[7 - i][(word >> (8 * i)) & 0xFF];
  }
  for (const std::byte byte : bytes)
    remainder = (remainder >> 8) ^ kTables[0][(remainder ^ static_cast<uint32_t>(byte)) & 0xFF];
  return remainder;
}

#if defined(__x86_64__)

// Moving 16 bytes a distance of d bits towards the end of the message multiplies them by x^d. With
// x^d reduced by the polynomial, the product fits in 16 bytes again, and is XORed into the bytes
// there: the message is shorter, and has the same remainder. Several such chains hide the
// multiplier's latency, and the table finishes the few bytes that are left.
constexpr size_t kFoldChains = 4;
constexpr size_t kFoldBytes = kFoldChains * sizeof(__m128i);

// x^power, reduced. The shift makes up for the bit that a reflected product is short of.
constexpr int64_t FoldFactor(size_t power) {
  uint32_t remainder = 0x80000000;
  for (size_t i = 0; i < power; ++i) remainder = RemainderTimesX(remainder);
  return int64_t{remainder} << 1;
}

// There must be kFoldBytes or more.
[[gnu::target("pclmul")]] uint32_t RemainderByFolding(absl::Span<const std::byte> bytes,
                                                      uint32_t remainder) {
  // The first half of a vector is 64 bits further from its target than the second.
  constexpr int64_t kFirstHalf = FoldFactor(8 * kFoldBytes + 32);
  constexpr int64_t kSecondHalf = FoldFactor(8 * kFoldBytes - 32);
  const __m128i factors = _mm_set_epi64x(kSecondHalf, kFirstHalf);
  __m128i chains[kFoldChains];
  std::memcpy(chains, bytes.data(), kFoldBytes);
  chains[0] ^= _mm_cvtsi32_si128(static_cast<int>(remainder));
  for (bytes.remove_prefix(kFoldBytes); bytes.size() >= kFoldBytes;
       bytes.remove_prefix(kFoldBytes)) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kFoldChains; ++i) {
      chains[i] = _mm_clmulepi64_si128(chains[i], factors, 0x00) ^
                  _mm_clmulepi64_si128(chains[i], factors, 0x11) ^
                  _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data()) + i);
    }
  }
  std::array<std::byte, kFoldBytes> folded;
  std::memcpy(folded.data(), chains, kFoldBytes);
  return RemainderByTable(bytes, RemainderByTable(folded, 0));
}

#elif defined(__aarch64__)

// In assembly, since g++ and clang name the intrinsic and its target attribute differently.
uint32_t RemainderByInstruction(absl::Span<const std::byte> bytes, uint32_t remainder) {
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    asm volatile(".arch_extension crc\n crc32x %w0, %w0, %x1" : "+r"(remainder) : "r"(word));
  }
  return RemainderByTable(bytes, remainder);
}

#endif

}  // namespace

uint32_t Crc32(absl::Span<const std::byte> bytes, uint32_t before) {
#if defined(__x86_64__)
  if (bytes.size() >= kFoldBytes && HasChecksumInstructions())
    return ~RemainderByFolding(bytes, ~before);
#elif defined(__aarch64__)
  if (HasChecksumInstructions()) return ~RemainderByInstruction(bytes, ~before);
#endif
  return ~RemainderByTable(bytes, ~before);
}

}  // namespace kiln
