#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <memory>
#include <new>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kiln/ops/frontends/python/boundary.h"
#include "kiln/ops/weights/output_heads.h"

namespace kiln::python {
namespace {

using Bytes = absl::Span<const std::byte>;

// The library sees only bytes, so it could not tell [blocks, N] from [N, blocks].
Bytes BytesOfColumnValues(const char* name, const TensorView& view, int64_t n) {
  const absl::Span<const int64_t> shape = view.layout().shape();
  bool fits = std::ranges::count_if(shape, [](int64_t extent) { return extent != 1; }) <= 1;
  int64_t rows = 1;
  for (const int64_t extent : shape) {
    rows *= extent;
    fits |= rows == n;
  }
  if (fits) return BytesOfView(name, view);
  Raise(PyExc_ValueError,
        absl::StrFormat("%s has the shape [%s], but must be flat, or have n = %d rows.", name,
                        absl::StrJoin(shape, ","), n));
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
      {BytesOfView("codes", arrays.Read("codes", codes)),
       BytesOfColumnValues("scales", scale_view, n)}};
  if (!zero_points.is_none()) {
    const TensorView zeros = arrays.Read("zero_points", zero_points);
    if (zeros.dtype() != DType::kU8 && zeros.dtype() != scale_view.dtype())
      Raise(PyExc_TypeError, "zero_points must be uint8, or of the type of the scales.");
    weights.format.zero_points = IsFloat(zeros.dtype()) ? ZeroPoints::kFloat : ZeroPoints::kInteger;
    weights.data.zero_points = BytesOfColumnValues("zero_points", zeros, n);
  }
  return WithoutGil([&] { return PackNBits(host.context, weights); });
}

DType UnpackedType(const PackedWeights& weights) {
  const WeightFormat& format = weights.weight_format();
  if (format.type != WeightType::kInt8) return DType::kF32;
  return IsSigned(format.dtype) ? DType::kI8 : DType::kU8;
}

nb::object Unpack(const PackedWeights& weights) {
  Arrays arrays;
  nb::object out = nb::none();
  const MutableView w = arrays.Output(out, UnpackedType(weights), {weights.k(), weights.n()});
  WithoutGil([&] { return weights.Unpack(w); });
  return out;
}

// `columns` is a contiguous vector of i32.
nb::object UnpackSomeColumns(const PackedWeights& weights, nb::handle columns, nb::object out) {
  Arrays arrays;
  const Bytes bytes = BytesOfView("columns", arrays.Read("columns", columns));
  const absl::Span<const int32_t> list(reinterpret_cast<const int32_t*>(bytes.data()),
                                       bytes.size() / sizeof(int32_t));
  const MutableView rows =
      arrays.Output(out, UnpackedType(weights), {std::ssize(list), weights.k()});
  arrays.Write([&] { return UnpackColumns(weights, list, rows); });
  return out;
}

nb::object ExportGgml(const PackedWeights& weights) {
  const int64_t row_bytes = Check(BlockBytes(weights.weight_format().type, 1, weights.k()));
  Arrays arrays;
  nb::object out = nb::none();
  const MutableView rows = arrays.Output(out, DType::kU8, {weights.n(), row_bytes});
  WithoutGil([&] {
    return ExportBlocks(weights, {rows.data(), static_cast<size_t>(weights.n() * row_bytes)});
  });
  return out;
}

// The layouts are those of the file, so the state starts with its version.
constexpr int kPickleVersion = 1;

nb::tuple GetState(const PackedWeights& weights) {
  const WeightFormat& format = weights.weight_format();
  return nb::make_tuple(kPickleVersion, WeightTypeName(format.type), static_cast<int>(format.dtype),
                        static_cast<int>(format.zero_points), format.block_size, weights.n(),
                        weights.k(), nb::bytes(weights.bytes().data(), weights.bytes().size()),
                        nb::bytes(weights.sums().data(), 4 * weights.sums().size()));
}

void SetState(PackedWeights& self, const nb::tuple& state) {
  if (nb::cast<int>(state[0]) != kPickleVersion)
    Raise(PyExc_ValueError, "These weights were pickled by a newer Kiln.");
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

// With the packed bytes, these numbers are the whole of the weights. They are those of the file.
using FormatNumbers = std::array<int64_t, 6>;

FormatNumbers NumbersOfFormat(const PackedWeights& weights) {
  const WeightFormat& format = weights.weight_format();
  return {weights.k(),
          weights.n(),
          static_cast<int>(format.type),
          static_cast<int>(format.dtype),
          static_cast<int>(format.zero_points),
          format.block_size};
}

ByteArray BytesOfPanels(const PackedWeights& weights) {
  return ArrayOfBytes(weights.bytes(), std::make_shared<PackedWeights>(weights));
}

// The result keeps `data` alive, through the binding's keep_alive.
PackedWeights WrapPanels(nb::handle data, const FormatNumbers& numbers) {
  const auto [k, n, type, dtype, zero_points, block_size] = numbers;
  const WeightFormat format = {static_cast<WeightType>(type), static_cast<DType>(dtype),
                               static_cast<ZeroPoints>(zero_points), static_cast<int>(block_size)};
  Arrays arrays;
  return Check(PackedWeights::Wrap(format, n, k, BytesOfView("data", arrays.Read("data", data))));
}

nb::list NamesOfWeightTypes() {
  nb::list names;
  for (const WeightType type : WeightTypes()) names.append(WeightTypeName(type));
  return names;
}

}  // namespace

void DefineWeights(nb::module_& module) {
  module.attr("weight_types") = NamesOfWeightTypes();
  nb::class_<PackedWeights>(module, "PackedWeights",
                            "W[K, N] in the layout that kernels read. Immutable.\n\n"
                            "It comes from pack, pack_blocks, pack_nbits or load.")
      .def_prop_ro(
          "shape", [](const PackedWeights& w) { return nb::make_tuple(w.k(), w.n()); }, "(K, N)")
      .def_prop_ro("type",
                   [](const PackedWeights& w) { return WeightTypeName(w.weight_format().type); })
      .def_prop_ro("nbytes", [](const PackedWeights& w) { return w.view().total_bytes(); })
      .def("unpack", Unpack,
           "The values as a KxN array: float32, or for int8 weights their own type.")
      .def("__getstate__", GetState)
      .def("__setstate__", SetState)
      .def("__deepcopy__", [](const PackedWeights& w, nb::handle) { return w; })
      .def("__repr__",
           [](const PackedWeights& w) {
             return absl::StrFormat("<kiln.PackedWeights %s, K=%d, N=%d>",
                                    w.weight_format().ToString(), w.k(), w.n());
           })
      // Pickles name the class, so they must not name this private module.
      .attr("__module__") = "kiln";
  module.def("format_of", NumbersOfFormat);
  module.def("panels_of", BytesOfPanels);
  module.def("wrap_panels", WrapPanels, nb::keep_alive<0, 1>());
  module.def(
      "columns_of",
      [](const PackedWeights& w, int64_t begin, int64_t end) {
        return Check(w.Columns({begin, end}));
      },
      nb::keep_alive<0, 1>());
  module.def("is_output_head", [](const std::string& name) { return IsOutputHead(name); });
  module.def("is_token_table", [](const std::string& name) { return IsTokenTable(name); });
  module.def("head_type_for", [](const std::string& type) {
    return WeightTypeName(HeadTypeFor(Check(ParseWeightType(type))));
  });
  const auto any = nb::arg().none();
  module.def("unpack_columns", UnpackSomeColumns, nb::arg(), nb::arg(), any);
  module.def("export_blocks", ExportGgml);
  module.def("pack", Pack, nb::arg(), any, nb::arg(), nb::arg());
  module.def("pack_blocks", PackGgml, nb::arg(), any, nb::arg(), nb::arg(), nb::arg());
  module.def("pack_nbits", PackOnnx, nb::arg(), any, any, any, nb::arg(), nb::arg(), nb::arg(),
             nb::arg());
}

}  // namespace kiln::python
