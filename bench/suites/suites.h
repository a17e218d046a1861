#ifndef KILN_BENCH_SUITES_SUITES_H_
#define KILN_BENCH_SUITES_SUITES_H_

// A case is named SUITE/SHAPE. Given shapes replace the standard ones, where they apply.

#include <vector>

#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/ops/runtime/context.h"

namespace kiln::bench {

inline std::vector<MatMulShape> GivenOr(const std::vector<MatMulShape>& given,
                                        const std::vector<MatMulShape>& standard) {
  return given.empty() ? standard : given;
}

// f32 products, weight packing and first calls.
std::vector<Case> MatMulCases(const Context& context, const std::vector<MatMulShape>& shapes);

// Kiln against itself: what baking k into a kernel gains, and what the portable kernels lose.
std::vector<Case> KernelCases(const Context& context);

// How evenly each kind of work divides among up to 64 shares.
std::vector<Case> ShareCases(const Context& context);

// f32 convolutions.
std::vector<Case> ConvCases(const Context& context);
std::vector<Case> ConvMethodCases(const Context& context);

// Packing 8-bit operands with sums. The shape is LINESxDEPTH.
std::vector<Case> BytePackingCases(const Context& context, const std::vector<MatMulShape>& shapes);

// Exact 8-bit products.
std::vector<Case> Int8Cases(const Context& context, const std::vector<MatMulShape>& shapes);

// The time that an epilogue adds to a product.
std::vector<Case> EpilogueCases(const Context& context, const std::vector<MatMulShape>& shapes);

// Cold half-precision and block-quantised weights.
std::vector<Case> LlmCases(const Context& context, const std::vector<MatMulShape>& shapes);

}  // namespace kiln::bench

#endif  // KILN_BENCH_SUITES_SUITES_H_
