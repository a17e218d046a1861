#ifndef KILN_JIT_RUNTIME_KERNEL_CACHE_H_
#define KILN_JIT_RUNTIME_KERNEL_CACHE_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/core/platform/code/executable_memory.h"
#include "kiln/core/platform/isa.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

struct WinogradArgs;
struct WinogradKey;
using WinogradFunction = void (*)(const WinogradArgs*);

// Generates each kernel once, at first use, and keeps it until the cache is destroyed. A look-up
// takes no lock, so it never waits for another key's kernel and a fork can happen at any moment.
//
// As it fills, new keys share more and more general kernels:
//
//     up to 3/4 of the budget    the key as it is
//     up to the budget           any k
//     in the reserve beyond it   any k and no epilogue; packers of whole blocks of depth
//
// The last set is finite for a given list of panel formats. If even the reserve is spent,
// compiled-in code serves. It also serves while memory or descriptors are short, but then each
// look-up tries again.
class KernelCache final : public KernelProvider {
 public:
  static constexpr int64_t kReserveBytes = int64_t{64} << 20;
  // What FindTile gives while memory is short. Unlike its other results, it must not be remembered.
  static constexpr TileKernel kCompiledInForNow = {};

  struct Stats {
    int64_t hits, kernels, code_bytes, compile_nanoseconds, failures;
  };

  // Packers are generated for `isa`. A tile key names its own.
  KernelCache(Isa isa, int64_t budget_bytes);
  KernelCache(const KernelCache&) = delete;
  KernelCache& operator=(const KernelCache&) = delete;
  ~KernelCache() override;

  const TileKernel& FindTile(const TileKey& key) override;
  PackFunction FindPacker(const PackKey& key) override;
  PackFunction FindQuantizer(const QuantizerKey& key) override;
  SoftmaxFunction FindSoftmax(SoftmaxKey key) override;
  // Null where there is no generated one. Those with an epilogue stop at the budget.
  WinogradFunction FindWinograd(const WinogradKey& key);
  // Null where there is no generated one. These have no general form, and stop at the budget.
  SlidingFunction FindSliding(const SlidingKey& key);

  // For a caller that reuses kernels that it found earlier.
  void CountHit();
  Stats stats() const;

 private:
  struct Entry;
  using Generator = absl::FunctionRef<absl::StatusOr<Code>()>;
  // A cache line each, so that threads that count hits do not contend.
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  // Null if the key is new and the cache already holds `limit_bytes`, or if it cannot be generated.
  // kCompiledInForNow if memory ran out. `traits` gives every field of the result but its function.
  const TileKernel* Find(absl::string_view key, int64_t limit_bytes, TileKernel traits,
                         Generator generate);
  PackFunction FindPackFunction(absl::string_view key, int depth_tail, Generator generate);
  bool Complete(Entry& entry, Generator generate);

  const Isa isa_;
  const int64_t exact_limit_;
  const int64_t budget_bytes_;
  const int64_t reserve_limit_;
  ExecutableMemory memory_;
  std::array<std::atomic<Entry*>, 4096> buckets_{};
  std::array<Counter, 16> hits_;
  std::atomic<int64_t> kernels_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> compile_nanoseconds_ = 0;
  std::atomic<int64_t> failures_ = 0;
};

}  // namespace kiln

#endif  // KILN_JIT_RUNTIME_KERNEL_CACHE_H_
