#ifndef KILN_CORE_PLATFORM_FP_MODE_H_
#define KILN_CORE_PLATFORM_FP_MODE_H_

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace kiln {

// While it lives, this thread rounds to nearest, traps on no floating-point exception, and flushes
// denormal inputs and results to zero if and only if asked. The thread's mode and status flags are
// then put back. Only x86-64 and AArch64 can flush; elsewhere the request has no effect.
//
// Compilers do not order arithmetic on registers against a change of mode, so the guarded work must
// read its inputs from memory and write its results there, as a call to a kernel does.
class FpModeGuard {
 public:
  explicit FpModeGuard(bool flush_denormals);
  FpModeGuard(const FpModeGuard&) = delete;
  FpModeGuard& operator=(const FpModeGuard&) = delete;
  ~FpModeGuard();

 private:
  // Changing these registers can drain the pipeline, so each is changed only when it must be.
#if defined(__x86_64__)
  static uint32_t ReadMxcsr() {
    uint32_t value = 0;
    asm volatile("stmxcsr %0" : "=m"(value) : : "memory");
    return value;
  }
  static void WriteMxcsr(uint32_t value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }

  uint32_t saved_mxcsr_ = ReadMxcsr();
#elif defined(__aarch64__)
  static uint64_t ReadFpcr() {
    uint64_t value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value) : : "memory");
    return value;
  }
  static uint64_t ReadFpsr() {
    uint64_t value = 0;
    asm volatile("mrs %0, fpsr" : "=r"(value) : : "memory");
    return value;
  }
  static void WriteFpcr(uint64_t value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
  static void WriteFpsr(uint64_t value) { asm volatile("msr fpsr, %0" : : "r"(value) : "memory"); }

  uint64_t saved_fpcr_ = ReadFpcr();
  uint64_t saved_fpsr_ = ReadFpsr();
#else
  std::fenv_t saved_environment_;
#endif
};

#if defined(__x86_64__)

inline FpModeGuard::FpModeGuard(bool flush_denormals) {
  constexpr uint32_t kStatusFlags = 0x003F;
  constexpr uint32_t kMaskAllExceptions = 0x1F80;
  constexpr uint32_t kFlushInputsAndResults = 0x8040;
  const uint32_t wanted = (saved_mxcsr_ & kStatusFlags) | kMaskAllExceptions |
                          (flush_denormals ? kFlushInputsAndResults : 0);
  if (wanted != saved_mxcsr_) WriteMxcsr(wanted);
}

// Reading the register again would cost more than writing what it already holds.
inline FpModeGuard::~FpModeGuard() { WriteMxcsr(saved_mxcsr_); }

#elif defined(__aarch64__)

inline FpModeGuard::FpModeGuard(bool flush_denormals) {
  constexpr uint64_t kFlushInputsAndResults = uint64_t{1} << 24;
  const uint64_t wanted = flush_denormals ? kFlushInputsAndResults : 0;
  if (wanted != saved_fpcr_) WriteFpcr(wanted);
}

inline FpModeGuard::~FpModeGuard() {
  if (ReadFpcr() != saved_fpcr_) WriteFpcr(saved_fpcr_);
  if (ReadFpsr() != saved_fpsr_) WriteFpsr(saved_fpsr_);
}

#else

inline FpModeGuard::FpModeGuard(bool /*flush_denormals*/) {
  std::fegetenv(&saved_environment_);
  std::fesetenv(FE_DFL_ENV);
}

inline FpModeGuard::~FpModeGuard() { std::fesetenv(&saved_environment_); }

#endif

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_FP_MODE_H_
