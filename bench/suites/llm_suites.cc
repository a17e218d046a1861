#include <kiln/kiln.h>

#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/bench/suites/weight_recipe.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln::bench {
namespace {

constexpr int64_t kDepth = 4096;
constexpr int64_t kLongestBlock = 256;

std::vector<WeightRecipe> Recipes() {
  std::vector<WeightRecipe> recipes;
  for (const ProductType& type : kProductTypes) {
    const bool half_floats = IsFloat(type.w) && type.w != DType::kF32;
    if (!IsBlockQuantized(type.packed) && !half_floats) continue;
    recipes.push_back({type.name, type,
                       IsNBits(type.packed) ? NBitsEncoder(QuantLayoutOf({type.packed}).bits)
                                            : GgmlEncoder(type.name),
                       /*cold=*/true});
  }
  return recipes;
}

absl::StatusOr<Contest> LlmProduct(const Context& context, const WeightRecipe& recipe,
                                   const MatMulShape& shape) {
  KILN_ASSIGN_OR_RETURN(const auto problem, ProblemOnSharedWeights(recipe, shape));
  Contest contest = ContestOn(problem);
  KILN_ASSIGN_OR_RETURN(contest.contenders.emplace_back(), KilnLayer(context, *problem));
  if (recipe.type.w == DType::kBF16 &&
      EngineOf(context).Family(ProductKind::kFastBF16).kind == ProductKind::kFastBF16) {
    KILN_ASSIGN_OR_RETURN(Contender fast, KilnLayer(context, *problem, {.fast_math = true}));
    fast.name = "kiln-fast-math";
    fast.apart = true;
    contest.contenders.push_back(fast);
  }
  KILN_RETURN_IF_ERROR(EnterPeers(&Peer::llm_layer, *problem, contest));
  contest.figures = [problem](double /*ratio*/) {
    std::map<std::string, double> figures;
    for (const auto& [name, error] : problem->errors()) figures[name + " error"] = error;
    return figures;
  };
  return contest;
}

// Against as many of Kiln's own calls with four rows as would cover M.
absl::StatusOr<Contest> BetweenTiles(const Context& context, const WeightRecipe& recipe,
                                     const MatMulShape& shape) {
  KILN_ASSIGN_OR_RETURN(const auto problem, ProblemOnSharedWeights(recipe, shape));
  KILN_ASSIGN_OR_RETURN(const auto four_rows,
                        ProblemOnSharedWeights(recipe, {4, shape.n, shape.k}));
  KILN_ASSIGN_OR_RETURN(const Contender kiln, KilnLayer(context, *problem));
  KILN_ASSIGN_OR_RETURN(Contender fours, KilnLayer(context, *four_rows));
  fours.name = "fours";
  fours.implementation = "Kiln with M = 4, as often as covers M";
  fours.call = [problem, four_rows, once = fours.call] {
    for (int64_t row = 0; row < problem->m(); row += 4) KILN_RETURN_IF_ERROR(once());
    return absl::OkStatus();
  };
  return Contest{.contenders = {kiln, fours}};
}

}  // namespace

std::vector<Case> LlmCases(const Context& context, const std::vector<MatMulShape>& shapes) {
  std::vector<Case> cases;
  for (const WeightRecipe& recipe : Recipes()) {
    const auto add = [&](const char* prefix, auto prepare, const MatMulShape& shape) {
      if (!Suits(recipe, shape) || shape.k % kLongestBlock != 0) return;
      cases.push_back({absl::StrCat(prefix, recipe.name, "/", shape.ToString()),
                       [=] { return prepare(context, recipe, shape); }});
    };
    for (const MatMulShape& shape : shapes) add("", LlmProduct, shape);
    if (!shapes.empty()) continue;
    for (const int64_t n : {4096, 11008}) {
      for (const int64_t m : {1, 4, 16, 128, 512}) add("", LlmProduct, {m, n, kDepth});
      if (n != kDepth) continue;
      for (const int64_t m : {2, 3, 5, 7}) add("between/", BetweenTiles, {m, n, kDepth});
    }
  }
  return cases;
}

}  // namespace kiln::bench
