// A .npy file is a magic string, a version, the length of the header, the header and the elements.
// The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }

#include "kiln/bench/cli/files/npy.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

constexpr absl::string_view kMagic = "\x93NUMPY";
constexpr uint64_t kVersionEnd = kMagic.size() + 2;
constexpr uint64_t kLongestHeader = 1 << 20;

class HeaderParser {
 public:
  explicit HeaderParser(absl::string_view text) : rest_(text) {}

  absl::StatusOr<StoredArray> Parse() {
    std::optional<absl::string_view> descr;
    std::optional<bool> fortran_order;
    std::optional<Shape> shape;
    if (!Take("{")) return Expected("'{'");
    while (!Take("}")) {
      KILN_ASSIGN_OR_RETURN(const absl::string_view key, String());
      if (!Take(":")) return Expected("':'");
      if (key == "descr") {
        if (Take("[")) return Unsupported("a structured type");
        KILN_ASSIGN_OR_RETURN(descr, String());
      } else if (key == "fortran_order") {
        fortran_order = Take("True");
        if (!*fortran_order && !Take("False")) return Expected("True or False");
      } else if (key == "shape") {
        KILN_ASSIGN_OR_RETURN(shape, Tuple());
      } else {
        return absl::InvalidArgumentError(absl::StrCat("damaged header: unknown key ", Quote(key)));
      }
      if (!Take(",") && !Sees("}")) return Expected("',' or '}'");
    }
    if (!descr || !fortran_order || !shape) {
      return absl::InvalidArgumentError("damaged header: it needs descr, fortran_order and shape");
    }
    for (const StoredType& type : StoredTypes()) {
      if (descr->size() > 1 && absl::StrContains("<>|", descr->front()) &&
          descr->substr(1) == type.npy) {
        return StoredArray{type, *shape, /*offset=*/0, descr->front() == '>', *fortran_order};
      }
    }
    return Unsupported(absl::StrCat("the type ", Quote(*descr)));
  }

 private:
  bool Sees(absl::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::StartsWith(rest_, token);
  }
  bool Take(absl::string_view token) { return Sees(token) && absl::ConsumePrefix(&rest_, token); }

  absl::StatusOr<absl::string_view> String() {
    const size_t end = Sees("'") || Sees("\"") ? rest_.find(rest_[0], 1) : absl::string_view::npos;
    if (end == absl::string_view::npos) return Expected("a string");
    const absl::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  absl::StatusOr<Shape> Tuple() {
    if (!Take("(")) return Expected("'('");
    Shape shape;
    while (!Take(")")) {
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), shape.emplace_back());
      if (error != std::errc() || shape.back() < 0) return Expected("an extent from 0 to 2^63 - 1");
      rest_.remove_prefix(end - rest_.begin());
      Take("L");  // Python 2 marked its long integers.
      if (!Take(",") && !Sees(")")) return Expected("',' or ')'");
    }
    return shape;
  }

  absl::Status Expected(absl::string_view what) const {
    return absl::InvalidArgumentError(
        absl::StrCat("damaged header: expected ", what, " at ", Quote(rest_.substr(0, 32))));
  }
  static absl::Status Unsupported(absl::string_view what) {
    return absl::UnimplementedError(absl::StrCat(
        what, " is not supported. Kiln reads float16, float32, float64, int8, uint8, int16, ",
        "uint16 and int32; convert it, as in array.astype('float32') or astype('int32')"));
  }

  absl::string_view rest_;
};

}  // namespace

absl::StatusOr<Array> ReadNpy(const std::string& path) {
  KILN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  KILN_ASSIGN_OR_RETURN(const std::string start,
                        file.ReadText(0, std::min<uint64_t>(file.size(), kMagic.size()), "magic"));
  if (absl::StrContains(start, "PK\x03\x04")) {
    return absl::InvalidArgumentError(
        "a .npz archive, not a .npy file. Unzip it, or save the array with numpy.save");
  }
  if (!absl::StartsWith(kMagic, start)) {
    return absl::InvalidArgumentError(absl::StrCat("not a .npy file: it starts with ", Quote(start),
                                                   ". An operand is FILE.npy or "
                                                   "FILE.safetensors:TENSOR"));
  }
  KILN_ASSIGN_OR_RETURN(const uint64_t version,
                        file.ReadLittleEndian(kMagic.size(), 2, "the version"));
  if (version < 1 || version > 3) {
    return absl::UnimplementedError(absl::StrCat(".npy version ", version % 256, ".", version / 256,
                                                 " is not supported, only 1.0, 2.0 and 3.0"));
  }
  const int length_bytes = version == 1 ? 2 : 4;
  KILN_ASSIGN_OR_RETURN(const uint64_t length,
                        file.ReadLittleEndian(kVersionEnd, length_bytes, "the header's length"));
  if (length > kLongestHeader) {
    return absl::InvalidArgumentError(absl::StrCat("damaged header: it claims ", length, " bytes"));
  }
  KILN_ASSIGN_OR_RETURN(const std::string header,
                        file.ReadText(kVersionEnd + length_bytes, length, "the header"));
  KILN_ASSIGN_OR_RETURN(StoredArray stored, HeaderParser(header).Parse());
  stored.offset = kVersionEnd + length_bytes + length;
  return ReadArray(file, stored);
}

const bench::FileKind kNpyKind = {
    "a .npy file", [](absl::string_view contents) { return absl::StartsWith(contents, kMagic); }};

absl::Status WriteNpy(const Array& array, bench::OutputFile& output) {
  const StoredType& type = *std::ranges::find(StoredTypes(), array.dtype, &StoredType::dtype);
  std::string header =
      absl::StrCat("{'descr': '", std::endian::native == std::endian::big ? ">" : "<", type.npy,
                   "', 'fortran_order': False, 'shape': ", ShapeText(array.shape), ", }");
  // Spaces and a newline bring the elements to a multiple of 64 bytes.
  header.append(63 - (kVersionEnd + 2 + header.size()) % 64, ' ').push_back('\n');
  const std::string version_and_length = {1, 0, static_cast<char>(header.size() % 256),
                                          static_cast<char>(header.size() / 256)};
  return output.Write(
      absl::StrCat(kMagic, version_and_length, header),
      absl::string_view(reinterpret_cast<const char*>(array.data.get()), array.bytes));
}

}  // namespace kiln::cli
