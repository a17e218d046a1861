#ifndef KILN_BENCH_CHECK_SELF_CHECK_H_
#define KILN_BENCH_CHECK_SELF_CHECK_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/ops/runtime/context.h"

namespace kiln {

struct SelfCheckReport {
  struct Family {
    std::string name;
    int problems = 0;
    std::string failure;  // Empty if every result had the reference's bits.
  };

  std::vector<Family> families;
  // A hash of the outputs of the families that the context selects. It is the same on every
  // machine.
  uint64_t digest = 0;
};

struct SelfCheckOptions {
  // Takes another list, with a digest of its own, whose 8-bit operands stay in 0..127. It is for
  // emulators that mishandle negative bytes.
  bool seven_bit = false;
  // Leaves out the families that the context would not choose. The digest stays the same.
  bool selected_only = false;
};

// Runs a fixed list of seeded problems through every kernel family that the context's ISA allows.
absl::StatusOr<SelfCheckReport> SelfCheck(const Context& context,
                                          const SelfCheckOptions& options = {});

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_SELF_CHECK_H_
