// Batches and narrow products, which run as some other product than the one that was asked for.

#include <gmock/gmock.h>

#include "kiln/bench/check/reference.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/ops/gemm/prepared_gemm.h"
#include "kiln/ops/planner/planner.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class BatchShapesTest : public IsaTest {
 protected:
  // One matrix of the batch at a time.
  static void Reference(const TensorView& a, const TensorView& w, const MutableView& c,
                        MatMulOptions options, const TensorView& addend) {
    if (c.rank() == 2) {
      if (addend.rank() > 0) options.epilogue.Add(addend);
      return ReferenceMatMul(a, w, c, options);
    }
    for (int64_t i = 0; i < c.extent(0); ++i) {
      const auto item = [&](const TensorView& view) {
        return view.rank() < c.rank() ? view : ValueOf(view.Indexed(0, i % view.extent(0)));
      };
      Reference(item(a), item(w), ValueOf(c.Indexed(0, i)), options, item(addend));
    }
  }

  // Holds the product against the reference, and its description against `plan`.
  void Check(const TensorView& a, const TensorView& w, const MutableView& c, const char* plan,
             MatMulOptions options = {}, const TensorView& addend = {}) {
    SCOPED_TRACE(c.layout().ToString());
    const MutableView expected = Make(c.dtype(), c.layout().shape());
    Reference(a, w, expected, options, addend);
    if (addend.rank() > 0) options.epilogue.Add(addend);
    ASSERT_THAT(MatMul(context_, a, w, c, options), IsOk());
    EXPECT_TRUE(Holds(c, Elements(expected)));
    EXPECT_THAT(ValueOf(DescribeMatMul(context_, a, w, c, options)).summary,
                testing::ContainsRegex(plan));
  }
};
KILN_ON_EACH_BACK_END(BatchShapesTest);

TEST_P(BatchShapesTest, AMatrixTimesABatchOfColumnsIsOneProduct) {
  Check(Random(DType::kF32, {2, 1, 3, 5}), Random(DType::kF32, {2, 37, 5, 1}),
        Make(DType::kF32, {2, 37, 3, 1}), "^2 x 3x37x5:", {}, Random(DType::kF32, {37, 1, 1}));
  Check(Random(DType::kU8, {7, 9}), Random(DType::kI8, {20, 9, 1}), Make(DType::kI32, {20, 7, 1}),
        "^7x20x9:", {.quantization = {.a_zero_point = 3, .w_zero_point = -2}});
}

TEST_P(BatchShapesTest, ABatchOfDotProductsFillsTheLanes) {
  for (const auto& [count, k] : {std::pair{2, 1}, {16, 8}, {37, 3}, {70, 29}, {35, 300}}) {
    Check(Random(DType::kF32, {count, 1, k}), Random(DType::kF32, {count, k, 1}),
          Make(DType::kF32, {count, 1, 1}), "^1x.* dots");
  }
  // Only the inner axis of this batch can join the columns.
  Check(ValueOf(Random(DType::kF32, {3, 20, 1, 9}).Sliced(1, {0, 18})),
        Random(DType::kF32, {3, 18, 9, 1}), Make(DType::kF32, {3, 18, 1, 1}),
        "^3 x 1x18x9:.* dots");
}

TEST_P(BatchShapesTest, TheLongestAxisThatSharesTheWeightsBecomesTheRows) {
  const TensorView w = Random(DType::kF32, {12, 20});
  Check(ValueOf(Random(DType::kF32, {9, 5, 12}).Sliced(1, {3, 5})), w,
        Make(DType::kF32, {9, 2, 20}), "^2 x 9x20x12:");
  Check(Random(DType::kF32, {9, 2, 12}), w, Make(DType::kF32, {9, 2, 20}), "^2 x 9x20x12:", {},
        Random(DType::kF32, {9, 1, 20}));
}

// Each schedule is forced, since which one the planner prefers depends on the CPU.
class ForcedScheduleTest : public IsaTest {
 protected:
  void Check(const TensorView& a, const TensorView& w, const Input& as_given,
             const Tuning& tuning) {
    const MutableView c = Make(DType::kF32, {a.rows(), w.cols()});
    const MutableView expected = Make(DType::kF32, {a.rows(), w.cols()});
    ReferenceMatMul(a, w, expected, {});
    const Input lhs = a;
    GemmCall call("test", ProductKind::kF32, c, /*column_axis=*/1);
    call.lhs = GemmOperandOf(lhs, /*is_weights=*/false);
    call.rhs = GemmOperandOf(as_given, /*is_weights=*/true);
    call.axis(0).strides[GemmCall::kLhs] = call.lhs.line_stride;
    ASSERT_THAT(call.Finish({}), IsOk());
    Engine& engine = EngineOf(context_);
    PreparedGemm gemm;
    gemm.Prepare(call.problem(),
                 ChooseSchedule(call.problem(), engine.Family(call.kind), HostCpu(), 1, tuning));
    SCOPED_TRACE(gemm.schedule().Describe(call.problem()));
    gemm.Orient(call);
    Blob scratch = ValueOf(Blob::Allocate(gemm.scratch().bytes));
    const FpModeGuard guard(/*flush_denormals=*/false);
    ASSERT_THAT(gemm.Run(call, /*task=*/0, engine.cache(), scratch.data()), IsOk());
    EXPECT_TRUE(Holds(c, Elements(expected)));
    EXPECT_EQ(context_.cache_stats().failures, 0);
  }
};
KILN_ON_EACH_BACK_END(ForcedScheduleTest);

TEST_P(ForcedScheduleTest, ATransposedProductStoresAnyNumberOfColumns) {
  for (int64_t n = 1; n <= 9; ++n) {
    const TensorView w = ValueOf(Random(DType::kF32, {21, n + n % 2}).Sliced(1, {0, n}));
    Check(Random(DType::kF32, {37, 21}), w, w, {.transpose = 1});
    Check(Random(DType::kF32, {21, 70}).Transposed(), w, w, {.transpose = 1});
  }
}

TEST_P(ForcedScheduleTest, HalfPrecisionWeightsThatAreWidenedOnceKeepTheirBits) {
  for (const DType type : {DType::kF16, DType::kBF16}) {
    for (const int64_t k : {7, 531}) {
      const TensorView w = Random(type, {k, 75});
      Check(Random(DType::kF32, {13, k}), w, ValueOf(PackWeights(context_, w)),
            {.depth_block = 512, .decode_once = 1, .transpose = -1});
    }
  }
}

}  // namespace
}  // namespace kiln
