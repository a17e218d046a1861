#include "kiln/storage/tensor/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/tensor/element.h"
#include "kiln/core/tensor/paired_axes.h"

namespace kiln {
namespace {

constexpr int64_t kChunkElements = 256;
using Chunk = std::array<uint32_t, kChunkElements>;

bool HasElements(const Layout& layout) { return layout.rank > 0 && !layout.HasZeroExtent(); }

bool RunsAreEqual(const TensorView& a, int64_t a_offset, const TensorView& b, int64_t b_offset,
                  const PairedAxis& run) {
  if (const int64_t size = BytesOf(a.dtype()); size > 0 && run.a_stride == 1 && run.b_stride == 1) {
    return std::memcmp(a.data() + a_offset * size, b.data() + b_offset * size, run.extent * size) ==
           0;
  }
  Chunk a_bits;
  Chunk b_bits;
  for (int64_t i = 0; i < run.extent; i += kChunkElements) {
    const auto count = static_cast<size_t>(std::min(kChunkElements, run.extent - i));
    ReadElementBits(a.data(), a.dtype(), a_offset + i * run.a_stride, run.a_stride,
                    {a_bits.data(), count});
    ReadElementBits(b.data(), b.dtype(), b_offset + i * run.b_stride, run.b_stride,
                    {b_bits.data(), count});
    if (!std::equal(a_bits.begin(), a_bits.begin() + count, b_bits.begin())) return false;
  }
  return true;
}

bool ElementsAreEqual(const TensorView& a, const TensorView& b) {
  if (!HasElements(a.layout())) return true;
  PairedAxes axes = Merged(PairAxes(a.layout(), b.layout()));
  const PairedAxis run = TakeInnermost(axes);
  bool equal = true;
  ForEachOffset(axes, [&](int64_t a_offset, int64_t b_offset) {
    equal = equal && RunsAreEqual(a, a_offset, b, b_offset, run);
  });
  return equal;
}

// Row by row and without merging axes, so that the chunks depend on the shape alone.
void HashElements(const TensorView& view, absl::HashState state) {
  if (!HasElements(view.layout())) return;
  PairedAxes axes = PairAxes(view.layout(), view.layout());
  const PairedAxis row = TakeInnermost(axes);
  ForEachOffset(axes, [&](int64_t offset, int64_t /*same_offset*/) {
    Chunk bits;
    for (int64_t i = 0; i < row.extent; i += kChunkElements) {
      const auto count = static_cast<size_t>(std::min(kChunkElements, row.extent - i));
      ReadElementBits(view.data(), view.dtype(), offset + i * row.a_stride, row.a_stride,
                      {bits.data(), count});
      state = absl::HashState::combine_contiguous(std::move(state), bits.data(), count);
    }
  });
}

}  // namespace

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  layout_ = std::exchange(other.layout_, {});
  storage_ = std::exchange(other.storage_, {});
  byte_offset_ = std::exchange(other.byte_offset_, 0);
  return *this;
}

absl::StatusOr<Tensor> Tensor::Zeros(DType dtype, absl::Span<const int64_t> extents) {
  return Zeros(Layout::Strided(dtype, extents, {}));
}

absl::StatusOr<Tensor> Tensor::Zeros(const Layout& layout, int64_t alignment) {
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, layout.Span());
  KILN_ASSIGN_OR_RETURN(Blob blob, Blob::Zeros(span.bytes.size(), alignment));
  return FromStorage(layout, std::move(blob), -span.bytes.begin);
}

absl::StatusOr<Tensor> Tensor::FromStorage(const Layout& layout, StorageHolder storage,
                                           int64_t byte_offset) {
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, layout.Span());
  KILN_RETURN_IF_ERROR(storage->CheckLayout(layout));
  if (const auto bytes = storage.Dense(); bytes.has_value()) {
    if (byte_offset < -span.bytes.begin || byte_offset > std::ssize(*bytes) - span.bytes.end) {
      return absl::InvalidArgumentError(StringPrintf(
          "%s covers bytes %d..%d from offset %d, which do not all lie within %s.",
          layout.ToString(), span.bytes.begin, span.bytes.end, byte_offset, storage->ToString()));
    }
  } else if (byte_offset != 0) {
    return absl::InvalidArgumentError(
        StringPrintf("%s has no dense view, so its offset must be 0, not %d.", storage->ToString(),
                     byte_offset));
  }
  Tensor tensor;
  tensor.layout_ = layout;
  tensor.storage_ = std::move(storage);
  tensor.byte_offset_ = byte_offset;
  return tensor;
}

absl::StatusOr<Tensor> Tensor::Clone() const {
  KILN_ASSIGN_OR_RETURN(StorageHolder copy, storage_.Clone());
  return FromStorage(layout_, std::move(copy), byte_offset_);
}

StorageHolder Tensor::ReleaseStorage() && { return Tensor(std::move(*this)).storage_; }

absl::StatusOr<TensorView> Tensor::View() const {
  const auto bytes = storage_.Dense();
  if (bytes.has_value()) return TensorView(bytes->data() + byte_offset_, layout_);
  return absl::FailedPreconditionError(
      StringPrintf("%s has no dense view; reach its data through storage().", ToString()));
}

absl::StatusOr<MutableView> Tensor::MutableView() {
  const auto bytes = storage_.MutableDense();
  if (bytes.has_value()) return kiln::MutableView(bytes->data() + byte_offset_, layout_);
  return absl::FailedPreconditionError(
      StringPrintf("%s has no writable dense view; Relayout copies a read-only one.", ToString()));
}

std::string Tensor::ToString() const {
  return StringPrintf("%s in %s", layout_.ToString(), storage_->ToString());
}

bool operator==(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  const absl::StatusOr<TensorView> a_view = a.View();
  const absl::StatusOr<TensorView> b_view = b.View();
  if (a_view.ok() != b_view.ok()) return false;
  return a_view.ok() ? ElementsAreEqual(*a_view, *b_view) : a.storage_ == b.storage_;
}

void Tensor::Hash(absl::HashState state) const {
  state = absl::HashState::combine(std::move(state), dtype(), shape());
  if (const absl::StatusOr<TensorView> view = View(); view.ok()) {
    HashElements(*view, std::move(state));
  } else {
    absl::HashState::combine(std::move(state), storage_);
  }
}

}  // namespace kiln
