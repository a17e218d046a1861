#ifndef KILN_OPS_TUNING_TUNING_SEARCH_H_
#define KILN_OPS_TUNING_TUNING_SEARCH_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "kiln/ops/planner/planner.h"

namespace kiln {

// A search for one problem's tuning. It knows the problem and the clock only through these.
struct TuningSearch {
  // The seconds that a call takes, from one short sample.
  std::function<absl::StatusOr<double>(const Tuning&)> sample;
  // Equal for tunings that come to the same schedule.
  std::function<std::string(const Tuning&)> schedule_of;
  // How many more samples there is time for.
  std::function<double()> samples_left;

  struct Outcome {
    Tuning winner;  // The default, unless another beat it beyond the noise.
    int candidates = 0;
    double default_seconds = 0;
    double winner_seconds = 0;
  };

  // `earlier`, the problem's last tuning, is tried first.
  absl::StatusOr<Outcome> Run(const Tuning& earlier) const;
};

}  // namespace kiln

#endif  // KILN_OPS_TUNING_TUNING_SEARCH_H_
