#ifndef KILN_CORE_TENSOR_TENSOR_FORMAT_H_
#define KILN_CORE_TENSOR_TENSOR_FORMAT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// What a device asks of the rows of a 2-D image.
struct ImageDevice {
  enum class Vendor : uint8_t { kOther, kMali };

  int64_t pitch_alignment = 1;  // A power of two: bytes, or pixels on Mali.
  Vendor vendor = Vendor::kOther;

  friend bool operator==(const ImageDevice&, const ImageDevice&) = default;
};

// The rules that a layout's strides obey. An immutable value.
//
//   default        Any strides, for types of whole bytes.
//   Image2DPack4   A 2-D image of four-element pixels. The axes before the align axis make its
//                  height and the others its width. Rows start on the device's pitch alignment.
//   low-bit        Elements of 1, 2 or 4 bits, low bits first. Rows start on a byte.
class TensorFormat {
 public:
  enum class Kind : uint8_t { kDefault = 0, kImage2DPack4 = 1, kLowBit = 2 };
  static constexpr int kPixelElements = 4;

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
  KILN_API static absl::StatusOr<TensorFormat> LowBit(int bits);
  // The align axis is 1 to 255, which is what its serialised byte can hold.
  KILN_API static absl::StatusOr<TensorFormat> Image2DPack4(int align_axis,
                                                            const ImageDevice& device);

  constexpr Kind kind() const { return kind_; }
  constexpr bool is_image() const { return kind_ == Kind::kImage2DPack4; }
  constexpr int bits() const { return bits_; }              // Zero unless low-bit.
  constexpr int align_axis() const { return align_axis_; }  // Zero unless an image.
  constexpr ImageDevice device() const { return {int64_t{1} << log2_pitch_alignment_, vendor_}; }

  // The image format of the same device with another align axis.
  KILN_API absl::StatusOr<TensorFormat> ChangeAxis(int align_axis) const;

  // "default{}", "I2D{align axis,pitch alignment}" or "LOWBITS{bits,8}".
  KILN_API std::string ToString() const;

  // An image's device is not stored: whoever loads it supplies theirs, and recomputes the strides.
  // Loading an image format with no device is an error.
  KILN_API std::vector<uint8_t> Serialize() const;
  KILN_API static absl::StatusOr<TensorFormat> Deserialize(
      absl::Span<const uint8_t> bytes, const std::optional<ImageDevice>& device = std::nullopt);

  friend bool operator==(const TensorFormat&, const TensorFormat&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const TensorFormat& format) {
    return H::combine(std::move(state), format.kind_, format.bits_, format.align_axis_,
                      format.log2_pitch_alignment_, format.vendor_);
  }

 private:
  Kind kind_ = Kind::kDefault;
  uint8_t bits_ = 0;
  uint8_t align_axis_ = 0;
  uint8_t log2_pitch_alignment_ = 0;
  ImageDevice::Vendor vendor_ = ImageDevice::Vendor::kOther;
};

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_TENSOR_FORMAT_H_
