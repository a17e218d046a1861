#ifndef KILN_CORE_KERNEL_PRODUCT_KIND_H_
#define KILN_CORE_KERNEL_PRODUCT_KIND_H_

#include <array>
#include <cstdint>

namespace kiln {

// What a product computes. Every kernel family of one kind gives the same bits, except kFastBF16's.
// A kind has a row in kKindTraits, for the loop nest and the kernels, and a policy in ops/planner.
enum class ProductKind : uint8_t {
  kF32,
  kInt8,
  // Block-quantised weights, with A quantised to match.
  kNarrowBlocks,  // The products of a block can be summed in 16 bits.
  kByteBlocks,    // They cannot.
  kFastBF16,      // Native bf16 dot products, for fast_math.
};

// Floating-point sums restart from zero every this many depths.
inline constexpr int kRunDepth = 256;

// What fixes a kind's bits, however the depth is blocked.
enum class SumOrder : uint8_t {
  kRuns,      // One chain for each run of kRunDepth, and then one over the runs' sums.
  kOneChain,  // One chain over the spans of the weights, which a depth block suspends and resumes.
  kFree,      // Nothing: the sums are exact, or promise no order.
};

struct KindTraits {
  SumOrder order;
  bool yields_floats = true;   // The epilogue starts from an f32, not an i32.
  bool quantized = false;      // The RHS is block-quantised, and the LHS is QuantizedRows.
  bool row_col_terms = false;  // The epilogue uses sums or scales that packing produces.
};

// In the order of the enumeration.
inline constexpr auto kKindTraits = std::to_array<KindTraits>({
    {.order = SumOrder::kRuns},
    {.order = SumOrder::kFree, .yields_floats = false, .row_col_terms = true},
    {.order = SumOrder::kOneChain, .quantized = true},
    {.order = SumOrder::kOneChain, .quantized = true},
    {.order = SumOrder::kFree},
});

constexpr const KindTraits& TraitsOf(ProductKind kind) {
  return kKindTraits[static_cast<size_t>(kind)];
}

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_PRODUCT_KIND_H_
