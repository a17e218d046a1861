#ifndef KILN_OPS_GEMM_SEGMENTS_H_
#define KILN_OPS_GEMM_SEGMENTS_H_

// This is where a kind's SumOrder is kept. A microkernel walks a list of segments of depth, and
// their flags tell it where a run of sums ends, so the bits do not depend on KC, or on the padding
// that a convolution skips.

#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/operand_reader.h"

namespace kiln {

int64_t MostSegments(const TileKey& tile, int64_t block_depth);

// Lists the segments of one depth block, out of `total_depth`. If the LHS has a locator, they are
// for its rows of this pattern.
void ListSegments(const TileKey& tile, Range depth, int64_t total_depth, const FetchedBlock& lhs,
                  const FetchedBlock& rhs, int64_t pattern, Segment* segments);

}  // namespace kiln

#endif  // KILN_OPS_GEMM_SEGMENTS_H_
