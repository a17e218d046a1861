#ifndef KILN_BENCH_HARNESS_ATTENTION_ATTENTION_PROBLEM_H_
#define KILN_BENCH_HARNESS_ATTENTION_ATTENTION_PROBLEM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kiln/bench/harness/attention/attention_shape.h"
#include "kiln/bench/harness/contest.h"

namespace kiln::bench {

// Random operands, of the sizes that a model's have.
class AttentionProblem {
 public:
  // `cold` rotates over enough copies of K and V that they come from DRAM.
  AttentionProblem(const AttentionShape& shape, const ProductType& type, bool cold);

  // Each call takes the next copy of K and V.
  Contender Kiln(const Context& context);
  // Calls the contender, and holds the first, the middle and the last query of each head against
  // the scalar reference. All of them would take it minutes.
  absl::Status Check(const Contender& contender);

  friend Contest ContestOn(const std::shared_ptr<AttentionProblem>& problem);

 private:
  AttentionInputs Inputs(size_t copy) const;

  AttentionShape shape_;
  AttentionOptions options_;
  Layout cache_layout_;
  int64_t cache_bytes_;  // Of K, or of V.
  size_t copies_;
  size_t copy_ = 0;
  std::shared_ptr<float> q_;
  std::shared_ptr<float> output_;
  std::shared_ptr<std::byte> caches_;
};

// A contest without contenders, which keeps the problem alive. Masked keys count as no work.
Contest ContestOn(const std::shared_ptr<AttentionProblem>& problem);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_ATTENTION_ATTENTION_PROBLEM_H_
