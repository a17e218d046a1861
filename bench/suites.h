#ifndef KILN_BENCH_SUITES_H_
#define KILN_BENCH_SUITES_H_

#include <vector>

#include "kiln/bench/contest.h"
#include "kiln/bench/matmul_problem.h"
#include "kiln/ops/context.h"

namespace kiln::bench {

// f32 products, weight packing and first calls. Given shapes replace the standard ones.
std::vector<Case> MatMulCases(const Context& context, const std::vector<MatMulShape>& shapes);

// f32 convolutions, named SIDExIN-OUT-kFILTERsSTRIDE, with -dw if depthwise.
std::vector<Case> ConvCases(const Context& context);

}  // namespace kiln::bench

#endif  // KILN_BENCH_SUITES_H_
