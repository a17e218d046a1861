#ifndef KILN_BENCH_CLI_FILES_ARRAY_H_
#define KILN_BENCH_CLI_FILES_ARRAY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/cli/files/input_file.h"
#include "kiln/core/tensor/dtype.h"
#include "kiln/storage/tensor/view.h"

namespace kiln::cli {

using Shape = std::vector<int64_t>;

// As NumPy writes it: "()", "(3,)" or "(2, 3)".
std::string ShapeText(const Shape& shape);

// Dense elements that the program owns. The shape has at most kMaxRank axes, and may have none.
struct Array {
  // Uninitialised, row-major and aligned to a cache line. Refuses what memory could not hold.
  static absl::StatusOr<Array> Allocate(DType dtype, const Shape& shape);

  // The same elements with an axis of extent 1 added, in front of the last `axes_after`.
  void InsertAxis(size_t axes_after);
  MutableView view() const;

  DType dtype = DType::kF32;
  Shape shape;
  Shape strides;
  int64_t bytes = 0;
  std::shared_ptr<std::byte> data;
  std::string notice;  // What the user should know about how it was read.
};

// An element type that files may hold, under the names that each format gives it.
struct StoredType {
  absl::string_view npy;  // Without the byte order. Empty where NumPy has no such type.
  absl::string_view safetensors;
  int bytes;
  DType dtype;  // In memory.
};
std::span<const StoredType> StoredTypes();

// What a file's header says about an array.
struct StoredArray {
  StoredType type;
  Shape shape;
  uint64_t offset = 0;
  bool big_endian = false;
  bool column_major = false;
};

// Fails if the shape has too many axes or its size overflows.
absl::StatusOr<int64_t> SizeInBytes(const Shape& shape, int element_bytes);

// Holds the header's claims against the file's size before it allocates anything.
absl::StatusOr<Array> ReadArray(const InputFile& file, const StoredArray& stored);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_ARRAY_H_
