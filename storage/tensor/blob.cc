#include "kiln/storage/tensor/blob.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/huge_pages.h"

namespace kiln {
namespace {

std::align_val_t AllocatedAlignment(int64_t size, int64_t alignment) {
  const int64_t least = size >= kHugePageBytes ? kHugePageBytes : alignof(std::max_align_t);
  return static_cast<std::align_val_t>(std::max(alignment, least));
}

bool IsValidRequest(int64_t size, int64_t alignment) {
  return size >= 0 && alignment > 0 && std::has_single_bit(static_cast<uint64_t>(alignment));
}

}  // namespace

Blob::~Blob() {
  if (data_ != nullptr) ::operator delete(data_, AllocatedAlignment(size_, alignment_));
}

absl::StatusOr<Blob> Blob::Allocate(int64_t size, int64_t alignment) {
  if (!IsValidRequest(size, alignment)) {
    return absl::InvalidArgumentError(StringPrintf(
        "A blob needs a size of zero or more and an alignment that is a power of two, not %d bytes "
        "at alignment %d.",
        size, alignment));
  }
  Blob blob;
  blob.alignment_ = alignment;
  if (size == 0) return blob;
  blob.data_ = static_cast<std::byte*>(
      ::operator new(size, AllocatedAlignment(size, alignment), std::nothrow));
  if (blob.data_ == nullptr) {
    return absl::ResourceExhaustedError(
        StringPrintf("Out of memory: cannot allocate %d bytes at alignment %d.", size, alignment));
  }
  blob.size_ = size;
  // Streaming through large weights otherwise misses the TLB on every page.
  if (size >= kHugePageBytes) AdviseHugePages(blob.data_, size);
  return blob;
}

absl::StatusOr<Blob> Blob::Zeros(int64_t size, int64_t alignment) {
  KILN_ASSIGN_OR_RETURN(Blob blob, Allocate(size, alignment));
  if (!blob.empty()) std::memset(blob.data_, 0, size);
  return blob;
}

absl::StatusOr<Blob> Blob::CopyOf(absl::Span<const std::byte> bytes, int64_t alignment) {
  KILN_ASSIGN_OR_RETURN(Blob blob, Allocate(std::ssize(bytes), alignment));
  std::ranges::copy(bytes, blob.data_);
  return blob;
}

absl::Status Blob::Ensure(int64_t size, int64_t alignment) {
  if (IsValidRequest(size, alignment) && size <= size_ && alignment <= alignment_) {
    return absl::OkStatus();
  }
  KILN_ASSIGN_OR_RETURN(*this, Allocate(size, alignment));
  return absl::OkStatus();
}

std::string Blob::ToString() const {
  return StringPrintf("Blob{%d bytes, alignment %d}", size_, alignment_);
}

bool operator==(const Blob& a, const Blob& b) {
  return a.alignment_ == b.alignment_ && a.bytes() == b.bytes();
}

}  // namespace kiln
