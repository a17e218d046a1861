#include "kiln/core/tensor/layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "absl/hash/hash.h"
#include "kiln/tests/support/random_layout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using Dims = absl::Span<const int64_t>;
constexpr auto kMali = ImageDevice::Vendor::kMali;

Layout F32(Dims extents, Dims strides = {}) {
  return Layout::Strided(DType::kF32, extents, strides);
}
Layout U4(Dims extents, Dims strides = {}) { return Layout::Strided(DType::kU4, extents, strides); }
Layout Image(int axis, Dims extents, Dims strides = {}, ImageDevice::Vendor vendor = {}) {
  return Layout::Strided(DType::kF32, extents, strides,
                         ValueOf(TensorFormat::Image2DPack4(axis, {64, vendor})));
}

void ExpectQueries(const Layout& layout, bool contiguous, const Layout& collapsed,
                   const LayoutSpan& span) {
  SCOPED_TRACE(layout.ToString());
  EXPECT_EQ(ValueOf(layout.IsContiguous()), contiguous);
  EXPECT_EQ(ValueOf(layout.Collapsed()).ToString(), collapsed.ToString());
  EXPECT_EQ(ValueOf(layout.Span()), span);
}

void ExpectImage(const Layout& layout, int64_t width, int64_t height, int64_t pitch) {
  SCOPED_TRACE(layout.ToString());
  EXPECT_EQ(ValueOf(layout.ImageWidth()), width);
  EXPECT_EQ(ValueOf(layout.ImageHeight()), height);
  EXPECT_EQ(ValueOf(layout.ImagePitch()), pitch);
}

void ExpectMade(const Layout& layout, const char* text, int64_t count) {
  EXPECT_EQ(layout.ToString(), text);
  EXPECT_EQ(ValueOf(layout.ContiguousCount()), count) << text;
}

TEST(LayoutTest, ContiguousStridesFollowTheFormat) {
  ExpectMade(F32({2, 3, 4}), "f32[2,3,4]/(12,4,1)", 24);
  ExpectMade(F32({3, 0, 2}), "f32[3,0,2]/(0,2,1)", 0);
  ExpectMade(Image(1, {2, 3, 4}), "f32[2,3,4]/(16,4,1) I2D{1,64}", 32);
  ExpectMade(Image(2, {2, 3, 4}), "f32[2,3,4]/(48,16,1) I2D{2,64}", 96);
  ExpectMade(Image(1, {2, 3, 4}, {}, kMali), "f32[2,3,4]/(256,4,1) I2D{1,64}", 512);
  ExpectMade(U4({3, 5}), "u4[3,5]/(6,1) LOWBITS{4,8}", 18);
  ExpectMade(U4({3, 4}), "u4[3,4]/(4,1) LOWBITS{4,8}", 12);
  ExpectMade(U4({3, 1}), "u4[3,1]/(2,1) LOWBITS{4,8}", 6);
  ExpectMade(ValueOf(Layout::Contiguous(DType::kI2, {2, 3, 5})), "i2[2,3,5]/(24,8,1) LOWBITS{2,8}",
             48);
}

TEST(LayoutTest, DefaultFormatExamples) {
  ExpectQueries(F32({2, 3, 4}, {12, 4, 1}), true, F32({24}, {1}), {{0, 24}, {0, 96}, 24});
  ExpectQueries(F32({4, 1, 5}, {5, 99, 1}), true, F32({20}, {1}), {{0, 20}, {0, 80}, 20});
  ExpectQueries(F32({2, 3, 4}, {16, 4, 1}), false, F32({2, 12}, {16, 1}), {{0, 28}, {0, 112}, 28});
  ExpectQueries(F32({2, 3, 4}, {0, 4, 1}), false, F32({2, 12}, {0, 1}), {{0, 12}, {0, 48}, 12});
  ExpectQueries(F32({3, 4}, {-4, 1}), false, F32({3, 4}, {-4, 1}), {{-8, 4}, {-32, 16}, 4});
  ExpectQueries(F32({3, 4}, {-4, -1}), false, F32({12}, {-1}), {{-11, 1}, {-44, 4}, 1});
  ExpectQueries(F32({3, 0, 2}), false, F32({0}, {1}), {});
  ExpectQueries(F32({1, 1}, {7, 9}), true, F32({1}, {1}), {{0, 1}, {0, 4}, 1});
}

TEST(LayoutTest, RankZeroIsNoShapeYet) {
  const Layout layout;
  EXPECT_EQ(ValueOf(layout.ElementCount()), 0);
  EXPECT_EQ(ValueOf(layout.ContiguousCount()), 0);
  EXPECT_EQ(ValueOf(layout.Span()), LayoutSpan());
  EXPECT_TRUE(ValueOf(layout.IsContiguous()));
  EXPECT_THAT(layout.Collapsed(), FailsWith("rank 0"));
}

TEST(LayoutTest, ImageExamples) {
  const std::vector<int64_t> shape = {2, 3, 4};
  const Layout wide = Image(1, shape, {32, 4, 1});
  const Layout broadcast = Image(1, shape, {0, 4, 1});
  const Layout gapped = Image(2, shape, {64, 16, 1});
  const Layout mali = Image(1, shape, {}, kMali);
  ExpectQueries(Image(1, shape), true, Image(1, {2, 12}, {16, 1}), {{0, 32}, {0, 128}, 28});
  ExpectQueries(Image(2, shape), true, Image(1, {6, 4}, {16, 1}), {{0, 96}, {0, 384}, 84});
  ExpectQueries(mali, true, Image(1, {2, 12}, {256, 1}), {{0, 512}, {0, 2048}, 268});
  ExpectQueries(wide, true, Image(1, {2, 12}, {32, 1}), {{0, 64}, {0, 256}, 44});
  ExpectQueries(broadcast, false, Image(1, {2, 12}, {0, 1}), {{0, 16}, {0, 64}, 12});
  ExpectQueries(gapped, false, gapped, {{0, 112}, {0, 448}, 100});
  ExpectImage(Image(1, shape), 3, 2, 64);
  ExpectImage(Image(2, shape), 1, 6, 64);
  ExpectImage(mali, 3, 2, 1024);
  ExpectImage(wide, 3, 2, 128);
  ExpectImage(broadcast, 3, 1, 64);
  ExpectImage(gapped, 1, 6, 64);
  ExpectImage(Image(1, shape, {0, 4, 1}, kMali), 3, 1, 1024);
}

TEST(LayoutTest, ImageEdgeCases) {
  EXPECT_TRUE(ValueOf(Image(2, {2, 3, 4}, {96, 32, 1}).IsContiguous()));
  EXPECT_FALSE(ValueOf(Image(2, {2, 3, 4}, {48, 32, 1}).IsContiguous()));
  EXPECT_FALSE(ValueOf(Image(1, {2, 32}, {16, 1}).IsContiguous()));
  EXPECT_EQ(ValueOf(Image(2, {1, 1, 8}, {32, 16, 1}).Collapsed()), Image(1, {1, 8}, {32, 1}));
  // Without its axis of extent 1, this image's row stride would be a misaligned 20.
  const Layout fragile = Image(2, {2, 1, 4}, {20, 16, 1});
  EXPECT_EQ(ValueOf(fragile.Collapsed()), fragile);
  EXPECT_THAT(Image(1, {2, 4}, {16, 2}).ImageWidth(), FailsWith("7 elements"));
  EXPECT_THAT(F32({2, 4}).ImagePitch(), FailsWith("not an image"));
}

TEST(LayoutTest, LowBitExamples) {
  ExpectQueries(U4({3, 5}), true, U4({3, 5}), {{0, 17}, {0, 9}, 17});
  ExpectQueries(U4({3, 4}), true, U4({12}, {1}), {{0, 12}, {0, 6}, 12});
  ExpectQueries(U4({3, 1}), true, U4({3}, {2}), {{0, 5}, {0, 3}, 5});
  ExpectQueries(U4({3}, {2}), true, U4({3}, {2}), {{0, 5}, {0, 3}, 5});
  ExpectQueries(U4({3, 5}, {0, 1}), false, U4({3, 5}, {0, 1}), {{0, 5}, {0, 3}, 5});
  ExpectQueries(U4({3, 5}, {8, 1}), false, U4({3, 5}, {8, 1}), {{0, 21}, {0, 11}, 21});
  ExpectQueries(U4({0, 5}), false, U4({0}, {1}), {});
  ExpectQueries(U4({1, 1}), true, U4({1}, {1}), {{0, 1}, {0, 1}, 1});
  ExpectQueries(U4({3, 1}, {4, 1}), false, U4({3, 1}, {4, 1}), {{0, 9}, {0, 5}, 9});
  ExpectQueries(Layout::Strided(DType::kU2, {2, 3, 5}, {}), true,
                Layout::Strided(DType::kU2, {6, 5}, {8, 1}), {{0, 45}, {0, 12}, 45});
  EXPECT_FALSE(ValueOf(U4({3, 2}, {2, 2}).IsContiguous()));
}

TEST(LayoutTest, EveryQueryNamesWhyALayoutIsInvalid) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  const std::vector<std::pair<Layout, const char*>> cases = {
      {Image(1, {2, 3, 4}, {20, 4, 1}), "row stride 20"},
      {Image(1, {2, 3, 4}, {-16, 4, 1}), "negative stride"},
      {Image(1, {2, 0, 4}), "empty"},
      {Image(1, {2, 6}), "multiple of 4"},
      {Image(3, {2, 3, 4}), "width axis"},
      {Layout::Strided(DType::kU4, {2, 4}, {}, Image(1, {2, 4}).format), "whole bytes"},
      {U4({3, 5}, {5, 1}), "multiple of 2"},
      {U4({3, 5}, {-6, 1}), "multiple of 2"},
      {U4({3, 4}, {0, 0}), "must be 1 or 2"},
      {U4({3}, {4}), "must be 1 or 2"},
      {Layout::Strided(DType::kU2, {4}, {}, U4({4}).format), "2 bits"},
      {Layout::Strided(DType::kI4, {4}, {}, TensorFormat()), "narrower than a byte"},
      {Layout::Strided(static_cast<DType>(internal::kDTypes.size()), {4}, {}), "not a DType"},
      {F32({2, -1}), "negative extent"},
      {F32({1, 1, 1, 1, 1, 1, 1, 1}), "at most 7"},
      {F32({2, 2}, {1}), "one stride for each extent"},
      {F32({kHuge, kHuge, kHuge}), "overflows"},
      {F32({kHuge, kHuge}, {0, 0}), "overflows"},
      {F32({kHuge}, {-kHuge}), "overflows"},
      {F32({1}, {INT64_MIN}), "overflows"},
      {U4({INT64_MAX}), "overflows"}};
  for (const auto& [layout, cause] : cases) {
    for (const absl::Status& status :
         {layout.Validate(), layout.ElementCount().status(), layout.ContiguousCount().status(),
          layout.IsContiguous().status(), layout.Collapsed().status(), layout.Span().status(),
          layout.ImageHeight().status()}) {
      EXPECT_THAT(status, FailsWith(cause));
    }
  }
}

TEST(LayoutTest, ComparisonIgnoresStridesThatMoveNothing) {
  const Layout a = F32({4, 1, 0}, {5, 99, 1});
  const Layout b = F32({4, 1, 0}, {5, 7, 3});
  EXPECT_EQ(a, b);
  EXPECT_EQ(absl::HashOf(a), absl::HashOf(b));
  EXPECT_NE(a, F32({4, 1, 0}, {6, 99, 1}));
  EXPECT_NE(absl::HashOf(a), absl::HashOf(F32({4, 1, 0}, {6, 99, 1})));
  EXPECT_NE(F32({4}), Layout::Strided(DType::kI32, {4}, {}));
  EXPECT_NE(F32({2, 16}), Image(1, {2, 16}));
  EXPECT_NE(Image(1, {1, 4}, {16, 1}), Image(1, {1, 4}, {32, 1}));
  EXPECT_EQ(Image(1, {2, 1, 4}, {16, 4, 1}), Image(1, {2, 1, 4}, {16, 8, 1}));
}

TEST(LayoutTest, CollapseKeepsTheAddressesAndTheSpanBoundsThem) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    std::vector<int64_t> extents(RandomBetween(random, 1, 4));
    for (int64_t& extent : extents) extent = RandomBetween(random, 1, 4);
    const auto dtype = static_cast<DType>(trial % internal::kDTypes.size());
    const Layout layout = RandomLayout(random, dtype, extents);
    SCOPED_TRACE(layout.ToString());
    const std::vector<int64_t> offsets = ElementOffsets(layout);
    const Layout collapsed = ValueOf(layout.Collapsed());
    ASSERT_EQ(ElementOffsets(collapsed), offsets);
    ASSERT_EQ(ValueOf(collapsed.Collapsed()), collapsed);
    const LayoutSpan span = ValueOf(layout.Span());
    ASSERT_EQ(span.elements.begin, std::ranges::min(offsets));
    ASSERT_EQ(span.last, std::ranges::max(offsets) + 1);
    const Layout contiguous = ValueOf(Layout::Contiguous(dtype, extents, layout.format));
    ASSERT_TRUE(ValueOf(contiguous.IsContiguous()));
    if (layout.format.is_image()) {
      ASSERT_EQ(span.bytes.end, ValueOf(layout.ImageHeight()) * ValueOf(layout.ImagePitch()));
    } else if (!IsSubByte(dtype)) {
      ASSERT_EQ(ValueOf(layout.IsContiguous()), offsets == ElementOffsets(contiguous));
    }
  }
}

}  // namespace
}  // namespace kiln
