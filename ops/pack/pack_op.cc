#include "kiln/ops/pack/pack_op.h"

#include <algorithm>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/storage/packed/packer.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

// Each matrix has a descriptor, even an empty one, and those must fit in memory.
constexpr int64_t kMaxBatchCount = int64_t{1} << 24;

absl::Status Check(const PackOp& op, int64_t rank) {
  KILN_RETURN_IF_ERROR(op.format.Validate());
  if (rank <= kMaxRank && op.k_axis != op.mn_axis && std::min(op.k_axis, op.mn_axis) >= 0 &&
      std::max(op.k_axis, op.mn_axis) < rank) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(StringPrintf(
      "Pack: k_axis %d and mn_axis %d must be two different axes of the input, whose rank is %d "
      "and may be 2 to %d.",
      op.k_axis, op.mn_axis, rank, kMaxRank));
}

// The entries that belong to the batch axes.
template <typename T>
std::vector<T> BatchPart(const PackOp& op, absl::Span<const T> per_axis) {
  std::vector<T> part;
  for (int axis = 0; axis < std::ssize(per_axis); ++axis) {
    if (axis != op.k_axis && axis != op.mn_axis) part.push_back(per_axis[axis]);
  }
  return part;
}

// PanelFormat::PanelLength, for a normalised format.
SymbolicExtent SymbolicPanelLength(const PanelFormat& format, const SymbolicExtent& depth) {
  const auto run_length = [&](const SymbolicExtent& run_depth) {
    return RoundUp((run_depth + format.end_padding) * format.width, format.length_multiple);
  };
  const SymbolicExtent padded = RoundUp(depth, format.depth_multiple);
  if (format.slab_depth == 0) return run_length(padded);
  const SymbolicExtent full_slabs = CeilDiv(depth, format.slab_depth) - 1;
  // A depth of zero makes the first two terms cancel, but it still has one empty slab.
  const SymbolicExtent is_empty = 1 - CeilDiv(depth, INT64_MAX);
  return full_slabs * run_length(format.slab_depth) +
         run_length(padded - full_slabs * format.slab_depth) + is_empty * run_length(0);
}

// Packs the matrices of `input` to `memory`, `matrix_bytes` apart. Tasks divide the panels of the
// whole batch, so one large matrix and many small ones both use every thread.
absl::Status PackMatrices(Engine& engine, const PackOp& op, const TensorView& input,
                          const PackedView& shape, int64_t count, int64_t matrix_bytes,
                          std::byte* memory) {
  const auto source_of = [&](int64_t matrix) {
    StridedLines source = {.dtype = input.dtype(),
                           .data = input.data(),
                           .lines = shape.lines,
                           .depth = shape.depth,
                           .line_stride = input.stride(op.mn_axis),
                           .depth_stride = input.stride(op.k_axis)};
    for (int axis = input.rank() - 1; axis >= 0; --axis) {
      if (axis == op.k_axis || axis == op.mn_axis) continue;
      source.origin += matrix % input.extent(axis) * input.stride(axis);
      matrix /= input.extent(axis);
    }
    return source;
  };
  const int64_t panels = shape.panels();
  const Packer packer(engine.cache());
  return engine.RunRanges(count * panels, count * matrix_bytes, [&](Range share) {
    for (auto [next, end] = share; next < end;) {
      const int64_t matrix = next / panels;
      const Range part = {next % panels, std::min(panels, end - matrix * panels)};
      std::byte* const packed = memory + matrix * matrix_bytes;
      std::byte* const sums = packed + shape.total_bytes() - shape.sum_count() * sizeof(int32_t);
      packer.PackPanels(source_of(matrix), op.format, shape.lines, part, packed,
                        op.format.sums ? reinterpret_cast<int32_t*>(sums) : nullptr);
      next += part.size();
    }
    return absl::OkStatus();
  });
}

// An operand of this shape for a batch with no matrices, which Input::OfBatch cannot describe.
absl::StatusOr<Input> EmptyBatchInput(const PackedView& shape, const Layout& layout) {
  PanelFormat format = shape.format;
  format.sums = false;
  return InputSpec::Prepacked(format, shape.lines, shape.depth).Bind(TensorView(nullptr, layout));
}

}  // namespace

std::optional<int> AxesMapping::OutputAxisOf(int input_axis) const {
  if (input_axis < 0 || input_axis >= std::ssize(input)) return std::nullopt;
  const size_t axis = output.find(input[input_axis]);
  if (axis == std::string::npos) return std::nullopt;
  return static_cast<int>(axis);
}

absl::StatusOr<std::vector<int64_t>> PackOp::OutputShape(
    absl::Span<const int64_t> input_shape) const {
  KILN_RETURN_IF_ERROR(Check(*this, std::ssize(input_shape)));
  KILN_ASSIGN_OR_RETURN(const int64_t length,
                        format.Length(input_shape[k_axis], input_shape[mn_axis]));
  std::vector<int64_t> shape = BatchPart(*this, input_shape);
  shape.push_back(length);
  KILN_RETURN_IF_ERROR(Layout::Contiguous(format.dtype, shape).status());
  return shape;
}

absl::StatusOr<std::vector<SymbolicExtent>> PackOp::SymbolicOutputShape(
    absl::Span<const SymbolicExtent> input_shape) const {
  KILN_RETURN_IF_ERROR(Check(*this, std::ssize(input_shape)));
  for (const SymbolicExtent& extent : input_shape) {
    KILN_RETURN_IF_ERROR(extent.status());
    if (extent.Evaluate().value_or(0) < 0) {
      return absl::InvalidArgumentError("Pack: the input has the negative extent " +
                                        extent.ToString() + ".");
    }
  }
  std::vector<SymbolicExtent> shape = BatchPart(*this, input_shape);
  shape.push_back(CeilDiv(input_shape[mn_axis], format.width) *
                  SymbolicPanelLength(format.Normalized(), input_shape[k_axis]));
  KILN_RETURN_IF_ERROR(shape.back().status());
  return shape;
}

absl::StatusOr<AxesMapping> PackOp::MapAxes(int input_rank) const {
  KILN_RETURN_IF_ERROR(Check(*this, input_rank));
  AxesMapping mapping;
  for (int axis = 0; axis < input_rank; ++axis) {
    if (axis == k_axis || axis == mn_axis) {
      mapping.input += axis == k_axis ? 'K' : 'M';
    } else {
      mapping.output += static_cast<char>('a' + mapping.output.size());
      mapping.input += mapping.output.back();
    }
  }
  mapping.output += 'P';
  return mapping;
}

absl::StatusOr<PackedTensor> PackOp::Run(const Context& context, const TensorView& input) const
    try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_ASSIGN_OR_RETURN(const int64_t elements, input.layout().ElementCount());
  KILN_ASSIGN_OR_RETURN(const std::vector<int64_t> extents, OutputShape(input.layout().shape()));
  KILN_ASSIGN_OR_RETURN(
      const PackedView shape,
      PackedView::At(nullptr, format, input.dtype(), input.extent(mn_axis), input.extent(k_axis)));
  const Layout layout = Layout::Strided(format.dtype, extents, {});
  const absl::Span<const int64_t> batch = layout.shape().first(layout.rank - 1);
  int64_t count = 1;
  for (const int64_t extent : batch) count *= extent;
  // Rows of a dense tensor abut, but a matrix that is followed by its sums is aligned on its own.
  const int64_t alignment = std::max<int64_t>(format.alignment, Blob::kDefaultAlignment);
  const int64_t matrix_bytes = format.sums
                                   ? RoundUp(shape.total_bytes(), std::max(format.alignment, 1))
                                   : shape.data_bytes();
  int64_t bytes = 0;
  if (count > kMaxBatchCount || __builtin_mul_overflow(count, matrix_bytes, &bytes)) {
    return absl::ResourceExhaustedError(StringPrintf(
        "Pack: %d matrices of %d bytes are too many; pack the batch in parts of at most %d.", count,
        matrix_bytes, kMaxBatchCount));
  }
  if (elements > 0 && input.data() == nullptr) {
    return absl::InvalidArgumentError("Pack: the input's data is null.");
  }

  KILN_ASSIGN_OR_RETURN(Blob blob, Blob::Allocate(bytes, alignment));
  std::byte* const memory = blob.data();
  if (bytes > 0) {
    KILN_RETURN_IF_ERROR(
        PackMatrices(EngineOf(context), *this, input, shape, count, matrix_bytes, memory));
  }

  // The blob belongs to the tensor if that is dense, and otherwise to the matrices alone.
  const auto tensor = std::make_shared<Tensor>();
  std::shared_ptr<const void> owner = tensor;
  if (format.sums) {
    owner = std::make_shared<const Blob>(std::move(blob));
  } else {
    KILN_ASSIGN_OR_RETURN(*tensor, Tensor::FromStorage(layout, std::move(blob)));
  }
  std::vector<PackedMatrix> matrices;
  matrices.reserve(count);
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    matrices.emplace_back(*PackedView::At(memory + matrix * matrix_bytes, format, input.dtype(),
                                          shape.lines, shape.depth),
                          owner);
  }
  KILN_ASSIGN_OR_RETURN(std::unique_ptr<PackedMatrixStorage> storage,
                        PackedMatrixStorage::Create(batch, std::move(matrices)));
  KILN_ASSIGN_OR_RETURN(Input operand,
                        count > 0 ? storage->AsInput() : EmptyBatchInput(shape, layout));
  if (!format.sums) return PackedTensor(tensor, std::move(storage), std::move(operand));
  KILN_ASSIGN_OR_RETURN(*tensor, Tensor::FromStorage(layout, std::move(storage)));
  return PackedTensor(tensor, {tensor, tensor->storage().As<PackedMatrixStorage>()},
                      std::move(operand));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
