// What warm and cold calls allocate.

#include <functional>
#include <thread>

#include "kiln/tests/support/counted_allocations.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using enum DType;
using Call = std::function<absl::Status()>;

int64_t BytesAllocatedBy(const Call& call) {
  const int64_t before = allocated_bytes;
  const absl::Status status = call();
  const int64_t bytes = allocated_bytes - before;
  EXPECT_THAT(status, IsOk());
  return bytes;
}

class AllocationNativeTest : public IsaTest {
 protected:
  // On a new thread, which has no scratch yet. The calls take turns, as a model's layers do.
  void ExpectWarmCallsAreFree(const std::vector<Call>& calls) const {
    std::jthread([&] {
      int64_t cold_bytes = 0;
      for (const Call& call : calls) cold_bytes += BytesAllocatedBy(call);
      EXPECT_GT(cold_bytes, 0);
      const int64_t kernels = context_.cache_stats().kernels;
      for (size_t i = 0; i < 5 * calls.size(); ++i)
        EXPECT_EQ(BytesAllocatedBy(calls[i % calls.size()]), 0) << "call " << i % calls.size();
      EXPECT_EQ(context_.cache_stats().kernels, kernels);
    }).join();
  }
};
KILN_ON_EACH_ISA(AllocationNativeTest);

TEST_P(AllocationNativeTest, WarmProductsNeitherAllocateNorCompile) {
  std::vector<Call> calls;
  for (const auto& [a_type, w_type] :
       {std::pair{kF32, kF32}, {kF16, kF32}, {kU8, kI8}, {kF32, kI8}}) {
    const MutableView w = Random(w_type, {300, 131});
    MatMulOptions options = {.epilogue = Epilogue().Dequantize(0.5).Bias(Random(kF32, {131}))};
    if (w_type == kI8) {
      options.quantization = {a_type == kU8 ? 3.0 : 0.0, Random(kI8, {131}), a_type == kF32};
    }
    MatMulOptions with_residual = options;
    with_residual.epilogue.Add(PerCall{0}).Gelu();
    const MatMulPlan plan =
        ValueOf(PlanMatMul(context_, ValueOf(PackWeights(context_, w)), with_residual));
    // The largest is shared between two threads.
    for (const int64_t m : {1, 7, 150}) {
      const MutableView a = Random(a_type, {2, m, 300});
      const MutableView c = Make(kF32, {2, m, 131});
      calls.emplace_back([=] { return plan.Run(a, c, {c}); });
      calls.emplace_back([=, this] { return MatMul(context_, a, w, c, options); });
    }
  }
  ExpectWarmCallsAreFree(calls);
}

TEST_P(AllocationNativeTest, WarmConvolutionsNeitherAllocateNorCompile) {
  std::vector<Call> calls;
  for (const DType type : {kF32, kU8}) {
    for (const int64_t groups : {1, 2, 24}) {
      const ConvOptions options = {.pad_before = {1, 1}, .pad_after = {1, 1}, .groups = groups};
      const MutableView image = Random(type, {1, 20, 20, 24});
      const MutableView filter = Random(type, {24, 3, 3, 24 / groups});
      const MutableView output = Make(SumType(type), {1, 20, 20, 24});
      const ConvPlan plan = ValueOf(PlanConv(context_, filter, options));
      calls.emplace_back([=] { return plan.Run(image, output); });
      calls.emplace_back([=, this] { return Conv(context_, image, filter, output, options); });
    }
  }
  ExpectWarmCallsAreFree(calls);
}

TEST_P(AllocationNativeTest, WarmTransposedConvolutionsNeitherAllocateNorCompile) {
  std::vector<Call> calls;
  std::vector<std::byte> scratch(4 << 20);
  for (const auto& [groups, type] : {std::pair{1, kF32}, {24, kF32}, {6, kI8}}) {  // Each method.
    ConvTransposeOptions options = {.strides = {2, 2}, .groups = groups};
    const MutableView image = Random(kF32, {1, 10, 10, 24});
    const MutableView filter = Random(type, {24, 3, 3, 24 / groups});
    const MutableView output = Make(kF32, {1, 21, 21, 24});
    options.epilogue.Add(Random(kF32, {21, 21, 24})).Relu().Tanh().Clamp(0.1, 0.9);
    const ConvTransposePlan plan = ValueOf(PlanConvTranspose(context_, filter, options));
    calls.emplace_back([=] { return plan.Run(image, output); });
    calls.emplace_back(
        [=, lent = absl::MakeSpan(scratch)] { return plan.Run(image, output, {}, {0, 2, lent}); });
    calls.emplace_back(
        [=, this] { return ConvTranspose(context_, image, filter, output, options); });
  }
  ExpectWarmCallsAreFree(calls);
}

TEST_P(AllocationNativeTest, WarmWinogradConvolutionsNeitherAllocateNorCompile) {
  std::vector<Call> calls;
  for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
    const bool last = order == ChannelOrder::kLast;
    const ConvOptions options = {
        .order = order, .pad_before = {1, 1}, .pad_after = {1, 1}, .fast_math = true};
    const MutableView filter = Random(kF32, {24, last ? 3 : 24, 3, last ? 24 : 3});
    const ConvPlan plan = ValueOf(PlanConv(context_, filter, options));
    for (const int64_t side : {8, 24}) {  // Each has its own variant.
      const MutableView image = Random(kF32, {2, last ? side : 24, side, last ? 24 : side});
      const MutableView output = Make(kF32, image.layout().shape());
      calls.emplace_back([=] { return plan.Run(image, output); });
      calls.emplace_back([=, this] { return Conv(context_, image, filter, output, options); });
    }
  }
  ExpectWarmCallsAreFree(calls);
}

TEST_P(AllocationNativeTest, AConvolutionsMemoryDoesNotGrowWithItsImage) {
  // For more threads, a small image is cut into pieces that are smaller than the caches allow.
  const Context context({.threads = 1, .isa = GetParam()});
  for (const DType type : {kF32, kU8}) {
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
      const auto shape = [&](int64_t first, int64_t height, int64_t width) {
        return order == ChannelOrder::kLast ? std::vector<int64_t>{first, height, width, 8}
                                            : std::vector<int64_t>{first, 8, height, width};
      };
      const ConvPlan plan =
          ValueOf(PlanConv(context, Random(type, shape(8, 3, 3)),
                           {.order = order, .pad_before = {1, 1}, .pad_after = {1, 1}}));
      const auto cold_bytes = [&](int64_t height) {
        Tensor image = ValueOf(Tensor::Zeros(type, shape(1, height, 128)));
        Tensor output = ValueOf(Tensor::Zeros(SumType(type), shape(1, height, 128)));
        const Call call = [&] { return plan.Run(*image.View(), *output.MutableView()); };
        int64_t bytes = 0;
        // The first thread generates the kernels; the second has only its scratch to allocate.
        for (int i = 0; i < 2; ++i) std::jthread([&] { bytes = BytesAllocatedBy(call); }).join();
        return bytes;
      };
      const int64_t small = cold_bytes(400);
      EXPECT_GT(small, 0);
      EXPECT_LE(cold_bytes(2000), small + small / 4) << DTypeName(type);
    }
  }
}

}  // namespace
}  // namespace kiln
