#ifndef KILN_CORE_TENSOR_FORMAT_H_
#define KILN_CORE_TENSOR_FORMAT_H_

#include <cstdint>

#include "kiln/core/dtype.h"

namespace kiln {

// The rules that a layout's strides obey. An immutable value.
class TensorFormat {
 public:
  enum class Kind : uint8_t { kDefault = 0, kImage2DPack4 = 1, kLowBit = 2 };

  constexpr TensorFormat() = default;
  // Low-bit for the types narrower than a byte, and default for the others.
  static constexpr TensorFormat For(DType type) {
    TensorFormat format;
    if (IsKnown(type) && IsSubByte(type)) {
      format.kind_ = Kind::kLowBit;
      format.bits_ = static_cast<uint8_t>(BitsOf(type));
    }
    return format;
  }

  constexpr Kind kind() const { return kind_; }
  friend bool operator==(const TensorFormat&, const TensorFormat&) = default;

 private:
  Kind kind_ = Kind::kDefault;
  uint8_t bits_ = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_FORMAT_H_
