#include "kiln/core/kernel/tile_abi.h"

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/lane_program.h"

namespace kiln {

static_assert(std::has_unique_object_representations_v<TileKey>);

bool TileKey::CanDecodeOnce() const {
  const KernelFamily& row = kernel_family();
  const bool narrow = row.decoded_parts() > 1 || (quantized() && quant.bits < 8);
  // Each row and each panel has a pointer, and spans of several blocks also need a counter.
  const int most_pointers = quant.span_blocks > 1 ? 9 : 10;
  return narrow && row.recipe != Recipe::kCompiledIn && panels() <= row.panels &&
         rows + panels() <= most_pointers;
}

int64_t TileKey::BytesOfA(int64_t depth) const {
  return quantized() ? activations().RowBytes(depth) : depth * BytesOf(kernel_family().a_type);
}

int64_t TileKey::BytesOfB(int64_t depth) const {
  if (!quantized()) return CeilDiv(depth, kernel_family().depth_group()) * b_step_bytes;
  // Part of a span has its share of the header.
  return CeilDiv(depth, quant.block_depth) * quant.span_bytes() / quant.span_blocks;
}

int64_t TileKey::DecodedBytes(int64_t depth) const {
  const KernelFamily& row = kernel_family();
  const int64_t per_step = int64_t{row.decoded_parts()} * sums_row_bytes();
  if (!quantized()) return CeilDiv(depth, row.depth_group()) * per_step;
  return CeilDiv(depth, quant.block_depth) *
         (quant.block_steps() * per_step +
          (quant.has_offset() ? 2 : 1) * int64_t{sums_row_bytes()});
}

ActivationLayout ActivationsFor(const KernelFamily& family, const QuantLayout& weights) {
  const int start_factor = LevelBias(family, weights) - weights.zero;
  return {static_cast<int16_t>(start_factor),
          weights.block_depth,
          weights.span_blocks,
          family.a_type,
          family.recipe == Recipe::kPairDot && start_factor != 0,
          weights.has_offset()};
}

int LevelBias(const KernelFamily& family, const QuantLayout& weights) {
  return IsSigned(family.b_type) && LargestLevel(weights) > INT8_MAX ? 128 : 0;
}

int QuantizedUnroll(const QuantLayout& weights) {
  return weights.block_steps() * (weights.block_depth == 16 && weights.span_blocks > 1 ? 2 : 1);
}

std::string TileKey::ToString() const {
  const KernelFamily& row = kernel_family();
  std::string text =
      StringPrintf("%s %dx%d k=%s%s", row.name, rows, cols,
                   steps == kAtRunTime ? "any" : absl::StrCat(steps * row.depth_group()),
                   gathered ? " gathered" : "");
  if (across) absl::StrAppend(&text, " across");
  if (quantized())
    text += StringPrintf(" w=%d-bit%s/%d", quant.bits, quant.has_codebook() ? "-codebook" : "",
                         quant.span_depth());
  else if (b_stored != DType::kF32)
    absl::StrAppend(&text, " w=", DTypeName(b_stored));
  if (decoding != Decoding::kEveryTile)
    absl::StrAppend(&text, decoding == Decoding::kToScratch ? " decoder" : " decoded");
  for (int i = 0; i < epilogue.step_count; ++i)
    absl::StrAppend(&text, " ", EpilogueOpName(epilogue.steps[i].op));
  if (epilogue.matrix_count > 0)
    absl::StrAppend(&text, " -> ", DTypeName(epilogue.matrices[0].dtype));
  return text;
}

}  // namespace kiln
