#include "kiln/ops/weights/weight_file.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/platform/mappable_file.h"
#include "kiln/ops/weights/weight_file_checksum.h"
#include "kiln/ops/weights/weight_file_format.h"

namespace kiln {
namespace {

using Bytes = absl::Span<const std::byte>;
using weight_file::Header;
using weight_file::Record;

std::string Quoted(absl::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name), "\"");
}

absl::Status Damaged(absl::string_view cause) {
  return absl::DataLossError(absl::StrCat("is damaged: ", cause));
}

absl::Status Newer(absl::string_view cause) {
  return absl::UnimplementedError(absl::StrCat("needs a newer Kiln than ", Version(), ": ", cause));
}

absl::Status Truncated(uint64_t bytes, absl::string_view needed) {
  return absl::DataLossError(StringPrintf("is truncated: it has %d bytes of %s.", bytes, needed));
}

absl::StatusOr<Header> ReadHeader(Bytes file) {
  Header header;
  if (!file.empty()) std::memcpy(&header, file.data(), std::min(file.size(), sizeof header));
  if (header.magic != weight_file::kMagic) {
    header.magic = weight_file::kMagic;
    if (header.checksum == header.Checksum()) return Damaged("its first bytes were changed.");
    return absl::InvalidArgumentError(
        "is not a file of packed weights. kiln pack makes one from a checkpoint.");
  }
  if (file.size() < sizeof header) return Truncated(file.size(), "a header of 64");
  if (header.checksum != header.Checksum() || header.version == 0)
    return Damaged("the header fails its checksum.");
  if (header.version > weight_file::kVersion)
    return Newer(StringPrintf("its version is %d, and this reads %d.", header.version,
                              weight_file::kVersion));
  if (file.size() < header.file_bytes)
    return Truncated(file.size(), absl::StrCat(header.file_bytes));
  if (file.size() > header.file_bytes)
    return Damaged(
        StringPrintf("it has %d bytes, but was written with %d.", file.size(), header.file_bytes));
  if (header.index_offset < sizeof header || header.index_offset > file.size())
    return Damaged("the index lies outside it.");
  if (Crc32(file.subspan(header.index_offset)) != header.index_checksum)
    return Damaged("the index fails its checksum.");
  return header;
}

absl::StatusOr<WeightFile::Entry> EntryOfRecord(const Record& record, const std::string& name) {
  const WeightFormat format = {static_cast<WeightType>(record.type),
                               static_cast<DType>(record.dtype),
                               static_cast<ZeroPoints>(record.zero_points), record.block_size};
  if (!ParseWeightType(WeightTypeName(format.type)).ok())
    return Newer(StringPrintf("%s has the weight type %d.", Quoted(name), record.type));
  const absl::StatusOr<int64_t> bytes = PackedWeightsBytes(format, record.n, record.k);
  if (!bytes.ok()) return Damaged(absl::StrCat(Quoted(name), ": ", bytes.status().message()));
  if (record.bytes != static_cast<uint64_t>(*bytes))
    return Damaged(StringPrintf("%s has %d bytes, but its shape takes %d.", Quoted(name),
                                record.bytes, *bytes));
  return WeightFile::Entry{name, Normalized(format), record.n, record.k, *bytes};
}

// The record's data must lie between the two offsets.
absl::Status CheckRecordOffset(const Record& record, const std::string& name, uint64_t free_begin,
                               uint64_t free_end) {
  if (record.offset < free_begin || record.offset > free_end ||
      record.bytes > free_end - record.offset || record.offset % weight_file::kDataAlignment != 0) {
    return Damaged(StringPrintf("%s cannot lie at offset %d.", Quoted(name), record.offset));
  }
  return absl::OkStatus();
}

}  // namespace

struct WeightFile::State {
  struct Place {
    size_t record;
    bool is_attachment;
    size_t entry;  // Among the entries, or the attachments.
    int64_t offset;
    uint32_t checksum;
  };

  absl::Status ReadIndex();
  absl::Status Named(const absl::Status& status) const {
    return {status.code(), absl::StrCat(file.path(), " ", status.message())};
  }
  absl::StatusOr<Place> Find(absl::string_view name, bool is_attachment = false) const {
    const auto found = places.find(std::string(name));
    if (found != places.end() && found->second.is_attachment == is_attachment) return found->second;
    return Named(absl::NotFoundError(absl::StrCat(
        "has no ", is_attachment ? "attachment" : "weights", " named ", Quoted(name), ".")));
  }
  weight_file::StoredData DataAt(const Place& place) const {
    if (place.is_attachment) {
      const Attachment& attachment = attachments[place.entry];
      return {file, attachment.name, place.offset, attachment.bytes, place.checksum};
    }
    const Entry& entry = entries[place.entry];
    return {file, entry.name, place.offset, entry.bytes, place.checksum};
  }
  absl::Status Verify(const Place& place) const;
  // Wraps `n` columns of an entry, once it has passed any check that is due.
  absl::StatusOr<PackedWeights> Give(const Place& place, int64_t n, const Mapping& data) const;

  MappableFile file;
  Mapping whole;
  WeightFileOptions options;
  std::vector<Entry> entries;
  std::vector<Attachment> attachments;
  std::map<std::string, Place> places;
  mutable std::vector<std::atomic<bool>> verified;  // For each record.
};

absl::Status WeightFile::State::ReadIndex() {
  KILN_ASSIGN_OR_RETURN(const Header header, ReadHeader(whole.bytes));
  uint64_t data_end = sizeof header;
  for (Bytes index = whole.bytes.subspan(header.index_offset); !index.empty();) {
    Record record = {};
    std::memcpy(&record, index.data(), std::min(index.size(), sizeof record));
    if (index.size() < sizeof record + record.name_bytes)
      return Damaged("the index ends inside a record.");
    if (record.name_bytes == 0 || record.name_bytes > weight_file::kLongestName)
      return Damaged(StringPrintf("a name has %d bytes.", record.name_bytes));
    const std::string name(reinterpret_cast<const char*>(index.data()) + sizeof record,
                           record.name_bytes);
    index.remove_prefix(sizeof record + record.name_bytes);
    const bool is_attachment =
        record.type == weight_file::kAttachmentType && header.version > weight_file::kPlainVersion;
    const Place place = {places.size(), is_attachment,
                         is_attachment ? attachments.size() : entries.size(),
                         static_cast<int64_t>(record.offset), record.checksum};
    if (is_attachment) {
      attachments.push_back({name, static_cast<int64_t>(record.bytes)});
    } else {
      KILN_ASSIGN_OR_RETURN(Entry entry, EntryOfRecord(record, name));
      entries.push_back(std::move(entry));
    }
    KILN_RETURN_IF_ERROR(CheckRecordOffset(record, name, data_end, header.index_offset));
    if (name.find('\0') != name.npos || !places.emplace(name, place).second)
      return Damaged(absl::StrCat("the name ", Quoted(name), " comes twice or holds a zero."));
    data_end = record.offset + record.bytes;
  }
  verified = std::vector<std::atomic<bool>>(places.size());
  return absl::OkStatus();
}

absl::Status WeightFile::State::Verify(const Place& place) const {
  absl::Status status = DataAt(place).Verify();
  verified[place.record] = status.ok();
  return status;
}

absl::StatusOr<PackedWeights> WeightFile::State::Give(const Place& place, int64_t n,
                                                      const Mapping& data) const {
  const Entry& entry = entries[place.entry];
  std::shared_ptr<const void> owner = data.owner;
  if (!options.verify) {
    owner = weight_file::UncheckedOwner(std::move(owner), DataAt(place));
  } else if (!verified[place.record]) {
    KILN_RETURN_IF_ERROR(Verify(place));
  }
  return PackedWeights::Wrap(entry.format, n, entry.k, data.bytes, std::move(owner));
}

absl::StatusOr<WeightFile> WeightFile::Open(const std::string& path) { return Open(path, {}); }

absl::StatusOr<WeightFile> WeightFile::Open(const std::string& path,
                                            const WeightFileOptions& options) try {
  KILN_ASSIGN_OR_RETURN(const MappableFile file, MappableFile::Open(path));
  KILN_ASSIGN_OR_RETURN(const Mapping whole, file.Map(0, file.size()));
  auto state = std::make_shared<State>(State{file, whole, options});
  if (const absl::Status status = state->ReadIndex(); !status.ok()) return state->Named(status);
  return WeightFile(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Span<const WeightFile::Entry> WeightFile::entries() const { return state_->entries; }

absl::Span<const WeightFile::Attachment> WeightFile::attachments() const {
  return state_->attachments;
}

absl::StatusOr<PackedWeights> WeightFile::Get(absl::string_view name) const try {
  KILN_ASSIGN_OR_RETURN(const State::Place place, state_->Find(name));
  const Entry& entry = state_->entries[place.entry];
  return state_->Give(
      place, entry.n,
      {state_->whole.bytes.subspan(place.offset, entry.bytes), state_->whole.owner});
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<PackedWeights> WeightFile::Get(absl::string_view name, Range columns) const try {
  KILN_ASSIGN_OR_RETURN(const State::Place place, state_->Find(name));
  const Entry& entry = state_->entries[place.entry];
  KILN_ASSIGN_OR_RETURN(
      const PackedWeights all,
      PackedWeights::Wrap(entry.format, entry.n, entry.k,
                          state_->whole.bytes.subspan(place.offset, entry.bytes)));
  KILN_ASSIGN_OR_RETURN(const PackedWeights some, all.Columns(columns));
  const bool has_sums = !some.sums().empty();
  const PackedWeights& mapped = has_sums ? all : some;
  KILN_ASSIGN_OR_RETURN(const Mapping part,
                        state_->file.Map(mapped.bytes().data() - state_->whole.bytes.data(),
                                         mapped.view().total_bytes()));
  KILN_ASSIGN_OR_RETURN(const PackedWeights weights, state_->Give(place, mapped.n(), part));
  return has_sums ? weights.Columns(columns) : weights;
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status WeightFile::Verify(absl::string_view name) const try {
  if (const auto attached = state_->Find(name, /*is_attachment=*/true); attached.ok())
    return state_->Verify(*attached);
  KILN_ASSIGN_OR_RETURN(const State::Place place, state_->Find(name));
  return state_->Verify(place);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<WeightFile::MappedBytes> WeightFile::MapAttachment(absl::string_view name) const
    try {
  KILN_ASSIGN_OR_RETURN(const State::Place place, state_->Find(name, /*is_attachment=*/true));
  if (state_->options.verify && !state_->verified[place.record])
    KILN_RETURN_IF_ERROR(state_->Verify(place));
  KILN_ASSIGN_OR_RETURN(const Mapping own,
                        state_->file.Map(place.offset, state_->attachments[place.entry].bytes,
                                         MappableFile::Access::kCopyOnWrite));
  return MappedBytes{{const_cast<std::byte*>(own.bytes.data()), own.bytes.size()}, own.owner};
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
