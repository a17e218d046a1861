#include "kiln/tests/llama/graph.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "kiln/kiln.h"

namespace kiln::llama {
namespace {

// Of rounding A to 8 bits, and of f32 sums.
constexpr double kQuantizedError = 1e-2;
constexpr double kFloatError = 1e-5;

// By name, so as not to rely on the table that the plug-in uses.
std::vector<ggml_type> KilnsTypes() {
  std::vector<ggml_type> types;
  for (int id = 0; id < GGML_TYPE_COUNT; ++id) {
    const auto type = static_cast<ggml_type>(id);
    if (ggml_blck_size(type) > 0 && ParseWeightType(ggml_type_name(type)).ok())
      types.push_back(type);
  }
  return types;
}

// Whether the weight has been put back in ggml's layout, so that ggml may have run its node.
bool IsRestored(const ggml_tensor* weight) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (reinterpret_cast<uintptr_t>(weight->data) < end) return line[line.find(' ') + 1] == 'r';
  }
  return false;
}

class EachTypeTest : public GraphTest, public testing::WithParamInterface<ggml_type> {
 protected:
  static double Tolerance() {
    return ggml_is_quantized(GetParam()) ? kQuantizedError : kFloatError;
  }
  static int64_t Depth() { return ggml_is_quantized(GetParam()) ? 512 : 77; }

  // `make` builds a node from a weight. Kiln must run it, rightly, and alike on any threads.
  template <typename Make>
  Floats ExpectTaken(const Weights& w, Make make, double tolerance = Tolerance()) {
    Floats result = Run({make(w.kiln)}, 1);
    EXPECT_LE(RelativeError(result, Run({make(w.exact)}, 1)), tolerance);
    for (const int threads : {2, 3}) EXPECT_EQ(Run({make(w.kiln)}, threads), result);
    EXPECT_FALSE(IsRestored(w.kiln));
    return result;
  }
};
INSTANTIATE_TEST_SUITE_P(Types, EachTypeTest, testing::ValuesIn(KilnsTypes()),
                         [](const auto& row) { return ggml_type_name(row.param); });

TEST_P(EachTypeTest, ProductsHaveTheSameBitsInAnyBatch) {
  const Weights w = RandomWeights(GetParam(), {Depth(), 203});
  ggml_tensor* a = Random({Depth(), 70});
  const Floats all =
      ExpectTaken(w, [&](auto* weight) { return ggml_mul_mat(context(), weight, a); });
  for (const int rows : {1, 2, 9}) {
    ggml_tensor* first = ggml_view_2d(context(), a, Depth(), rows, a->nb[1], 0);
    EXPECT_EQ(Run({ggml_mul_mat(context(), w.kiln, first)}),
              Floats(all.begin(), all.begin() + rows * 203));
  }
}

TEST_P(EachTypeTest, BatchesOfWeightsAndPermutedActivationsAreTaken) {
  ggml_tensor* a = ggml_permute(context(), Random({Depth(), 4, 5, 2}), 0, 2, 1, 3);
  const auto multiply = [&](auto* weight) { return ggml_mul_mat(context(), weight, a); };
  ExpectTaken(RandomWeights(GetParam(), {Depth(), 19}), multiply);
  ExpectTaken(RandomWeights(GetParam(), {Depth(), 19, 2, 2}), multiply);
}

TEST_P(EachTypeTest, ActivationsKeepThePrecisionThatTheNodeAsksFor) {
  ggml_tensor* a = Random({Depth(), 5});
  const auto multiply = [&](auto* weight) {
    ggml_tensor* node = ggml_mul_mat(context(), weight, a);
    ggml_prec_set_src(node, GGML_PREC_BF16, 1);
    return node;
  };
  ExpectTaken(RandomWeights(GetParam(), {Depth(), 32}), multiply, kFloatError);
}

TEST_P(EachTypeTest, ExpertsAreTaken) {
  const Weights w = RandomWeights(GetParam(), {Depth(), 75, 4});
  const std::vector<int32_t> chosen = {3, 0, 9, 1, -1, 9, 3, 1, 9, 0, 3, 9};
  ggml_tensor* sorted = Tensor(GGML_TYPE_I32, {3, 4}, chosen.data());
  for (const int tokens : {1, 4}) {
    ggml_tensor* ids = ggml_view_2d(context(), sorted, 2, tokens, sorted->nb[1], 0);
    for (const int rows_of_token : {1, 2}) {
      ggml_tensor* a = Random({Depth(), rows_of_token, tokens});
      ExpectTaken(w, [&](auto* weight) { return ggml_mul_mat_id(context(), weight, a, ids); });
    }
  }
}

TEST_P(EachTypeTest, RowsAreLookedUpInThePackedTable) {
  const std::vector<int32_t> tokens = {36, 0, 17, 17, 15};
  ggml_tensor* ids = Tensor(GGML_TYPE_I32, {5}, tokens.data());
  ExpectTaken(
      RandomWeights(GetParam(), {Depth(), 37}),
      [&](auto* weight) { return ggml_get_rows(context(), weight, ids); }, 1e-7);
}

TEST_P(EachTypeTest, AnyBytesCanBeReadBack) {
  const Weights w = RandomWeights(GetParam(), {Depth(), 37, 2});
  EXPECT_EQ(Contents<uint8_t>(w.kiln), w.bytes);
  Bytes part(w.bytes.size() / 2);
  ggml_backend_tensor_get(w.kiln, part.data(), 1001, part.size());
  EXPECT_TRUE(std::equal(part.begin(), part.end(), w.bytes.begin() + 1001));
  EXPECT_FALSE(IsRestored(w.kiln));
}

TEST_P(EachTypeTest, GgmlGetsTheWeightForAnyOtherUse) {
  const Weights w = RandomWeights(GetParam(), {Depth(), 37});
  ggml_tensor* a = Random({Depth(), 3});
  const auto use_part = [&](ggml_tensor* weight) {
    const size_t row = weight->nb[1];
    return ggml_mul_mat(context(), ggml_view_2d(context(), weight, Depth(), 9, row, 5 * row), a);
  };
  EXPECT_LE(RelativeError(Run({use_part(w.kiln)}), Run({use_part(w.exact)})), kQuantizedError);
  EXPECT_TRUE(IsRestored(w.kiln));
}

TEST_F(GraphTest, AWeightThatIsWrittenIsMultipliedAsItIsThen) {
  const Weights w = RandomWeights(GGML_TYPE_F32, {40, 20});
  ggml_tensor* a = Random({40, 3});
  ggml_tensor* step = Random({40, 20});
  const auto train = [&](ggml_tensor* weight) {
    return Run({ggml_mul_mat(context(), weight, a), ggml_add_inplace(context(), weight, step),
                ggml_mul_mat(context(), weight, a)});
  };
  EXPECT_LE(RelativeError(train(w.kiln), train(w.exact)), kFloatError);

  const Weights other = RandomWeights(GGML_TYPE_F32, {40, 20});
  const auto patch = [&](ggml_tensor* weight) {
    ggml_backend_tensor_set(weight, Floats(50, 7).data(), 120, 200);
    return Run({ggml_mul_mat(context(), weight, a)});
  };
  EXPECT_LE(RelativeError(patch(other.kiln), patch(other.exact)), kFloatError);
}

TEST_F(GraphTest, QuantisedRowsAreReusedOnlyWhileTheyAreRight) {
  ggml_tensor* q4_0 = RandomWeights(GGML_TYPE_Q4_0, {256, 32}).kiln;
  ggml_tensor* q4_k = RandomWeights(GGML_TYPE_Q4_K, {256, 32}).kiln;
  ggml_tensor* a = Random({256, 6});
  const auto product = [&](ggml_tensor* weight) { return ggml_mul_mat(context(), weight, a); };
  const Floats alone = Run({product(q4_0)});
  EXPECT_EQ(Run({product(q4_0), product(q4_0)}), alone);
  EXPECT_EQ(Run({product(q4_k), product(q4_0)}), alone);
  // Softmax uses the work buffer.
  EXPECT_EQ(Run({product(q4_0), ggml_soft_max(context(), a), product(q4_0)}), alone);

  Floats negated = alone;
  for (float& value : negated) value = -value;
  EXPECT_EQ(Run({product(q4_0), ggml_neg_inplace(context(), a), product(q4_0)}), negated);
  // Between graphs, the input changes unseen.
  Floats values = Contents(a);
  for (float& value : values) value = -value;
  ggml_backend_tensor_set(a, values.data(), 0, ggml_nbytes(a));
  EXPECT_EQ(Run({product(q4_0)}), alone);
}

}  // namespace
}  // namespace kiln::llama
