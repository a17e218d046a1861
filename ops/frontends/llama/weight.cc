#include "kiln/ops/frontends/llama/weight.h"

#include <algorithm>

#include "kiln/ops/frontends/llama/ggml_library.h"
#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {
namespace {

// Packed weights are cut only at multiples of this many of ggml's rows.
constexpr int64_t kRowsPerPanel = 16;
// A mapped file's pages are released after each such piece, so this is all that is held twice.
constexpr int64_t kPieceBytes = int64_t{8} << 20;

absl::StatusOr<int64_t> PackedMatrixBytes(const ggml_tensor& tensor) {
  const absl::StatusOr<int64_t> bytes = PackedWeightsBytes(
      {WeightTypeOfGgml(tensor.type).value_or(WeightType::kAuto)}, tensor.ne[1], tensor.ne[0]);
  return bytes.ok() ? RoundUp(*bytes, 64) : bytes;
}

// Consecutive rows of a tensor of floats, as Kiln's KxN.
MutableView FloatColumns(const ggml_tensor& tensor, absl::Span<const std::byte> rows) {
  const int64_t k = tensor.ne[0];
  const auto n = static_cast<int64_t>(rows.size() / tensor.nb[1]);
  return {const_cast<std::byte*>(rows.data()), {*FloatTypeOf(tensor.type), 2, {}, {k, n}, {1, k}}};
}

}  // namespace

bool Weight::CanPack(const ggml_tensor& tensor) {
  if (tensor.ne[1] < 2 || !PackedMatrixBytes(tensor).ok()) return false;
  // ggml's own strides show that it has no gaps, and that both sides agree on a block's size.
  const GgmlType type = *GgmlTypeOf(*WeightTypeOfGgml(tensor.type));
  const size_t row_bytes = tensor.ne[0] / type.block_weights * type.block_bytes;
  const size_t bytes = row_bytes * tensor.ne[1] * tensor.ne[2] * tensor.ne[3];
  return bytes > 0 && tensor.nb[1] == row_bytes && ggml.ggml_nbytes(&tensor) == bytes;
}

Weight::Weight(ggml_tensor& tensor)
    : tensor_(tensor), reserved_(static_cast<std::byte*>(tensor.data), ggml.ggml_nbytes(&tensor)) {}

int64_t Weight::packed_bytes() const { return *PackedMatrixBytes(tensor_) * matrix_count(); }

WeightFormat Weight::format() const { return {*WeightTypeOfGgml(tensor_.type)}; }

absl::Span<const std::byte> Weight::RowsAt(const std::byte* data, int64_t rows) const {
  return {data, rows * tensor_.nb[1]};
}

absl::Status Weight::PackMatrices(const Context& context, const std::byte* source,
                                  bool release_source) {
  const int64_t k = tensor_.ne[0];
  const int64_t n = tensor_.ne[1];
  const WeightFormat packed_format = format();
  const size_t matrix_bytes = packed_memory_.size() / matrix_count();
  const int64_t piece_rows =
      RoundUp(CeilDiv(kPieceBytes, static_cast<int64_t>(tensor_.nb[1])), kRowsPerPanel);
  for (int64_t matrix = 0; matrix < matrix_count(); ++matrix) {
    for (int64_t first = 0; first < n; first += piece_rows) {
      const int64_t rows = std::min(piece_rows, n - first);
      const absl::Span<const std::byte> piece = RowsAt(source, rows);
      const WeightPlacement placement = {
          packed_memory_.subspan(matrix * matrix_bytes, matrix_bytes), first, n};
      const absl::StatusOr<PackedWeights> packed =
          FloatTypeOf(tensor_.type)
              ? PackWeights(context, FloatColumns(tensor_, piece), packed_format, placement)
              : PackBlocks(context, piece, packed_format.type, rows, k, placement);
      if (!packed.ok()) return packed.status();
      if (release_source) ReleaseFilePages(piece);
      source += piece.size();
    }
  }
  return absl::OkStatus();
}

absl::Status Weight::Pack(const Context& context, const std::byte* source,
                          absl::Span<std::byte> memory) {
  packed_memory_ = memory;
  absl::Status status = PackMatrices(context, source, IsMappedFile({source, reserved_.size()}));
  if (status.ok() && has_data_) status = Write(0, {source, reserved_.size()});
  if (!status.ok()) return status;
  writable_ = false;

  matrices_.clear();
  matrix_list_.clear();
  matrices_.reserve(matrix_count());
  const WeightFormat packed_format = format();
  const int64_t bytes = *PackedWeightsBytes(packed_format, tensor_.ne[1], tensor_.ne[0]);
  for (int64_t i = 0; i < matrix_count(); ++i) {
    matrices_.push_back(*PackedWeights::Wrap(packed_format, tensor_.ne[1], tensor_.ne[0],
                                             memory.subspan(i * RoundUp(bytes, 64), bytes)));
    matrix_list_.push_back(&matrices_.back());
  }
  return absl::OkStatus();
}

absl::Status Weight::Keep(const std::byte* source) {
  const absl::Span<const std::byte> bytes(source, reserved_.size());
  if (!has_data_ && IsMappedFile(bytes)) in_file_ = MapFileAgain(bytes);
  if (has_data_ || in_file_ == nullptr) return Write(0, bytes);
  tensor_.data = in_file_.get();
  has_data_ = true;
  return absl::OkStatus();
}

absl::Status Weight::Export(size_t offset, absl::Span<std::byte> bytes) const {
  const int64_t n = tensor_.ne[1];
  std::vector<std::byte> panel;
  while (!bytes.empty()) {
    const auto row = static_cast<int64_t>(offset / tensor_.nb[1]);
    const int64_t first = row % n - row % n % kRowsPerPanel;
    const PackedWeights columns =
        *matrices_[row / n].Columns({first, std::min(n, first + kRowsPerPanel)});
    panel.resize(columns.n() * tensor_.nb[1]);
    const absl::Status status = FloatTypeOf(tensor_.type)
                                    ? columns.Unpack(FloatColumns(tensor_, panel))
                                    : ExportBlocks(columns, absl::MakeSpan(panel));
    if (!status.ok()) return status;
    const absl::Span<const std::byte> wanted = absl::MakeSpan(panel).subspan(
        offset - (row - row % n + first) * tensor_.nb[1], bytes.size());
    std::ranges::copy(wanted, bytes.begin());
    bytes.remove_prefix(wanted.size());
    offset += wanted.size();
  }
  return absl::OkStatus();
}

absl::Status Weight::Read(size_t offset, absl::Span<std::byte> bytes) {
  if (!has_data_ && !matrices_.empty()) return Export(offset, bytes);
  if (absl::Status status = Restore(); !status.ok()) return status;
  std::copy_n(static_cast<const std::byte*>(tensor_.data) + offset, bytes.size(), bytes.begin());
  return absl::OkStatus();
}

absl::Status Weight::Write(size_t offset, absl::Span<const std::byte> bytes) {
  if (absl::Status status = MakeWritable(); !status.ok()) return status;
  std::ranges::copy(bytes, reserved_.begin() + offset);
  return absl::OkStatus();
}

absl::Status Weight::Restore() {
  if (has_data_) return absl::OkStatus();
  const std::lock_guard lock(restoring_);
  if (has_data_) return absl::OkStatus();
  if (!MakeAccessible(reserved_)) return absl::ResourceExhaustedError("out of memory");
  const absl::Status status = matrices_.empty() ? absl::OkStatus() : Export(0, reserved_);
  has_data_ = status.ok();
  return status;
}

absl::Status Weight::MakeWritable() {
  if (in_file_ != nullptr) {
    if (!MakeAccessible(reserved_)) return absl::ResourceExhaustedError("out of memory");
    std::copy_n(in_file_.get(), reserved_.size(), reserved_.begin());
    tensor_.data = reserved_.data();
    in_file_.reset();
  }
  writable_ = true;
  return Restore();
}

absl::Status Weight::Refresh(const Context& context) {
  return PackMatrices(context, reserved_.data(), /*release_source=*/false);
}

}  // namespace kiln::llama
