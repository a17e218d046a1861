// Coordinate descent on noisy timings. Starting from the planner's choices, it tries each value of
// each setting in turn, and keeps a change that beats the best so far in a short paired contest. It
// repeats until a whole pass gains nothing, or time runs out. Tunings that give a schedule which
// was tried already are skipped.
//
// The best of many noisy trials looks better than it is. So the winner must then beat the default
// in a longer, fresh contest, or the default stays.

#include "kiln/ops/tuning/tuning_search.h"

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "kiln/core/base/status_macros.h"
#include "kiln/ops/tuning/tuning_file.h"

namespace kiln {
namespace {

// A challenger wins if it is faster in all but a few rounds, and its median gain is enough.
struct Rules {
  int rounds;
  int losses_allowed;
  double least_gain;
};
constexpr Rules kHeat = {5, 1, 1.01};
// Two equal contenders pass this by luck less than once in 250.
constexpr Rules kFinal = {15, 2, 1.02};

struct Verdict {
  bool challenger_wins;
  double holder_seconds;
  double gain;
};

double MedianOf(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The two take turns, in an order that flips, so that drift falls on both alike.
absl::StatusOr<Verdict> Contest(const TuningSearch& search, const Tuning& holder,
                                const Tuning& challenger, const Rules& rules) {
  std::vector<double> holder_seconds;
  std::vector<double> gains;
  int losses = 0;
  for (int round = 0; round < rules.rounds && losses <= rules.losses_allowed; ++round) {
    std::array<double, 2> seconds = {};
    for (const int turn : {round % 2, 1 - round % 2}) {
      KILN_ASSIGN_OR_RETURN(seconds[turn], search.sample(turn == 0 ? holder : challenger));
    }
    holder_seconds.push_back(seconds[0]);
    gains.push_back(seconds[0] / seconds[1]);
    losses += seconds[1] < seconds[0] ? 0 : 1;
  }
  const double gain = MedianOf(gains);
  return Verdict{losses <= rules.losses_allowed && gain >= rules.least_gain,
                 MedianOf(holder_seconds), gain};
}

}  // namespace

absl::StatusOr<TuningSearch::Outcome> TuningSearch::Run(const Tuning& earlier) const {
  Outcome outcome;
  Tuning best;
  std::set<std::string> tried = {schedule_of(best)};
  bool improved = true;
  const auto challenge = [&](const Tuning& candidate) {
    if (samples_left() < 2 * (kHeat.rounds + kFinal.rounds) ||
        !tried.insert(schedule_of(candidate)).second)
      return absl::OkStatus();
    KILN_ASSIGN_OR_RETURN(const Verdict verdict, Contest(*this, best, candidate, kHeat));
    if (outcome.candidates++ == 0) outcome.default_seconds = verdict.holder_seconds;
    if (verdict.challenger_wins) {
      best = candidate;
      improved = true;
    }
    return absl::OkStatus();
  };
  KILN_RETURN_IF_ERROR(challenge(earlier));
  while (std::exchange(improved, false)) {
    for (const Knob& knob : kKnobs) {
      for (const int value : knob.values) {
        Tuning candidate = best;
        candidate.*knob.field = value;
        KILN_RETURN_IF_ERROR(challenge(candidate));
      }
    }
  }
  outcome.winner_seconds = outcome.default_seconds;
  if (best == Tuning()) return outcome;
  KILN_ASSIGN_OR_RETURN(const Verdict verdict, Contest(*this, Tuning(), best, kFinal));
  if (!verdict.challenger_wins) return outcome;
  return Outcome{best, outcome.candidates, verdict.holder_seconds,
                 verdict.holder_seconds / verdict.gain};
}

}  // namespace kiln
