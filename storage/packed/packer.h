#ifndef KILN_STORAGE_PACKED_PACKER_H_
#define KILN_STORAGE_PACKED_PACKER_H_

#include <cstddef>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/core/kernel/pack_abi.h"
#include "kiln/storage/packed/panel_target.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// A matrix in memory, seen as lines and depth: v(x, k) is element
// origin + x * line_stride + k * depth_stride from `data`.
struct StridedLines {
  DType dtype = DType::kF32;
  const std::byte* data = nullptr;
  int64_t origin = 0;
  int64_t lines = 0;
  int64_t depth = 0;
  int64_t line_stride = 0;
  int64_t depth_stride = 0;

  // The first matrix of a view, with its rows as the lines.
  static StridedLines OfRows(const TensorView& view) {
    return {view.dtype(),
            view.data(),
            0,
            view.rows(),
            view.cols(),
            view.stride(view.rank() - 2),
            view.stride(view.rank() - 1)};
  }

  // Lines past the last are dropped.
  StridedLines Segment(Range line_range, Range depth_range) const;
  // For types of whole bytes.
  const std::byte* At(int64_t x, int64_t k) const {
    return data + (origin + x * line_stride + k * depth_stride) * BytesOf(dtype);
  }
};

// A call of a generated packer. It serves any source and target that differ only in their
// addresses.
struct PackCall {
  PackFunction function = nullptr;  // Null if compiled-in code must serve.
  PackArgs args = {};
  int depth_tail = 0;  // As in PackKey.
};

// Packs through generated code where there is some, and compiled-in code where there is none. It
// checks nothing: the format must be valid and able to hold the source.
class Packer {
 public:
  explicit Packer(PackerProvider& provider) : provider_(&provider) {}

  // Writes every byte of the panels numbered `panels`, and their sums if the format has them,
  // within the packed form of a matrix of `total_lines` lines. Lines that the source lacks are
  // padding. Threads may pack different panels of one matrix at once.
  void PackPanels(const StridedLines& source, const PanelFormat& format, int64_t total_lines,
                  Range panels, std::byte* packed, int32_t* sums) const;

  // Writes the source's lines, up to a whole panel, and its depth, up to a whole group.
  void PackBlock(const StridedLines& source, const PanelFormat& format, PanelTarget target,
                 bool streaming = false) const;

  // For a caller that packs many small blocks alike. The source is whole panels, or less than one.
  PackCall CallFor(const StridedLines& source, const PanelFormat& format, PanelTarget target,
                   bool streaming = false) const;

  // Zeroes what PackBlock leaves of `panels` panels, when it has written `lines` lines of `depth`.
  static void ZeroPadding(const PanelFormat& format, int64_t lines, int64_t depth, int64_t panels,
                          PanelTarget target);

  // Whether the source's layout is one that packers are generated for.
  static bool IsGeneratedFor(const StridedLines& source);

 private:
  void PackEqualPanels(const StridedLines& source, const PanelFormat& format, PanelTarget target,
                       bool streaming) const;

  PackerProvider* provider_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_PACKED_PACKER_H_
