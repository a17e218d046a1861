#ifndef KILN_OPS_FRONTENDS_C_BOUNDARY_H_
#define KILN_OPS_FRONTENDS_C_BOUNDARY_H_

// What every function of the C interface does on the way in and out.

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/ops/weights/packed_weights.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/tensor/view.h"

struct kiln_context {
  std::shared_ptr<kiln::Executor> executor;
  kiln::Context context;
};

struct kiln_weights {
  kiln::PackedWeights weights;
};

struct kiln_source {
  std::optional<kiln::InputSpec> spec;  // What a virtual input was bound from.
  kiln::Input input;
};

namespace kiln::c {

struct Required {
  const char* name;
  const void* pointer;
};

// Runs `body` unless a required pointer is null. An error or an exception becomes a code and the
// thread's message.
kiln_status Guard(const char* function, std::initializer_list<Required> required,
                  absl::FunctionRef<absl::Status()> body) noexcept;

// Copies a size-tagged struct, of this or any other release, over a zeroed one.
absl::Status CopyOptions(const void* from, void* to, size_t size);
template <typename Options>
absl::StatusOr<Options> ReadOptions(const Options* given) {
  Options options = {};
  KILN_RETURN_IF_ERROR(CopyOptions(given, &options, sizeof options));
  return options;
}

// Fills as much of the caller's size-tagged struct as both releases know.
absl::Status CopyInfo(const void* from, size_t size, void* to);

inline absl::Status StoreSize(const absl::StatusOr<int64_t>& size, size_t* bytes) {
  if (size.ok()) *bytes = *size;
  return size.status();
}

inline absl::Status StoreWeights(const absl::StatusOr<PackedWeights>& weights,
                                 kiln_weights** handle) {
  if (weights.ok() && handle != nullptr) *handle = new kiln_weights{*weights};
  return weights.status();
}

// An unknown type gives one that validation refuses.
DType ToDType(int32_t dtype);
MutableView ToView(const kiln_view& view);
kiln_view FromView(const TensorView& view);
absl::StatusOr<Input> ToInput(const kiln_input& input);

Resources ToResources(const kiln_call& call);
// For a call without a plan, which takes no operands.
absl::StatusOr<Resources> OneShotResources(const kiln_call* tagged);

inline const Context& ToContext(const kiln_context* context) {
  return context != nullptr ? context->context : Context::Default();
}

}  // namespace kiln::c

#endif  // KILN_OPS_FRONTENDS_C_BOUNDARY_H_
