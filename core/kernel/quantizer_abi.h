#ifndef KILN_CORE_KERNEL_QUANTIZER_ABI_H_
#define KILN_CORE_KERNEL_QUANTIZER_ABI_H_

#include <cstdint>
#include <string>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/kernel/pack_abi.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// A row of A as the kernels of block-quantised weights read it: a run of blocks, each
//
//     | codes | scale | start | offset factor |
//
// The blocks of a span all have the same scale, and the row ends with a whole span.
// The codes are in -127..127, and zero past the row's end; 16-bit ones have each four depths in the
// order 0, 2, 1, 3, and unsigned ones are stored plus 128. With t the sum of the codes, the start
// is t * start_factor, from which the dot product starts so that the weights' zero drops out. The
// offset factor is -t * scale.
struct ActivationLayout {
  enum class Start : uint8_t {
    kWhole,   // An i32.
    kPaired,  // Two i16, for the first and last two of each four depths.
    // For weights without a zero, whose dot product is too wide for 16 bits unless they are
    // centred. The low half is the start plus 2^15, so that the centred product never borrows from
    // the high half. That is minus the start, so the halves add up to the product plus 2^15.
    kSplit,
  };

  int16_t start_factor = 0;  // If zero, the start is not written.
  uint8_t block_depth = 0;
  uint8_t span_blocks = 1;
  DType code_type = DType::kI8;
  Start start = Start::kWhole;
  bool has_offset_factor = false;
  uint8_t unused = 0;

  int span_depth() const { return span_blocks * block_depth; }
  int scale_at() const { return block_depth * BytesOf(code_type); }
  int start_at() const { return scale_at() + 4; }
  int offset_factor_at() const { return start_at() + (start_factor != 0 ? 4 : 0); }
  int block_bytes() const { return offset_factor_at() + (has_offset_factor ? 4 : 0); }
  int64_t RowBytes(int64_t depth) const {
    return CeilDiv(depth, span_depth()) * span_blocks * block_bytes();
  }

  friend bool operator==(const ActivationLayout&, const ActivationLayout&) = default;
};

// A packer that quantises contiguous rows of floats. To PackArgs, each row is a panel. The key has
// no padding, so it is compared and hashed as bytes.
struct QuantizerKey {
  ActivationLayout layout;
  DType source = DType::kF32;
  uint8_t unused = 0;
  uint16_t depth_tail = 0;  // The depth modulo the span's, which the code has as a constant.

  std::string ToString() const;
};

// What a generated quantiser does, in compiled-in code.
void QuantizePortably(const QuantizerKey& key, const PackArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_QUANTIZER_ABI_H_
