#include "kiln/jit/emit/asmjit_emitter.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <string>

#include "absl/strings/str_cat.h"

namespace kiln {

void AsmjitEmitter::Start(asmjit::Arch arch, asmjit::BaseAssembler& assembler, bool with_listing) {
  assembler_ = &assembler;
  constexpr asmjit::Error kOk{};
  // These two fail only for lack of memory, and tell no error handler.
  if (code_.init(asmjit::Environment(arch)) != kOk) throw std::bad_alloc();
  asmjit_compat::SetErrorHandler(code_, &error_);
  if (with_listing) asmjit_compat::SetLogger(code_, &logger_);
  if (code_.attach(assembler_) != kOk) throw std::bad_alloc();
  asmjit_compat::AddEncodingOptions(assembler, asmjit::EncodingOptions::kOptimizedAlign);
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
  if (asmjit_compat::HasUnboundLabel(code_)) Fail("a label was never bound");
  // Running out of registers causes other errors, so it is the one to report.
  const std::string error =
      vecs().exhausted() || gps().exhausted() ? "out of registers" : error_.message();
  if (!error.empty()) return absl::InternalError(absl::StrCat("Generating code failed: ", error));
  const asmjit::CodeBuffer& buffer = asmjit_compat::Text(code_);
  code.bytes.assign(buffer.begin(), buffer.end());
  code.listing.assign(logger_.data(), logger_.content().size());
  return code;
}

}  // namespace kiln
