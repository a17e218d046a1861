#include "kiln/jit/emit/asmjit_emitter.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "absl/strings/str_cat.h"

namespace kiln {

void AsmjitEmitter::Start(asmjit::Arch arch, asmjit::BaseAssembler& assembler, bool with_listing) {
  assembler_ = &assembler;
  // These two fail only for lack of memory, and tell no error handler.
  if (code_.init(asmjit::Environment(arch)) != asmjit::kErrorOk) throw std::bad_alloc();
  code_.setErrorHandler(this);
  if (with_listing) code_.setLogger(&logger_);
  if (code_.attach(assembler_) != asmjit::kErrorOk) throw std::bad_alloc();
  assembler_->addEncodingOptions(asmjit::EncodingOptions::kOptimizedAlign);
  body_ = NewLabel();
  Bind(body_);
}

void AsmjitEmitter::BindLoop(Label label) {
  assembler_->align(asmjit::AlignMode::kCode, 32);
  Bind(label);
}

VecSource AsmjitEmitter::NewTable(absl::Span<const uint8_t> vector) {
  VectorBytes bytes{};
  std::ranges::copy(vector, bytes.begin());
  for (const auto& [known, label] : constants_) {
    if (known == bytes) return VecSource::Table(label);
  }
  return VecSource::Table(constants_.emplace_back(bytes, NewLabel()).second);
}

asmjit::Label AsmjitEmitter::LabelOf(const VecSource& constant) {
  if (constant.kind == VecSource::Kind::kTable) return asmjit::Label(constant.bits);
  VectorBytes bytes;
  for (size_t i = 0; i < bytes.size(); i += 4) std::memcpy(&bytes[i], &constant.bits, 4);
  return asmjit::Label(NewTable(bytes).bits);
}

absl::StatusOr<Code> AsmjitEmitter::Finish() {
  EmitExit();
  Code code = {.entry = static_cast<int64_t>(assembler_->offset())};
  if (code_.logger() != nullptr) assembler_->comment("// entry");
  EmitEntry();
  Jump(body_);
  if (!constants_.empty()) assembler_->align(asmjit::AlignMode::kData, vector_bytes());
  for (const auto& [bytes, label] : constants_) {
    Bind(label);
    assembler_->embed(bytes.data(), vector_bytes());
  }
  if (vecs().exhausted() || gps().exhausted()) error_ = "out of registers";
  if (error_.empty() && code_.hasUnresolvedLinks()) error_ = "a label was never bound";
  if (!error_.empty()) return absl::InternalError(absl::StrCat("Generating code failed: ", error_));
  const asmjit::CodeBuffer& buffer = code_.textSection()->buffer();
  code.bytes.assign(buffer.begin(), buffer.end());
  code.listing.assign(logger_.data(), logger_.dataSize());
  return code;
}

void AsmjitEmitter::handleError(asmjit::Error /*error*/, const char* message,
                                asmjit::BaseEmitter* /*origin*/) {
  if (error_.empty()) error_ = message;
}

}  // namespace kiln
