#ifndef KILN_OPS_RUNTIME_SCRATCH_H_
#define KILN_OPS_RUNTIME_SCRATCH_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// The size of a call's scratch includes this much, as room to align the caller's.
inline constexpr int64_t kScratchAlignment = Blob::kDefaultAlignment;

// Sets `scratch` to the caller's, aligned, or if none is lent to `own`, grown as needed. `call`
// starts the message.
inline absl::Status FindScratch(const char* call, const Resources& resources, int64_t bytes,
                                Blob& own, std::byte*& scratch) {
  scratch = resources.scratch.data();
  if (scratch == nullptr) {
    KILN_RETURN_IF_ERROR(own.Ensure(bytes));
    scratch = own.data();
    return absl::OkStatus();
  }
  KILN_RETURN_IF_ERROR(CheckScratch(call, resources, bytes));
  scratch += -reinterpret_cast<uintptr_t>(scratch) % kScratchAlignment;
  return absl::OkStatus();
}

// The scratch of one task, whose parts a schedule gives as offsets in bytes.
class TaskScratch {
 public:
  explicit TaskScratch(std::byte* data) : data_(data) {}

  template <typename T = std::byte>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

 private:
  std::byte* data_;
};

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_SCRATCH_H_
