#ifndef KILN_CORE_PORTABLE_WINOGRAD_H_
#define KILN_CORE_PORTABLE_WINOGRAD_H_

#include "kiln/core/kernel/winograd_abi.h"

namespace kiln {

// Does what the generated transform does, with the same bits. The key has no epilogue.
void RunPortableWinograd(const WinogradKey& key, const WinogradArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_WINOGRAD_H_
