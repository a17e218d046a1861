#ifndef KILN_OPS_RUNTIME_ENGINE_H_
#define KILN_OPS_RUNTIME_ENGINE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/jit/runtime/kernel_cache.h"
#include "kiln/ops/runtime/context.h"

namespace kiln {

inline constexpr int kMaxThreads = 4096;

// Never zero, and unlike an address never reused.
uint64_t NewId();

class TuningTable;

// The state that copies of a Context share: the ISA, the threads, the kernel cache and the tunings.
class Engine {
 public:
  Engine(const ContextOptions& options, bool loads_tunings);
  ~Engine();

  const absl::Status& status() const { return status_; }
  uint64_t id() const { return id_; }
  const IsaChoice& isa() const { return isa_; }
  int threads() const { return threads_; }
  bool flushes_denormals() const { return flush_denormals_; }
  KernelCache& cache() { return *cache_; }
  const KernelFamily& Family(ProductKind kind) const;
  // Null if the engine has a pool of its own.
  Executor* host_executor() const { return own_pool_ == nullptr ? executor_ : nullptr; }

  TuningTable& tunings() const { return *tunings_; }
  // It advances whenever the tunings change, which makes threads' cached plans stale.
  uint64_t epoch() const { return epoch_.load(std::memory_order_acquire); }
  void NextEpoch() { ++epoch_; }

  // Runs `count` tasks, at most threads(), each in Kiln's floating-point mode. Gives the first
  // error that a task returns, and rethrows the first exception on the calling thread.
  absl::Status RunTasks(int count, absl::FunctionRef<absl::Status(int)> task);

  // Gives each task a range of `count` equal items, on as many threads as moving `bytes` is worth.
  absl::Status RunRanges(int64_t count, int64_t bytes, absl::FunctionRef<absl::Status(Range)> task);

 private:
  absl::Status Configure(const ContextOptions& options);
  absl::Status LoadTunings(const std::string& file);

  uint64_t id_;
  std::atomic<uint64_t> epoch_ = 0;
  bool flush_denormals_;
  IsaChoice isa_;
  int threads_ = 1;
  std::unique_ptr<Executor> own_pool_;
  Executor* executor_ = nullptr;
  std::unique_ptr<KernelCache> cache_;
  std::unique_ptr<TuningTable> tunings_;
  absl::Status status_;
};

inline Engine& EngineOf(const Context& context) { return *context.engine_; }

// A context that reads no tuning file, whatever KILN_TUNING says.
Context UntunedContext(const ContextOptions& options);

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_ENGINE_H_
