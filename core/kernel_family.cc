#include "kiln/core/kernel_family.h"

#include <algorithm>

namespace kiln {
namespace {

using enum ProductKind;
using enum Recipe;

// clang-format off
// name, kind, ISA, recipe, type of A, lanes, most rows for 1, 2, ... panels, usual panels
constexpr auto kFamilies = std::to_array<KernelFamily>({
  {"f32-avx512",         kF32,          Isa::kAvx512,     kFma,         DType::kF32, 16, {8, 8, 8, 6, 4, 4, 3, 3}, 4},
  {"f32-avx2",           kF32,          Isa::kAvx2,       kFma,         DType::kF32,  8, {6, 3, 2, 1, 1, 1},       1},
  {"f32-neon",           kF32,          Isa::kNeon,       kFma,         DType::kF32,  4, {6, 3, 2, 1},             1},
  {"f32-portable",       kF32,          Isa::kPortable,   kCompiledIn,  DType::kF32,  8, {6, 1, 1, 1},             1},
  {"depthwise-avx512",   kDepthwiseF32, Isa::kAvx512,     kLanewiseFma, DType::kF32, 16, {8, 8, 8, 6},             4},
  {"depthwise-avx2",     kDepthwiseF32, Isa::kAvx2,       kLanewiseFma, DType::kF32,  8, {6, 3},                   2},
  {"depthwise-neon",     kDepthwiseF32, Isa::kNeon,       kLanewiseFma, DType::kF32,  4, {6, 3},                   1},
  {"depthwise-portable", kDepthwiseF32, Isa::kPortable,   kCompiledIn,  DType::kF32,  8, {6},                      1},
  {"int8-amx",           kInt8,         Isa::kAmx,        kTileMatrix,  DType::kU8,  16, {32, 32},                 2},
  {"int8-avx512vnni",    kInt8,         Isa::kAvx512Vnni, kByteDot,     DType::kU8,  16, {8, 8, 8, 6, 4, 4, 3, 3}, 4},
  {"int8-avxvnni",       kInt8,         Isa::kAvxVnni,    kByteDot,     DType::kU8,   8, {6, 3, 2, 1, 1, 1},       1},
  {"int8-avx512",        kInt8,         Isa::kAvx512,     kWideningDot, DType::kI16, 16, {8, 8, 8, 6},             4},
  {"int8-avx2",          kInt8,         Isa::kAvx2,       kWideningDot, DType::kI16,  8, {6, 2},                   1},
  {"int8-i8mm",          kInt8,         Isa::kI8mm,       kByteMatrix,  DType::kI8,   4, {6, 3, 2, 1},             1},
  {"int8-dotprod",       kInt8,         Isa::kDotprod,    kByteDot,     DType::kI8,   4, {6, 3, 2, 1},             1},
  {"int8-neon",          kInt8,         Isa::kNeon,       kWideningDot, DType::kI16,  4, {5, 2},                   1},
  {"int8-portable",      kInt8,         Isa::kPortable,   kCompiledIn,  DType::kI8,   8, {6},                      1},
});
// clang-format on

// Brings a source of at most 8 bits into the range of an 8-bit stored type.
int ShiftBetween(DType source, DType stored) {
  if (stored == DType::kU8 && IsSigned(source)) return -128;
  return stored == DType::kI8 && source == DType::kU8 ? 128 : 0;
}

}  // namespace

PanelFormat KernelFamily::FormatOfA(DType source, int width) const {
  PanelFormat format = {
      .dtype = a_type, .width = width, .depth_group = depth_group(), .alignment = 64};
  format.shift = ShiftBetween(source, a_type);
  if (recipe == kWideningDot) format.order = CellOrder::kEvenThenOdd;
  if (recipe == kTileMatrix) format.depth_multiple = 64;
  return format;
}

PanelFormat FormatOfWeights(ProductKind kind, DType source) {
  if (kind != kInt8) return {.dtype = DType::kF32, .width = kPanelWidth, .alignment = 64};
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
  return *std::ranges::find_if(kFamilies, [&](const KernelFamily& family) {
    return family.kind == kind && usable.Has(family.isa);
  });
}

}  // namespace kiln
