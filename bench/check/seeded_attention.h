#ifndef KILN_BENCH_CHECK_SEEDED_ATTENTION_H_
#define KILN_BENCH_CHECK_SEEDED_ATTENTION_H_

#include <cstdint>

#include "kiln/bench/check/seeded_problem.h"

namespace kiln {

// Draws an attention of about `max_work` multiplications at most, with its types, strides, mask and
// options, runs it, and holds it against the reference.
SeededProblem::Outcome RunSeededAttention(SeededValues& random, const Context& context,
                                          int64_t max_work);

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_SEEDED_ATTENTION_H_
