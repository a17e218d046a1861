#ifndef KILN_OPS_TUNING_PROBLEM_H_
#define KILN_OPS_TUNING_PROBLEM_H_

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kiln/ops/stand_ins.h"
#include "kiln/ops/tuner.h"

namespace kiln {

struct TuningProblem::Call {
  struct Factor {
    Layout layout;
    std::optional<PackedView> packed;  // Without data.
  };

  Factor a;
  Factor w;
  Layout c;
  MatMulOptions options;
  std::optional<ConvOptions> conv;
  bool one_shot_conv = false;
  int shares = 0;
};

// Tell a context that is recording of a valid call.
void RecordMatMul(Engine& engine, const Input& a, const Input& w, const MutableView& c,
                  const MatMulOptions& options, int shares);
void RecordConv(Engine& engine, const Layout& input, const Layout& filter, const Layout& output,
                const ConvOptions& options, bool one_shot, int shares);

// Makes a problem's call on operands of its own.
class Rehearsal {
 public:
  // With `cold`, each call takes the next of more copies of the weights than the caches hold.
  absl::Status Prepare(const Context& context, const TuningProblem::Call& call, bool cold);
  absl::Status Run() { return calls_[next_++ % calls_.size()](); }

 private:
  absl::StatusOr<Input> Make(const TuningProblem::Call::Factor& factor);

  StandIns memory_;
  std::vector<std::function<absl::Status()>> calls_;
  size_t next_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_TUNING_PROBLEM_H_
