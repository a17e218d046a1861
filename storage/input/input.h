#ifndef KILN_STORAGE_INPUT_INPUT_H_
#define KILN_STORAGE_INPUT_INPUT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/layout.h"
#include "kiln/storage/input/panel_source.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

class PackerProvider;
struct GemmOperand;

enum class InputKind : uint8_t { kStrided, kPacked, kVirtual, kQuantized };

// An operand of a product: a plain view, packed panels, a virtual matrix or QuantizedActivations.
// A view is A[M, K] or W[K, N] as it stands; the lines of the other kinds are the rows of A or the
// columns of W, whichever they are passed as.
//
// It is cheap to copy and safe to share between threads. It borrows the data, even a
// PackedMatrix's, so that must outlive it. The constructors check nothing.
class Input {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Input(const TensorView& view) : layout_(view.layout()), data_(view.data()) {}
  Input(const MutableView& view) : layout_(view.layout()), data_(view.data()) {}
  Input(const PackedMatrix& packed) : Input(packed.view()) {}
  // NOLINTEND(google-explicit-constructor)
  KILN_API explicit Input(const PackedView& packed);

  // A row-major batch of packed matrices, which borrows the array too. Fails unless there are some,
  // all of one format, type and shape, on at most five axes.
  KILN_API static absl::StatusOr<Input> OfBatch(absl::Span<const PackedMatrix> matrices,
                                                absl::Span<const int64_t> batch_extents);

  InputKind kind() const { return kind_; }
  // For all but a view, the last two extents are lines and depth.
  const Layout& layout() const { return layout_; }

  // Of a view's first element, or of the first panel.
  const std::byte* data() const { return data_; }

  // What Panel() needs: one panel, aligned as the format says. Zero if it makes no copy.
  KILN_API int64_t scratch_bytes() const;
  // Panel `index` of a packed or virtual input's first matrix: where it lies, or filled into
  // `scratch`. `packers` is a context's packers(). Fails for a view, a format with slabs, an index
  // out of range and unfit scratch, and with the source's own error.
  KILN_API absl::StatusOr<const std::byte*> Panel(int64_t index, absl::Span<std::byte> scratch,
                                                  PackerProvider& packers) const;

 private:
  friend class InputSpec;
  friend class QuantizedActivations;
  friend const internal::QuantLayout& QuantLayoutOf(const Input& input);
  friend GemmOperand GemmOperandOf(const Input& input, bool is_weights);
  Input() = default;

  Layout layout_;
  InputKind kind_ = InputKind::kStrided;
  uint8_t family_ = 0;  // Of the kernels that a quantised input is laid out for.
  const std::byte* data_ = nullptr;
  PackedView packed_;  // A virtual input uses its format, lines and depth.
  const PackedMatrix* batch_ = nullptr;
  std::shared_ptr<const PanelSource> source_;
};

// The user's half of a virtual input: it knows how to make a matrix out of a tensor.
class KILN_API SourceSpec {
 public:
  virtual ~SourceSpec() = default;
  // Checks the tensor and returns a source of this depth. The source may borrow the tensor and this
  // object. Called from many threads at once. An error is passed on by InputSpec::Bind.
  virtual absl::StatusOr<std::unique_ptr<PanelSource>> Bind(const TensorView& tensor,
                                                            int64_t depth) const = 0;
};

// Says how an operand will arrive, and holds no data. Copyable, and safe to share between threads.
// It must outlive the inputs that are bound from it. Mistakes in making one are reported by Bind.
class InputSpec {
 public:
  // The tensor will hold packed panels along its last axis, as the pack operation writes them, and
  // any axes before it are batch axes. Zero for `panel_bytes` takes the format's own.
  KILN_API static InputSpec Prepacked(const PanelFormat& format, int64_t lines, int64_t depth,
                                      int64_t panel_bytes = 0);
  // `format` is the one that Input::Panel gives. A product asks for whichever its kernel reads.
  KILN_API static InputSpec Virtual(const PanelFormat& format, int64_t depth,
                                    std::shared_ptr<const SourceSpec> source);

  // The input borrows the tensor's data. Fails if the spec is invalid or the tensor does not fit
  // it.
  KILN_API absl::StatusOr<Input> Bind(const TensorView& tensor) const;
  // "Packed" or "VirtualPacking".
  std::string ToString() const { return is_virtual_ ? "VirtualPacking" : "Packed"; }

 private:
  InputSpec() = default;
  absl::StatusOr<Input> BindPrepacked(const TensorView& tensor) const;

  PackedView shape_;
  bool is_virtual_ = false;
  std::shared_ptr<const SourceSpec> source_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_INPUT_INPUT_H_
