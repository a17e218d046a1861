#include "kiln/core/kernel/tile_abi.h"

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/epilogue_text.h"

namespace kiln {

static_assert(std::has_unique_object_representations_v<TileKey>);

bool TileKey::CanDecodeOnce() const {
  const KernelFamily& row = kernel_family();
  if (quantized() && (row.recipe == Recipe::kByteMatrix || row.recipe == Recipe::kTileMatrix))
    return true;
  const bool narrow = row.decoded_parts() > 1 ||
                      (b_layout == BLayout::kPanels && b_stored != DType::kF32) ||
                      (quantized() && (quant.bits < 8 || LevelBias(row, quant) != 0));
  // Each row and each panel has a pointer, and spans of several blocks also need a counter.
  const int most_pointers = quant.span_blocks > 1 ? 9 : 10;
  return narrow && row.recipe != Recipe::kCompiledIn && panels() <= row.panels &&
         rows + panels() <= most_pointers;
}

int64_t TileKey::BytesOfA(int64_t depth) const {
  return quantized() ? activations().RowBytes(depth) : depth * BytesOf(kernel_family().a_type);
}

int64_t TileKey::BytesOfB(int64_t depth) const {
  if (expands() && quant.empty()) return depth * kPanelWidth;
  if (!quantized() && !expands())
    return CeilDiv(depth, kernel_family().depth_group()) * b_step_bytes;
  // Part of a span has its share of the header.
  return CeilDiv(depth, quant.block_depth) * quant.span_bytes() / quant.span_blocks;
}

int64_t TileKey::DecodedBytes(int64_t depth) const {
  const KernelFamily& row = kernel_family();
  const int64_t per_step = int64_t{row.decoded_parts()} * sums_row_bytes();
  if (!quantized()) return CeilDiv(depth, row.depth_group()) * per_step;
  const int64_t fields = (quant.has_offset() ? 2 : 1) + (row.recipe == Recipe::kTileMatrix ? 1 : 0);
  return CeilDiv(depth, quant.block_depth) *
         (quant.block_steps() * per_step + fields * sums_row_bytes());
}

int64_t TileKey::DecodedCapacity(int64_t depth) const {
  const int64_t blocks_ahead = kernel_family().recipe == Recipe::kTileMatrix ? kBlocksAhead : 0;
  return DecodedBytes(RoundUp(depth, quant.span_depth()) + blocks_ahead * quant.block_depth);
}

ActivationLayout ActivationsFor(const KernelFamily& family, const QuantLayout& weights) {
  ActivationLayout layout = {
      .start_factor = static_cast<int16_t>(LevelBias(family, weights) - weights.zero),
      .block_depth = weights.block_depth,
      .span_blocks = weights.span_blocks,
      .code_type = family.a_type,
      .has_offset_factor = weights.has_offset()};
  if (family.recipe == Recipe::kPairDot && layout.start_factor != 0)
    layout.start = ActivationLayout::Start::kPaired;
  // VNNI applies a block's scale in one instruction, if the dot product is in 16-bit halves. AMX
  // has VNNI's layout but for the codes' sign, so that rows quantised beforehand serve both.
  QuantLayout centred = weights;
  centred.zero = 1 << (weights.bits - 1);
  if (family.b_type == DType::kU8 &&
      (family.recipe == Recipe::kByteDot || family.recipe == Recipe::kTileMatrix) &&
      weights.has_block_scales() && weights.zero == 0 && LargestBlockDot(weights) > INT16_MAX &&
      LargestBlockDot(centred) <= INT16_MAX) {
    layout.start = ActivationLayout::Start::kSplit;
    layout.start_factor = static_cast<int16_t>(-centred.zero);
  }
  return layout;
}

int LevelBias(const KernelFamily& family, const QuantLayout& weights) {
  return family.b_type == DType::kI8 && LargestLevel(weights) > INT8_MAX ? 128 : 0;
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
  if (b_layout == BLayout::kDots) absl::StrAppend(&text, " dots");
  if (across) absl::StrAppend(&text, " across");
  if (quantized() || (expands() && !quant.empty()))
    text += StringPrintf(" w=%d-bit%s/%d", quant.bits, quant.has_codebook() ? "-codebook" : "",
                         quant.span_depth());
  else if (b_stored != DType::kF32)
    absl::StrAppend(&text, " w=", DTypeName(b_stored));
  if (expands()) absl::StrAppend(&text, " expanded");
  if (decoding != Decoding::kEveryTile)
    absl::StrAppend(&text, decoding == Decoding::kToScratch ? " decoder" : " decoded");
  return text + EpilogueSuffix(epilogue);
}

}  // namespace kiln
