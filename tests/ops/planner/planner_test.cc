// The planner is a pure function, so these run on made-up CPUs, whatever the host.

#include "kiln/ops/planner/planner.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "kiln/ops/gemm/prepared_gemm.h"

namespace kiln {
namespace {

CpuFacts MadeUpCpu(Isa isa, int64_t l1_kib, int64_t l2_kib,
                   Microarchitecture core = Microarchitecture::kGeneric) {
  CpuFacts cpu = {.l1_bytes = l1_kib << 10,
                  .l2_bytes = l2_kib << 10,
                  .l3_bytes = 16 << 20,
                  .microarchitecture = core};
  for (const Isa part : kAllIsas) {
    if (Includes(isa, part)) cpu.isas.Add(part);
  }
  return cpu;
}

CpuFacts Desktop() { return MadeUpCpu(Isa::kAvx2, 32, 512); }
CpuFacts Server() { return MadeUpCpu(Isa::kAvx512Vnni, 48, 2048); }
CpuFacts Zen5() { return MadeUpCpu(Isa::kAvx512Bf16, 48, 1024, Microarchitecture::kZen5); }
CpuFacts IceLake() { return MadeUpCpu(Isa::kAvx512Vnni, 48, 1280, Microarchitecture::kIntel); }
CpuFacts Phone() { return MadeUpCpu(Isa::kDotprod, 32, 128); }
CpuFacts AmxServer() { return MadeUpCpu(Isa::kAmx, 48, 2048); }

// Row-major matrices.
Problem PlainProblem(int64_t m, int64_t n, int64_t k) {
  Problem problem = {.lhs = {.lines = m, .line_stride = k, .depth_stride = 1},
                     .rhs = {.lines = n, .line_stride = 1, .depth_stride = n},
                     .depth = k};
  problem.epilogue.matrices[0] = {.rows = MatrixShape::Spacing::kStrided,
                                  .columns = MatrixShape::Spacing::kAdjacent};
  return problem;
}

Problem PackedProblem(int64_t m, int64_t n, int64_t k, DType weights = DType::kF32) {
  Problem problem = PlainProblem(m, n, k);
  if (!IsFloat(weights)) problem.kind = ProductKind::kInt8;
  if (!IsFloat(weights)) problem.lhs.dtype = DType::kU8;
  const PanelFormat format =
      IsFloat(weights) ? FormatOfFloatWeights(weights) : FormatOfWeights(problem.kind, weights);
  problem.rhs = {.form = OperandForm::kPanels,
                 .dtype = weights,
                 .panels = OperandShape::Panels::Of(format),
                 .lines = n};
  return problem;
}

Problem QuantizedProblem(int64_t m, int64_t n, int64_t k, WeightType type = WeightType::kQ4_0) {
  Problem problem = PlainProblem(m, n, k);
  problem.rhs = {
      .form = OperandForm::kQuantizedWeights, .quant = QuantLayoutOf({type}), .lines = n};
  problem.kind = KindOfQuantized(problem.rhs.quant);
  return problem;
}

Schedule PlanOn(const CpuFacts& cpu, const Problem& problem, Workers workers = 1,
                const Tuning& tuning = {}) {
  return ChooseSchedule(problem, SelectFamily(problem.kind, cpu.isas), cpu, workers, tuning);
}

// The most outputs that a task has.
int64_t LargestRegion(const Problem& problem, const Schedule& schedule) {
  PreparedGemm gemm;
  gemm.Prepare(problem, schedule);
  int64_t most = 0;
  int64_t total = 0;
  for (int task = 0; task < schedule.division.tasks; ++task) {
    const TaskBlocks blocks = gemm.BlocksOf(task);
    int64_t outputs = 0;
    for (int64_t i = 0; i < blocks.size(); ++i)
      outputs += blocks[i].rows.empty() ? 0 : blocks[i].rows.size() * blocks[i].cols.size();
    most = std::max(most, outputs);
    total += outputs;
  }
  EXPECT_EQ(total, problem.batch * problem.lhs.lines * problem.rhs.lines);
  return most;
}

TEST(PlannerTest, RowsWholePagesApartShortenTheTileUnlessTheWeightsAreConverted) {
  EXPECT_EQ(PlanOn(Desktop(), PackedProblem(128, 4096, 4096)).tile.rows, 3);
  EXPECT_EQ(PlanOn(Desktop(), PackedProblem(128, 4096, 4096, DType::kF16)).tile.rows, 6);
}

TEST(PlannerTest, ThreadsDoNotShareTheRowsOfAShallowProduct) {
  const Schedule schedule = PlanOn(Desktop(), PackedProblem(475, 192, 11), 2);
  EXPECT_EQ(schedule.division.tasks, 2);
  EXPECT_EQ(schedule.block_cols, 192);
}

TEST(PlannerTest, ThreadsDivideTheWeightsOfAFewRows) {
  const Schedule schedule = PlanOn(Desktop(), PackedProblem(12, 4096, 4096), 2);
  EXPECT_EQ(schedule.block_rows, 12);
  EXPECT_EQ(schedule.division.bands, 1);
}

TEST(PlannerTest, AnyNumberOfSharesHaveNearlyEvenRegions) {
  for (const CpuFacts& cpu : {Desktop(), Server(), Zen5(), Phone()}) {
    for (const int64_t m : {1, 4, 48, 512}) {
      Problem problem = QuantizedProblem(m, m == 1 ? 512 : 2048, 2048);
      problem.lhs.form = OperandForm::kQuantizedRows;
      for (int shares = 2; shares <= 64; ++shares) {
        const Schedule s = PlanOn(cpu, problem, {shares, /*as_shares=*/true});
        const int64_t rows = std::min<int64_t>(m, 8);
        const int64_t tiles = m / rows * problem.rhs.lines / kPanelWidth;
        EXPECT_LE(LargestRegion(problem, s), CeilDiv(tiles, shares) * rows * kPanelWidth * 3 / 2)
            << s.Describe(problem);
      }
    }
  }
}

TEST(PlannerTest, AThreadsRegionHasBlocksForOthersToTake) {
  for (const Problem& problem : {QuantizedProblem(1, 8192, 2048), QuantizedProblem(128, 2048, 2048),
                                 PackedProblem(128, 768, 768), PlainProblem(512, 1024, 1024)}) {
    PreparedGemm gemm;
    gemm.Prepare(problem, PlanOn(Zen5(), problem, 2));
    EXPECT_GE(gemm.BlocksOf(1).size(), 4) << gemm.schedule().Describe(problem);
  }
}

TEST(PlannerTest, ThreadsQuantiseManyRowsTogetherButSharesCannot) {
  EXPECT_TRUE(PlanOn(Server(), QuantizedProblem(64, 4096, 4096), 32).shared_lhs);
  EXPECT_FALSE(PlanOn(Server(), QuantizedProblem(1, 4096, 4096), 32).shared_lhs);
  EXPECT_FALSE(
      PlanOn(Server(), QuantizedProblem(64, 4096, 4096), {32, /*as_shares=*/true}).shared_lhs);
}

TEST(PlannerTest, ASmallProductWakesNoThread) {
  EXPECT_EQ(PlanOn(Server(), PackedProblem(16, 16, 16), 64).division.tasks, 1);
  EXPECT_EQ(PlanOn(Server(), PackedProblem(512, 4096, 4096), 64).division.tasks, 64);
}

TEST(PlannerTest, OneRowStreamsAsItsCoreLikes) {
  const Problem problem = QuantizedProblem(1, 4096, 4096);
  EXPECT_EQ(PlanOn(Server(), problem).tile.panels(), 4);
  EXPECT_LT(PlanOn(Server(), problem).prefetch_distance, PlanOn(Zen5(), problem).prefetch_distance);
  EXPECT_LT(PlanOn(Zen5(), problem).tile.panels(), 4);
  EXPECT_EQ(PlanOn(IceLake(), problem).prefetch_distance, 0);
  EXPECT_GT(PlanOn(IceLake(), problem).tile.prefetch_lines, 0);
  EXPECT_GT(PlanOn(IceLake(), problem, 32).prefetch_distance, 0);
  EXPECT_GT(PlanOn(IceLake(), PackedProblem(1, 4096, 4096)).prefetch_distance, 0);
}

TEST(PlannerTest, AnExpertsSmallMatrixIsPrefetched) {
  const Problem problem = QuantizedProblem(1, 512, 1024, WeightType::kQ4_K);
  for (const CpuFacts& cpu : {Server(), Zen5()})
    EXPECT_GT(PlanOn(cpu, problem).tile.prefetch_lines, 0);
}

TEST(PlannerTest, AFewRowsPrefetchOnlyWeightsThatOutgrowTheCache) {
  const Problem problem = PackedProblem(8, 256, 256);
  EXPECT_EQ(PlanOn(Server(), problem).tile.prefetch_lines, 0);
  EXPECT_GT(PlanOn(Phone(), problem).tile.prefetch_lines, 0);
}

TEST(PlannerTest, ASmallImagesWeightsArePrefetchedThoughTheyWouldFitTheCache) {
  EXPECT_GT(PlanOn(Server(), PackedProblem(196, 96, 576)).tile.prefetch_lines, 0);
  EXPECT_EQ(PlanOn(Server(), PackedProblem(196, 64, 64)).tile.prefetch_lines, 0);
}

TEST(PlannerTest, ChunksLookAheadAtWhatIsLargeIfTheWeightsAreSmall) {
  const auto widths = [](int64_t m, int64_t n, int64_t k) {
    Problem problem = PackedProblem(m, n, k);
    problem.epilogue.matrix_count = 1;
    const Schedule s = PlanOn(IceLake(), problem);
    EXPECT_EQ(s.tile.lookahead_lines[0] > 0, s.looks_ahead());
    return std::array{s.lookaheads[0].row_bytes / 4, s.lookaheads[1].row_bytes / 4};
  };
  using Widths = std::array<int64_t, 2>;
  EXPECT_EQ(widths(3136, 128, 256), (Widths{256, 128}));
  EXPECT_EQ(widths(3136, 256, 32), (Widths{256, 0}));
  EXPECT_EQ(widths(196, 128, 256), (Widths{0, 0}));
  EXPECT_EQ(widths(3136, 1024, 256), (Widths{0, 0}));
}

TEST(PlannerTest, CacheBlocksFitEachCpusL2) {
  for (const CpuFacts& cpu : {Desktop(), Server(), Zen5(), Phone()}) {
    const Schedule s = PlanOn(cpu, PackedProblem(3000, 3000, 3000));
    const int64_t bytes = 4 * s.depth_block * (s.chunk_rows + 2 * s.tile.cols);
    EXPECT_LE(bytes, cpu.l2_bytes);
    EXPECT_GE(bytes, cpu.l2_bytes / 4);
  }
}

TEST(PlannerTest, APlainRhsIsPackedOnlyIfManyRowsReadIt) {
  EXPECT_EQ(PlanOn(Desktop(), PlainProblem(2, 2048, 2048)).rhs, Access::kStrided);
  EXPECT_EQ(PlanOn(Desktop(), PlainProblem(200, 64, 64)).rhs, Access::kStrided);
  EXPECT_EQ(PlanOn(Desktop(), PlainProblem(200, 2048, 2048)).rhs, Access::kPacking);
}

TEST(PlannerTest, AMatrixTimesAVectorRunsTransposed) {
  const Schedule schedule = PlanOn(Server(), PlainProblem(4000, 1, 500));
  EXPECT_TRUE(schedule.transposed);
  EXPECT_EQ(schedule.tile.b_layout, TileKey::BLayout::kColumns);
}

TEST(PlannerTest, NibblesAreDecodedOnceOnlyWhereThatIsCheaper) {
  using enum TileKey::Decoding;
  EXPECT_EQ(PlanOn(Desktop(), QuantizedProblem(256, 4096, 4096)).tile.decoding, kFromScratch);
  EXPECT_EQ(PlanOn(Desktop(), QuantizedProblem(4, 4096, 4096)).tile.decoding, kEveryTile);
  EXPECT_EQ(PlanOn(Server(), QuantizedProblem(256, 4096, 4096)).tile.decoding, kEveryTile);
}

TEST(PlannerTest, HalfPrecisionWeightsAreWidenedOnceWhereThatTakesTheProductsPorts) {
  using enum TileKey::Decoding;
  EXPECT_EQ(PlanOn(Server(), PackedProblem(128, 4096, 4096, DType::kF16)).tile.decoding,
            kFromScratch);
  EXPECT_EQ(PlanOn(Server(), PackedProblem(16, 4096, 4096, DType::kF16)).tile.decoding, kEveryTile);
  EXPECT_EQ(PlanOn(Zen5(), PackedProblem(128, 4096, 4096, DType::kF16)).tile.decoding, kEveryTile);
}

TEST(PlannerTest, Bf16OfARaggedDepthLeavesTheMatrixUnitForVectors) {
  const auto family_for = [](int64_t k) {
    Problem problem = PackedProblem(64, 64, k, DType::kBF16);
    problem.kind = ProductKind::kFastBF16;
    return std::string(PlanOn(AmxServer(), problem).tile.kernel_family().name);
  };
  EXPECT_EQ(family_for(64), "bf16-amx");
  EXPECT_EQ(family_for(66), "bf16-avx512");
}

TEST(PlannerTest, AnyTuningOnAnyCpuGivesAScheduleThatTheLoopNestCanRun) {
  std::mt19937 random(1);
  const auto up_to = [&](double most) {
    return static_cast<int>(std::pow(most, static_cast<double>(random()) / 0x1p32));
  };
  const auto setting = [&](double most) { return random() % 4 == 0 ? up_to(most) - 2 : 0; };
  const std::array cpus = {Desktop(),
                           Server(),
                           Zen5(),
                           IceLake(),
                           Phone(),
                           AmxServer(),
                           MadeUpCpu(Isa::kPortable, 4, 4)};
  for (int i = 0; i < 3000; ++i) {
    const int64_t m = up_to(5000), n = up_to(5000), k = up_to(30000);
    const std::array problems = {PlainProblem(m, n, k), PackedProblem(m, n, k, DType::kBF16),
                                 PackedProblem(m, n, k, DType::kI8), QuantizedProblem(m, n, k),
                                 QuantizedProblem(m, n, RoundUp(k, 256), WeightType::kQ6_K)};
    Problem problem = problems[i % problems.size()];
    if (m * n < 100000) problem.batch = up_to(20);
    const int threads = up_to(200);
    const Tuning tuning = {setting(64),    setting(16),   setting(64),   setting(9999),
                           setting(99999), setting(9999), setting(9999), setting(9999),
                           setting(4),     setting(4),    setting(4),    setting(999)};
    const Schedule s = PlanOn(cpus[i % cpus.size()], problem, threads, tuning);
    SCOPED_TRACE(s.Describe(problem));
    ASSERT_GE(s.tile.rows, 1);
    ASSERT_LE(s.tile.rows, s.tile.kernel_family().max_rows[s.tile.panels() - 1]);
    ASSERT_EQ(s.block_cols % (s.tile.panels() * kPanelWidth), 0);
    ASSERT_EQ(s.chunk_rows % s.tile.rows, 0);
    ASSERT_TRUE(s.depth_block % kRunDepth == 0 || s.tile.suspends);
    ASSERT_GE(s.division.tasks, 1);
    ASSERT_LE(s.division.tasks, threads);
    ASSERT_GT(LargestRegion(problem, s), 0);
  }
}

TEST(PlannerTest, MatrixInstructionsTakeOnlyTheBlockProductsThatGain) {
  const auto family = [](const CpuFacts& cpu, int64_t m, WeightType type) {
    return PlanOn(cpu, QuantizedProblem(m, 4096, 4096, type)).tile.kernel_family().name;
  };
  const CpuFacts graviton = MadeUpCpu(Isa::kI8mm, 64, 1024);
  EXPECT_STREQ(family(AmxServer(), 128, WeightType::kQ4_0), "narrow-amx");
  EXPECT_STREQ(family(AmxServer(), 128, WeightType::kQ8_0), "byte-amx");
  EXPECT_STREQ(family(AmxServer(), 128, WeightType::kQ6_K), "narrow-avx512vnni");
  EXPECT_STREQ(family(AmxServer(), 1, WeightType::kQ4_0), "narrow-avx512vnni");
  EXPECT_STREQ(family(graviton, 128, WeightType::kQ6_K), "narrow-i8mm");
  EXPECT_STREQ(family(graviton, 1, WeightType::kQ4_0), "narrow-dotprod");
}

TEST(PlannerTest, AmxRowsHoldTheirDepthAndTheBlocksReadAhead) {
  int shared = 0;
  for (const int64_t k : {32, 544, 4096, 4128, 16384, 16416, 100000}) {
    for (const int threads : {1, 32}) {
      const Schedule s = PlanOn(AmxServer(), QuantizedProblem(32, 4096, k, WeightType::kQ5_1),
                                threads, {.depth_block = 1 << 20});
      const int64_t depth = s.shared_lhs ? k : std::min(k, s.depth_block);
      EXPECT_GE(s.tile.a_row_bytes, s.tile.BytesOfA(depth + int64_t{kBlocksAhead} * 32)) << k;
      shared += s.shared_lhs ? 1 : 0;
    }
  }
  EXPECT_GT(shared, 0);
}

}  // namespace
}  // namespace kiln
