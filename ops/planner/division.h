#ifndef KILN_OPS_PLANNER_DIVISION_H_
#define KILN_OPS_PLANNER_DIVISION_H_

// How the outputs of a batch of products are divided among tasks. The batch's rows are laid end to
// end and cut into bands, and each band's columns among its tasks. A band is as tall as its number
// of tasks warrants, so any number of them can have even regions. With five tasks in two bands:
//
//     +-----------+-----------+
//     |     0     |     1     |
//     +-------+---+---+-------+
//     |       |       |       |
//     |   2   |   3   |   4   |
//     +-------+-------+-------+

#include <cstdint>

#include "kiln/core/base/arithmetic.h"

namespace kiln {

// Who runs a product.
struct Workers {
  Workers(int threads = 1, bool as_shares = false)  // NOLINT(google-explicit-constructor)
      : count(threads), are_shares(as_shares) {}

  int count;
  // A host's shares are running already, but cannot see each other's work.
  bool are_shares;

  friend bool operator==(const Workers&, const Workers&) = default;
};

// Where piece number `piece` starts, if `total` is cut into nearly equal ones.
constexpr int64_t EvenCut(int64_t total, int64_t piece, int64_t pieces) {
  return total / pieces * piece + total % pieces * piece / pieces;
}

struct TaskDivision {
  // In units.
  struct Region {
    Range rows;
    Range cols;
  };

  Region RegionOf(int task) const {
    const int band = ((task + 1) * bands - 1) / tasks;
    const int first = tasks * band / bands;
    const int end = tasks * (band + 1) / bands;
    return {{EvenCut(row_units, first, tasks), EvenCut(row_units, end, tasks)},
            {EvenCut(col_units, task - first, end - first),
             EvenCut(col_units, task - first + 1, end - first)}};
  }

  int tasks = 1;
  int bands = 1;
  // Cuts fall between units, which are whole tiles. A product's last may be smaller.
  int64_t unit_rows = 1;
  int64_t unit_cols = 1;
  int64_t row_units = 0;  // Of the whole batch.
  int64_t col_units = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_DIVISION_H_
