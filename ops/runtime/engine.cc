#include "kiln/ops/runtime/engine.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/code/executable_memory.h"
#include "kiln/core/platform/environment.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/platform/worker_thread.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/ops/tuning/tuning_table.h"

namespace kiln {

uint64_t NewId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

Engine::Engine(const ContextOptions& options, bool loads_tunings)
    : id_(NewId()),
      flush_denormals_(options.flush_denormals),
      tunings_(std::make_unique<TuningTable>()) {
  status_ = Configure(options);
  if (status_.ok() && loads_tunings) status_ = LoadTunings(options.tuning_file);
  cache_ = std::make_unique<KernelCache>(isa_.isa, options.code_budget_bytes);
}

Engine::~Engine() = default;

absl::Status Engine::Configure(const ContextOptions& options) {
  std::optional<Isa> cap = options.isa;
  if (cap && !IsKnown(*cap))
    return absl::InvalidArgumentError(
        StringPrintf("Context: %d is not an Isa.", static_cast<int>(*cap)));
  if (const char* name = Environment("KILN_ISA"); name != nullptr && !cap) {
    const absl::StatusOr<Isa> parsed = ParseIsa(name);
    if (!parsed.ok())
      return absl::InvalidArgumentError(absl::StrCat("KILN_ISA: ", parsed.status().message()));
    cap = *parsed;
  }
  int threads = options.threads;
  if (threads < 0 || threads > kMaxThreads) {
    return absl::InvalidArgumentError(StringPrintf(
        "Context: threads is %d; use 1 to %d, or 0 for the default.", threads, kMaxThreads));
  }
  if (const char* text = Environment("KILN_THREADS");
      text != nullptr && threads == 0 &&
      (!absl::SimpleAtoi(text, &threads) || threads < 1 || threads > kMaxThreads)) {
    return absl::InvalidArgumentError(
        StringPrintf("KILN_THREADS is \"%s\"; set it to a number from 1 to %d, or unset it.", text,
                     kMaxThreads));
  }
  if (options.code_budget_bytes < 0) {
    return absl::InvalidArgumentError(StringPrintf(
        "Context: code_budget_bytes is %d; it cannot be negative.", options.code_budget_bytes));
  }

  isa_ = SelectIsa(HostCpu(), cap);
  if (isa_.isa != Isa::kPortable) {
    ExecutableMemory memory;
    const auto probe = memory.Publish(std::array<uint8_t, 4>{});
    if (absl::IsPermissionDenied(probe.status()))
      isa_ = {.reason = std::string(probe.status().message())};
    else if (probe.ok() && memory.from_file())
      isa_.reason += "; written pages may not become executable, so code runs from memory files";
  }

  executor_ = options.executor;
  if (executor_ == nullptr) {
    // Each task packs its own copy of one operand, so many more tasks than CPUs only add work.
    own_pool_ = std::make_unique<ThreadPool>(threads != 0 ? std::min(threads, 2 * AllowedCpus())
                                                          : AvailableThreads());
    executor_ = own_pool_.get();
  }
  threads_ = std::clamp(executor_->concurrency(), 1, threads != 0 ? threads : kMaxThreads);
  return absl::OkStatus();
}

absl::Status Engine::LoadTunings(const std::string& file) {
  if (!file.empty()) return tunings_->Load(file);
  const char* path = Environment("KILN_TUNING");
  if (path == nullptr) return absl::OkStatus();
  const absl::Status loaded = tunings_->Load(path);
  return {loaded.code(), absl::StrCat("KILN_TUNING: ", loaded.message())};
}

const KernelFamily& Engine::Family(ProductKind kind) const {
  const KernelFamily& best = SelectFamily(kind, isa_.usable);
  if (best.isa != Isa::kAmx) return best;
  return SelectFamily(
      kind, ApplyAmxPermission({isa_.isa, isa_.usable, {}}, RequestAmxPermission()).usable);
}

absl::Status Engine::RunTasks(int count, absl::FunctionRef<absl::Status(int)> task) {
  if (count == 1) {
    const FpModeGuard guard(flush_denormals_);
    return task(0);
  }
  std::atomic<bool> failed = false;
  absl::Status error;
  std::exception_ptr exception;
  executor_->ParallelFor(count, [&](int index) {
    const FpModeGuard guard(flush_denormals_);
    try {
      absl::Status status = task(index);
      if (!status.ok() && !failed.exchange(true)) error = std::move(status);
    } catch (...) {
      if (!failed.exchange(true)) exception = std::current_exception();
    }
  });
  if (exception) std::rethrow_exception(exception);
  return error;
}

absl::Status Engine::RunRanges(int64_t count, int64_t bytes,
                               absl::FunctionRef<absl::Status(Range)> task) {
  if (bytes == 0) return absl::OkStatus();  // However large `count` is.
  // One thread moves this much in the time that it takes to wake another.
  constexpr int64_t kBytesPerTask = 64 << 10;
  const auto tasks =
      static_cast<int>(std::clamp<int64_t>(std::min(count, bytes / kBytesPerTask), 1, threads_));
  return RunTasks(tasks, [&](int i) { return task({count * i / tasks, count * (i + 1) / tasks}); });
}

}  // namespace kiln
