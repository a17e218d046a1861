#ifndef KILN_BENCH_CHECK_WINOGRAD_REFERENCE_H_
#define KILN_BENCH_CHECK_WINOGRAD_REFERENCE_H_

#include <vector>

#include "kiln/ops/conv/conv.h"

namespace kiln {

// The definition of Winograd's sums, before the epilogue, for tiles of this side. They are in the
// order (image, y, x, output channel). It is plain scalar code that shares nothing with the
// kernels.
std::vector<float> WinogradReferenceSums(const TensorView& input, const TensorView& filter,
                                         const Layout& output, const ConvOptions& options,
                                         int tile);

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_WINOGRAD_REFERENCE_H_
