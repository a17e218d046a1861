#ifndef KILN_JIT_KERNEL_CACHE_H_
#define KILN_JIT_KERNEL_CACHE_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "kiln/core/isa.h"
#include "kiln/core/tile_abi.h"
#include "kiln/jit/emitter.h"

namespace kiln {

// Generates each kernel once, at first use, and keeps it until the cache is destroyed. It has no
// lock, so a look-up never waits for another key's kernel and a fork can happen at any moment.
//
// Past `budget_bytes`, a new tile key is served by a general kernel: run-time k and no epilogue.
// Those, and packers, may take kReserveBytes more. After that, compiled-in code serves.
class KernelCache final : public KernelProvider {
 public:
  static constexpr int64_t kReserveBytes = int64_t{8} << 20;

  struct Stats {
    int64_t hits, misses, bytes, compile_nanoseconds, failures;
  };

  // Packers are generated for `isa`. A tile key names its own.
  KernelCache(Isa isa, int64_t budget_bytes) : isa_(isa), budget_bytes_(budget_bytes) {}
  KernelCache(const KernelCache&) = delete;
  KernelCache& operator=(const KernelCache&) = delete;
  ~KernelCache() override;

  const TileKernel& FindTile(const TileKey& key) override;
  PackFunction FindPacker(const PackKey& key) override;
  PackFunction FindQuantizer(const QuantizerKey& key) override;

  // For a caller that reuses kernels that it found earlier.
  void CountHit();
  Stats stats() const;

 private:
  struct Entry;
  using Generator = absl::FunctionRef<absl::StatusOr<Code>()>;
  // Apart, so that threads do not fight over one cache line.
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  // Null if the key is new and the cache already holds `limit_bytes`, or if generating it failed.
  const Entry* Find(absl::string_view key, int64_t limit_bytes, bool has_epilogue,
                    Generator generate);
  PackFunction FindPackFunction(absl::string_view key, Generator generate);
  void Complete(Entry& entry, Generator generate);
  int64_t ReserveLimit() const {
    return std::min(budget_bytes_, INT64_MAX - kReserveBytes) + kReserveBytes;
  }

  const Isa isa_;
  const int64_t budget_bytes_;
  std::array<std::atomic<Entry*>, 2048> buckets_{};
  std::array<Counter, 16> hits_;
  std::atomic<int64_t> misses_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> compile_nanoseconds_ = 0;
  std::atomic<int64_t> failures_ = 0;
};

}  // namespace kiln

#endif  // KILN_JIT_KERNEL_CACHE_H_
