#include "kiln/bench/harness/outcome.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {
namespace {

bool IsOver(const Race& race, int rounds) {
  if (rounds > 0) return std::cmp_equal(race.rounds(), rounds);
  return race.rounds() == 11 || (race.rounds() >= 5 && race.elapsed_seconds() > 1);
}

Quartiles QuartilesOf(std::vector<double> values) {
  std::ranges::sort(values);
  return {values[values.size() / 4], Median(values), values.rbegin()[values.size() / 4]};
}

// Of a contender's time to the first one's, round by round.
Quartiles RatiosOf(const Race& race, size_t contender) {
  std::vector<double> ratios = race.seconds(contender);
  for (size_t round = 0; round < ratios.size(); ++round) ratios[round] /= race.seconds(0)[round];
  return QuartilesOf(ratios);
}

Outcome Rank(const Contest& contest, const Race& race) {
  Outcome outcome = {.operations = contest.operations,
                     .bytes = contest.bytes,
                     .arithmetic = contest.arithmetic,
                     .cold = contest.bytes_come_from_dram,
                     .disturbed = race.Disturbed(),
                     .rounds = static_cast<int>(race.rounds())};
  for (size_t i = 0; i < contest.contenders.size(); ++i) {
    const Contender& contender = contest.contenders[i];
    const Standing& standing =
        outcome.all.emplace_back(Standing{contender.name, contender.implementation, contender.apart,
                                          QuartilesOf(race.seconds(i)), RatiosOf(race, i)});
    const auto beats = [&](const Standing& other) {
      return standing.ratio.median < other.ratio.median;
    };
    const auto namesake = std::ranges::find(outcome.fastest, standing.name, &Standing::name);
    if (namesake == outcome.fastest.end()) {
      outcome.fastest.push_back(standing);
    } else if (beats(*namesake)) {
      *namesake = standing;
    }
    if (standing.name != outcome.all[0].name && !standing.apart &&
        (!outcome.rival || beats(*outcome.rival))) {
      outcome.rival = standing;
    }
  }
  return outcome;
}

}  // namespace

const char* Outcome::unit() const {
  if (operations > 0) return "GOP/s";
  return bytes > 0 ? "GB/s" : "us";
}

double Outcome::InUnit(double seconds) const {
  const double work = operations > 0 ? operations : bytes;
  return work > 0 ? work / seconds / 1e9 : seconds * 1e6;
}

absl::StatusOr<Outcome> RunContest(const Contest& contest, const Yardstick& yardstick, int rounds) {
  for (const Contender& contender : contest.contenders) {
    const absl::Status status = (contender.check ? contender.check : contest.check)(contender);
    if (status.ok()) continue;
    return absl::InternalError(
        absl::StrCat(contender.name, " (", contender.implementation, "): ", status.message()));
  }
  std::vector<Contender> field = contest.contenders;
  const std::optional<Yardstick::Bound> bound = yardstick.BoundOf(contest);
  if (bound) field.push_back(bound->contender);
  Race race(field);
  while (!IsOver(race, rounds)) KILN_RETURN_IF_ERROR(race.RunRound());

  Outcome outcome = Rank(contest, race);
  if (bound) {
    outcome.bound_by_memory = bound->by_memory;
    const double share = bound->calls * RatiosOf(race, field.size() - 1).median;
    // No limit is below what a peer reached.
    outcome.share_of_limit = outcome.rival ? std::min(share, outcome.rival->ratio.median) : share;
  }
  if (contest.figures) {
    outcome.figures = contest.figures(outcome.rival ? outcome.rival->ratio.median : 1);
  }
  return outcome;
}

}  // namespace kiln::bench
