#ifndef KILN_OPS_GEMM_TASK_BLOCKS_H_
#define KILN_OPS_GEMM_TASK_BLOCKS_H_

#include <algorithm>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// Some outputs of one product of a batch. Each block is independent of the others.
struct OutputBlock {
  int64_t product = 0;
  Range rows;
  Range cols;
};

// The blocks of one task's region, numbered over the batch, then down, then across, unless the
// schedule puts the columns outermost. Where the region has only part of a product, some have no
// rows.
class TaskBlocks {
 public:
  TaskBlocks() = default;
  // Each product has m x n outputs.
  TaskBlocks(const Schedule& schedule, int64_t m, int64_t n, int task)
      : m_(m),
        block_rows_(schedule.block_rows),
        block_cols_(schedule.block_cols),
        columns_outermost_(schedule.columns_outermost) {
    const TaskDivision& division = schedule.division;
    const auto [rows, cols] = division.RegionOf(task);
    if (rows.empty()) return;
    const int64_t units = CeilDiv(m, division.unit_rows);
    products_ = {rows.begin / units, CeilDiv(rows.end, units)};
    first_row_ = rows.begin % units * division.unit_rows;
    end_row_ = std::min(m, (rows.end - (products_.end - 1) * units) * division.unit_rows);
    cols_ = {cols.begin * division.unit_cols, std::min(n, cols.end * division.unit_cols)};
    down_ = CeilDiv(std::min(units, rows.size()) * division.unit_rows, block_rows_);
    across_ = CeilDiv(cols_.size(), block_cols_);
  }

  int64_t size() const { return products_.size() * down_ * across_; }
  int64_t across() const { return across_; }

  OutputBlock operator[](int64_t index) const {
    const int64_t all_down = products_.size() * down_;
    const int64_t down = columns_outermost_ ? index % all_down : index / across_;
    const int64_t across = columns_outermost_ ? index / all_down : index % across_;
    const int64_t product = products_.begin + down / down_;
    const int64_t row = (product == products_.begin ? first_row_ : 0) + down % down_ * block_rows_;
    const int64_t col = cols_.begin + across * block_cols_;
    return {product,
            {row, std::min(product == products_.end - 1 ? end_row_ : m_, row + block_rows_)},
            {col, std::min(cols_.end, col + block_cols_)}};
  }

 private:
  int64_t m_ = 0;
  int64_t block_rows_ = 0;
  int64_t block_cols_ = 0;
  bool columns_outermost_ = false;
  Range products_;
  int64_t first_row_ = 0;  // Of the first product,
  int64_t end_row_ = 0;    // and of the last.
  Range cols_;
  int64_t down_ = 0;
  int64_t across_ = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_TASK_BLOCKS_H_
