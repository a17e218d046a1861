#ifndef KILN_OPS_TUNING_TUNING_TABLE_H_
#define KILN_OPS_TUNING_TUNING_TABLE_H_

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kiln/ops/planner/planner.h"
#include "kiln/ops/tuning/tuner.h"

namespace kiln {

// These are zero-terminated, and not strings since planning allocates nothing.
std::array<char, 32> BlocksName(const QuantLayout& blocks);
// What a tuning is for. It leaves out the epilogue, so that layers of one shape share a tuning.
std::array<char, 320> TuningKey(const Problem& problem, const KernelFamily& family, int threads);

// A context's tunings, and the problems that it is recording. Look-ups take no lock.
class TuningTable {
 public:
  // While this is set, every problem gets its tuning. The tuner sets it on a private context, which
  // one thread uses.
  struct Trial {
    Tuning tuning;                   // For every problem.
    std::optional<Problem> planned;  // The last one.
  };

  // Call it before any other method.
  absl::Status Load(const std::string& path);
  std::optional<Trial>& trial() { return trial_; }

  // With `only_loaded`, the answer never changes.
  Tuning Find(const Problem& problem, const KernelFamily& family, int threads, bool only_loaded);
  // For a Description. Empty if there are no tunings at all.
  std::string Describe(const Problem& problem, const KernelFamily& family, int threads,
                       bool only_loaded) const;
  void Add(const std::string& key, const Tuning& tuning);

  bool recording() const { return recording_.load(std::memory_order_relaxed); }
  void StartRecording() { recording_ = true; }
  void Record(const TuningProblem& problem);
  std::vector<TuningProblem> StopRecording();

 private:
  struct Entry {
    std::string key;
    Tuning tuning;
    const Entry* older;
  };

  static const Entry* Search(const Entry* newest, const Problem& problem,
                             const KernelFamily& family, int threads);

  std::atomic<bool> recording_ = false;
  std::atomic<const Entry*> newest_ = nullptr;
  const Entry* newest_loaded_ = nullptr;
  std::string ignored_;  // What the file has for other CPUs, as a sentence.
  std::optional<Trial> trial_;

  // These two change under a lock.
  std::deque<Entry> entries_;
  std::map<std::string, TuningProblem> recorded_;
};

}  // namespace kiln

#endif  // KILN_OPS_TUNING_TUNING_TABLE_H_
