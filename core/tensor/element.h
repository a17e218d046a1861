#ifndef KILN_CORE_TENSOR_ELEMENT_H_
#define KILN_CORE_TENSOR_ELEMENT_H_

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// One element of any type, `element_offset` elements from `base`, which need not be aligned. A
// double holds every value of every type. Elements narrower than a byte fill it low bits first.
double ReadElement(const std::byte* base, DType type, int64_t element_offset);

// Rounds once, to nearest even in the default floating-point mode. An integer saturates, and takes
// NaN as zero. Writing an element narrower than a byte rewrites that byte, so two threads must not
// share one.
void WriteElement(std::byte* base, DType type, int64_t element_offset, double value);

// The same for a run of elements that lie `stride` apart.
void ReadElements(const std::byte* base, DType type, int64_t element_offset, int64_t stride,
                  absl::Span<double> values);
void WriteElements(std::byte* base, DType type, int64_t element_offset, int64_t stride,
                   absl::Span<const double> values);

// The bit patterns of such a run, zero-extended.
void ReadElementBits(const std::byte* base, DType type, int64_t element_offset, int64_t stride,
                     absl::Span<uint32_t> patterns);

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_ELEMENT_H_
