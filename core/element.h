#ifndef KILN_CORE_ELEMENT_H_
#define KILN_CORE_ELEMENT_H_

#include <cstddef>
#include <cstdint>

#include "kiln/core/dtype.h"

namespace kiln {

// One element of any type, `element_offset` elements from `base`, which need not be aligned. A
// double holds every value of every type. Elements narrower than a byte fill it low bits first.
double ReadElement(const std::byte* base, DType type, int64_t element_offset);

// Rounds once, to nearest even. An integer saturates, and takes NaN as zero. Writing an element
// narrower than a byte rewrites that byte, so two threads must not share one.
void WriteElement(std::byte* base, DType type, int64_t element_offset, double value);

}  // namespace kiln

#endif  // KILN_CORE_ELEMENT_H_
