#ifndef KILN_STORAGE_TENSOR_STORAGE_H_
#define KILN_STORAGE_TENSOR_STORAGE_H_

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/layout.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {

// Where a tensor's data lives. Implement it to add a back end. The const methods must be safe to
// call from many threads at once, and the object must not be tied to the thread that made it.
class KILN_API Storage {
 public:
  virtual ~Storage() = default;

  virtual int64_t byte_size() const = 0;
  bool empty() const { return byte_size() == 0; }
  virtual std::string ToString() const = 0;

  // A storage that equals this one and that later writes to this one do not change. It may share
  // what is immutable.
  virtual absl::StatusOr<std::unique_ptr<Storage>> Clone() const = 0;

  // The bytes in which a layout finds the elements, if the back end keeps them that way. They
  // must stay where they are for as long as this lives.
  virtual std::optional<absl::Span<const std::byte>> Dense() const { return std::nullopt; }
  virtual std::optional<absl::Span<std::byte>> MutableDense() { return std::nullopt; }
  // Gives up those bytes, if they are a blob.
  virtual std::optional<Blob> IntoDense() && { return std::nullopt; }

  // Identity, not equality: both are dense views of one non-empty range of memory. So an empty
  // storage is not the same as any, even itself.
  virtual bool SameAs(const Storage& other) const;

  // Whether a tensor of this valid layout can live here. The tensor itself checks that its
  // elements lie within a dense view.
  virtual absl::Status CheckLayout(const Layout& /*layout*/) const { return absl::OkStatus(); }

  // Storages of different classes are unequal.
  friend KILN_API bool operator==(const Storage& a, const Storage& b);
  template <typename H>
  friend H AbslHashValue(H state, const Storage& storage) {
    storage.Hash(absl::HashState::Create(&state));
    return state;
  }

 protected:
  Storage() = default;
  Storage(const Storage&) = default;
  Storage& operator=(const Storage&) = default;

 private:
  // `other` has the same class as this.
  virtual bool Equals(const Storage& other) const = 0;
  // Must combine the same values for equal storages.
  virtual void Hash(absl::HashState state) const = 0;
};

// One blob, with that blob's equality and hash.
class KILN_API DenseStorage final : public Storage {
 public:
  DenseStorage() = default;
  explicit DenseStorage(Blob blob) : blob_(std::move(blob)) {}

  const Blob& blob() const { return blob_; }

  int64_t byte_size() const override { return blob_.size(); }
  std::string ToString() const override;
  absl::StatusOr<std::unique_ptr<Storage>> Clone() const override;
  std::optional<absl::Span<const std::byte>> Dense() const override { return blob_.bytes(); }
  std::optional<absl::Span<std::byte>> MutableDense() override { return blob_.bytes(); }
  std::optional<Blob> IntoDense() && override { return std::move(blob_); }

 private:
  bool Equals(const Storage& other) const override;
  void Hash(absl::HashState state) const override;

  Blob blob_;
};

// Dense storage inline, where reaching the bytes takes no virtual call and no second allocation, or
// any other back end in a box. It owns whichever it is, and `holder->` reaches that.
class StorageHolder {
 public:
  // NOLINTBEGIN(google-explicit-constructor): a holder stands for what it holds.
  StorageHolder(Blob blob = {}) : inline_(std::move(blob)) {}
  // Null gives empty dense storage.
  template <std::derived_from<Storage> T>
  StorageHolder(std::unique_ptr<T> boxed) : boxed_(std::move(boxed)) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_inline() const { return boxed_ == nullptr; }
  const Storage& operator*() const { return *operator->(); }
  const Storage* operator->() const {
    if (is_inline()) return &inline_;
    return boxed_.get();
  }
  // The storage if it has this class, or else null.
  template <std::derived_from<Storage> T>
  const T* As() const {
    return dynamic_cast<const T*>(operator->());
  }

  std::optional<absl::Span<const std::byte>> Dense() const {
    return is_inline() ? inline_.Dense() : boxed_->Dense();
  }
  std::optional<absl::Span<std::byte>> MutableDense() {
    return is_inline() ? inline_.MutableDense() : boxed_->MutableDense();
  }
  std::optional<Blob> IntoDense() && {
    return is_inline() ? std::move(inline_).IntoDense() : std::move(*boxed_).IntoDense();
  }
  // Inline stays inline, and boxed stays boxed.
  KILN_API absl::StatusOr<StorageHolder> Clone() const;

  friend bool operator==(const StorageHolder& a, const StorageHolder& b) { return *a == *b; }
  template <typename H>
  friend H AbslHashValue(H state, const StorageHolder& holder) {
    return AbslHashValue(std::move(state), *holder);
  }

 private:
  DenseStorage inline_;  // Empty if boxed_ is set.
  std::unique_ptr<Storage> boxed_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_STORAGE_H_
