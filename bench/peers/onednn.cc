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

// The source itself, if it has that layout already.
Memory Reordered(Memory source, const Memory::desc& layout) {
  if (source.get_desc() == layout) return source;
  dnnl::stream stream(Cpu());
  Memory result(layout, Cpu());
  dnnl::reorder(source, result).execute(stream, source, result);
  stream.wait();
  return result;
}

// Through the C interface, because the C++ one allocates in every call.
absl::Status Execute(const dnnl::primitive& primitive, const dnnl::stream& stream,
                     const Memory& source, const Memory& weights, const Memory& result) {
  const std::array<dnnl_exec_arg_t, 3> args = {{{DNNL_ARG_SRC, source.get()},
                                                {DNNL_ARG_WEIGHTS, weights.get()},
                                                {DNNL_ARG_DST, result.get()}}};
  return ToStatus(dnnl_primitive_execute(primitive.get(), stream.get(), args.size(), args.data()));
}

// The matmul primitive on weights in `order`, or reordered from that to the layout it likes best.
Contender Primitive(MatMulProblem& problem, WeightOrder order, bool reorder) {
  const Memory::desc plain = PlainWeights(problem.shape(), order);
  const auto description =
      Describe(problem.shape(),
               reorder ? Memory::desc(plain.get_dims(), plain.get_data_type(), Tag::any) : plain);
  std::vector<Memory> weights;
  for (float* copy : problem.Weights(order)) {
    weights.push_back(Reordered({plain, Cpu(), copy}, description.weights_desc()));
  }
  const auto call = [&problem, stream = dnnl::stream(Cpu()), weights,
                     primitive = dnnl::matmul(description),
                     a = Memory(description.src_desc(), Cpu(), problem.a()),
                     c = Memory(description.dst_desc(), Cpu(), problem.c())] {
    return Execute(primitive, stream, a, weights[problem.NextCopy()], c);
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

absl::StatusOr<std::vector<Contender>> EnterConv(ConvProblem& problem) try {
  constexpr auto kF32 = Memory::data_type::f32;
  const SquareConv& shape = problem.shape();
  const Memory image({{1, shape.in_channels, shape.side, shape.side}, kF32, Tag::nhwc}, Cpu(),
                     problem.image());
  const Memory output(
      {{1, shape.out_channels, shape.out_side(), shape.out_side()}, kF32, Tag::nhwc}, Cpu(),
      problem.output());
  Memory::dims filter_dims = {shape.out_channels / shape.groups, shape.group_channels(),
                              shape.filter_side, shape.filter_side};
  if (shape.groups > 1) filter_dims.insert(filter_dims.begin(), shape.groups);
  const Memory::dims padding(2, shape.padding());
  const dnnl::convolution_forward::primitive_desc description(
      Cpu(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      image.get_desc(), {filter_dims, kF32, Tag::any}, output.get_desc(),
      Memory::dims(2, shape.stride), padding, padding);
  const Memory filter = Reordered(
      {{filter_dims, kF32, shape.groups > 1 ? Tag::gohwi : Tag::ohwi}, Cpu(), problem.filter()},
      description.weights_desc());
  const auto call = [=, stream = dnnl::stream(Cpu()),
                     primitive = dnnl::convolution_forward(description)] {
    return Execute(primitive, stream, image, filter, output);
  };
  return std::vector<Contender>{{kName, description.impl_info_str(), call}};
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
          .first_matmul = EnterFirstMatMul,
          .conv = EnterConv};
}

}  // namespace kiln::bench
