#ifndef KILN_OPS_FRONTENDS_LLAMA_GGML_LIBRARY_H_
#define KILN_OPS_FRONTENDS_LLAMA_GGML_LIBRARY_H_

// The functions of the process's ggml. The plug-in is not linked against it, since it must load
// beside any version, and in Python before ggml has.

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ggml-cpu/traits.h"

namespace kiln::llama {

// A function that the plug-in is to call needs only its name here.
#define KILN_GGML_FUNCTIONS(X)    \
  X(ggml_abort)                   \
  X(ggml_backend_buffer_free)     \
  X(ggml_backend_buffer_init)     \
  X(ggml_backend_buft_get_device) \
  X(ggml_backend_reg_dev_get)     \
  X(ggml_barrier)                 \
  X(ggml_log_internal)            \
  X(ggml_nbytes)                  \
  X(ggml_op_name)                 \
  X(ggml_prec_get_src)            \
  X(ggml_tensor_overhead)         \
  X(ggml_threadpool_chunk_add)    \
  X(ggml_threadpool_chunk_set)    \
  X(ggml_type_name)

struct GgmlLibrary {
  // Fails, saying why, unless this is the ggml whose headers the plug-in was compiled with. Until
  // it knows that, it calls only functions that have been the same in every version.
  static absl::StatusOr<GgmlLibrary> Open(void* library, ggml_backend_reg* cpu);

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define KILN_GGML_POINTER(name) decltype(&::name) name = nullptr;
  KILN_GGML_FUNCTIONS(KILN_GGML_POINTER)
#undef KILN_GGML_POINTER
  std::vector<ggml_backend_buffer_type_t>& (*extra_buffer_types)() = nullptr;
};

// Set once, before ggml learns of Kiln.
inline GgmlLibrary ggml;

// These two work with a library of any version.
bool IsCpuBackend(void* library, ggml_backend_reg* backend);
void LogStandingAside(void* library, const absl::Status& reason);

// Writes a line to llama.cpp's log, as a warning, since its programs hide anything less by default.
void Log(const std::string& line);
// Stops the program after an error, as ggml does, since it gives an operation no way to fail.
void AbortOnError(const absl::Status& status, const ggml_tensor& tensor);

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_GGML_LIBRARY_H_
