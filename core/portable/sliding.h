#ifndef KILN_CORE_PORTABLE_SLIDING_H_
#define KILN_CORE_PORTABLE_SLIDING_H_

#include "kiln/core/kernel/sliding_abi.h"

namespace kiln {

// Does what the key's generated kernel would do.
void SlidePortably(const SlidingKey& key, const SlidingArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_SLIDING_H_
