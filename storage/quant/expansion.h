#ifndef KILN_STORAGE_QUANT_EXPANSION_H_
#define KILN_STORAGE_QUANT_EXPANSION_H_

#include "kiln/core/base/arithmetic.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/packed/panel_target.h"

namespace kiln {

// Dequantises whole panels of block-quantised weights into f32 panels 16 columns wide. The depth
// must start at a block.
void ExpandBlocks(const PackedView& packed, Range panels, Range depth, PanelTarget target);

// The same for panels in the format of int8 weights. The depth must start at a multiple of four.
bool HoldsInt8Weights(const PackedView& packed);
void ExpandBytes(const PackedView& packed, Range panels, Range depth, PanelTarget target);

// Dequantises any lines and depths, unchecked. Row 0 of `values` is the first of `lines`.
void UnpackQuantized(const PackedView& packed, Range lines, Range depth, const MutableView& values);

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_EXPANSION_H_
