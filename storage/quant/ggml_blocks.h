#ifndef KILN_STORAGE_QUANT_GGML_BLOCKS_H_
#define KILN_STORAGE_QUANT_GGML_BLOCKS_H_

#include <cstddef>
#include <cstdint>

#include "kiln/core/format/weight_format.h"
#include "kiln/storage/quant/column_span.h"

namespace kiln {

// One of ggml's blocks is one column's span. Both need a type that HasGgmlBlocks.

// Fills the first `columns` columns of a panel from as many of ggml's rows, which lie back to back.
void ImportGgmlPanel(WeightType type, const std::byte* rows, int64_t row_bytes, int columns,
                     std::byte* panel);
// Gives back exactly the block that the span was imported from.
void WriteGgmlBlock(WeightType type, const ColumnSpan& span, std::byte* block);

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_GGML_BLOCKS_H_
