#ifndef KILN_OPS_RUNTIME_CONTEXT_H_
#define KILN_OPS_RUNTIME_CONTEXT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kiln/core/base/api.h"
#include "kiln/core/platform/isa.h"
#include "kiln/ops/runtime/executor.h"

namespace kiln {

struct ContextOptions {
  // The host's parallel-for. It must outlive the context and its plans. Null gives Kiln's own pool.
  Executor* executor = nullptr;
  // At most this many threads. Zero takes KILN_THREADS, or else all that the executor or the
  // process's affinity and CPU quota allow. Kiln's own pool has at most two for each CPU.
  int threads = 0;
  // Use nothing beyond this ISA. Unset takes KILN_ISA, or else the best that the CPU has.
  std::optional<Isa> isa = std::nullopt;
  // Past this much generated code, new shapes share a finite set of general kernels.
  int64_t code_budget_bytes = int64_t{32} << 20;
  // Treat denormal inputs and results as zero. This changes results that involve them.
  bool flush_denormals = false;
  // What Tune or `kiln tune` wrote. Empty takes KILN_TUNING, if that is set.
  std::string tuning_file = {};
};

struct ContextInfo {
  std::string cpu;
  Isa isa = Isa::kPortable;
  std::string isa_reason;
  int64_t l1_bytes = 0;
  int64_t l2_bytes = 0;
  int64_t l3_bytes = 0;
  int cores = 0;
  int threads = 0;
};

struct KernelCacheStats {
  int64_t hits = 0;
  int64_t kernels = 0;     // Generated so far: one for each miss.
  int64_t code_bytes = 0;  // Of all those kernels.
  int64_t compile_nanoseconds = 0;
  // Kernels that cannot be generated, and are served by compiled-in ones. Lack of memory does not
  // count, since a later call tries again.
  int64_t failures = 0;
};

class Engine;
class PackerProvider;

// The threads, the ISA and the generated code that operations use. Copies share them, and plans
// keep them alive. Safe to use from many threads at once.
class Context {
 public:
  // A bad option or environment variable shows in status(), and fails every operation.
  KILN_API explicit Context(const ContextOptions& options = {});

  // The context of calls that name none. It has default options and is never destroyed.
  KILN_API static const Context& Default();

  // It never changes.
  KILN_API absl::Status status() const;
  // What the context chose. The ISA and the threads mean nothing unless status() is ok.
  KILN_API ContextInfo info() const;
  // The counts so far. Calls on other threads may be changing them.
  KILN_API KernelCacheStats cache_stats() const;

  // The generated packers, for Input::Panel. They live as long as the context.
  KILN_API PackerProvider& packers() const;

 private:
  friend Engine& EngineOf(const Context& context);
  friend Context UntunedContext(const ContextOptions& options);
  Context(const ContextOptions& options, bool loads_tunings);

  std::shared_ptr<Engine> engine_;
};

// The library's release, such as "0.1.0". The text is static.
KILN_API const char* Version();

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_CONTEXT_H_
