#ifndef KILN_OPS_ATTENTION_FLOAT_ROWS_H_
#define KILN_OPS_ATTENTION_FLOAT_ROWS_H_

// Single rows of attention's tensors, to and from f32. Strides count bytes.

#include <cstddef>
#include <cstdint>

#include "kiln/core/format/weight_format.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

inline constexpr int kCacheBlockDepth = 32;
// Of a type that K and V may have, and zero for any other.
int CacheBlockBytes(WeightType type);

// values[i] = element i * factor. The type is a float, or an 8-bit integer that is read as
// unsigned.
void LoadFloatRow(const std::byte* row, DType type, int64_t stride, int64_t count, float factor,
                  float* values);
// The exact values of rows of whole blocks, one row after another.
void ExpandBlockRows(const std::byte* first, int64_t row_bytes, int64_t rows, WeightType type,
                     int64_t count, float* values);
// Element i = values[i] / divisor. Returns whether any value is NaN. It reads the values up to a
// multiple of 16.
bool StoreQuotients(const float* values, float divisor, int64_t count, std::byte* row, DType type,
                    int64_t stride);

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_FLOAT_ROWS_H_
