#ifndef KILN_CORE_KERNEL_PACK_ABI_H_
#define KILN_CORE_KERNEL_PACK_ABI_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "kiln/core/format/panel_format.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// A packer's whole specification. It has no padding, so it is compared and hashed as bytes.
//
// A packer fills panels that each have `lines` real lines, up to the depth rounded up to a whole
// group, writing zeros for the missing lines and depths. Any further padding is the caller's.
struct PackKey {
  int32_t shift = 0;
  int16_t width = 1;
  int16_t depth_group = 1;
  int16_t cell_width = 1;
  int16_t lines = 1;
  int16_t depth_tail = 0;  // The depth modulo BlockDepth(), which is a constant in the code.
  DType stored = DType::kF32;
  CellOrder order = CellOrder::kWidthMajor;
  DType source = DType::kF32;
  bool depth_major = false;  // The source's inner direction is across lines, not along them.
  bool strided = false;      // Neighbours in the inner direction are not adjacent.
  uint8_t first_bit = 0;     // Where a source narrower than a byte starts in its first byte.
  bool sums = false;
  bool streaming = false;  // The panels are aligned, and too large to be worth keeping in cache.
  uint8_t unused = 0;
  bool quantizes = false;  // Rounds floats times PackArgs::multipliers. The width is 1.

  PanelFormat format() const {
    return {.dtype = stored,
            .width = width,
            .depth_group = depth_group,
            .cell_width = cell_width,
            .order = order,
            .shift = shift,
            .sums = sums};
  }
  // Elements that change size or kind are shuffled as 32-bit lanes, and narrowed when stored.
  bool Converts() const {
    return source != stored && (IsFloat(stored) || quantizes || BitsOf(source) != BitsOf(stored));
  }
  int ElementBytes() const { return Converts() ? 4 : BytesOf(stored); }
  // The depth that one turn of the packer's loop moves.
  int BlockDepth() const;
  std::string ToString() const;
};

struct PackArgs {
  const std::byte* source;
  int64_t outer_bytes;  // The source's stride in the outer direction.
  int64_t inner_bytes;  // In the inner one, if strided.
  int64_t source_panel_bytes;
  int64_t prefetch_bytes;  // How far ahead a depth-major source is prefetched.
  std::byte* packed;
  int64_t packed_panel_bytes;
  int64_t panels;  // At least one.
  int64_t depth;
  int32_t* sums;  // Each real line's sum, before the shift, is added here; `width` a panel.
  const float* multipliers;  // One a panel.
};

using PackFunction = void (*)(const PackArgs*);

// How the storage layer reaches generated code without depending on the JIT.
class PackerProvider {
 public:
  virtual ~PackerProvider() = default;
  // Null where there is no generated packer, and the compiled-in one must serve.
  virtual PackFunction FindPacker(const PackKey& key) = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_PACK_ABI_H_
