#include "kiln/core/format/panel_format.h"

#include <utility>

#include "absl/hash/hash.h"
#include "kiln/ops/pack/pack.h"
#include "kiln/storage/input/input.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using enum DType;
using enum CellOrder;

TEST(PanelFormatTest, LengthsCountPaddingAndSlabs) {
  EXPECT_EQ((PanelFormat{.dtype = kU8, .width = 2, .end_padding = 1}).PanelLength(3), 8);
  // 28 records of 6 are 168 elements. By default they round up to the alignment, 16 floats.
  PanelFormat plain = {.width = 6, .end_padding = 1, .alignment = 64};
  EXPECT_EQ(plain.PanelLength(27), 176);
  EXPECT_EQ(ValueOf(plain.Length(27, 13)), 3 * 176);
  EXPECT_EQ(ValueOf(plain.Length(27, 0)), 0);
  EXPECT_EQ(plain.Offset(7, 2, 27, 13), 176 + 2 * 6 + 1);
  plain.length_multiple = 1;
  EXPECT_EQ(plain.PanelLength(27), 168);
  EXPECT_EQ(plain.PanelLength(0), 6);
  plain.length_multiple = 64;
  EXPECT_EQ(plain.PanelLength(27), 192);
  EXPECT_THAT(plain.Length(-1, 1), testing::Not(IsOk()));
  EXPECT_THAT(plain.Length(int64_t{1} << 40, int64_t{1} << 40), testing::Not(IsOk()));

  // Depth 19 is padded to 20: slabs of 8, 8 and 4, in runs of 27, 27 and 15.
  const PanelFormat slabs = {
      .dtype = kU8, .width = 3, .depth_group = 4, .slab_depth = 8, .end_padding = 1};
  EXPECT_EQ(slabs.PanelLength(19), 69);
  EXPECT_EQ(slabs.PanelLength(0), 3);
  EXPECT_EQ(slabs.Offset(4, 18, 19, 5), 2 * 2 * 27 + 15 + 1 * 4 + 2);
}

TEST(PanelFormatTest, ServesWhatNeedsNoMoreAlignmentOrPadding) {
  const PanelFormat have = {
      .dtype = kU8, .width = 8, .depth_group = 2, .end_padding = 1, .alignment = 32};
  const auto serves = [&](auto field, auto value) {
    PanelFormat wanted = have;
    wanted.*field = value;
    return have.Serves(wanted);
  };
  EXPECT_TRUE(serves(&PanelFormat::alignment, 16));
  EXPECT_TRUE(serves(&PanelFormat::end_padding, 0));
  EXPECT_TRUE(serves(&PanelFormat::length_multiple, 7));
  EXPECT_TRUE(serves(&PanelFormat::cell_width, 4));
  EXPECT_FALSE(serves(&PanelFormat::alignment, 64));
  EXPECT_FALSE(serves(&PanelFormat::end_padding, 2));
  EXPECT_FALSE(serves(&PanelFormat::dtype, kI8));
  EXPECT_FALSE(serves(&PanelFormat::width, 4));
  EXPECT_FALSE(serves(&PanelFormat::depth_group, 4));
  EXPECT_FALSE(serves(&PanelFormat::order, kDepthMajor));
  EXPECT_FALSE(serves(&PanelFormat::depth_multiple, 4));
  EXPECT_FALSE(serves(&PanelFormat::slab_depth, 16));
  EXPECT_FALSE(serves(&PanelFormat::shift, 128));
  EXPECT_FALSE(serves(&PanelFormat::sums, true));
}

TEST(PanelFormatTest, NamesEachBrokenConstraint) {
  const std::pair<PanelFormat, const char*> invalid[] = {
      {{.dtype = kI4}, "whole bytes"},
      {{.width = 0}, "width must be"},
      {{.depth_group = 0}, "depth_group must be"},
      {{.width = 6, .cell_width = 4}, "cell_width must divide width"},
      {{.depth_group = 4, .depth_multiple = 6}, "depth_group must divide depth_multiple"},
      {{.depth_group = 2, .depth_multiple = 4, .slab_depth = 6}, "must divide slab_depth"},
      {{.width = 4, .depth_group = 2, .order = kDiagonal}, "diagonal"},
      {{.end_padding = -1}, "negative"},
      {{.alignment = 24}, "power of two"},
      {{.shift = 128}, "integer type"},
      {{.sums = true}, "integer type"},
  };
  const float value = 0;
  for (const auto& [format, message] : invalid) {
    EXPECT_THAT(format.Validate(), FailsWith(message));
    EXPECT_THAT(PackMatrix(Context::Default(), View(&value, 1, 1), format), FailsWith(message));
    EXPECT_THAT(InputSpec::Prepacked(format, 1, 1).Bind(View(&value, 1)), FailsWith(message));
  }
}

TEST(PanelFormatTest, FieldsWithoutEffectAreNormalisedAway) {
  const std::pair<PanelFormat, PanelFormat> equal[] = {
      {{.width = 8}, {kF32, 8, 1, 8, kWidthMajor, 1, 0, 0, 1, 4}},
      {{.width = 8, .alignment = 64}, {.width = 8, .length_multiple = 16, .alignment = 64}},
      {{.width = 8, .depth_group = 4}, {.width = 8, .depth_group = 4, .cell_width = 2}},
      {{.width = 8}, {.width = 8, .cell_width = 2, .order = kDepthMajor}},
  };
  for (const auto& [one, other] : equal) {
    EXPECT_TRUE(one == other) << other.ToString();
    EXPECT_EQ(absl::HashOf(one), absl::HashOf(other));
  }
  EXPECT_FALSE((PanelFormat{kU8, 8, 2, 2, kDepthMajor} == PanelFormat{kU8, 8, 2, 4, kDepthMajor}));
}

}  // namespace
}  // namespace kiln
