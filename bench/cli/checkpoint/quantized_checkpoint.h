#ifndef KILN_BENCH_CLI_CHECKPOINT_QUANTIZED_CHECKPOINT_H_
#define KILN_BENCH_CLI_CHECKPOINT_QUANTIZED_CHECKPOINT_H_

#include <set>
#include <string>

#include "absl/status/status.h"
#include "kiln/bench/cli/checkpoint/checkpoint.h"

namespace kiln::cli {

// Fails, naming the scheme, if any tensor but the `skipped` holds a quantised layer's codes or
// scales, or weights of a type that cannot be packed. Of those that pass, the ones that are not
// floats are vectors, indices or masks.
absl::Status CheckUnquantized(const Checkpoint& checkpoint, const std::set<std::string>& skipped);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CHECKPOINT_QUANTIZED_CHECKPOINT_H_
