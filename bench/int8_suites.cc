#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites.h"
#include "kiln/bench/weight_shelf.h"

namespace kiln::bench {
namespace {

const std::vector<MatMulShape>& GivenOr(const std::vector<MatMulShape>& given,
                                        const std::vector<MatMulShape>& standard) {
  return given.empty() ? standard : given;
}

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

std::vector<Case> Int8Cases(const Context& context, const std::vector<MatMulShape>& shapes) {
  const std::vector<MatMulShape> prefill = {
      {128, 768, 768}, {128, 3072, 768}, {128, 768, 3072}, {384, 1536, 384}};
  const std::vector<MatMulShape> decode = {
      {1, 4096, 4096}, {4, 4096, 4096}, {8, 4096, 4096}, {16, 4096, 4096}};
  const ProductType type = ParseProductType("u8s8").value();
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

std::vector<Case> EpilogueCases(const Context& context, const std::vector<MatMulShape>& shapes) {
  const std::vector<MatMulShape> standard = {{128, 768, 768}, {128, 3072, 768}};
  std::vector<Case> cases;
  for (const bool gelu : {false, true}) {
    for (const char* name : {"f32", "u8s8"}) {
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
