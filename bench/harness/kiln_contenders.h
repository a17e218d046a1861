#ifndef KILN_BENCH_HARNESS_KILN_CONTENDERS_H_
#define KILN_BENCH_HARNESS_KILN_CONTENDERS_H_

// Kiln's entry in each kind of problem. The problem outlives the contender.

#include <optional>

#include "absl/status/statusor.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/conv_problem.h"
#include "kiln/bench/harness/layer_problem.h"
#include "kiln/ops/matmul.h"

namespace kiln::bench {

absl::StatusOr<PackedWeights> PackLayer(const Context& context, const LayerWeights& weights);

// The problem sets the quantisation. `finish` says what the epilogue computes.
absl::StatusOr<Contender> KilnLayer(const Context& context, LayerProblem& problem,
                                    MatMulOptions options = {},
                                    const std::optional<Finish>& finish = {});

absl::StatusOr<Contender> KilnConv(const Context& context, ConvProblem& problem);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_KILN_CONTENDERS_H_
