#include "kiln/storage/tensor/block_quantized_storage.h"

#include "absl/memory/memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln {

absl::StatusOr<std::unique_ptr<BlockQuantizedStorage>> BlockQuantizedStorage::Create(
    WeightType format, std::shared_ptr<const Blob> blocks) {
  if (GgmlBlockBytes(format) == 0 || blocks == nullptr) {
    return absl::InvalidArgumentError(
        "Block-quantised storage needs one of ggml's types and a blob.");
  }
  if (blocks->size() % GgmlBlockBytes(format) != 0) {
    return absl::InvalidArgumentError(
        StringPrintf("A %s block has %d bytes, so %d bytes are not whole blocks.",
                     WeightTypeName(format), GgmlBlockBytes(format), blocks->size()));
  }
  return absl::WrapUnique(new BlockQuantizedStorage(format, std::move(blocks)));
}

std::string BlockQuantizedStorage::ToString() const {
  return StringPrintf("BlockQuantized{%s, %d bytes}", WeightTypeName(format_), byte_size());
}

absl::StatusOr<std::unique_ptr<Storage>> BlockQuantizedStorage::Clone() const {
  return std::make_unique<BlockQuantizedStorage>(*this);
}

absl::Status BlockQuantizedStorage::CheckLayout(const Layout& layout) const {
  const char* name = WeightTypeName(format_);
  const int length = QuantLayoutOf({format_}).span_depth();
  const int64_t blocks = byte_size() / GgmlBlockBytes(format_);
  KILN_ASSIGN_OR_RETURN(const int64_t count, layout.ElementCount());
  const bool is_row_major =
      count == 0 || layout == Layout::Strided(layout.dtype, layout.shape(), {});
  if (layout.rank == 0 || !is_row_major || layout.shape().back() % length != 0) {
    return absl::InvalidArgumentError(
        StringPrintf("A %s tensor is row-major and its last extent is a multiple of %d, unlike %s.",
                     name, length, layout.ToString()));
  }
  if (count / length != blocks) {
    return absl::InvalidArgumentError(StringPrintf("%s takes %d blocks of %s, but the blob has %d.",
                                                   layout.ToString(), count / length, name,
                                                   blocks));
  }
  return absl::OkStatus();
}

bool BlockQuantizedStorage::Equals(const Storage& other) const {
  const auto& that = static_cast<const BlockQuantizedStorage&>(other);
  return format_ == that.format_ && (blocks_ == that.blocks_ || *blocks_ == *that.blocks_);
}

void BlockQuantizedStorage::Hash(absl::HashState state) const {
  absl::HashState::combine(std::move(state), format_, *blocks_);
}

}  // namespace kiln
