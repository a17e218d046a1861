#ifndef KILN_CORE_FORMAT_WEIGHT_FORMAT_H_
#define KILN_CORE_FORMAT_WEIGHT_FORMAT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// How packed weights hold their values. Stored files carry these numbers, so new types go last.
enum class WeightType : uint8_t {
  kAuto,  // When packing: the source's own float type, kInt8 for at most 8 bits, and else kF32.
  kF32,
  kF16,
  kBF16,
  kInt8,
  // ggml's block formats.
  kQ4_0,
  kQ8_0,
  kQ4_K,
  kQ6_K,
  // ONNX Runtime's MatMulNBits.
  kNBits4,
  kNBits8,
  // More of ggml's.
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2_K,
  kQ3_K,
  kQ5_K,
  kIQ4_NL,
  kIQ4_XS,
  kMXFP4,
  kTQ2_0,
  // MatMulNBits again.
  kNBits2,
};

enum class ZeroPoints : uint8_t {
  kNone,     // Every block's is 2^(bits - 1).
  kInteger,  // Of as many bits as the codes.
  kFloat,    // Of the scales' type.
};

// With N and K, this says all there is to know about the bytes of packed weights.
struct WeightFormat {
  WeightType type = WeightType::kAuto;
  // For kInt8, the type of the values, which packing takes from its source. For MatMulNBits, that
  // of the scales: f32, f16 or bf16.
  DType dtype = DType::kF32;
  // These two are for MatMulNBits.
  ZeroPoints zero_points = ZeroPoints::kNone;
  int block_size = 32;  // 16, 32, 64, 128, 256 or 512.

  // Whether this format, which must not be kAuto, can hold K x N weights.
  KILN_API absl::Status Validate(int64_t n, int64_t k) const;
  // Such as "q4_0" or "nbits4 (blocks of 64, f16 scales, integer zero points)".
  KILN_API std::string ToString() const;

  friend bool operator==(const WeightFormat&, const WeightFormat&) = default;
};

// Such as "f32", "q4_k" or "nbits4". Parsing ignores case.
KILN_API const char* WeightTypeName(WeightType type);
KILN_API absl::StatusOr<WeightType> ParseWeightType(absl::string_view name);

// Every type that this library has, but kAuto.
KILN_API absl::Span<const WeightType> WeightTypes();

// How ggml and GGUF files hold a type: a row is a run of blocks. A block of floats is one weight,
// and PackWeights takes those; PackBlocks takes the others.
struct GgmlType {
  int id;  // In enum ggml_type.
  int block_weights;
  int block_bytes;
};
// Each is empty for a type that the other side lacks.
KILN_API std::optional<GgmlType> GgmlTypeOf(WeightType type);
KILN_API std::optional<WeightType> WeightTypeOfGgml(int id);

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_WEIGHT_FORMAT_H_
