#include "kiln/core/portable/panel_expansion.h"

#include <algorithm>
#include <cstring>

#include "kiln/core/portable/quant_decoder.h"
#include "kiln/core/portable/target.h"

namespace kiln {
namespace {

template <typename Target, int kBits, bool kHasMinimum>
void ExpandPanel(const QuantLayout& layout, const std::byte* span, int64_t skipped, int64_t depth,
                 std::byte* out) {
  QuantDecoder<Target, kBits> block(layout, span);
  for (int64_t k = 0; k < skipped; k += layout.block_depth) block.Advance();
  // Prefetches the depths that the caller will ask for next. The extra bit stands for the scales.
  const std::byte* next = span + layout.PanelBytes(depth);
  constexpr int kStepBytes = (kBits + 1) * kPanelStepBytes / 8;
  for (int64_t first = 0; first < depth; first += layout.block_depth) {
    block.Advance();
    const int count = static_cast<int>(std::min<int64_t>(layout.block_depth, depth - first));
    // Copies, which the stores below cannot be taken to change.
    const auto scale = block.scale;
    const auto zero = block.zero;
    const auto minimum = block.minimum;
    block.ForEachStep([&](int step, const Columns<uint32_t>& codes) {
      __builtin_prefetch(next, /*rw=*/0, /*locality=*/2);
      next += kStepBytes;
#pragma GCC unroll 4
      for (int byte = 0; byte < 4; ++byte, out += kPanelStepBytes) {
        if (4 * step + byte >= count) return;
#pragma GCC unroll 16
        for (int j = 0; j < kPanelWidth; ++j) {
          const auto code = static_cast<float>(static_cast<int32_t>(codes[j] >> 8 * byte & 0xFF));
          float weight = (code - zero[j]) * scale[j];
          if (kHasMinimum) weight -= minimum[j];
          std::memcpy(out + 4 * j, &weight, 4);
        }
      }
    });
  }
}

// A function of its own, since a store could be taken to change what a lambda has captured.
void ExpandWords(const std::byte* words, int32_t shift, int64_t depth, std::byte* out) {
  for (int64_t k = 0; k < depth; k += 4, words += kPanelStepBytes) {
    __builtin_prefetch(words + depth * kPanelWidth, /*rw=*/0, /*locality=*/2);
    Columns<int32_t> codes;
#pragma GCC unroll 16
    for (size_t j = 0; j < kPanelWidth; ++j) std::memcpy(&codes[j], words + 4 * j, 4);
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; ++byte, out += kPanelStepBytes) {
      if (k + byte >= depth) return;
#pragma GCC unroll 16
      for (size_t j = 0; j < kPanelWidth; ++j) {
        const auto weight = static_cast<float>((codes[j] << (24 - 8 * byte) >> 24) + shift);
        std::memcpy(out + 4 * j, &weight, 4);
      }
    }
  }
}

}  // namespace

void ExpandQuantPanel(const QuantLayout& layout, const std::byte* span, int64_t skipped,
                      int64_t depth, std::byte* out) {
  WithCodeBits(layout, [&](auto bits) {
    RunVectorized([&]<typename Target>(Target /*target*/) {
      if (layout.has_minimum())
        ExpandPanel<Target, bits, true>(layout, span, skipped, depth, out);
      else
        ExpandPanel<Target, bits, false>(layout, span, skipped, depth, out);
    });
  });
}

void ExpandBytePanel(DType values, const std::byte* words, int64_t depth, std::byte* out) {
  RunVectorized(
      [=](auto /*target*/) { ExpandWords(words, IsSigned(values) ? 0 : 128, depth, out); });
}

}  // namespace kiln
