#include "kiln/bench/cli/files/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

Shape DenseStrides(const Shape& shape, bool column_major) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t axis = column_major ? i : shape.size() - 1 - i;
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

// Returns how many finite values became infinite.
int64_t RoundToF32(const std::byte* doubles, int64_t count, std::byte* floats) {
  int64_t overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    double wide = 0;
    std::memcpy(&wide, doubles + i * sizeof wide, sizeof wide);
    const auto narrow = static_cast<float>(wide);
    std::memcpy(floats + i * sizeof narrow, &narrow, sizeof narrow);
    if (std::isinf(narrow) && !std::isinf(wide)) ++overflows;
  }
  return overflows;
}

}  // namespace

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("(", absl::StrJoin(shape, ", "), shape.size() == 1 ? ",)" : ")");
}

absl::StatusOr<int64_t> SizeInBytes(const Shape& shape, int element_bytes) {
  if (shape.size() > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("the shape has ", shape.size(), " axes, and Kiln takes at most ", kMaxRank));
  }
  // An empty array has strides too, so its other extents must not overflow either.
  int64_t bytes = element_bytes;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the shape ", ShapeText(shape), " is too large: its size overflows"));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

absl::StatusOr<Array> Array::Allocate(DType dtype, const Shape& shape) {
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, SizeInBytes(shape, BytesOf(dtype)));
  const bool fits = bytes <= bench::PhysicalMemoryBytes();
  void* memory = fits ? std::aligned_alloc(64, (bytes / 64 + 1) * 64) : nullptr;
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the shape ", ShapeText(shape), " is too large: there is no memory for ", bytes, " bytes"));
  }
  return Array{dtype, shape, DenseStrides(shape, /*column_major=*/false), bytes,
               std::shared_ptr<std::byte>(static_cast<std::byte*>(memory), std::free)};
}

void Array::InsertAxis(size_t axes_after) {
  const auto position = static_cast<ptrdiff_t>(shape.size() - axes_after);
  // Any stride would do. This one keeps a row-major array recognisable as such.
  const int64_t stride = axes_after == 0 ? 1 : shape[position] * strides[position];
  shape.insert(shape.begin() + position, 1);
  strides.insert(strides.begin() + position, stride);
}

MutableView Array::view() const {
  Layout layout = {.dtype = dtype, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, layout.extents.begin());
  std::ranges::copy(strides, layout.strides.begin());
  return {data.get(), layout};
}

std::span<const StoredType> StoredTypes() {
  static constexpr std::array<StoredType, 9> kTypes = {{
      {"f4", "F32", 4, DType::kF32},
      {"f8", "F64", 8, DType::kF32},
      {"f2", "F16", 2, DType::kF16},
      {"", "BF16", 2, DType::kBF16},
      {"i1", "I8", 1, DType::kI8},
      {"u1", "U8", 1, DType::kU8},
      {"i2", "I16", 2, DType::kI16},
      {"u2", "U16", 2, DType::kU16},
      {"i4", "I32", 4, DType::kI32},
  }};
  return kTypes;
}

absl::StatusOr<Array> ReadArray(const InputFile& file, const StoredArray& stored) {
  const int size = stored.type.bytes;
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, SizeInBytes(stored.shape, size));
  KILN_RETURN_IF_ERROR(
      file.Holds(stored.offset, bytes, absl::StrCat("the shape ", ShapeText(stored.shape))));
  KILN_ASSIGN_OR_RETURN(Array array, Array::Allocate(stored.type.dtype, stored.shape));
  array.strides = DenseStrides(stored.shape, stored.column_major);

  // In pieces, so that converting needs no second copy of the whole.
  constexpr int64_t kPieceBytes = 1 << 18;
  const bool is_f64 = size != BytesOf(array.dtype);
  std::vector<std::byte> doubles(is_f64 ? kPieceBytes : 0);
  int64_t overflows = 0;
  for (int64_t done = 0; done < bytes; done += kPieceBytes) {
    const int64_t piece_bytes = std::min(kPieceBytes, bytes - done);
    std::byte* piece = is_f64 ? doubles.data() : array.data.get() + done;
    KILN_RETURN_IF_ERROR(file.Read(stored.offset + done, piece_bytes, piece));
    if (stored.big_endian != (std::endian::native == std::endian::big)) {
      for (int64_t i = 0; i < piece_bytes; i += size) std::reverse(piece + i, piece + i + size);
    }
    if (is_f64) overflows += RoundToF32(piece, piece_bytes / size, array.data.get() + done / 2);
  }
  if (is_f64) array.notice = "converted from f64 to f32";
  if (overflows > 0) absl::StrAppend(&array.notice, "; ", overflows, " value(s) became infinite");
  return array;
}

}  // namespace kiln::cli
