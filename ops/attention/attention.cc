#include "kiln/ops/attention/attention.h"

#include <atomic>
#include <new>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/core/tensor/element.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/attention/attention_loop.h"
#include "kiln/ops/gemm/placeholders.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/ops/runtime/scratch.h"
#include "kiln/ops/runtime/verbose.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

AttentionSchedule ScheduleOn(const Engine& engine, const AttentionCall& call, int shares) {
  return {call, engine.Family(ProductKind::kF32), shares > 0 ? shares : engine.threads()};
}

std::string SummarizeAttention(const Engine& engine, const AttentionCall& call,
                               const AttentionSchedule& schedule) {
  return absl::StrCat("Attention of ", schedule.Describe(call), " ISA: ", engine.isa().reason);
}

int64_t AttentionBytes(const AttentionSchedule& schedule, int shares) {
  return kScratchAlignment + (shares > 0 ? 1 : schedule.tasks) * schedule.scratch.bytes;
}

// Neighbouring units take nearly as long, and a causal mask shortens them steadily. So they are
// dealt to the shares back and forth.
void RunShare(AttentionLoop& loop, const AttentionCall& call, const AttentionSchedule& schedule,
              int share) {
  const int64_t tasks = schedule.tasks;
  for (int64_t round = 0; round * tasks < schedule.units(); ++round) {
    const int64_t index = round * tasks + (round % 2 == 0 ? share : tasks - 1 - share);
    if (index < schedule.units()) loop.Run(schedule.Unit(call, index));
  }
}

std::vector<float> CopyOfValues(const TensorView& values) {
  std::vector<float> copy(values.rank() == 0 ? 0 : values.extent(0));
  for (int64_t i = 0; i < std::ssize(copy); ++i)
    copy[i] = static_cast<float>(ReadElement(values.data(), values.dtype(), i * values.stride(0)));
  return copy;
}

}  // namespace

absl::Status Attention(const Context& context, const AttentionInputs& inputs,
                       const MutableView& output, const AttentionOptions& options,
                       const Resources& resources) try {
  Engine& engine = EngineOf(context);
  KILN_RETURN_IF_ERROR(engine.status());
  KILN_RETURN_IF_ERROR(CheckShare("Attention", resources.share, resources.shares));
  KILN_ASSIGN_OR_RETURN(const AttentionCall call,
                        AttentionCall::Of(inputs, output, options, /*query_only=*/false));
  if (call.empty()) return absl::OkStatus();
  const AttentionSchedule schedule = ScheduleOn(engine, call, resources.shares);
  // Not for each number of keys, which would be a line for every token.
  ReportPlanIfNew(engine,
                  absl::HashOf(call.heads, call.kv_heads, call.queries, call.depth, schedule.tasks),
                  [&] { return SummarizeAttention(engine, call, schedule); });

  const int64_t bytes = AttentionBytes(schedule, resources.shares);
  const Borrowed<Blob> own;
  // A cache grows by a key at a time, and should seldom make this allocate.
  if (resources.scratch.data() == nullptr && own->size() < bytes)
    KILN_RETURN_IF_ERROR(own->Ensure(bytes + bytes / 2));
  std::byte* scratch = nullptr;
  KILN_RETURN_IF_ERROR(FindScratch("Attention", resources, bytes, *own, scratch));

  if (resources.share >= schedule.tasks) return absl::OkStatus();
  std::atomic<int64_t> next = 0;
  return engine.RunTasks(resources.shares > 0 ? 1 : schedule.tasks, [&](int task) {
    AttentionLoop loop(call, schedule, engine.cache(), scratch + task * schedule.scratch.bytes);
    if (resources.shares > 0) {
      RunShare(loop, call, schedule, resources.share);
      return absl::OkStatus();
    }
    for (int64_t index = next++; index < schedule.units(); index = next++)
      loop.Run(schedule.Unit(call, index));
    return absl::OkStatus();
  });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<int64_t> AttentionScratchBytes(const Context& context, const AttentionInputs& inputs,
                                              const MutableView& output,
                                              const AttentionOptions& options, int shares) try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_RETURN_IF_ERROR(CheckShare("Attention", 0, shares));
  KILN_ASSIGN_OR_RETURN(const AttentionCall call,
                        AttentionCall::Of(inputs, output, options, /*query_only=*/true));
  return call.empty() ? 0 : AttentionBytes(ScheduleOn(EngineOf(context), call, shares), shares);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<Description> DescribeAttention(const Context& context, const AttentionInputs& inputs,
                                              const MutableView& output,
                                              const AttentionOptions& options) try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_ASSIGN_OR_RETURN(const AttentionCall call,
                        AttentionCall::Of(inputs, output, options, /*query_only=*/true));
  if (call.empty()) return Description{.summary = "The output is empty, so no kernel runs."};
  const AttentionSchedule schedule = ScheduleOn(EngineOf(context), call, /*shares=*/0);
  KernelLister lister(EngineOf(context).isa().isa);
  AttentionKernels(call, schedule, lister).FindFor(schedule.largest);
  return Description{SummarizeAttention(EngineOf(context), call, schedule), lister.listing()};
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

struct AttentionPlan::State {
  Context context;
  AttentionOptions options;
  std::vector<float> slopes;
  std::vector<float> sinks;
};

absl::Status AttentionPlan::Run(const AttentionInputs& inputs, const MutableView& output,
                                const Resources& resources) const {
  return Attention(state_->context, inputs, output, state_->options, resources);
}

absl::StatusOr<int64_t> AttentionPlan::ScratchBytes(const AttentionInputs& inputs,
                                                    const MutableView& output, int shares) const {
  return AttentionScratchBytes(state_->context, inputs, output, state_->options, shares);
}

absl::Status AttentionPlan::WarmUp(const AttentionInputs& inputs, const MutableView& output,
                                   const Resources& resources) const try {
  KILN_RETURN_IF_ERROR(ScratchBytes(inputs, output, resources.shares).status());
  Placeholders placeholders;
  AttentionInputs unmasked;  // With no mask, nothing is skipped.
  KILN_ASSIGN_OR_RETURN(unmasked.q, placeholders.For(inputs.q));
  KILN_ASSIGN_OR_RETURN(unmasked.k, placeholders.For(inputs.k));
  KILN_ASSIGN_OR_RETURN(unmasked.v, placeholders.For(inputs.v));
  if (inputs.key_rows.rank() != 0) {  // Zeros, so that the keys are gathered.
    KILN_ASSIGN_OR_RETURN(unmasked.key_rows, placeholders.For(inputs.key_rows));
  }
  KILN_ASSIGN_OR_RETURN(const MutableView result, placeholders.Make(output.layout()));
  return Run(unmasked, result, resources);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<Description> AttentionPlan::Describe(const AttentionInputs& inputs,
                                                    const MutableView& output) const {
  return DescribeAttention(state_->context, inputs, output, state_->options);
}

absl::StatusOr<AttentionPlan> PlanAttention(const Context& context,
                                            const AttentionOptions& options) try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_RETURN_IF_ERROR(CheckAttentionOptions(options));
  auto state = std::make_shared<AttentionPlan::State>(AttentionPlan::State{
      context, options, CopyOfValues(options.alibi_slopes), CopyOfValues(options.sinks)});
  if (options.alibi_slopes.rank() != 0)
    state->options.alibi_slopes = View(state->slopes.data(), std::ssize(state->slopes));
  if (options.sinks.rank() != 0)
    state->options.sinks = View(state->sinks.data(), std::ssize(state->sinks));
  return AttentionPlan(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
