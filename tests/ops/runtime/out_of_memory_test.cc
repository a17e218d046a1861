#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/huge_pages.h"
#include "kiln/kiln_c.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/counted_allocations.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using enum DType;
using ContextJob = std::function<absl::Status(const Context&)>;

// Runs `job` once for each allocation that it makes, with that one failing, and again with all the
// later ones failing too. `check` has memory again. Nothing may leak.
void FailEachAllocation(const ContextJob& job,
                        absl::FunctionRef<void(const Context&, const absl::Status&)> check) {
  // On a new thread, whose scratch goes with it. Returns whether an allocation failed.
  const auto run = [&](int64_t allowed, int64_t failures) {
    bool ran_out = false;
    std::jthread([&] {
      const Context context({.threads = 2});
      allocations_to_fail = failures;
      allocations_left = allowed;
      const absl::Status status = job(context);
      ran_out = allocations_left.exchange(INT64_MAX) < 0;
      check(context, status);
    }).join();
    return ran_out;
  };
  run(INT64_MAX, 0);  // Lets whatever lasts as long as the process come into being.
  const int64_t live = live_allocations;
  for (const int64_t failures : {int64_t{1}, INT64_MAX}) {
    for (int64_t allowed = 0; run(allowed, failures); ++allowed)
      ASSERT_EQ(live_allocations, live) << "after " << allowed << " allocations";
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
    return MatMulGroups({{&plan, ones, c}});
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
  const MutableView pixels = Make(kF32, {1, 1, 6, 288}, {1}),
                    taps = Make(kF32, {288, 1, 2, 4}, {1});
  const MutableView upsampled = Make(kF32, {1, 1, 12, 4});
  const auto transposed = [&](const Context& context) {
    const absl::StatusOr<ConvTransposePlan> plan =
        PlanConvTranspose(context, taps, {.strides = {1, 2}});
    return plan.ok() ? plan->Run(pixels, upsampled) : plan.status();
  };
  const MutableView keys = Make(kF32, {1, 4, 8}, {1}), values = Make(kF32, {1, 4, 8}, {288});
  const MutableView attended = Make(kF32, {1, 4, 8});
  const MutableView ids = Make(kI32, {24, 1}, {0}), routed = Make(kF32, {24, 1, 24});
  const auto experts = [&](const Context& context) -> absl::Status {
    KILN_ASSIGN_OR_RETURN(const PackedWeights expert, PackWeights(context, ones.Transposed()));
    return MatMulExperts(context, ones, {&expert}, ids, routed);
  };
  const std::pair<ContextJob, MutableView> jobs[] = {
      {transposed, upsampled},
      {[&](const Context& context) { return Attention(context, {keys, keys, values}, attended); },
       attended},
      {experts, routed},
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
    const Context untroubled({.threads = 2});
    ASSERT_THAT(job(untroubled), IsOk());
    Assign(result, {77});
    int refusals = 0;
    FailEachAllocation(job, [&](const Context& context, const absl::Status& status) {
      if (status.ok()) {
        EXPECT_TRUE(Holds(result, {288}));
      } else {
        EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted) << status;
        ++refusals;
      }
      Assign(result, {77});
      EXPECT_THAT(job(context), IsOk());
      EXPECT_TRUE(Holds(result, {288}));
      // Every kernel is back. There may also be a packer that stood in for another.
      EXPECT_GE(context.cache_stats().kernels, untroubled.cache_stats().kernels);
      Assign(result, {77});
    });
    EXPECT_GT(refusals, 0);
  }
}

TEST_F(OutOfMemoryNativeTest, AMistakeIsNamedInFullOrTheLackOfMemoryIs) {
  const MutableView x = Make(kF32, {3, 5});
  const MutableView c = Make(kF32, {3, 3});
  const MutableView image = Make(kF32, {1, 4, 4, 2});
  const std::string missing = testing::TempDir() + "kiln-no-such-file";
  const ContextJob mistakes[] = {
      [&](const Context& context) { return MatMul(context, x, x, c); },
      [&](const Context& context) { return MatMul(context, c, c, c); },
      [&](const Context& context) { return Conv(context, image, image, c); },
      [&](const Context& context) { return PackWeights(context, x, {WeightType::kQ4_0}).status(); },
      [&](const Context& context) { return PackMatrix(context, x, {.width = 0}).status(); },
      [&](const Context& context) { return PackMatrixInto(context, image, {}, {}).status(); },
      [&](const Context&) { return Relayout(x, c); },
      [&](const Context&) { return WeightFile::Open(missing).status(); },
  };
  for (const ContextJob& mistake : mistakes) {
    const absl::Status named = mistake(Context::Default());
    ASSERT_FALSE(named.ok());
    int shortages = 0;
    FailEachAllocation(mistake, [&](const Context&, const absl::Status& status) {
      if (absl::IsResourceExhausted(status))
        ++shortages;
      else
        EXPECT_EQ(status, named);
    });
    EXPECT_GT(shortages, 0) << named;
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
      std::vector<std::shared_ptr<std::byte>> huge_pages_left(256);
      rlimit usual = {};
      getrlimit(RLIMIT_AS, &usual);
      const rlimit none = {0, usual.rlim_max};
      ASSERT_EQ(setrlimit(RLIMIT_AS, &none), 0);
      for (std::shared_ptr<std::byte>& part : huge_pages_left)
        part = AllocateOnSharedHugePages(kHugePageBytes / 16);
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
      const Context untroubled({.threads = 2});
      ASSERT_THAT(Multiply(untroubled, true, ones, ones.Transposed(), c), IsOk());
      EXPECT_GE(context.cache_stats().kernels, untroubled.cache_stats().kernels);
    })) << spare_bytes;
  }
}

}  // namespace
}  // namespace kiln
