#include <nanobind/stl/string.h>

#include <exception>
#include <string>
#include <vector>

#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {
namespace {

nb::list TuneProblems(const HostContext& host, const nb::list& given, double seconds, bool cold,
                      const nb::bytes& file, const nb::callable& progress) {
  std::vector<TuningProblem> problems;
  for (const nb::handle problem : given) problems.push_back(nb::cast<TuningProblem>(problem));
  std::exception_ptr raised;  // Such as KeyboardInterrupt.
  TuneOptions options = {seconds, cold, TextOf(file)};
  const auto results = Check([&] {
    ReleasedGil released;
    options.progress = [&](double done) {
      released.Retake();
      try {
        CallPython(progress, {nb::float_(done)});
      } catch (const std::exception&) {
        raised = std::current_exception();
      }
      released.Release();
      return raised == nullptr;
    };
    return Tune(host.context, problems, options);
  }());
  if (raised) std::rethrow_exception(raised);
  nb::list rows;
  for (const auto& [problem, candidates, before, after, choice] : results)
    rows.append(nb::make_tuple(problem, candidates, before, after, choice));
  return rows;
}

}  // namespace

void DefineTuning(nb::module_& module) {
  nb::class_<TuningProblem>(module, "TuningProblem").def("__repr__", &TuningProblem::ToString);
  module.def("layer_problem", [](int64_t m, int64_t n, int64_t k, const std::string& type) {
    return Check(TuningProblem::OfLayer(m, n, k, {Check(ParseWeightType(type))}));
  });
  module.def("start_recording", [](const HostContext& host) { StartRecording(host.context); });
  module.def("stop_recording",
             [](const HostContext& host) { return ListOf(StopRecording(host.context)); });
  module.def("tune", TuneProblems);
}

}  // namespace kiln::python
