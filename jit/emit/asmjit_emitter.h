#ifndef KILN_JIT_EMIT_ASMJIT_EMITTER_H_
#define KILN_JIT_EMIT_ASMJIT_EMITTER_H_

#include <asmjit/core.h>

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "kiln/jit/emit/emitter.h"

namespace kiln {

// What both back ends do with asmjit: labels, constants, errors and the finished bytes.
//
// A function is laid out as body, exit, entry, constants. The entry is written last, when it is
// known what must be saved and set up, and jumps back to the body.
class AsmjitEmitter : public Emitter, private asmjit::ErrorHandler {
 public:
  absl::StatusOr<Code> Finish() final;
  VecSource NewTable(absl::Span<const uint8_t> vector) final;
  Label NewLabel() final { return {assembler_->newLabel().id()}; }
  void Bind(Label label) final { assembler_->bind(asmjit::Label(label.id)); }
  void BindLoop(Label label) final;
  void MultiplyPairs(Vec /*d*/, Vec /*a*/, Vec /*b*/, DType /*type*/) override {
    assembler_->reportError(asmjit::kErrorInvalidInstruction);
  }
  void AddPairProducts(Vec /*d*/, Vec /*a*/, Vec /*b*/) override {
    assembler_->reportError(asmjit::kErrorInvalidInstruction);
  }

 protected:
  using Emitter::Emitter;

  void Start(asmjit::Arch arch, asmjit::BaseAssembler& assembler, bool with_listing);
  // Where a splat or a table lies.
  asmjit::Label LabelOf(const VecSource& constant);

 private:
  using VectorBytes = std::array<uint8_t, 64>;

  virtual void EmitExit() = 0;
  virtual void EmitEntry() = 0;
  void handleError(asmjit::Error error, const char* message, asmjit::BaseEmitter* origin) final;

  asmjit::StringLogger logger_;
  asmjit::CodeHolder code_;
  asmjit::BaseAssembler* assembler_ = nullptr;
  Label body_;
  std::vector<std::pair<VectorBytes, Label>> constants_;
  std::string error_;
};

}  // namespace kiln

#endif  // KILN_JIT_EMIT_ASMJIT_EMITTER_H_
