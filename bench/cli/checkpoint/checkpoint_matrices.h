#ifndef KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_MATRICES_H_
#define KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_MATRICES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/bench/cli/checkpoint/checkpoint.h"
#include "kiln/bench/cli/checkpoint/weight_order.h"

namespace kiln::cli {

// A tensor, or one expert's part of it, seen as a matrix.
struct CheckpointMatrix {
  std::string name;  // The tensor's, with ".0", ".1" and so on for a stack's.
  std::string tensor;
  StoredArray stored;                // It has two axes.
  std::optional<WeightOrder> order;  // Empty if the checkpoint leaves it open.
};

// Whether a tensor is a transposed convolution's filter, [C, O / groups, taps...]. `shape_of` gives
// another tensor's shape, or none.
bool IsTransposedFilter(absl::string_view name, const Shape& shape,
                        absl::FunctionRef<Shape(const std::string&)> shape_of);

// The matrices of one tensor: itself, one for each expert of a stack, or a convolution's filter
// with a row for each output channel, or for each input channel if it is transposed. None if it
// holds no weights of a product, as a vector does not.
std::vector<CheckpointMatrix> MatricesOf(const Checkpoint& checkpoint, const WeightOrders& orders,
                                         const std::string& name);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CHECKPOINT_CHECKPOINT_MATRICES_H_
