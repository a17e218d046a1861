#ifndef KILN_JIT_ARM_ARM_EMITTER_H_
#define KILN_JIT_ARM_ARM_EMITTER_H_

#include <asmjit/arm/a64assembler.h>
#include <asmjit/core.h>

#include <optional>

#include "kiln/jit/emit/asmjit_emitter.h"

namespace kiln {

// NEON under the AArch64 procedure call standard. x16 and x17 are the emitter's own scratch.
class ArmEmitter final : public AsmjitEmitter {
 public:
  explicit ArmEmitter(bool with_listing);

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
  void Broadcast(Vec d, Address word) override;

  void Zero(Vec d) override;
  void Lanewise(LaneOp op, Vec d, Vec a, VecSource b) override;
  void AddElements(Vec d, VecSource b, int element_bytes) override;
  void Widen(Vec d, DType type) override;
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
  std::unique_ptr<DotRecipe> NewOwnRecipe(Recipe recipe, TileFrame& frame) override;
  std::unique_ptr<BlockDots> NewBlockDots(TileFrame& frame) override;

  // For the recipes that are particular to Arm.
  asmjit::a64::Assembler& assembler() { return as_; }
  static asmjit::a64::Vec V(Vec vec) { return asmjit::a64::v(vec.id); }
  // The address in a register, for instructions that take no offset.
  asmjit::a64::Mem Bare(Address address);

 private:
  void EmitExit() override;
  void EmitEntry() override;
  // Saves or restores the callee-saved registers that were used.
  void TransferSaved(bool save);
  void AddOffset(const asmjit::a64::Gp& d, const asmjit::a64::Gp& base, int64_t offset);
  // An operand for an access of `bytes` bytes, going through scratch if the offset has no encoding.
  asmjit::a64::Mem At(Address address, int bytes);
  // The source's own register, or one that it is loaded into and that lives in `holder`.
  Vec InRegister(const VecSource& source, std::optional<ScopedVec>& holder);
  void Shift(LaneOp op, Vec d, Vec a, VecSource count);

  asmjit::a64::Assembler as_;
};

}  // namespace kiln

#endif  // KILN_JIT_ARM_ARM_EMITTER_H_
