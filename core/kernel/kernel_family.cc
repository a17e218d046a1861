#include "kiln/core/kernel/kernel_family.h"

#include <algorithm>

namespace kiln {
namespace {

using enum ProductKind;
using enum Recipe;
using enum Isa;
constexpr DType F32 = DType::kF32, BF16 = DType::kBF16, I16 = DType::kI16, I8 = DType::kI8,
                U8 = DType::kU8;

// clang-format off
// name, kind, ISA, recipe, types of A and B, lanes, most rows for 1, 2, ... panels, usual panels
constexpr auto kFamilies = std::to_array<KernelFamily>({
  {"f32-avx512",         kF32,          kAvx512,     kFma,         F32,  F32,  16, {8, 8, 8, 6, 4, 4, 3, 3}, 4},
  {"f32-avx2",           kF32,          kAvx2,       kFma,         F32,  F32,   8, {6, 3, 2, 1, 1, 1},       1},
  {"f32-neon",           kF32,          kNeon,       kFma,         F32,  F32,   4, {6, 3, 2, 1},             1},
  {"f32-portable",       kF32,          kPortable,   kCompiledIn,  F32,  F32,   8, {6, 1, 1, 1},             1},
  {"int8-amx",           kInt8,         kAmx,        kTileMatrix,  U8,   I8,   16, {32, 32},                 2},
  {"int8-avx512vnni",    kInt8,         kAvx512Vnni, kByteDot,     U8,   I8,   16, {8, 8, 8, 6, 4, 4, 3, 3}, 4},
  {"int8-avxvnni",       kInt8,         kAvxVnni,    kByteDot,     U8,   I8,    8, {6, 3, 2, 1, 1, 1},       1},
  {"int8-avx512",        kInt8,         kAvx512,     kWideningDot, I16,  I8,   16, {8, 8, 8, 6},             4},
  {"int8-avx2",          kInt8,         kAvx2,       kWideningDot, I16,  I8,    8, {6, 2, 1, 1},             1},
  {"int8-i8mm",          kInt8,         kI8mm,       kByteMatrix,  I8,   I8,    4, {6, 3, 2, 1},             1},
  {"int8-dotprod",       kInt8,         kDotprod,    kByteDot,     I8,   I8,    4, {6, 3, 2, 1},             1},
  {"int8-neon",          kInt8,         kNeon,       kWideningDot, I16,  I8,    4, {5, 2},                   1},
  {"int8-portable",      kInt8,         kPortable,   kCompiledIn,  I16,  I8,    8, {8},                      1},
  {"narrow-amx",         kNarrowBlocks, kAmx,        kTileMatrix,  U8,   U8,   16, {16},                     1},
  {"narrow-avx512vnni",  kNarrowBlocks, kAvx512Vnni, kByteDot,     I8,   U8,   16, {8, 6, 4, 3},             2},
  {"narrow-avxvnni",     kNarrowBlocks, kAvxVnni,    kByteDot,     I8,   U8,    8, {6, 2, 1, 1},             1},
  {"narrow-avx512",      kNarrowBlocks, kAvx512,     kPairDot,     I8,   U8,   16, {8, 8, 7, 6},             4},
  {"narrow-avx2",        kNarrowBlocks, kAvx2,       kPairDot,     I8,   U8,    8, {6, 2, 1, 1},             1},
  {"narrow-i8mm",        kNarrowBlocks, kI8mm,       kByteMatrix,  I8,   I8,    4, {4},                      1},
  {"narrow-dotprod",     kNarrowBlocks, kDotprod,    kByteDot,     I8,   I8,    4, {4, 2, 1, 1},             1},
  {"narrow-neon",        kNarrowBlocks, kNeon,       kWideningDot, I16,  I8,    4, {4, 2},                   1},
  {"narrow-portable",    kNarrowBlocks, kPortable,   kCompiledIn,  I16,  U8,    8, {16},                     1},
  {"byte-amx",           kByteBlocks,   kAmx,        kTileMatrix,  U8,   U8,   16, {16},                     1},
  {"byte-avx512vnni",    kByteBlocks,   kAvx512Vnni, kByteDot,     I8,   U8,   16, {8, 6, 4, 3},             2},
  {"byte-avxvnni",       kByteBlocks,   kAvxVnni,    kByteDot,     I8,   U8,    8, {6, 2, 1, 1},             1},
  {"byte-avx512",        kByteBlocks,   kAvx512,     kWideningDot, I16,  U8,   16, {8, 8, 7, 6},             4},
  {"byte-avx2",          kByteBlocks,   kAvx2,       kWideningDot, I16,  U8,    8, {6, 2, 1, 1},             1},
  {"byte-i8mm",          kByteBlocks,   kI8mm,       kByteMatrix,  I8,   I8,    4, {4},                      1},
  {"byte-dotprod",       kByteBlocks,   kDotprod,    kByteDot,     I8,   I8,    4, {4, 2, 1, 1},             1},
  {"byte-neon",          kByteBlocks,   kNeon,       kWideningDot, I16,  I8,    4, {4, 2},                   1},
  {"byte-portable",      kByteBlocks,   kPortable,   kCompiledIn,  I16,  U8,    8, {16},                     1},
  {"bf16-amx",           kFastBF16,     kAmx,        kTileMatrix,  BF16, BF16, 16, {32, 32},                 2},
  {"bf16-avx512",        kFastBF16,     kAvx512Bf16, kBF16Dot,     BF16, BF16, 16, {8, 8, 8, 6, 4, 4, 3, 3}, 4},
  {"bf16-neon",          kFastBF16,     kI8mm,       kBF16Dot,     BF16, BF16,  4, {6, 3, 2, 1},             1},
});
// clang-format on

static_assert(std::ranges::all_of(kFamilies,
                                  [](const KernelFamily& family) {
                                    return family.recipe != kPairDot ||
                                           family.kind == kNarrowBlocks;
                                  }),
              "Only narrow blocks may be summed in 16 bits.");

// Brings a source of at most 8 bits into the range of an 8-bit stored type.
int ShiftBetween(DType source, DType stored) {
  if (stored == DType::kU8 && IsSigned(source)) return -128;
  return stored == DType::kI8 && source == DType::kU8 ? 128 : 0;
}

const KernelFamily& BestLesserFamily(const KernelFamily& family) {
  IsaSet lesser;
  for (const Isa other : kAllIsas) {
    if (other != family.isa && Includes(family.isa, other)) lesser.Add(other);
  }
  return SelectFamily(family.kind, lesser);
}

}  // namespace

PanelFormat KernelFamily::FormatOfA(DType source, int width) const {
  PanelFormat format = {
      .dtype = a_type, .width = width, .depth_group = depth_group(), .alignment = 64};
  format.shift = ShiftBetween(source, a_type);
  if (a_type == DType::kI16) format.order = CellOrder::kEvenThenOdd;
  if (recipe == kTileMatrix) format.depth_multiple = 16 * depth_group();
  return format;
}

const KernelFamily& KernelFamily::ForDepth(int64_t depth) const {
  // A matrix instruction takes 16 steps at a time, and bf16 panels are not padded for that.
  const bool fits = recipe != kTileMatrix || kind != kFastBF16 || depth % (16 * depth_group()) == 0;
  return fits ? *this : BestLesserFamily(*this);
}

const KernelFamily& KernelFamily::ForBlocks(const QuantLayout& weights, int64_t rows) const {
  // Matrix instructions need the weights decoded first, which this many rows repay. By llvm-mca.
  constexpr int kLeastMatrixRows = 12;
  // Each block's sums leave AMX through memory, which costs more than VNNI's four steps.
  constexpr int kLeastTileDepth = 32;
  if (!TraitsOf(kind).quantized || (recipe != kByteMatrix && recipe != kTileMatrix)) return *this;
  const bool gains =
      rows >= kLeastMatrixRows && (recipe == kByteMatrix || weights.block_depth >= kLeastTileDepth);
  return gains ? *this : BestLesserFamily(*this);
}

int KernelFamily::MostExpandingRows(int tile_panels) const {
  // Each row and each panel has a pointer.
  constexpr int kMostPointers = 10;
  const int registers = isa == kAvx2 ? 16 : 32;
  const int vectors = tile_panels * kPanelWidth / lanes;
  if (recipe == kCompiledIn) return max_rows[tile_panels - 1];
  // Beside its sums, each vector of columns holds its codes and its weights. Two are scratch.
  return std::clamp((registers - 2) / vectors - 2, 1, kMostPointers - tile_panels);
}

PanelFormat FormatOfFloatWeights(DType stored) {
  return {.dtype = stored,
          .width = kPanelWidth,
          .depth_group = stored == BF16 ? 2 : 1,
          .alignment = stored == DType::kF16 ? 32 : 64};
}

PanelFormat FormatOfWeights(ProductKind kind, DType source) {
  if (kind != kInt8) return FormatOfFloatWeights(kind == kFastBF16 ? BF16 : F32);
  // A matrix instruction takes 64 depths at a time.
  return {.dtype = DType::kI8,
          .width = kPanelWidth,
          .depth_group = 4,
          .depth_multiple = 64,
          .alignment = 64,
          .shift = ShiftBetween(source, DType::kI8),
          .sums = true};
}

absl::Span<const KernelFamily> KernelFamilies() { return kFamilies; }

const KernelFamily& SelectFamily(ProductKind kind, IsaSet usable) {
  const auto* found = std::ranges::find_if(kFamilies, [&](const KernelFamily& family) {
    return family.kind == kind && usable.Has(family.isa);
  });
  return found != kFamilies.end() ? *found : SelectFamily(kF32, usable);
}

}  // namespace kiln
