// Generates the code that quantises rows of A for block-quantised weights. It reads each span (a
// super-block) twice: first for its largest magnitude, which gives the scale, and then a block at a
// time, to round the values and sum their codes. A span of one block stays in registers between the
// two. The sum gives the start and the offset factor that quantizer_abi.h describes.

#include "kiln/jit/pack/quantizer_generator.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <vector>

#include "kiln/jit/emit/element_access.h"

namespace kiln {
namespace {

using enum LaneOp;

constexpr uint32_t kInfinity = 0x7F800000;
constexpr auto k127 = std::bit_cast<uint32_t>(127.0F);

class QuantizerGenerator {
 public:
  QuantizerGenerator(Emitter& e, const QuantizerKey& key)
      : e_(e),
        key_(key),
        layout_(key.layout),
        values_(e.TakeVecs(layout_.block_depth / e.lanes())) {}

  void Emit() {
    const ScopedGp rows_left = e_.TakeGp();
    const ScopedGp source_row = e_.TakeGp();
    const ScopedGp packed_row = e_.TakeGp();
    const Label row = e_.NewLabel();
    e_.Load(rows_left, e_.Argument(offsetof(PackArgs, panels)));
    e_.Load(source_row, e_.Argument(offsetof(PackArgs, source)));
    e_.Load(packed_row, e_.Argument(offsetof(PackArgs, packed)));
    e_.Add(rows_left, int64_t{-1});
    e_.Bind(row);
    e_.Set(source_, source_row);
    e_.Set(block_, packed_row);
    EmitRow();
    e_.Add(source_row, e_.Argument(offsetof(PackArgs, source_panel_bytes)));
    e_.Add(packed_row, e_.Argument(offsetof(PackArgs, packed_panel_bytes)));
    e_.SubtractAndJump(rows_left, 1, /*negative=*/false, row);
  }

 private:
  void EmitRow() {
    const ScopedGp depth_left = e_.TakeGp();
    const Label span = e_.NewLabel();
    const Label tail = e_.NewLabel();
    const int span_depth = layout_.span_depth();
    e_.Load(depth_left, e_.Argument(offsetof(PackArgs, depth)));
    e_.SubtractAndJump(depth_left, span_depth, /*negative=*/true, tail);
    e_.BindLoop(span);
    EmitSpan(span_depth);
    e_.Add(source_, int64_t{span_depth} * BytesOf(key_.source));
    e_.SubtractAndJump(depth_left, span_depth, /*negative=*/false, span);
    e_.Bind(tail);
    if (key_.depth_tail > 0) EmitSpan(key_.depth_tail);
  }

  void EmitSpan(int depth) {
    const ScopedVec scale = e_.TakeVec();
    const ScopedVec multiplier = e_.TakeVec();
    EmitScale(depth, scale, multiplier);
    for (int first = 0; first < layout_.span_depth(); first += layout_.block_depth) {
      if (layout_.span_blocks > 1) LoadBlock(first, depth);
      EmitBlock(scale, multiplier);
      e_.Add(block_, layout_.block_bytes());
    }
  }

  // From depth `first` of a span that has `depth` values, and zeros after them.
  void LoadBlock(int first, int depth) {
    for (const ScopedVec& value : values_) {
      const Address address = {source_, int64_t{first} * BytesOf(key_.source)};
      if (first < depth)
        LoadLanes(e_, value, {key_.source, address, std::min(e_.lanes(), depth - first)}, true);
      else
        e_.Zero(value);
      first += e_.lanes();
    }
  }

  void EmitBlock(Vec scale, Vec multiplier) {
    const ScopedVec sum = e_.TakeVec();
    for (const ScopedVec& value : values_) {
      e_.Lanewise(kMulF32, value, value, multiplier);
      e_.Lanewise(kRoundToI32, value, value, value);
    }
    e_.Store({block_, layout_.scale_at()}, scale, 0, 4);
    e_.Lanewise(kCopy, sum, sum, values_[0]);
    for (size_t i = 1; i < values_.size(); ++i) e_.Lanewise(kAddI32, sum, sum, values_[i]);
    if (layout_.start_factor != 0) EmitStart(sum);
    if (layout_.has_offset_factor) {
      e_.Reduce(kAddI32, sum);
      e_.Lanewise(kToF32, sum, sum, sum);
      e_.Lanewise(kMulF32, sum, sum, scale);
      e_.Lanewise(kXor, sum, sum, VecSource::Splat(0x80000000));
      e_.Store({block_, layout_.offset_factor_at()}, sum, 0, 4);
    }
    for (int i = 0; i < std::ssize(values_); ++i) {
      if (layout_.code_type == DType::kI16)
        e_.ShuffleBytes(values_[i],
                        EachFourLanes({0x03020100, 0x0B0A0908, 0x07060504, 0x0F0E0D0C}));
      if (layout_.code_type == DType::kU8)
        e_.Lanewise(kAddI32, values_[i], values_[i], VecSource::Splat(128));
      const Address address = {block_, int64_t{i} * e_.lanes() * BytesOf(layout_.code_type)};
      StoreLanes(e_, {layout_.code_type, address, e_.lanes()}, values_[i]);
    }
  }

  void EmitScale(int depth, Vec scale, Vec multiplier) {
    const ScopedVec largest = e_.TakeVec();
    e_.Zero(largest);
    for (int first = 0; first < depth; first += layout_.block_depth) {
      LoadBlock(first, depth);
      // Without its sign, a float's bits order as its magnitude does, with NaN above all.
      for (const ScopedVec& value : values_) {
        e_.Lanewise(kAnd, scale, value, VecSource::Splat(INT32_MAX));
        e_.Lanewise(kMaxI32, largest, largest, scale);
      }
    }
    e_.Reduce(kMaxI32, largest);
    e_.Lanewise(kCopy, multiplier, multiplier, VecSource::Splat(k127));
    e_.Lanewise(kDivF32, multiplier, multiplier, largest);
    // A span that is zero, or nearly, becomes zeros.
    e_.Lanewise(kCopy, scale, scale, VecSource::Splat(kInfinity));
    e_.Lanewise(kGreaterI32, scale, scale, multiplier);
    e_.Lanewise(kAnd, multiplier, multiplier, scale);
    // One that is not finite gets a scale of NaN, and then its codes do not matter.
    e_.Lanewise(kDivF32, scale, largest, VecSource::Splat(k127));
    e_.Lanewise(kSubF32, largest, largest, largest);
    e_.Lanewise(kAddF32, scale, scale, largest);
  }

  // Lane i of `sum` holds the codes whose depth is i modulo the lanes.
  void EmitStart(Vec sum) {
    const ScopedVec start = e_.TakeVec();
    const bool paired = layout_.start == ActivationLayout::Start::kPaired;
    const bool split = layout_.start == ActivationLayout::Start::kSplit;
    const auto factor = static_cast<uint32_t>(layout_.start_factor);
    const uint32_t low = split ? factor - (factor << 16) : factor;
    const uint32_t high = paired ? low << 16 : low;
    e_.Lanewise(kMulI32, start, sum, EachFourLanes({low, low, high, high}));
    e_.Reduce(kAddI32, start);
    if (split) e_.Lanewise(kAddI32, start, start, VecSource::Splat(0x8000));
    if (paired) {  // A negative low half has borrowed from the high one.
      const ScopedVec borrow = e_.TakeVec();
      e_.Lanewise(kAnd, borrow, start, VecSource::Splat(0x8000));
      e_.Lanewise(kAddI32, borrow, borrow, borrow);
      e_.Lanewise(kAddI32, start, start, borrow);
    }
    e_.Store({block_, layout_.start_at()}, start, 0, 4);
  }

  VecSource EachFourLanes(const std::array<uint32_t, 4>& lanes) {
    std::vector<uint8_t> bytes(e_.vector_bytes());
    for (size_t i = 0; i < bytes.size(); i += kSliceBytes)
      std::memcpy(&bytes[i], &lanes, kSliceBytes);
    return e_.NewTable(bytes);
  }

  Emitter& e_;
  const QuantizerKey& key_;
  const ActivationLayout layout_;
  const std::vector<ScopedVec> values_;
  const ScopedGp source_ = e_.TakeGp();
  const ScopedGp block_ = e_.TakeGp();
};

}  // namespace

absl::StatusOr<Code> GenerateQuantizer(Isa isa, const QuantizerKey& key, bool with_listing) {
  const std::unique_ptr<Emitter> emitter = Emitter::Create(isa, with_listing);
  QuantizerGenerator(*emitter, key).Emit();
  return emitter->Finish();
}

}  // namespace kiln
