#include "kiln/ops/gemm/plan_cache.h"

#include "absl/strings/str_cat.h"
#include "kiln/ops/planner/planner.h"
#include "kiln/ops/runtime/verbose.h"
#include "kiln/ops/tuning/tuning_table.h"

namespace kiln {

void PrepareOn(Engine& engine, const Problem& problem, Threading threading, PreparedGemm& gemm) {
  const KernelFamily& family = engine.Family(problem.kind);
  const Tuning tuning = engine.tunings().Find(problem, family, threading.workers.count,
                                              /*only_loaded=*/threading.caller_owned);
  gemm.Prepare(problem, ChooseSchedule(problem, family, HostCpu(), threading.workers, tuning));
}

std::string Summarize(const Engine& engine, const Problem& problem, Threading threading,
                      const PreparedGemm& gemm) {
  return absl::StrCat(gemm.schedule().Describe(problem),
                      engine.tunings().Describe(problem, engine.Family(problem.kind),
                                                threading.workers.count, threading.caller_owned),
                      " ISA: ", engine.isa().reason);
}

PlanCache::Entry& PlanCache::Find(Engine& engine, const Problem& problem, Threading threading,
                                  const SmallCall* small) {
  // Epoch 0 has only the loaded tunings, so those entries serve both kinds of caller.
  const uint64_t epoch = threading.caller_owned ? 0 : engine.epoch();
  const uint64_t owner = small != nullptr ? small->owner : 0;
  uint64_t hash =
      engine.id() + (epoch << 16) + (static_cast<uint64_t>(threading.workers.count) << 32);
  for (const int64_t part : {problem.lhs.lines, problem.rhs.lines, problem.depth,
                             int64_t{problem.epilogue.step_count}, static_cast<int64_t>(owner)})
    hash = (hash ^ static_cast<uint64_t>(part)) * kHashFactor;
  const auto found = [&](Entry& entry) -> Entry& {
    if (small != nullptr) latest_small_[PlaceOf(*small)] = &entry;
    return entry;
  };
  for (size_t i = 0; i < kCapacity; ++i) {
    Entry& entry = entries_[i];
    if (hashes_[i] == hash && entry.engine == engine.id() && entry.epoch == epoch &&
        entry.owner == owner && entry.workers == threading.workers && entry.problem == problem) {
      engine.cache().CountHit();
      return found(entry);
    }
  }
  const size_t slot = oldest_++ % kCapacity;
  Entry& entry = entries_[slot];
  hashes_[slot] = hash;
  entry.engine = engine.id();
  entry.epoch = epoch;
  entry.owner = owner;
  entry.workers = threading.workers;
  entry.problem = problem;
  entry.recording.Forget();
  PrepareOn(engine, problem, {threading.workers, epoch == 0}, entry.gemm);
  ReportPlan(engine, [&] { return Summarize(engine, problem, threading, entry.gemm); });
  return found(entry);
}

}  // namespace kiln
