#ifndef KILN_CORE_BLOCK_FORMAT_H_
#define KILN_CORE_BLOCK_FORMAT_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace kiln {

// ggml's block-quantised formats. A row is a gapless run of blocks, each with its own scales.
// NOLINTNEXTLINE(readability-identifier-naming): these are the formats' own names.
enum class BlockFormat : uint8_t { kQ4_0, kQ8_0, kQ4_K, kQ6_K };

struct BlockFormatInfo {
  const char* name;
  int block_length;  // Values in a block.
  int block_bytes;
};

// Indexed by BlockFormat.
inline constexpr std::array<BlockFormatInfo, 4> kBlockFormats = {{
    {"Q4_0", 32, 18},
    {"Q8_0", 32, 34},
    {"Q4_K", 256, 144},
    {"Q6_K", 256, 210},
}};

constexpr bool IsKnown(BlockFormat format) {
  return static_cast<size_t>(format) < kBlockFormats.size();
}
constexpr const BlockFormatInfo& InfoOf(BlockFormat format) {
  return kBlockFormats[static_cast<size_t>(format)];
}

}  // namespace kiln

#endif  // KILN_CORE_BLOCK_FORMAT_H_
