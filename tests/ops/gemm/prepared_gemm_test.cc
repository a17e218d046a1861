#include "kiln/ops/gemm/prepared_gemm.h"

#include "kiln/bench/check/reference.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/ops/planner/planner.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

using PreparedGemmTest = IsaTest;
KILN_ON_EACH_BACK_END(PreparedGemmTest);

// As attention does: each head runs two products in one task, which take turns in one scratch.
TEST_P(PreparedGemmTest, ProductsThatArePreparedOnceComposeInTheCallersScratch) {
  Engine& engine = EngineOf(context_);
  std::array<PreparedGemm, 2> gemms;
  GuardedBuffer scratch(1 << 20, GuardedBuffer::Guard::kAfter);
  const auto multiply = [&](PreparedGemm& gemm, const Input& a, const Input& w,
                            const MutableView& c) {
    GemmCall call("test", ProductKind::kF32, c, /*column_axis=*/1);
    call.lhs = GemmOperandOf(a, /*is_weights=*/false);
    call.rhs = GemmOperandOf(w, /*is_weights=*/true);
    call.axis(0).strides[GemmCall::kLhs] = call.lhs.line_stride;
    ASSERT_THAT(call.Finish({}), IsOk());
    if (gemm.BlocksOf(0).size() == 0) {
      gemm.Prepare(call.problem(),
                   ChooseSchedule(call.problem(), engine.Family(call.kind), HostCpu(),
                                  /*workers=*/1, {.block_cols = 32}));
    }
    gemm.Orient(call);
    const FpModeGuard guard(/*flush_denormals=*/false);
    std::byte* const own = scratch.data() + (1 << 20) - gemm.scratch().bytes;
    ASSERT_THAT(gemm.Run(call, /*task=*/0, engine.cache(), own), IsOk());
  };
  for (int head = 0; head < 3; ++head) {
    const TensorView q = Random(DType::kF32, {21, 40});
    const TensorView keys = Random(DType::kF16, {300, 40}).Transposed();
    const TensorView values = Random(DType::kF16, {300, 24});
    const MutableView scores = Make(DType::kF32, {21, 300});
    const MutableView result = Make(DType::kF32, {21, 24});
    multiply(gemms[0], q, keys, scores);
    multiply(gemms[1], scores, values, result);

    const MutableView expected = Make(DType::kF32, {21, 24});
    ReferenceMatMul(q, keys, scores, {});
    ReferenceMatMul(scores, values, expected, {});
    EXPECT_TRUE(Holds(result, Elements(expected))) << "head " << head;
  }
  EXPECT_GT(gemms[0].BlocksOf(0).size(), 1);
}

}  // namespace
}  // namespace kiln
