#ifndef KILN_JIT_TILE_TILE_FRAME_H_
#define KILN_JIT_TILE_TILE_FRAME_H_

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// A tile's accumulators: for each row, its columns in vectors of 32-bit lanes.
class Accumulators {
 public:
  Accumulators(Emitter& e, int rows, int cols)
      : rows_(rows),
        cols_(cols),
        lanes_(e.lanes()),
        vectors_(static_cast<int>(CeilDiv(cols, lanes_))),
        vecs_(e.TakeVecs(rows * vectors_, /*highest=*/true)) {}
  // A tile one vector wide, in registers that are taken already.
  Accumulators(const Emitter& e, std::vector<ScopedVec> rows, int cols)
      : rows_(static_cast<int>(rows.size())),
        cols_(cols),
        lanes_(e.lanes()),
        vectors_(1),
        vecs_(std::move(rows)) {}

  int rows() const { return rows_; }
  int vectors() const { return vectors_; }
  // How many of a vector's lanes are real columns.
  int ColumnsIn(int vector) const { return std::min(lanes_, cols_ - vector * lanes_); }
  Vec operator()(int row, int vector) const { return vecs_[row * vectors_ + vector]; }

 private:
  int rows_;
  int cols_;
  int lanes_;
  int vectors_;
  std::vector<ScopedVec> vecs_;
};

// Vectors that outlast a block of depth: in registers if there is room, and else on the stack.
class RunningValues {
 public:
  RunningValues(Emitter& e, int count, bool in_registers);
  // The accumulators themselves, row by row.
  RunningValues(Emitter& e, const Accumulators& acc);

  VecSource operator[](int index) const {
    return registers_.empty() ? VecSource(locals_[index]) : VecSource(registers_[index]);
  }
  // Where to compute a new value: in its own register, or else in `spare`.
  Vec Target(int index, Vec spare) const { return registers_.empty() ? spare : registers_[index]; }
  void Set(int index, Vec value) const;

 private:
  Emitter& e_;
  std::vector<ScopedVec> taken_;
  std::vector<Vec> registers_;
  std::vector<Address> locals_;
};

// The pointers that walk one operand's lines (rows of A, panels of B) through the depth loop. A
// distance that the key bakes becomes an offset; one that it leaves open costs a register for each
// line, or an addition for each step.
class DepthCursor {
 public:
  struct Distance {
    int baked;
    Address argument;
  };

  DepthCursor(Emitter& e, int lines, Distance line, Distance step);

  // The register of a line that has its own. Line 0 always has.
  Gp pointer(int line) const { return pointers_[line]; }
  // Points the other lines at where they lie from line 0.
  void SpreadFromFirst();

  Address At(int line, int step) const;
  // The same for any step of this turn, before the first AfterStep. It may use `scratch`.
  Address Ahead(int line, int step, Gp scratch);
  int baked_step_bytes() const { return step_.baked; }
  void AfterStep();
  void Advance(int64_t bytes);
  // Makes At() count from this many bytes past the pointers. It emits nothing.
  void SetOrigin(int bytes) { origin_ = bytes; }

 private:
  Emitter& e_;
  Distance line_;
  Distance step_;
  int origin_ = 0;
  std::vector<ScopedGp> pointers_;
};

// What a dot recipe works with.
class TileFrame {
 public:
  TileFrame(Emitter& emitter, const TileKey& tile_key, const Accumulators& accumulators,
            Gp decoded);

  // Loads the part of B that belongs to one vector of columns, as the family's instructions take
  // it. A family with two decoded parts gets the one vector that they are made from.
  void LoadB(Vec d, int vector, int step);
  // The same, from where B is stored, whatever the key says of decoding.
  void LoadStoredB(Vec d, int vector, int step);
  // Puts in d a vector that is made from B alone: by `decode`, or from where the strip's decoder
  // left it. `index` is its row, within this turn or block, of TileArgs::decoded.
  void Decode(Vec d, int vector, int index, absl::FunctionRef<void()> decode);
  Address DecodedAt(int vector, int index) const;
  bool decodes() const { return key.decoding != TileKey::Decoding::kFromScratch; }
  // How many registers a recipe should leave free for LoadB, if it can.
  int SpareVecs() const;
  void AfterTurn(int steps);

  // Where a vector's columns start in a field that is `at` bytes from B's pointers and has `bytes`
  // bytes a column.
  Address FieldOfB(int vector, int at, int bytes) const;

  // For block-quantised weights. B's pointers move by a turn's blocks, and past a header only when
  // a span ends, so QuantLayout's positions for a span's first turn serve for every turn.

  // Makes steps count from this block of the turn.
  void BeginBlock(int block);
  int block() const { return block_; }
  // Whether the strip's decoder multiplies levels by their block's scale, since a byte holds that.
  bool ScalesLevels() const;
  // Whether LoadB gives a codebook's signed values, so that a dot product needs no start. One row
  // on AVX2 multiplies those faster than it widens them.
  bool CentresCodebook() const;
  // Keep the constants that LoadB needs most in registers, as far as there are some to spare.
  void HoldCodeConstants();
  void ReleaseCodeConstants();

  // These load a vector of a field: a float as f32, and an integer as i32. `span_at` leads from B's
  // pointers to the start of the span. An offset is always f32.
  void LoadSpanScale(Vec d, int vector, int span_at);
  void LoadSpanOffset(Vec d, int vector, int span_at);
  void LoadBlockScale(Vec d, int vector, int span_at, int block);
  void LoadBlockMinimum(Vec d, int vector, int span_at, int block);

  Emitter& e;
  const TileKey& key;
  const Accumulators& acc;
  DepthCursor a;
  DepthCursor b;
  bool starts_from_products = false;  // Step 0 sets the accumulators, instead of adding to them.

 private:
  void LoadCodes(Vec d, int vector, int step);
  // The mask of a whole code, or for 8-bit ones their bias. Zero if there is no need for either.
  uint32_t CodeConstant() const;
  ScopedVec LoadCodebook();
  void LoadField(Vec d, int vector, int at, DType type);

  Gp decoded_;
  int block_ = 0;
  std::optional<ScopedVec> code_constant_;
  std::optional<ScopedVec> codebook_;
};

}  // namespace kiln

#endif  // KILN_JIT_TILE_TILE_FRAME_H_
