// Generates every packer, for any panel format, without a case for each format.
//
// The code loops over panels, and within a panel over a fixed, unrolled amount of depth. The source
// is a set of streams, each contiguous or evenly spaced: its lines if it is width-major, and its
// depths if it is depth-major. For each group of streams, the generator:
//
//   1. loads them into registers, converting the elements if the types differ;
//   2. interleaves those registers, which transposes them;
//   3. adds them to the lines' sums, and subtracts the format's shift;
//   4. shuffles each 16-byte slice into the panel's order, if it is not in it yet;
//   5. stores the longest pieces that are contiguous in the panel.
//
// A TrackedVec records which (line, depth) each element of a register holds, and is shuffled along
// with it. So steps 4 and 5 just ask the PanelFormat where each element belongs.

#include "kiln/jit/pack/pack_generator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/platform/cpu.h"
#include "kiln/jit/emit/element_access.h"
#include "kiln/jit/emit/tracked_vec.h"

namespace kiln {
namespace {

#define KILN_ARGUMENT(field) e_.Argument(offsetof(PackArgs, field))

// The most streams to interleave at once. More would not fit in sixteen registers.
constexpr int kMaxStreams = 8;
// Registers to leave free for interleaving, converting and summing.
constexpr int kSpareVecs = 4;

class PackGenerator {
 public:
  PackGenerator(Emitter& e, const PackKey& key)
      : e_(e),
        key_(key),
        format_(key.format()),
        converts_(key.Converts()),
        element_bytes_(key.ElementBytes()),
        per_slice_(kSliceBytes / element_bytes_),
        per_vec_(e.vector_bytes() / element_bytes_),
        unroll_depth_(key.BlockDepth()),
        sums_(e, converts_ ? DType::kI32 : key.source) {
    ChooseInterleaving();
  }

  void Emit() {
    const ScopedGp panels_left = e_.TakeGp();
    const ScopedGp panel_source = e_.TakeGp();
    const ScopedGp panel = e_.TakeGp();
    const ScopedGp sums = e_.TakeGp();
    e_.Load(panels_left, KILN_ARGUMENT(panels));
    e_.Load(panel_source, KILN_ARGUMENT(source));
    e_.Load(panel, KILN_ARGUMENT(packed));
    e_.Load(sums, KILN_ARGUMENT(sums));
    e_.Load(multipliers_, KILN_ARGUMENT(multipliers));
    e_.Load(prefetch_offset_, KILN_ARGUMENT(prefetch_bytes));

    // The loop's test also clears the lines' sums. It is emitted after the body, since only then is
    // it known which sums there are.
    const Label body = e_.NewLabel();
    const Label test = e_.NewLabel();
    e_.Jump(test);
    e_.Bind(body);
    e_.Set(source_, panel_source);
    e_.Set(packed_, panel);
    if (key_.quantizes) {
      e_.Broadcast(multiplier_.emplace(e_.TakeVec()), {multipliers_});
      e_.Add(multipliers_, int64_t{sizeof(float)});
    }
    EmitPanel();
    sums_.FoldInto(sums, key_.lines);
    if (key_.sums) e_.Add(sums, int64_t{4} * key_.width);
    e_.Add(panel_source, KILN_ARGUMENT(source_panel_bytes));
    e_.Add(panel, KILN_ARGUMENT(packed_panel_bytes));
    e_.Bind(test);
    if (key_.sums) sums_.Clear();
    e_.SubtractAndJump(panels_left, 1, /*negative=*/false, body);
  }

 private:
  struct Extent {
    int streams;
    int inner;
  };

  Extent ExtentOf(int lines, int depth) const {
    return key_.depth_major ? Extent{depth, lines} : Extent{lines, depth};
  }

  TrackedVec::Place PlaceOf(int stream, int inner) const {
    return {static_cast<int16_t>(key_.depth_major ? inner : stream),
            static_cast<int16_t>(key_.depth_major ? stream : inner)};
  }

  void ChooseInterleaving() {
    // Plan for the nearest plain order. SortSlices then makes any other by a shuffle.
    PanelFormat plain = format_;
    if (plain.order != CellOrder::kDepthMajor) plain.order = CellOrder::kWidthMajor;
    const Extent extent = ExtentOf(key_.width, unroll_depth_);
    const auto lies_at = [&](int stream, int inner, int offset) {
      const TrackedVec::Place place = PlaceOf(stream, inner);
      return stream < extent.streams && inner < extent.inner &&
             plain.OffsetInRun(place.line, place.k) == offset;
    };
    int run = 1;
    while (run < per_slice_ && lies_at(0, run, run)) ++run;
    unit_ = static_cast<int>(std::bit_floor(static_cast<unsigned>(run)));
    int following = 1;
    while (following < std::min(kMaxStreams, per_slice_ / unit_) &&
           lies_at(following, 0, following * unit_))
      ++following;
    group_streams_ = static_cast<int>(std::bit_ceil(static_cast<unsigned>(following)));
    // Stacking saves stores, but not if it leaves registers half empty.
    stacks_streams_ = lies_at(group_streams_, 0, per_slice_) &&
                      extent.streams % (group_streams_ * per_vec_ / per_slice_) == 0;
  }

  void EmitPanel() {
    const ScopedGp depth_left = e_.TakeGp();
    const Label loop = e_.NewLabel();
    const Label tail = e_.NewLabel();
    e_.Load(depth_left, KILN_ARGUMENT(depth));
    e_.SubtractAndJump(depth_left, unroll_depth_, /*negative=*/true, tail);
    e_.BindLoop(loop);
    EmitDepths(unroll_depth_);
    if (key_.depth_major || key_.strided) {
      e_.Set(stream_, unroll_depth_);
      e_.Multiply(stream_,
                  key_.depth_major ? KILN_ARGUMENT(outer_bytes) : KILN_ARGUMENT(inner_bytes));
      e_.Add(source_, stream_);
    } else {
      e_.Add(source_, unroll_depth_ * BitsOf(key_.source) / 8);
    }
    e_.Add(packed_, int64_t{unroll_depth_} * key_.width * BytesOf(key_.stored));
    e_.SubtractAndJump(depth_left, unroll_depth_, /*negative=*/false, loop);
    e_.Bind(tail);
    EmitDepths(key_.depth_tail);
  }

  void EmitDepths(int depth) {
    depth_ = depth;
    padded_depth_ = static_cast<int>(RoundUp(depth, key_.depth_group));
    current_stream_ = -1;
    const Extent extent = ExtentOf(key_.width, padded_depth_);
    const int streams_per_group = group_streams_ * (stacks_streams_ ? per_vec_ / per_slice_ : 1);
    const int inner_per_group = stacks_streams_ ? per_slice_ : per_vec_;
    // Several groups at once use up a cache line before a large stride can evict it.
    const int inner_at_once =
        inner_per_group * std::clamp((e_.free_vecs() - kSpareVecs) / group_streams_, 1, 4);
    for (int stream = 0; stream < extent.streams; stream += streams_per_group) {
      for (int inner = 0; inner < extent.inner; inner += inner_at_once) {
        std::vector<std::vector<TrackedVec>> groups(
            CeilDiv(std::min(inner_at_once, extent.inner - inner), inner_per_group));
        for (int i = 0; i < streams_per_group; ++i) {
          for (size_t g = 0; g < groups.size(); ++g) {
            if (i < group_streams_) groups[g].push_back({e_.TakeVec()});
            LoadStream(groups[g][i % group_streams_], i / group_streams_, stream + i,
                       inner + static_cast<int>(g) * inner_per_group, inner_per_group);
          }
        }
        std::vector<TrackedVec> ready;
        for (std::vector<TrackedVec>& group : groups) {
          Interleave(e_, group, unit_, element_bytes_);
          for (TrackedVec& vec : group) {
            if (HasStoredPlace(vec)) ready.push_back(std::move(vec));
          }
        }
        if (key_.sums) sums_.Add(ready);
        for (TrackedVec& vec : ready) StoreVec(vec);
      }
    }
  }

  // Fills d, from slice `slice` on, with `count` places of a stream: zeros past the real ones.
  void LoadStream(TrackedVec& d, int slice, int stream, int inner, int count) {
    for (int i = 0; i < count; ++i) d.places[slice * per_slice_ + i] = PlaceOf(stream, inner + i);
    const Extent real = ExtentOf(key_.lines, depth_);
    if (stream >= real.streams || inner >= real.inner) {
      if (slice == 0) e_.Zero(d.vec);
      return;
    }
    const Elements source = Locate(stream, inner, std::min(count, real.inner - inner));
    if (slice == 0) {
      LoadElements(d.vec, source);
    } else if (!converts_ && !key_.strided && source.count == per_slice_) {
      e_.InsertSlice(d.vec, slice, source.address);
    } else {
      const ScopedVec part = e_.TakeVec();
      LoadElements(part, source);
      e_.InsertSlice(d.vec, slice, part);
    }
  }

  void LoadElements(Vec d, const Elements& source) {
    if (converts_)
      LoadLanes(e_, d, source, IsFloat(key_.stored));
    else
      LoadRaw(e_, d, source);
    if (!multiplier_) return;
    e_.Lanewise(LaneOp::kMulF32, d, d, *multiplier_);
    e_.Lanewise(LaneOp::kRoundToI32, d, d, d);
  }

  Elements Locate(int stream, int inner, int count) {
    if (stream == 0 && current_stream_ != 0) {
      e_.Set(stream_, source_);
    } else if (stream == current_stream_ + 1) {
      e_.Add(stream_, KILN_ARGUMENT(outer_bytes));
    } else if (stream != current_stream_) {
      SetToMultiple(stream_, source_, stream, KILN_ARGUMENT(outer_bytes));
    }
    current_stream_ = stream;
    if (key_.strided) {
      SetToMultiple(walker_, stream_, inner, KILN_ARGUMENT(inner_bytes));
      return {key_.source, {walker_}, count, KILN_ARGUMENT(inner_bytes)};
    }
    const int bit = key_.first_bit + inner * BitsOf(key_.source);
    const Address address = {stream_, bit / 8};
    if (key_.depth_major && address.offset % kCacheLineBytes == 0)
      e_.Prefetch(address, prefetch_offset_);
    return {key_.source, address, count, std::nullopt, bit % 8};
  }

  void SetToMultiple(Gp d, Gp base, int count, Address stride) {
    e_.Set(d, count);
    e_.Multiply(d, stride);
    e_.Add(d, base);
  }

  bool IsStored(TrackedVec::Place place) const {
    return place.line < key_.width && place.k < padded_depth_;
  }
  bool HasStoredPlace(const TrackedVec& vec) const {
    return std::any_of(vec.places.begin(), vec.places.begin() + per_vec_,
                       [&](TrackedVec::Place place) { return IsStored(place); });
  }

  void StoreVec(TrackedVec& source) {
    constexpr int kNowhere = INT32_MAX;
    std::array<int, 64> offsets{};
    for (int i = 0; i < per_vec_; ++i) {
      const auto [line, k] = source.places[i];
      offsets[i] = IsStored({line, k}) ? static_cast<int>(format_.OffsetInRun(line, k)) : kNowhere;
    }
    if (key_.shift != 0) SubtractShift(source);
    SortSlices(source.vec, offsets);
    if (converts_) NarrowLanes(e_, source.vec, key_.stored);

    const int bytes = BytesOf(key_.stored);
    for (int first = 0, end = 1; first < per_vec_; first = end++) {
      if (offsets[first] == kNowhere) continue;
      while (end < per_vec_ && offsets[end] == offsets[end - 1] + 1) ++end;
      const Address d = {packed_, int64_t{offsets[first]} * bytes};
      // Streaming pays only if each cache line is finished before the next is begun.
      const bool whole_lines = key_.depth_major || e_.vector_bytes() == kCacheLineBytes;
      if (key_.streaming && whole_lines && (end - first) * bytes == e_.vector_bytes())
        e_.StoreStreaming(d, source.vec);
      else
        e_.Store(d, source.vec, first * bytes, (end - first) * bytes);
    }
  }

  // Padding is stored as zero, so only the real elements are shifted.
  void SubtractShift(const TrackedVec& source) {
    std::vector<uint8_t> shifts(e_.vector_bytes());
    const uint32_t negated = -static_cast<uint32_t>(key_.shift);
    for (size_t i = 0; i < static_cast<size_t>(per_vec_); ++i) {
      if (source.places[i].line < key_.lines && source.places[i].k < depth_) {
        std::memcpy(&shifts[i * element_bytes_], &negated, element_bytes_);
      }
    }
    e_.AddElements(source.vec, e_.NewTable(shifts), element_bytes_);
  }

  // Puts each slice's elements in the order of their offsets in the panel.
  void SortSlices(Vec vec, std::array<int, 64>& offsets) {
    std::array<int, 64> order{};
    std::iota(order.begin(), order.end(), 0);
    bool moved = false;
    for (int first = 0; first < per_vec_; first += per_slice_) {
      const auto slice = offsets.begin() + first;
      if (std::is_sorted(slice, slice + per_slice_)) continue;
      moved = true;
      std::sort(&order[first], &order[first] + per_slice_,
                [&](int a, int b) { return offsets[a] < offsets[b]; });
      std::sort(slice, slice + per_slice_);
    }
    if (!moved) return;
    std::vector<uint8_t> indices(e_.vector_bytes());
    for (int i = 0; i < e_.vector_bytes(); ++i) {
      indices[i] = (order[i / element_bytes_] * element_bytes_ + i % element_bytes_) % kSliceBytes;
    }
    e_.ShuffleBytes(vec, e_.NewTable(indices));
  }

  Emitter& e_;
  const PackKey& key_;
  const PanelFormat format_;
  const bool converts_;
  const int element_bytes_;
  const int per_slice_;
  const int per_vec_;
  const int unroll_depth_;
  LineSums sums_;
  int unit_ = 1;           // Elements that are neighbours in both the source and the panel.
  int group_streams_ = 1;  // Streams that are interleaved with each other.
  // Whether a register's further slices hold further streams, or more of the same one.
  bool stacks_streams_ = false;

  const ScopedGp source_ = e_.TakeGp();  // Of the loop's current iteration.
  const ScopedGp packed_ = e_.TakeGp();
  const ScopedGp stream_ = e_.TakeGp();
  const ScopedGp walker_ = e_.TakeGp();
  const ScopedGp prefetch_offset_ = e_.TakeGp();
  const ScopedGp multipliers_ = e_.TakeGp();
  std::optional<ScopedVec> multiplier_;
  int depth_ = 0;  // Of the iteration being emitted.
  int padded_depth_ = 0;
  int current_stream_ = -1;  // The one that stream_ points at.
};

#undef KILN_ARGUMENT

}  // namespace

absl::StatusOr<Code> GeneratePacker(Isa isa, const PackKey& key, bool with_listing) {
  const std::unique_ptr<Emitter> emitter = Emitter::Create(isa, with_listing);
  PackGenerator(*emitter, key).Emit();
  return emitter->Finish();
}

}  // namespace kiln
