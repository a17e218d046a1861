#ifndef KILN_CORE_PORTABLE_SOFTMAX_H_
#define KILN_CORE_PORTABLE_SOFTMAX_H_

#include "kiln/core/kernel/softmax_abi.h"

namespace kiln {

// Does what the generated kernel of that key does.
SoftmaxFunction PortableSoftmax(SoftmaxKey key);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_SOFTMAX_H_
