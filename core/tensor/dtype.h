#ifndef KILN_CORE_TENSOR_DTYPE_H_
#define KILN_CORE_TENSOR_DTYPE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace kiln {

// The type of a tensor's elements. Stored files carry these numbers, so new types go last.
enum class DType : uint8_t {
  kF32,
  kF16,
  kBF16,
  kI32,
  kI16,
  kU16,
  kI8,
  kU8,
  kI4,
  kU4,
  kI2,
  kU2,
  kI1,
  kU1,
};

// Bit patterns of the two 16-bit float types, so that a pointer can tell its DType.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

namespace internal {

struct DTypeInfo {
  const char* name;
  int bits;
  bool is_float;
  bool is_signed;
};

// Indexed by DType.
inline constexpr std::array<DTypeInfo, 14> kDTypes = {{
    {"f32", 32, true, true},
    {"f16", 16, true, true},
    {"bf16", 16, true, true},
    {"i32", 32, false, true},
    {"i16", 16, false, true},
    {"u16", 16, false, false},
    {"i8", 8, false, true},
    {"u8", 8, false, false},
    {"i4", 4, false, true},
    {"u4", 4, false, false},
    {"i2", 2, false, true},
    {"u2", 2, false, false},
    {"i1", 1, false, true},
    {"u1", 1, false, false},
}};

constexpr const DTypeInfo& InfoOf(DType type) { return kDTypes[static_cast<size_t>(type)]; }

}  // namespace internal

constexpr bool IsKnown(DType type) { return static_cast<size_t>(type) < internal::kDTypes.size(); }
// Such as "f32" or "u4".
constexpr const char* DTypeName(DType type) {
  return IsKnown(type) ? internal::InfoOf(type).name : "unknown";
}

// The rest need a known type.

constexpr int BitsOf(DType type) { return internal::InfoOf(type).bits; }
// Zero for the types narrower than a byte.
constexpr int BytesOf(DType type) { return BitsOf(type) / 8; }
constexpr bool IsFloat(DType type) { return internal::InfoOf(type).is_float; }
constexpr bool IsSigned(DType type) { return internal::InfoOf(type).is_signed; }
constexpr bool IsSubByte(DType type) { return BitsOf(type) < 8; }
constexpr bool FitsInByte(DType type) { return BitsOf(type) <= 8; }

// The range of an integer type.
constexpr int64_t MinOf(DType type) {
  return IsSigned(type) ? -(int64_t{1} << (BitsOf(type) - 1)) : 0;
}
constexpr int64_t MaxOf(DType type) { return MinOf(type) + (int64_t{1} << BitsOf(type)) - 1; }

template <typename T>
constexpr DType DTypeOf() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, float>)
    return DType::kF32;
  else if constexpr (std::is_same_v<U, Float16>)
    return DType::kF16;
  else if constexpr (std::is_same_v<U, BFloat16>)
    return DType::kBF16;
  else if constexpr (std::is_same_v<U, int32_t>)
    return DType::kI32;
  else if constexpr (std::is_same_v<U, int16_t>)
    return DType::kI16;
  else if constexpr (std::is_same_v<U, uint16_t>)
    return DType::kU16;
  else if constexpr (std::is_same_v<U, int8_t>)
    return DType::kI8;
  else {
    static_assert(std::is_same_v<U, uint8_t>, "Kiln has no DType for this element type");
    return DType::kU8;
  }
}

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_DTYPE_H_
