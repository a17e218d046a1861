#include <algorithm>
#include <memory>

#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln::c {
namespace {

class CallbackExecutor final : public Executor {
 public:
  explicit CallbackExecutor(const kiln_context_options& options) : options_(options) {}

  int concurrency() const override { return options_.threads; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    options_.parallel_for(
        options_.user, count,
        [](void* argument, int32_t i) { (*static_cast<decltype(task)*>(argument))(i); }, &task);
  }

 private:
  kiln_context_options options_;
};

absl::Status CreateContext(const kiln_context_options* tagged, kiln_context** result) {
  KILN_ASSIGN_OR_RETURN(const kiln_context_options given, ReadOptions(tagged));
  std::shared_ptr<Executor> executor;
  if (given.parallel_for != nullptr) {
    if (given.threads == 0)
      return absl::InvalidArgumentError(
          "set threads to the number of tasks that parallel_for can run at once.");
    executor = std::make_shared<CallbackExecutor>(given);
  }
  ContextOptions options = {.executor = executor.get(),
                            .threads = given.threads,
                            .flush_denormals = given.flush_denormals != 0};
  if (given.code_budget_bytes != 0)
    options.code_budget_bytes =
        static_cast<int64_t>(std::min<size_t>(given.code_budget_bytes, INT64_MAX));
  if (given.tuning_file != nullptr) options.tuning_file = given.tuning_file;
  if (given.isa != nullptr) {
    KILN_ASSIGN_OR_RETURN(options.isa, ParseIsa(given.isa));
  }
  const Context context(options);
  KILN_RETURN_IF_ERROR(context.status());
  *result = new kiln_context{executor, context};
  return absl::OkStatus();
}

}  // namespace

extern "C" {

KILN_API kiln_status kiln_context_create(const kiln_context_options* options,
                                         kiln_context** context) {
  return Guard(__func__, {{"context", context}}, [&] { return CreateContext(options, context); });
}

KILN_API kiln_status kiln_context_get_info(const kiln_context* context, kiln_context_info* info) {
  return Guard(__func__, {{"info", info}}, [&] {
    KILN_RETURN_IF_ERROR(ToContext(context).status());
    const ContextInfo facts = ToContext(context).info();
    const KernelCacheStats stats = ToContext(context).cache_stats();
    const kiln_context_info all = {0,
                                   IsaName(facts.isa),
                                   facts.threads,
                                   stats.kernels,
                                   static_cast<size_t>(stats.code_bytes),
                                   EngineOf(ToContext(context)).isa().reason.c_str()};
    return CopyInfo(&all, sizeof all, info);
  });
}

KILN_API void kiln_context_destroy(kiln_context* context) { delete context; }
}
}  // namespace kiln::c
