#include "kiln/core/tensor/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <vector>

#include "kiln/tests/support/random_layout.h"

namespace kiln {
namespace {

// No element is read, so any address will do.
const void* Address(int64_t byte) {
  return reinterpret_cast<const void*>((int64_t{1} << 46) + byte);
}

Layout TangledLayout(std::mt19937& random) {
  Layout layout;
  do {
    layout.dtype = static_cast<DType>(RandomBetween(random, 0, internal::kDTypes.size() - 1));
    layout.format = TensorFormat::For(layout.dtype);
    layout.rank = static_cast<int>(RandomBetween(random, 1, 3));
    for (int axis = 0; axis < layout.rank; ++axis) {
      layout.extents[axis] = RandomBetween(random, 0, 30) == 0 ? 0 : RandomBetween(random, 1, 5);
      layout.strides[axis] = RandomBetween(random, 0, 4) == 0 ? 1 : RandomBetween(random, -12, 24);
    }
  } while (!layout.Validate().ok());
  return layout;
}

std::set<int64_t> Bytes(const Layout& layout, int64_t start) {
  std::set<int64_t> bytes;
  const int bits = BitsOf(layout.dtype);
  for (const int64_t offset : ElementOffsets(layout)) {
    for (int bit = 0; bit < bits; bit += 8) bytes.insert(start + ((offset * bits + bit) >> 3));
  }
  return bytes;
}

TEST(OverlapTest, AgreesWithBruteForce) {
  std::mt19937 random(2);
  int overlapping = 0;
  constexpr int kTrials = 3000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout a = TangledLayout(random);
    const Layout b = TangledLayout(random);
    const int64_t distance = RandomBetween(random, -30, 30);
    const std::set<int64_t> a_bytes = Bytes(a, 0);
    const bool shared = std::ranges::any_of(Bytes(b, distance),
                                            [&](int64_t byte) { return a_bytes.contains(byte); });
    overlapping += shared ? 1 : 0;
    ASSERT_EQ(FindOverlap(Address(0), a, Address(distance), b),
              shared ? Overlap::kYes : Overlap::kNo)
        << a.ToString() << " and " << b.ToString() << " at " << distance;

    const std::vector<int64_t> offsets = ElementOffsets(a);
    const bool repeats = std::set(offsets.begin(), offsets.end()).size() < offsets.size();
    ASSERT_EQ(FindSelfOverlap(a), repeats ? Overlap::kYes : Overlap::kNo) << a.ToString();
  }
  EXPECT_GT(overlapping, kTrials / 10);
  EXPECT_LT(overlapping, kTrials * 9 / 10);
}

TEST(OverlapTest, DecidesHugePartsOfOneArray) {
  constexpr int64_t kSide = 1'000'000;
  for (const int64_t pitch : {6 * kSide, 6 * kSide + 1, 6 * kSide + 7}) {
    SCOPED_TRACE(pitch);
    // Every row_step-th row and col_step-th column, against another such part at (row, col).
    const auto overlap = [&](std::array<int64_t, 2> a_steps, std::array<int64_t, 2> b_steps,
                             int64_t row, int64_t col) {
      const auto part = [&](std::array<int64_t, 2> steps) {
        return Layout::Strided(DType::kF32, {kSide, kSide}, {steps[0] * pitch, steps[1]});
      };
      return FindOverlap(Address(0), part(a_steps), Address(4 * (row * pitch + col)),
                         part(b_steps));
    };
    EXPECT_EQ(overlap({1, 1}, {1, 1}, 0, kSide), Overlap::kNo);
    EXPECT_EQ(overlap({1, 1}, {1, 1}, kSide - 1, kSide - 1), Overlap::kYes);
    EXPECT_EQ(overlap({1, 2}, {1, 2}, 0, 1), Overlap::kNo);
    EXPECT_EQ(overlap({2, 1}, {2, 1}, 1, 0), Overlap::kNo);
    EXPECT_EQ(overlap({2, 1}, {3, 1}, 0, kSide), Overlap::kNo);
    EXPECT_EQ(overlap({2, 2}, {3, 4}, 5, 1), Overlap::kNo);
    EXPECT_EQ(overlap({2, 2}, {3, 3}, 5, 1), Overlap::kYes);
    EXPECT_EQ(overlap({1, 1}, {-1, -1}, kSide - 1, 2 * kSide - 1), Overlap::kNo);
  }
}

TEST(OverlapTest, DecidesInterleavedAxesOfOneLayout) {
  constexpr int64_t kStep = 1'000'000;
  EXPECT_EQ(FindSelfOverlap(Layout::Strided(DType::kU8, {kStep, kStep}, {kStep, kStep + 1})),
            Overlap::kNo);
  EXPECT_EQ(
      FindSelfOverlap(Layout::Strided(DType::kU8, {kStep + 2, kStep + 1}, {kStep, kStep + 1})),
      Overlap::kYes);
}

TEST(OverlapNativeTest, GivesUpOnAKnapsack) {
  std::mt19937 random(3);
  std::array<Layout, 2> layouts;
  for (Layout& layout : layouts) {
    layout = Layout::Strided(DType::kU8, {6, 6, 6, 6, 6, 6, 6}, {});
    for (int64_t& stride : layout.strides) stride = RandomBetween(random, 1, int64_t{1} << 47);
  }
  EXPECT_EQ(FindOverlap(Address(0), layouts[0], Address(1), layouts[1]), Overlap::kTooHardToTell);
}

}  // namespace
}  // namespace kiln
