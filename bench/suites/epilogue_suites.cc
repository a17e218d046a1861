#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/bench/suites/weight_recipe.h"

namespace kiln::bench {
namespace {

// Against Kiln's own bare product. GELU needs floats, so an integer product is dequantised first.
absl::StatusOr<Contest> Fused(const Context& context, const WeightRecipe& recipe, bool gelu,
                              const MatMulShape& shape) {
  KILN_ASSIGN_OR_RETURN(const auto problem, ProblemOnSharedWeights(recipe, shape));
  const bool integer = !IsFloat(recipe.type.a);
  const bool stays_integer = integer && !gelu;
  const float scale = integer && gelu ? problem->RequantizationScale() / 32 : 1;
  const std::vector<float> scales(shape.n, scale);
  std::vector<float> bias = NormalFloats(shape.n, 4, stays_integer ? 1e4 : 1);
  const std::vector<int32_t> integer_bias(bias.begin(), bias.end());
  Epilogue epilogue;
  if (stays_integer) {
    bias.assign(integer_bias.begin(), integer_bias.end());
    epilogue.Bias(View(integer_bias.data(), shape.n));
  } else {
    if (integer) epilogue.Dequantize(View(scales.data(), shape.n));
    epilogue.Bias(View(bias.data(), shape.n));
  }
  gelu ? epilogue.Gelu() : epilogue.Relu();
  const auto expected = [=](double sum, int64_t col) {
    const double x = sum * scale + bias[col];
    return gelu ? x / 2 * std::erfc(-x / std::numbers::sqrt2) : std::max(x, 0.0);
  };
  KILN_ASSIGN_OR_RETURN(
      const Contender fused,
      KilnLayer(context, *problem, {.epilogue = epilogue},
                Finish{stays_integer ? DType::kI32 : DType::kF32, expected, 1e-5}));
  KILN_ASSIGN_OR_RETURN(Contender bare, KilnLayer(context, *problem));
  bare.name = "bare";
  bare.implementation = "Kiln without an epilogue";

  Contest contest = ContestOn(problem);
  contest.contenders = {fused, bare};
  contest.figures = [](double ratio) {
    return std::map<std::string, double>{{"extra time %", 100 * (1 / ratio - 1)}};
  };
  return contest;
}

}  // namespace

std::vector<Case> EpilogueCases(const Context& context, const std::vector<MatMulShape>& shapes) {
  const std::vector<MatMulShape> standard = {{128, 768, 768}, {128, 3072, 768}};
  std::vector<Case> cases;
  for (const bool gelu : {false, true}) {
    for (const char* name : {"f32", "u8i8"}) {
      const ProductType type = ParseProductType(name).value();
      const WeightRecipe recipe = {name, type, PlainEncoder(type.w)};
      for (const MatMulShape& shape : GivenOr(shapes, standard)) {
        if (!Suits(recipe, shape)) continue;
        cases.push_back(
            {absl::StrCat(gelu ? "fused-gelu/" : "fused-relu/", name, "/", shape.ToString()),
             [=] { return Fused(context, recipe, gelu, shape); }});
      }
    }
  }
  return cases;
}

}  // namespace kiln::bench
