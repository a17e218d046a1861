#include <deque>
#include <vector>

#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/serial_executor.h"

namespace kiln {
namespace {

// Experts of several types, whose rows lie one after another in one input and one output.
class GroupedMatMulTest : public TensorsTest {
 protected:
  static constexpr int64_t kN = 200;
  static constexpr int64_t kK = 256;

  void Route(const Context& context, const std::vector<int64_t>& counts) {
    constexpr std::array kTypes = {WeightType::kQ4_0, WeightType::kF32, WeightType::kQ8_0,
                                   WeightType::kBF16};
    int64_t rows = 0;
    for (const int64_t count : counts) rows += count;
    const MutableView a = Random(DType::kF32, {rows, kK});
    c_ = Make(DType::kF32, {rows, kN});
    const MutableView alone = Make(DType::kF32, {rows, kN});
    int64_t first = 0;
    for (const int64_t count : counts) {
      const auto part = [&](const MutableView& all) {
        return ValueOf(all.Sliced(0, {first, first + count}));
      };
      const PackedWeights w =
          ValueOf(PackWeights(context, Random(DType::kF32, {kK, kN}), {kTypes[plans_.size() % 4]}));
      const MatMulPlan& plan = plans_.emplace_back(
          ValueOf(PlanMatMul(context, w, {.epilogue = Epilogue().Silu().Multiply(PerCall{0})})));
      const TensorView& gate = gates_.emplace_back(Random(DType::kF32, {count, 1}));
      groups_.push_back({&plan, part(a), part(c_), {&gate, 1}});
      ASSERT_THAT(plan.Run(part(a), part(alone), {gate}), IsOk());
      first += count;
    }
    expected_ = Elements(alone);
  }

  std::deque<MatMulPlan> plans_;
  std::deque<TensorView> gates_;
  std::vector<MatMulGroup> groups_;
  MutableView c_;
  Values expected_;
};

const std::vector<int64_t> kCounts = {0, 3, 70, 0, 1, 9, 1, 0};

TEST_F(GroupedMatMulTest, GivesTheBitsOfSeparateRunsOnSeveralThreads) {
  Route(Context({.threads = 3}), kCounts);
  for (int round = 0; round < 20; ++round) {
    Assign(c_, {77});
    ASSERT_THAT(MatMulGroups(groups_), IsOk());
    ASSERT_TRUE(Holds(c_, expected_));
  }
}

TEST_F(GroupedMatMulTest, IsOneDispatchAndFitsTheScratchThatItAsksFor) {
  SerialExecutor executor;
  Route(Context({.executor = &executor}), kCounts);
  executor.dispatches = 0;
  std::vector<std::byte> scratch(ValueOf(MatMulGroupsScratchBytes(groups_)));
  EXPECT_THAT(MatMulGroups(groups_, {.scratch = {scratch.data(), scratch.size() - 1}}),
              FailsWith(absl::StrCat("needs ", scratch.size())));
  EXPECT_TRUE(Holds(c_, {77}));
  ASSERT_THAT(MatMulGroups(groups_, {.scratch = absl::MakeSpan(scratch)}), IsOk());
  EXPECT_TRUE(Holds(c_, expected_));
  EXPECT_EQ(executor.dispatches, 1);
}

TEST_F(GroupedMatMulTest, AHostsSharesEachDoAPartAndTogetherAll) {
  Route(Context({.threads = 1}), kCounts);
  for (const int shares : {1, 2, 7}) {
    std::vector<std::byte> scratch(ValueOf(MatMulGroupsScratchBytes(groups_, shares)));
    Assign(c_, {77});
    for (int share = 0; share < shares; ++share) {
      EXPECT_FALSE(Holds(c_, expected_));
      ASSERT_THAT(MatMulGroups(groups_, {share, shares, absl::MakeSpan(scratch)}), IsOk());
    }
    EXPECT_TRUE(Holds(c_, expected_)) << shares << " shares";
  }
  EXPECT_THAT(MatMulGroups(groups_, {2, 2}), FailsWith("no share 2 of 2"));
}

TEST_F(GroupedMatMulTest, NoGroupsAndNoRowsAreFine) {
  EXPECT_THAT(MatMulGroups({}), IsOk());
  Route(Context(), {0, 0});
  EXPECT_THAT(MatMulGroups(groups_), IsOk());
}

TEST_F(GroupedMatMulTest, AFaultInTheLastGroupIsNamedAndNothingIsWritten) {
  Route(Context(), {2, 2, 2});
  const auto with_last = [&](auto change) {
    std::vector<MatMulGroup> groups = groups_;
    change(groups.back());
    return MatMulGroups(groups);
  };
  EXPECT_THAT(with_last([](MatMulGroup& group) { group.plan = nullptr; }),
              FailsWith("group 2: it has no plan"));
  EXPECT_THAT(with_last([&](MatMulGroup& group) { group.a = Random(DType::kF32, {2, 5}); }),
              FailsWith("group 2: MatMul: A is 2x5"));
  EXPECT_THAT(with_last([&](MatMulGroup& group) { group.c = ValueOf(c_.Sliced(0, {1, 3})); }),
              FailsWith("group 2: the output shares elements with the output of group 0"));
  EXPECT_THAT(with_last([&](MatMulGroup& group) {
                group.a = View(reinterpret_cast<float*>(groups_[1].c.data()), 2, kK, 0);
              }),
              FailsWith("group 2: A shares elements with the output of group 1"));
  const TensorView gate = ValueOf(groups_[0].c.Sliced(1, {0, 1}));
  EXPECT_THAT(with_last([&](MatMulGroup& group) { group.operands = {&gate, 1}; }),
              FailsWith("group 2: an operand shares elements with the output of group 0"));
  const MatMulPlan foreign = ValueOf(PlanMatMul(Context(), plans_[0].weights()));
  EXPECT_THAT(with_last([&](MatMulGroup& group) { group.plan = &foreign; }),
              FailsWith("another context"));
  EXPECT_TRUE(Holds(c_, {77}));
}

TEST_F(GroupedMatMulTest, InterleavedOutputsDoNotOverlap) {
  Route(Context(), {2, 2});
  groups_[0].c = ValueOf(c_.Sliced(0, {0, 4}, 2));
  groups_[1].c = ValueOf(c_.Sliced(0, {1, 4}, 2));
  ASSERT_THAT(MatMulGroups(groups_), IsOk());
  EXPECT_TRUE(Holds(groups_[1].c, Values(expected_.begin() + 2 * kN, expected_.end())));
}

}  // namespace
}  // namespace kiln
