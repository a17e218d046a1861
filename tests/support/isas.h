#ifndef KILN_TESTS_SUPPORT_ISAS_H_
#define KILN_TESTS_SUPPORT_ISAS_H_

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "kiln/core/kernel/kernel_family.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln {

// The rows of the family table that this CPU, under KILN_ISA, can run. The others are run by
// `./dev test-emulated`.
inline std::vector<const KernelFamily*> RunnableFamilies() {
  std::vector<const KernelFamily*> families;
  for (const KernelFamily& family : KernelFamilies()) {
    if (EngineOf(Context::Default()).isa().usable.Has(family.isa)) families.push_back(&family);
  }
  return families;
}

// One ISA for each back end that can run here, the portable one included.
inline std::vector<Isa> RunnableBackEnds() {
  std::vector<Isa> isas;
  for (const KernelFamily* family : RunnableFamilies()) {
    if (family->kind == ProductKind::kF32) isas.push_back(family->isa);
  }
  return isas;
}

// Runs each of its tests on each back end.
class BackEndTest : public testing::TestWithParam<Isa> {
 protected:
  // Compiled-in code would hide a kernel that failed to generate.
  void TearDown() override { EXPECT_EQ(context_.cache_stats().failures, 0); }

  const Context context_{{.threads = 2, .isa = GetParam()}};
};

#define KILN_ON_EACH_BACK_END(suite)                                               \
  INSTANTIATE_TEST_SUITE_P(BackEnds, suite, testing::ValuesIn(RunnableBackEnds()), \
                           [](const auto& row) { return std::string(IsaName(row.param)); })

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_ISAS_H_
