#ifndef KILN_JIT_EMIT_ASMJIT_EMITTER_H_
#define KILN_JIT_EMIT_ASMJIT_EMITTER_H_

#include <asmjit/core.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "kiln/jit/emit/asmjit_compat.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// What both back ends do with asmjit: labels, constants, errors and the finished bytes.
//
// A function is laid out as body, exit, entry, constants. The entry is written last, when it is
// known what must be saved and set up, and jumps back to the body.
class AsmjitEmitter : public Emitter {
 public:
  absl::StatusOr<Code> Finish() final;
  VecSource NewTable(absl::Span<const uint8_t> vector) final;
  Label NewLabel() final { return {asmjit_compat::NewLabel(*assembler_).id()}; }
  void Bind(Label label) final { assembler_->bind(asmjit::Label(label.id)); }
  void BindLoop(Label label) final;
  void InsertUpperHalf(Vec /*d*/, Address /*source*/) override {
    Fail("the vectors are too short");
  }
  void UnzipSlices(Vec /*d*/, Vec /*a*/, Vec /*b*/, bool /*odd*/) override {
    Fail("the vectors are too short");
  }
  void MultiplyPairs(Vec /*d*/, Vec /*a*/, Vec /*b*/, DType /*type*/) override {
    Fail("the ISA has no such instruction");
  }
  void AddPairProducts(Vec /*d*/, Vec /*a*/, Vec /*b*/) override {
    Fail("the ISA has no such instruction");
  }

 protected:
  using Emitter::Emitter;

  void Start(asmjit::Arch arch, asmjit::BaseAssembler& assembler, bool with_listing);
  // Where a splat or a table lies.
  asmjit::Label LabelOf(const VecSource& constant);
  // Makes Finish return an error.
  void Fail(const char* reason) { error_.Note(reason); }

 private:
  using VectorBytes = std::array<uint8_t, 64>;

  virtual void EmitExit() = 0;
  virtual void EmitEntry() = 0;

  asmjit_compat::FirstError error_;
  asmjit::StringLogger logger_;
  asmjit::CodeHolder code_;
  asmjit::BaseAssembler* assembler_ = nullptr;
  Label body_;
  std::vector<std::pair<VectorBytes, Label>> constants_;
};

}  // namespace kiln

#endif  // KILN_JIT_EMIT_ASMJIT_EMITTER_H_
