#ifndef KILN_BENCH_HARNESS_KILN_CONTENDERS_H_
#define KILN_BENCH_HARNESS_KILN_CONTENDERS_H_

// Kiln's entry in each kind of problem. The problem outlives the contender.

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/conv_problem.h"
#include "kiln/bench/harness/layer_problem.h"
#include "kiln/bench/harness/matmul_problem.h"
#include "kiln/ops/matmul/matmul.h"

namespace kiln::bench {

struct MatMulViews {
  explicit MatMulViews(MatMulProblem& problem);

  TensorView a;
  std::vector<TensorView> weights;  // Every copy.
  MutableView c;
};

absl::StatusOr<Contender> KilnMatMul(const Context& context, MatMulProblem& problem);

// Makes weights of any type without another library's help.
Encoder KilnEncoder(const Context& context, const ProductType& type);
absl::StatusOr<PackedWeights> PackLayer(const Context& context, const LayerWeights& weights);

// The problem sets the quantisation. `finish` says what the epilogue computes.
absl::StatusOr<Contender> KilnLayer(const Context& context, LayerProblem& problem,
                                    MatMulOptions options = {},
                                    const std::optional<Finish>& finish = {});

absl::StatusOr<Contender> KilnConv(const Context& context, ConvProblem& problem);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_KILN_CONTENDERS_H_
