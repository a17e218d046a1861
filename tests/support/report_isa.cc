// Every test program first prints the ISA in use, which tests/emulation/run.py checks.

#include <gtest/gtest.h>

#include <cstdio>

#include "kiln/ops/runtime/context.h"

namespace kiln {
namespace {

class IsaReport final : public testing::Environment {
  void SetUp() override { std::printf("isa: %s\n", IsaName(Context::Default().info().isa)); }
};

const testing::Environment* const kIsaReport = testing::AddGlobalTestEnvironment(new IsaReport);

}  // namespace
}  // namespace kiln
