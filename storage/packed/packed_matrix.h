#ifndef KILN_STORAGE_PACKED_PACKED_MATRIX_H_
#define KILN_STORAGE_PACKED_PACKED_MATRIX_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/core/format/quant_layout.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Borrowed panels of a matrix of `lines` lines and `depth`. Whatever takes one trusts its fields,
// so get it from At() or from a PackedMatrix.
struct PackedView {
  PanelFormat format;
  DType source_dtype = DType::kF32;  // Of the values, before the format's conversion and shift.
  int64_t lines = 0;
  int64_t depth = 0;
  int64_t panel_bytes = 0;  // From one panel to the next, unless the format has slabs.
  const std::byte* data = nullptr;
  // One for each line, rounded up to panels, if the format has them.
  const int32_t* sums = nullptr;

  // Internal. If not empty, the panels are block-quantised, and `format` is what they expand to.
  internal::QuantLayout quant = {};

  // The panels and then the sums, laid out together at `memory`, which may be null. Fails if the
  // format is invalid or cannot hold the type, or if a size is negative or overflows.
  KILN_API static absl::StatusOr<PackedView> At(const std::byte* memory, const PanelFormat& format,
                                                DType source_dtype, int64_t lines, int64_t depth);

  int64_t panels() const { return CeilDiv(lines, format.width); }
  int64_t data_bytes() const { return panels() * panel_bytes; }
  int64_t sum_count() const { return format.sums ? panels() * format.width : 0; }
  // The memory that At() lays out.
  int64_t total_bytes() const {
    return format.sums ? RoundUp(data_bytes(), 4) + 4 * sum_count() : data_bytes();
  }
};

// Immutable packed data. Copies share it and keep it alive, and any threads may use them.
class PackedMatrix {
 public:
  PackedMatrix() = default;
  // `owner` keeps the view's memory alive. It is null if the caller does that.
  PackedMatrix(const PackedView& view, std::shared_ptr<const void> owner)
      : view_(view), owner_(std::move(owner)) {}

  const PackedView& view() const { return view_; }
  const PanelFormat& format() const { return view_.format; }
  int64_t lines() const { return view_.lines; }
  int64_t depth() const { return view_.depth; }
  absl::Span<const std::byte> bytes() const {
    return {view_.data, static_cast<size_t>(view_.data_bytes())};
  }
  absl::Span<const int32_t> sums() const {
    return {view_.sums, static_cast<size_t>(view_.sum_count())};
  }

  // Writes the values, with the shift undone, to a matrix of lines() rows and depth() columns, of
  // any type and strides. Fails on another shape, and then writes nothing.
  KILN_API absl::Status UnpackLines(const MutableView& values) const;

  // By value: format, lines, depth, panel stride and bytes.
  friend bool operator==(const PackedMatrix& a, const PackedMatrix& b) {
    return a.format() == b.format() && a.lines() == b.lines() && a.depth() == b.depth() &&
           a.view_.panel_bytes == b.view_.panel_bytes && a.view_.quant == b.view_.quant &&
           a.Text() == b.Text();
  }
  template <typename H>
  friend H AbslHashValue(H state, const PackedMatrix& matrix) {
    return H::combine(std::move(state), matrix.format(), matrix.lines(), matrix.depth(),
                      matrix.Text());
  }

 protected:
  const std::shared_ptr<const void>& owner() const { return owner_; }

 private:
  // Abseil compares and hashes text many bytes at a time.
  absl::string_view Text() const {
    return {reinterpret_cast<const char*>(view_.data), bytes().size()};
  }

  PackedView view_;
  std::shared_ptr<const void> owner_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_PACKED_PACKED_MATRIX_H_
