// A unit takes two passes over its blocks of keys, so that no sum is ever rescaled:
//
//  1. scores = Q K^T, masked. Each row's maximum rises.
//  2. weights = exp(scores - maximum), and sums += weights V.
//
// The output is the sums over the sum of the weights.
//
// The maximum and the integer sum of the weights have no order, and each element of `sums` is one
// chain over the keys, to which a masked key adds an exact zero. So it does not matter where the
// blocks fall, or which keys are masked between the others.
//
// That fails only if a masked key's value is not finite, since zero times that is NaN. Keys that
// every row masks are skipped. If a row still ends with a NaN, it runs again as a unit of its own.

#include "kiln/ops/attention/attention_loop.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "kiln/core/portable/softmax.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/portable/tile.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/attention/float_rows.h"

namespace kiln {
namespace {

constexpr int64_t kWeightRowBytes = kBlockKeys * sizeof(float);

SoftmaxFunction FindSoftmax(KernelProvider& provider, SoftmaxKey key) {
  const SoftmaxFunction generated = provider.FindSoftmax(key);
  return generated != nullptr ? generated : PortableSoftmax(key);
}

// The lanes are folded in vectors of four.
float HighestLane(const Columns<float>& lanes) {
  using Quad [[gnu::vector_size(16)]] = float;
  std::array<Quad, kPanelWidth / 4> quads;
  std::memcpy(&quads, &lanes, sizeof(lanes));
  const auto higher = [](Quad a, Quad b) { return a < b ? b : a; };
  const Quad highest = higher(higher(quads[0], quads[1]), higher(quads[2], quads[3]));
  return std::max(std::max(highest[0], highest[1]), std::max(highest[2], highest[3]));
}

TileKey KeyOfScores(const AttentionCall& call, const AttentionSchedule& schedule) {
  using Spacing = MatrixShape::Spacing;
  const DType type = CacheReader::TypeOfKeys(call, schedule);
  const bool constant_depth = call.depth > 0 && call.depth <= kRunDepth;
  TileKey key = {
      .family = IndexOf(schedule.family), .segmented = !constant_depth, .b_stored = type};
  if (constant_depth) {
    key.steps = static_cast<int16_t>(call.depth);
    key.a_row_bytes = static_cast<int16_t>(schedule.scratch.query_row_bytes);
  }
  key.listed_prefetches = schedule.key_prefetch.lines_per_turn();
  key.a_step_bytes = sizeof(float);
  key.b_step_bytes = static_cast<int16_t>(CacheReader::KeyStepBytes(type));
  EpilogueKey& epilogue = key.epilogue;
  epilogue.matrices[epilogue.matrix_count++] = {DType::kF32, Spacing::kStrided, Spacing::kAdjacent};
  if (call.options->soft_cap > 0) {
    epilogue.steps[epilogue.step_count++] = {EpilogueOp::kTanh, 0};
    epilogue.steps[epilogue.step_count++] = {EpilogueOp::kMultiply, 1};
    epilogue.matrices[epilogue.matrix_count++] = {DType::kF32};
  }
  return key;
}

// It has no epilogue: its sums stay open from one block to the next.
TileKey KeyOfSums(const AttentionCall& call, const AttentionSchedule& schedule) {
  TileKey key = {.family = IndexOf(schedule.family),
                 .segmented = true,
                 .suspends = true,
                 .b_stored = CacheReader::TypeOfValues(call, schedule),
                 .listed_prefetches = schedule.value_prefetch.lines_per_turn(),
                 .a_row_bytes = kWeightRowBytes,
                 .a_step_bytes = sizeof(float)};
  if (schedule.values == AttentionSchedule::Values::kInPlace) {
    key.b_layout = TileKey::BLayout::kRows;
    key.b_panel_bytes = static_cast<int16_t>(kPanelWidth * BytesOf(key.b_stored));
  } else {
    key.b_step_bytes = kPanelStepBytes;
  }
  return key;
}

}  // namespace

AttentionKernels::AttentionKernels(const AttentionCall& call, const AttentionSchedule& schedule,
                                   KernelProvider& provider)
    : maxima(FindSoftmax(provider, {SoftmaxKey::Stage::kMaxima})),
      weights(FindSoftmax(provider, {SoftmaxKey::Stage::kWeights})),
      half_of_weights(FindSoftmax(provider, {SoftmaxKey::Stage::kWeights, kBlockKeys / 2})),
      schedule_(schedule),
      provider_(provider),
      scores_{KeyOfScores(call, schedule)},
      sums_{KeyOfSums(call, schedule)} {}

const AttentionKernels::Tile& AttentionKernels::Find(const TileKernel*& slot, Tile& tile,
                                                     int64_t rows, int64_t panels) {
  tile.key.rows = static_cast<uint8_t>(rows);
  tile.key.cols = static_cast<uint8_t>(panels * kPanelWidth);
  if (slot == nullptr) slot = &provider_.FindTile(tile.key);
  tile.kernel = slot;
  return tile;
}

const AttentionKernels::Tile& AttentionKernels::Scores(int64_t rows, int64_t panels) {
  return Find(score_kernels_[rows][panels], scores_, rows, panels);
}

const AttentionKernels::Tile& AttentionKernels::Sums(int64_t rows, int64_t panels) {
  return Find(sum_kernels_[rows][panels], sums_, rows, panels);
}

void AttentionKernels::FindFor(const AttentionUnit& unit) {
  const int64_t tile_rows = schedule_.tile_rows;
  const int64_t panels = CeilDiv(unit.value_cols.size(), kPanelWidth);
  for (const int64_t rows :
       {std::min(unit.rows(), tile_rows), unit.rows() % tile_rows, int64_t{1}}) {
    if (rows == 0) continue;
    for (int width = 1; width <= schedule_.tile_panels; ++width) Scores(rows, width);
    if (panels >= schedule_.tile_panels) Sums(rows, schedule_.tile_panels);
    if (panels % schedule_.tile_panels != 0) Sums(rows, panels % schedule_.tile_panels);
  }
}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only what the kernels read is set.
AttentionLoop::AttentionLoop(const AttentionCall& call, const AttentionSchedule& schedule,
                             KernelProvider& provider, std::byte* scratch)
    : whole_call_(call),
      schedule_(schedule),
      scratch_(scratch),
      states_(reinterpret_cast<SoftmaxRow*>(scratch + schedule.scratch.states)),
      totals_(reinterpret_cast<WeightTotal*>(scratch + schedule.scratch.totals)),
      weights_(reinterpret_cast<float*>(scratch + schedule.scratch.weights)),
      key_lines_(reinterpret_cast<int64_t*>(scratch + schedule.scratch.key_lines)),
      value_lines_(reinterpret_cast<int64_t*>(scratch + schedule.scratch.value_lines)),
      kernels_(call, schedule, provider),
      reader_(schedule, provider, scratch),
      whole_depth_{.steps = call.depth, .flags = Segment::kFinish | Segment::kLast} {
  for (TileArgs* args : {&score_args_, &sum_args_}) {
    std::memset(args, 0, offsetof(TileArgs, matrices));
    args->a_step_bytes = sizeof(float);
  }
  score_args_.a_row_bytes = schedule.scratch.query_row_bytes;
  score_args_.segments = &whole_depth_;
  score_args_.sums = scratch + schedule.scratch.tile_sums;
  score_args_.matrices[1] = {reinterpret_cast<const std::byte*>(&call.options->soft_cap), 0, 0};
  sum_args_.a_row_bytes = kWeightRowBytes;
  sum_args_.segments = seen_keys_.data();
  schedule.key_prefetch.WriteList(call.k, key_lines_);
  schedule.value_prefetch.WriteList(call.v, value_lines_);
}

void AttentionLoop::Run(const AttentionUnit& unit) {
  call_ = whole_call_.InBatch(unit.batch_index);
  unit_ = unit;
  kernels_.FindFor(unit);
  RunOnce();
  if (all_rows() == 1) return;
  const auto spoilt = has_nan_;
  for (int64_t row = 0; row < all_rows(); ++row) {
    if (!spoilt[row]) continue;
    unit_ = UnitOfRow(row);
    RunOnce();
    unit_ = unit;
  }
}

void AttentionLoop::RunOnce() {
  LocateRows();
  const absl::Span<const KeyBlock> blocks =
      KeyMask(call_, unit_)
          .ListBlocks(reinterpret_cast<KeyBlock*>(scratch_ + schedule_.scratch.blocks));
  LoadQueries();
  FindMaxima(blocks);
  StartWeights();
  SumValues(blocks);
  StoreRows();
}

AttentionUnit AttentionLoop::UnitOfRow(int64_t row) const {
  const auto only = [](Range range, int64_t index) {
    return Range{range.begin + index, range.begin + index + 1};
  };
  const int64_t members = unit_.members.size();
  return {unit_.batch_index, only(unit_.kv_heads, row / unit_.rows()),
          only(unit_.members, row % members), only(unit_.queries, row % unit_.rows() / members),
          unit_.value_cols};
}

// Whole tiles, so that the mask does not decide which microkernels are needed.
Range AttentionLoop::RowsOf(const KeyBlock& block) const {
  if (block.queries == unit_.queries) return {0, unit_.rows()};
  const int64_t members = unit_.members.size();
  const int64_t first = (block.queries.begin - unit_.queries.begin) * members;
  const int64_t end = (block.queries.end - unit_.queries.begin) * members;
  return {first - first % schedule_.tile_rows,
          std::min(unit_.rows(), RoundUp(end, schedule_.tile_rows))};
}

// Calls call(first row, rows in a tile, tiles).
template <typename Call>
void AttentionLoop::ForEachRunOfTiles(Range rows, Call call) const {
  const int64_t height = schedule_.tile_rows;
  const int64_t tiles = rows.size() == height ? 1 : rows.size() / height;
  if (tiles > 0) call(rows.begin, height, tiles);
  if (tiles * height < rows.size())
    call(rows.begin + tiles * height, rows.size() - tiles * height, 1);
}

float* AttentionLoop::ScoresOf(int64_t block_index, int64_t kv_head) const {
  const int64_t slot = std::min(block_index, schedule_.kept_blocks);
  return reinterpret_cast<float*>(scratch_ + schedule_.scratch.scores) +
         (slot * all_rows() + FirstRowOf(kv_head)) * kBlockKeys;
}

int64_t AttentionLoop::StripCols(int64_t first_col) const {
  return std::min<int64_t>(int64_t{schedule_.tile_panels} * kPanelWidth,
                           RoundUp(unit_.value_cols.size() - first_col, kPanelWidth));
}

// The sums lie strip by strip, and each strip row by row.
float* AttentionLoop::SumsOf(int64_t row, int64_t first_col) const {
  return reinterpret_cast<float*>(scratch_ + schedule_.scratch.sums) + first_col * all_rows() +
         row * StripCols(first_col);
}

const std::byte* AttentionLoop::NextBlock(const HeadTensor& tensor,
                                          absl::Span<const KeyBlock> blocks, int64_t index) const {
  return tensor.Row(unit_.kv_heads.begin,
                    blocks[index + 1 < std::ssize(blocks) ? index + 1 : 0].first_row);
}

// The rows may lie far apart. Asked for together, they arrive together.
void AttentionLoop::LocateRows() {
  int64_t row = 0;
  for (int64_t kv_head = unit_.kv_heads.begin; kv_head < unit_.kv_heads.end; ++kv_head) {
    const int64_t first_head = kv_head * call_.group();
    for (int64_t query = unit_.queries.begin; query < unit_.queries.end; ++query) {
      for (int64_t member = unit_.members.begin; member < unit_.members.end; ++member, ++row) {
        query_rows_[row] = call_.q.Row(first_head + member, query);
        output_rows_[row] = const_cast<std::byte*>(call_.output.Row(first_head + member, query));
        for (int64_t i = 0; i < call_.depth; i += kPanelWidth)
          __builtin_prefetch(query_rows_[row] + i * call_.q.element_bytes);
        for (int64_t i = unit_.value_cols.begin; i < unit_.value_cols.end; i += kPanelWidth)
          __builtin_prefetch(output_rows_[row] + i * call_.output.element_bytes);
      }
    }
  }
}

void AttentionLoop::LoadQueries() {
  const int64_t rows = all_rows();
  LoadFloatRows(absl::MakeSpan(query_rows_).first(rows), call_.q.dtype, call_.q.element_bytes,
                call_.depth, call_.query_factor,
                reinterpret_cast<float*>(scratch_ + schedule_.scratch.queries),
                schedule_.scratch.query_row_bytes / int64_t{sizeof(float)});
  std::memset(states_, 0, rows * sizeof(SoftmaxRow));
  std::fill_n(totals_, rows, WeightTotal());
  // Finite, so that a row with no keys gets weights of zero.
  for (int64_t row = 0; row < rows; ++row)
    states_[row].maxima.fill(std::numeric_limits<float>::lowest());
}

void AttentionLoop::FindMaxima(absl::Span<const KeyBlock> blocks) {
  for (int64_t i = 0; i < std::ssize(blocks); ++i) {
    // V mostly lies as K does, so K's list serves for its first block too.
    const std::byte* const next =
        NextBlock(i + 1 < std::ssize(blocks) ? call_.k : call_.v, blocks, i);
    const Range rows = RowsOf(blocks[i]);
    for (int64_t kv_head = unit_.kv_heads.begin; kv_head < unit_.kv_heads.end; ++kv_head) {
      float* const scores = ScoresOf(i, kv_head);
      ComputeScores(blocks[i], kv_head, next, scores);
      const SoftmaxArgs args = {scores + rows.begin * kBlockKeys, nullptr,
                                states_ + FirstRowOf(kv_head) + rows.begin, rows.size()};
      kernels_.maxima(&args);
    }
  }
}

void AttentionLoop::ComputeScores(const KeyBlock& block, int64_t kv_head,
                                  const std::byte* next_keys, float* scores) {
  const int64_t head_index = kv_head - unit_.kv_heads.begin;
  const CacheReader::Panels keys = reader_.Keys(call_, kv_head, block);
  const Range rows = RowsOf(block);
  TileArgs& args = score_args_;
  args.b_panel_bytes = keys.panel_bytes;
  args.b_step_bytes = keys.step_bytes;
  args.matrices[0] = {reinterpret_cast<std::byte*>(scores), kWeightRowBytes, sizeof(float)};
  // The mask overwrites the scores of the panels that no row sees.
  const int64_t end = CeilDiv(std::bit_width(block.seen), kPanelWidth);
  for (int64_t panel = std::countr_zero(block.seen) / kPanelWidth, strip = 0; panel < end;
       panel += schedule_.tile_panels) {
    const int64_t panels = std::min<int64_t>(schedule_.tile_panels, end - panel);
    schedule_.key_prefetch.Aim(key_lines_, head_index, strip++, next_keys, args);
    args.b = keys.data + panel * keys.panel_bytes;
    args.col = panel * kPanelWidth;
    ForEachRunOfTiles(rows, [&](int64_t first, int64_t height, int64_t tiles) {
      args.a =
          scratch_ + schedule_.scratch.queries + (FirstRowOf(kv_head) + first) * args.a_row_bytes;
      args.a_tile_bytes = height * args.a_row_bytes;
      args.row = first;
      args.tiles = tiles;
      const auto& [key, kernel] = kernels_.Scores(height, panels);
      if (kernel->has_epilogue)
        kernel->function(&args);
      else
        RunTilesWithPortableHelp(*kernel, key, args);
    });
  }
  if (!block.plain) KeyMask(call_, unit_).Apply(block, kv_head, rows, scores);
}

// Finishes each row's maximum, and adds the weight of its sink, as that of a block with one key.
void AttentionLoop::StartWeights() {
  const TensorView& sinks = call_.options->sinks;
  for (int64_t row = 0; row < all_rows(); ++row) {
    float& maximum = states_[row].maxima[0] = HighestLane(states_[row].maxima);
    if (sinks.rank() == 0) continue;
    std::fill_n(weights_, kBlockKeys, -std::numeric_limits<float>::infinity());
    weights_[0] = static_cast<float>(
        ReadElement(sinks.data(), sinks.dtype(), HeadOf(UnitOfRow(row)) * sinks.stride(0)));
    maximum = std::max(maximum, weights_[0]);
    const SoftmaxArgs args = {weights_, weights_, states_ + row, 1};
    kernels_.weights(&args);
    totals_[row].sink_is_nan = std::isnan(weights_[0]);
  }
}

void AttentionLoop::SumValues(absl::Span<const KeyBlock> blocks) {
  std::fill_n(SumsOf(0, 0), all_rows() * RoundUp(unit_.value_cols.size(), kPanelWidth), 0.0F);
  for (int64_t i = 0; i < std::ssize(blocks); ++i) {
    const std::byte* const next = NextBlock(call_.v, blocks, i);
    if (i % kMostBlocksSummed == kMostBlocksSummed - 1)
      MoveSumsToTotals();  // A sink counts as one.
    const Range rows = RowsOf(blocks[i]);
    for (int64_t kv_head = unit_.kv_heads.begin; kv_head < unit_.kv_heads.end; ++kv_head) {
      float* const scores = ScoresOf(i, kv_head);
      if (i >= schedule_.kept_blocks)
        ComputeScores(blocks[i], kv_head, NextBlock(call_.k, blocks, i), scores);
      const SoftmaxArgs args = {scores + rows.begin * kBlockKeys,
                                weights_ + rows.begin * kBlockKeys,
                                states_ + FirstRowOf(kv_head) + rows.begin, rows.size()};
      (blocks[i].seen >> kBlockKeys / 2 == 0 ? kernels_.half_of_weights : kernels_.weights)(&args);
      AddValues(blocks[i], kv_head, next);
    }
  }
  MoveSumsToTotals();
}

// A segment for each stretch of keys that some row sees. Together they go on with one chain.
void AttentionLoop::ListSeenKeys(const KeyBlock& block, int64_t step_bytes) {
  Segment* next = seen_keys_.data();
  for (int64_t lane = 0; lane < kBlockKeys && block.seen >> lane != 0;) {
    lane += std::countr_zero(block.seen >> lane);
    const int64_t count = std::countr_one(block.seen >> lane);
    *next++ = {lane * int64_t{sizeof(float)}, lane * step_bytes, count, 0};
    lane += count;
  }
  seen_keys_[0].flags |= Segment::kResume;
  next[-1].flags |= Segment::kSuspend | Segment::kLast;
}

void AttentionLoop::AddValues(const KeyBlock& block, int64_t kv_head,
                              const std::byte* next_values) {
  const CacheReader::Panels values = reader_.Values(call_, kv_head, block, unit_.value_cols);
  ListSeenKeys(block, values.step_bytes);
  TileArgs& args = sum_args_;
  args.b_panel_bytes = values.panel_bytes;
  args.b_step_bytes = values.step_bytes;
  for (int64_t col = 0, strip = 0; col < unit_.value_cols.size(); col += StripCols(col)) {
    schedule_.value_prefetch.Aim(value_lines_, kv_head - unit_.kv_heads.begin, strip++, next_values,
                                 args);
    args.b = values.data + col / kPanelWidth * values.panel_bytes;
    ForEachRunOfTiles(RowsOf(block), [&](int64_t first, int64_t height, int64_t tiles) {
      const auto& [key, kernel] = kernels_.Sums(height, StripCols(col) / kPanelWidth);
      args.a = reinterpret_cast<std::byte*>(weights_ + first * kBlockKeys);
      args.a_tile_bytes = height * kWeightRowBytes;
      args.sums = reinterpret_cast<std::byte*>(SumsOf(FirstRowOf(kv_head) + first, col));
      args.sums_tile_bytes = height * key.sums_row_bytes();
      args.tiles = tiles;
      if (kernel->function != nullptr)
        kernel->function(&args);
      else
        RunTilesWithPortableHelp(*kernel, key, args);
    });
  }
}

void AttentionLoop::MoveSumsToTotals() {
  RunVectorized([states = states_, totals = totals_, rows = all_rows()](auto /*target*/) {
    const auto take = [](Columns<int32_t>& lanes) {
      int64_t sum = 0;
      for (const int32_t lane : lanes) sum += lane;
      lanes = {};
      return sum;
    };
    for (int64_t row = 0; row < rows; ++row) {
      totals[row].high += take(states[row].high);
      totals[row].low += take(states[row].low);
    }
  });
}

void AttentionLoop::StoreRows() {
  const int64_t rows = all_rows();
  std::array<float, kMostUnitRows> divisors;
  for (int64_t row = 0; row < rows; ++row) {
    // The largest weight is 1, so only a row with no keys has less in all.
    const double total = static_cast<double>(totals_[row].high) * 0x1p-20 +
                         static_cast<double>(totals_[row].low) * 0x1p-42;
    divisors[row] = totals_[row].sink_is_nan ? NAN : std::max(static_cast<float>(total), 1.0F);
  }
  has_nan_ = {};
  const Range cols = unit_.value_cols;
  for (int64_t col = 0; col < cols.size(); col += StripCols(col)) {
    StoreQuotients(SumsOf(0, col), StripCols(col), divisors.data(),
                   {cols.begin + col, std::min(cols.end, cols.begin + col + StripCols(col))},
                   absl::MakeSpan(output_rows_).first(rows), call_.output.dtype,
                   call_.output.element_bytes, has_nan_.data());
  }
}

}  // namespace kiln
