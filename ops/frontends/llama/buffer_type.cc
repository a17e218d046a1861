// ggml's tables of functions for a buffer type and its buffers.

#include "kiln/ops/frontends/llama/buffer_type.h"

#include <utility>

#include "kiln/ops/frontends/llama/ggml_library.h"
#include "kiln/ops/frontends/llama/model_buffer.h"

namespace kiln::llama {
namespace {

ModelBuffer& ModelOf(ggml_backend_buffer_t buffer) {
  return *static_cast<ModelBuffer*>(buffer->context);
}

ggml_status InitTensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  if (tensor->view_src == nullptr) tensor->extra = &ModelOf(buffer).Add(*tensor);
  return GGML_STATUS_SUCCESS;
}

void SetTensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, size_t offset,
               size_t size) {
  Weight& weight = *WeightBehind(tensor);
  const auto* const bytes = static_cast<const std::byte*>(data);
  const bool whole = size == ggml.ggml_nbytes(&weight.tensor());
  AbortOnError(whole ? ModelOf(buffer).Load(weight, bytes)
                     : weight.Write(tensor->view_offs + offset, {bytes, size}),
               *tensor);
}

void GetTensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset,
               size_t size) {
  AbortOnError(
      WeightBehind(tensor)->Read(tensor->view_offs + offset, {static_cast<std::byte*>(data), size}),
      *tensor);
}

void Clear(ggml_backend_buffer_t buffer, uint8_t value) {
  AbortOnError(ModelOf(buffer).Fill(std::byte{value}), {.name = "clearing a buffer"});
}

ggml_backend_buffer_t AllocateBuffer(ggml_backend_buffer_type_t type, size_t size) {
  constexpr ggml_backend_buffer_i kFunctions = {
      .free_buffer = [](ggml_backend_buffer_t buffer) { delete &ModelOf(buffer); },
      .get_base = [](ggml_backend_buffer_t buffer) -> void* { return ModelOf(buffer).base(); },
      .init_tensor = InitTensor,
      .set_tensor = SetTensor,
      .get_tensor = GetTensor,
      .clear = Clear};
  Mapping addresses = ReserveAddresses(size);
  if (addresses == nullptr) return nullptr;
  return ggml.ggml_backend_buffer_init(type, kFunctions, new ModelBuffer(std::move(addresses)),
                                       size);
}

}  // namespace

// It does not claim to be host memory, so that nothing but ggml's operations reads a tensor's data.
ggml_backend_buffer_type buffer_type = {
    .iface = {.get_name = [](ggml_backend_buffer_type_t) { return "CPU_KILN"; },
              .alloc_buffer = AllocateBuffer,
              .get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 64; }}};

}  // namespace kiln::llama
