#ifndef KILN_OPS_TUNING_TUNER_H_
#define KILN_OPS_TUNING_TUNER_H_

// Searches for faster ways to run given problems on this machine. No result of a product changes.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/ops/matmul/matmul.h"

namespace kiln {

struct TunedCall;

// The types, extents and strides of a call, without its data or its epilogue. Immutable, and cheap
// to copy. Tune reports a call that could not run.
class TuningProblem {
 public:
  // Of that call, whose data may be null. Virtual inputs and batches of packed matrices give
  // Unimplemented.
  KILN_API static absl::StatusOr<TuningProblem> OfMatMul(const Input& a, const Input& w,
                                                         const MutableView& c,
                                                         const MatMulOptions& options = {});
  // Of a plan on packed weights, with M row-major rows of f32, or of u8 for int8 weights.
  KILN_API static absl::StatusOr<TuningProblem> OfLayer(int64_t m, int64_t n, int64_t k,
                                                        const WeightFormat& format);
  // Of a ConvPlan's Run.
  KILN_API static TuningProblem OfConv(const Layout& input, const Layout& filter,
                                       const Layout& output, const ConvOptions& options = {});

  KILN_API std::string ToString() const;

 private:
  friend TuningProblem ProblemOfCall(const TunedCall& call);
  friend const TunedCall& CallOf(const TuningProblem& problem);
  explicit TuningProblem(std::shared_ptr<const TunedCall> call) : call_(std::move(call)) {}

  std::shared_ptr<const TunedCall> call_;
};

// Between these two, the context notes the first 4096 distinct problems that it runs, on any
// thread. Its calls then take a lock and allocate.
KILN_API void StartRecording(const Context& context);
KILN_API std::vector<TuningProblem> StopRecording(const Context& context);

struct TuneOptions {
  double seconds = 10;  // For all the problems together.
  // Whether the weights come from DRAM in real use, as those of a large model do.
  bool cold = false;
  // If not empty, the results are merged into this tuning file, which need not exist.
  std::string file = {};
  // Called often on the caller's thread, with a fraction in 0..1. False ends the search, and keeps
  // what has been found.
  std::function<bool(double done)> progress = nullptr;
};

struct TuneResult {
  std::string problem;
  int candidates = 0;  // That were timed. Zero if there are none, or the time allowed none.
  // For a call. They are equal unless a candidate beat the default beyond the noise.
  double default_seconds = 0;
  double tuned_seconds = 0;
  std::string choice;  // Such as "tile_rows=6 unroll=8", "default" or "nothing to tune".
};

// Times candidates on placeholder operands, and has the context use the winners. Other threads may
// go on calling it meanwhile, but disturb the timings. Calls that supply shares or scratch use only
// the tunings that were loaded with their context, so they get these results from the file in a
// later one. The results are in the order of the problems.
KILN_API absl::StatusOr<std::vector<TuneResult>> Tune(const Context& context,
                                                      absl::Span<const TuningProblem> problems,
                                                      const TuneOptions& options = {});

}  // namespace kiln

#endif  // KILN_OPS_TUNING_TUNER_H_
