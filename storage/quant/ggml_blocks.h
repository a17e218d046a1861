#ifndef KILN_STORAGE_QUANT_GGML_BLOCKS_H_
#define KILN_STORAGE_QUANT_GGML_BLOCKS_H_

#include <cstddef>

#include "kiln/core/format/weight_format.h"
#include "kiln/storage/quant/column_span.h"

namespace kiln {

// One of ggml's blocks is one column's span. Each undoes the other exactly.
void ReadGgmlBlock(WeightType type, const std::byte* block, ColumnSpan& span);
void WriteGgmlBlock(WeightType type, const ColumnSpan& span, std::byte* block);

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_GGML_BLOCKS_H_
