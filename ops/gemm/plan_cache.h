#ifndef KILN_OPS_GEMM_PLAN_CACHE_H_
#define KILN_OPS_GEMM_PLAN_CACHE_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/ops/gemm/prepared_gemm.h"
#include "kiln/ops/gemm/recorded_call.h"
#include "kiln/ops/planner/problem.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// How a call is to be spread over threads.
struct Threading {
  Workers workers;
  // The caller supplies scratch or shares. It then gets only the tunings that were loaded with the
  // context, so that its shares agree on a schedule and the size of its scratch stays fixed.
  bool caller_owned = false;

  static Threading Of(const Engine& engine, const Resources& resources) {
    return {{resources.shares > 0 ? resources.shares : engine.threads(), resources.shares > 0},
            resources.shares > 0 || resources.scratch.data() != nullptr};
  }
};

// Plans a problem with the engine's kernels and tunings.
void PrepareOn(Engine& engine, const Problem& problem, Threading threading, PreparedGemm& gemm);
// A few sentences on how it will run.
std::string Summarize(const Engine& engine, const Problem& problem, Threading threading,
                      const PreparedGemm& gemm);

// What a calling thread keeps between calls, so that a warm one neither plans nor allocates: the
// products that it prepared lately, and the scratch of all their tasks. The oldest product gives
// way, so any kCapacity of them can take turns.
class PlanCache {
 public:
  static constexpr size_t kCapacity = 64;

  struct Entry {
    uint64_t engine = 0;
    uint64_t epoch = 0;
    uint64_t owner = 0;  // A SmallCall's, so that each small plan keeps its own recording.
    Workers workers;
    Problem problem;
    PreparedGemm gemm;
    RecordedCall recording;
  };

  // Recalls the product, or prepares it. `small` is the same call, if it may be recorded.
  Entry& Find(Engine& engine, const Problem& problem, Threading threading, const SmallCall* small);

  // Runs a small call from its recording, before anything about it is checked. False if there is
  // none.
  bool Repeat(const SmallCall& small, Engine& engine) {
    Entry* const entry = latest_small_[PlaceOf(small)];
    if (entry == nullptr || entry->epoch != engine.epoch() ||
        !entry->recording.Repeat(small, engine, scratch_.data()))
      return false;
    ++repeated_calls_;
    return true;
  }
  int64_t repeated_calls() const { return repeated_calls_; }

  // It only grows.
  Blob& scratch() { return scratch_; }

 private:
  static constexpr uint64_t kHashFactor = 0x9E3779B97F4A7C15;

  static size_t PlaceOf(const SmallCall& small) {
    const auto extent = [](const Layout& layout, int axis) {
      return static_cast<uint64_t>(layout.extents[axis]);
    };
    return (small.owner ^ extent(small.c.layout(), 0) << 20 ^ extent(small.c.layout(), 1) << 30 ^
            extent(small.a.layout(), 1) << 40) *
               kHashFactor >>
           57;
  }

  Blob scratch_;
  int64_t repeated_calls_ = 0;
  // Only a guess at which entry a call is for, since the entry checks.
  std::array<Entry*, 2 * kCapacity> latest_small_ = {};
  size_t oldest_ = 0;
  std::array<uint64_t, kCapacity> hashes_ = {};
  std::array<Entry, kCapacity> entries_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_PLAN_CACHE_H_
