// Emits a tile's epilogue while its sums are still in registers. Each step is applied to every
// accumulator before the next step begins, so only one step's operands and temporaries are live at
// a time. The arithmetic is the step's lane program, which becomes Emitter::Lanewise calls one for
// one, so nothing here knows an activation or an ISA.
//
// The key says whether each operand varies by row, by column, by both or by neither. An operand has
// one register, which is reloaded only when the next accumulator needs other values, and the
// accumulators are visited in the order that reloads least. Last, each is converted to the output's
// type and stored, without touching a column past the tile's last.

#include "kiln/jit/tile/epilogue_generator.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/core/kernel/lane_program.h"
#include "kiln/jit/emit/element_access.h"

namespace kiln {
namespace {

using Spacing = MatrixShape::Spacing;

// Finds the tile's part of one of TileArgs::matrices. Rows that differ are visited in order.
class MatrixCursor {
 public:
  MatrixCursor(Emitter& e, const TileKey& key, int index, TilePlace place)
      : e_(e),
        shape_(key.epilogue.matrices[index]),
        gathered_(key.gathered),
        position_(place.row),
        line_rows_(place.line_rows),
        wrap_bytes_(place.wrap_bytes + index * int64_t{sizeof(int64_t)}),
        ref_(e.Argument(offsetof(TileArgs, matrices) + index * sizeof(MatrixRef))),
        origin_(e.TakeGp()),
        row_start_(e.TakeGp()),
        walker_(e.TakeGp()) {
    e.Load(origin_, place.col);
    e.Multiply(origin_, ColBytes());
    e.Add(origin_, ref_ + offsetof(MatrixRef, data));
  }

  const MatrixShape& shape() const { return shape_; }

  Elements At(int row, int vector, int count) {
    const Gp start = shape_.rows_differ() ? SeekRow(row) : origin_;
    const int64_t col = int64_t{vector} * e_.lanes();
    if (shape_.columns == Spacing::kSame) return {shape_.dtype, {start}, 1};
    if (shape_.columns == Spacing::kAdjacent)
      return {shape_.dtype, {start, col * BytesOf(shape_.dtype)}, count};
    e_.Set(walker_, col);
    e_.Multiply(walker_, ColBytes());
    e_.Add(walker_, start);
    return {shape_.dtype, {walker_}, count, ColBytes()};
  }

 private:
  Address RowBytes() const { return ref_ + offsetof(MatrixRef, row_bytes); }
  Address ColBytes() const { return ref_ + offsetof(MatrixRef, col_bytes); }

  Gp SeekRow(int row) {
    const int last = std::exchange(row_, row);
    if (row == last) return row_start_;
    if (row > 0 && !gathered_) {
      for (int i = last + 1; i <= row; ++i)
        e_.Add(row_start_, line_rows_ > 0 && i % line_rows_ == 0 ? wrap_bytes_ : RowBytes());
      return row_start_;
    }
    e_.Load(row_start_, position_);
    if (gathered_)
      e_.Load(row_start_,
              Address{row_start_} + row * sizeof(GatheredRow) + offsetof(GatheredRow, row));
    e_.Multiply(row_start_, RowBytes());
    e_.Add(row_start_, origin_);
    return row_start_;
  }

  Emitter& e_;
  MatrixShape shape_;
  bool gathered_;
  Address position_;
  int line_rows_;
  Address wrap_bytes_;
  Address ref_;
  ScopedGp origin_;  // Row 0 of the matrix, at the tile's first column.
  ScopedGp row_start_;
  ScopedGp walker_;
  int row_ = -1;
};

// An operand in a register, reloaded only when the accumulator at hand needs other values.
class OperandRegister {
 public:
  OperandRegister(Emitter& e, const TileKey& key, int index, TilePlace place)
      : e_(e), cursor_(e, key, index, place), vec_(e.TakeVec()) {}

  bool rows_differ() const { return cursor_.shape().rows_differ(); }

  Vec For(int row, int vector, int count, bool as_float) {
    const MatrixShape& shape = cursor_.shape();
    const bool same_columns = shape.columns == Spacing::kSame;
    const std::pair wanted = {shape.rows_differ() ? row : 0, same_columns ? 0 : vector};
    if (wanted == std::exchange(loaded_, wanted)) return vec_;
    const Elements source = cursor_.At(row, vector, count);
    if (same_columns && shape.dtype == (as_float ? DType::kF32 : DType::kI32)) {
      e_.Broadcast(vec_, source.address);
      return vec_;
    }
    LoadLanes(e_, vec_, source, as_float);
    if (same_columns) {
      const Address word = e_.NewLocal(4);
      e_.Store(word, vec_, 0, 4);
      e_.Broadcast(vec_, word);
    }
    return vec_;
  }

 private:
  Emitter& e_;
  MatrixCursor cursor_;
  ScopedVec vec_;
  std::pair<int, int> loaded_ = {-1, -1};
};

// `slots` holds x and the operands; temporaries are taken as the program first writes them.
void EmitProgram(Emitter& e, std::span<const LaneInstruction> program, std::array<Vec, 6> slots) {
  std::array<std::optional<ScopedVec>, 6> temporaries;
  const auto slot = [&](LaneSlot name) { return slots[static_cast<size_t>(name)]; };
  for (const LaneInstruction& instruction : program) {
    const auto d = static_cast<size_t>(instruction.d);
    if (instruction.d >= LaneSlot::kT0 && !temporaries[d])
      slots[d] = temporaries[d].emplace(e.TakeVec());
    e.Lanewise(instruction.op, slots[d], slot(instruction.a),
               instruction.b == LaneSlot::kConstant ? VecSource::Splat(instruction.constant)
                                                    : slot(instruction.b));
  }
}

void EmitStep(Emitter& e, const Accumulators& acc, EpilogueOp op, bool on_float,
              std::vector<OperandRegister>& operands) {
  // Going down the columns loads a per-column operand once.
  bool by_rows = false;
  for (const OperandRegister& operand : operands) by_rows |= operand.rows_differ();
  for (int i = 0; i < acc.rows() * acc.vectors(); ++i) {
    const int row = by_rows ? i / acc.vectors() : i % acc.rows();
    const int vector = by_rows ? i % acc.vectors() : i / acc.rows();
    std::array<Vec, 6> slots = {acc(row, vector)};
    for (size_t j = 0; j < operands.size(); ++j)
      slots[1 + j] = operands[j].For(row, vector, acc.ColumnsIn(vector), on_float);
    EmitProgram(e, LaneProgramOf(op, on_float), slots);
  }
}

// For a column-major output of 32 bits. Up to four rows are transposed within each slice, which
// then holds the neighbouring elements of one column.
void StoreRowsTogether(Emitter& e, const Accumulators& acc, int first, int rows, int vector,
                       const Elements& d) {
  const auto row = [&](int i) { return acc(first + std::min(i, rows - 1), vector); };
  const std::vector<ScopedVec> spare = e.TakeVecs(3);
  e.Zip(spare[0], row(0), row(1), 4, /*high=*/false);
  e.Zip(spare[1], row(2), row(3), 4, /*high=*/false);
  e.Zip(spare[2], row(2), row(3), 4, /*high=*/true);
  e.Zip(row(0), row(0), row(1), 4, /*high=*/true);
  const std::array<Vec, 4> columns = {row(1), spare[0], spare[1], row(0)};
  e.Zip(columns[0], spare[0], spare[1], 8, /*high=*/false);
  e.Zip(columns[1], spare[0], spare[1], 8, /*high=*/true);
  e.Zip(columns[2], row(0), spare[2], 8, /*high=*/false);
  e.Zip(columns[3], row(0), spare[2], 8, /*high=*/true);
  for (int col = 0; col < d.count; ++col) {
    e.Store(d.address, columns[col % 4], col / 4 * kSliceBytes, 4 * rows);
    e.Add(d.address.base, *d.stride);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

}  // namespace

void EmitEpilogue(Emitter& e, const TileKey& key, const Accumulators& acc, TilePlace place) {
  bool on_float = key.kernel_family().yields_floats();
  int next_matrix = 1;
  for (int i = 0; i < key.epilogue.step_count; ++i) {
    const EpilogueKey::Step& step = key.epilogue.steps[i];
    std::vector<OperandRegister> operands;
    operands.reserve(step.operands);
    for (int j = 0; j < step.operands; ++j) operands.emplace_back(e, key, next_matrix++, place);
    EmitStep(e, acc, step.op, on_float, operands);
    on_float = YieldsFloat(step.op, on_float);
  }
  MatrixCursor output(e, key, 0, place);
  const MatrixShape& shape = output.shape();
  const bool column_major = shape.rows == Spacing::kAdjacent &&
                            shape.columns == Spacing::kStrided && BytesOf(shape.dtype) == 4 &&
                            !key.gathered && e.free_vecs() >= 4;
  for (int row = 0, rows = 1; row < acc.rows(); row += rows) {
    if (column_major) rows = std::min(4, acc.rows() - row);
    for (int vector = 0; vector < acc.vectors(); ++vector) {
      const Elements d = output.At(row, vector, acc.ColumnsIn(vector));
      if (rows > 1)
        StoreRowsTogether(e, acc, row, rows, vector, d);
      else
        StoreLanes(e, d, acc(row, vector));
    }
  }
}

void EmitEpiloguePrefetch(Emitter& e, const TileKey& key, TilePlace place) {
  for (int index = key.epilogue.matrix_count - 1; index >= 0; --index) {
    const MatrixShape& shape = key.epilogue.matrices[index];
    if (!shape.rows_differ() || shape.columns != Spacing::kAdjacent) continue;
    MatrixCursor cursor(e, key, index, place);
    for (int row = 0; row < key.rows; ++row) {
      const Address start = cursor.At(row, 0, key.cols).address;
      for (int64_t byte = 0; byte < key.cols * BytesOf(shape.dtype); byte += kCacheLineBytes)
        e.Prefetch(start + byte, std::nullopt);
    }
  }
}

}  // namespace kiln
