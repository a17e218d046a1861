#include "kiln/core/platform/cpu.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <initializer_list>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/platform/isa.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

using ::testing::HasSubstr;
using enum Isa;

CpuFacts CpuWith(std::initializer_list<Isa> isas) {
  CpuFacts cpu;
  for (const Isa isa : isas) cpu.isas.Add(isa);
  return cpu;
}

CpuFacts SapphireRapids() {
  return CpuWith({kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx});
}

std::string Names(IsaSet isas) {
  std::string names;
  for (const Isa isa : kAllIsas) {
    if (isas.Has(isa)) absl::StrAppend(&names, names.empty() ? "" : " ", IsaName(isa));
  }
  return names;
}

TEST(IsaTest, NamesParseBackAndOthersAreRefused) {
  for (const Isa isa : kAllIsas) EXPECT_EQ(ValueOf(ParseIsa(IsaName(isa))), isa);
  EXPECT_THAT(ParseIsa("sse2"), FailsWith("\"sse2\"; use one of portable, avx2, "));
  EXPECT_EQ(ValueOf(ParseIsa("AVX2")), Isa::kAvx2);
  EXPECT_THAT(ParseIsa(""), FailsWith("unknown ISA"));
}

TEST(IsaTest, NamesAreSetsOfFeaturesAndNotALadder) {
  for (const Isa isa : kAllIsas) EXPECT_TRUE(Includes(isa, isa) && Includes(isa, kPortable));
  EXPECT_TRUE(Includes(kAmx, kAvx512Vnni));
  EXPECT_TRUE(Includes(kI8mm, kNeon));
  EXPECT_FALSE(Includes(kAvx512Vnni, kAvxVnni));
  EXPECT_FALSE(Includes(kAvxVnni, kAvx512));
  EXPECT_FALSE(Includes(kNeon, kAvx2));
  EXPECT_FALSE(Includes(kPortable, kAvx2));
}

TEST(SelectIsaTest, TakesTheBestThatTheCpuAndTheCapAllow) {
  const CpuFacts ice_lake = CpuWith({kAvx2, kAvx512, kAvx512Vnni});
  const CpuFacts alder_lake = CpuWith({kAvx2, kAvxVnni});
  const CpuFacts graviton2 = CpuWith({kNeon, kDotprod});
  const struct {
    CpuFacts cpu;
    std::optional<Isa> cap;
    Isa isa;
    const char* usable;
    const char* reason;
  } cases[] = {
      {CpuWith({}), {}, kPortable, "portable", "neither avx2 nor neon"},
      {alder_lake, {}, kAvxVnni, "portable avx2 avxvnni", "the best"},
      {ice_lake, {}, kAvx512Vnni, "portable avx2 avx512 avx512vnni", "the best"},
      {graviton2, {}, kDotprod, "portable neon dotprod", "the best"},
      {ice_lake, kPortable, kPortable, "portable", "capped at portable"},
      {SapphireRapids(), kAvxVnni, kAvxVnni, "portable avx2 avxvnni", "capped at avxvnni"},
      {SapphireRapids(), kAmx, kAmx, "portable avx2 avx512 avx512vnni avx512bf16 amx",
       "capped at amx"},
      {ice_lake, kAvxVnni, kAvx2, "portable avx2", "avxvnni, which this CPU lacks"},
      {alder_lake, kAvx512Vnni, kAvx2, "portable avx2", "avx512vnni, which this CPU lacks"},
      {graviton2, kI8mm, kDotprod, "portable neon dotprod", "i8mm, which this CPU lacks"},
      {graviton2, kAvx2, kPortable, "portable", "avx2, which this CPU lacks"},
  };
  for (const auto& expected : cases) {
    SCOPED_TRACE(absl::StrCat(Names(expected.cpu.isas), "; ", expected.reason));
    const IsaChoice choice = SelectIsa(expected.cpu, expected.cap);
    EXPECT_EQ(choice.isa, expected.isa);
    EXPECT_EQ(Names(choice.usable), expected.usable);
    EXPECT_THAT(choice.reason, HasSubstr(expected.reason));
  }
}

TEST(SelectIsaTest, RefusedPermissionDropsAmxAndNothingElse) {
  const IsaChoice amx = SelectIsa(SapphireRapids(), std::nullopt);
  EXPECT_EQ(ApplyAmxPermission(amx, /*granted=*/true).isa, kAmx);
  const IsaChoice refused = ApplyAmxPermission(amx, /*granted=*/false);
  EXPECT_EQ(refused.isa, kAvx512Bf16);
  EXPECT_EQ(Names(refused.usable), "portable avx2 avxvnni avx512 avx512vnni avx512bf16");
  EXPECT_THAT(refused.reason, HasSubstr("refused"));
  EXPECT_EQ(ApplyAmxPermission(SelectIsa(SapphireRapids(), kAvx2), false).reason, "capped at avx2");
}

TEST(CpuTest, DefaultsFillOnlyWhatIsMissing) {
  const CpuFacts cpu = WithDefaults({.l2_bytes = 16 << 20, .cores = -1});
  EXPECT_EQ(cpu.name, "unknown CPU");
  EXPECT_EQ(cpu.l1_bytes, 32 << 10);
  EXPECT_EQ(cpu.l2_bytes, 16 << 20);
  EXPECT_EQ(cpu.l3_bytes, 16 << 20);
  EXPECT_EQ(cpu.cores, 1);
}

TEST(CpuTest, HostHasCachesAndCores) {
  EXPECT_GE(HostCpu().l1_bytes, 4096);
  EXPECT_GE(HostCpu().l2_bytes, HostCpu().l1_bytes);
  EXPECT_GT(HostCpu().l3_bytes, 0);
  EXPECT_GE(HostCpu().cores, 1);
}

TEST(CpuNativeTest, HostIsasAreThoseThatLinuxLists) {
  std::ifstream file("/proc/cpuinfo");
  std::string flags;
  while (std::getline(file, flags) && !flags.starts_with("flags") &&
         !flags.starts_with("Features")) {
  }
  flags += ' ';
  const auto listed = [&](const char* flag) {
    return absl::StrContains(flags, absl::StrCat(" ", flag, " "));
  };
  const IsaSet isas = HostCpu().isas;
  EXPECT_EQ(isas.Has(kAvx2), listed("avx2") && listed("fma") && listed("f16c"));
  EXPECT_EQ(isas.Has(kAvxVnni), listed("avx_vnni"));
  EXPECT_EQ(isas.Has(kAvx512), listed("avx512bw") && listed("avx512dq") && listed("avx512vl"));
  EXPECT_EQ(isas.Has(kAvx512Vnni), listed("avx512_vnni"));
  EXPECT_EQ(isas.Has(kAvx512Bf16), listed("avx512_bf16"));
  EXPECT_EQ(isas.Has(kAmx), listed("amx_int8") && listed("amx_bf16") && listed("avx512_bf16"));
  EXPECT_EQ(isas.Has(kNeon), listed("asimd"));
  EXPECT_EQ(isas.Has(kDotprod), listed("asimddp"));
  EXPECT_EQ(isas.Has(kI8mm), listed("i8mm"));
}

}  // namespace
}  // namespace kiln
