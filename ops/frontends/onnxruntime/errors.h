#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_ERRORS_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_ERRORS_H_

// ONNX Runtime's C++ interface throws, and so does the provider. While a graph is being read, an
// exception leaves the node to ONNX Runtime, and its message is the reason. In a run, it becomes
// the run's error.

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace kiln::ort {

inline void Require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_ERRORS_H_
