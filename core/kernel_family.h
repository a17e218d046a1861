#ifndef KILN_CORE_KERNEL_FAMILY_H_
#define KILN_CORE_KERNEL_FAMILY_H_

#include <array>
#include <cstdint>

#include "absl/types/span.h"
#include "kiln/core/cpu.h"
#include "kiln/core/dtype.h"
#include "kiln/core/isa.h"
#include "kiln/core/panel_format.h"

namespace kiln {

// Packed weights are this many columns wide on every ISA, and one step through a panel, which is
// one depth group, is one cache line.
inline constexpr int kPanelWidth = 16;
inline constexpr int kPanelStepBytes = 64;
// Floating-point sums restart from zero every this many depths.
inline constexpr int kRunDepth = 256;
inline constexpr int kMaxTileRows = 32;
inline constexpr int kMaxTilePanels = 8;

// What is computed. Every family of one kind gives the same bits.
enum class ProductKind : uint8_t {
  kF32,
  kDepthwiseF32,  // Column j of C sums over its own column of A: A has a third index.
  kInt8,
};

// The instructions that compute it.
enum class Recipe : uint8_t {
  kCompiledIn,
  kFma,
  kLanewiseFma,
  kWideningDot,  // Widens 8-bit weights to 16 bits, where there is no exact 8-bit dot product.
  kByteDot,
  kByteMatrix,
  kTileMatrix,
};

struct KernelFamily {
  const char* name;
  ProductKind kind;
  Isa isa;
  Recipe recipe;
  DType a_type;  // As the kernel reads A.
  int lanes;     // Columns in a vector.
  // At index p, the most rows that a tile p + 1 panels wide has registers for.
  std::array<uint8_t, kMaxTilePanels> max_rows;
  int panels;  // The width of the tile for large products.

  bool is_float() const { return kind != ProductKind::kInt8; }
  int depth_group() const { return is_float() ? 1 : 4; }
  int a_step_bytes() const { return depth_group() * BytesOf(a_type); }
  // How the kernel wants `width` rows of an A of type `source`, when it cannot read them in place.
  PanelFormat FormatOfA(DType source, int width) const;
};

// The layout of packed weights of type `source`. It does not depend on the ISA.
PanelFormat FormatOfWeights(ProductKind kind, DType source);

// The one table behind dispatch, tests and `kiln check`. Within a kind, the best come first.
absl::Span<const KernelFamily> KernelFamilies();
const KernelFamily& SelectFamily(ProductKind kind, IsaSet usable);

inline uint8_t IndexOf(const KernelFamily& family) {
  return static_cast<uint8_t>(&family - KernelFamilies().data());
}

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_FAMILY_H_
