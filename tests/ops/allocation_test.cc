#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "kiln/core/status_macros.h"
#include "kiln/kiln_c.h"
#include "kiln/tests/ops/fixtures.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/counted_allocations.h"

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
  const std::string path = absl::StrCat(testing::TempDir(), "kiln-allocation-", getpid());
  const absl::Cleanup remove_file = [&] { unlink(path.c_str()); };
  const auto through_a_file = [&](const Context& context) -> absl::Status {
    KILN_ASSIGN_OR_RETURN(const Tensor halves, Relayout(ones, TensorFormat(), kF16));
    KILN_ASSIGN_OR_RETURN(const PackedWeights packed,
                          PackWeights(context, halves.View()->Transposed(), {WeightType::kQ4_0}));
    KILN_ASSIGN_OR_RETURN(WeightFileWriter writer, WeightFileWriter::Create(path));
    KILN_RETURN_IF_ERROR(writer.Add("a name too long to be inline", packed));
    KILN_RETURN_IF_ERROR(std::move(writer).Commit());
    KILN_ASSIGN_OR_RETURN(const WeightFile file, WeightFile::Open(path));
    KILN_RETURN_IF_ERROR(file.Verify(file.entries()[0].name));
    KILN_ASSIGN_OR_RETURN(const PackedWeights mapped, file.Get(file.entries()[0].name, {0, 24}));
    KILN_ASSIGN_OR_RETURN(
        const MatMulPlan plan,
        PlanMatMul(context, mapped, {.quantization = {.quantize_activations = false}}));
    return RunGroups({{&plan, ones, c}});
  };
  const auto from_c = [&](const Context&) {
    const kiln_context_options options = {.size = sizeof options};
    const kiln_input a = {kiln_matrix(ones.data(), KILN_F32, 24, 288)};
    const kiln_input w = {kiln_transposed(a.view)};
    const kiln_view sums = kiln_matrix(c.data(), KILN_F32, 24, 24);
    kiln_context* own = nullptr;
    kiln_status status = kiln_context_create(&options, &own);
    if (status == KILN_OK) status = kiln_matmul(own, &a, &w, &sums, nullptr, nullptr);
    kiln_context_destroy(own);
    using enum absl::StatusCode;
    const auto failure = status == KILN_OUT_OF_MEMORY ? kResourceExhausted : kInternal;
    return absl::Status(status == KILN_OK ? kOk : failure, "");
  };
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
      {through_a_file, c},
      {from_c, c},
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

// Unlike operator new, this also reaches the assembler's malloc, code pages and threads' stacks.
TEST_F(OutOfMemoryNativeTest, AFullAddressSpaceGivesAStatusOrTheRightResult) {
  const MutableView ones = Make(kF32, {200, 300}, {1});
  const MutableView c = Make(kF32, {200, 200});
  for (const size_t spare_bytes : {1 << 10, 16 << 10, 128 << 10, 1 << 20, 8 << 20}) {
    EXPECT_TRUE(PassesInChild([&] {
      const Context context({.threads = 2});
      const auto multiply = [&] { return Multiply(context, true, ones, ones.Transposed(), c); };
      mallopt(M_MMAP_MAX, 0);
      void* volatile spare = std::malloc(spare_bytes);
      rlimit usual = {};
      getrlimit(RLIMIT_AS, &usual);
      const rlimit none = {0, usual.rlim_max};
      ASSERT_EQ(setrlimit(RLIMIT_AS, &none), 0);
      for (size_t bytes = 1 << 20; bytes >= 16;) {
        if (void* volatile taken = std::malloc(bytes); taken == nullptr) bytes /= 2;
      }
      std::free(spare);
      const absl::Status status = multiply();
      setrlimit(RLIMIT_AS, &usual);
      EXPECT_TRUE(status.ok() ? bool{Holds(c, {300})} : absl::IsResourceExhausted(status))
          << status;
      EXPECT_TRUE(spare_bytes > 128 << 10 || !status.ok());
      EXPECT_THAT(multiply(), IsOk());
      EXPECT_TRUE(Holds(c, {300}));
    })) << spare_bytes;
  }
}

}  // namespace
}  // namespace kiln
