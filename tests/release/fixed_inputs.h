#ifndef KILN_TESTS_RELEASE_FIXED_INPUTS_H_
#define KILN_TESTS_RELEASE_FIXED_INPUTS_H_

// The inputs behind the pinned digests and stored files. They depend on nothing but a name, and
// use only the public interface, so that this folder also compiles against an old release.
// Changing how a value is drawn changes every digest: add, and never edit.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kiln/kiln.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {

// FNV-1a.
inline uint64_t DigestOf(absl::Span<const std::byte> bytes, uint64_t digest = 0xCBF29CE484222325) {
  for (const std::byte byte : bytes) digest = (digest ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return digest;
}

// One of ggml's types, with the positions of the f16 fields in its block.
struct PinnedBlockType {
  WeightType type;
  int block_bytes;
  std::vector<int> f16_fields;
};

inline std::vector<PinnedBlockType> PinnedBlockTypes() {
  return {{WeightType::kQ4_0, 18, {0}},
          {WeightType::kQ8_0, 34, {0}},
          {WeightType::kQ4_K, 144, {0, 2}},
          {WeightType::kQ6_K, 210, {208}}};
}

// Those that came after release 0.1.0, and so are not in its files.
inline std::vector<PinnedBlockType> LaterBlockTypes() {
  return {{WeightType::kQ4_1, 20, {0, 2}}, {WeightType::kQ5_0, 22, {0}},
          {WeightType::kQ5_1, 24, {0, 2}}, {WeightType::kQ2_K, 84, {80, 82}},
          {WeightType::kQ3_K, 110, {108}}, {WeightType::kQ5_K, 176, {0, 2}},
          {WeightType::kIQ4_NL, 18, {0}},  {WeightType::kIQ4_XS, 136, {0}},
          {WeightType::kMXFP4, 17, {}},    {WeightType::kTQ2_0, 66, {64}}};
}

inline std::vector<WeightFormat> LaterNBitsFormats() {
  return {{WeightType::kNBits2, DType::kF32, ZeroPoints::kNone, 16},
          {WeightType::kNBits2, DType::kF16, ZeroPoints::kInteger, 32},
          {WeightType::kNBits2, DType::kBF16, ZeroPoints::kFloat, 128},
          {WeightType::kNBits2, DType::kF32, ZeroPoints::kInteger, 512},
          {WeightType::kNBits4, DType::kF16, ZeroPoints::kInteger, 512},
          {WeightType::kNBits8, DType::kF32, ZeroPoints::kNone, 512}};
}

inline std::vector<WeightFormat> PinnedNBitsFormats() {
  std::vector<WeightFormat> formats;
  for (const WeightType type : {WeightType::kNBits4, WeightType::kNBits8}) {
    int turn = 0;
    for (const int block_size : {16, 32, 64, 128, 256}) {
      for (const ZeroPoints zero : {ZeroPoints::kNone, ZeroPoints::kInteger, ZeroPoints::kFloat}) {
        const std::array scales = {DType::kF32, DType::kF16, DType::kBF16, DType::kF32};
        formats.push_back({type, scales[turn++ % 4], zero, block_size});
      }
    }
  }
  return formats;
}

// Owns the tensors that it draws.
class FixedInputs {
 public:
  explicit FixedInputs(absl::string_view name)
      : state_(DigestOf({reinterpret_cast<const std::byte*>(name.data()), name.size()})) {}

  // Integers take their type's whole range. Floats lie in (-2^exponent, 2^exponent).
  MutableView Draw(DType type, absl::Span<const int64_t> extents, int exponent = 0) {
    int64_t count = 1;
    for (const int64_t extent : extents) count *= extent;
    const MutableView view(Bytes(count * BytesOf(type)).data(), Layout::Strided(type, extents, {}));
    if (!IsFloat(type)) return view;
    std::vector<float> values(count);
    for (float& value : values)
      value = std::ldexp(static_cast<float>(static_cast<int32_t>(Next()) >> 8), exponent - 23);
    EXPECT_THAT(Relayout(ViewNd(values.data(), extents), view), IsOk());
    return view;
  }

  MutableView PositiveFloats(int64_t count, int exponent) {
    const MutableView view = Draw(DType::kF32, {count}, exponent);
    for (float& value : absl::MakeSpan(reinterpret_cast<float*>(view.data()), count))
      value = std::abs(value) + std::ldexp(1.0F, exponent - 4);
    return view;
  }

  MutableView Integers(absl::Span<const int64_t> extents, int32_t least, int32_t most) {
    const MutableView view = Draw(DType::kI32, extents);
    for (int32_t& value :
         absl::MakeSpan(reinterpret_cast<int32_t*>(view.data()), memory_.back().size() / 4))
      value = least + static_cast<int32_t>(Next() % (int64_t{most} - least + 1));
    return view;
  }

  // Any codes, with scales of either sign from 2^-11 to 2^-3.
  PackedWeights Blocks(const Context& context, const PinnedBlockType& row, int64_t n, int64_t k) {
    const absl::Span<std::byte> bytes = Bytes(ValueOf(BlockBytes(row.type, n, k)));
    for (size_t block = 0; block < bytes.size(); block += row.block_bytes) {
      for (const int at : row.f16_fields) {
        const int high = static_cast<int>(bytes[block + at + 1]);
        bytes[block + at + 1] = static_cast<std::byte>((high & 0x9F) + 0x10);
      }
      // Without one, the first byte is an exponent.
      if (row.f16_fields.empty()) bytes[block] = (bytes[block] & std::byte{7}) | std::byte{120};
    }
    return ValueOf(PackBlocks(context, bytes, row.type, n, k));
  }

  PackedWeights NBits(const Context& context, const WeightFormat& format, int64_t n, int64_t k) {
    const NBitsBuffers<int64_t> sizes = ValueOf(NBitsBytes(format, n, k));
    const auto floats = [&](int64_t bytes, int exponent) {
      return absl::MakeSpan(Draw(format.dtype, {bytes / BytesOf(format.dtype)}, exponent).data(),
                            bytes);
    };
    NBitsWeights weights = {format, n, k};
    weights.data.codes = Bytes(sizes.codes);
    weights.data.scales = floats(sizes.scales, -4);
    weights.data.zero_points = format.zero_points == ZeroPoints::kFloat
                                   ? floats(sizes.zero_points, 4)
                                   : Bytes(sizes.zero_points);
    return ValueOf(PackNBits(context, weights));
  }

 private:
  uint32_t Next() {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return state_ >> 32;
  }

  absl::Span<std::byte> Bytes(int64_t count) {
    std::vector<std::byte>& bytes = memory_.emplace_back(count);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(Next() >> 24);
    return absl::MakeSpan(bytes);
  }

  uint64_t state_;
  std::deque<std::vector<std::byte>> memory_;
};

}  // namespace kiln

#endif  // KILN_TESTS_RELEASE_FIXED_INPUTS_H_
