#ifndef KILN_BENCH_HARNESS_CONTEST_H_
#define KILN_BENCH_HARNESS_CONTEST_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace kiln::bench {

// One way of doing a job. A library that has several enters each under the same name, and is
// judged by its fastest.
struct Contender {
  std::string name;
  std::string implementation;
  std::function<absl::Status()> call;
  // If set, it runs untimed before every call, and nothing is warmed up: for timing first calls.
  std::function<absl::Status()> reset;
  // Takes the place of the contest's check, for one whose result has another form.
  std::function<absl::Status(const Contender&)> check;
  // Shown with a ratio of its own, but never taken as the rival: it does not do quite the same job.
  bool apart = false;
};

// The kinds of multiply-add that a CPU does at different rates.
enum class Arithmetic : uint8_t {
  kF32,
  kInt8,
  kNarrowInt,  // Weights so narrow that many products can be summed in 16 bits.
};

// A job and those who do it, Kiln first. The functions own all that they touch.
struct Contest {
  std::vector<Contender> contenders;
  // Makes one call and says whether its result is right.
  std::function<absl::Status(const Contender&)> check;
  // What one call does. The rate shown is of the first that isn't zero; with neither, the time is.
  double operations = 0;
  double bytes = 0;
  bool bytes_come_from_dram = false;
  Arithmetic arithmetic = Arithmetic::kF32;
  // Further figures to report, asked for after the last round with the ratio to the rival.
  std::function<std::map<std::string, double>(double ratio)> figures;
};

// A contest is prepared only when selected, because it may hold a gigabyte.
struct Case {
  std::string name;
  std::function<absl::StatusOr<Contest>()> prepare;
};

// Times contenders in short turns, so that a drift in the machine's speed touches all alike.
// While it lives, each thread of the process is pinned; every contender must have been called
// before, so that its threads exist.
class Race {
 public:
  explicit Race(const std::vector<Contender>& contenders);
  ~Race();
  Race(const Race&) = delete;
  Race& operator=(const Race&) = delete;

  // Gives each contender one turn.
  absl::Status RunRound();

  size_t rounds() const { return rounds_; }
  double elapsed_seconds() const;
  // The seconds that a call took, in each round so far.
  const std::vector<double>& seconds(size_t contender) const { return seconds_[contender]; }
  // Whether other programs took so much of the CPUs that the ratios mean little: a library whose
  // threads meet at barriers suffers more from that than one whose threads don't.
  bool Disturbed() const;

 private:
  const std::vector<Contender>& contenders_;
  std::vector<int> cpus_;
  std::vector<std::vector<double>> seconds_;
  size_t rounds_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double waited_at_start_;
};

absl::StatusOr<double> SecondsPerCall(const Contender& contender, int64_t calls);
double Median(std::vector<double> values);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_CONTEST_H_
