#include "kiln/bench/harness/kiln_contenders.h"

#include <kiln/kiln.h>

#include <vector>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln::bench {
namespace {

MutableView Matrices(float* data, int64_t batch, int64_t rows, int64_t cols) {
  return batch == 1 ? View(data, rows, cols) : ViewNd(data, {batch, rows, cols});
}

}  // namespace

MatMulViews::MatMulViews(MatMulProblem& problem) {
  const auto [m, n, k, batch] = problem.shape();
  const WeightOrder order = problem.mode().order;
  a = problem.mode().transposed_a ? Matrices(problem.a(), batch, k, m).Transposed()
                                  : Matrices(problem.a(), batch, m, k);
  c = Matrices(problem.c(), batch, m, n);
  for (float* copy : problem.Weights(order)) {
    weights.emplace_back(order == WeightOrder::kKxN ? Matrices(copy, batch, k, n)
                                                    : Matrices(copy, batch, n, k).Transposed());
  }
}

absl::StatusOr<Contender> KilnMatMul(const Context& context, MatMulProblem& problem) {
  const MatMulViews views(problem);
  if (!problem.mode().prepacked) {
    KILN_ASSIGN_OR_RETURN(const Description description,
                          DescribeMatMul(context, views.a, views.weights[0], views.c));
    return Contender{"kiln", description.summary, [&problem, context, views] {
                       return MatMul(context, views.a, views.weights[problem.NextCopy()], views.c);
                     }};
  }
  std::vector<MatMulPlan> plans;
  for (const TensorView& copy : views.weights) {
    KILN_ASSIGN_OR_RETURN(const PackedWeights packed, PackWeights(context, copy));
    KILN_ASSIGN_OR_RETURN(const MatMulPlan plan, PlanMatMul(context, packed));
    plans.push_back(plan);
  }
  return Contender{"kiln", plans[0].Describe(problem.shape().m),
                   [&problem, plans, a = Input(views.a), c = views.c] {
                     return plans[problem.NextCopy()].Run(a, c);
                   }};
}

Encoder KilnEncoder(const Context& context, const ProductType& type) {
  if (type.packed == WeightType::kAuto) return PlainEncoder(type.w);
  if (IsNBits(type.packed)) return NBitsEncoder(QuantLayoutOf({type.packed}).bits);
  return [context, type = type.packed](absl::Span<float> values,
                                       int64_t k) -> absl::StatusOr<EncodedColumns> {
    const int64_t n = std::ssize(values) / k;
    const MutableView w = View(values.data(), n, k).Transposed();
    KILN_ASSIGN_OR_RETURN(const int64_t bytes, BlockBytes(type, n, k));
    KILN_ASSIGN_OR_RETURN(const PackedWeights packed, PackWeights(context, w, {.type = type}));
    EncodedColumns encoded = {std::vector<std::byte>(bytes)};
    KILN_RETURN_IF_ERROR(ExportBlocks(packed, absl::MakeSpan(encoded.codes)));
    KILN_RETURN_IF_ERROR(packed.Unpack(w));
    return encoded;
  };
}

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
  const auto with = [&](auto plan_layer, const auto& options) -> absl::StatusOr<Contender> {
    KILN_ASSIGN_OR_RETURN(const auto first, plan_layer(context, problem.filter(), options));
    std::vector plans = {first};
    while (plans.size() < problem.copies()) {
      KILN_ASSIGN_OR_RETURN(const auto plan, plan_layer(context, problem.filter(), options));
      plans.push_back(plan);
    }
    KILN_ASSIGN_OR_RETURN(const Description description,
                          first.Describe(problem.image(), problem.output()));
    // With fast_math, a plan's first run transforms its filter.
    for (const auto& plan : plans) {
      if (problem.shape().fast_math)
        KILN_RETURN_IF_ERROR(plan.Run(problem.image(), problem.output()));
    }
    return Contender{"kiln", description.summary,
                     [&problem, plans, image = TensorView(problem.image())] {
                       return plans[problem.NextCopy()].Run(image, problem.output());
                     }};
  };
  const ConvShape& shape = problem.shape();
  return shape.transposed() ? with(PlanConvTranspose, shape.transpose_options())
                            : with(PlanConv, shape.options());
}

}  // namespace kiln::bench
