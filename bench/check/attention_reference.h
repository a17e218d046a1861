#ifndef KILN_BENCH_CHECK_ATTENTION_REFERENCE_H_
#define KILN_BENCH_CHECK_ATTENTION_REFERENCE_H_

#include "kiln/ops/attention/attention.h"

namespace kiln {

// The definition of Attention's result, in plain scalar code that shares nothing with the kernels
// but the formula of tanh. It checks nothing.
void ReferenceAttention(const AttentionInputs& inputs, const MutableView& output,
                        const AttentionOptions& options = {});

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_ATTENTION_REFERENCE_H_
