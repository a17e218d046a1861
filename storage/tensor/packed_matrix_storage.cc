#include "kiln/storage/tensor/packed_matrix_storage.h"

#include "absl/memory/memory.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {

absl::StatusOr<std::unique_ptr<PackedMatrixStorage>> PackedMatrixStorage::Create(
    absl::Span<const int64_t> batch_shape, std::vector<PackedMatrix> matrices) {
  int64_t count = 1;
  bool in_range = true;
  for (const int64_t extent : batch_shape) {
    in_range = in_range && extent >= 0 && !__builtin_mul_overflow(count, extent, &count);
  }
  if (!in_range || count != std::ssize(matrices)) {
    return absl::InvalidArgumentError(StringPrintf(
        "The batch shape [%s] needs one packed matrix for each coordinate, but there are %d.",
        absl::StrJoin(batch_shape, ","), matrices.size()));
  }
  return absl::WrapUnique(new PackedMatrixStorage(batch_shape, std::move(matrices)));
}

int64_t PackedMatrixStorage::byte_size() const {
  int64_t size = 0;
  for (const PackedMatrix& matrix : matrices_) size += std::ssize(matrix.bytes());
  return size;
}

std::string PackedMatrixStorage::ToString() const {
  return StringPrintf("PackedMatrices{batch [%s], %d bytes}", absl::StrJoin(batch_shape_, ","),
                      byte_size());
}

absl::StatusOr<std::unique_ptr<Storage>> PackedMatrixStorage::Clone() const {
  return std::make_unique<PackedMatrixStorage>(*this);
}

absl::Status PackedMatrixStorage::CheckLayout(const Layout& layout) const {
  if (layout.shape().subspan(0, batch_shape_.size()) == batch_shape()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("%s must begin with the batch shape of %s.", layout.ToString(), ToString()));
}

bool PackedMatrixStorage::Equals(const Storage& other) const {
  const auto& that = static_cast<const PackedMatrixStorage&>(other);
  return batch_shape_ == that.batch_shape_ && matrices_ == that.matrices_;
}

void PackedMatrixStorage::Hash(absl::HashState state) const {
  absl::HashState::combine(std::move(state), batch_shape_, matrices_);
}

}  // namespace kiln
