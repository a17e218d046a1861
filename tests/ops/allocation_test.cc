// Replaces operator new for the whole test program, to count or fail allocations on any thread.

#include <atomic>
#include <cstdlib>
#include <functional>
#include <new>
#include <thread>

#include "kiln/tests/ops/fixtures.h"

namespace {

std::atomic<int64_t> allocated_bytes = 0;
std::atomic<int64_t> live_allocations = 0;
// Once this has counted down to zero, every allocation fails.
std::atomic<int64_t> allocations_left = INT64_MAX;

void* CountedAllocate(size_t bytes, size_t alignment) {
  if (--allocations_left < 0) throw std::bad_alloc();
  ++live_allocations;
  bytes = std::max<size_t>(bytes, 1);
  allocated_bytes += static_cast<int64_t>(bytes);
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, alignof(std::max_align_t)), bytes) != 0)
    throw std::bad_alloc();
  return memory;
}

}  // namespace

// The array and nothrow forms call these. Once inlined, free would seem mismatched to the compiler.
void* operator new(size_t bytes) { return CountedAllocate(bytes, 1); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return CountedAllocate(bytes, static_cast<size_t>(alignment));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (memory != nullptr) --live_allocations;
  std::free(memory);
}
void operator delete(void* memory, size_t) noexcept { operator delete(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { operator delete(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { operator delete(memory); }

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
      const int64_t misses = context_.cache_stats().misses;
      for (size_t i = 0; i < 5 * calls.size(); ++i)
        EXPECT_EQ(BytesAllocatedBy(calls[i % calls.size()]), 0) << "call " << i % calls.size();
      EXPECT_EQ(context_.cache_stats().misses, misses);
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

TEST_P(AllocationNativeTest, AConvolutionsMemoryDoesNotGrowWithItsImage) {
  for (const DType type : {kF32, kU8}) {
    for (const ChannelOrder order : {ChannelOrder::kLast, ChannelOrder::kFirst}) {
      const auto shape = [&](int64_t first, int64_t height, int64_t width) {
        return order == ChannelOrder::kLast ? std::vector<int64_t>{first, height, width, 8}
                                            : std::vector<int64_t>{first, 8, height, width};
      };
      const ConvPlan plan =
          ValueOf(PlanConv(context_, Random(type, shape(8, 3, 3)),
                           {.order = order, .pad_before = {1, 1}, .pad_after = {1, 1}}));
      const auto cold_bytes = [&](int64_t height) {
        Tensor image = ValueOf(Tensor::Zeros(type, shape(1, height, 128)));
        Tensor output = ValueOf(Tensor::Zeros(SumType(type), shape(1, height, 128)));
        const Call call = [&] { return plan.Run(*image.View(), *output.WritableView()); };
        int64_t bytes = 0;
        // The first thread generates the kernels; the second has only its scratch to allocate.
        for (int i = 0; i < 2; ++i) std::jthread([&] { bytes = BytesAllocatedBy(call); }).join();
        return bytes;
      };
      const int64_t small = cold_bytes(128);
      EXPECT_GT(small, 0);
      EXPECT_LE(cold_bytes(1280), small + small / 4) << DTypeName(type);
    }
  }
}

using OutOfMemoryNativeTest = TensorsTest;

TEST_F(OutOfMemoryNativeTest, AnyAllocationMayFailWithoutALeakOrHarmToTheContext) {
  const MutableView ones = Make(kF32, {24, 288}, {1});
  const MutableView image = Make(kU8, {1, 4, 26, 32}, {1});
  const MutableView filter = Make(kU8, {24, 3, 3, 32}, {1});
  const MutableView c = Make(kF32, {24, 24});
  const MutableView output = Make(kF32, {1, 2, 24, 24});
  using Job = std::function<absl::Status(const Context&)>;
  const std::pair<Job, MutableView> jobs[] = {
      {[&](const Context& context) { return MatMul(context, ones, ones.Transposed(), c); }, c},
      {[&](const Context& context) { return Multiply(context, true, ones, ones.Transposed(), c); },
       c},
      {[&](const Context& context) { return Conv(context, image, filter, output); }, output},
      {[&](const Context& context) {
         const absl::StatusOr<ConvPlan> plan = PlanConv(context, filter);
         return plan.ok() ? plan->Run(image, output) : plan.status();
       },
       output},
  };
  for (const auto& [job, result] : jobs) {
    bool ran_out = true;
    int refusals = 0;
    // The first round lets whatever lasts as long as the process come into being.
    for (int64_t allowed = -1; ran_out || allowed == 0; allowed += 1 + std::abs(allowed) / 16) {
      const int64_t live = live_allocations;
      // The thread's own scratch goes with it.
      std::jthread([&] {
        const Context context({.threads = 2});
        Assign(result, {77});
        allocations_left = allowed < 0 ? INT64_MAX : allowed;
        const absl::Status status = job(context);
        ran_out = allocations_left.exchange(INT64_MAX) < 0;
        if (!status.ok()) {
          EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted) << status;
          EXPECT_THAT(job(context), IsOk());
          ++refusals;
        }
        EXPECT_TRUE(Holds(result, {288}));
      }).join();
      ASSERT_TRUE(allowed < 0 || live_allocations == live) << "after " << allowed << " allocations";
    }
    EXPECT_GT(refusals, 0);
  }
}

}  // namespace
}  // namespace kiln
