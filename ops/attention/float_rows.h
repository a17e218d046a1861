#ifndef KILN_OPS_ATTENTION_FLOAT_ROWS_H_
#define KILN_OPS_ATTENTION_FLOAT_ROWS_H_

// Rows of attention's tensors, to and from f32. Strides count bytes.

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

inline constexpr int kCacheBlockDepth = 32;
// Of a type that K and V may have, and zero for any other.
int CacheBlockBytes(WeightType type);

// values[row * pitch + i] = the row's element i * factor. The type is a float, or an 8-bit integer
// that is read as unsigned.
void LoadFloatRows(absl::Span<const std::byte* const> rows, DType type, int64_t stride,
                   int64_t count, float factor, float* values, int64_t pitch);
// The exact values of rows of whole blocks, one row after another.
void ExpandBlockRows(const std::byte* first, int64_t row_bytes, int64_t rows, WeightType type,
                     int64_t count, float* values);
// A row's element cols.begin + i = values[row * pitch + i] / divisors[row]. Sets has_nan[row] if
// any of those is NaN.
void StoreQuotients(const float* values, int64_t pitch, const float* divisors, Range cols,
                    absl::Span<std::byte* const> rows, DType type, int64_t stride, bool* has_nan);

}  // namespace kiln

#endif  // KILN_OPS_ATTENTION_FLOAT_ROWS_H_
