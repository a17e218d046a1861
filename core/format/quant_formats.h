#ifndef KILN_CORE_FORMAT_QUANT_FORMATS_H_
#define KILN_CORE_FORMAT_QUANT_FORMATS_H_

// What the library itself knows of each WeightFormat.

#include "kiln/core/format/quant_layout.h"
#include "kiln/core/format/weight_format.h"

namespace kiln {

// Their header is installed, because a PackedView holds a layout.
using internal::CodePacking;
using internal::CodePackingOf;
using internal::kMaxBlockDepth;
using internal::kMaxSpanBlocks;
using internal::kMaxSpanDepth;
using internal::kPanelStepBytes;
using internal::kPanelWidth;
using internal::QuantLayout;

constexpr bool IsNBits(WeightType type) {
  return type == WeightType::kNBits4 || type == WeightType::kNBits8;
}
// The size of one of ggml's blocks, or zero if the type is not ggml's.
int GgmlBlockBytes(WeightType type);
// Of a valid format. Empty unless the type is block-quantised.
QuantLayout QuantLayoutOf(const WeightFormat& format);

// With the fields that its type does not use at their defaults.
WeightFormat Normalized(const WeightFormat& format);
// The format that PackWeights gives a W of type `source`.
WeightFormat ResolveWeightFormat(const WeightFormat& format, DType source);

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_QUANT_FORMATS_H_
