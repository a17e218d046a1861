// Debian's asmjit is a static library that is not position-independent, though all it needs from
// outside by a fixed address is `stderr`. A shared object is linked with --wrap=stderr, which sends
// it to this copy. A program never links this file.

#include <cstdio>

extern "C" {
extern std::FILE* __real_stderr;
std::FILE* __wrap_stderr = __real_stderr;
}
