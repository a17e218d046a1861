// The native half of the package. The modules in kiln/ give it defaults and documentation, and
// check every argument but the arrays and the activation.

#include <nanobind/stl/string.h>

#include <atomic>
#include <memory>
#include <new>

#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {
namespace {

// Runs on the threads of an OpenMP library that the process has already loaded. GCC's, LLVM's and
// Intel's all have this entry point, which is what a parallel region compiles to.
class OpenMpExecutor final : public Executor {
 public:
  using GompParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  OpenMpExecutor(GompParallel parallel, int threads) : parallel_(parallel), threads_(threads) {}

  int concurrency() const override { return threads_; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    // The team may be smaller than asked for.
    std::atomic<int> next = 0;
    auto body = [&] {
      for (int index = next++; index < count; index = next++) task(index);
    };
    // Always the whole team: GCC's library ends the threads that a region leaves out.
    parallel_([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body, threads_, 0);
  }

 private:
  GompParallel parallel_;
  int threads_;
};

void InitContext(HostContext* self, int threads, uintptr_t gomp_parallel) {
  std::shared_ptr<Executor> executor;
  if (gomp_parallel != 0)
    executor = std::make_shared<OpenMpExecutor>(
        reinterpret_cast<OpenMpExecutor::GompParallel>(gomp_parallel), threads);
  const Context context({.executor = executor.get(), .threads = threads});
  Check(context.status());
  new (self) HostContext{executor, context};
}

nb::dict InfoOfContext(const HostContext& host) {
  const ContextInfo info = host.context.info();
  const KernelCacheStats stats = host.context.cache_stats();
  nb::dict result;
  result["version"] = Version();
  result["cpu"] = info.cpu;
  result["isa"] = IsaName(info.isa);
  result["isa_reason"] = info.isa_reason;
  result["cores"] = info.cores;
  result["threads"] = info.threads;
  result["kernels"] = stats.kernels;
  result["code_bytes"] = stats.code_bytes;
  return result;
}

}  // namespace

NB_MODULE(_kiln, module) {  // NOLINT(performance-unnecessary-value-param)
  // Models often outlive the interpreter's last collection.
  nb::set_leak_warnings(false);
  ImportNumPy();
  ParkTerminatedThreadsAtExit();
  module.attr("version") = Version();
  nb::class_<HostContext>(module, "Context")
      .def("__init__", InitContext)
      .def("info", InfoOfContext);
  DefineWeights(module);
  DefineFiles(module);
  DefineMatMul(module);
  DefineConv(module);
  DefineAttention(module);
  DefineTuning(module);
  DefineTorchHost(module);
  DefineTorchProducts(module);
  DefineTorchElementwise(module);
}

}  // namespace kiln::python
