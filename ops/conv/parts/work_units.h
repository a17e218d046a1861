#ifndef KILN_OPS_CONV_PARTS_WORK_UNITS_H_
#define KILN_OPS_CONV_PARTS_WORK_UNITS_H_

// Shares out the work of a convolution that runs a loop of its own, and finds its scratch.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resources.h"

namespace kiln {

// One of `pieces` ranges that cover 0..total, and whose sizes differ by at most one.
inline Range NthPiece(int64_t total, int64_t pieces, int64_t index) {
  const int64_t begin = total / pieces * index + std::min(index, total % pieces);
  return {begin, begin + total / pieces + (index < total % pieces ? 1 : 0)};
}

// Several products of rows by columns, to be cut into units.
struct WorkGrid {
  struct Side {
    int64_t extent;
    int64_t most;  // In one unit.
    // What a unit costs beyond its size, in rows or columns: it fetches the other operand anew.
    double overhead;
  };
  struct Cut {
    int tasks;
    int64_t row_pieces;
    int64_t col_pieces;
  };

  // The cut whose busiest task ends first, on the engine's threads or on the caller's shares.
  Cut CutFor(const Engine& engine, int shares) const;

  int64_t products;
  Side rows;
  Side cols;
  double multiplications;  // In all. They decide how many tasks are worth starting.
};

struct WorkUnits {
  // For a whole call or, with `shares`, for one of them.
  int64_t ScratchBytes(int shares) const;

  int64_t count = 0;
  int tasks = 1;
  int64_t task_bytes = 0;  // Of scratch: whole cache lines.
};

// Gives a task its next unit, or nothing once it is done.
using NextUnit = absl::FunctionRef<std::optional<int64_t>()>;

// Runs `task` on the engine's threads, or once for the caller's share. Each task starts with an
// even stretch of the units, and then helps the others, unless it is a share. `call` starts
// messages.
absl::Status RunWorkUnits(Engine& engine, const char* call, const WorkUnits& units,
                          const Resources& resources,
                          absl::FunctionRef<absl::Status(NextUnit, std::byte* scratch)> task);

}  // namespace kiln

#endif  // KILN_OPS_CONV_PARTS_WORK_UNITS_H_
