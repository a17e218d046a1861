#ifndef KILN_CORE_LAYOUT_H_
#define KILN_CORE_LAYOUT_H_

#include <array>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/dtype.h"
#include "kiln/core/tensor_format.h"

namespace kiln {

inline constexpr int kMaxRank = 7;

// Where each element of a tensor lies. Strides are signed and count elements; zero broadcasts.
// Making a layout checks nothing: every operation that takes one validates it.
struct Layout {
  DType dtype = DType::kF32;
  int rank = 0;  // Zero means "no shape yet", not a scalar.
  TensorFormat format;
  std::array<int64_t, kMaxRank> extents{};
  std::array<int64_t, kMaxRank> strides{};

  // Row-major, with the padding that the format asks for.
  static absl::StatusOr<Layout> Contiguous(DType dtype, absl::Span<const int64_t> extents);
  static absl::StatusOr<Layout> Contiguous(DType dtype, absl::Span<const int64_t> extents,
                                           TensorFormat format);

  // Fails unless the format allows this layout and every offset in it, in bits, fits 63 bits.
  absl::Status Validate() const;
  // Such as "f32[2,3]/(3,1)".
  std::string ToString() const;
};

}  // namespace kiln

#endif  // KILN_CORE_LAYOUT_H_
