#include "kiln/core/tensor/tensor_format.h"

#include <array>
#include <bit>
#include <cstddef>

#include "absl/status/status.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

constexpr int64_t kMaxPitchAlignment = int64_t{1} << 32;
constexpr size_t kTagBytes = 4;
constexpr std::array<size_t, 3> kPayloadBytes = {0, 1, 2};  // Indexed by Kind.
constexpr uint8_t kLowBitRowAlignmentBits = 8;

}  // namespace

absl::StatusOr<TensorFormat> TensorFormat::LowBit(int bits) {
  if (bits != 1 && bits != 2 && bits != 4) {
    return absl::InvalidArgumentError(
        StringPrintf("A low-bit format has 1, 2 or 4 bits per element, not %d.", bits));
  }
  TensorFormat format;
  format.kind_ = Kind::kLowBit;
  format.bits_ = static_cast<uint8_t>(bits);
  return format;
}

absl::StatusOr<TensorFormat> TensorFormat::Image2DPack4(int align_axis, const ImageDevice& device) {
  if (align_axis < 1 || align_axis > UINT8_MAX) {
    return absl::InvalidArgumentError(StringPrintf(
        "An image's align axis is its number of height axes, from 1 to 255, not %d.", align_axis));
  }
  const auto alignment = static_cast<uint64_t>(device.pitch_alignment);
  if (!std::has_single_bit(alignment) || alignment > kMaxPitchAlignment) {
    return absl::InvalidArgumentError(
        StringPrintf("An image's pitch alignment is a power of two up to 2^32, not %d.",
                     device.pitch_alignment));
  }
  TensorFormat format;
  format.kind_ = Kind::kImage2DPack4;
  format.align_axis_ = static_cast<uint8_t>(align_axis);
  format.log2_pitch_alignment_ = static_cast<uint8_t>(std::countr_zero(alignment));
  format.vendor_ = device.vendor;
  return format;
}

absl::StatusOr<TensorFormat> TensorFormat::ChangeAxis(int align_axis) const {
  if (!is_image()) {
    return absl::InvalidArgumentError(
        StringPrintf("ChangeAxis: %s has no align axis; only an image format does.", ToString()));
  }
  return Image2DPack4(align_axis, device());
}

std::string TensorFormat::ToString() const {
  if (is_image()) return StringPrintf("I2D{%d,%d}", align_axis(), device().pitch_alignment);
  if (kind_ == Kind::kLowBit) return StringPrintf("LOWBITS{%d,8}", bits());
  return "default{}";
}

std::vector<uint8_t> TensorFormat::Serialize() const {
  const auto tag = static_cast<uint8_t>(kind_);
  if (is_image()) return {tag, 0, 0, 0, align_axis_};
  if (kind_ == Kind::kLowBit) return {tag, 0, 0, 0, bits_, kLowBitRowAlignmentBits};
  return {tag, 0, 0, 0};
}

absl::StatusOr<TensorFormat> TensorFormat::Deserialize(absl::Span<const uint8_t> bytes,
                                                       const std::optional<ImageDevice>& device) {
  if (bytes.size() < kTagBytes) {
    return absl::InvalidArgumentError(StringPrintf(
        "A serialised format starts with a 4-byte tag, but there are %d bytes.", bytes.size()));
  }
  uint32_t tag = 0;
  for (size_t i = 0; i < kTagBytes; ++i) tag |= uint32_t{bytes[i]} << (8 * i);
  if (tag >= kPayloadBytes.size()) {
    return absl::InvalidArgumentError(
        StringPrintf("A serialised format has the unknown tag %d; the tags are 0 to 2.", tag));
  }
  const absl::Span<const uint8_t> payload = bytes.subspan(kTagBytes);
  if (payload.size() != kPayloadBytes[tag]) {
    return absl::InvalidArgumentError(
        StringPrintf("A serialised format with tag %d has a payload of %d bytes, not %d.", tag,
                     kPayloadBytes[tag], payload.size()));
  }
  const auto kind = static_cast<Kind>(tag);
  if (kind == Kind::kDefault) return TensorFormat();
  if (kind == Kind::kImage2DPack4) {
    if (!device.has_value()) {
      return absl::FailedPreconditionError(
          "A serialised image format takes its pitch alignment from a device with image support; "
          "pass an ImageDevice.");
    }
    return Image2DPack4(payload[0], *device);
  }
  if (payload[1] != kLowBitRowAlignmentBits) {
    return absl::InvalidArgumentError(
        StringPrintf("A serialised low-bit format aligns its rows to 8 bits, not %d.", payload[1]));
  }
  return LowBit(payload[0]);
}

}  // namespace kiln
