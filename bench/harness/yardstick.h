#ifndef KILN_BENCH_HARNESS_YARDSTICK_H_
#define KILN_BENCH_HARNESS_YARDSTICK_H_

#include <map>
#include <optional>

#include "absl/status/statusor.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/limits.h"
#include "kiln/ops/runtime/context.h"

namespace kiln::bench {

// Loops that run at the hardware's limits, on a context's ISA and as many threads. They can take
// turns in a race, so that a share of the limit is as safe from drift as a ratio to a peer.
class Yardstick {
 public:
  struct Loop {
    Contender contender;
    double work = 0;  // The operations or bytes of one call.
  };
  struct Bound {
    Contender contender;
    double calls;  // So many take the least time that a call of the contest can.
    bool by_memory;
  };

  static absl::StatusOr<Yardstick> Measure(const Context& context);

  const Limits& limits() const { return limits_; }
  // The limit that binds this contest, if it is known.
  std::optional<Bound> BoundOf(const Contest& contest) const;

 private:
  Limits limits_;
  std::map<Arithmetic, Loop> peaks_;
  Loop reader_;
};

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_YARDSTICK_H_
