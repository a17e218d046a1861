#include <array>
#include <string>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class CAttentionTest : public TensorsTest {
 protected:
  const AttentionInputs inputs_ = {Random(DType::kF32, {4, 5, 32}), Random(DType::kF16, {2, 9, 32}),
                                   Random(DType::kBF16, {2, 9, 16}), Random(DType::kF32, {5, 7}),
                                   Make(DType::kI32, {7}, {8, 0, -1, 3, 4, 5, 2})};
  const TensorView by_head_ = Make(DType::kF32, {4}, {0.5, 0.25, 1, 2});
  const float scale_ = 0.25;
  const MutableView output_ = Make(DType::kF32, {4, 5, 16});

  kiln_attention_inputs c_inputs_ = {c::FromView(inputs_.q), c::FromView(inputs_.k),
                                     c::FromView(inputs_.v), c::FromView(inputs_.mask),
                                     c::FromView(inputs_.key_rows)};
  kiln_attention_options options_ = {.size = sizeof options_,
                                     .scale = &scale_,
                                     .causal = 1,
                                     .window = 4,
                                     .soft_cap = 3,
                                     .alibi_slopes = c::FromView(by_head_),
                                     .sinks = c::FromView(by_head_)};
  const kiln_view c_output_ = c::FromView(output_);

  Values Expected() {
    const MutableView expected = Make(DType::kF32, {4, 5, 16});
    EXPECT_THAT(Attention(Context::Default(), inputs_, expected,
                          {.scale = scale_,
                           .causal = true,
                           .window = 4,
                           .soft_cap = 3,
                           .alibi_slopes = by_head_,
                           .sinks = by_head_}),
                IsOk());
    return Elements(expected);
  }
};

TEST_F(CAttentionTest, ACallGivesWhatTheCxxOneDoes) {
  ASSERT_EQ(kiln_attention(nullptr, &c_inputs_, &c_output_, &options_, nullptr), KILN_OK);
  EXPECT_TRUE(Holds(output_, Expected()));
}

TEST_F(CAttentionTest, APlanRunsInSharesWithTheHostsScratch) {
  kiln_attention_plan* plan = nullptr;
  ASSERT_EQ(kiln_plan_attention(nullptr, &options_, &plan), KILN_OK);
  kiln_call call = {.size = sizeof call, .shares = 3};
  size_t one_shot_bytes = 0;
  ASSERT_EQ(kiln_attention_scratch_bytes(nullptr, &c_inputs_, &c_output_, &options_, &call,
                                         &one_shot_bytes),
            KILN_OK);
  ASSERT_EQ(
      kiln_attention_plan_scratch_bytes(plan, &c_inputs_, &c_output_, &call, &call.scratch_bytes),
      KILN_OK);
  EXPECT_EQ(call.scratch_bytes, one_shot_bytes);
  std::vector<char> scratch(call.scratch_bytes);
  call.scratch = scratch.data();
  EXPECT_EQ(kiln_attention_plan_warm_up(plan, &c_inputs_, &c_output_, &call), KILN_OK);
  for (; call.share < call.shares; ++call.share)
    EXPECT_EQ(kiln_attention_plan_run(plan, &c_inputs_, &c_output_, &call), KILN_OK);
  EXPECT_TRUE(Holds(output_, Expected()));
  std::array<char, 1024> text = {};
  EXPECT_EQ(kiln_attention_plan_describe(plan, &c_inputs_, &c_output_, text.data(), text.size()),
            KILN_OK);
  EXPECT_THAT(text.data(), testing::HasSubstr("4 heads over 2, 5 queries, 7 keys"));
  kiln_attention_plan_destroy(plan);
}

TEST_F(CAttentionTest, MistakesAreNamed) {
  const auto complaint = [&] {
    EXPECT_EQ(kiln_attention(nullptr, &c_inputs_, &c_output_, &options_, nullptr),
              KILN_INVALID_ARGUMENT);
    return std::string(kiln_last_error());
  };
  c_inputs_.mask.rank = 0;
  EXPECT_THAT(complaint(), testing::HasSubstr("the mask has data but a rank of 0"));
  options_.k_type = "q3_9";
  EXPECT_THAT(complaint(), testing::HasSubstr("q3_9"));
  EXPECT_EQ(kiln_attention(nullptr, nullptr, &c_output_, nullptr, nullptr), KILN_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace kiln
