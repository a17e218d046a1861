#ifndef KILN_STORAGE_INPUT_PANEL_SOURCE_H_
#define KILN_STORAGE_INPUT_PANEL_SOURCE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/base/api.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/storage/packed/panel_target.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

class Packer;
class RowLocator;

// Asks for what a whole pack of the sub-matrix `lines` x `depth` would give, padding included. It
// is valid only during the call that receives it.
struct PanelRequest {
  PanelFormat format;  // Without slabs.
  Range lines;         // May go past the last line; those lines are padding.
  Range depth;
  PanelTarget target;    // Room for every panel.
  const Packer& packer;  // Internal.

  int64_t panels() const { return CeilDiv(lines.size(), format.width); }
};

// A matrix that exists only as a way of producing its panels, such as the patches of an image or
// rows picked by an index. Most sources derive from BlockSource, which needs less of them.
//
// Every method is called from many threads at once, and may itself call Kiln. An error or an
// exception reaches the caller of the operation, whose output may by then be partly written.
class KILN_API PanelSource {
 public:
  virtual ~PanelSource() = default;

  // These two must not change. The type is of whole bytes.
  virtual DType dtype() const = 0;
  virtual int64_t lines() const = 0;
  // Writes the panels in whichever format is asked for, converting the values to its type, and adds
  // to the target's sums if it has any.
  virtual absl::Status Fill(const PanelRequest& request) const = 0;
  // Internal: lets kernels read the source where it lies, without any Fill.
  virtual const RowLocator* locator() const { return nullptr; }
};

// A source that only copies plain blocks of values. The generated packers do the rest.
class KILN_API BlockSource : public PanelSource {
 public:
  // Sets block(i, j) = v(lines.begin + i, depth.begin + j). Every line asked for exists. The block
  // has this source's type, and is valid only during the call. Its rows are contiguous or, for a
  // source that prefers so, its columns.
  virtual absl::Status Read(Range lines, Range depth, const MutableView& block) const = 0;
  virtual bool prefers_depth_major() const { return false; }

  absl::Status Fill(const PanelRequest& request) const final;
};

}  // namespace kiln

#endif  // KILN_STORAGE_INPUT_PANEL_SOURCE_H_
