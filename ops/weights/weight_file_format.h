#ifndef KILN_OPS_WEIGHTS_WEIGHT_FILE_FORMAT_H_
#define KILN_OPS_WEIGHTS_WEIGHT_FILE_FORMAT_H_

// The bytes of a packed-weight file, as docs/guide/weight-files.md gives them:
//
//     | header | data | data | ... | record name | record name | ... |
//                                  '------------- index -------------'

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "absl/types/span.h"
#include "kiln/core/base/crc32.h"

namespace kiln::weight_file {

// Tools that take it for text change the first byte or the line ending.
inline constexpr std::array<char, 8> kMagic = {'\x89', 'K', 'I', 'L', 'N', '\r', '\n', '\x1A'};
// Version 2 adds attachments. A file without any has version 1, which every release reads.
inline constexpr uint32_t kPlainVersion = 1;
inline constexpr uint32_t kVersion = 2;
// The type in an attachment's record, whose shape and format are zero too.
inline constexpr uint8_t kAttachmentType = 0;
inline constexpr int64_t kDataAlignment = 64;
inline constexpr size_t kLongestName = 4096;

// Every version has the magic, the version and the header's checksum where they are here, so that a
// newer file can be told from a damaged one.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kPlainVersion;
  uint32_t index_checksum = 0;
  uint64_t index_offset = 0;  // The index ends the file.
  uint64_t file_bytes = 0;
  std::array<uint8_t, 28> reserved = {};
  uint32_t checksum = 0;

  uint32_t Checksum() const {
    return Crc32({reinterpret_cast<const std::byte*>(this), offsetof(Header, checksum)});
  }
};

struct Record {
  uint64_t offset;
  uint64_t bytes;
  int64_t n;
  int64_t k;
  uint32_t checksum;
  uint32_t name_bytes;
  uint8_t type;
  uint8_t dtype;
  uint8_t zero_points;
  uint8_t reserved;
  int32_t block_size;
};

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Header) == 64 && std::has_unique_object_representations_v<Header>);
static_assert(sizeof(Record) == 48 && std::has_unique_object_representations_v<Record>);

}  // namespace kiln::weight_file

#endif  // KILN_OPS_WEIGHTS_WEIGHT_FILE_FORMAT_H_
