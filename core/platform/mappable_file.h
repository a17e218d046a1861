#ifndef KILN_CORE_PLATFORM_MAPPABLE_FILE_H_
#define KILN_CORE_PLATFORM_MAPPABLE_FILE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace kiln {

struct Mapping {
  absl::Span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

// An open regular file. Its mappings outlive it, and all show the same file even if another has
// taken its name.
class MappableFile {
 public:
  // A write to a copy-on-write mapping reaches neither the file nor any other mapping.
  enum class Access : uint8_t { kReadOnly, kCopyOnWrite };

  static absl::StatusOr<MappableFile> Open(const std::string& path);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  // From any offset.
  absl::StatusOr<Mapping> Map(int64_t offset, int64_t size,
                              Access access = Access::kReadOnly) const;
  // Copies bytes without mapping them.
  absl::Status Read(int64_t offset, absl::Span<std::byte> to) const;

 private:
  MappableFile() = default;

  std::string path_;
  std::shared_ptr<const int> descriptor_;
  int64_t size_ = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_MAPPABLE_FILE_H_
