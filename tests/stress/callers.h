#ifndef KILN_TESTS_STRESS_CALLERS_H_
#define KILN_TESTS_STRESS_CALLERS_H_

#include <gmock/gmock.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/tests/support/counted_allocations.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {

// Runs body(0) to body(count - 1), each on a new thread, and waits for them.
inline void OnThreads(int count, absl::FunctionRef<void(int)> body) {
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::jthread(body, i);
}

// Draws products, convolutions and attention of any shape, type and epilogue, and calls each twice.
// The second call must have the reference's bits, and allocate nothing on this thread.
inline void RunRandomProblems(const Context& context, uint64_t seed, int64_t count,
                              int64_t max_work) {
  using enum ProductKind;
  constexpr std::array kDraws = {std::pair{kF32, &SeededProblem::Run},
                                 std::pair{kInt8, &SeededProblem::Run},
                                 std::pair{kNarrowBlocks, &SeededProblem::Run},
                                 std::pair{kF32, &SeededProblem::RunAttention},
                                 std::pair{kF32, &SeededProblem::RunTransposed},
                                 std::pair{kF32, &SeededProblem::Run},
                                 std::pair{kInt8, &SeededProblem::Run},
                                 std::pair{kByteBlocks, &SeededProblem::Run},
                                 std::pair{kF32, &SeededProblem::RunWinograd},
                                 std::pair{kInt8, &SeededProblem::RunTransposed}};
  const auto twice = [](SeededProblem::Call call) {
    absl::Status status = call();
    const int64_t before = bytes_allocated_by_this_thread;
    status.Update(call());
    if (bytes_allocated_by_this_thread != before)
      status.Update(absl::InternalError("the warm call allocated"));
    return status;
  };
  std::vector<std::vector<std::byte>> memory;
  SeededValues random(seed, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (int64_t i = 0; i < count; ++i, memory.clear()) {
    const auto [kind, run] = kDraws[i % kDraws.size()];
    const SeededProblem problem = {kind, max_work, false, twice};
    ASSERT_THAT((problem.*run)(random, context).status, IsOk())
        << "seed " << seed << ", draw " << i;
  }
}

}  // namespace kiln

#endif  // KILN_TESTS_STRESS_CALLERS_H_
