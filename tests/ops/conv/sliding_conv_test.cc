#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "kiln/bench/check/reference.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/ops/tuning/tuning_file.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

using enum DType;

struct FewChannels {
  std::vector<int64_t> image;   // [N, spatial..., C]
  std::vector<int64_t> filter;  // [O, spatial..., C / groups]
  ConvOptions options;          // The groups follow from the extents.
};

class SlidingConvTest : public IsaTest {
 protected:
  // Its axes are [N, spatial..., C], and it lies in that order or with its channels first.
  MutableView Image(DType type, std::vector<int64_t> extents, bool planar) {
    if (!planar) return Random(type, extents);
    std::vector<int> axes(extents.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::rotate(extents.begin() + 1, extents.end() - 1, extents.end());
    std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    return ValueOf(Random(type, extents).Permuted(axes));
  }

  // Planned and in one shot, with a bias, a residual, and zero points by channel.
  void ExpectReferenceBits(const FewChannels& conv, DType type, bool planar) {
    const MutableView image = Image(type, conv.image, planar);
    const MutableView filter = Random(IsFloat(type) ? kF32 : kI8, conv.filter);
    SCOPED_TRACE(image.layout().ToString() + " * " + filter.layout().ToString());
    ConvOptions options = conv.options;
    options.groups = conv.image.back() / conv.filter.back();
    const auto extents = ValueOf(ConvOutputShape(image.layout(), filter.layout(), options));
    const DType sum = SumType(type);
    options.epilogue.Bias(Random(sum, {conv.filter[0]})).Add(Image(sum, extents, planar));
    if (!IsFloat(type)) options.quantization = {131.0, Random(kI8, {conv.filter[0]})};
    const MutableView expected = Make(sum, extents);
    ReferenceConv(image, filter, expected, options);

    const ConvPlan plan = ValueOf(PlanConv(context_, filter, options));
    for (const bool planned : {false, true}) {
      const MutableView output = Image(sum, extents, planar);
      ASSERT_THAT(
          planned ? plan.Run(image, output) : Conv(context_, image, filter, output, options),
          IsOk());
      EXPECT_TRUE(Holds(output, Elements(expected))) << "planned = " << planned;
    }
    const MutableView unpacked = Make(filter.dtype(), conv.filter);
    ASSERT_THAT(plan.UnpackFilter(unpacked), IsOk());
    EXPECT_TRUE(Holds(unpacked, Elements(filter)));
    EXPECT_EQ(context_.cache_stats().failures, 0);
  }

  void ExpectReferenceBits(const FewChannels& conv) {
    ExpectReferenceBits(conv, kF32, /*planar=*/false);
    ExpectReferenceBits(conv, kF32, /*planar=*/true);
    ExpectReferenceBits(conv, kU8, /*planar=*/false);
  }
};
KILN_ON_EACH_ISA(SlidingConvTest);
using NativeSlidingConvTest = SlidingConvTest;
KILN_ON_EACH_ISA(NativeSlidingConvTest);

constexpr std::array<int64_t, 3> kPadOne = {1, 1, 1};

TEST_P(SlidingConvTest, GroupsOfEachWidthHaveTheBitsOfTheReference) {
  for (const int64_t inputs : {1, 2, 3, 4, 8, 11, 16}) {
    const int64_t outputs = inputs == 11 ? 19 : inputs;
    const int64_t groups = 16 / inputs + 2;
    ExpectReferenceBits({{1, 2, 4, groups * inputs},
                         {groups * outputs, 2, 3, inputs},
                         {.pad_before = kPadOne, .pad_after = {0, 1}}});
  }
}

// The first slides only with its channels first, so its plan holds the filter in both forms.
TEST_P(SlidingConvTest, NarrowDenseLayersHaveTheBitsOfTheReference) {
  ExpectReferenceBits({{1, 6, 7, 3}, {35, 3, 3, 3}, {.strides = {2, 2}, .pad_before = kPadOne}});
  ExpectReferenceBits({{1, 4, 5, 9}, {3, 2, 2, 9}, {.pad_after = kPadOne}});
  ExpectReferenceBits({{2, 9, 1}, {17, 4, 1}, {.pad_before = kPadOne}});
}

TEST_P(SlidingConvTest, PointwiseGroupsHaveTheBitsOfTheReference) {
  ExpectReferenceBits({{2, 2, 3, 5, 12}, {18, 1, 1, 1, 2}});
  ExpectReferenceBits({{1, 3, 5, 12}, {12, 1, 1, 4}, {.pad_before = {1, 0}}});
}

TEST_P(SlidingConvTest, RunsOfTheSumEndAtAnyTapAndChannel) {
  ExpectReferenceBits({{1, 17, 18, 2}, {2, 17, 17, 1}, {.pad_before = kPadOne}});
  ExpectReferenceBits({{1, 6, 7, 14}, {4, 7, 7, 7}, {.pad_before = {2, 1}}});
}

TEST_P(NativeSlidingConvTest, TilesMeetThePaddingInEveryWay) {
  const FewChannels convolutions[] = {
      {{2, 13, 31, 37}, {37, 3, 3, 1}, {.pad_before = kPadOne, .pad_after = kPadOne}},
      {{1, 19, 45, 18},
       {36, 5, 5, 1},
       {.strides = {2, 2}, .pad_before = {2, 2}, .pad_after = {9, 30}}},
      {{1, 21, 40, 16},
       {16, 3, 3, 1},
       {.dilations = {6, 9}, .pad_before = {6, 9}, .pad_after = {6, 9}}},
      {{1, 11, 16, 32}, {32, 3, 3, 16}, {.pad_before = kPadOne, .pad_after = kPadOne}},
      {{1, 11, 9, 32}, {32, 5, 5, 16}, {.pad_before = {2, 2}, .pad_after = {2, 2}}},
      {{1, 9, 16, 24},
       {24, 7, 7, 4},
       {.dilations = {2, 1}, .pad_before = {6, 3}, .pad_after = {6, 3}}},
      {{1, 12, 20, 17}, {17, 13, 13, 1}, {.pad_before = {6, 6}, .pad_after = {6, 6}}},
      {{1, 5, 6, 9, 16}, {16, 7, 7, 7, 1}, {.pad_before = {3, 3, 3}, .pad_after = {3, 3, 3}}},
      {{1, 150, 5}, {5, 301, 1}, {.pad_before = {300}}},
      {{1, 200, 12}, {24, 41, 4}, {.strides = {4}, .pad_before = {20}, .pad_after = {20}}},
      {{1, 60, 1, 20}, {20, 3, 1, 2}, {.pad_before = {1, 0}}},
      // The image has no pixels.
      {{1, 0, 2, 4}, {4, 1, 2, 1}, {.pad_before = {2, 0}}},
  };
  for (const FewChannels& conv : convolutions) ExpectReferenceBits(conv);
}

TEST_P(NativeSlidingConvTest, ImagesWithChannelsFirstAreCopiedInBoxesOfAnyShape) {
  const FewChannels convolutions[] = {
      {{1, 70, 50, 17}, {17, 3, 3, 1}, {.pad_before = kPadOne}},
      {{1, 9, 24, 30, 4}, {4, 3, 3, 3, 2}, {.pad_before = kPadOne, .pad_after = kPadOne}},
      {{1, 9000, 3}, {3, 3, 1}, {.strides = {2}, .pad_before = {2}}},
      // Each tap has a stretch of its own.
      {{1, 9000, 16}, {16, 3, 1}, {.dilations = {4400}, .pad_before = {50}, .pad_after = {70}}},
      {{1, 300, 9, 2}, {2, 3, 2, 1}, {.dilations = {149, 1}, .pad_before = {3, 1}}},
  };
  for (const FewChannels& conv : convolutions) {
    ExpectReferenceBits(conv, kF32, /*planar=*/true);
    ExpectReferenceBits(conv, kU8, /*planar=*/true);
  }
}

TEST_P(NativeSlidingConvTest, TapsMayBeTooFarApartForConstantOffsets) {
  constexpr int64_t kFar = 1 << 20;
  ExpectReferenceBits(
      {{1, 3, 40}, {40, 3, 1}, {.dilations = {kFar}, .pad_before = {kFar}, .pad_after = {kFar}}});
  ExpectReferenceBits(
      {{1, 3, 40}, {40, 2, 2}, {.strides = {kFar}, .pad_before = {kFar}, .pad_after = {kFar}}});
}

TEST_P(NativeSlidingConvTest, SeededProblemsHaveTheBitsOfTheReference) {
  std::deque<GuardedBuffer> memory;
  SeededValues random(/*seed=*/7, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (int i = 0; i < 100; ++i, memory.clear()) {
    const SeededProblem problem = {
        .kind = ProductKind::kF32, .max_work = i % 8 == 0 ? 400000 : 40000, .sliding = true};
    ASSERT_THAT(problem.Run(random, context_).status, IsOk());
  }
  EXPECT_EQ(context_.cache_stats().failures, 0);
}

TEST_P(SlidingConvTest, NothingThatIsNotFiniteReachesAnotherGroup) {
  for (const int64_t width : {1, 2, 3, 4, 8}) {
    const int64_t channels = 9 * width;
    const MutableView image = Assign(Make(kF32, {1, 3, channels}), {1});
    const MutableView filter = Assign(Make(kF32, {channels, 3, width}), {1});
    Assign(ValueOf(image.Sliced(2, {width, 2 * width})), {NAN});
    Assign(ValueOf(filter.Sliced(0, {4 * width, 5 * width})), {INFINITY});
    const MutableView output = Make(kF32, {1, 1, channels});
    ASSERT_THAT(Conv(context_, image, filter, output, {.groups = 9}), IsOk());
    Values expected(channels, 3.0 * static_cast<double>(width));
    std::fill_n(&expected[width], width, NAN);
    std::fill_n(&expected[4 * width], width, INFINITY);
    EXPECT_TRUE(Holds(output, expected));
  }
}

using NativeSlidingTest = TensorsTest;

TEST_F(NativeSlidingTest, SharesHaveNearlyEqualPartsOfTheOutput) {
  const Context context({.threads = 1});
  for (const auto& [side, channels] : {std::pair<int64_t, int64_t>{7, 480}, {29, 32}}) {
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
      const bool last = order == ChannelOrder::kLast;
      const MutableView image =
          Random(kF32, {1, last ? side : channels, side, last ? channels : side});
      const ConvPlan plan = ValueOf(PlanConv(
          context, Random(kF32, {channels, last ? 3 : 1, 3, last ? 1 : 3}),
          {.order = order, .pad_before = kPadOne, .pad_after = kPadOne, .groups = channels}));
      const MutableView expected = Make(image.layout(), {0});
      ASSERT_THAT(plan.Run(image, expected), IsOk());
      const int64_t count = side * side * channels;
      for (const int shares : {2, 7, 37, 64}) {
        const MutableView output = Make(image.layout(), {NAN});
        const auto* const values = reinterpret_cast<const float*>(output.data());
        std::vector<std::byte> scratch(ValueOf(plan.ScratchBytes(image, output, {}, shares)));
        for (int64_t share = 0, done = 0; share < shares; ++share) {
          ASSERT_THAT(plan.Run(image, output, {},
                               {static_cast<int>(share), shares, absl::MakeSpan(scratch)}),
                      IsOk());
          const int64_t now =
              std::count_if(values, values + count, [](float x) { return !std::isnan(x); });
          EXPECT_LE(4 * (now - std::exchange(done, now)) * shares, 5 * count)
              << share << " of " << shares;
        }
        EXPECT_TRUE(Holds(output, Elements(expected)));
      }
    }
  }
}

TEST_F(NativeSlidingTest, TuningFilesMayNameTheDepthwiseFamiliesOfEarlierReleases) {
  const std::string path = testing::TempDir() + "kiln-depthwise-tuning.txt";
  std::ofstream(path)
      << "kiln-tuning 1\n\ncpu " << TuningCpuName()
      << "\ndepthwise-avx2 3136x128x9 a=f32/virtual,128 w=f32/1,128 c=rows threads=1"
         " -> across=1 tile_rows=3  # 1.07x, hot\n";
  const Context context({.threads = 1, .tuning_file = path});
  ASSERT_THAT(context.status(), IsOk());
  const MutableView output = Make(kF32, {1, 1, 8});
  ASSERT_THAT(
      Conv(context, Make(kF32, {1, 3, 8}, {2}), Make(kF32, {8, 3, 1}, {5}), output, {.groups = 8}),
      IsOk());
  EXPECT_TRUE(Holds(output, {30}));
  std::remove(path.c_str());
}

}  // namespace
}  // namespace kiln
