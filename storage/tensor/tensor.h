#ifndef KILN_STORAGE_TENSOR_TENSOR_H_
#define KILN_STORAGE_TENSOR_TENSOR_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/dtype.h"
#include "kiln/core/tensor/layout.h"
#include "kiln/storage/tensor/blob.h"
#include "kiln/storage/tensor/storage.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// A valid layout and the storage that it owns. Operations take views; a tensor keeps the data
// alive. Threads may call its const methods at once.
class Tensor {
 public:
  // No shape and no bytes. Moving leaves a tensor like this, and keeps the data's address.
  Tensor() = default;
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  KILN_API Tensor& operator=(Tensor&& other) noexcept;

  // Dense and inline, with every element and all padding zero. These fail on an invalid layout, and
  // as Blob::Allocate does.
  KILN_API static absl::StatusOr<Tensor> Zeros(DType dtype, absl::Span<const int64_t> extents);
  KILN_API static absl::StatusOr<Tensor> Zeros(const Layout& layout,
                                               int64_t alignment = Blob::kDefaultAlignment);
  // In a storage with a dense view, element (0, ..., 0) is at `byte_offset`, and the layout's span
  // must lie within the view. Any other storage takes no offset. The storage may refuse the layout
  // too, and after any failure is destroyed.
  KILN_API static absl::StatusOr<Tensor> FromStorage(const Layout& layout, StorageHolder storage,
                                                     int64_t byte_offset = 0);
  // Fails as the storage's Clone does.
  KILN_API absl::StatusOr<Tensor> Clone() const;

  const Layout& layout() const { return layout_; }
  DType dtype() const { return layout_.dtype; }
  absl::Span<const int64_t> shape() const { return layout_.shape(); }
  const StorageHolder& storage() const { return storage_; }
  // Leaves the tensor empty.
  KILN_API StorageHolder ReleaseStorage() &&;

  // Valid while the storage lives, even if the tensor moves. These fail if the storage has no dense
  // view, or no writable one.
  KILN_API absl::StatusOr<TensorView> View() const;
  KILN_API absl::StatusOr<kiln::MutableView> MutableView();

  // Such as "f32[2,3]/(3,1) in Dense{Blob{24 bytes, alignment 128}}".
  KILN_API std::string ToString() const;

  // Equal tensors have one type and shape. If both have dense views, their elements have the same
  // bits; strides, format, padding, alignment and back end play no part. If neither has, their
  // storages are equal.
  friend KILN_API bool operator==(const Tensor& a, const Tensor& b);
  template <typename H>
  friend H AbslHashValue(H state, const Tensor& tensor) {
    tensor.Hash(absl::HashState::Create(&state));
    return state;
  }

 private:
  KILN_API void Hash(absl::HashState state) const;

  Layout layout_;
  StorageHolder storage_;
  int64_t byte_offset_ = 0;
};

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_TENSOR_H_
