// A mask is mostly long stretches of one value, so a block of a row is first compared with its
// first element. Only the blocks in which it changes are converted.

#include "kiln/ops/attention/key_mask.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"
#include "kiln/core/tensor/float16.h"
#include "kiln/ops/attention/float_rows.h"

namespace kiln {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();
constexpr int64_t kRowsAhead = 2;

float LowestFinite(DType type) {
  if (type == DType::kF16) return ToFloat(Float16{0xFBFF});
  return type == DType::kBF16 ? ToFloat(BFloat16{0xFF7F}) : std::numeric_limits<float>::lowest();
}

// Of as many elements as a block has lanes.
template <int kElementBytes>
bool IsOneValue(const std::byte* elements) {
  uint64_t first = 0;
  std::memcpy(&first, elements, kElementBytes);
  for (int bytes = kElementBytes; bytes < 8; bytes *= 2) first |= first << 8 * bytes;
  uint64_t differences = 0;
  for (int i = 0; i < kBlockKeys * kElementBytes / 8; ++i) {
    uint64_t word;
    std::memcpy(&word, elements + 8 * i, 8);
    differences |= word ^ first;
  }
  return differences == 0;
}

bool IsOneValue(const std::byte* elements, DType type) {
  if (BytesOf(type) == 1) return IsOneValue<1>(elements);
  return BytesOf(type) == 2 ? IsOneValue<2>(elements) : IsOneValue<4>(elements);
}

Range LanesOf(const KeyBlock& block, Range keys) {
  return {std::clamp<int64_t>(keys.begin - block.first_key, block.own_lane, kBlockKeys),
          std::clamp<int64_t>(keys.end - block.first_key, block.own_lane, kBlockKeys)};
}

}  // namespace

void KeyMask::Locate(KeyBlock& block) const {
  block.first_row = block.first_key;
  if (!call_.has_key_rows) return;
  const int64_t lanes = std::min<int64_t>(kBlockKeys, call_.keys);
  block.first_row = std::max(0, call_.RowOfKey(block.first_key));
  block.scattered = block.first_row + lanes > call_.cache_rows;
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const int32_t row = call_.RowOfKey(block.first_key + lane);
    block.absent |= uint64_t{row < 0} << lane;
    block.scattered |= row >= 0 && row != block.first_row + lane;
  }
  block.plain &= block.absent == 0;
}

Range KeyMask::KeysInReach(int64_t query) const {
  const int64_t position = query + call_.keys - call_.queries;
  const int64_t everything = call_.keys + call_.queries;
  const int64_t window = call_.options->window;
  const int64_t reach = window > 0 ? std::min(window, everything) : everything;
  const int64_t begin = std::clamp<int64_t>(position - reach + 1, 0, call_.keys);
  return {begin, std::clamp(position + (call_.options->causal ? 1 : reach), begin, call_.keys)};
}

bool KeyMask::BiasesByDistance() const {
  return call_.options->alibi_slopes.rank() != 0 && !(call_.has_mask && IsFloat(call_.mask.dtype));
}

float KeyMask::BiasOf(const std::byte* element) const {
  const DType type = call_.mask.dtype;
  if (!IsFloat(type)) return *element != std::byte{0} ? 0 : kMasked;
  float value = 0;
  uint16_t half = 0;
  if (type == DType::kF32) {
    std::memcpy(&value, element, sizeof(value));
  } else {
    std::memcpy(&half, element, sizeof(half));
    if (half != 0) value = type == DType::kF16 ? ToFloat(Float16{half}) : ToFloat(BFloat16{half});
  }
  return value == LowestFinite(type) ? kMasked : value;
}

void KeyMask::ReadMask(const KeyBlock& block, int64_t head, int64_t query, Biases& biases) const {
  const HeadTensor& mask = call_.mask;
  const std::byte* const first = mask.Row(head, query) + block.first_key * mask.element_bytes;
  const int64_t count = std::min<int64_t>(kBlockKeys, call_.keys);
  const bool adjacent = count == kBlockKeys && mask.element_bytes == BytesOf(mask.dtype);
  // ListBlocks goes backwards through the queries, where no hardware prefetcher follows it.
  if (adjacent && query >= kRowsAhead) {
    for (int64_t at = 0; at < kBlockKeys * mask.element_bytes; at += kCacheLineBytes)
      __builtin_prefetch(first - kRowsAhead * mask.row_bytes + at);
  }
  if (mask.element_bytes == 0 || (adjacent && IsOneValue(first, mask.dtype))) {
    const float value = BiasOf(first);
    biases.kind = value == kMasked ? Biases::Kind::kAllMasked : Biases::Kind::kAllZero;
    if (value == kMasked || value == 0) return;
  }
  biases.kind = Biases::Kind::kMixed;
  biases.lanes.fill(0);
  LoadFloatRow(first, mask.dtype, mask.element_bytes, count, 1, biases.lanes.data());
  const float masking = IsFloat(mask.dtype) ? LowestFinite(mask.dtype) : 0;
  const bool additive = IsFloat(mask.dtype);
  for (float& lane : biases.lanes) lane = lane == masking ? kMasked : (additive ? lane : 0);
}

void KeyMask::Find(const KeyBlock& block, int64_t head, int64_t query, Biases& biases) const {
  const Range lanes = LanesOf(block, KeysInReach(query));
  const auto begin = static_cast<int>(lanes.begin);
  const auto end = static_cast<int>(lanes.end);
  biases.kind = begin < end ? Biases::Kind::kAllZero : Biases::Kind::kAllMasked;
  if (begin < end && call_.has_mask) ReadMask(block, head, query, biases);
  const bool by_distance = BiasesByDistance();
  const bool whole = end - begin == kBlockKeys && block.absent == 0;
  if (biases.kind == Biases::Kind::kAllMasked || (whole && !by_distance)) return;

  if (biases.kind == Biases::Kind::kAllZero) biases.lanes.fill(0);
  biases.kind = Biases::Kind::kMixed;
  const int64_t own = query + call_.keys - call_.queries - block.first_key;
  for (int lane = 0; lane < kBlockKeys && by_distance; ++lane)
    biases.lanes[lane] -= static_cast<float>(std::abs(own - lane));
  for (int lane = 0; lane < kBlockKeys; ++lane)
    biases.lanes[lane] = lane >= begin && lane < end ? biases.lanes[lane] : kMasked;
  for (uint64_t absent = block.absent; absent != 0; absent &= absent - 1)
    biases.lanes[std::countr_zero(absent)] = kMasked;
}

// A bit for each lane that the query does not mask. Clears `block.plain` unless it adds nothing.
uint64_t KeyMask::SeenLanes(KeyBlock& block, int64_t head, int64_t query, Range reach) const {
  const Range lanes = LanesOf(block, reach);
  block.plain &= lanes.size() == kBlockKeys;
  if (lanes.empty()) return 0;
  uint64_t seen = ~uint64_t{0} >> (kBlockKeys - lanes.size()) << lanes.begin & ~block.absent;
  if (!call_.has_mask) return seen;
  Biases biases;
  ReadMask(block, head, query, biases);
  block.plain &= biases.kind == Biases::Kind::kAllZero;
  if (biases.kind == Biases::Kind::kAllMasked) return 0;
  // If another query sees all these lanes, it does no harm to count one that may see none.
  if (biases.kind == Biases::Kind::kAllZero || (seen & ~block.seen) == 0) return seen;
  for (int lane = 0; lane < kBlockKeys; ++lane)
    seen &= ~(uint64_t{biases.lanes[lane] == kMasked} << lane);
  return seen;
}

absl::Span<const KeyBlock> KeyMask::ListBlocks(KeyBlock* room) const {
  const Range keys = {KeysInReach(unit_.queries.begin).begin,
                      KeysInReach(unit_.queries.end - 1).end};
  if (keys.empty()) return {};
  const Range blocks = {keys.begin / kBlockKeys, CeilDiv(keys.end, kBlockKeys)};
  for (int64_t i = 0; i < blocks.size(); ++i) {
    const int64_t own_key = (blocks.begin + i) * kBlockKeys;
    const int64_t first_key = std::clamp<int64_t>(call_.keys - kBlockKeys, 0, own_key);
    room[i] = {first_key, static_cast<int>(own_key - first_key), !BiasesByDistance()};
    Locate(room[i]);
  }
  const bool by_head = call_.has_mask && call_.mask.head_bytes != 0;
  const Range kv_heads = by_head ? unit_.kv_heads : Range{0, 1};
  const Range members = by_head ? unit_.members : Range{0, 1};
  const auto note = [&](int64_t head, int64_t query) {
    const Range reach = KeysInReach(query);
    for (KeyBlock& block : absl::MakeSpan(room, blocks.size())) {
      const uint64_t seen = SeenLanes(block, head, query, reach);
      if (seen == 0) continue;
      block.queries = {query, block.seen == 0 ? query + 1 : block.queries.end};
      block.seen |= seen;
    }
  };
  RunVectorized([&](auto /*target*/) {
    // Backwards, since a later query mostly sees all that an earlier one does.
    for (int64_t query = unit_.queries.end - 1; query >= unit_.queries.begin; --query) {
      for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
        for (int64_t member = members.begin; member < members.end; ++member)
          note(kv_head * call_.group() + member, query);
      }
    }
  });
  return {room, static_cast<size_t>(
                    std::remove_if(room, room + blocks.size(),
                                   [](const KeyBlock& block) { return block.seen == 0; }) -
                    room)};
}

void KeyMask::Apply(const KeyBlock& block, int64_t kv_head, Range rows, float* scores) const {
  const TensorView& slopes = call_.options->alibi_slopes;
  const bool by_head = call_.has_mask && call_.mask.head_bytes != 0;
  const int64_t members = unit_.members.size();
  RunVectorized([&](auto /*target*/) {
    Biases biases;
    int64_t query = unit_.queries.begin + rows.begin / members;
    int64_t member = rows.begin % members;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t head = kv_head * call_.group() + unit_.members.begin + member;
      if (row == rows.begin || member == 0 || by_head) Find(block, head, query, biases);
      float* const lanes = scores + row * kBlockKeys;
      if (biases.kind == Biases::Kind::kAllMasked) std::fill_n(lanes, kBlockKeys, kMasked);
      if (biases.kind == Biases::Kind::kMixed) {
        const float slope = slopes.rank() == 0
                                ? 1
                                : static_cast<float>(ReadElement(slopes.data(), slopes.dtype(),
                                                                 head * slopes.stride(0)));
        for (int lane = 0; lane < kBlockKeys; ++lane) {
          const float bias = biases.lanes[lane];
          const float sum = std::fma(slope, bias, lanes[lane]);
          // With bits in place of a branch, this becomes vectors.
          const uint32_t masked = -static_cast<uint32_t>(bias == kMasked);
          lanes[lane] = std::bit_cast<float>((std::bit_cast<uint32_t>(sum) & ~masked) |
                                             (std::bit_cast<uint32_t>(kMasked) & masked));
        }
      }
      if (++member < members) continue;
      member = 0;
      ++query;
    }
  });
}

}  // namespace kiln
