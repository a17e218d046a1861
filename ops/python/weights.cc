#include <nanobind/stl/string.h>

#include <algorithm>
#include <memory>
#include <new>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/ops/python/boundary.h"

namespace kiln::python {
namespace {

using Bytes = absl::Span<const std::byte>;

Bytes BytesOfView(const char* name, const TensorView& view) {
  if (view.layout().HasZeroExtent()) return {};
  if (!Check(view.layout().IsContiguous()))
    Check(absl::InvalidArgumentError(absl::StrCat(name, " must be contiguous, in C order.")));
  return {view.data(),
          static_cast<size_t>(Check(view.layout().ElementCount()) * BytesOf(view.dtype()))};
}

PackedWeights Pack(const HostContext& host, nb::handle w, const std::string& type, int block_size) {
  Arrays arrays;
  const TensorView view = arrays.Read("w", w);
  const WeightFormat format = {.type = Check(ParseWeightType(type)), .block_size = block_size};
  return WithoutGil([&] { return PackWeights(host.context, view, format); });
}

PackedWeights PackGgml(const HostContext& host, nb::handle data, const std::string& type, int64_t n,
                       int64_t k) {
  Arrays arrays;
  const Bytes blocks = BytesOfView("data", arrays.Read("data", data));
  const WeightType parsed = Check(ParseWeightType(type));
  return WithoutGil([&] { return PackBlocks(host.context, blocks, parsed, n, k); });
}

PackedWeights PackOnnx(const HostContext& host, nb::handle codes, nb::handle scales,
                       nb::handle zero_points, const std::string& type, int block_size, int64_t n,
                       int64_t k) {
  Arrays arrays;
  const TensorView scale_view = arrays.Read("scales", scales);
  NBitsWeights weights = {
      {Check(ParseWeightType(type)), scale_view.dtype(), ZeroPoints::kNone, block_size},
      n,
      k,
      {BytesOfView("codes", arrays.Read("codes", codes)), BytesOfView("scales", scale_view)}};
  if (!zero_points.is_none()) {
    const TensorView zeros = arrays.Read("zero_points", zero_points);
    if (zeros.dtype() != DType::kU8 && zeros.dtype() != scale_view.dtype())
      throw nb::type_error("zero_points must be uint8, or of the type of the scales.");
    weights.format.zero_points = IsFloat(zeros.dtype()) ? ZeroPoints::kFloat : ZeroPoints::kInteger;
    weights.data.zero_points = BytesOfView("zero_points", zeros);
  }
  return WithoutGil([&] { return PackNBits(host.context, weights); });
}

nb::object Unpack(const PackedWeights& weights) {
  const WeightFormat& format = weights.weight_format();
  DType type = DType::kF32;
  if (format.type == WeightType::kInt8) type = IsSigned(format.dtype) ? DType::kI8 : DType::kU8;
  Arrays arrays;
  nb::object out = nb::none();
  const MutableView w = arrays.Output(out, type, {weights.depth(), weights.cols()});
  WithoutGil([&] { return weights.Unpack(w); });
  return out;
}

// The layouts are those of the file, so the state starts with its version.
constexpr int kPickleVersion = 1;

nb::tuple GetState(const PackedWeights& weights) {
  const WeightFormat& format = weights.weight_format();
  return nb::make_tuple(kPickleVersion, WeightTypeName(format.type), static_cast<int>(format.dtype),
                        static_cast<int>(format.zero_points), format.block_size, weights.cols(),
                        weights.depth(), nb::bytes(weights.bytes().data(), weights.bytes().size()),
                        nb::bytes(weights.sums().data(), 4 * weights.sums().size()));
}

void SetState(PackedWeights& self, const nb::tuple& state) {
  if (nb::cast<int>(state[0]) != kPickleVersion)
    Check(absl::UnimplementedError("These weights were pickled by a newer Kiln."));
  const WeightFormat format = {Check(ParseWeightType(nb::cast<std::string>(state[1]))),
                               static_cast<DType>(nb::cast<uint8_t>(state[2])),
                               static_cast<ZeroPoints>(nb::cast<uint8_t>(state[3])),
                               nb::cast<int>(state[4])};
  const auto panels = nb::cast<nb::bytes>(state[7]);
  const auto sums = nb::cast<nb::bytes>(state[8]);
  const auto blob = std::make_shared<Blob>(
      Check(Blob::Allocate(static_cast<int64_t>(panels.size() + sums.size()))));
  std::copy_n(
      static_cast<const std::byte*>(sums.data()), sums.size(),
      std::copy_n(static_cast<const std::byte*>(panels.data()), panels.size(), blob->data()));
  new (&self) PackedWeights(Check(PackedWeights::Wrap(
      format, nb::cast<int64_t>(state[5]), nb::cast<int64_t>(state[6]), blob->bytes(), blob)));
}

std::string TextOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void Save(const nb::bytes& path, const nb::dict& entries) {
  WeightFileWriter writer = Check(WeightFileWriter::Create(TextOf(path)));
  for (const auto& [key, value] : entries) {
    const std::string name = TextOf(nb::cast<nb::bytes>(key));
    const auto weights = nb::cast<PackedWeights>(value);
    WithoutGil([&] { return writer.Add(name, weights); });
  }
  WithoutGil([&] { return std::move(writer).Commit(); });
}

nb::dict Load(const nb::bytes& path, int share, int shares, bool verify) {
  const WeightFile file = WithoutGil([name = TextOf(path)] { return WeightFile::Open(name); });
  nb::dict result;
  for (const WeightFile::Entry& entry : file.entries()) {
    if (verify) WithoutGil([&] { return file.Verify(entry.name); });
    PackedWeights weights = Check(file.Get(entry.name));
    const int64_t panels = weights.view().panels();
    const auto edge = [&](int64_t i) {
      return std::min(
          entry.n, (panels / shares * i + panels % shares * i / shares) * weights.format().width);
    };
    if (shares > 1) weights = Check(file.Get(entry.name, {edge(share), edge(share + 1)}));
    result[nb::bytes(entry.name.data(), entry.name.size())] = weights;
  }
  return result;
}

}  // namespace

void DefineWeights(nb::module_& module) {
  nb::class_<PackedWeights>(module, "PackedWeights",
                            "W[K, N] in the layout that kernels read. Immutable.")
      .def_prop_ro(
          "shape", [](const PackedWeights& w) { return nb::make_tuple(w.depth(), w.cols()); },
          "(K, N)")
      .def_prop_ro("type",
                   [](const PackedWeights& w) { return WeightTypeName(w.weight_format().type); })
      .def_prop_ro("nbytes", [](const PackedWeights& w) { return w.view().total_bytes(); })
      .def("unpack", Unpack,
           "The values as a KxN array: float32, or for int8 weights their own type.")
      .def("__getstate__", GetState)
      .def("__setstate__", SetState)
      .def("__deepcopy__", [](const PackedWeights& w, nb::handle) { return w; })
      .def("__repr__", [](const PackedWeights& w) {
        return absl::StrFormat("<kiln.PackedWeights %s, K=%d, N=%d>", w.weight_format().ToString(),
                               w.depth(), w.cols());
      });
  const auto any = nb::arg().none();
  module.def("pack", Pack, nb::arg(), any, nb::arg(), nb::arg());
  module.def("pack_blocks", PackGgml);
  module.def("pack_nbits", PackOnnx, nb::arg(), any, any, any, nb::arg(), nb::arg(), nb::arg(),
             nb::arg());
  module.def("save", Save);
  module.def("load", Load);
}

}  // namespace kiln::python
