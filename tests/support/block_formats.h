#ifndef KILN_TESTS_SUPPORT_BLOCK_FORMATS_H_
#define KILN_TESTS_SUPPORT_BLOCK_FORMATS_H_

#include <vector>

#include "kiln/core/format/quant_formats.h"

namespace kiln {

// Each of ggml's block types, and each width of MatMulNBits with its shortest, a middling and its
// longest block, and with each kind of zero point and scale.
inline std::vector<WeightFormat> EachBlockFormat() {
  std::vector<WeightFormat> formats;
  for (const WeightType type : WeightTypesWhere(HasGgmlBlocks)) formats.push_back({type});
  for (const WeightType type : WeightTypesWhere(IsNBits)) {
    formats.push_back({type, DType::kF32, ZeroPoints::kFloat, 16});
    formats.push_back({type, DType::kF16, ZeroPoints::kInteger, 128});
    formats.push_back({type, DType::kBF16, ZeroPoints::kNone, kLongestSpan});
  }
  return formats;
}

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_BLOCK_FORMATS_H_
