#include "kiln/core/tensor/symbolic_extent.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

TEST(SymbolicExtentTest, HasOneFormForEachPolynomial) {
  const auto s = SymbolicExtent::Symbol("S");
  const auto k = SymbolicExtent::Symbol("K");
  EXPECT_EQ((s + 1) * 2, 2 + s * 2);
  EXPECT_EQ(absl::HashOf((s + k) * (s - k)), absl::HashOf(s * s - k * k));
  EXPECT_NE(s, k);
  EXPECT_EQ((s * k - k * s).ToString(), "0");
  EXPECT_EQ((s * k * 3 - 1).ToString(), "3*K*S-1");
  EXPECT_EQ(CeilDiv(s * 8 + 9, 8), s + 2);
  EXPECT_EQ(CeilDiv(s * 4 + k * 16 + 4, 8).ToString(), "ceil((S+1)/2)+2*K");
}

TEST(SymbolicExtentTest, MistakesPassThroughToTheResult) {
  const auto s = SymbolicExtent::Symbol("S");
  EXPECT_THAT(CeilDiv(s * SymbolicExtent::Symbol("a+b") + 1, 2).status(), FailsWith("a+b"));
  EXPECT_THAT((1 + CeilDiv(s, 0)).Evaluate({{"S", 1}}), FailsWith("by 0"));
  EXPECT_THAT((s * INT64_MAX * 2).status(), FailsWith("overflows"));
  EXPECT_THAT((s * s).Evaluate({{"S", int64_t{1} << 32}}), FailsWith("overflows"));
  EXPECT_THAT((s + 1).Evaluate({{"S", INT64_MAX}}), FailsWith("overflows"));
  EXPECT_THAT(CeilDiv(s, 2).Evaluate({{"K", 1}}), FailsWith("bind S"));
  EXPECT_THAT(s.Evaluate({{"S", -1}}), FailsWith("zero or more"));
}

TEST(SymbolicExtentTest, SubstitutingGivesWhatArithmeticGives) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 100; ++trial) {
    const SymbolicExtent::Bindings bindings = {{"S", RandomBetween(random, 0, 9)},
                                               {"K", RandomBetween(random, 0, 9)}};
    std::vector<std::pair<SymbolicExtent, double>> pool = {{6, 6}, {-1, -1}};
    for (const auto& [name, value] : bindings)
      pool.emplace_back(SymbolicExtent::Symbol(name), value);
    for (int step = 0; step < 3; ++step) {
      const auto [a, a_value] = pool[RandomBetween(random, 0, std::ssize(pool) - 1)];
      const auto [b, b_value] = pool[RandomBetween(random, 0, std::ssize(pool) - 1)];
      const auto unit = static_cast<int>(RandomBetween(random, 1, 6));
      pool.emplace_back(a * b - a, a_value * b_value - a_value);
      pool.emplace_back(CeilDiv(a * 2 + b, unit), std::ceil((a_value * 2 + b_value) / unit));
    }
    for (const auto& [extent, value] : pool) {
      ASSERT_EQ(ValueOf(extent.Evaluate(bindings)), value) << extent.ToString();
    }
  }
}

}  // namespace
}  // namespace kiln
