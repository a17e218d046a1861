#ifndef KILN_STORAGE_QUANT_SPAN_QUANTIZER_H_
#define KILN_STORAGE_QUANT_SPAN_QUANTIZER_H_

#include "absl/types/span.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/storage/quant/column_span.h"

namespace kiln {

// Quantises a span's worth of finite values. False if a scale does not fit its type.
//
// Q4_0 and Q8_0 give ggml's bytes. ggml's other types search for scales with a low squared error,
// and those of MatMulNBits take each block's range as it is.
bool QuantizeSpan(const WeightFormat& format, absl::Span<const float> values, ColumnSpan& span);

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_SPAN_QUANTIZER_H_
