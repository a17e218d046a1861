#ifndef KILN_CORE_TENSOR_OVERLAP_H_
#define KILN_CORE_TENSOR_OVERLAP_H_

#include "kiln/core/base/api.h"
#include "kiln/core/tensor/layout.h"

namespace kiln {

enum class Overlap : uint8_t { kNo, kYes, kTooHardToTell };

// Whether two tensors with valid layouts share a byte. Exact, so interleaved or side-by-side parts
// of one array do not overlap. Allocates nothing, and gives up after a bounded search.
KILN_API Overlap FindOverlap(const void* a, const Layout& a_layout, const void* b,
                             const Layout& b_layout);

// Whether two indices of a valid layout name the same element.
KILN_API Overlap FindSelfOverlap(const Layout& layout);

namespace internal {

// From the lowest byte of a valid layout to its highest, relative to element (0, ..., 0).
Range ByteBounds(const Layout& layout);

}  // namespace internal
}  // namespace kiln

#endif  // KILN_CORE_TENSOR_OVERLAP_H_
