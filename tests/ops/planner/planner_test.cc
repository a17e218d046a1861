#include "kiln/ops/planner/planner.h"

#include <gtest/gtest.h>

namespace kiln {
namespace {

// A row-major A times prepacked weights, on AVX2 whatever the host.
Schedule PlanPacked(int64_t m, int64_t n, int64_t k, DType weights, int threads) {
  Problem problem = {.left = {.lines = m, .line_stride = k, .depth_stride = 1},
                     .right = {.kind = InputKind::kPacked,
                               .dtype = weights,
                               .panels = {.dtype = weights,
                                          .width = kPanelWidth,
                                          .depth_group = 1,
                                          .depth_multiple = 1},
                               .lines = n},
                     .depth = k};
  const CpuFacts cpu = {.l1_bytes = 32 << 10, .l2_bytes = 512 << 10, .l3_bytes = 16 << 20};
  IsaSet isas;
  isas.Add(Isa::kAvx2);
  return Plan(problem, SelectFamily(ProductKind::kF32, isas), cpu, threads);
}

TEST(PlannerTest, RowsWholePagesApartShortenTheTileUnlessTheWeightsAreConverted) {
  EXPECT_EQ(PlanPacked(128, 4096, 4096, DType::kF32, 1).tile.rows, 3);
  EXPECT_EQ(PlanPacked(128, 4096, 4096, DType::kF16, 1).tile.rows, 6);
}

TEST(PlannerTest, ThreadsDoNotShareTheRowsOfAShallowProduct) {
  const Schedule schedule = PlanPacked(475, 192, 11, DType::kF32, 2);
  EXPECT_EQ(schedule.tasks, 2);
  EXPECT_EQ(schedule.block_cols, 192);
}

TEST(PlannerTest, ThreadsDivideTheWeightsOfAFewRows) {
  const Schedule schedule = PlanPacked(12, 4096, 4096, DType::kF32, 2);
  EXPECT_EQ(schedule.block_rows, 12);
  EXPECT_EQ(schedule.block_cols, 2048);
}

}  // namespace
}  // namespace kiln
