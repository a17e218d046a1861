#ifndef KILN_OPS_TUNING_TUNING_PROBLEM_H_
#define KILN_OPS_TUNING_TUNING_PROBLEM_H_

#include <optional>

#include "kiln/ops/tuning/tuner.h"

namespace kiln {

// The choice for a call that has no settings.
inline constexpr const char* kNothingToTune = "nothing to tune";

struct TunedCall {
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

TuningProblem ProblemOfCall(const TunedCall& call);
inline const TunedCall& CallOf(const TuningProblem& problem) { return *problem.call_; }

// Tell a context that is recording of a valid call.
void RecordMatMul(Engine& engine, const Input& a, const Input& w, const MutableView& c,
                  const MatMulOptions& options, int shares);
void RecordConv(Engine& engine, const Layout& input, const Layout& filter, const Layout& output,
                const ConvOptions& options, bool one_shot, int shares);

}  // namespace kiln

#endif  // KILN_OPS_TUNING_TUNING_PROBLEM_H_
