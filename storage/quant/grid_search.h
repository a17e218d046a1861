#ifndef KILN_STORAGE_QUANT_GRID_SEARCH_H_
#define KILN_STORAGE_QUANT_GRID_SEARCH_H_

#include <cmath>
#include <cstdint>

#include "absl/types/span.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln {

// Zero in place of an infinity.
inline float FiniteInverse(float scale) { return std::isfinite(1 / scale) ? 1 / scale : 0; }

// The values that a block can hold: integer * step - minimum, for each integer that has a code.
struct Grid {
  float step = 0;
  float minimum = 0;
};

// Rounds blocks of one format to grids, and looks for grids that lose little. Its results are the
// same on every CPU. A block's length is a multiple of four.
class GridSearch {
 public:
  using Block = absl::Span<const float>;

  GridSearch(const QuantLayout& layout, int largest_code);

  // The grid that just reaches the block's extremes.
  Grid Plain(Block block) const;
  // One with a low squared error, before its step and minimum are rounded to be stored.
  Grid Best(Block block) const;
  float SquaredError(Block block, Grid grid) const { return Round(block, grid).error; }
  // The code of the integer that is nearest to `steps`. Only for a layout with a codebook.
  int NearestCode(float steps) const;

 private:
  struct Rounded {
    float error = 0;
    // A grid that suits the same codes at least as well, and its error.
    Grid fitted;
    float fitted_error = 0;
  };

  Rounded Round(Block block, Grid grid) const;

  QuantLayout layout_;
  // The range of the integers.
  float low_;
  float high_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_GRID_SEARCH_H_
