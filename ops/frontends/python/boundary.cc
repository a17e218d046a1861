#include "kiln/ops/frontends/python/boundary.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace kiln::python {
namespace {

using Code = nb::dlpack::dtype_code;

// These are never released.
nb::handle numpy_empty;
nb::handle numpy_ndarray;

nb::dlpack::dtype ToDlpack(DType type) {
  Code code = IsSigned(type) ? Code::Int : Code::UInt;
  if (IsFloat(type)) code = type == DType::kBF16 ? Code::Bfloat : Code::Float;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(BitsOf(type)), 1};
}

DType TypeOf(const char* name, nb::dlpack::dtype given) {
  for (auto type = DType::kF32; !IsSubByte(type);
       type = static_cast<DType>(static_cast<int>(type) + 1)) {
    if (ToDlpack(type) == given) return type;
  }
  const auto code = static_cast<Code>(given.code);
  const bool is_integer = code == Code::Int || code == Code::UInt;
  Raise(PyExc_TypeError,
        absl::StrFormat("%s has %d-bit %s, which Kiln does not take. Convert it to %s.", name,
                        given.bits,
                        is_integer            ? "integers"
                        : code == Code::Float ? "floats"
                                              : "elements of another kind",
                        is_integer ? "int8, uint8, int32 or float32" : "float32"));
}

TensorView ViewOfArray(const char* name, const nb::ndarray<nb::ro>& array,
                       std::optional<DType> type = std::nullopt) {
  if (array.device_type() != nb::device::cpu::value)
    Raise(PyExc_TypeError, absl::StrFormat("%s is not in the CPU's memory.", name));
  if (array.ndim() > kMaxRank) {
    Raise(PyExc_ValueError,
          absl::StrFormat("%s has %d axes, but the limit is %d.", name, array.ndim(), kMaxRank));
  }
  Layout layout = {type ? *type : TypeOf(name, array.dtype()), static_cast<int>(array.ndim())};
  std::copy_n(array.shape_ptr(), layout.rank, layout.extents.begin());
  std::copy_n(array.stride_ptr(), layout.rank, layout.strides.begin());
  return {array.data(), layout};
}

// ml_dtypes adds this type to NumPy, which then exports it neither by DLPack nor as a buffer.
bool IsNumPyBf16(nb::handle array) {
  if (!nb::isinstance(array, numpy_ndarray)) return false;
  const nb::object dtype = AttributeOf(array, "dtype");
  return AttributeOf(dtype, "name").equal(nb::str("bfloat16")) &&
         nb::cast<bool>(AttributeOf(dtype, "isnative"));
}

bool TryImport(nb::handle array, bool for_writing, nb::ndarray<nb::ro>& imported) {
  if (!for_writing) return nb::try_cast(array, imported, /*convert=*/false);
  nb::ndarray<> writable;
  if (!nb::try_cast(array, writable, /*convert=*/false)) return false;
  imported = nb::ndarray<nb::ro>(writable);
  return true;
}

// bias=True, as one would give it to a PyTorch layer, must not add 1.
bool IsNumber(nb::handle value) {
  return PyFloat_Check(value.ptr()) || (PyLong_Check(value.ptr()) && !PyBool_Check(value.ptr()));
}

double ReadNumber(const char* name, nb::handle value) {
  double number = 0;
  if (!nb::try_cast(value, number))
    Raise(PyExc_ValueError, absl::StrFormat("%s must be within the range of a float.", name));
  return number;
}

}  // namespace

void Raise(PyObject* type, absl::string_view message) {
  // A path in it need not be UTF-8.
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  PyErr_SetObject(type, text.ptr());
  throw nb::python_error();
}

void Check(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
    case absl::StatusCode::kDataLoss:
      Raise(PyExc_ValueError, status.message());
    case absl::StatusCode::kResourceExhausted:
      Raise(PyExc_MemoryError, status.message());
    case absl::StatusCode::kNotFound:
      Raise(PyExc_FileNotFoundError, status.message());
    case absl::StatusCode::kPermissionDenied:
      Raise(PyExc_PermissionError, status.message());
    default:
      Raise(PyExc_OSError, status.message());
  }
}

absl::Span<const std::byte> BytesOfView(const char* name, const TensorView& view) {
  if (view.layout().HasZeroExtent()) return {};
  if (!Check(view.layout().IsContiguous()))
    Raise(PyExc_ValueError, absl::StrCat(name, " must be contiguous, in C order."));
  return {view.data(),
          static_cast<size_t>(Check(view.layout().ElementCount()) * BytesOf(view.dtype()))};
}

ByteArray ArrayOfBytes(absl::Span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule holder(new Owner(std::move(owner)),
                           [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {const_cast<std::byte*>(bytes.data()), {bytes.size()}, holder};
}

void ImportNumPy() {
  const nb::module_ numpy = nb::module_::import_("numpy");
  numpy_empty = nb::getattr(numpy, "empty").release();
  numpy_ndarray = nb::getattr(numpy, "ndarray").release();
}

// A PyTorch tensor's memory need not hold its values, and DLPack exports only the memory.
nb::object Arrays::ResolveTensor(nb::handle array, bool for_writing) {
  nb::object tensor = nb::borrow(array);
  if (PyCapsule_CheckExact(array.ptr()) || array.type().is(numpy_ndarray)) return tensor;
  const nb::object is_negated = AttributeOf(array, "is_neg");
  if (is_negated.is_none()) return tensor;
  // The weight of a layer that kiln.torch has converted.
  if (const nb::object values = AttributeOf(array, "_values_for_kiln"); !values.is_none())
    return ResolveTensor(CallPython(values, {nb::bool_(for_writing)}), for_writing);
  if (AttributeOf(array, "requires_grad").is(Py_True))
    tensor = CallPython(AttributeOf(array, "detach"));
  if (!CallPython(is_negated).is(Py_True)) return tensor;
  if (!for_writing) return CallPython(AttributeOf(tensor, "resolve_neg"));
  negated_outputs_.push_back(tensor);
  return tensor;
}

std::optional<TensorView> Arrays::Import(const char* name, nb::handle array, bool for_writing) {
  if (array.is_none()) return std::nullopt;
  nb::ndarray<nb::ro>& held = held_.emplace_back();
  if (TryImport(ResolveTensor(array, for_writing), for_writing, held))
    return ViewOfArray(name, held);
  if (!IsNumPyBf16(array) ||
      !TryImport(CallPython(AttributeOf(array, "view"), {nb::str("i2")}), for_writing, held)) {
    return std::nullopt;
  }
  return ViewOfArray(name, held, DType::kBF16);
}

TensorView Arrays::Read(const char* name, nb::handle array, const char* alternative) {
  if (const std::optional<TensorView> view = Import(name, array, /*for_writing=*/false))
    return *view;
  Raise(PyExc_TypeError,
        absl::StrFormat("%s must be %sa NumPy or other DLPack array of numbers, in native byte "
                        "order and with strides of whole elements. This %s is not.",
                        name, alternative, nb::inst_name(array).c_str()));
}

TensorView Arrays::ReadMask(const char* name, nb::handle array) {
  nb::ndarray<nb::ro>& held = held_.emplace_back();
  if (TryImport(ResolveTensor(array, /*for_writing=*/false), /*for_writing=*/false, held) &&
      held.dtype() == nb::dtype<bool>())
    return ViewOfArray(name, held, DType::kU8);
  return Read(name, array);
}

Operand Arrays::ReadOperand(const char* name, nb::handle value) {
  if (IsNumber(value)) return ReadNumber(name, value);
  // NumPy's scalars, and arrays without axes, hold numbers too.
  if (!PyCapsule_CheckExact(value.ptr()) && AttributeOf(value, "ndim").equal(nb::int_(0))) {
    if (const nb::object get_item = AttributeOf(value, "item"); !get_item.is_none()) {
      const nb::object item = CallPython(get_item);
      if (IsNumber(item)) return ReadNumber(name, item);
    }
  }
  const TensorView view = Read(name, value, "a real number, or ");
  return view.rank() == 0 ? WithAxis(view, 0) : view;
}

MutableView Arrays::Output(nb::object& out, DType dtype, absl::Span<const int64_t> shape) {
  if (out.is_none()) {
    const char* kind = IsFloat(dtype) ? "f" : IsSigned(dtype) ? "i" : "u";
    const std::string type = absl::StrFormat("%s%d", kind, BytesOf(dtype));
    out = CallPython(numpy_empty, {ListOf(shape), nb::str(type.c_str())});
  }
  const std::optional<TensorView> imported = Import("out", out, /*for_writing=*/true);
  if (!imported) Raise(PyExc_TypeError, "out must be a writable NumPy or other DLPack array.");
  const TensorView& view = *imported;
  if (view.layout().shape() != shape) {
    Raise(PyExc_ValueError,
          absl::StrFormat("out has the shape [%s], but the result has [%s].",
                          absl::StrJoin(view.layout().shape(), ","), absl::StrJoin(shape, ",")));
  }
  return {const_cast<std::byte*>(view.data()), view.layout()};
}

void Arrays::Write(absl::FunctionRef<absl::Status()> call) {
  WithoutGil(call);
  // Their memory holds the result, so they read as its negation.
  for (const nb::object& tensor : negated_outputs_) CallPython(AttributeOf(tensor, "neg_"));
}

}  // namespace kiln::python
