#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <cstdio>
#include <optional>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/threads.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/core/platform/cpu.h"

namespace kiln::bench {
namespace {

constexpr const char* kGgml = "ggml";
constexpr size_t kGraphNodes = 4;

std::optional<ggml_type> TypeNamed(absl::string_view name) {
  const std::optional<GgmlType> type =
      GgmlTypeOf(ParseWeightType(name).value_or(WeightType::kAuto));
  if (!type) return std::nullopt;
  return static_cast<ggml_type>(type->id);
}

ggml_backend_dev_t CpuDevice() { return ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0); }

// The plain one, and those that rearrange weights for faster kernels.
std::vector<ggml_backend_buffer_type_t> BufferTypes() {
  std::vector<ggml_backend_buffer_type_t> types = {ggml_backend_cpu_buffer_type()};
  const auto extras =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  for (auto* extra = extras(CpuDevice()); *extra != nullptr; ++extra) types.push_back(*extra);
  return types;
}

// Holds tensors and graphs, but not their elements.
std::shared_ptr<ggml_context> NewArena(size_t graphs) {
  const size_t bytes = 2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(kGraphNodes, false);
  return {ggml_init({.mem_size = (graphs + 1) * bytes, .no_alloc = true}), ggml_free};
}

struct Copies {
  std::shared_ptr<ggml_context> arena;
  std::shared_ptr<ggml_backend_buffer> buffer;
  std::vector<ggml_tensor*> tensors;  // None if the buffer's kernels don't take these weights.
};

absl::StatusOr<Copies> Load(const LayerWeights& weights, ggml_type type,
                            ggml_backend_buffer_type_t buffer_type) {
  Copies copies = {NewArena(weights.copies)};
  ggml_context* arena = copies.arena.get();
  while (copies.tensors.size() < weights.copies) {
    copies.tensors.push_back(ggml_new_tensor_2d(arena, type, weights.k, weights.n));
  }
  copies.buffer = {ggml_backend_alloc_ctx_tensors_from_buft(arena, buffer_type),
                   ggml_backend_buffer_free};
  if (copies.buffer == nullptr) return absl::ResourceExhaustedError("ggml is out of memory");
  ggml_tensor* row = ggml_new_tensor_2d(arena, GGML_TYPE_F32, weights.k, 1);
  if (!ggml_backend_dev_supports_op(CpuDevice(), ggml_mul_mat(arena, copies.tensors[0], row))) {
    return Copies{};
  }
  for (ggml_tensor* tensor : copies.tensors) {
    ggml_backend_tensor_set(tensor, weights.source.codes.data(), 0, weights.bytes());
  }
  return copies;
}

// A graph of one product for each copy, planned beforehand. It quantises A in every call.
Contender Multiplier(LayerProblem& problem, const Copies& copies) {
  const std::shared_ptr<ggml_context> arena = NewArena(copies.tensors.size());
  ggml_tensor* a = ggml_new_tensor_2d(arena.get(), GGML_TYPE_F32, problem.weights().k, problem.m());
  a->data = problem.a<float>();
  std::vector<ggml_cgraph*> graphs;
  for (ggml_tensor* w : copies.tensors) {
    ggml_tensor* c = ggml_mul_mat(arena.get(), w, a);
    c->data = problem.c<float>();
    ggml_build_forward_expand(
        graphs.emplace_back(ggml_new_graph_custom(arena.get(), kGraphNodes, false)), c);
  }
  const int threads = static_cast<int>(AllowedCpus().size());
  ggml_threadpool_params parameters = ggml_threadpool_params_default(threads);
  const std::shared_ptr<ggml_threadpool> pool(ggml_threadpool_new(&parameters),
                                              ggml_threadpool_free);
  ggml_cplan plan = ggml_graph_plan(graphs[0], threads, pool.get());
  const auto scratch = Allocate<uint8_t>(static_cast<int64_t>(plan.work_size) + 1);
  plan.work_data = scratch.get();
  return {kGgml, ggml_backend_buffer_name(copies.buffer.get()),
          [&problem, arena, graphs, pool, scratch, plan]() mutable {
            const ggml_status status = ggml_graph_compute(graphs[problem.NextCopy()], &plan);
            return status == GGML_STATUS_SUCCESS
                       ? absl::OkStatus()
                       : absl::InternalError(ggml_status_to_string(status));
          }};
}

Contenders GgmlLlmLayer(LayerProblem& problem) {
  LayerWeights& weights = problem.weights();
  std::vector<Contender> contenders;
  const std::optional<ggml_type> type = TypeNamed(weights.type.name);
  if (!type) return contenders;
  for (ggml_backend_buffer_type_t buffer_type : BufferTypes()) {
    KILN_ASSIGN_OR_RETURN(const auto copies,
                          weights.Prepared<Copies>(ggml_backend_buft_name(buffer_type), [&] {
                            return Load(weights, *type, buffer_type);
                          }));
    if (!copies->tensors.empty()) contenders.push_back(Multiplier(problem, *copies));
  }
  const bool must_repack = type == GGML_TYPE_Q4_0 && weights.n % 8 == 0;
  if (HostCpu().isas.Has(Isa::kAvx2) &&
      (ggml_cpu_has_avx2() == 0 || (must_repack && contenders.size() < 2))) {
    return absl::FailedPreconditionError(
        "this ggml lacks AVX2 or its repacking, so it is no baseline. Delete .deps/peers/ggml*, "
        "and run the benchmark again with no CMAKE_ARGS set.");
  }
  return contenders;
}

}  // namespace

Encoder GgmlEncoder(const std::string& type_name) {
  return [type = TypeNamed(type_name).value()](absl::Span<float> values, int64_t k) {
    ggml_cpu_init();
    const int64_t count = std::ssize(values);
    EncodedColumns encoded = {std::vector<std::byte>(ggml_row_size(type, count))};
    ggml_quantize_chunk(type, values.data(), encoded.codes.data(), 0, count / k, k, nullptr);
    ggml_get_type_traits(type)->to_float(encoded.codes.data(), values.data(), count);
    return encoded;
  };
}

Peer Ggml() {
  const auto log = [](ggml_log_level level, const char* text, void* /*user*/) {
    if (level != GGML_LOG_LEVEL_DEBUG) std::fputs(text, stderr);
  };
  ggml_log_set(log, nullptr);
  std::string version = absl::StrCat("ggml ", ggml_version(), " (", ggml_commit(), "), built with");
  const auto features = reinterpret_cast<ggml_backend_get_features_t>(
      ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_get_features"));
  for (const auto* feature = features(ggml_backend_cpu_reg()); feature->name != nullptr;
       ++feature) {
    absl::StrAppend(&version, " ", feature->name);
  }
  return {.name = kGgml, .version = version, .llm_layer = GgmlLlmLayer};
}

}  // namespace kiln::bench
