#ifndef KILN_STORAGE_TENSOR_PACKED_MATRIX_STORAGE_H_
#define KILN_STORAGE_TENSOR_PACKED_MATRIX_STORAGE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/tensor/storage.h"

namespace kiln {

// One immutable packed matrix for each coordinate of a batch, in row-major order; the empty batch
// shape has one. Clones share the packed data. There is no dense view.
class KILN_API PackedMatrixStorage final : public Storage {
 public:
  // Fails unless there is one matrix for each coordinate.
  static absl::StatusOr<std::unique_ptr<PackedMatrixStorage>> Create(
      absl::Span<const int64_t> batch_shape, std::vector<PackedMatrix> matrices);

  absl::Span<const int64_t> batch_shape() const { return batch_shape_; }
  absl::Span<const PackedMatrix> matrices() const { return matrices_; }
  // An operand that borrows this storage. Fails as Input::OfBatch does.
  absl::StatusOr<Input> AsInput() const { return Input::OfBatch(matrices_, batch_shape_); }

  // The panels of all the matrices, without their sums.
  int64_t byte_size() const override;
  std::string ToString() const override;
  absl::StatusOr<std::unique_ptr<Storage>> Clone() const override;
  // The tensor's shape must begin with the batch shape.
  absl::Status CheckLayout(const Layout& layout) const override;

 private:
  PackedMatrixStorage(absl::Span<const int64_t> batch_shape, std::vector<PackedMatrix> matrices)
      : batch_shape_(batch_shape.begin(), batch_shape.end()), matrices_(std::move(matrices)) {}

  bool Equals(const Storage& other) const override;
  void Hash(absl::HashState state) const override;

  std::vector<int64_t> batch_shape_;
  std::vector<PackedMatrix> matrices_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_PACKED_MATRIX_STORAGE_H_
