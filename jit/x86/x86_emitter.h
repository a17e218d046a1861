#ifndef KILN_JIT_X86_X86_EMITTER_H_
#define KILN_JIT_X86_X86_EMITTER_H_

#include <asmjit/x86.h>

#include <array>
#include <optional>
#include <vector>

#include "kiln/jit/emit/asmjit_emitter.h"

namespace kiln {

// The operand of ldtilecfg: a palette, then each register's bytes per row and rows.
struct TileShapes {
  void Set(const asmjit::x86::Tmm& tile, int rows, int row_bytes) {
    bytes[16 + 2 * tile.id()] = static_cast<uint8_t>(row_bytes);
    bytes[48 + tile.id()] = static_cast<uint8_t>(rows);
  }

  std::array<uint8_t, 64> bytes = {1};
};

// AVX2 on sixteen ymm registers, or AVX-512 on thirty-two zmm, under the System V ABI. rax and k7
// are the emitter's own scratch.
class X86Emitter final : public AsmjitEmitter {
 public:
  X86Emitter(bool avx512, bool with_listing);

  void Jump(Label label) override;
  void JumpIfBits(Gp value, int mask, bool any_set, Label label) override;
  void SubtractAndJump(Gp value, int amount, bool negative, Label label) override;

  void Set(Gp d, int64_t value) override;
  void Set(Gp d, Gp source) override;
  void Load(Gp d, Address source) override;
  void Store(Address d, Gp source) override;
  void Add(Gp d, int64_t value) override;
  void Add(Gp d, Gp source) override;
  void Add(Gp d, Address source) override;
  void Multiply(Gp d, Address source) override;
  void AddWord(Address d, Address source) override;

  void Prefetch(Address address, std::optional<Gp> offset) override;
  void Load(Vec d, Address source, int bytes) override;
  void Store(Address d, Vec source, int first, int bytes) override;
  void StoreStreaming(Address d, Vec source) override;
  void LoadPiece(Vec d, int first, Address source, int bytes) override;
  void InsertSlice(Vec d, int slice, VecSource source) override;
  void InsertUpperHalf(Vec d, Address source) override;
  void UnzipSlices(Vec d, Vec a, Vec b, bool odd) override;
  void Broadcast(Vec d, Address word) override;

  void Zero(Vec d) override;
  void Lanewise(LaneOp op, Vec d, Vec a, VecSource b) override;
  void AddElements(Vec d, VecSource b, int element_bytes) override;
  void Widen(Vec d, DType type) override;
  void LoadWidened(Vec d, Address source, DType type) override;
  void Narrow(Vec d, DType type) override;
  void ExtractBits(Vec d, Address source, int shift, uint8_t mask, std::optional<Vec> held,
                   bool merge) override;
  void SumPairs(Vec d, Vec source, DType type) override;
  void Reduce(LaneOp op, Vec d) override;
  void Zip(Vec d, Vec a, Vec b, int unit_bytes, bool high) override;
  void ShuffleBytes(Vec d, VecSource indices) override;
  void LookUpBytes(Vec d, Vec table, Vec indices) override;
  void PermuteLanes(Vec d, VecSource source, absl::Span<const uint8_t> lanes) override;

  void LoadSplats(Vec d, Address source, int words) override;
  void Accumulate(const KernelFamily& family, Vec acc, Vec b, Vec a, int word) override;
  void MultiplyPairs(Vec d, Vec a, Vec b, DType type) override;
  void AddPairProducts(Vec d, Vec a, Vec b) override;
  std::unique_ptr<DotRecipe> NewOwnRecipe(Recipe recipe, TileFrame& frame) override;
  std::unique_ptr<MatrixUnit> NewMatrixUnit() override;
  std::unique_ptr<BlockDots> NewBlockDots(TileFrame& frame) override;

  // For the recipes that are particular to x86.
  asmjit::x86::Assembler& assembler() { return as_; }
  asmjit::x86::Vec Whole(Vec vec) const { return Part(vec, vector_bytes()); }
  // The function's entry loads these, and its exit restores the caller's.
  void ConfigureTiles(const TileShapes& shapes) { tile_configuration_ = NewTable(shapes.bytes); }
  asmjit::Operand OperandOf(const VecSource& source);
  static asmjit::x86::Mem At(Address address) {
    return asmjit::x86::ptr(asmjit::x86::gpq(address.base.id),
                            static_cast<int32_t>(address.offset));
  }
  // The rows of a tile.
  static asmjit::x86::Mem Rows(Address first, Gp stride) {
    asmjit::x86::Mem rows = At(first);
    asmjit_compat::SetIndex(rows, asmjit::x86::gpq(stride.id));
    return rows;
  }

 private:
  // The narrowest register that holds the first `bytes` bytes of `vec`.
  static asmjit::x86::Vec Part(Vec vec, int bytes);

  void EmitExit() override;
  void EmitEntry() override;
  int FrameBytes() const;
  asmjit::x86::Mem CallersTileConfiguration() const;
  void RestoreTileConfiguration();
  // A mask register with its first `count` bits set.
  asmjit::x86::KReg FirstBits(int count);
  void SetFirstBits(const asmjit::x86::KReg& mask, int count);
  void StorePiece(Address d, Vec source, int first, int bytes);
  void Compare(LaneOp op, Vec d, Vec a, VecSource b);
  void MinOrMax(asmjit::InstId instruction, Vec d, Vec a, VecSource b);
  void MultiplyHigh(Vec d, Vec a, VecSource b);

  asmjit::x86::Assembler as_;
  bool avx512_;
  bool streamed_ = false;
  std::optional<VecSource> tile_configuration_;
  std::vector<int> masks_;  // The bit counts of k1, k2, ..., which the entry sets.
};

}  // namespace kiln

#endif  // KILN_JIT_X86_X86_EMITTER_H_
