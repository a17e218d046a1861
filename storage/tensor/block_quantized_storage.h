#ifndef KILN_STORAGE_TENSOR_BLOCK_QUANTIZED_STORAGE_H_
#define KILN_STORAGE_TENSOR_BLOCK_QUANTIZED_STORAGE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "kiln/core/base/api.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/storage/tensor/blob.h"
#include "kiln/storage/tensor/storage.h"

namespace kiln {

// Rows of ggml's blocks in one immutable blob, which clones share. The tensor has the logical
// shape and element type; its last axis runs along the blocks. There is no dense view.
class KILN_API BlockQuantizedStorage final : public Storage {
 public:
  // Shares the blob, which must not change. Fails unless the type is one of ggml's and the blob is
  // whole blocks of it.
  static absl::StatusOr<std::unique_ptr<BlockQuantizedStorage>> Create(
      WeightType format, std::shared_ptr<const Blob> blocks);

  WeightType format() const { return format_; }
  const Blob& blocks() const { return *blocks_; }

  int64_t byte_size() const override { return blocks_->size(); }
  std::string ToString() const override;
  absl::StatusOr<std::unique_ptr<Storage>> Clone() const override;
  // The tensor must be contiguous, with rows of whole blocks that fill the blob exactly.
  absl::Status CheckLayout(const Layout& layout) const override;

 private:
  BlockQuantizedStorage(WeightType format, std::shared_ptr<const Blob> blocks)
      : format_(format), blocks_(std::move(blocks)) {}

  bool Equals(const Storage& other) const override;
  void Hash(absl::HashState state) const override;

  WeightType format_;
  std::shared_ptr<const Blob> blocks_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_BLOCK_QUANTIZED_STORAGE_H_
