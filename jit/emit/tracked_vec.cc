#include "kiln/jit/emit/tracked_vec.h"

#include <algorithm>
#include <utility>

namespace kiln {

void Interleave(Emitter& e, std::vector<TrackedVec>& group, int unit, int element_bytes) {
  const size_t half = group.size() / 2;
  const int per_block = kSliceBytes / element_bytes;
  const int count = e.vector_bytes() / element_bytes;
  const auto zip = [&](const TrackedVec& a, const TrackedVec& b, bool high) {
    TrackedVec d = {e.TakeVec()};
    e.Zip(d.vec, a.vec, b.vec, unit * element_bytes, high);
    for (int block = 0; block < count; block += per_block) {
      for (int from = block + (high ? per_block / 2 : 0), to = block; to < block + per_block;
           from += unit, to += 2 * unit) {
        std::copy_n(&a.places[from], unit, &d.places[to]);
        std::copy_n(&b.places[from], unit, &d.places[to + unit]);
      }
    }
    return d;
  };
  // Each round is a perfect shuffle, and log2(n) of them interleave n streams.
  for (size_t merged = 1; merged < group.size(); merged *= 2) {
    std::vector<TrackedVec> next;
    next.reserve(group.size());
    for (size_t i = 0; i < half; ++i) {
      const TrackedVec a = std::move(group[i]);
      const TrackedVec b = std::move(group[i + half]);
      next.push_back(zip(a, b, /*high=*/false));
      next.push_back(zip(a, b, /*high=*/true));
    }
    group = std::move(next);
  }
}

Address LineSums::TotalFor(const LineOfEachLane& lines) {
  for (const Total& total : totals_) {
    if (total.lines == lines) return total.local;
  }
  totals_.push_back({lines, e_.NewLocal(e_.vector_bytes())});
  return totals_.back().local;
}

bool LineSums::HaveSameLines(const TrackedVec& a, const TrackedVec& b) {
  return std::ranges::equal(a.places, b.places, {}, &TrackedVec::Place::line,
                            &TrackedVec::Place::line);
}

bool LineSums::HoldsPairsOfBytes(const TrackedVec& source) const {
  for (int i = 0; i < e_.vector_bytes(); i += 2) {
    if (source.places[i].line != source.places[i + 1].line) return false;
  }
  return BytesOf(lane_type_) == 1;
}

// Each addition to a total waits for the last to pass through memory, so neighbouring vectors of
// bytes are first summed in 16 bits.
void LineSums::Add(absl::Span<const TrackedVec> sources) {
  for (size_t first = 0, end = 1; first < sources.size(); first = end++) {
    if (!HoldsPairsOfBytes(sources[first])) {
      AddOne(sources[first], lane_type_);
      continue;
    }
    TrackedVec pairs = {e_.TakeVec()};
    for (size_t i = 0; 2 * i < pairs.places.size(); ++i)
      pairs.places[i] = sources[first].places[2 * i];
    e_.SumPairs(pairs.vec, sources[first].vec, lane_type_);
    for (; end < sources.size() && HaveSameLines(sources[first], sources[end]); ++end) {
      const ScopedVec more = e_.TakeVec();
      e_.SumPairs(more, sources[end].vec, lane_type_);
      e_.AddElements(pairs.vec, more, 2);
    }
    AddOne(pairs, DType::kI16);
  }
}

void LineSums::AddOne(const TrackedVec& source, DType type) {
  const int bits = BitsOf(type);
  const int per_lane = 32 / bits;
  const auto lines_at = [&](int position) {
    LineOfEachLane lines{};
    for (int lane = 0; lane < e_.lanes(); ++lane)
      lines[lane] = source.places[lane * per_lane + position].line;
    return lines;
  };
  // The positions in a lane that always belong to the same line are summed together.
  uint32_t done = 0;
  for (int position = 0; position < per_lane; ++position) {
    if ((done >> position * bits & 1) != 0) continue;
    const LineOfEachLane lines = lines_at(position);
    uint32_t mask = 0;
    for (int other = position; other < per_lane; ++other) {
      if (lines_at(other) == lines) mask |= UINT32_MAX >> (32 - bits) << other * bits;
    }
    done |= mask;
    const ScopedVec sum = e_.TakeVec();
    if (mask == UINT32_MAX)
      e_.Lanewise(LaneOp::kCopy, sum, sum, source.vec);
    else
      e_.Lanewise(LaneOp::kAnd, sum, source.vec, VecSource::Splat(mask));
    if (bits == 8) e_.SumPairs(sum, sum, type);
    if (bits <= 16) e_.SumPairs(sum, sum, bits == 8 ? DType::kI16 : type);
    const Address total = TotalFor(lines);
    e_.Lanewise(LaneOp::kAddI32, sum, sum, total);
    e_.Store(total, sum, 0, e_.vector_bytes());
  }
}

void LineSums::Clear() {
  const ScopedVec zero = e_.TakeVec();
  e_.Zero(zero);
  for (const Total& total : totals_) e_.Store(total.local, zero, 0, e_.vector_bytes());
}

void LineSums::FoldInto(Gp sums, int lines) {
  for (const Total& total : totals_) {
    for (int64_t lane = 0; lane < e_.lanes(); ++lane) {
      if (total.lines[lane] < lines)
        e_.AddWord({sums, int64_t{4} * total.lines[lane]}, total.local + 4 * lane);
    }
  }
}

}  // namespace kiln
