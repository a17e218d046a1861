#include "kiln/ops/runtime/verbose.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/hash/hash.h"
#include "absl/strings/str_format.h"
#include "kiln/core/platform/environment.h"
#include "kiln/ops/tuning/tuning_table.h"

namespace kiln {

void ReportPlan(const Engine& engine, absl::FunctionRef<std::string()> summarize) {
  if (IsSwitchedOn("KILN_VERBOSE") && !engine.tunings().trial())
    absl::FPrintF(stderr, "kiln: %s\n", summarize());
}

void ReportPlanIfNew(const Engine& engine, size_t hash,
                     absl::FunctionRef<std::string()> summarize) {
  constinit thread_local std::array<size_t, 64> recent = {};
  constinit thread_local size_t count = 0;
  hash = absl::HashOf(engine.id(), hash);
  if (std::ranges::find(recent, hash) != recent.end()) return;
  recent[count++ % recent.size()] = hash;
  ReportPlan(engine, summarize);
}

}  // namespace kiln
