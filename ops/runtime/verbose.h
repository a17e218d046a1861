#ifndef KILN_OPS_RUNTIME_VERBOSE_H_
#define KILN_OPS_RUNTIME_VERBOSE_H_

// The lines of KILN_VERBOSE.

#include <cstddef>
#include <string>

#include "absl/functional/function_ref.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln {

// Writes the summary, if the variable is set and the engine is not timing a candidate of the tuner.
void ReportPlan(const Engine& engine, absl::FunctionRef<std::string()> summarize);

// For an operation that plans anew in each call. A thread remembers the hashes of its last 64
// schedules, and reports only others.
void ReportPlanIfNew(const Engine& engine, size_t hash, absl::FunctionRef<std::string()> summarize);

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_VERBOSE_H_
