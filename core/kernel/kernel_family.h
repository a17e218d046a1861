#ifndef KILN_CORE_KERNEL_KERNEL_FAMILY_H_
#define KILN_CORE_KERNEL_KERNEL_FAMILY_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "absl/types/span.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/kernel/product_kind.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/core/platform/isa.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

inline constexpr int kMaxTileRows = 32;
inline constexpr int kMaxTilePanels = 8;

// The instructions that compute a product.
enum class Recipe : uint8_t {
  kCompiledIn,
  kFma,
  kWideningDot,  // Widens 8-bit weights to 16 bits, where there is no exact 8-bit dot product.
  kPairDot,      // Sums a block's products in 16 bits. Only for layouts that pass SumsIn16Bits.
  kByteDot,
  kBF16Dot,
  kByteMatrix,
  kTileMatrix,
};

struct KernelFamily {
  const char* name;
  ProductKind kind;
  Isa isa;
  Recipe recipe;
  DType a_type;  // As the instructions take A,
  DType b_type;  // and B.
  int lanes;     // Columns in a vector.
  // At index p, the most rows that a tile p + 1 panels wide has registers for.
  std::array<uint8_t, kMaxTilePanels> max_rows;
  int panels;  // The width of the tile for large products.

  bool multiplies_f32() const { return a_type == DType::kF32; }
  bool yields_floats() const { return TraitsOf(kind).yields_floats; }
  int most_panels() const { return std::ranges::find(max_rows, 0) - max_rows.begin(); }
  int depth_group() const { return 4 / BytesOf(b_type); }
  int a_step_bytes() const { return depth_group() * BytesOf(a_type); }
  // How many vectors one of B becomes before it is multiplied.
  int decoded_parts() const { return recipe == Recipe::kWideningDot ? 2 : 1; }
  // How the kernel wants `width` rows of an A of type `source`, when it cannot read them in place.
  PanelFormat FormatOfA(DType source, int width) const;
  // This family or, if it cannot take that depth, the best lesser one of its kind.
  const KernelFamily& ForDepth(int64_t depth) const;
  // This family or, if that is no slower for so many rows and these weights, the best lesser one.
  // With one row, it is the family whose ActivationLayout callers quantise A into.
  const KernelFamily& ForBlocks(const QuantLayout& weights, int64_t rows) const;
  // For a family of f32: as max_rows, for a tile that expands integer weights in its registers.
  int MostExpandingRows(int tile_panels) const;
};

// The kind that multiplies such weights by quantised activations.
constexpr ProductKind KindOfQuantized(const QuantLayout& weights) {
  return SumsIn16Bits(weights) ? ProductKind::kNarrowBlocks : ProductKind::kByteBlocks;
}

// The layout of packed weights of type `source`. It does not depend on the ISA.
PanelFormat FormatOfWeights(ProductKind kind, DType source);
PanelFormat FormatOfFloatWeights(DType stored);

// The one table behind dispatch, tests and `kiln check`. Within a kind, the best come first.
absl::Span<const KernelFamily> KernelFamilies();
// Only native instructions serve kFastBF16. Without them, this gives a family of kF32.
const KernelFamily& SelectFamily(ProductKind kind, IsaSet usable);

inline uint8_t IndexOf(const KernelFamily& family) {
  return static_cast<uint8_t>(&family - KernelFamilies().data());
}

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_KERNEL_FAMILY_H_
