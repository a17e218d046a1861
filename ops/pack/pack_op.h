#ifndef KILN_OPS_PACK_PACK_OP_H_
#define KILN_OPS_PACK_PACK_OP_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/core/tensor/symbolic_extent.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/tensor/packed_matrix_storage.h"
#include "kiln/storage/tensor/tensor.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// A letter for each axis of an operation's input and output. One letter is one axis.
struct AxesMapping {
  std::string input;
  std::string output;

  // None for an axis that the operation consumes, or that does not exist.
  KILN_API std::optional<int> OutputAxisOf(int input_axis) const;
  // Such as "aMbK->abP".
  std::string ToString() const { return input + "->" + output; }
};

// What the pack operation returns. Immutable; copies share the data.
class PackedTensor {
 public:
  // The batch extents, then one axis of packed elements. Dense, unless the format has sums: then
  // its storage is a PackedMatrixStorage, which carries them.
  const Tensor& tensor() const { return *tensor_; }
  // The same memory as one matrix for each batch coordinate, in row-major order.
  absl::Span<const PackedMatrix> matrices() const { return matrices_->matrices(); }

  // As A or W of MatMul, batch axes included. The input borrows the data.
  operator const Input&() const { return input_; }  // NOLINT(google-explicit-constructor)

 private:
  friend struct PackOp;
  PackedTensor(std::shared_ptr<const Tensor> tensor,
               std::shared_ptr<const PackedMatrixStorage> matrices, Input input)
      : tensor_(std::move(tensor)), matrices_(std::move(matrices)), input_(std::move(input)) {}

  std::shared_ptr<const Tensor> tensor_;
  std::shared_ptr<const PackedMatrixStorage> matrices_;
  Input input_;
};

// Packs each matrix of a tensor into panels. The matrix's depth runs along `k_axis` and its lines
// (rows of A, columns of W) along `mn_axis`; all other axes are batch axes. A value with no state.
// Making one checks nothing: each method does.
struct PackOp {
  PanelFormat format;
  int k_axis = 1;
  int mn_axis = 0;

  KILN_API absl::StatusOr<std::vector<int64_t>> OutputShape(
      absl::Span<const int64_t> input_shape) const;
  // Evaluating the result gives what OutputShape gives for the evaluated input.
  KILN_API absl::StatusOr<std::vector<SymbolicExtent>> SymbolicOutputShape(
      absl::Span<const SymbolicExtent> input_shape) const;
  // The batch axes are a, b, c, ..., the matrix's are K and M, and the packed one is P.
  KILN_API absl::StatusOr<AxesMapping> MapAxes(int input_rank) const;

  // Takes any strides and tensor format, and shares the panels among the context's threads.
  KILN_API absl::StatusOr<PackedTensor> Run(const Context& context, const TensorView& input) const;

  friend bool operator==(const PackOp&, const PackOp&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const PackOp& op) {
    return H::combine(std::move(state), op.format, op.k_axis, op.mn_axis);
  }
};

}  // namespace kiln

#endif  // KILN_OPS_PACK_PACK_OP_H_
