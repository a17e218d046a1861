// What the reference testers leave out, in a program that links no other BLAS.

#include "kiln/ops/frontends/blas/blas.h"

#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "kiln/kiln.h"

namespace kiln {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr int kRowMajor = 101;
constexpr int kColumnMajor = 102;
constexpr int kPlain = 111;

TEST(BlasTest, RunsOnTheDefaultContextWithTheBitsOfMatMul) {
  constexpr int kSize = 300;
  std::vector<float> a(kSize * kSize), c(a.size()), expected(a.size());
  for (size_t i = 0; i < a.size(); ++i) a[i] = std::sin(static_cast<float>(i));
  const TensorView view = View(a.data(), kSize, kSize);
  ASSERT_TRUE(MatMul(view, view, View(expected.data(), kSize, kSize)).ok());
  const int64_t hits = Context::Default().cache_stats().hits;
  cblas_sgemm(kRowMajor, kPlain, kPlain, kSize, kSize, kSize, 1, a.data(), kSize, a.data(), kSize,
              0, c.data(), kSize);
  EXPECT_GT(Context::Default().cache_stats().hits, hits);
  EXPECT_EQ(c, expected);
}

TEST(BlasTest, AZeroFactorLeavesItsOperandsUnread) {
  const std::vector<float> ones(4, 1);
  std::vector<float> c(4, NAN);
  cblas_sgemm(kRowMajor, kPlain, kPlain, 2, 2, 2, 1, ones.data(), 2, ones.data(), 2, 0, c.data(),
              2);
  EXPECT_THAT(c, Each(2));
  cblas_sgemm(kRowMajor, kPlain, kPlain, 2, 2, 2, 0, nullptr, 2, nullptr, 2, 3, c.data(), 2);
  EXPECT_THAT(c, Each(6));
  cblas_sgemv(kRowMajor, kPlain, 4, 1, 0, nullptr, 1, nullptr, 1, 0.5, c.data(), 1);
  EXPECT_THAT(c, Each(3));
}

TEST(BlasTest, UpdatesOneBlockOfAMatrixFromTwoOthersAsLapackDoes) {
  std::vector<float> m = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  cblas_sgemm(kColumnMajor, kPlain, kPlain, 2, 2, 1, -1, &m[1], 3, &m[3], 3, 1, &m[4], 3);
  EXPECT_THAT(m, ElementsAre(1, 2, 3, 4, -3, -6, 7, -6, -12));
}

TEST(BlasTest, AnOutputThatIsAlsoAnInputGetsTheProductOfTheOldValues) {
  std::vector<float> m = {1, 2, 3, 4};
  cblas_sgemm(kRowMajor, kPlain, kPlain, 2, 2, 2, 1, m.data(), 2, m.data(), 2, 1, m.data(), 2);
  EXPECT_THAT(m, ElementsAre(8, 12, 18, 26));
}

TEST(BlasTest, TheDefaultHandlersNameTheArgumentAndReturn) {
  float c = 7;
  const int one = 1, zero = 0;
  testing::internal::CaptureStderr();
  cblas_sgemm(kRowMajor, kPlain, kPlain, 1, 1, 2, 1, &c, 1, &c, 1, 0, &c, 1);
  sgemv_("n", &one, &one, &c, &c, &one, &c, &zero, &c, &c, &one);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "Kiln BLAS: argument 9 of cblas_sgemm is invalid.\n"
            "Kiln BLAS: argument 8 of SGEMV  is invalid.\n");
  EXPECT_EQ(c, 7);
}

}  // namespace
}  // namespace kiln
