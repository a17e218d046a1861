#ifndef KILN_OPS_PLANNER_SHARING_OUT_H_
#define KILN_OPS_PLANNER_SHARING_OUT_H_

#include "kiln/ops/planner/draft.h"

namespace kiln {

// Chooses the tasks and their regions, for the draft's tile, and whether they convert the LHS
// together. Returns the estimated cycles of the task that ends last, or zero if the product is not
// worth dividing.
double DivideAmongTasks(Draft& draft);

// Cuts the cache blocks smaller, as far as that is nearly free, so that a thread that has finished
// its region finds some of a slower one's left to take.
void CutBlocksForStealing(Draft& draft);

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_SHARING_OUT_H_
