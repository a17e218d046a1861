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

// With bits in place of a branch, loops of these become vectors.
float MaskedIf(bool condition, float value) {
  const uint32_t masked = -static_cast<uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) & ~masked) |
                              (std::bit_cast<uint32_t>(kMasked) & masked));
}

void ReadBiases(const std::byte* __restrict floats, float* __restrict biases) {
  for (int lane = 0; lane < kBlockKeys; ++lane) {
    float value = 0;
    std::memcpy(&value, floats + lane * sizeof(value), sizeof(value));
    biases[lane] = MaskedIf(value == LowestFinite(DType::kF32), value);
  }
}

uint64_t UnmaskedLanes(const std::array<float, kBlockKeys>& biases) {
  static constexpr auto kBits = [] {
    std::array<uint32_t, 32> bits = {};
    for (int lane = 0; lane < 32; ++lane) bits[lane] = 1U << lane;
    return bits;
  }();
  uint32_t low = 0;
  uint32_t high = 0;
  for (int lane = 0; lane < 32; ++lane) {
    low |= kBits[lane] & -static_cast<uint32_t>(biases[lane] != kMasked);
    high |= kBits[lane] & -static_cast<uint32_t>(biases[32 + lane] != kMasked);
  }
  return uint64_t{high} << 32 | low;
}

void AddBiases(const float* __restrict biases, float slope, float* __restrict scores) {
  for (int lane = 0; lane < kBlockKeys; ++lane)
    scores[lane] = MaskedIf(biases[lane] == kMasked, std::fma(slope, biases[lane], scores[lane]));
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

bool KeyMask::VariesByQuery() const {
  return (call_.has_mask && call_.mask.row_bytes != 0) || call_.options->causal ||
         call_.options->window > 0 || BiasesByDistance();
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
  if (adjacent && mask.dtype == DType::kF32) return ReadBiases(first, biases.lanes.data());
  if (count < kBlockKeys) biases.lanes.fill(kMasked);
  LoadFloatRows({&first, 1}, mask.dtype, mask.element_bytes, count, 1, biases.lanes.data(), 0);
  if (IsFloat(mask.dtype)) {
    const float lowest = LowestFinite(mask.dtype);
    for (float& lane : biases.lanes) lane = MaskedIf(lane == lowest, lane);
  } else {
    for (float& lane : biases.lanes) lane = MaskedIf(lane == 0, 0);
  }
}

void KeyMask::Find(const KeyBlock& block, int64_t head, int64_t query, Biases& biases) const {
  const Range lanes = LanesOf(block, KeysInReach(query));
  const auto begin = static_cast<int>(lanes.begin);
  const auto count = static_cast<uint32_t>(lanes.size());
  biases.kind = count > 0 ? Biases::Kind::kAllZero : Biases::Kind::kAllMasked;
  if (count > 0 && call_.has_mask) ReadMask(block, head, query, biases);
  const bool by_distance = BiasesByDistance();
  const bool whole = count == kBlockKeys && block.absent == 0;
  if (biases.kind == Biases::Kind::kAllMasked || (whole && !by_distance)) return;

  if (biases.kind == Biases::Kind::kAllZero) biases.lanes.fill(0);
  biases.kind = Biases::Kind::kMixed;
  const int64_t own = query + call_.keys - call_.queries - block.first_key;
  for (int lane = 0; lane < kBlockKeys && by_distance; ++lane)
    biases.lanes[lane] -= static_cast<float>(std::abs(own - lane));
  for (int lane = 0; lane < kBlockKeys; ++lane)
    biases.lanes[lane] = MaskedIf(static_cast<uint32_t>(lane - begin) >= count, biases.lanes[lane]);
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
  return seen & UnmaskedLanes(biases.lanes);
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
  // If the queries are all alike, the first stands for them.
  const int64_t step = VariesByQuery() ? 1 : unit_.queries.size();
  const auto note = [&](int64_t head, int64_t query) {
    const Range reach = KeysInReach(query);
    for (KeyBlock& block : absl::MakeSpan(room, blocks.size())) {
      const uint64_t seen = SeenLanes(block, head, query, reach);
      if (seen == 0) continue;
      block.queries = {query, block.seen == 0 ? query + step : block.queries.end};
      block.seen |= seen;
    }
  };
  RunVectorized([&](auto /*target*/) {
    // Backwards, since a later query mostly sees all that an earlier one does.
    for (int64_t query = unit_.queries.end - step; query >= unit_.queries.begin; query -= step) {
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
  const bool by_query = VariesByQuery();
  const int64_t members = unit_.members.size();
  const int64_t first_head = kv_head * call_.group() + unit_.members.begin;
  RunVectorized([&](auto /*target*/) {
    Biases biases;
    int64_t query = unit_.queries.begin + rows.begin / members;
    int64_t member = rows.begin % members;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t head = first_head + member;
      if (row == rows.begin || (by_query && member == 0) || (by_head && members > 1))
        Find(block, head, query, biases);
      float* const lanes = scores + row * kBlockKeys;
      if (biases.kind == Biases::Kind::kAllMasked) std::fill_n(lanes, kBlockKeys, kMasked);
      if (biases.kind == Biases::Kind::kMixed) {
        const float slope = slopes.rank() == 0
                                ? 1
                                : static_cast<float>(ReadElement(slopes.data(), slopes.dtype(),
                                                                 head * slopes.stride(0)));
        AddBiases(biases.lanes.data(), slope, lanes);
      }
      if (++member < members) continue;
      member = 0;
      ++query;
    }
  });
}

}  // namespace kiln
