#ifndef KILN_BENCH_SUITES_WEIGHT_RECIPE_H_
#define KILN_BENCH_SUITES_WEIGHT_RECIPE_H_

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/layer_problem.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/bench/harness/memory.h"

namespace kiln::bench {

// How a suite makes its weights.
struct WeightRecipe {
  std::string name;
  ProductType type;
  Encoder encoder;
  bool cold = false;
};

// Keeps the last weights for the next case, which often differs only in M.
inline absl::StatusOr<std::shared_ptr<LayerProblem>> ProblemOnSharedWeights(
    const WeightRecipe& recipe, const MatMulShape& shape) {
  static auto& [last_key, weights] = *new std::pair<std::string, std::shared_ptr<LayerWeights>>;
  if (const std::string key =
          absl::StrCat(recipe.name, recipe.cold ? " cold " : " hot ", shape.n, "x", shape.k);
      key != last_key || weights == nullptr) {
    weights = nullptr;
    KILN_ASSIGN_OR_RETURN(
        weights, LayerWeights::Make(recipe.type, shape.n, shape.k, recipe.cold, recipe.encoder));
    last_key = key;
  }
  return std::make_shared<LayerProblem>(weights, shape.m);
}

// Whether a layer can have this shape.
inline bool Suits(const WeightRecipe& recipe, const MatMulShape& shape) {
  return shape.batch == 1 && (!recipe.cold || shape.n * shape.k >= kFewestColdWeights);
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_SUITES_WEIGHT_RECIPE_H_
