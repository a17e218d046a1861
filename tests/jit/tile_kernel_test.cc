#include <algorithm>
#include <deque>
#include <string>

#include "kiln/jit/tile_generator.h"
#include "kiln/ops/seeded_problem.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/isas.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

// Each operand touches a guard page, at one end or the other.
void RunGuardedProblems(ProductKind kind, const Context& context, int count, int64_t max_work) {
  std::deque<GuardedBuffer> memory;
  int problem = 0;
  SeededValues random(/*seed=*/max_work, [&](int64_t bytes) {
    return memory
        .emplace_back(
            bytes, problem % 3 == 0 ? GuardedBuffer::Guard::kBefore : GuardedBuffer::Guard::kAfter)
        .data();
  });
  for (; problem < count; ++problem) {
    ASSERT_THAT((SeededProblem{kind, max_work}.Run(random, context).status), IsOk())
        << "problem " << problem;
    memory.clear();
  }
  EXPECT_EQ(context.cache_stats().failures, 0);
}

std::string FamilyName(const testing::TestParamInfo<const KernelFamily*>& row) {
  std::string name = row.param->name;
  std::ranges::replace(name, '-', '_');
  return name;
}

class TileKernelTest : public testing::TestWithParam<const KernelFamily*> {};
INSTANTIATE_TEST_SUITE_P(Families, TileKernelTest, testing::ValuesIn(RunnableFamilies()),
                         FamilyName);

TEST_P(TileKernelTest, MatchesTheReferenceAndStaysInBounds) {
  const Context context({.threads = 1, .isa = GetParam()->isa});
  ASSERT_EQ(&context.engine().Family(GetParam()->kind), GetParam());
  RunGuardedProblems(GetParam()->kind, context, 80, 40000);
  EXPECT_EQ(context.cache_stats().misses > 0, GetParam()->isa != Isa::kPortable);
}

TEST_P(TileKernelTest, GeneralKernelsGiveTheSameBitsPastTheBudget) {
  RunGuardedProblems(GetParam()->kind,
                     Context({.threads = 1, .isa = GetParam()->isa, .code_budget_bytes = 0}), 30,
                     30000);
}

using TileKernelNativeTest = TileKernelTest;
INSTANTIATE_TEST_SUITE_P(Families, TileKernelNativeTest, testing::ValuesIn(RunnableFamilies()),
                         FamilyName);

TEST_P(TileKernelNativeTest, ManySmallProblemsMatchTheReference) {
  RunGuardedProblems(GetParam()->kind, Context({.threads = 1, .isa = GetParam()->isa}), 1500,
                     100000);
}

TEST_P(TileKernelNativeTest, ProblemsOfSeveralBlocksMatchTheReferenceOnThreeThreads) {
  RunGuardedProblems(GetParam()->kind, Context({.threads = 3, .isa = GetParam()->isa}), 150,
                     60000000);
}

// Generating needs no such CPU, so this covers every row of the table on any host.
TEST(TileGeneratorNativeTest, EveryTileInTheTableFitsItsRegistersWithTheHungriestEpilogues) {
  for (const KernelFamily& family : KernelFamilies()) {
    for (int panels = 1; panels <= kMaxTilePanels && family.recipe != Recipe::kCompiledIn;
         ++panels) {
      if (family.max_rows[panels - 1] == 0) continue;
      TileKey key = {.family = IndexOf(family),
                     .rows = family.max_rows[panels - 1],
                     .cols = static_cast<uint8_t>(panels * kPanelWidth - 1),
                     .segmented = true,
                     .gathered = family.is_float(),
                     .b_padded = !family.is_float(),
                     .prefetch_lines = 1,
                     .a_step_bytes = static_cast<int16_t>(family.a_step_bytes()),
                     .b_step_bytes = kPanelStepBytes};
      EpilogueKey& epilogue = key.epilogue;
      epilogue.matrices.fill(
          {DType::kI16, MatrixShape::Spacing::kStrided, MatrixShape::Spacing::kStrided});
      epilogue.matrices[0].dtype = DType::kBF16;
      epilogue.matrix_count = 1;
      const auto add = [&](EpilogueOp op, uint8_t operands) {
        epilogue.steps[epilogue.step_count++] = {op, operands};
        epilogue.matrix_count += operands;
      };
      if (!family.is_float()) {
        add(EpilogueOp::kShiftLeft, 1);
        add(EpilogueOp::kRoundingShift, 1);
        add(EpilogueOp::kMultiplyFixedPoint, 1);
        add(EpilogueOp::kMultiplyShift, 2);
        add(EpilogueOp::kToFloat, 0);
      }
      add(EpilogueOp::kAddProduct, 2);
      add(EpilogueOp::kGelu, 0);
      add(EpilogueOp::kTanh, 0);
      EXPECT_THAT(GenerateTile(key).status(), IsOk()) << key.ToString();
    }
  }
}

TEST(TileGeneratorTest, RunningOutOfRegistersIsAnError) {
  IsaSet avx2;
  avx2.Add(Isa::kAvx2);
  const TileKey key = {
      .family = IndexOf(SelectFamily(ProductKind::kF32, avx2)), .rows = 8, .cols = 16, .steps = 4};
  EXPECT_THAT(GenerateTile(key).status(), FailsWith("out of registers"));
}

}  // namespace
}  // namespace kiln
