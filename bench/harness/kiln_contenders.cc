#include "kiln/bench/harness/kiln_contenders.h"

#include <kiln/kiln.h>

#include <vector>

#include "kiln/core/status_macros.h"

namespace kiln::bench {

absl::StatusOr<PackedWeights> PackLayer(const Context& context, const LayerWeights& weights) {
  const auto& [codes, scales] = weights.source;
  const ProductType& type = weights.type;
  if (type.packed == WeightType::kAuto) {
    const TensorView w(codes.data(), Layout::Strided(type.w, {weights.n, weights.k}, {}));
    return PackWeights(context, w.Transposed());
  }
  if (!IsNBits(type.packed)) return PackBlocks(context, codes, type.packed, weights.n, weights.k);
  const absl::Span scale_bytes(reinterpret_cast<const std::byte*>(scales.data()),
                               4 * scales.size());
  return PackNBits(context, {{.type = type.packed, .block_size = kNBitsBlock},
                             weights.n,
                             weights.k,
                             {codes, scale_bytes}});
}

absl::StatusOr<Contender> KilnLayer(const Context& context, LayerProblem& problem,
                                    MatMulOptions options, const std::optional<Finish>& finish) {
  using Copies = std::vector<PackedWeights>;
  LayerWeights& weights = problem.weights();
  const auto pack = [&]() -> absl::StatusOr<Copies> {
    Copies copies;
    while (copies.size() < weights.copies) {
      KILN_ASSIGN_OR_RETURN(const PackedWeights copy, PackLayer(context, weights));
      copies.push_back(copy);
    }
    return copies;
  };
  KILN_ASSIGN_OR_RETURN(const auto copies, weights.Prepared<Copies>("kiln", pack));
  options.quantization = weights.type.options().quantization;
  std::vector<MatMulPlan> plans;
  for (const PackedWeights& copy : *copies) {
    KILN_ASSIGN_OR_RETURN(const MatMulPlan plan, PlanMatMul(context, copy, options));
    plans.push_back(plan);
  }
  return Contender{
      .name = "kiln",
      .implementation = plans[0].Describe(problem.m()),
      .call =
          [&problem, plans, a = Input(problem.a_view()),
           c = problem.c_view(finish ? finish->dtype : weights.type.c())] {
            return plans[problem.NextCopy()].Run(a, c);
          },
      .check = [&problem, finish](const Contender& one) { return problem.Check(one, finish); }};
}

absl::StatusOr<Contender> KilnConv(const Context& context, ConvProblem& problem) {
  std::vector<ConvPlan> plans;
  while (plans.size() < problem.copies()) {
    KILN_ASSIGN_OR_RETURN(const ConvPlan plan,
                          PlanConv(context, problem.filter(), problem.shape().options()));
    plans.push_back(plan);
  }
  return Contender{"kiln", plans[0].Describe(problem.image(), problem.output()),
                   [&problem, plans, image = TensorView(problem.image())] {
                     return plans[problem.NextCopy()].Run(image, problem.output());
                   }};
}

}  // namespace kiln::bench
