#ifndef KILN_STORAGE_TENSOR_MAPPED_FILE_STORAGE_H_
#define KILN_STORAGE_TENSOR_MAPPED_FILE_STORAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/storage/tensor/storage.h"

namespace kiln {

// Part of a file, mapped read-only, so that its pages load on demand and processes share them. It
// has a const dense view only, and compares by its bytes. Shortening the file while it is mapped
// makes a later read fault.
class KILN_API MappedFileStorage final : public Storage {
 public:
  // Maps `size` bytes from any `offset`; with no size, the rest of the file. Fails, naming the
  // file, unless it is a readable regular file that has those bytes. No descriptor stays open.
  static absl::StatusOr<std::unique_ptr<MappedFileStorage>> Open(
      const std::string& path, int64_t offset = 0, std::optional<int64_t> size = std::nullopt);

  int64_t byte_size() const override { return std::ssize(bytes_); }
  std::string ToString() const override;
  // A copy in memory, since whoever writes to the file changes what a mapping shows.
  absl::StatusOr<std::unique_ptr<Storage>> Clone() const override;
  std::optional<absl::Span<const std::byte>> Dense() const override { return bytes_; }

 private:
  MappedFileStorage(std::string path, std::shared_ptr<const void> owner,
                    absl::Span<const std::byte> bytes)
      : path_(std::move(path)), owner_(std::move(owner)), bytes_(bytes) {}

  bool Equals(const Storage& other) const override;
  void Hash(absl::HashState state) const override;

  std::string path_;
  std::shared_ptr<const void> owner_;  // The mapping, or a clone's blob.
  absl::Span<const std::byte> bytes_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_MAPPED_FILE_STORAGE_H_
