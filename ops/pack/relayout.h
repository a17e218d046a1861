#ifndef KILN_OPS_PACK_RELAYOUT_H_
#define KILN_OPS_PACK_RELAYOUT_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/dtype.h"
#include "kiln/core/tensor/tensor_format.h"
#include "kiln/storage/tensor/tensor.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Copies each element of `from` to the same index of `to`, between any formats and strides, on the
// calling thread. Padding in `to` is left alone. The two must have one shape and share no byte, and
// no two elements of `to` may coincide. After a wrong argument nothing has been written.
//
// Within one type the bits are kept. The types may differ, since that is the only way into or out
// of the low-bit format: values then round to nearest even, and integers saturate.
KILN_API absl::Status Relayout(const TensorView& from, const MutableView& to);

// A new contiguous tensor in `format`, with its padding zero. The type defaults to that of `from`.
KILN_API absl::StatusOr<Tensor> Relayout(const TensorView& from, TensorFormat format,
                                         std::optional<DType> dtype = std::nullopt);

}  // namespace kiln

#endif  // KILN_OPS_PACK_RELAYOUT_H_
