#include "kiln/ops/frontends/llama/attach.h"

#include <mutex>

#include "kiln/ops/frontends/llama/buffer_type.h"
#include "kiln/ops/frontends/llama/ggml_library.h"
#include "kiln/ops/frontends/llama/operation.h"

namespace kiln::llama {
namespace {

ggml_backend_reg empty_registry = {
    .api_version = GGML_BACKEND_API_VERSION,
    .iface = {
        .get_name = [](ggml_backend_reg_t) { return "Kiln"; },
        .get_device_count = [](ggml_backend_reg_t) -> size_t { return 0; },
        .get_device = [](ggml_backend_reg_t, size_t) -> ggml_backend_dev_t { return nullptr; }}};

absl::Status AttachTo(void* library, ggml_backend_reg* cpu) {
  absl::StatusOr<GgmlLibrary> opened = GgmlLibrary::Open(library, cpu);
  if (!opened.ok()) return opened.status();
  if (buffer_type.device != nullptr)
    return absl::FailedPreconditionError("the plug-in already serves another copy of ggml");
  if (absl::Status status = SerialContext().status(); !status.ok()) return status;
  ggml = *opened;
  buffer_type.device = ggml.ggml_backend_reg_dev_get(cpu, 0);
  buffer_type.context = &Dispatcher();
  // A weight goes to the first type that accepts it.
  ggml.extra_buffer_types().insert(ggml.extra_buffer_types().begin(), &buffer_type);
  return absl::OkStatus();
}

}  // namespace
}  // namespace kiln::llama

ggml_backend_reg* kiln_ggml_attach(void* library, ggml_backend_reg* backend) {
  static std::mutex mutex;
  static const ggml_backend_reg* served = nullptr;
  if (!kiln::llama::IsCpuBackend(library, backend)) return nullptr;
  const std::lock_guard lock(mutex);
  if (backend != served) {
    if (const absl::Status status = kiln::llama::AttachTo(library, backend); !status.ok()) {
      kiln::llama::LogStandingAside(library, status);
      return nullptr;
    }
    served = backend;
  }
  return &kiln::llama::empty_registry;
}
