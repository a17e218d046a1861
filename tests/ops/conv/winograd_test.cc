#include <algorithm>
#include <cmath>
#include <deque>
#include <thread>

#include "absl/strings/str_format.h"
#include "kiln/bench/check/reference.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/kiln_c.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

using enum DType;
using ::testing::HasSubstr;
using ::testing::Not;

ConvOptions PaddedFastMath() {
  return {.pad_before = {1, 1}, .pad_after = {1, 1}, .fast_math = true};
}

struct WinogradLayer {
  int tile;
  std::array<int64_t, 4> image;  // [N, H, W, C]
  int64_t outputs;
  ConvOptions options = PaddedFastMath();
};

class WinogradTest : public IsaTest {
 protected:
  MutableView InOrder(ChannelOrder order, DType type, std::array<int64_t, 4> extents) {
    if (order == ChannelOrder::kFirst)
      std::rotate(extents.begin() + 1, extents.end() - 1, extents.end());
    return Random(type, extents);
  }

  // The output is also the residual, so nothing may be written twice. Each share has the least
  // scratch.
  void ExpectReferenceBits(const Context& context, const WinogradLayer& layer, ChannelOrder order,
                           DType type, std::initializer_list<int> share_counts) {
    const MutableView image = InOrder(order, type, layer.image);
    const MutableView filter =
        InOrder(order, type, {layer.outputs, 3, 3, layer.image[3] / layer.options.groups});
    SCOPED_TRACE(image.layout().ToString() + " * " + filter.layout().ToString());
    ConvOptions options = layer.options;
    options.order = order;
    options.epilogue.Bias(Random(kF32, {layer.outputs}));
    const auto shape = ValueOf(ConvOutputShape(image.layout(), filter.layout(), options));
    const Values residual = Elements(Random(type, shape));
    const auto adding = [&](const Operand& operand) {
      ConvOptions all = options;
      all.epilogue.Add(operand).Gelu();
      return all;
    };
    const MutableView expected = Make(type, shape, residual);
    ReferenceConv(image, filter, expected, adding(expected));

    const ConvPlan plan = ValueOf(PlanConv(context, filter, adding(PerCall{0})));
    EXPECT_THAT(ValueOf(plan.Describe(image, expected, {expected})).summary,
                HasSubstr(absl::StrFormat("Winograd F(%dx%d", layer.tile, layer.tile)));
    const auto lend = [](const GuardedBuffer& buffer) {
      return absl::MakeSpan(buffer.data(), buffer.size());
    };
    for (const int shares : share_counts) {
      const MutableView once = Make(type, shape, residual);
      const MutableView output = Make(type, shape, residual);
      const GuardedBuffer own(
          ValueOf(ConvScratchBytes(context, image, filter, once, adding(once), shares)));
      const GuardedBuffer plans(ValueOf(plan.ScratchBytes(image, output, {output}, shares)));
      for (int share = 0; share < std::max(1, shares); ++share) {
        ASSERT_THAT(Conv(context, image, filter, once, adding(once), {share, shares, lend(own)}),
                    IsOk());
        ASSERT_THAT(plan.Run(image, output, {output}, {share, shares, lend(plans)}), IsOk());
      }
      EXPECT_TRUE(Holds(once, Elements(expected))) << shares << " shares";
      EXPECT_TRUE(Holds(output, Elements(expected))) << shares << " shares, planned";
    }
    const MutableView unpacked = Make(type, filter.layout().shape());
    ASSERT_THAT(plan.UnpackFilter(unpacked), IsOk());
    EXPECT_TRUE(Holds(unpacked, Elements(filter)));
  }
};
KILN_ON_EACH_BACK_END(WinogradTest);

TEST_P(WinogradTest, EachVariantHasTheReferencesBits) {
  const std::vector<WinogradLayer> layers = {
      {2, {2, 5, 6, 37}, 43}, {4, {1, 7, 12, 19}, 21}, {6, {1, 17, 23, 18}, 17}};
  for (const WinogradLayer& layer : layers) {
    ExpectReferenceBits(context_, layer, ChannelOrder::kLast, kF32, {0});
    ExpectReferenceBits(context_, layer, ChannelOrder::kFirst, kBF16, {0});
  }
}

TEST_P(WinogradTest, APlanWithOtherPaddingAndEpilogueSharesEachFormOfTheFilter) {
  const MutableView image = Random(kF32, {1, 8, 8, 32});
  for (const int64_t groups : {1, 2, 32}) {
    const MutableView filter = Random(kF32, {32, 3, 3, 32 / groups});
    ConvOptions options = {.groups = groups, .fast_math = groups == 1};
    options.epilogue.Bias(Random(kF32, {32}));
    ConvPlan plan = ValueOf(PlanConv(context_, filter, options));
    const int64_t bytes = plan.packed_bytes();
    EXPECT_THAT(plan.WithPadding({-1}, {}).status().message(), HasSubstr("padding -1"));
    EXPECT_THAT(plan.WithEpilogue(Epilogue().Bias(Random(kF32, {5}))).status().message(),
                HasSubstr("WithEpilogue"));
    options.epilogue = Epilogue().Multiply(Random(kF32, {32})).Relu();
    plan = ValueOf(ValueOf(plan.WithPadding({5}, {})).WithEpilogue(options.epilogue));
    plan = ValueOf(plan.WithPadding({1, 0}, {1, 2}));
    EXPECT_EQ(plan.packed_bytes(), bytes);

    options.pad_before = {1, 0};
    options.pad_after = {1, 2};
    const MutableView expected = Make(kF32, {1, 8, 8, 32});
    const MutableView output = Make(kF32, {1, 8, 8, 32});
    ReferenceConv(image, filter, expected, options);
    ASSERT_THAT(plan.Run(image, output), IsOk());
    EXPECT_TRUE(Holds(output, Elements(expected)));
    const MutableView unpacked = Make(kF32, filter.layout().shape());
    ASSERT_THAT(plan.UnpackFilter(unpacked), IsOk());
    EXPECT_TRUE(Holds(unpacked, Elements(filter)));
  }
}

class WinogradNativeTest : public WinogradTest {};
KILN_ON_EACH_BACK_END(WinogradNativeTest);

TEST_P(WinogradNativeTest, SharesChangeNoBit) {
  const std::vector<WinogradLayer> layers = {
      {4, {3, 12, 11, 48}, 70},
      {6, {1, 12, 131, 17}, 33},
      {4, {1, 8, 8, 270}, 24},
      {4, {1, 7, 8, 9}, 530},
      {4,
       {1, 12, 12, 50},
       56,
       {.pad_before = {1, 1}, .pad_after = {1, 1}, .groups = 2, .fast_math = true}},
      {6, {1, 5, 3, 24}, 24, {.pad_before = {12, 0}, .pad_after = {9, 17}, .fast_math = true}}};
  for (const WinogradLayer& layer : layers) {
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst})
      ExpectReferenceBits(context_, layer, order, kF32, {0, 3, 64});
  }
}

TEST_P(WinogradNativeTest, ASpentCodeBudgetChangesNoBit) {
  const Context poor({.threads = 1, .isa = GetParam(), .code_budget_bytes = 0});
  for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst})
    ExpectReferenceBits(poor, {6, {1, 17, 23, 18}, 17}, order, kF32, {0});
}

TEST_P(WinogradNativeTest, RandomLayersHaveTheReferencesBits) {
  std::deque<GuardedBuffer> memory;
  SeededValues random(/*seed=*/7, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (int i = 0; i < 80; ++i, memory.clear()) {
    const SeededProblem problem = {ProductKind::kF32, 200000};
    ASSERT_THAT(problem.RunWinograd(random, context_).status, IsOk()) << "problem " << i;
  }
}

class WinogradPlanNativeTest : public TensorsTest {
 protected:
  std::string SummaryFor(Extents image, Extents filter, const ConvOptions& options,
                         DType type = kF32) {
    const TensorView input(nullptr, Layout::Strided(type, image, {}));
    const TensorView weights(nullptr, Layout::Strided(type, filter, {}));
    const auto shape = ValueOf(ConvOutputShape(input.layout(), weights.layout(), options));
    return ValueOf(DescribeConv(context_, input, weights,
                                {nullptr, Layout::Strided(SumType(type), shape, {})}, options))
        .summary;
  }

  const Context context_{{.threads = 1}};
};

TEST_F(WinogradPlanNativeTest, TheVariantFollowsTheFilterAndTheImageButNotTheBatch) {
  for (const int64_t batch : {1, 64}) {
    const auto summary = [&](int64_t side, int64_t channels) {
      return SummaryFor({batch, side, side, channels}, {channels, 3, 3, channels},
                        PaddedFastMath());
    };
    EXPECT_THAT(summary(56, 64), HasSubstr("F(6x6"));
    EXPECT_THAT(summary(14, 256), HasSubstr("F(4x4"));
    EXPECT_THAT(summary(28, 512), HasSubstr("F(4x4"));
    EXPECT_THAT(summary(14, 512), HasSubstr("F(2x2"));
    EXPECT_THAT(summary(7, 512), HasSubstr("F(2x2"));
    EXPECT_THAT(summary(2, 512), Not(HasSubstr("Winograd")));
  }
  ConvOptions strided = PaddedFastMath();
  strided.strides = {1, 2};
  for (const std::string& summary :
       {SummaryFor({1, 56, 56, 64}, {64, 3, 3, 64}, {}),
        SummaryFor({1, 56, 56, 64}, {64, 3, 3, 64}, strided),
        SummaryFor({1, 56, 56, 64}, {64, 3, 5, 64}, PaddedFastMath()),
        SummaryFor({1, 56, 56, 3}, {64, 3, 3, 3}, PaddedFastMath()),
        SummaryFor({1, 56, 56, 64}, {64, 3, 3, 64}, PaddedFastMath(), kI8)})
    EXPECT_THAT(summary, Not(HasSubstr("Winograd")));
}

TEST_F(WinogradPlanNativeTest, APlanTransformsItsFilterOnceForEachVariantThatItMeets) {
  const ConvPlan plan = ValueOf(PlanConv(context_, Random(kF32, {32, 3, 3, 32}), PaddedFastMath()));
  constexpr int64_t kTapBytes = int64_t{32} * 32 * 4;
  EXPECT_EQ(plan.packed_bytes() / kTapBytes, 9);
  const MutableView image = Random(kF32, {1, 24, 24, 32});
  const std::array outputs = {Make(kF32, {1, 24, 24, 32}), Make(kF32, {1, 24, 24, 32})};
  {
    const std::jthread other([&] { EXPECT_THAT(plan.Run(image, outputs[0]), IsOk()); });
    EXPECT_THAT(plan.Run(image, outputs[1]), IsOk());
  }
  EXPECT_TRUE(Holds(outputs[0], Elements(outputs[1])));
  EXPECT_EQ(plan.packed_bytes() / kTapBytes, 9 + 64 + 1);  // The last is padding.
}

TEST_F(WinogradPlanNativeTest, ScratchDoesNotGrowWithTheImage) {
  const ConvPlan plan = ValueOf(PlanConv(context_, Random(kF32, {64, 3, 3, 64}), PaddedFastMath()));
  for (const int64_t side : {120, 1200, 120000}) {
    const MutableView image(nullptr, Layout::Strided(kF32, {2, side, side, 64}, {}));
    EXPECT_LT(ValueOf(plan.ScratchBytes(image, image)), 2 << 20) << side;
  }
}

TEST_F(WinogradPlanNativeTest, CTakesFastMath) {
  const MutableView image = Random(kF32, {1, 24, 24, 16});
  const MutableView filter = Random(kF32, {16, 3, 3, 16});
  const MutableView output = Make(kF32, {1, 24, 24, 16});
  const MutableView expected = Make(kF32, {1, 24, 24, 16});
  const auto in_c = [](const MutableView& view) {
    return kiln_tensor(view.data(), KILN_F32, 4, view.layout().extents.data());
  };
  const std::array views = {in_c(image), in_c(filter), in_c(output)};
  kiln_conv_options options = {.pad_before = {1, 1}, .pad_after = {1, 1}, .fast_math = 1};
  // A caller of release 0.1 has a struct that ends before the field.
  for (const size_t size : {sizeof options, offsetof(kiln_conv_options, fast_math)}) {
    options.size = size;
    ConvOptions same = PaddedFastMath();
    same.fast_math = size == sizeof options;
    ReferenceConv(image, filter, expected, same);
    ASSERT_EQ(kiln_conv(nullptr, &views[0], &views[1], &views[2], &options, nullptr), KILN_OK);
    EXPECT_TRUE(Holds(output, Elements(expected)));
  }
}

}  // namespace
}  // namespace kiln
