#ifndef KILN_CORE_PORTABLE_PANEL_EXPANSION_H_
#define KILN_CORE_PORTABLE_PANEL_EXPANSION_H_

// These expand some depth of one panel of integer weights, into a row of 16 f32 for each depth.

#include <cstddef>
#include <cstdint>

#include "kiln/core/format/quant_formats.h"

namespace kiln {

// Starts `skipped` depths into the span, at a block.
void ExpandQuantPanel(const QuantLayout& layout, const std::byte* span, int64_t skipped,
                      int64_t depth, std::byte* out);
// For int8 weights whose values are i8 or u8. Starts at a word.
void ExpandBytePanel(DType values, const std::byte* words, int64_t depth, std::byte* out);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_PANEL_EXPANSION_H_
