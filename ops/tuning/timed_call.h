#ifndef KILN_OPS_TUNING_TIMED_CALL_H_
#define KILN_OPS_TUNING_TIMED_CALL_H_

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/ops/gemm/placeholders.h"
#include "kiln/ops/tuning/tuning_problem.h"

namespace kiln {

// Makes a problem's call on operands of its own.
class TimedCall {
 public:
  // With `cold`, each call takes the next of more copies of the weights than the caches hold.
  absl::Status Prepare(const Context& context, const TunedCall& call, bool cold);
  absl::Status Run() { return calls_[next_++ % calls_.size()](); }

 private:
  absl::StatusOr<Input> Make(const TunedCall::Factor& factor);

  Placeholders memory_;
  std::vector<std::function<absl::Status()>> calls_;
  size_t next_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_TUNING_TIMED_CALL_H_
