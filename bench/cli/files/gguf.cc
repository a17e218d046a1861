// A GGUF file of version 2 or 3 is little-endian, and a string in it is a u64 length and its bytes:
//
//     "GGUF", u32 version, u64 tensors, u64 keys
//     for each key       string, u32 type, value; an array is a u32 type, a u64 count and values
//     for each tensor    string, u32 rank, u64 extents from the innermost, u32 type, u64 offset
//     padding to general.alignment, by default 32, from where the offsets count

#include "kiln/bench/cli/files/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

constexpr absl::string_view kGgufMagic = "GGUF";
constexpr uint64_t kMostGgufEntries = 1 << 20;  // Of tensors, and of keys.
constexpr uint64_t kMostGgufItems = 1 << 24;    // Strings and arrays, in all arrays together.
constexpr uint64_t kLongestGgufName = 65535;    // The format's own limit for a key.
constexpr uint64_t kMostGgufAxes = 4;
constexpr int kDeepestGgufArray = 8;

// By the type of a value: u8, i8, u16, i16, u32, i32, f32, bool, string, array, u64, i64, f64.
constexpr auto kGgufValueBytes = std::to_array<int>({1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8});
constexpr uint64_t kGgufString = 8;
constexpr bool IsGgufInteger(uint64_t type) { return type <= 5 || type == 10 || type == 11; }

// By ggml's number, ten to a line. The empty ones are retired.
// clang-format off
constexpr auto kGgmlTypeNames = std::to_array<absl::string_view>({
    "f32", "f16", "q4_0", "q4_1", "", "", "q5_0", "q5_1", "q8_0", "q8_1",
    "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_k", "iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s",
    "iq4_nl", "iq3_s", "iq2_s", "iq4_xs", "i8", "i16", "i32", "i64", "f64", "iq1_m",
    "bf16", "", "", "", "tq1_0", "tq2_0", "", "", "", "mxfp4",
    "nvfp4", "q1_0", "q2_0", "f8_e4m3",
});
// clang-format on

absl::Status DamagedGguf(absl::string_view cause) {
  return absl::DataLossError(absl::StrCat("damaged header: ", cause));
}

class GgufReader {
 public:
  explicit GgufReader(const InputFile& file) : file_(file) {}

  absl::StatusOr<GgufHeader> Read() {
    KILN_RETURN_IF_ERROR(ReadVersion());
    KILN_ASSIGN_OR_RETURN(const uint64_t tensors, Count("tensors", kMostGgufEntries));
    KILN_ASSIGN_OR_RETURN(const uint64_t keys, Count("keys", kMostGgufEntries));
    for (uint64_t i = 0; i < keys; ++i) KILN_RETURN_IF_ERROR(ReadKey());
    if (!std::has_single_bit(alignment_) || alignment_ > UINT32_MAX)
      return DamagedGguf(absl::StrCat("the alignment ", alignment_, " is no 32-bit power of two"));
    if (header_.parts > UINT16_MAX || (header_.parts > 1 && header_.part >= header_.parts))
      return DamagedGguf(
          absl::StrCat("it claims to be part ", header_.part + 1, " of ", header_.parts));
    for (uint64_t i = 0; i < tensors; ++i) KILN_RETURN_IF_ERROR(ReadTensor());

    const uint64_t data = (position_ + alignment_ - 1) / alignment_ * alignment_;
    for (GgufTensor& tensor : header_.tensors) {
      if (!file_.Holds(data, tensor.offset, "").ok()) {
        return absl::DataLossError(absl::StrCat(
            "truncated: ", Quote(tensor.name), " starts past the file's ", file_.size(), " bytes"));
      }
      tensor.offset += data;
    }
    return std::move(header_);
  }

 private:
  absl::Status Skip(uint64_t bytes) {
    KILN_RETURN_IF_ERROR(file_.Holds(position_, bytes, "the header"));
    position_ += bytes;
    return absl::OkStatus();
  }

  // Valid until the next call. A vocabulary has many short strings, so the file is read in pieces.
  absl::StatusOr<absl::string_view> Take(uint64_t bytes) {
    constexpr uint64_t kPieceBytes = 1 << 16;
    const uint64_t begin = position_;
    KILN_RETURN_IF_ERROR(Skip(bytes));
    if (position_ > piece_begin_ + piece_.size()) {
      piece_begin_ = begin;
      const uint64_t wanted = std::min(std::max(bytes, kPieceBytes), file_.size() - begin);
      KILN_ASSIGN_OR_RETURN(piece_, file_.ReadText(begin, wanted, "the header"));
    }
    return absl::string_view(piece_).substr(begin - piece_begin_, bytes);
  }

  absl::StatusOr<uint64_t> Number(int bytes) {
    KILN_ASSIGN_OR_RETURN(const absl::string_view digits, Take(bytes));
    uint64_t value = 0;
    std::ranges::copy(digits, reinterpret_cast<char*>(&value));
    return value;
  }

  absl::StatusOr<uint64_t> Count(absl::string_view what, uint64_t most, int bytes = 8) {
    KILN_ASSIGN_OR_RETURN(const uint64_t count, Number(bytes));
    if (count <= most) return count;
    return DamagedGguf(absl::StrCat("it claims ", count, " ", what, ", and the limit is ", most));
  }

  absl::StatusOr<std::string> Name() {
    KILN_ASSIGN_OR_RETURN(const uint64_t bytes, Count("bytes in a name", kLongestGgufName));
    KILN_ASSIGN_OR_RETURN(const absl::string_view name, Take(bytes));
    return std::string(name);
  }

  absl::Status ReadVersion() {
    KILN_ASSIGN_OR_RETURN(const std::string start,
                          file_.ReadText(0, std::min<uint64_t>(file_.size(), 32), "the start"));
    if (!absl::StartsWith(start, kGgufMagic))
      return absl::InvalidArgumentError("not a GGUF file: it starts with " + Quote(start));
    position_ = kGgufMagic.size();
    KILN_ASSIGN_OR_RETURN(const uint64_t version, Number(4));
    if (version == 2 || version == 3) return absl::OkStatus();
    if (version != 0 && (version & 0xFFFFFF) == 0) {
      return absl::UnimplementedError(
          "it is big-endian. Convert it with gguf-convert-endian, from the gguf package");
    }
    return absl::UnimplementedError(
        absl::StrCat("it is GGUF version ", version, ", and Kiln reads versions 2 and 3"));
  }

  absl::Status SkipValues(uint64_t type, uint64_t count, int depth) {
    if (type >= kGgufValueBytes.size())
      return DamagedGguf(absl::StrCat("a value has the unknown type ", type));
    if (kGgufValueBytes[type] != 0) return Skip(count * kGgufValueBytes[type]);
    items_ += count;
    if (items_ > kMostGgufItems)
      return DamagedGguf(absl::StrCat("it claims over ", kMostGgufItems, " strings or arrays"));
    if (depth > kDeepestGgufArray) return DamagedGguf("its arrays nest too deeply");
    for (uint64_t i = 0; i < count; ++i)
      KILN_RETURN_IF_ERROR(type == kGgufString ? SkipString() : SkipArray(depth));
    return absl::OkStatus();
  }

  absl::Status SkipString() {
    KILN_ASSIGN_OR_RETURN(const uint64_t bytes, Number(8));
    return Skip(bytes);
  }

  absl::Status SkipArray(int depth) {
    KILN_ASSIGN_OR_RETURN(const uint64_t type, Number(4));
    KILN_ASSIGN_OR_RETURN(const uint64_t count, Count("values in an array", UINT32_MAX));
    return SkipValues(type, count, depth + 1);
  }

  // Null if the key is of no interest.
  uint64_t* FieldOf(absl::string_view key) {
    if (key == "general.alignment") return &alignment_;
    if (key == "split.no") return &header_.part;
    if (key == "split.count") return &header_.parts;
    return key == "split.tensors.count" ? &header_.tensors_in_all_parts : nullptr;
  }

  absl::Status ReadKey() {
    KILN_ASSIGN_OR_RETURN(const std::string key, Name());
    if (key.empty()) return DamagedGguf("a key has no name");
    KILN_ASSIGN_OR_RETURN(const uint64_t type, Number(4));
    uint64_t* const field = FieldOf(key);
    if (field == nullptr) return SkipValues(type, 1, /*depth=*/0);
    if (!IsGgufInteger(type)) return DamagedGguf(key + " is not an integer");
    KILN_ASSIGN_OR_RETURN(*field, Number(kGgufValueBytes[type]));
    return absl::OkStatus();
  }

  absl::Status ReadTensor() {
    GgufTensor tensor;
    KILN_ASSIGN_OR_RETURN(tensor.name, Name());
    if (tensor.name.empty()) return DamagedGguf("a tensor has no name");
    KILN_ASSIGN_OR_RETURN(const uint64_t rank, Count("axes in a tensor", kMostGgufAxes, 4));
    for (uint64_t i = 0; i < rank; ++i) {
      KILN_ASSIGN_OR_RETURN(const uint64_t extent, Count("elements along an axis", INT64_MAX));
      tensor.shape.insert(tensor.shape.begin(), static_cast<int64_t>(extent));
    }
    KILN_RETURN_IF_ERROR(About(Quote(tensor.name), SizeInBytes(tensor.shape, 8).status()));
    KILN_ASSIGN_OR_RETURN(tensor.type, Number(4));
    KILN_ASSIGN_OR_RETURN(tensor.offset, Number(8));
    header_.tensors.push_back(std::move(tensor));
    return absl::OkStatus();
  }

  const InputFile& file_;
  uint64_t position_ = 0;
  uint64_t piece_begin_ = 0;
  std::string piece_;
  uint64_t items_ = 0;
  uint64_t alignment_ = 32;
  GgufHeader header_;
};

}  // namespace

bool IsGguf(const std::string& path) {
  if (absl::EndsWithIgnoreCase(path, ".gguf")) return true;
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  return file.ok() && file->ReadText(0, kGgufMagic.size(), "").value_or("") == kGgufMagic;
}

absl::StatusOr<GgufHeader> ReadGgufHeader(const InputFile& file) { return GgufReader(file).Read(); }

std::string GgmlTypeName(uint32_t type) {
  const bool is_known = type < kGgmlTypeNames.size() && !kGgmlTypeNames[type].empty();
  return is_known ? std::string(kGgmlTypeNames[type]) : absl::StrCat("number ", type);
}

}  // namespace kiln::cli
