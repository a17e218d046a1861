#include <kiln/kiln.h>

#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/bench/suites/weight_recipe.h"

namespace kiln::bench {
namespace {

// Kiln requantises each channel by its own scale, which is at least as much as any peer does.
absl::StatusOr<Contest> Int8Product(const Context& context, const WeightRecipe& recipe,
                                    const MatMulShape& shape) {
  KILN_ASSIGN_OR_RETURN(const auto problem, ProblemOnSharedWeights(recipe, shape));
  const auto scale_of = [scale = problem->RequantizationScale()](int64_t col) {
    return scale * (1 + static_cast<float>(col % 5) / 16);
  };
  std::vector<float> scales(shape.n);
  for (int64_t col = 0; col < shape.n; ++col) scales[col] = scale_of(col);
  const Epilogue epilogue = Epilogue().Requantize(
      {.rounding = Rounding::kFloat, .w_scale = View(scales.data(), shape.n)});
  KILN_ASSIGN_OR_RETURN(const Contender kiln, KilnLayer(context, *problem, {.epilogue = epilogue},
                                                        RequantizedToS8(scale_of)));
  KILN_ASSIGN_OR_RETURN(Contender bare, KilnLayer(context, *problem));
  bare.name = "kiln-i32";
  bare.apart = true;

  Contest contest = ContestOn(problem);
  contest.contenders = {kiln, bare};
  KILN_RETURN_IF_ERROR(EnterPeers(&Peer::int8_layer, *problem, contest));
  contest.figures = [problem](double /*ratio*/) {
    std::map<std::string, double> figures;
    for (const auto& [name, error] : problem->errors()) {
      if (error > 0) figures[name + " error"] = error;
    }
    return figures;
  };
  return contest;
}

}  // namespace

std::vector<Case> Int8Cases(const Context& context, const std::vector<MatMulShape>& shapes) {
  const std::vector<MatMulShape> prefill = {
      {128, 768, 768}, {128, 3072, 768}, {128, 768, 3072}, {384, 1536, 384}};
  const std::vector<MatMulShape> decode = {
      {1, 4096, 4096}, {4, 4096, 4096}, {8, 4096, 4096}, {16, 4096, 4096}};
  const ProductType type = ParseProductType("u8i8").value();
  std::vector<Case> cases;
  for (const WeightRecipe& recipe : std::initializer_list<WeightRecipe>{
           {"int8-bell", type, PlainEncoder(DType::kI8)},
           {"int8-uniform", type, UniformInt8Encoder()},
           {"int8-cold-bell", type, PlainEncoder(DType::kI8), /*cold=*/true},
           {"int8-cold-uniform", type, UniformInt8Encoder(), /*cold=*/true}}) {
    for (const MatMulShape& shape : GivenOr(shapes, recipe.cold ? decode : prefill)) {
      if (!Suits(recipe, shape)) continue;
      cases.push_back({absl::StrCat(recipe.name, "/", shape.ToString()),
                       [=] { return Int8Product(context, recipe, shape); }});
    }
  }
  return cases;
}

}  // namespace kiln::bench
