#include "kiln/core/platform/fp_mode.h"

#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <limits>

namespace kiln {
namespace {

// Volatile, so that the product is computed here and now.
float Multiply(float a, float b) {
  const volatile float left = a;
  const volatile float product = left * b;
  return product;
}

class FpModeGuardTest : public testing::Test {
 protected:
  void TearDown() override { std::fesetenv(FE_DFL_ENV); }
};

TEST_F(FpModeGuardTest, RoundsToNearestAndRestoresTheCallersMode) {
  constexpr float kAboveOne = 1 + 0x1p-23F;
  std::fesetround(FE_UPWARD);
  {
    const FpModeGuard guard(/*flush_denormals=*/false);
    EXPECT_EQ(Multiply(kAboveOne, kAboveOne), 1 + 0x2p-23F);
  }
  EXPECT_EQ(Multiply(kAboveOne, kAboveOne), 1 + 0x3p-23F);
}

TEST_F(FpModeGuardTest, MasksTrapsAndRestoresStatusFlags) {
  std::feclearexcept(FE_ALL_EXCEPT);
  std::feraiseexcept(FE_DIVBYZERO);
  feenableexcept(FE_OVERFLOW);  // Most Arm cores cannot trap, and refuse.
  {
    const FpModeGuard guard(/*flush_denormals=*/false);
    EXPECT_EQ(Multiply(1e30F, 1e30F), std::numeric_limits<float>::infinity());
  }
  EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), FE_DIVBYZERO);
}

#if defined(__x86_64__) || defined(__aarch64__)
TEST_F(FpModeGuardTest, FlushesDenormalsOnlyWhenAsked) {
  const auto keeps_inputs = [] { return Multiply(0x1p-140F, 0x1p100F) != 0; };
  const auto keeps_results = [] { return Multiply(Multiply(0x1p-100F, 0x1p-40F), 0x1p100F) != 0; };
  {
    const FpModeGuard flushing(/*flush_denormals=*/true);
    {
      const FpModeGuard keeping(/*flush_denormals=*/false);
      EXPECT_TRUE(keeps_inputs() && keeps_results());
    }
    EXPECT_FALSE(keeps_inputs());
    EXPECT_EQ(std::bit_cast<uint32_t>(Multiply(0x1p-100F, 0x1p-40F)), 0U);
  }
  EXPECT_TRUE(keeps_inputs() && keeps_results());
}
#endif

}  // namespace
}  // namespace kiln
