// Each format is described once, as a list of where its bits lie, and that list is run either way.

#include "kiln/storage/quant/ggml_blocks.h"

#include <array>
#include <cstdint>
#include <cstring>

#include "kiln/core/format/quant_formats.h"

namespace kiln {
namespace {

// kCount bytes of a field each take `bits` bits from as many bytes of the block.
template <int kCount>
struct BitRun {
  int at;  // In the block.
  int bits = 8;
  int block_shift = 0;
  int field_shift = 0;
  int flip = 0;  // XORed in, to make signed codes unsigned.
};

// A field's run with no field_shift must come before its others.
template <typename Span, typename Move>
[[gnu::always_inline]] inline void Describe(WeightType type, Span& span, Move move) {
  switch (type) {
    case WeightType::kQ4_0:
      move(&span.scale, BitRun<2>{0});
      for (int half = 0; half < 2; ++half) move(&span.codes[16 * half], BitRun<16>{2, 4, 4 * half});
      break;
    case WeightType::kQ8_0:
      move(&span.scale, BitRun<2>{0});
      move(&span.codes, BitRun<32>{.at = 2, .flip = 0x80});
      break;
    case WeightType::kQ4_K:
      move(&span.scale, BitRun<2>{0});
      move(&span.offset, BitRun<2>{2});
      move(&span.block_scales[0], BitRun<4>{4, 6});
      move(&span.block_scales[4], BitRun<4>{12, 4});
      move(&span.block_scales[4], BitRun<4>{4, 2, 6, 4});
      move(&span.block_minimums[0], BitRun<4>{8, 6});
      move(&span.block_minimums[4], BitRun<4>{12, 4, 4});
      move(&span.block_minimums[4], BitRun<4>{8, 2, 6, 4});
      for (int j = 0; j < 8; ++j)
        move(&span.codes[32 * j], BitRun<32>{16 + j / 2 * 32, 4, j % 2 * 4});
      break;
    case WeightType::kQ6_K:
      move(&span.scale, BitRun<2>{208});
      move(&span.block_scales, BitRun<16>{192});
      for (int j = 0; j < 8; ++j) {
        move(&span.codes[32 * j], BitRun<32>{j / 4 * 64 + j % 2 * 32, 4, j % 4 / 2 * 4});
        move(&span.codes[32 * j], BitRun<32>{128 + j / 4 * 32, 2, j % 4 * 2, 4});
      }
      break;
    default:
      break;
  }
}

// to = keep ? to | bits : bits, eight bytes at a time.
template <int kCount>
void MoveBits(const void* from, int from_shift, void* to, int to_shift, const BitRun<kCount>& run,
              bool keep) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  using Words = std::array<uint64_t, (kCount + 7) / 8>;
  Words source{};
  Words result{};
  std::memcpy(&source, from, kCount);
  if (keep) std::memcpy(&result, to, kCount);
  for (size_t i = 0; i < source.size(); ++i) {
    result[i] |=
        ((source[i] ^ run.flip * kEachByte) >> from_shift & ((1U << run.bits) - 1) * kEachByte)
        << to_shift;
  }
  std::memcpy(to, &result, kCount);
}

}  // namespace

void ReadGgmlBlock(WeightType type, const std::byte* block, ColumnSpan& span) {
  Describe(type, span, [&](void* field, const auto& run) {
    MoveBits(block + run.at, run.block_shift, field, run.field_shift, run, run.field_shift != 0);
  });
}

void WriteGgmlBlock(WeightType type, const ColumnSpan& span, std::byte* block) {
  std::memset(block, 0, GgmlBlockBytes(type));
  Describe(type, span, [&](const void* field, const auto& run) {
    MoveBits(field, run.field_shift, block + run.at, run.block_shift, run, /*keep=*/true);
  });
}

}  // namespace kiln
