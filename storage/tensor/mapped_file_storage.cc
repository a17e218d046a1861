#include "kiln/storage/tensor/mapped_file_storage.h"

#include <algorithm>

#include "absl/memory/memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/mappable_file.h"

namespace kiln {

absl::StatusOr<std::unique_ptr<MappedFileStorage>> MappedFileStorage::Open(
    const std::string& path, int64_t offset, std::optional<int64_t> size) {
  KILN_ASSIGN_OR_RETURN(const MappableFile file, MappableFile::Open(path));
  const int64_t rest = file.size() - std::clamp<int64_t>(offset, 0, file.size());
  KILN_ASSIGN_OR_RETURN(const Mapping mapping, file.Map(offset, size.value_or(rest)));
  return absl::WrapUnique(new MappedFileStorage(path, mapping.owner, mapping.bytes));
}

std::string MappedFileStorage::ToString() const {
  return StringPrintf("MappedFile{%s, %d bytes}", path_, byte_size());
}

absl::StatusOr<std::unique_ptr<Storage>> MappedFileStorage::Clone() const {
  KILN_ASSIGN_OR_RETURN(Blob copy, Blob::CopyOf(bytes_));
  const auto owner = std::make_shared<const Blob>(std::move(copy));
  return absl::WrapUnique(new MappedFileStorage(path_, owner, owner->bytes()));
}

bool MappedFileStorage::Equals(const Storage& other) const {
  return bytes_ == static_cast<const MappedFileStorage&>(other).bytes_;
}

void MappedFileStorage::Hash(absl::HashState state) const {
  absl::HashState::combine(std::move(state), bytes_);
}

}  // namespace kiln
