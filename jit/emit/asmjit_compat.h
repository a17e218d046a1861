// The calls whose names differ between Debian's asmjit and the current one, which uses snake_case.
// The rest of Kiln uses only what both spell alike.

#ifndef KILN_JIT_EMIT_ASMJIT_COMPAT_H_
#define KILN_JIT_EMIT_ASMJIT_COMPAT_H_

#include <asmjit/core.h>

#include <cstdint>
#include <string>

#if ASMJIT_LIBRARY_VERSION >= 0x011200  // 1.18
#define KILN_ASMJIT_NAME(current, old) current
#else
#define KILN_ASMJIT_NAME(current, old) old
#endif

namespace kiln::asmjit_compat {

// Keeps the first error that it is told of.
class FirstError : public asmjit::ErrorHandler {
 public:
  void Note(const char* message) {
    if (message_.empty()) message_ = message;
  }
  const std::string& message() const { return message_; }

 private:
  void KILN_ASMJIT_NAME(handle_error, handleError)(asmjit::Error /*error*/, const char* message,
                                                   asmjit::BaseEmitter* /*origin*/) override {
    Note(message);
  }

  std::string message_;
};

inline void SetErrorHandler(asmjit::CodeHolder& code, asmjit::ErrorHandler* handler) {
  code.KILN_ASMJIT_NAME(set_error_handler, setErrorHandler)(handler);
}

inline void SetLogger(asmjit::CodeHolder& code, asmjit::Logger* logger) {
  code.KILN_ASMJIT_NAME(set_logger, setLogger)(logger);
}

inline bool HasUnboundLabel(const asmjit::CodeHolder& code) {
  return code.KILN_ASMJIT_NAME(has_unresolved_fixups, hasUnresolvedLinks)();
}

inline const asmjit::CodeBuffer& Text(const asmjit::CodeHolder& code) {
  return code.KILN_ASMJIT_NAME(text_section, textSection)()->buffer();
}

inline void AddEncodingOptions(asmjit::BaseEmitter& emitter, asmjit::EncodingOptions options) {
  emitter.KILN_ASMJIT_NAME(add_encoding_options, addEncodingOptions)(options);
}

inline asmjit::Label NewLabel(asmjit::BaseEmitter& emitter) {
  return emitter.KILN_ASMJIT_NAME(new_label, newLabel)();
}

inline uint32_t BaseId(const asmjit::BaseMem& memory) {
  return memory.KILN_ASMJIT_NAME(base_id, baseId)();
}

inline void SetIndex(asmjit::BaseMem& memory,
                     const asmjit::KILN_ASMJIT_NAME(Reg, BaseReg) & index) {
  memory.KILN_ASMJIT_NAME(set_index, setIndex)(index);
}

}  // namespace kiln::asmjit_compat

#undef KILN_ASMJIT_NAME

#endif  // KILN_JIT_EMIT_ASMJIT_COMPAT_H_
