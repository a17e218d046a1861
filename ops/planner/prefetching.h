#ifndef KILN_OPS_PLANNER_PREFETCHING_H_
#define KILN_OPS_PLANNER_PREFETCHING_H_

#include <cstdint>

#include "kiln/ops/planner/draft.h"

namespace kiln {

// Decides which matrices a chunk fetches for the next, once KC is known. Gives the rows that a
// chunk should then have, or zero if it fetches none.
int64_t ChooseLookaheads(Draft& draft);

// Sets all that the microkernel prefetches, once its loop is known.
void ChoosePrefetching(Draft& draft);

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_PREFETCHING_H_
