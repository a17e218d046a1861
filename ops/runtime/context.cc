#include "kiln/ops/runtime/context.h"

#include <new>

#include "kiln/core/base/made_once.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/version.h"

namespace kiln {
namespace {

Context NewDefaultContext() {
  Context context;
  // A tuning file that could not be opened for now must not fail every later call.
  if (absl::IsResourceExhausted(context.status())) throw std::bad_alloc();
  return context;
}

}  // namespace

Context::Context(const ContextOptions& options) : Context(options, /*loads_tunings=*/true) {}

Context::Context(const ContextOptions& options, bool loads_tunings)
    : engine_(std::make_shared<Engine>(options, loads_tunings)) {}

Context UntunedContext(const ContextOptions& options) { return {options, /*loads_tunings=*/false}; }

const Context& Context::Default() { return MadeOnce<NewDefaultContext>(); }

absl::Status Context::status() const { return engine_->status(); }

ContextInfo Context::info() const {
  const CpuFacts& cpu = HostCpu();
  return {cpu.name,     engine_->isa().isa, engine_->isa().reason, cpu.l1_bytes, cpu.l2_bytes,
          cpu.l3_bytes, cpu.cores,          engine_->threads()};
}

KernelCacheStats Context::cache_stats() const {
  const KernelCache::Stats stats = engine_->cache().stats();
  return {stats.hits, stats.kernels, stats.code_bytes, stats.compile_nanoseconds, stats.failures};
}

PackerProvider& Context::packers() const { return engine_->cache(); }

#define KILN_QUOTED(major, minor, patch) #major "." #minor "." #patch
#define KILN_DOTTED(major, minor, patch) KILN_QUOTED(major, minor, patch)

const char* Version() {
  return KILN_DOTTED(KILN_VERSION_MAJOR, KILN_VERSION_MINOR, KILN_VERSION_PATCH);
}

}  // namespace kiln
