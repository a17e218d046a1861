#include <gmock/gmock.h>

#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/serial_executor.h"

namespace kiln {
namespace {

// One planned operation, whichever kind it is.
struct Layer {
  template <typename Plan>
  Layer(const Plan& plan, const TensorView& input, const MutableView& result)
      : output(result),
        run([=](const Resources& resources) { return plan.Run(input, result, {}, resources); }),
        scratch_bytes([=](int shares) {
          return ValueOf(plan.ScratchBytes(TensorView(nullptr, input.layout()),
                                           {nullptr, result.layout()}, {}, shares));
        }),
        warm_up([=](const Resources& resources) {
          return plan.WarmUp(TensorView(nullptr, input.layout()), result, {}, resources);
        }) {}

  MutableView output;
  std::function<absl::Status(const Resources&)> run;
  std::function<int64_t(int)> scratch_bytes;
  std::function<absl::Status(const Resources&)> warm_up;
};

class ResourcesTest : public TensorsTest {
 protected:
  std::vector<Layer> Layers(const Context& context) {
    std::vector<Layer> layers;
    for (const DType type : {DType::kF32, DType::kBF16, DType::kI8}) {
      const MatMulPlan plan =
          ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, Random(type, {300, 150})))));
      for (const int64_t rows : {1, 23})
        layers.emplace_back(plan, Random(type, {rows, 300}), Make(SumType(type), {rows, 150}));
      layers.emplace_back(
          ValueOf(PlanConv(context, Random(type, {20, 3, 3, 8}), {.pad_before = {1, 1}})),
          Random(type, {2, 9, 9, 8}), Make(SumType(type), {2, 8, 8, 20}));
    }
    const MatMulPlan blocks = ValueOf(PlanMatMul(
        context,
        ValueOf(PackWeights(context, Random(DType::kF32, {320, 150}), {WeightType::kQ4_0}))));
    for (const int64_t rows : {1, 23})
      layers.emplace_back(blocks, Random(DType::kF32, {rows, 320}), Make(DType::kF32, {rows, 150}));
    return layers;
  }

  // Also fills the output with something else.
  static Values ResultOf(const Layer& layer) {
    EXPECT_THAT(layer.run({.shares = 1}), IsOk());
    const Values result = Elements(layer.output);
    Assign(layer.output, {77});
    return result;
  }
};

TEST_F(ResourcesTest, SharesOnTheHostsThreadsGiveTheBitsOfOneCall) {
  SerialExecutor executor;
  for (const Layer& layer : Layers(Context({.executor = &executor}))) {
    executor.dispatches = 0;
    for (const int shares : {2, 7}) {
      const Values expected = ResultOf(layer);
      {
        std::vector<std::jthread> threads;
        threads.reserve(shares);
        for (int share = 0; share < shares; ++share)
          threads.emplace_back([&, share] { EXPECT_THAT(layer.run({share, shares}), IsOk()); });
      }
      EXPECT_TRUE(Holds(layer.output, expected)) << shares << " shares";
    }
    EXPECT_EQ(executor.dispatches, 0);
  }
}

TEST_F(ResourcesTest, EachElementBelongsToOneShareAndTheSharesAreEven) {
  const TensorView a = Make(DType::kF32, {24, 128}, {1});
  const TensorView w = Make(DType::kF32, {128, 384}, {1});
  const MutableView c = Make(DType::kF32, {24, 384}, {0});
  for (const int share : {2, 0, 1}) {
    const auto done = std::ranges::count(Elements(c), 128);
    ASSERT_THAT(MatMul(Context::Default(), a, w, c, {.beta = 1}, {share, 3}), IsOk());
    EXPECT_NEAR(std::ranges::count(Elements(c), 128) - done, 24 * 128, 24 * 64);
  }
  EXPECT_TRUE(Holds(c, {128}));
}

TEST_F(ResourcesTest, ScratchOfTheSizeAskedForIsEnoughAndAByteLessIsRefused) {
  for (const Layer& layer : Layers(Context({.threads = 3}))) {
    for (const int shares : {0, 2}) {
      const Values expected = ResultOf(layer);
      const int64_t bytes = layer.scratch_bytes(shares);
      const GuardedBuffer memory(bytes + 1);
      const auto scratch = absl::MakeSpan(memory.data() + 1, bytes);
      std::ranges::fill(scratch, std::byte{0xFF});
      EXPECT_THAT(layer.run({0, shares, scratch.subspan(1)}), FailsWith("scratch has"));
      EXPECT_TRUE(Holds(layer.output, {77}));
      for (int share = 0; share < std::max(shares, 1); ++share)
        ASSERT_THAT(layer.run({share, shares, scratch}), IsOk());
      EXPECT_TRUE(Holds(layer.output, expected));
      EXPECT_LT(std::ranges::count(scratch, std::byte{0xFF}), bytes) << "the scratch was not used";
    }
  }
}

TEST_F(ResourcesTest, AfterAWarmUpNothingIsCompiled) {
  const Context context({.threads = 2});
  for (const Layer& layer : Layers(context)) {
    ASSERT_THAT(layer.warm_up({}), IsOk());
    EXPECT_TRUE(Holds(layer.output, {77}));
    const int64_t kernels = context.cache_stats().kernels;
    ASSERT_THAT(layer.run({}), IsOk());
    EXPECT_EQ(context.cache_stats().kernels, kernels);
  }
}

TEST_F(ResourcesTest, NullOperandsStandForScalesToo) {
  const Context context;
  const MatMulPlan plan =
      ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, Random(DType::kI8, {8, 5}))),
                         {.epilogue = Epilogue().Dequantize(PerCall{0})}));
  const TensorView a = View<const int8_t>(nullptr, 3, 8);
  const TensorView scales = View<const float>(nullptr, 5);
  EXPECT_THAT(plan.WarmUp(a, View<float>(nullptr, 3, 5), {scales}), IsOk());
  EXPECT_THAT(plan.ScratchBytes(a, View<float>(nullptr, 3, 5), {scales}), IsOk());
  EXPECT_THAT(plan.WarmUp(a, View<float>(nullptr, 3, 6), {scales}), FailsWith("C is 3x6"));
}

TEST_F(ResourcesTest, APlanGivesItsFilterBackSoThatTheHostNeedKeepNoCopy) {
  for (const DType type : {DType::kF32, DType::kBF16, DType::kU8}) {
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
      for (const int64_t groups : {1, 2, 6}) {
        const int64_t channels = 6 / groups;
        const TensorView filter = order == ChannelOrder::kLast ? Random(type, {6, 2, 4, channels})
                                                               : Random(type, {6, channels, 2, 4});
        const ConvPlan plan =
            ValueOf(PlanConv(Context::Default(), filter, {.order = order, .groups = groups}));
        const MutableView back = Make(type, filter.layout().shape());
        ASSERT_THAT(plan.UnpackFilter(back), IsOk());
        EXPECT_TRUE(Holds(back, Elements(filter))) << groups << " groups";
      }
    }
  }
}

TEST_F(ResourcesTest, AShareThatDoesNotExistIsRefused) {
  const Layer layer = Layers(Context()).front();
  for (const Resources& resources : {Resources{2, 2}, {-1, 2}, {1, 0}, {0, -1}, {0, 1 << 30}})
    EXPECT_THAT(layer.run(resources), FailsWith("there is no share"));
}

}  // namespace
}  // namespace kiln
