#include "kiln/ops/weights/weight_file_checksum.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/crc32.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::weight_file {
namespace {

// Small enough to stay in L2 between the read and the checksum.
constexpr int64_t kPieceBytes = 128 << 10;

// The deleter of an unchecked owner, which std::get_deleter finds again.
struct UncheckedMapping {
  void operator()(const void* /*unused*/) { mapping.reset(); }

  std::shared_ptr<const void> mapping;
  StoredData data;
};

// Names the protected accessor, which is no part of the public interface.
struct OwnerAccess : PackedMatrix {
  using PackedMatrix::owner;
};

}  // namespace

absl::Status StoredData::Verify() const {
  std::vector<std::byte> buffer(std::min(bytes, kPieceBytes));
  uint32_t found = 0;
  for (int64_t done = 0; done < bytes; done += kPieceBytes) {
    const absl::Span<std::byte> piece(buffer.data(), std::min(kPieceBytes, bytes - done));
    KILN_RETURN_IF_ERROR(file.Read(offset + done, piece));
    found = Crc32(piece, found);
  }
  if (found == checksum) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      file.path(), " is damaged: \"", absl::Utf8SafeCHexEscape(name), "\" fails its checksum."));
}

std::shared_ptr<const void> UncheckedOwner(std::shared_ptr<const void> mapping, StoredData data) {
  const void* const address = mapping.get();
  return {address, UncheckedMapping{std::move(mapping), std::move(data)}};
}

absl::Status VerifyIfUnchecked(const PackedWeights& weights) {
  const auto* unchecked = std::get_deleter<UncheckedMapping>((weights.*&OwnerAccess::owner)());
  return unchecked != nullptr ? unchecked->data.Verify() : absl::OkStatus();
}

}  // namespace kiln::weight_file
