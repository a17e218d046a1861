// ncnn's package has only a Python interface, so this embeds Python and calls ncnn_chain.py.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/harness/threads.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/cpuid_mask.h"
#include "kiln/ops/pack/relayout.h"

namespace kiln::bench {
namespace {

using PythonObject = std::shared_ptr<PyObject>;

// Takes over what a call of Python's returned.
absl::StatusOr<PythonObject> FromPython(PyObject* result) {
  if (result != nullptr) return PythonObject(result, Py_DecRef);
  PyErr_Print();
  return absl::InternalError("ncnn: Python raised the exception above");
}

absl::StatusOr<PythonObject> StartPython() {
  PyConfig config;
  PyConfig_InitIsolatedConfig(&config);
  config.site_import = config.write_bytecode = 0;
  PyConfig_SetBytesString(&config, &config.program_name, KILN_PEERS_DIRECTORY "/venv/bin/python");
  const PyStatus status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  if (PyStatus_Exception(status) != 0) return absl::InternalError("ncnn: Python does not start");
  for (const char* folder : {KILN_PEERS_DIRECTORY "/ncnn", KILN_PEER_SOURCES}) {
    KILN_RETURN_IF_ERROR(
        FromPython(PyObject_CallMethod(PySys_GetObject("path"), "append", "s", folder)).status());
  }
  return FromPython(PyImport_ImportModule("ncnn_chain"));
}

const absl::StatusOr<PythonObject>& NcnnDriver() {
  static const auto* const kDriver = new absl::StatusOr<PythonObject>(StartPython());
  return *kDriver;
}

// Contiguous floats with channels first, seen with the axes of `like`, which has them last.
Layout PlanarLayout(const TensorView& like) {
  const int64_t width = like.extent(2);
  const int64_t plane = like.extent(1) * width;
  return Layout::Strided(DType::kF32, like.layout().shape(),
                         {plane * like.extent(3), width, 1, plane});
}

absl::StatusOr<std::string> PlanarBytes(const TensorView& view) {
  std::string bytes(*view.layout().ElementCount() * sizeof(float), '\0');
  KILN_RETURN_IF_ERROR(Relayout(view, {bytes.data(), PlanarLayout(view)}));
  return bytes;
}

// A line of ncnn's text format. A key above 10 is for the height.
std::string NcnnLayer(const ConvShape& shape) {
  const ConvShape::Axis& y = shape.axes[0];
  const ConvShape::Axis& x = shape.axes[1];
  return absl::StrFormat(
      "%s layer 1 1 x y 0=%d 1=%d 11=%d 2=%d 12=%d 3=%d 13=%d 4=%d 14=%d 6=%d 7=%d",
      shape.groups > 1 ? "ConvolutionDepthWise" : "Convolution", shape.out_channels, x.filter,
      y.filter, x.dilation, y.dilation, x.stride, y.stride, x.padding, y.padding,
      ProductOf(shape.FilterExtents()), shape.groups);
}

absl::StatusOr<Contender> NcnnContender(ConvProblem& problem, const char* method) {
  const ConvShape& shape = problem.shape();
  KILN_ASSIGN_OR_RETURN(const PythonObject driver, NcnnDriver());
  KILN_ASSIGN_OR_RETURN(const std::string image, PlanarBytes(problem.image()));
  KILN_ASSIGN_OR_RETURN(const std::string filter, PlanarBytes(problem.filter()));
  KILN_ASSIGN_OR_RETURN(
      const PythonObject chain,
      FromPython(PyObject_CallMethod(
          driver.get(), "Chain", "s(nnn)y#y#snn", NcnnLayer(shape).c_str(), shape.in_channels,
          shape.axes[0].image, shape.axes[1].image, image.data(), std::ssize(image), filter.data(),
          std::ssize(filter), method, std::ssize(AllowedCpus()), problem.copies())));
  KILN_ASSIGN_OR_RETURN(const PythonObject run,
                        FromPython(PyObject_GetAttrString(chain.get(), "run")));
  const auto call = [chain, run] {
    PyObject* const code = PyObject_CallNoArgs(run.get());
    if (code == nullptr) return FromPython(code).status();
    const bool failed = PyObject_IsTrue(code) != 0;
    Py_DecRef(code);
    return failed ? absl::InternalError("ncnn: the layer failed") : absl::OkStatus();
  };
  const auto call_and_copy = [&problem, chain, call]() -> absl::Status {
    KILN_RETURN_IF_ERROR(call());
    KILN_ASSIGN_OR_RETURN(const PythonObject bytes,
                          FromPython(PyObject_CallMethod(chain.get(), "output", nullptr)));
    const Layout layout = PlanarLayout(problem.output());
    if (PyBytes_Size(bytes.get()) != layout.Span()->bytes.size())
      return absl::InternalError("ncnn: the output has another shape");
    return Relayout({PyBytes_AsString(bytes.get()), layout}, problem.output());
  };
  return Contender{.name = "ncnn",
                   .implementation = method,
                   .call = call,
                   .check = [&problem, call_and_copy](const Contender& /*self*/) {
                     return problem.Check({.call = call_and_copy});
                   }};
}

Contenders NcnnConv(ConvProblem& problem) {
  const ConvShape& shape = problem.shape();
  std::vector<Contender> contenders;
  if (shape.axes.size() != 2 || shape.batch != 1) return contenders;
  // Its own choice is among these, but is not always the fastest of them.
  const auto methods = shape.groups == 1
                           ? std::vector{"direct", "winograd23", "winograd43", "winograd63"}
                           : std::vector{"default"};
  for (const char* method : methods) {
    KILN_ASSIGN_OR_RETURN(contenders.emplace_back(), NcnnContender(problem, method));
  }
  return contenders;
}

}  // namespace

Peer Ncnn() {
  const absl::StatusOr<PythonObject>& driver = NcnnDriver();
  const auto version =
      driver.ok() ? FromPython(PyObject_GetAttrString(driver->get(), "VERSION")) : driver;
  return {.name = "ncnn",
          .version =
              absl::StrCat("ncnn ", version.ok() ? PyUnicode_AsUTF8(version->get()) : "is missing",
                           CpuidIsMasked() ? ", capped to AVX2" : ", not capped"),
          .conv_in_own_layout = NcnnConv};
}

}  // namespace kiln::bench
