#include "kiln/storage/tensor/storage.h"

#include <typeinfo>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"

namespace kiln {

bool Storage::SameAs(const Storage& other) const {
  const auto mine = Dense();
  const auto theirs = other.Dense();
  return mine.has_value() && theirs.has_value() && !mine->empty() &&
         mine->data() == theirs->data() && mine->size() == theirs->size();
}

bool operator==(const Storage& a, const Storage& b) {
  return typeid(a) == typeid(b) && a.Equals(b);
}

std::string DenseStorage::ToString() const { return absl::StrCat("Dense{", blob_.ToString(), "}"); }

absl::StatusOr<std::unique_ptr<Storage>> DenseStorage::Clone() const {
  KILN_ASSIGN_OR_RETURN(Blob copy, blob_.Clone());
  return std::make_unique<DenseStorage>(std::move(copy));
}

bool DenseStorage::Equals(const Storage& other) const {
  return blob_ == static_cast<const DenseStorage&>(other).blob_;
}

void DenseStorage::Hash(absl::HashState state) const {
  absl::HashState::combine(std::move(state), blob_);
}

absl::StatusOr<StorageHolder> StorageHolder::Clone() const {
  if (is_inline()) return inline_.blob().Clone();
  return boxed_->Clone();
}

}  // namespace kiln
