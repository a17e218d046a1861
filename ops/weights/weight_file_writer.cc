#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/atomic_file.h"
#include "kiln/ops/weights/weight_file.h"
#include "kiln/ops/weights/weight_file_checksum.h"
#include "kiln/ops/weights/weight_file_format.h"

namespace kiln {
namespace {

template <typename T>
absl::string_view AsText(const T* values, size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

uint32_t ChecksumOf(absl::string_view text, uint32_t before = 0) {
  return Crc32({reinterpret_cast<const std::byte*>(text.data()), text.size()}, before);
}

}  // namespace

struct WeightFileWriter::State {
  absl::Status Named(const absl::Status& status) const {
    return status.ok() ? status
                       : absl::Status(status.code(),
                                      absl::StrCat("Cannot write ", path, ": ", status.message()));
  }
  absl::Status Refusal(absl::string_view name, const char* why) const {
    return Named(absl::InvalidArgumentError(
        absl::StrCat("\"", absl::Utf8SafeCHexEscape(name.substr(0, 200)), "\" ", why)));
  }
  // Writes the data, which may be in two parts, and fills in what the record says of them.
  absl::Status Append(absl::string_view name, weight_file::Record record, absl::string_view first,
                      absl::string_view second);

  std::string path;
  uint32_t version = weight_file::kPlainVersion;
  AtomicFile file;
  uint64_t end = sizeof(weight_file::Header);
  std::string index;
  std::set<std::string> names;
};

absl::Status WeightFileWriter::State::Append(absl::string_view name, weight_file::Record record,
                                             absl::string_view first, absl::string_view second) {
  if (name.empty() || name.size() > weight_file::kLongestName || name.find('\0') != name.npos)
    return Refusal(name, "is no name: that takes 1 to 4096 bytes, none of them zero.");
  // Once the name is taken, nothing may fail for lack of memory.
  index.reserve(index.size() + sizeof record + name.size());
  if (!names.emplace(name).second) return Refusal(name, "is in the file already.");
  record.offset = end;
  record.bytes = first.size() + second.size();
  record.checksum = ChecksumOf(second, ChecksumOf(first));
  record.name_bytes = static_cast<uint32_t>(name.size());
  constexpr std::array<char, weight_file::kDataAlignment> kZeros = {};
  const absl::string_view padding(kZeros.data(), -record.bytes % kZeros.size());
  for (const absl::string_view part : {first, second, padding})
    KILN_RETURN_IF_ERROR(Named(file.Write(part)));
  end += record.bytes + padding.size();
  absl::StrAppend(&index, AsText(&record), name);
  return absl::OkStatus();
}

WeightFileWriter::WeightFileWriter(std::unique_ptr<State> state) : state_(std::move(state)) {}
WeightFileWriter::WeightFileWriter(WeightFileWriter&&) noexcept = default;
WeightFileWriter& WeightFileWriter::operator=(WeightFileWriter&&) noexcept = default;
WeightFileWriter::~WeightFileWriter() = default;

absl::StatusOr<WeightFileWriter> WeightFileWriter::Create(const std::string& path) try {
  auto state = std::make_unique<State>();
  state->path = path;
  KILN_RETURN_IF_ERROR(state->Named(state->file.Open(path, AtomicFile::Use::kMapped)));
  KILN_RETURN_IF_ERROR(state->Named(state->file.Seek(sizeof(weight_file::Header))));
  return WeightFileWriter(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status WeightFileWriter::Add(absl::string_view name, const PackedWeights& weights) try {
  if (state_ == nullptr) return absl::FailedPreconditionError("The writer is spent.");
  const WeightFormat& format = weights.weight_format();
  if (format.type == WeightType::kAuto)
    return state_->Refusal(name, "is not in the layout that PackWeights gives.");
  KILN_RETURN_IF_ERROR(state_->Named(weight_file::VerifyIfUnchecked(weights)));
  const weight_file::Record record = {.n = weights.n(),
                                      .k = weights.k(),
                                      .type = static_cast<uint8_t>(format.type),
                                      .dtype = static_cast<uint8_t>(format.dtype),
                                      .zero_points = static_cast<uint8_t>(format.zero_points),
                                      .block_size = format.block_size};
  // In a range of columns, the sums do not follow the panels.
  return state_->Append(name, record, AsText(weights.bytes().data(), weights.bytes().size()),
                        AsText(weights.sums().data(), weights.sums().size()));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status WeightFileWriter::Attach(absl::string_view name,
                                      absl::Span<const std::byte> bytes) try {
  if (state_ == nullptr) return absl::FailedPreconditionError("The writer is spent.");
  if (bytes.data() == nullptr && !bytes.empty()) return state_->Refusal(name, "has null data.");
  KILN_RETURN_IF_ERROR(state_->Append(name, {.type = weight_file::kAttachmentType},
                                      AsText(bytes.data(), bytes.size()), {}));
  state_->version = weight_file::kVersion;
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status WeightFileWriter::Commit() && try {
  const std::unique_ptr<State> state = std::move(state_);
  if (state == nullptr) return absl::FailedPreconditionError("The writer is spent.");
  weight_file::Header header = {.version = state->version,
                                .index_checksum = ChecksumOf(state->index),
                                .index_offset = state->end,
                                .file_bytes = state->end + state->index.size()};
  header.checksum = header.Checksum();
  // Commit reports any error of these.
  state->file.Write(state->index).IgnoreError();
  state->file.Seek(0).IgnoreError();
  state->file.Write(AsText(&header)).IgnoreError();
  return state->Named(state->file.Commit());
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
