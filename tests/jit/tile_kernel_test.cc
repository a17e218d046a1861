#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/core/platform/code/executable_memory.h"
#include "kiln/jit/tile/tile_generator.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/tests/support/block_formats.h"
#include "kiln/tests/support/guarded_buffer.h"
#include "kiln/tests/support/isas.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

// Each operand touches a guard page, at one end or the other.
void RunGuardedProblems(ProductKind kind, const Context& context, int count, int64_t max_work,
                        bool seven_bit = false) {
  std::deque<GuardedBuffer> memory;
  const KernelFamily& family = EngineOf(context).Family(kind);
  SeededProblem drawn = {kind, max_work, seven_bit};
  // A family with matrix instructions leaves fewer rows to a lesser one.
  while (&family.ForBlocks(QuantLayout(), drawn.least_rows) != &family) ++drawn.least_rows;
  drawn.max_work /= drawn.least_rows > 1 ? 4 : 1;
  int problem = 0;
  SeededValues random(/*seed=*/max_work, [&](int64_t bytes) {
    return memory
        .emplace_back(
            bytes, problem % 3 == 0 ? GuardedBuffer::Guard::kBefore : GuardedBuffer::Guard::kAfter)
        .data();
  });
  for (; problem < count; ++problem) {
    ASSERT_THAT(drawn.Run(random, context).status, IsOk()) << "problem " << problem;
    memory.clear();
  }
  EXPECT_EQ(context.cache_stats().failures, 0);
}

// Compiled-in code then serves the keys and layouts of the ISA's own families.
void RunWithTheReserveSpent(ProductKind kind, Isa isa) {
  const Context context({.threads = 1, .isa = isa});
  KernelCache* cache = &EngineOf(context).cache();
  std::destroy_at(cache);
  std::construct_at(cache, isa, -KernelCache::kReserveBytes);
  RunGuardedProblems(kind, context, 20, 30000);
  EXPECT_EQ(context.cache_stats().kernels, 0);
}

// It ends in the ISA, by which tests/emulation/run.py picks a CPU's tests.
std::string FamilyName(const testing::TestParamInfo<const KernelFamily*>& row) {
  const std::string name = row.param->name;
  return name.substr(0, name.find('-')) + "_" + IsaName(row.param->isa);
}

class TileKernelTest : public testing::TestWithParam<const KernelFamily*> {};
INSTANTIATE_TEST_SUITE_P(Families, TileKernelTest, testing::ValuesIn(RunnableFamilies()),
                         FamilyName);

TEST_P(TileKernelTest, MatchesTheReferenceAndStaysInBounds) {
  const Context context({.threads = 1, .isa = GetParam()->isa});
  ASSERT_EQ(&EngineOf(context).Family(GetParam()->kind), GetParam());
  RunGuardedProblems(GetParam()->kind, context, 60, 40000);
  EXPECT_EQ(context.cache_stats().kernels > 0, GetParam()->isa != Isa::kPortable);
}

TEST_P(TileKernelTest, KernelsForAnyDepthGiveTheSameBitsNearTheBudget) {
  if (GetParam()->isa == Isa::kPortable) GTEST_SKIP() << "the portable ISA generates nothing";
  constexpr int64_t kBudget = 512 << 10;
  const Context context({.threads = 1, .isa = GetParam()->isa, .code_budget_bytes = kBudget});
  for (int shift = 0; context.cache_stats().code_bytes < kBudget * 3 / 4; ++shift) {
    const PackKey key = {.shift = shift,
                         .width = 16,
                         .cell_width = 16,
                         .lines = 16,
                         .stored = DType::kI16,
                         .source = DType::kU8};
    ASSERT_NE(EngineOf(context).cache().FindPacker(key), nullptr);
  }
  // The perf map names each kernel that a call generates, which it does only in order to run it.
  const std::string perf_map = absl::StrCat("/tmp/perf-", getpid(), ".map");
  unlink(perf_map.c_str());
  setenv("KILN_PERF_MAP", "1", 1);
  RunGuardedProblems(GetParam()->kind, context, 15, 20000);
  unsetenv("KILN_PERF_MAP");
  std::ifstream names(perf_map);
  unlink(perf_map.c_str());
  int with_epilogues = 0;
  for (std::string name; std::getline(names, name);) {
    if (!absl::StrContains(name, GetParam()->name)) continue;
    EXPECT_THAT(name, testing::HasSubstr(" k=any"));
    with_epilogues += absl::StrContains(name, " -> ") ? 1 : 0;
  }
  EXPECT_GE(with_epilogues, 5);
}

TEST_P(TileKernelTest, GeneralKernelsGiveTheSameBitsPastTheBudget) {
  RunGuardedProblems(GetParam()->kind,
                     Context({.threads = 1, .isa = GetParam()->isa, .code_budget_bytes = 0}), 15,
                     30000);
}

TEST_P(TileKernelTest, CompiledInCodeGivesTheSameBitsPastTheReserve) {
  RunWithTheReserveSpent(GetParam()->kind, GetParam()->isa);
}

// All that emulated AMX can run of int8 products, since it takes every byte as unsigned.
TEST(SevenBitTest, AmxMatchesTheReferenceAndStaysInBounds) {
  if (!EngineOf(Context::Default()).isa().usable.Has(Isa::kAmx))
    GTEST_SKIP() << "this CPU lacks AMX; ./dev test-emulated amx runs it";
  const Context context({.threads = 1, .isa = Isa::kAmx});
  ASSERT_EQ(EngineOf(context).Family(ProductKind::kInt8).isa, Isa::kAmx);
  RunGuardedProblems(ProductKind::kInt8, context, 60, 40000, /*seven_bit=*/true);
  RunGuardedProblems(ProductKind::kInt8, context, 12, 1000000, /*seven_bit=*/true);
  RunGuardedProblems(ProductKind::kInt8,
                     Context({.threads = 1, .isa = Isa::kAmx, .code_budget_bytes = 0}), 15, 30000,
                     /*seven_bit=*/true);
  RunGuardedProblems(ProductKind::kFastBF16, context, 40, 100000);
  RunWithTheReserveSpent(ProductKind::kInt8, Isa::kAmx);
  RunWithTheReserveSpent(ProductKind::kFastBF16, Isa::kAmx);
}

#if defined(__x86_64__)
// ggml configures the tiles once for each thread, and relies on that ever after.
TEST(SevenBitTest, AmxLeavesTheHostsTileConfigurationAsItWas) {
  if (!EngineOf(Context::Default()).isa().usable.Has(Isa::kAmx))
    GTEST_SKIP() << "this CPU lacks AMX; ./dev test-emulated amx runs it";
  const Context context({.threads = 1, .isa = Isa::kAmx});
  ASSERT_EQ(EngineOf(context).Family(ProductKind::kInt8).isa, Isa::kAmx);
  using Configuration = std::array<uint8_t, 64>;
  // Palette 1, with square tiles, since Bochs exchanges their rows and bytes as it stores them.
  Configuration own = {1};
  own[16] = own[48] = 12;
  own[18] = own[49] = 4;
  // sttilecfg [rdi]; ret. Bochs can run it only as generated code.
  constexpr std::array<uint8_t, 6> kStore = {0xC4, 0xE2, 0x79, 0x49, 0x07, 0xC3};
  ExecutableMemory memory;
  const auto store_configuration =
      reinterpret_cast<void (*)(void*)>(const_cast<void*>(ValueOf(memory.Publish(kStore))));
  const auto invoke = [&](SeededProblem::Call call) {
    // Bochs may lose the configuration in a system call, and a warm call makes none.
    absl::Status status = call();
    for (const Configuration& before : {own, Configuration{}}) {
      Configuration loaded = {0xFF};
      Configuration after = {0xFF};
      asm volatile("ldtilecfg %0" : : "m"(before));
      store_configuration(loaded.data());
      status.Update(call());
      store_configuration(after.data());
      EXPECT_EQ(loaded, before);
      EXPECT_EQ(after, before);
    }
    return status;
  };
  std::deque<std::vector<std::byte>> operands;
  SeededValues random(/*seed=*/1,
                      [&](int64_t bytes) { return operands.emplace_back(bytes).data(); });
  for (const ProductKind kind :
       {ProductKind::kInt8, ProductKind::kFastBF16, ProductKind::kNarrowBlocks}) {
    const SeededProblem problem = {
        .kind = kind, .max_work = 40000, .seven_bit = true, .invoke = invoke, .least_rows = 16};
    for (int i = 0; i < 6; ++i) EXPECT_THAT(problem.Run(random, context).status, IsOk());
  }
}
#endif

// Which operand is signed is the one thing that SevenBitTest cannot see.
TEST(TileGeneratorTest, AmxMultipliesUnsignedRowsBySignedWeights) {
  IsaSet amx;
  amx.Add(Isa::kAmx);
  const KernelFamily& family = SelectFamily(ProductKind::kInt8, amx);
  EXPECT_EQ(family.FormatOfA(DType::kI8, 1).dtype, DType::kU8);
  EXPECT_EQ(FormatOfWeights(ProductKind::kInt8, DType::kU8).dtype, DType::kI8);
  const Code code =
      ValueOf(GenerateTile({.family = IndexOf(family), .rows = 16, .cols = 16, .segmented = true}));
  // tdpbusd tmm0, tmm4, tmm6: VEX.128.66.0F38.W0 5E, where tmm4 holds A and tmm6 holds B.
  constexpr std::array<uint8_t, 5> kTdpbusd = {0xC4, 0xE2, 0x49, 0x5E, 0xC4};
  EXPECT_FALSE(std::ranges::search(code.bytes, kTdpbusd).empty());
}

using TileKernelNativeTest = TileKernelTest;
INSTANTIATE_TEST_SUITE_P(Families, TileKernelNativeTest, testing::ValuesIn(RunnableFamilies()),
                         FamilyName);

TEST_P(TileKernelNativeTest, ManySmallProblemsMatchTheReference) {
  RunGuardedProblems(GetParam()->kind, Context({.threads = 1, .isa = GetParam()->isa}), 400,
                     100000);
}

TEST_P(TileKernelNativeTest, ProblemsOfSeveralBlocksMatchTheReferenceOnThreeThreads) {
  RunGuardedProblems(GetParam()->kind, Context({.threads = 3, .isa = GetParam()->isa}), 40,
                     60000000);
}

std::vector<TileKey> WithEachKindOfWeights(TileKey key) {
  const ProductKind kind = key.kernel_family().kind;
  std::vector<TileKey> keys;
  if (!TraitsOf(kind).quantized) keys.push_back(key);
  key.gathered = false;
  key.b_layout = TileKey::BLayout::kPanels;
  for (const DType stored : {DType::kF16, DType::kBF16}) {
    if (kind == ProductKind::kF32) keys.emplace_back(key).b_stored = stored;
  }
  // As the planner has it, since AMX's rows are too many for a pointer each.
  if (TraitsOf(kind).quantized && key.kernel_family().recipe == Recipe::kTileMatrix)
    key.a_row_bytes = 4160;
  for (const WeightFormat& format : EachBlockFormat()) {
    key.quant = QuantLayoutOf(format);
    key.b_layout = TileKey::BLayout::kQuantized;
    key.suspends = true;
    key.unroll = QuantizedUnroll(key.quant);
    if (KindOfQuantized(key.quant) == kind) keys.push_back(key);
  }
  const bool decodes = TraitsOf(kind).quantized || key.kernel_family().decoded_parts() > 1;
  for (size_t i = keys.size(); decodes && key.panels() == key.kernel_family().panels && i-- > 0;) {
    key = keys[i];
    while (!key.CanDecodeOnce() && key.rows + key.panels() > 9) --key.rows;
    keys.emplace_back(key).decoding = TileKey::Decoding::kFromScratch;
    key.rows = 0;
    key.epilogue = {};
    keys.emplace_back(key).decoding = TileKey::Decoding::kToScratch;
  }
  return keys;
}

// The tallest tile of each width that expands integer weights.
std::vector<TileKey> WithExpandedWeights(TileKey key) {
  const KernelFamily& family = key.kernel_family();
  if (family.kind != ProductKind::kF32 || key.panels() * kPanelWidth > 4 * family.lanes) return {};
  key.rows = family.MostExpandingRows(key.panels());
  key.gathered = false;
  key.b_layout = TileKey::BLayout::kExpanded;
  key.unroll = ExpandedUnroll(key.quant);
  std::vector<TileKey> keys;
  for (const DType values : {DType::kI8, DType::kU8}) keys.emplace_back(key).b_stored = values;
  for (const WeightFormat& format : EachBlockFormat()) {
    key.quant = QuantLayoutOf(format);
    key.unroll = ExpandedUnroll(key.quant);
    keys.push_back(key);
  }
  return keys;
}

// Generating needs no such CPU, so this covers every row of the table on any host.
TEST(TileGeneratorNativeTest, EveryTileInTheTableFitsItsRegistersWithTheHungriestEpilogues) {
  for (const KernelFamily& family : KernelFamilies()) {
    for (int panels = 1; panels <= kMaxTilePanels && family.recipe != Recipe::kCompiledIn;
         ++panels) {
      if (family.max_rows[panels - 1] == 0) continue;
      TileKey key = {
          .family = IndexOf(family),
          .rows = family.max_rows[panels - 1],
          .cols = static_cast<uint8_t>(panels * kPanelWidth - 1),
          .segmented = true,
          .gathered = family.multiplies_f32(),
          .b_layout = family.multiplies_f32() ? TileKey::BLayout::kRows : TileKey::BLayout::kPanels,
          .prefetch_lines = 1,
          .prefetches_output = true,
          .a_step_bytes = static_cast<int16_t>(family.a_step_bytes()),
          .b_step_bytes = kPanelStepBytes};
      EpilogueKey& epilogue = key.epilogue;
      epilogue.matrices.fill(
          {DType::kI16, MatrixShape::Spacing::kStrided, MatrixShape::Spacing::kStrided});
      epilogue.matrices[0].dtype = DType::kBF16;
      epilogue.matrices[1].columns = MatrixShape::Spacing::kAdjacent;
      epilogue.matrix_count = 1;
      const auto add = [&](EpilogueOp op, uint8_t operands) {
        epilogue.steps[epilogue.step_count++] = {op, operands};
        epilogue.matrix_count += operands;
      };
      if (!family.yields_floats()) {
        add(EpilogueOp::kShiftLeft, 1);
        add(EpilogueOp::kRoundingShift, 1);
        add(EpilogueOp::kMultiplyFixedPoint, 1);
        add(EpilogueOp::kMultiplyShift, 2);
        add(EpilogueOp::kToFloat, 0);
      }
      add(EpilogueOp::kAddProduct, 2);
      add(EpilogueOp::kGelu, 0);
      add(EpilogueOp::kTanh, 0);
      for (const TileKey& variant : WithEachKindOfWeights(key))
        EXPECT_THAT(GenerateTile(variant).status(), IsOk()) << variant.ToString();
      for (const TileKey& variant : WithExpandedWeights(key))
        EXPECT_THAT(GenerateTile(variant).status(), IsOk()) << variant.ToString();
      if (!family.multiplies_f32()) continue;
      key.prefetch_lines = 0;
      key.lookahead_lines.fill(1);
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
