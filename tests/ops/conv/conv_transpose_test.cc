#include <algorithm>
#include <deque>
#include <numeric>

#include "kiln/bench/check/reference.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/kiln_c.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

using enum DType;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Upsampling {
  std::vector<int64_t> image;   // [N, spatial..., C]
  std::vector<int64_t> filter;  // [C, spatial..., O / groups]
  ConvTransposeOptions options;
};

class ConvTransposeTest : public IsaTest {
 protected:
  MutableView InOrder(ChannelOrder order, DType type, std::vector<int64_t> extents) {
    if (order == ChannelOrder::kFirst)
      std::rotate(extents.begin() + 1, extents.end() - 1, extents.end());
    return Random(type, extents);
  }

  // With a residual, in one call and in shares that each have the least scratch.
  void ExpectReferenceBits(const Upsampling& layer, ChannelOrder order, DType type, DType w_type) {
    const MutableView image = InOrder(order, type, layer.image);
    const MutableView filter = InOrder(order, w_type, layer.filter);
    SCOPED_TRACE(image.layout().ToString() + " * " + filter.layout().ToString());
    ConvTransposeOptions options = layer.options;
    options.order = order;
    const auto shape = ValueOf(ConvTransposeOutputShape(image.layout(), filter.layout(), options));
    const MutableView residual = Random(IsFloat(type) ? kF32 : kI16, shape);
    ConvTransposeOptions planned = options;
    planned.epilogue.Add(PerCall{0}).Relu();
    options.epilogue.Add(residual).Relu();
    const MutableView expected = Make(SumType(type), shape);
    ReferenceConvTranspose(image, filter, expected, options);

    const ConvTransposePlan plan = ValueOf(PlanConvTranspose(context_, filter, planned));
    for (const int shares : {0, 5}) {
      const MutableView once = Make(SumType(type), shape);
      const MutableView output = Make(SumType(type), shape);
      GuardedBuffer own(
          ValueOf(ConvTransposeScratchBytes(context_, image, filter, once, options, shares)));
      GuardedBuffer plans(ValueOf(plan.ScratchBytes(image, output, {residual}, shares)));
      for (int share = 0; share < std::max(1, shares); ++share) {
        ASSERT_THAT(ConvTranspose(context_, image, filter, once, options,
                                  {share, shares, {own.data(), static_cast<size_t>(own.size())}}),
                    IsOk());
        ASSERT_THAT(plan.Run(image, output, {residual},
                             {share, shares, {plans.data(), static_cast<size_t>(plans.size())}}),
                    IsOk());
      }
      EXPECT_TRUE(Holds(once, Elements(expected))) << shares << " shares";
      EXPECT_TRUE(Holds(output, Elements(expected))) << shares << " shares, planned";
    }
    const MutableView unpacked = Make(w_type, filter.layout().shape());
    ASSERT_THAT(plan.UnpackFilter(unpacked), IsOk());
    EXPECT_TRUE(Holds(unpacked, Elements(filter)));
  }
};
KILN_ON_EACH_BACK_END(ConvTransposeTest);

TEST_P(ConvTransposeTest, EachInputAddsItsMultipleOfTheFilter) {
  const MutableView output = Make(kF32, {1, 7, 1});
  ASSERT_THAT(
      ConvTranspose(context_, Make(kF32, {1, 3, 1}, {1, 10, 100}), Make(kF32, {1, 3, 1}, {1, 2, 3}),
                    output, {.strides = {2}, .pad_before = {1}, .output_padding = {1}}),
      IsOk());
  EXPECT_TRUE(Holds(output, {2, 13, 20, 130, 200, 300, 0}));
}

TEST_P(ConvTransposeTest, NoWeightMeetsAnInsertedZero) {
  for (const int64_t groups : {1, 2}) {  // A dense filter, and a depthwise one.
    const MutableView output = Make(kF32, {1, 4, groups});
    ASSERT_THAT(
        ConvTranspose(context_, Make(kF32, {1, 2, 2}, {1}), Make(kF32, {2, 2, 1}, {INFINITY, 3}),
                      output, {.strides = {2}, .groups = groups}),
        IsOk());
    EXPECT_TRUE(
        Holds(output, groups == 1 ? Values{INFINITY, 6} : Values{INFINITY, INFINITY, 3, 3}));
  }
}

TEST_P(ConvTransposeTest, LayersHaveTheReferencesBitsHoweverTheyAreShared) {
  constexpr std::array<int64_t, 3> kOnes = {1, 1, 1};
  constexpr std::array<int64_t, 3> kTwos = {2, 2, 2};
  const std::vector<Upsampling> layers = {
      {{2, 3, 4, 70}, {70, 4, 4, 19}, {.strides = kTwos, .pad_before = kOnes, .pad_after = kOnes}},
      {{1, 3, 2, 6}, {6, 2, 2, 83}, {.strides = kTwos}},
      {{1, 600, 3}, {3, 3, 2}, {.strides = kTwos, .pad_before = kOnes, .output_padding = kOnes}},
      {{1, 2, 3, 2, 6},
       {6, 3, 1, 2, 13},
       {.strides = {2, 3, 1}, .dilations = {2, 1, 3}, .groups = 2}},
      {{1, 5, 4, 18}, {18, 4, 3, 1}, {.strides = kTwos, .pad_before = {4, 1}, .groups = 18}},
      {{1, 4, 5, 6}, {6, 3, 1, 3}, {.strides = kTwos, .pad_after = {3}, .groups = 3}},
      {{1, 1, 4}, {4, 1, 2}, {.dilations = {5}, .pad_before = {3}, .output_padding = {4}}},
      {{2, 3, 4, 70},
       {70, 4, 6, 3},
       {.strides = {2, 3}, .pad_before = {1, 2}, .output_padding = {1, 2}}},
      {{1, 2, 3, 0}, {0, 2, 2, 5}, {.strides = kTwos}},
  };
  for (const Upsampling& layer : layers) {
    ExpectReferenceBits(layer, ChannelOrder::kLast, kF32, kF32);
    ExpectReferenceBits(layer, ChannelOrder::kFirst, kF32, kF16);
  }
  for (const size_t i : {3, 5, 6}) ExpectReferenceBits(layers[i], ChannelOrder::kFirst, kF32, kI8);
}

class ConvTransposeNativeTest : public ConvTransposeTest {};
KILN_ON_EACH_ISA(ConvTransposeNativeTest);

TEST_P(ConvTransposeNativeTest, LargeLayersAreCutIntoBoxesAndColumns) {
  for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
    ExpectReferenceBits({{2, 20, 15, 8}, {8, 3, 2, 20}, {.strides = {2, 2}, .pad_before = {1}}},
                        order, kF32, kF32);
    ExpectReferenceBits({{1, 3, 3, 130}, {130, 3, 3, 140}, {.strides = {2, 1}}}, order, kBF16,
                        kF32);
  }
  for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
    const auto grouped = [&](const std::vector<int64_t>& image, const std::vector<int64_t>& filter,
                             int64_t groups, int64_t stride) {
      ExpectReferenceBits(
          {image,
           filter,
           {.strides = {stride, stride, stride}, .pad_before = {1}, .groups = groups}},
          order, kF32, kF32);
    };
    grouped({2, 30, 25, 5}, {5, 4, 4, 2}, 1, 2);  // These three join their phases.
    grouped({1, 700, 1}, {1, 12, 1}, 1, 4);
    grouped({1, 3, 2, 4, 6}, {6, 3, 3, 6, 4}, 1, 3);
    grouped({1, 5, 9, 270}, {270, 4, 4, 1}, 270, 2);
    grouped({2, 300, 21}, {21, 3, 2}, 7, 2);
    grouped({1, 3, 140, 8}, {8, 2, 3, 4}, 2, 3);
    grouped({1, 2, 3, 4, 10}, {10, 4, 3, 2, 3}, 10, 2);
    grouped({1, 2, 17, 16}, {16, 7, 7, 4}, 4, 1);
    grouped({1, 4, 5, 6}, {6, 2, 17, 2}, 3, 2);  // Too wide for one window.
  }
  ExpectReferenceBits({{1, 6, 7, 40}, {40, 4, 4, 24}, {.strides = {2, 2}}}, ChannelOrder::kLast,
                      kU8, kI8);
}

TEST_P(ConvTransposeNativeTest, RandomLayersHaveTheReferencesBits) {
  std::deque<GuardedBuffer> memory;
  SeededValues random(/*seed=*/7, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (int i = 0; i < 100; ++i, memory.clear()) {
    const SeededProblem problem = {i % 4 == 0 ? ProductKind::kInt8 : ProductKind::kF32, 100000};
    ASSERT_THAT(problem.RunTransposed(random, context_).status, IsOk()) << "problem " << i;
  }
}

TEST_F(TensorsTest, ImpossibleTransposedShapesAreRefusedWithTheirFigures) {
  const auto complaint = [](Extents image, Extents filter, const ConvTransposeOptions& options) {
    return std::string(ConvTransposeOutputShape(Layout::Strided(kF32, image, {}),
                                                Layout::Strided(kF32, filter, {}), options)
                           .status()
                           .message());
  };
  EXPECT_THAT(complaint({1, 4, 6}, {8, 3, 6}, {}), HasSubstr("8 channels on axis 2"));
  EXPECT_THAT(complaint({1, 4, 6}, {6, 3, 2}, {.groups = 4}),
              HasSubstr("filter's 6 input channels"));
  EXPECT_THAT(complaint({1, 4, 6}, {6, 3, 2}, {.strides = {0}}), HasSubstr("stride 0"));
  EXPECT_THAT(complaint({1, 4, 6}, {6, 3, 2}, {.strides = {2}, .output_padding = {2}}),
              HasSubstr("output padding 2"));
  EXPECT_THAT(complaint({1, 4, 6}, {6, 3, 2}, {.pad_before = {4}, .pad_after = {3}}),
              HasSubstr("leave -1 outputs"));
  EXPECT_THAT(complaint({1, 0, 6}, {6, 3, 2}, {}), HasSubstr("is empty"));
  EXPECT_THAT(complaint({1, 4, 6}, {6, 3, 2}, {.dilations = {1 << 20}}),
              HasSubstr("reach over 2097153"));
  EXPECT_THAT(complaint({1, int64_t{1} << 50, 1}, {1, 3, 2}, {.strides = {1 << 20}}),
              HasSubstr("overflows"));
}

TEST_F(TensorsTest, AWrongTransposedCallWritesNothing) {
  const Context context({.threads = 1});
  const MutableView image = Random(kF32, {1, 4, 6});
  const MutableView filter = Random(kF32, {6, 3, 2});
  for (const int64_t groups : {1, 3}) {
    ConvTransposeOptions options = {.strides = {2}, .groups = groups};
    const MutableView output = Make(kF32, {1, 9, 2 * groups});
    EXPECT_THAT(
        ConvTranspose(context, image, filter, Make(kF32, {1, 8, 2 * groups}), options).message(),
        HasSubstr("need it to be [1,9,"));
    std::vector<std::byte> scratch(
        ValueOf(ConvTransposeScratchBytes(context, image, filter, output, options)) - 1);
    EXPECT_THAT(
        ConvTranspose(context, image, filter, output, options, {.scratch = absl::MakeSpan(scratch)})
            .message(),
        HasSubstr("ConvTranspose: the scratch has"));
    options.epilogue.Bias(Random(kF32, {5}));
    EXPECT_THAT(ConvTranspose(context, image, filter, output, options).message(),
                HasSubstr("does not broadcast"));
    EXPECT_TRUE(Holds(output, {77}));
  }
  EXPECT_THAT(ConvTranspose(context, image, Random(kF32, {6, 1, 6}), image).message(),
              HasSubstr("shares elements with the input"));
}

TEST(ConvTransposeInCTest, RunsInOneShotAndFromAPlan) {
  std::array<float, 3> x = {1, 10, 100};
  std::array<float, 3> w = {1, 2, 3};
  std::array<float, 7> y = {};
  std::array<int64_t, 3> extents = {1, 3, 1};
  const kiln_input input = {.view = kiln_tensor(x.data(), KILN_F32, 3, extents.data())};
  const kiln_view filter = kiln_tensor(w.data(), KILN_F32, 3, extents.data());
  const kiln_conv_options options = {
      .size = sizeof options, .strides = {2}, .pad_before = {1}, .output_padding = {1}};
  ASSERT_EQ(kiln_conv_transpose_output_shape(&input.view, &filter, &options, extents.data()),
            KILN_OK);
  ASSERT_THAT(extents, ElementsAre(1, 7, 1));
  const kiln_view output = kiln_tensor(y.data(), KILN_F32, 3, extents.data());
  size_t bytes = 0;
  ASSERT_EQ(kiln_conv_transpose_scratch_bytes(nullptr, &input.view, &filter, &output, &options,
                                              nullptr, &bytes),
            KILN_OK);
  EXPECT_GT(bytes, 0);
  ASSERT_EQ(kiln_conv_transpose(nullptr, &input.view, &filter, &output, &options, nullptr),
            KILN_OK);
  EXPECT_THAT(std::exchange(y, {}), ElementsAre(2, 13, 20, 130, 200, 300, 0));
  kiln_plan* plan = nullptr;
  ASSERT_EQ(kiln_plan_conv_transpose(nullptr, &filter, &options, &plan), KILN_OK);
  EXPECT_EQ(kiln_plan_run(plan, &input, &output, nullptr), KILN_OK);
  EXPECT_THAT(y, ElementsAre(2, 13, 20, 130, 200, 300, 0));
  kiln_plan_destroy(plan);
  EXPECT_EQ(kiln_plan_conv(nullptr, &filter, &options, &plan), KILN_INVALID_ARGUMENT);
  EXPECT_THAT(kiln_last_error(), HasSubstr("output_padding"));
}

}  // namespace
}  // namespace kiln
