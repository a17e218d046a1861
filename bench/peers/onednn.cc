#include <dnnl_debug.h>

#include <array>
#include <dnnl.hpp>

#include "absl/strings/str_cat.h"
#include "kiln/bench/peers/peers.h"

namespace kiln::bench {
namespace {

using Memory = dnnl::memory;
using Tag = Memory::format_tag;

constexpr const char* kName = "onednn";

const dnnl::engine& Cpu() {
  static const auto* const kEngine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *kEngine;
}

absl::Status ToStatus(dnnl_status_t status) {
  return status == dnnl_success ? absl::OkStatus() : absl::InternalError(dnnl_status2str(status));
}

Memory::desc Matrices(int64_t batch, int64_t rows, int64_t cols, bool transposed = false) {
  if (batch == 1) return {{rows, cols}, Memory::data_type::f32, transposed ? Tag::ba : Tag::ab};
  return {{batch, rows, cols}, Memory::data_type::f32, transposed ? Tag::acb : Tag::abc};
}

Memory::desc PlainWeights(const MatMulShape& shape, WeightOrder order) {
  return Matrices(shape.batch, shape.k, shape.n, order == WeightOrder::kNxK);
}

dnnl::matmul::primitive_desc Describe(const MatMulShape& shape, const Memory::desc& weights) {
  return {Cpu(), Matrices(shape.batch, shape.m, shape.k), weights,
          Matrices(shape.batch, shape.m, shape.n)};
}

// The matmul primitive on weights in `order`, or reordered from that to the layout it likes best.
Contender Primitive(MatMulProblem& problem, WeightOrder order, bool reorder) {
  const Memory::desc plain = PlainWeights(problem.shape(), order);
  const auto description =
      Describe(problem.shape(),
               reorder ? Memory::desc(plain.get_dims(), plain.get_data_type(), Tag::any) : plain);
  dnnl::stream stream(Cpu());
  std::vector<Memory> weights;
  for (float* copy : problem.Weights(order)) {
    Memory source(plain, Cpu(), copy);
    if (description.weights_desc() == plain) {
      weights.push_back(source);
    } else {
      Memory& packed = weights.emplace_back(description.weights_desc(), Cpu());
      dnnl::reorder(source, packed).execute(stream, source, packed);
    }
  }
  stream.wait();
  const auto call = [&problem, stream, weights, primitive = dnnl::matmul(description),
                     a = Memory(description.src_desc(), Cpu(), problem.a()),
                     c = Memory(description.dst_desc(), Cpu(), problem.c())] {
    // The C interface, because the C++ one allocates in every call.
    const std::array<dnnl_exec_arg_t, 3> args = {
        {{DNNL_ARG_SRC, a.get()},
         {DNNL_ARG_WEIGHTS, weights[problem.NextCopy()].get()},
         {DNNL_ARG_DST, c.get()}}};
    return ToStatus(
        dnnl_primitive_execute(primitive.get(), stream.get(), args.size(), args.data()));
  };
  return {kName,
          absl::StrCat(description.impl_info_str(), " ", reorder ? "packed" : OrderName(order)),
          call};
}

// Its BLAS-like function has other kernels than the primitive, and sometimes faster ones.
Contender Sgemm(MatMulProblem& problem, WeightOrder order) {
  const auto call = [&problem, kxn = order == WeightOrder::kKxN, weights = problem.Weights(order)] {
    const auto [m, n, k, batch] = problem.shape();
    return ToStatus(dnnl_sgemm('N', kxn ? 'N' : 'T', m, n, k, 1, problem.a(), k,
                               weights[problem.NextCopy()], kxn ? n : k, 0, problem.c(), n));
  };
  return {kName, absl::StrCat("sgemm ", OrderName(order)), call};
}

absl::StatusOr<std::vector<Contender>> EnterMatMul(MatMulProblem& problem) try {
  std::vector<Contender> contenders;
  if (problem.mode().prepacked) {
    contenders.push_back(Primitive(problem, problem.mode().order, /*reorder=*/true));
  }
  for (const WeightOrder order : problem.orders()) {
    contenders.push_back(Primitive(problem, order, /*reorder=*/false));
    if (problem.shape().batch == 1) contenders.push_back(Sgemm(problem, order));
  }
  return contenders;
} catch (const dnnl::error& error) {
  return absl::InternalError(absl::StrCat(kName, ": ", error.what()));
}

absl::StatusOr<std::vector<Contender>> EnterFirstMatMul(MatMulProblem& problem) try {
  const WeightOrder order = problem.mode().order;
  const auto call = [&problem, order] {
    return Primitive(problem, order, /*reorder=*/false).call();
  };
  const auto forget_code = [] {
    const int capacity = dnnl::get_primitive_cache_capacity();
    dnnl::set_primitive_cache_capacity(0);
    dnnl::set_primitive_cache_capacity(capacity);
    return absl::OkStatus();
  };
  return std::vector<Contender>{
      {kName, Primitive(problem, order, /*reorder=*/false).implementation, call, forget_code}};
} catch (const dnnl::error& error) {
  return absl::InternalError(absl::StrCat(kName, ": ", error.what()));
}

}  // namespace

Peer OneDnn() {
  const dnnl_version_t& version = *dnnl_version();
  return {.name = kName,
          .version = absl::StrCat("oneDNN ", version.major, ".", version.minor, ".", version.patch,
                                  " ", dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa())),
          .matmul = EnterMatMul,
          .first_matmul = EnterFirstMatMul};
}

}  // namespace kiln::bench
