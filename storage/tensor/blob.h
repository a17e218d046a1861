#ifndef KILN_STORAGE_TENSOR_BLOB_H_
#define KILN_STORAGE_TENSOR_BLOB_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"

namespace kiln {

// Owned bytes at a power-of-two alignment. An empty blob allocates nothing but remembers its
// alignment. Allocation can fail, so copying is Clone() and not a constructor. Threads may
// share a blob that none of them changes.
class Blob {
 public:
  static constexpr int64_t kDefaultAlignment = 128;

  Blob() = default;
  // Moving keeps the data's address, and leaves the source empty.
  Blob(Blob&& other) noexcept { Swap(other); }
  Blob& operator=(Blob&& other) noexcept {
    Blob(std::move(other)).Swap(*this);
    return *this;
  }
  KILN_API ~Blob();

  // These fail on a negative size or an alignment that is no power of two, and with
  // kResourceExhausted. The first leaves the bytes unset. A blob of 2 MiB or more is aligned to
  // that, and asks for huge pages.
  KILN_API static absl::StatusOr<Blob> Allocate(int64_t size,
                                                int64_t alignment = kDefaultAlignment);
  KILN_API static absl::StatusOr<Blob> Zeros(int64_t size, int64_t alignment = kDefaultAlignment);
  KILN_API static absl::StatusOr<Blob> CopyOf(absl::Span<const std::byte> bytes,
                                              int64_t alignment = kDefaultAlignment);
  absl::StatusOr<Blob> Clone() const { return CopyOf(bytes(), alignment_); }

  // Does nothing if the blob is at least this large and this aligned. Otherwise it becomes exactly
  // the request and its contents are lost. After a failure it is unchanged.
  KILN_API absl::Status Ensure(int64_t size, int64_t alignment = kDefaultAlignment);

  std::byte* data() { return data_; }
  const std::byte* data() const { return data_; }
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t alignment() const { return alignment_; }
  absl::Span<std::byte> bytes() { return {data_, static_cast<size_t>(size_)}; }
  absl::Span<const std::byte> bytes() const { return {data_, static_cast<size_t>(size_)}; }

  // Such as "Blob{2 bytes, alignment 16}".
  KILN_API std::string ToString() const;

  // Equality and the hash cover the alignment and the bytes, never the address.
  friend KILN_API bool operator==(const Blob& a, const Blob& b);
  template <typename H>
  friend H AbslHashValue(H state, const Blob& blob) {
    return H::combine(std::move(state), blob.alignment_, blob.bytes());
  }

 private:
  void Swap(Blob& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(alignment_, other.alignment_);
  }

  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  int64_t alignment_ = kDefaultAlignment;
};

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_BLOB_H_
