#ifndef KILN_CORE_FORMAT_QUANT_FORMATS_H_
#define KILN_CORE_FORMAT_QUANT_FORMATS_H_

// What the library itself knows of each WeightFormat. The facts are in weight_type_table.h.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/core/format/code_packing.h"
#include "kiln/core/format/quant_layout.h"
#include "kiln/core/format/weight_format.h"

namespace kiln {

// Their header is installed, because a PackedView holds a layout.
using internal::CodebookId;
using internal::kPanelStepBytes;
using internal::kPanelWidth;
using internal::QuantLayout;

inline constexpr int kMaxBlockDepth = 64;
inline constexpr int kMaxSpanBlocks = 16;
inline constexpr int kLongestSpan = 512;
// Activations are quantised to codes of at most this magnitude.
inline constexpr int kLargestActivation = 127;

// The largest magnitude of a block's dot product with quantised activations.
constexpr int64_t LargestBlockDot(const QuantLayout& layout) {
  return int64_t{layout.block_depth} * kLargestActivation *
         std::max<int>(layout.zero, LargestLevel(layout) - layout.zero);
}

// Whether a block can be summed as two 16-bit halves, each with half of its products. The halves
// may wrap on the way, so only their final values must fit. Levels must also be signed bytes: that
// is how Arm multiplies them, and it keeps a pair of products from saturating x86's vpmaddubsw.
constexpr bool SumsIn16Bits(const QuantLayout& layout) {
  static_assert(2 * INT8_MAX * kLargestActivation <= INT16_MAX);
  return LargestLevel(layout) <= INT8_MAX && LargestBlockDot(layout) / 2 <= INT16_MAX;
}

// The value of a scale of type QuantLayout::kExponent. The two smallest are denormal.
constexpr float ScaleOfExponent(uint8_t exponent) {
  return std::bit_cast<float>(std::max((exponent - 1) * (1 << 23), (exponent + 1) << 21));
}

bool IsBlockQuantized(WeightType type);
bool IsNBits(WeightType type);
// The size of one of ggml's blocks, or zero unless the type is block-quantised and ggml's.
int GgmlBlockBytes(WeightType type);
inline bool HasGgmlBlocks(WeightType type) { return GgmlBlockBytes(type) != 0; }
// Those of WeightTypes() that pass a test such as the ones above, and their names as "a, b, c".
std::vector<WeightType> WeightTypesWhere(absl::FunctionRef<bool(WeightType)> wanted);
std::string WeightTypeNamesWhere(absl::FunctionRef<bool(WeightType)> wanted);

// Of a valid format. Empty unless the type is block-quantised.
QuantLayout QuantLayoutOf(const WeightFormat& format);

// With the fields that its type does not use at their defaults.
WeightFormat Normalized(const WeightFormat& format);
// The format that PackWeights gives a W of type `source`.
WeightFormat ResolveWeightFormat(const WeightFormat& format, DType source);

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_QUANT_FORMATS_H_
