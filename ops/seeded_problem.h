#ifndef KILN_OPS_SEEDED_PROBLEM_H_
#define KILN_OPS_SEEDED_PROBLEM_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kiln/core/kernel_family.h"
#include "kiln/ops/context.h"
#include "kiln/ops/epilogue.h"
#include "kiln/storage/view.h"

namespace kiln {

// Random problems that are the same on every machine, for `kiln check` and the tests.
class SeededProblems {
 public:
  // Gives memory for one operand, which must last until the problem has run.
  using Allocator = std::function<std::byte*(int64_t bytes)>;

  struct Outcome {
    // An error if the call failed or differed from the reference. It describes the problem.
    absl::Status status;
    std::vector<uint32_t> output;  // As CanonicalBits.
  };

  // No problem has more than about `max_work` multiplications.
  SeededProblems(uint64_t seed, int64_t max_work, Allocator allocate)
      : random_(seed), max_work_(max_work), allocate_(std::move(allocate)) {}

  // Draws a problem that runs on this kind of family, and runs it.
  Outcome RunNext(ProductKind kind, const Context& context);

  // The standard distributions differ between libraries; these do not.
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % static_cast<uint64_t>(high - low + 1));
  }
  bool OneIn(int64_t n) { return Between(1, n) == 1; }
  // Mostly small, with every order of magnitude up to `most`.
  int64_t Size(int64_t most);
  // Random values, in either order, and sometimes with padded, stepped or reversed strides.
  MutableView Matrix(DType dtype, int64_t rows, int64_t cols);

 private:
  DType FloatType();
  Operand RandomOperand(DType dtype, int64_t rows, int64_t cols);
  void AddFloatSteps(Epilogue& epilogue, int64_t rows, int64_t cols);
  Outcome RunMatMul(const Context& context);

  std::mt19937_64 random_;
  int64_t max_work_;
  Allocator allocate_;
};

}  // namespace kiln

#endif  // KILN_OPS_SEEDED_PROBLEM_H_
