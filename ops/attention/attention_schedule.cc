#include "kiln/ops/attention/attention_schedule.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <utility>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/softmax_abi.h"
#include "kiln/ops/attention/key_mask.h"
#include "kiln/ops/planner/draft.h"

namespace kiln {
namespace {

// A unit's rows share the cost of packing K and V, and their weights and sums must stay in L2. It
// has more than the usual number only while their scores fit there too. Measured on Zen 5.
constexpr int64_t kUsualUnitRows = 96;
constexpr int64_t kUnitBytes = 384 << 10;
constexpr int64_t kMostScoreBytes = 16 << 20;
// Heads that lie side by side in the cache are decoded together, while a block of their keys has at
// most this many bytes, so that memory is read in order.
constexpr int64_t kMostBlockBytes = 128 << 10;
// Multiplications that take as long as waking a thread does. Fetching a key costs about eight rows.
constexpr double kProductsPerTask = 1 << 17;
constexpr int64_t kRowsWorthAFetch = 8;
// A finer unit is taken if the estimated time is then below this share.
constexpr double kFinerUnitThreshold = 0.97;

double RealOf(int64_t count) { return static_cast<double>(count); }

}  // namespace

AttentionSchedule::AttentionSchedule(const AttentionCall& call, const KernelFamily& kernel_family,
                                     int threads)
    : family(kernel_family) {
  ChooseUnit(call, threads);
  ChooseTile(call);
  LayOutScratch(call);
}

int64_t AttentionSchedule::CountUnits(const AttentionCall& call) const {
  return call.batch * CeilDiv(call.kv_heads, largest.kv_heads.end) *
         CeilDiv(call.group(), largest.members.end) * CeilDiv(call.queries, largest.queries.end) *
         CeilDiv(call.value_depth, largest.value_cols.end);
}

void AttentionSchedule::ChooseUnit(const AttentionCall& call, int threads) {
  int64_t& kv_heads = largest.kv_heads.end = 1;
  const int64_t row_bytes = 4 * (call.keys + call.depth + call.value_depth);
  const int64_t most_rows = std::clamp(kUnitBytes / row_bytes, kUsualUnitRows, kMostUnitRows);
  const int64_t members = largest.members.end = EvenPiece(call.group(), most_rows, 1);
  largest.queries.end = EvenPiece(call.queries, most_rows / members, 1);
  largest.value_cols.end = call.value_depth;

  const double products = RealOf(call.batch) * RealOf(call.kv_heads) *
                          (RealOf(call.group()) * RealOf(call.queries) + kRowsWorthAFetch) *
                          RealOf(call.keys + 1) * RealOf(call.depth + call.value_depth);
  tasks = static_cast<int>(std::clamp<double>(products / kProductsPerTask, 1, threads));

  const bool interleaved = std::abs(call.k.head_bytes) < std::abs(call.k.row_bytes);
  if (interleaved && largest.rows() <= 2 * family.max_rows[0]) {
    const int64_t head_bytes = kBlockKeys * std::max<int64_t>(1, std::abs(call.k.head_bytes));
    const int64_t cuts =
        std::max(CeilDiv(tasks, CountUnits(call) / call.kv_heads),
                 CeilDiv(call.kv_heads, std::max<int64_t>(1, kMostBlockBytes / head_bytes)));
    // As many cuts for each task, if there are more than tasks.
    kv_heads = CeilDiv(call.kv_heads, cuts > tasks ? RoundUp(cuts, tasks) : cuts);
    kv_heads = std::min(kv_heads, kUsualUnitRows / largest.rows());
  }
  if (tasks > 1) CutUnitForTasks(call);
  units_ = CountUnits(call);
  tasks = static_cast<int>(std::min<int64_t>(tasks, units_));
}

// The keys of a query are never split, since its sums are one chain. The cuts that repeat the least
// work come first: heads, queries, members, and V's columns. They go on for as long as a finer one
// could still make the busiest task end sooner.
void AttentionSchedule::CutUnitForTasks(const AttentionCall& call) {
  // Under a causal mask, the last queries see this much more than the mean.
  const double skew =
      call.options->causal || call.has_mask
          ? RealOf(call.queries) / RealOf(std::max(2 * call.keys - call.queries, call.queries))
          : 0;
  AttentionUnit best = largest;
  double best_time = std::numeric_limits<double>::infinity();
  const auto may_improve = [&] {
    const double unit_time = RealOf(largest.kv_heads.end) *
                             RealOf(largest.rows() + kRowsWorthAFetch) *
                             RealOf(call.depth + largest.value_cols.end);
    const int64_t units = CountUnits(call);
    const int64_t rounds = CeilDiv(units, tasks);
    // Each two rounds pair long units with short ones.
    const bool unpaired = rounds % 2 == 1 && largest.queries.end < call.queries;
    const double time = unit_time * (RealOf(rounds) + (unpaired ? skew / RealOf(rounds) : 0));
    if (time < kFinerUnitThreshold * best_time) {
      best = largest;
      best_time = time;
    }
    return unit_time * RealOf(units) / tasks < kFinerUnitThreshold * best_time;
  };
  const auto cut = [&](int64_t& size, int64_t total, int64_t unit) {
    while (may_improve()) {
      if (size <= unit) return true;
      size = EvenPiece(total, RoundUp(size, unit) - unit, unit);
    }
    return false;
  };
  if (cut(largest.kv_heads.end, call.kv_heads, 1) && cut(largest.queries.end, call.queries, 1) &&
      cut(largest.members.end, call.group(), 1))
    cut(largest.value_cols.end, call.value_depth, kPanelWidth);
  largest = best;
}

void AttentionSchedule::ChooseTile(const AttentionCall& call) {
  const int64_t rows = largest.rows();
  // A tile's width divides a block of keys. If one tile can take every row, it is the widest such.
  tile_panels = rows <= family.max_rows[0] ? kBlockKeys / kPanelWidth : family.panels;
  while (rows <= family.max_rows[0] && family.max_rows[tile_panels - 1] < rows) tile_panels /= 2;
  tile_rows = static_cast<int>(EvenPiece(rows, family.max_rows[tile_panels - 1], 1));
  few_rows = rows <= 2 * family.max_rows[0];
  const HeadTensor& v = call.v;
  const bool loads_whole_vectors = (v.dtype == DType::kF32 || v.dtype == DType::kF16) &&
                                   v.element_bytes == BytesOf(v.dtype) &&
                                   call.value_depth % kPanelWidth == 0;
  values = few_rows && loads_whole_vectors ? Values::kInPlace : Values::kPacked;

  const int64_t tiles = CeilDiv(rows, tile_rows);
  const int64_t strip_cols = int64_t{tile_panels} * kPanelWidth;
  const int64_t unroll = TileKey().unroll;
  key_prefetch = {call.k, call.keys, largest.kv_heads.end, kBlockKeys / strip_cols,
                  tiles * (call.depth / unroll)};
  value_prefetch = {v, call.keys, largest.kv_heads.end, CeilDiv(largest.value_cols.end, strip_cols),
                    tiles * (kBlockKeys / unroll)};
}

void AttentionSchedule::LayOutScratch(const AttentionCall& call) {
  const auto reserve = [&](int64_t size) {
    return std::exchange(scratch.bytes, scratch.bytes + RoundUp(size, kCacheLineBytes));
  };
  constexpr int64_t kScoreRowBytes = kBlockKeys * sizeof(float);
  const int64_t rows = largest.kv_heads.end * largest.rows();
  const int64_t blocks = CeilDiv(call.keys, kBlockKeys);
  const int64_t cols = RoundUp(largest.value_cols.end, kPanelWidth);
  const int64_t deepest =
      std::max(RoundUp(call.depth, kPanelWidth), RoundUp(call.value_depth, kPanelWidth));
  kept_blocks = std::min(blocks, kMostScoreBytes / (rows * kScoreRowBytes) - 1);
  // An odd number of cache lines, so that a tile's rows fall in different sets.
  scratch.query_row_bytes = (CeilDiv(call.depth * 4, kCacheLineBytes) | 1) * kCacheLineBytes;
  scratch.queries = reserve(rows * scratch.query_row_bytes);
  scratch.blocks = reserve(blocks * int64_t{sizeof(KeyBlock)});
  scratch.scores = reserve(std::min(blocks, kept_blocks + 1) * rows * kScoreRowBytes);
  scratch.weights = reserve(largest.rows() * kScoreRowBytes);
  scratch.states = reserve(rows * int64_t{sizeof(SoftmaxRow)});
  scratch.totals = reserve(rows * int64_t{sizeof(WeightTotal)});
  scratch.sums = reserve(rows * cols * 4);
  scratch.tile_sums = reserve(tile_rows * kScoreRowBytes);
  scratch.panels = reserve(deepest * kScoreRowBytes);
  scratch.staging = reserve(deepest * kScoreRowBytes);
  scratch.gathered = reserve(call.has_key_rows ? deepest * kScoreRowBytes : 0);
  scratch.key_lines = reserve(key_prefetch.list_bytes());
  scratch.value_lines = reserve(value_prefetch.list_bytes());
}

AttentionUnit AttentionSchedule::Unit(const AttentionCall& call, int64_t index) const {
  const auto next = [&](int64_t total, int64_t size, bool backwards = false) {
    const int64_t pieces = CeilDiv(total, size);
    const int64_t piece = std::exchange(index, index / pieces) % pieces;
    const int64_t first = (backwards ? pieces - 1 - piece : piece) * size;
    return Range{first, std::min(total, first + size)};
  };
  AttentionUnit unit;
  unit.value_cols = next(call.value_depth, largest.value_cols.end);
  unit.members = next(call.group(), largest.members.end);
  if (tasks > 1) unit.kv_heads = next(call.kv_heads, largest.kv_heads.end);
  unit.queries = next(call.queries, largest.queries.end, /*backwards=*/true);
  // A lone task stays with one head, whose keys it has in cache.
  if (tasks == 1) unit.kv_heads = next(call.kv_heads, largest.kv_heads.end);
  unit.batch_index = index;
  return unit;
}

std::string AttentionSchedule::Describe(const AttentionCall& call) const {
  return StringPrintf(
      "%s%d heads over %d, %d queries, %d keys, depths %d and %d: kernel %s %dx%d. Units of %d "
      "key-value heads x %d query heads x %d queries x %d columns of V, on %d thread%s. V is %s.",
      call.batch > 1 ? StringPrintf("%d x ", call.batch) : "", call.heads, call.kv_heads,
      call.queries, call.keys, call.depth, call.value_depth, family.name, tile_rows,
      tile_panels * kPanelWidth, largest.kv_heads.end, largest.members.end, largest.queries.end,
      largest.value_cols.end, tasks, tasks == 1 ? "" : "s",
      values == Values::kInPlace ? "read in place" : "packed a block at a time");
}

}  // namespace kiln
