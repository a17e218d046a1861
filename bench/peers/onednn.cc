#include <dnnl_debug.h>

#include <algorithm>
#include <array>
#include <dnnl.hpp>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "kiln/bench/peers/peers.h"

namespace kiln::bench {
namespace {

using Memory = dnnl::memory;
using Tag = Memory::format_tag;

constexpr const char* kOneDnn = "onednn";

const dnnl::engine& Cpu() {
  static const auto* const kEngine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *kEngine;
}

absl::Status ToStatus(dnnl_status_t status) {
  return status == dnnl_success ? absl::OkStatus() : absl::InternalError(dnnl_status2str(status));
}

absl::Status ToStatus(const dnnl::error& error) {
  return absl::InternalError(absl::StrCat(kOneDnn, ": ", error.what()));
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

Memory ReorderedCopy(Memory source, const Memory::desc& layout) {
  dnnl::stream stream(Cpu());
  Memory result(layout, Cpu());
  dnnl::reorder(source, result).execute(stream, source, result);
  stream.wait();
  return result;
}

// The source itself, if it has that layout already.
Memory Reordered(const Memory& source, const Memory::desc& layout) {
  return source.get_desc() == layout ? source : ReorderedCopy(source, layout);
}

// Through the C interface, because the C++ one allocates in every call.
absl::Status Execute(const dnnl::primitive& primitive, const dnnl::stream& stream,
                     const Memory& source, const Memory& weights, const Memory& result) {
  const std::array<dnnl_exec_arg_t, 3> args = {
      {{DNNL_ARG_SRC, source.get()},
       {DNNL_ARG_WEIGHTS, weights.get(/*allow_empty=*/true)},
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
  return {kOneDnn,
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
  return {kOneDnn, absl::StrCat("sgemm ", OrderName(order)), call};
}

Contenders OneDnnMatMul(MatMulProblem& problem) try {
  std::vector<Contender> contenders;
  if (problem.mode().blas_only) return contenders;
  if (problem.mode().prepacked) {
    contenders.push_back(Primitive(problem, problem.mode().order, /*reorder=*/true));
  }
  for (const WeightOrder order : problem.orders()) {
    contenders.push_back(Primitive(problem, order, /*reorder=*/false));
    if (problem.shape().batch == 1) contenders.push_back(Sgemm(problem, order));
  }
  return contenders;
} catch (const dnnl::error& error) {
  return ToStatus(error);
}

Contenders OneDnnFirstMatMul(MatMulProblem& problem) try {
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
      {kOneDnn, Primitive(problem, order, /*reorder=*/false).implementation, call, forget_code}};
} catch (const dnnl::error& error) {
  return ToStatus(error);
}

Contenders OneDnnConv(ConvProblem& problem) try {
  constexpr auto kF32 = Memory::data_type::f32;
  const ConvShape& shape = problem.shape();
  if (problem.cold()) return std::vector<Contender>{};
  const auto by_rank = [&](std::array<Tag, 3> tags) { return tags[shape.axes.size() - 1]; };
  const Tag last = by_rank({Tag::nwc, Tag::nhwc, Tag::ndhwc});
  const Tag first = by_rank({Tag::ncw, Tag::nchw, Tag::ncdhw});
  const Tag filter_tag = shape.groups > 1 ? by_rank({Tag::gowi, Tag::gohwi, Tag::godhwi})
                                          : by_rank({Tag::owi, Tag::ohwi, Tag::odhwi});
  // oneDNN names the channels second, wherever they lie.
  const auto channels_second = [](Memory::dims extents) {
    std::rotate(extents.begin() + 1, extents.end() - 1, extents.end());
    return extents;
  };
  const Tag given = problem.in_memory() == ChannelOrder::kLast ? last : first;
  const Memory image({channels_second(shape.ImageExtents()), kF32, given}, Cpu(),
                     problem.image().data());
  const Memory output({channels_second(shape.OutputExtents()), kF32, given}, Cpu(),
                      problem.output().data());
  Memory::dims filter_dims = channels_second(shape.FilterExtents());
  filter_dims[0] /= shape.groups;
  if (shape.transposed()) std::swap(filter_dims[0], filter_dims[1]);
  if (shape.groups > 1) filter_dims.insert(filter_dims.begin(), shape.groups);
  Memory::dims gaps = shape.Each(&ConvShape::Axis::dilation);
  for (int64_t& gap : gaps) --gap;
  const Memory::dims padding = shape.Each(&ConvShape::Axis::padding);
  Memory::dims pad_after = padding;
  Memory::desc filter_layout(filter_dims, kF32, filter_tag);
  if (shape.transposed()) {
    for (size_t i = 0; i < padding.size(); ++i) pad_after[i] -= shape.axes[i].output_padding;
    // The filter is stored as that of the convolution that goes the other way.
    std::vector<int> swapped(filter_dims.size());
    std::iota(swapped.begin(), swapped.end(), 0);
    const size_t outputs_axis = shape.groups > 1 ? 1 : 0;
    Memory::dims stored = filter_dims;
    std::swap(stored[outputs_axis], stored[outputs_axis + 1]);
    std::swap(swapped[outputs_axis], swapped[outputs_axis + 1]);
    filter_layout = Memory::desc(stored, kF32, filter_tag).permute_axes(swapped);
  }
  const Memory plain_filter(filter_layout, Cpu(), problem.filter().data());
  const auto describe = [&]<typename Layer>(dnnl::algorithm algorithm,
                                            Tag tag) -> dnnl::primitive_desc {
    return typename Layer::primitive_desc(
        Cpu(), dnnl::prop_kind::forward_inference, algorithm,
        {image.get_desc().get_dims(), kF32, tag}, {filter_dims, kF32, Tag::any},
        {output.get_desc().get_dims(), kF32, tag}, shape.Each(&ConvShape::Axis::stride), gaps,
        padding, pad_after);
  };
  // In any layout but the given one, each call reorders the image there and the output back.
  const auto working_in = [&](Tag tag) {
    const dnnl::primitive_desc description = shape.transposed()
                                                 ? describe.operator()<dnnl::deconvolution_forward>(
                                                       dnnl::algorithm::deconvolution_direct, tag)
                                                 : describe.operator()<dnnl::convolution_forward>(
                                                       dnnl::algorithm::convolution_direct, tag);
    const Memory filter = Reordered(plain_filter, description.weights_desc());
    const Memory from = Reordered(image, description.src_desc());
    const Memory to = Reordered(output, description.dst_desc());
    const auto call = [=, stream = dnnl::stream(Cpu()), there = dnnl::reorder(image, from),
                       primitive = dnnl::primitive(description), back = dnnl::reorder(to, output)] {
      absl::Status status;
      if (from != image) status.Update(Execute(there, stream, image, {}, from));
      status.Update(Execute(primitive, stream, from, filter, to));
      if (to != output) status.Update(Execute(back, stream, to, {}, output));
      return status;
    };
    return Contender{kOneDnn, description.impl_info_str(), call};
  };
  if (given == last) return std::vector{working_in(given)};
  return std::vector{working_in(given), working_in(Tag::any), working_in(last)};
} catch (const dnnl::error& error) {
  return ToStatus(error);
}

// The weights in the layout that it likes best or NxK, and its BLAS-like function on the latter.
Contenders Int8Contenders(LayerProblem& problem) {
  using Type = Memory::data_type;
  LayerWeights& weights = problem.weights();
  const int64_t m = problem.m();
  const int64_t n = weights.n;
  const int64_t k = weights.k;
  const Memory a({{m, k}, Type::u8, Tag::ab}, Cpu(), problem.a<uint8_t>());
  const Memory c({{m, n}, Type::s32, Tag::ab}, Cpu(), problem.c<int32_t>());
  const Memory source({{k, n}, Type::s8, Tag::ba}, Cpu(), weights.source.codes.data());
  std::vector<Contender> contenders;
  for (const Tag tag : {Tag::any, Tag::ba}) {
    const dnnl::matmul::primitive_desc description(Cpu(), a.get_desc(), {{k, n}, Type::s8, tag},
                                                   c.get_desc());
    Memory::desc layout = description.weights_desc();
    const std::vector<uint8_t> key = layout.get_blob();  // Its choice may depend on M.
    const auto reorder = [&] {
      std::vector<Memory> copies(weights.copies);
      for (Memory& copy : copies) copy = ReorderedCopy(source, layout);
      return copies;
    };
    KILN_ASSIGN_OR_RETURN(const auto copies,
                          weights.Prepared<std::vector<Memory>>({key.begin(), key.end()}, reorder));
    contenders.push_back(
        {kOneDnn, absl::StrCat(description.impl_info_str(), tag == Tag::any ? " packed" : " NxK"),
         [=, &problem, stream = dnnl::stream(Cpu()), primitive = dnnl::matmul(description)] {
           return Execute(primitive, stream, a, (*copies)[problem.NextCopy()], c);
         }});
    if (tag == Tag::any) continue;
    contenders.push_back(
        {kOneDnn, "gemm_u8s8s32 NxK", [=, &problem] {
           const int32_t offset = 0;
           const auto* w =
               static_cast<const int8_t*>((*copies)[problem.NextCopy()].get_data_handle());
           return ToStatus(dnnl_gemm_u8s8s32('N', 'T', 'F', m, n, k, 1, problem.a<uint8_t>(), k, 0,
                                             w, k, 0, 0, problem.c<int32_t>(), n, &offset));
         }});
  }
  return contenders;
}

// Without VNNI it adds pairs of products in 16 bits, with saturation. It is then shown apart, with
// its error, and must be exact only on activations too small to saturate.
Contenders OneDnnInt8Layer(LayerProblem& problem) try {
  KILN_ASSIGN_OR_RETURN(std::vector<Contender> contenders, Int8Contenders(problem));
  for (Contender& contender : contenders) {
    contender.name = "onednn-saturating";
    contender.apart = !problem.Check(contender).ok();
    if (contender.apart) {
      contender.check = [&problem](const Contender& self) {
        return problem.CheckOnSevenBits(self);
      };
    } else {
      contender.name = kOneDnn;
    }
  }
  return contenders;
} catch (const dnnl::error& error) {
  return ToStatus(error);
}

}  // namespace

Peer OneDnn() {
  const dnnl_version_t& version = *dnnl_version();
  return {.name = kOneDnn,
          .version = absl::StrCat("oneDNN ", version.major, ".", version.minor, ".", version.patch,
                                  " ", dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa())),
          .matmul = OneDnnMatMul,
          .first_matmul = OneDnnFirstMatMul,
          .conv = OneDnnConv,
          .int8_layer = OneDnnInt8Layer};
}

}  // namespace kiln::bench
