#include <gmock/gmock.h>

#include <cstring>

#include "kiln/kiln.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/serial_executor.h"

namespace kiln {
namespace {

// Claims several threads, and runs only one task of each dispatch.
class OneTaskExecutor final : public Executor {
 public:
  OneTaskExecutor(int threads, int task) : threads_(threads), task_(task) {}

  int concurrency() const override { return threads_; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    EXPECT_EQ(count, threads_);
    task(task_);
  }

 private:
  int threads_;
  int task_;
};

using SchedulerTest = TensorsTest;

class NativeSchedulerTest : public TensorsTest {
 protected:
  static constexpr int64_t kCols = 100;

  void ExpectConvertedTogether(const TensorView& a, const Input& w, const MatMulOptions& options) {
    SCOPED_TRACE(a.layout().ToString());
    std::vector<int64_t> extents(a.layout().shape().begin(), a.layout().shape().end());
    extents.back() = kCols;
    const MutableView expected = Make(SumType(a.dtype()), extents);
    const MutableView c = Make(SumType(a.dtype()), extents);
    ASSERT_THAT(MatMul(Context({.threads = 1}), a, w, expected, options), IsOk());

    SerialExecutor executor;
    const Context context({.executor = &executor});
    const int64_t bytes = ValueOf(MatMulScratchBytes(context, a, w, c, options));
    const GuardedBuffer scratch(bytes);
    ASSERT_THAT(
        MatMul(context, a, w, c, options, {.scratch = absl::MakeSpan(scratch.data(), bytes)}),
        IsOk());
    EXPECT_EQ(executor.dispatches, 2) << ValueOf(DescribeMatMul(context, a, w, c, options)).summary;
    EXPECT_TRUE(Holds(c, Elements(expected)));
  }
};

TEST_F(NativeSchedulerTest, AnLhsThatTasksConvertTogetherGivesTheBitsOfOneTask) {
  const Context context;
  constexpr int64_t kRows = 5;
  constexpr int64_t kDepth = 16640;  // More than one depth block, of any kind.
  const TensorView bytes = Random(DType::kI8, {kDepth, kCols});
  const TensorView floats = Random(DType::kF16, {kDepth, kCols});
  const PackedWeights int8 = ValueOf(PackWeights(context, bytes));
  const TensorView rows = Random(DType::kF32, {kRows, kDepth});

  ExpectConvertedTogether(rows, ValueOf(PackWeights(context, floats, {WeightType::kQ8_0})), {});
  ExpectConvertedTogether(rows, int8, {.quantization = {.quantize_activations = true}});
  ExpectConvertedTogether(Random(DType::kU8, {kRows, kDepth}), int8,
                          {.quantization = {.a_zero_point = 3, .w_zero_point = 5}});
  ExpectConvertedTogether(Random(DType::kF32, {kDepth, kRows}).Transposed(),
                          ValueOf(PackWeights(context, floats)), {});
  // A batch of two, whose rows do not continue one another.
  ExpectConvertedTogether(
      ValueOf(Random(DType::kF16, {2, kRows + 1, kDepth}).Sliced(1, {0, kRows})),
      ValueOf(PackWeights(context, floats)), {});
}

TEST_F(NativeSchedulerTest, ATaskThatRunsFirstTakesMostOfALateOnesRegion) {
  const TensorView a = Make(DType::kF32, {96, 256}, {1});
  const PackedWeights w = ValueOf(PackWeights(Context(), Make(DType::kF32, {256, 1024}, {1})));
  for (const int task : {0, 1}) {
    OneTaskExecutor executor(2, task);
    const MutableView c = Make(DType::kF32, {96, 1024}, {0});
    ASSERT_THAT(MatMul(Context({.executor = &executor}), a, w, c, {.beta = 1}), IsOk());
    EXPECT_GE(std::ranges::count(Elements(c), 256), 96 * 1024 * 3 / 4);
    EXPECT_EQ(std::ranges::max(Elements(c)), 256);
  }
}

TEST_F(NativeSchedulerTest, ABatchThatTakesLargeWeightsInTurnGivesTheBitsOfItsRowsTogether) {
  const PackedWeights w = ValueOf(PackWeights(Context(), Random(DType::kF32, {1024, 700})));
  const TensorView a = ValueOf(Random(DType::kF32, {3, 4, 1024}).Sliced(1, {0, 3}));
  const MutableView expected = Make(DType::kF32, {9, 700});
  ASSERT_THAT(MatMul(Make(DType::kF32, {9, 1024}, Elements(a)), w, expected), IsOk());
  for (const int threads : {1, 3}) {
    const MutableView c = Make(DType::kF32, {3, 3, 700});
    ASSERT_THAT(MatMul(Context({.threads = threads}), a, w, c), IsOk());
    EXPECT_TRUE(Holds(c, Elements(expected)));
  }
}

// Linux puts a page on the node of the thread that first touches it.
TEST_F(SchedulerTest, TheTaskThatPacksAPanelIsTheOneThatReadsItInDecoding) {
  constexpr int kTasks = 3;
  constexpr int64_t kCols = 576;
  const TensorView w = Make(DType::kF32, {128, kCols}, {1});
  const TensorView a = Make(DType::kF32, {1, 128}, {1});
  for (int task = 0; task < kTasks; ++task) {
    OneTaskExecutor executor(kTasks, task);
    Blob memory = ValueOf(Blob::Zeros(ValueOf(PackedWeightsBytes({WeightType::kF32}, kCols, 128))));
    const PackedWeights part =
        ValueOf(PackWeights(Context({.executor = &executor}), w, {}, {memory.bytes()}));
    const MutableView c = Make(DType::kF32, {1, kCols});
    ASSERT_THAT(MatMul(Context::Default(), a, part, c, {}, {task, kTasks}), IsOk());
    EXPECT_EQ(std::ranges::count(Elements(c), 128), kCols / kTasks);
    EXPECT_EQ(std::ranges::count(Elements(c), 0), 0);
  }
}

}  // namespace
}  // namespace kiln
