#ifndef KILN_BENCH_CHECK_SEEDED_PROBLEM_H_
#define KILN_BENCH_CHECK_SEEDED_PROBLEM_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kiln/bench/check/seeded_values.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/ops/runtime/context.h"

namespace kiln {

struct SeededProblem {
  ProductKind kind;  // Of the family that it is to run on.
  int64_t max_work;  // About the most multiplications that it may have.
  // Keeps 8-bit operands in 0..127, for an emulator that mishandles the others.
  bool seven_bit = false;
  // Makes the call, once or more. Each time starts from the same output, and only the first packs
  // and plans.
  using Call = absl::FunctionRef<absl::Status()>;
  std::function<absl::Status(Call)> invoke = [](Call call) { return call(); };
  // If not negative, problems with successive numbers take the block-quantised types in turn.
  int number = -1;
  // Makes it a convolution whose groups have few channels, for the sliding kernels. Otherwise some
  // problems of the kinds kF32 and kInt8 are.
  bool sliding = false;
  int64_t least_rows = 1;  // Of a product with block-quantised weights.

  struct Outcome {
    // An error if the call failed or differed from the reference. It describes the problem.
    absl::Status status;
    std::vector<uint32_t> output;  // As CanonicalBits.
  };

  // Draws a matmul or a convolution, with its types, strides and epilogue, and runs it.
  Outcome Run(SeededValues& random, const Context& context) const;
  // The same for a transposed convolution, of the kind kF32 or kInt8.
  Outcome RunTransposed(SeededValues& random, const Context& context) const;
  // The same for a 3x3 convolution with fast_math, of the kind kF32.
  Outcome RunWinograd(SeededValues& random, const Context& context) const;
  // The same for an attention, with its mask and options, of the kind kF32.
  Outcome RunAttention(SeededValues& random, const Context& context) const;
};

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_SEEDED_PROBLEM_H_
