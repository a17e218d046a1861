// The commands that describe and test this machine: info and check.

#include <cstdio>

#include "absl/strings/str_format.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {

absl::Status RunInfo(const Context& context) {
  const ContextInfo info = context.info();
  absl::PrintF("version: %s\ncpu: %s\ncores: %d\n", Version(), info.cpu, info.cores);
  absl::PrintF("caches: L1 %d KiB, L2 %d KiB, L3 %d KiB\n", info.l1_bytes >> 10,
               info.l2_bytes >> 10, info.l3_bytes >> 10);
  absl::PrintF("isa: %s\nisa_reason: %s\nthreads: %d\n", IsaName(info.isa), info.isa_reason,
               info.threads);
  return absl::OkStatus();
}

absl::Status RunCheck(const Context& context, const SelfCheckOptions& options) {
  absl::PrintF("isa: %s\n", IsaName(context.info().isa));
  if (options.seven_bit) absl::PrintF("list: seven-bit, whose 8-bit operands stay in 0..127\n");
  std::fflush(stdout);  // If a kernel crashes, this line is the clue.
  KILN_ASSIGN_OR_RETURN(const SelfCheckReport report, SelfCheck(context, options));
  int failures = 0;
  for (const SelfCheckReport::Family& family : report.families) {
    if (family.failure.empty()) {
      absl::PrintF("%s: ok, %d problems\n", family.name, family.problems);
    } else {
      absl::PrintF("%s: FAILED: %s\n", family.name, family.failure);
      ++failures;
    }
  }
  absl::PrintF("digest: %016x\n", report.digest);
  if (failures == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%d of %d kernel families differ from the reference",
                                             failures, report.families.size()));
}

}  // namespace kiln::cli
