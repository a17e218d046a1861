#include "kiln/ops/frontends/python/torch_host.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kiln/core/base/crc32.h"

namespace kiln::python {
namespace {

// What calls need of PyTorch. These are never released.
struct TorchHandles {
  nb::handle tensor_type, parameter_type, forward_ad, bool_type;
  std::array<nb::handle, 3> float_types;
  nb::handle to_dlpack, new_empty, is_neg, is_grad_enabled, get_num_threads, context_for;
  std::vector<nb::handle> mode_tests;
  // Names of attributes.
  nb::handle dtype, is_cpu, is_nested, requires_grad, current_level;
};
TorchHandles* torch_handles = nullptr;

const TorchHandles& Torch() {
  if (torch_handles == nullptr) Raise(PyExc_RuntimeError, "Import kiln.torch first.");
  return *torch_handles;
}

// `context_for` gives the context for a number of threads, and keeps it alive. Each of `mode_tests`
// is a function that gives zero or False unless PyTorch is in a mode that changes operations.
void AttachTorch(nb::handle torch, nb::handle context_for, const nb::list& mode_tests) {
  const auto get = [](nb::handle object, const char* name) {
    return nb::getattr(object, name).release();
  };
  const auto name = [](const char* text) { return nb::handle(PyUnicode_InternFromString(text)); };
  const nb::handle tensor = get(torch, "Tensor");
  auto* handles = new TorchHandles{
      .tensor_type = tensor,
      .parameter_type = get(get(torch, "nn"), "Parameter"),
      .forward_ad = get(get(torch, "autograd"), "forward_ad"),
      .bool_type = get(torch, "bool"),
      .float_types = {get(torch, "float32"), get(torch, "bfloat16"), get(torch, "float16")},
      .to_dlpack = get(get(torch, "_C"), "_to_dlpack"),
      .new_empty = get(tensor, "new_empty"),
      .is_neg = get(tensor, "is_neg"),
      .is_grad_enabled = get(torch, "is_grad_enabled"),
      .get_num_threads = get(torch, "get_num_threads"),
      .context_for = context_for.inc_ref(),
      .dtype = name("dtype"),
      .is_cpu = name("is_cpu"),
      .is_nested = name("is_nested"),
      .requires_grad = name("requires_grad"),
      .current_level = name("_current_level")};
  for (const nb::handle test : mode_tests) handles->mode_tests.push_back(test.inc_ref());
  torch_handles = handles;
}

bool IsOrdinaryTensor(const TorchHandles& torch, nb::handle tensor) {
  return tensor.type().is(torch.tensor_type) || tensor.type().is(torch.parameter_type);
}

// Whether a call on these tensors is nothing but arithmetic: they are ordinary floats on the CPU,
// and no autograd, autocast or tracer has a part in it.
bool IsPlainCall(const nb::args& tensors) {
  const TorchHandles& torch = Torch();
  const bool records_gradients = CallPython(torch.is_grad_enabled).is(Py_True);
  for (const nb::handle tensor : tensors) {
    if (!IsOrdinaryTensor(torch, tensor) || !GetAttribute(tensor, torch.is_cpu).is(Py_True) ||
        GetAttribute(tensor, torch.is_nested).is(Py_True) ||
        (records_gradients && GetAttribute(tensor, torch.requires_grad).is(Py_True))) {
      return false;
    }
    const nb::object dtype = GetAttribute(tensor, torch.dtype);
    if (std::ranges::none_of(torch.float_types, [&](nb::handle type) { return type.is(dtype); }))
      return false;
  }
  const auto is_on = [](nb::handle test) { return PyObject_IsTrue(CallPython(test).ptr()) != 0; };
  return std::ranges::none_of(torch.mode_tests, is_on) &&
         nb::cast<int>(GetAttribute(torch.forward_ad, torch.current_level)) < 0;
}

// DLPack exports a tensor's memory, which need not hold its values. Arrays resolves those that
// don't, but takes far longer over a tensor than over a capsule.
nb::object CapsuleIfOrdinary(nb::handle tensor) {
  const TorchHandles& torch = Torch();
  if (!IsOrdinaryTensor(torch, tensor) || CallPython(torch.is_neg, {tensor}).is(Py_True))
    return nb::borrow(tensor);
  return CallPython(torch.to_dlpack, {tensor});
}

uint32_t ChecksumOfTensors(const nb::args& tensors) {
  TorchCall call;
  uint32_t checksum = 0;
  for (const nb::handle tensor : tensors) {
    if (!tensor.is_none())
      checksum = Crc32(BytesOfView("A tensor", call.Read("A tensor", tensor)), checksum);
  }
  return checksum;
}

}  // namespace

TorchCall::TorchCall()
    : host_(nb::cast<HostContext*>(
          CallPython(Torch().context_for, {CallPython(Torch().get_num_threads)}))) {}

TensorView TorchCall::Read(const char* name, nb::handle tensor) {
  return arrays_.Read(name, CapsuleIfOrdinary(tensor));
}

TensorView TorchCall::ReadMask(const char* name, nb::handle tensor) {
  // Arrays imports a mask of numbers twice, and a capsule serves only once.
  const bool is_boolean = GetAttribute(tensor, Torch().dtype).is(Torch().bool_type);
  return is_boolean ? arrays_.ReadMask(name, CapsuleIfOrdinary(tensor)) : Read(name, tensor);
}

MutableView TorchCall::Writable(nb::handle tensor) {
  const TensorView view = arrays_.Read("out", CallPython(Torch().to_dlpack, {tensor}));
  return {const_cast<std::byte*>(view.data()), view.layout()};
}

MutableView TorchCall::Allocate(nb::handle like, absl::Span<const int64_t> shape) {
  result_ = CallPython(Torch().new_empty, {like, ListOf(shape)});
  return Writable(result_);
}

void DefineTorchHost(nb::module_& module) {
  module.def("attach_torch", AttachTorch);
  module.def("is_plain_call", IsPlainCall);
  module.def("torch_checksum", ChecksumOfTensors);
}

}  // namespace kiln::python
