// An operand that a call passes, but that nothing uses, is a mistake and must not be dropped.

#include "kiln/kiln_c.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class UnusedOperandTest : public TensorsTest {
 protected:
  const MutableView ones_ = Make(DType::kF32, {2, 2}, {1});
  const MutableView c_ = Make(DType::kF32, {2, 2}, {77});
};

TEST_F(UnusedOperandTest, IsRefusedByProductsGroupsAndConvolutions) {
  const Context& context = Context::Default();
  const MutableView image = Make(DType::kF32, {1, 1, 2, 2}, {1});
  const MutableView output = Make(DType::kF32, {1, 1, 2, 2}, {77});
  const TensorView bias = Make(DType::kF32, {2}, {1});
  const std::vector<TensorView> two = {bias, bias};
  const std::pair<Epilogue, const char*> cases[] = {
      {Epilogue(), "operands[0], but no step"},
      {Epilogue().Add(PerCall{1}), "operands[0], but no step"},
      {Epilogue().Add(PerCall{0}).Multiply(PerCall{0}), "operands[1], but no step"}};
  for (const auto& [epilogue, message] : cases) {
    const MatMulPlan plan =
        ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, ones_)), {.epilogue = epilogue}));
    EXPECT_THAT(plan.Run(ones_, c_, two), FailsWith(message));
    EXPECT_THAT(plan.WarmUp(ones_, c_, two), FailsWith(message));
    EXPECT_THAT(plan.ScratchBytes(ones_, c_, two), FailsWith(message));
    EXPECT_THAT(MatMulGroups({{&plan, ones_, c_, two}}), FailsWith(message));
    const ConvPlan conv =
        ValueOf(PlanConv(context, Make(DType::kF32, {2, 1, 1, 2}), {.epilogue = epilogue}));
    EXPECT_THAT(conv.Run(image, output, two), FailsWith(message));
  }
  EXPECT_TRUE(Holds(c_, {77}));
  EXPECT_TRUE(Holds(output, {77}));
}

TEST_F(UnusedOperandTest, AnEmptyViewHoldsAPlace) {
  const Context& context = Context::Default();
  const MatMulPlan plan = ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, ones_)),
                                             {.epilogue = Epilogue().Add(PerCall{1})}));
  ASSERT_THAT(plan.Run(ones_, c_, {TensorView(), ones_}), IsOk());
  EXPECT_TRUE(Holds(c_, {3}));
}

TEST_F(UnusedOperandTest, IsRefusedInC) {
  const kiln_input a = {c::FromView(ones_)};
  const kiln_view output = c::FromView(c_);
  const kiln_step step = {KILN_ADD, {{.per_call = 0}}};
  const kiln_matmul_options options = {sizeof options, &step, 1};
  kiln_weights* weights = nullptr;
  kiln_plan* plan = nullptr;
  ASSERT_EQ(kiln_pack(nullptr, &a.view, nullptr, &weights), KILN_OK);
  ASSERT_EQ(kiln_plan_matmul(nullptr, weights, &options, &plan), KILN_OK);
  const kiln_call call = {sizeof call, &a.view, 1};
  EXPECT_EQ(kiln_plan_run(plan, &a, &output, &call), KILN_INVALID_ARGUMENT);
  EXPECT_THAT(kiln_last_error(), testing::HasSubstr("per_call = 1"));
  const kiln_matmul_group group = {plan, a, output, &a.view, 1};
  EXPECT_EQ(kiln_matmul_groups(&group, 1, nullptr), KILN_INVALID_ARGUMENT);
  const kiln_input both = {.view = {.data = ones_.data()}, .weights = weights};
  EXPECT_EQ(kiln_matmul(nullptr, &a, &both, &output, nullptr, nullptr), KILN_INVALID_ARGUMENT);
  EXPECT_TRUE(Holds(c_, {77}));
  kiln_plan_destroy(plan);
  kiln_weights_destroy(weights);
}

}  // namespace
}  // namespace kiln
