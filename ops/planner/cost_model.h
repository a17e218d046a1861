#ifndef KILN_OPS_PLANNER_COST_MODEL_H_
#define KILN_OPS_PLANNER_COST_MODEL_H_

// Rough times in cycles, good enough to rank tiles and orientations, and to share work out.

#include "kiln/ops/planner/draft.h"

namespace kiln {

inline double Real(int64_t count) { return static_cast<double>(count); }

// For one depth step of every tile, if tiles were this large.
double StepCycles(const Draft& draft, int panels, int max_rows);
// To bring a whole operand into scratch once, or to read it against the grain.
double LhsFetchCycles(const Draft& draft);
double RhsFetchCycles(const Draft& draft);
// For one product of the batch, once its accesses and tile are chosen.
double ProductCycles(const Draft& draft);

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_COST_MODEL_H_
