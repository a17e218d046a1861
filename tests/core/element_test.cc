#include "kiln/core/tensor/element.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "kiln/core/tensor/float16.h"

namespace kiln {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Checks every finite value of a 16-bit type against its definition, and the floats at and beside
// the midpoint to the next value.
template <typename Half>
void ExpectExactConversions(int fraction_bits, int bias, Half (*narrow)(float)) {
  const int one = 1 << fraction_bits;
  const int infinity = (2 * bias + 1) * one;
  const auto value_of = [&](int bits) {
    return std::ldexp(bits % one + (bits >= one ? one : 0),
                      std::max(bits / one, 1) - bias - fraction_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const float value = ToFloat(Half{static_cast<uint16_t>(bits)});
    const auto middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_TRUE(value == value_of(bits) &&
                ToFloat(Half{static_cast<uint16_t>(bits | 0x8000)}) == -value &&
                narrow(value).bits == bits && narrow(-value).bits == (bits | 0x8000) &&
                narrow(std::nextafter(middle, 0.0F)).bits == bits &&
                narrow(middle).bits == bits + bits % 2 &&
                narrow(std::nextafter(middle, kInfinity)).bits == bits + 1)
        << bits;
  }
  EXPECT_EQ(narrow(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_EQ(narrow(std::numeric_limits<float>::denorm_min()).bits, 0);
  EXPECT_EQ(ToFloat(narrow(-kInfinity)), -kInfinity);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(ToFloat(narrow(std::bit_cast<float>(nan)))));
  }
}

TEST(Float16Test, WidensExactlyAndNarrowsToNearestEven) {
  ExpectExactConversions(10, 15, ToFloat16);
}
TEST(BFloat16Test, WidensExactlyAndNarrowsToNearestEven) {
  ExpectExactConversions(7, 127, ToBFloat16);
}

double Stored(DType type, double value) {
  std::array<std::byte, 16> bytes{};
  WriteElement(&bytes[9], type, -1, value);
  return ReadElement(&bytes[9], type, -1);
}

TEST(ElementTest, IntegersRoundToEvenAndSaturate) {
  for (size_t index = 0; index < internal::kDTypes.size(); ++index) {
    const auto type = static_cast<DType>(index);
    if (IsFloat(type)) continue;
    SCOPED_TRACE(DTypeName(type));
    EXPECT_EQ(Stored(type, 1e30), MaxOf(type));
    EXPECT_EQ(Stored(type, -kInfinity), MinOf(type));
    EXPECT_EQ(Stored(type, std::nan("")), 0);
    EXPECT_EQ(Stored(type, 0.5), 0);
    EXPECT_EQ(Stored(type, 1.5), std::min<int64_t>(2, MaxOf(type)));
    EXPECT_EQ(Stored(type, -2.5), std::max<int64_t>(-2, MinOf(type)));
  }
}

TEST(ElementTest, FloatsRoundOnce) {
  EXPECT_EQ(Stored(DType::kF32, 0.1), 0.1F);
  // Rounding to f32 first would make each of these a tie.
  EXPECT_EQ(Stored(DType::kF16, 1 + 0x1p-11 + 0x1p-40), 1 + 0x1p-10);
  EXPECT_EQ(Stored(DType::kBF16, -(1 + 0x3p-8 - 0x1p-40)), -(1 + 0x1p-7));
  EXPECT_EQ(Stored(DType::kBF16, 1e300), kInfinity);
}

TEST(ElementTest, NarrowElementsFillAByteLowBitsFirst) {
  std::byte byte{0xFF};
  WriteElement(&byte, DType::kU2, 1, 2);
  EXPECT_EQ(byte, std::byte{0b11'11'10'11});
  std::array<double, 4> values{};
  ReadElements(&byte, DType::kI2, 3, -1, absl::MakeSpan(values));
  EXPECT_THAT(values, testing::ElementsAre(-1, -1, -2, -1));
  EXPECT_EQ(ReadElement(&byte, DType::kU4, 0), 11);
  EXPECT_EQ(ReadElement(&byte, DType::kI4, 0), -5);
  EXPECT_EQ(ReadElement(&byte, DType::kU1, 2), 0);
  EXPECT_EQ(ReadElement(&byte, DType::kI1, 3), -1);
}

}  // namespace
}  // namespace kiln
