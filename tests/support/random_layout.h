#ifndef KILN_TESTS_SUPPORT_RANDOM_LAYOUT_H_
#define KILN_TESTS_SUPPORT_RANDOM_LAYOUT_H_

#include <cstdint>
#include <random>
#include <vector>

#include "kiln/core/tensor/dtype.h"
#include "kiln/core/tensor/layout.h"

namespace kiln {

// From `low` to `high`, both included.
int64_t RandomBetween(std::mt19937& random, int64_t low, int64_t high);

// A valid layout of this shape in which no two elements coincide. It is an image, permuted, gapped
// or reversed, at random and as far as the type and shape allow.
Layout RandomLayout(std::mt19937& random, DType dtype, const std::vector<int64_t>& extents);

// The offset of each element in row-major order, computed the plain way.
std::vector<int64_t> ElementOffsets(const Layout& layout);

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_RANDOM_LAYOUT_H_
