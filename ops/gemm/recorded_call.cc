#include "kiln/ops/gemm/recorded_call.h"

#include <bit>
#include <cstring>

#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/tensor/overlap.h"

namespace kiln {
namespace {

// Past this many outputs the arithmetic hides the rest. With more than one run of depth there may
// be only a few, or the layers of a model would each take a place in the plan cache.
constexpr uint64_t kMostOutputs = uint64_t{128} * 128;
constexpr uint64_t kMostDeepOutputs = 64;
// With very little depth, it takes more.
constexpr uint64_t kShallowDepth = 16;
constexpr uint64_t kMostShallowOutputs = 4 * kMostOutputs;

bool IsPlainMatrix(const Layout& layout) {
  return layout.rank == 2 && layout.format.kind() == TensorFormat::Kind::kDefault;
}

bool AreApart(const std::byte* a, Range a_bytes, const std::byte* b, Range b_bytes) {
  const auto distance = reinterpret_cast<intptr_t>(b) - reinterpret_cast<intptr_t>(a);
  return a != nullptr && (distance + b_bytes.begin >= a_bytes.end ||  //
                          distance + b_bytes.end <= a_bytes.begin);
}

bool IsRepeatable(const GemmOperand& operand, Access access) {
  return access == Access::kStrided || access == Access::kPanels ||
         (access == Access::kPacking && operand.kind == InputKind::kStrided);
}

}  // namespace

bool SmallCall::IsCandidate() const {
  const Layout& output = c.layout();
  const uint64_t outputs = static_cast<uint64_t>(output.extents[0]) * output.extents[1];
  const auto depth = static_cast<uint64_t>(a.layout().extents[1]);
  const uint64_t most = depth <= kRunDepth ? kMostOutputs : kMostDeepOutputs;
  return outputs <= (depth <= kShallowDepth ? kMostShallowOutputs : most) &&
         depth <= uint64_t{RecordedCall::kMostSegments} * kRunDepth &&
         a.kind() == InputKind::kStrided && IsPlainMatrix(output) && IsPlainMatrix(a.layout()) &&
         IsPlainMatrix(w.layout());
}

RecordedCall::Matrix RecordedCall::Matrix::Of(const Layout& layout) {
  return {internal::ByteBounds(layout),
          layout.dtype,
          {layout.extents[0], layout.extents[1]},
          {layout.strides[0], layout.strides[1]}};
}

inline bool RecordedCall::Matrix::Matches(const Layout& layout) const {
  return ((extents[0] ^ layout.extents[0]) | (extents[1] ^ layout.extents[1]) |
          (strides[0] ^ layout.strides[0]) | (strides[1] ^ layout.strides[1])) == 0 &&
         dtype == layout.dtype && IsPlainMatrix(layout);
}

inline const std::byte* RecordedCall::Source::Fetch(const std::byte* data, Engine& engine,
                                                    std::byte* scratch) {
  if (!packs) return data;
  lines.data = data;
  Packer(engine.cache())
      .PackBlock(lines, *format, {scratch + place.offset, place.size.panel_bytes});
  return scratch + place.offset;
}

bool RecordedCall::Repeat(const SmallCall& small, Engine& engine, std::byte* scratch) {
  const auto& [a, w, c] = matrices_;
  std::byte* const output = small.c.data();
  // As floats, a denormal would equal zero if the caller flushes them.
  const auto bits = [](float x, float y) { return std::bit_cast<uint64_t>(std::array{x, y}); };
  if (!ready_ || owner_ != small.owner || bits(alpha_, beta_) != bits(small.alpha, small.beta) ||
      small.a.kind() != InputKind::kStrided || !a.Matches(small.a.layout()) ||
      !w.Matches(small.w.layout()) || !c.Matches(small.c.layout()) || output == nullptr ||
      !AreApart(small.a.data(), a.bytes, output, c.bytes) ||
      !AreApart(small.w.data(), w.bytes, output, c.bytes))
    return false;
  const FpModeGuard guard(engine.flushes_denormals());
  const std::byte* const lhs =
      lhs_.Fetch((transposed_ ? small.w : small.a).data(), engine, scratch);
  const std::byte* const rhs =
      rhs_.Fetch((transposed_ ? small.a : small.w).data(), engine, scratch);
  args_.sums = scratch + sums_offset_;
  for (uint32_t rest = outputs_; rest != 0; rest &= rest - 1)
    args_.matrices[std::countr_zero(rest)].data = output;
  for (int i = 0; i < step_count_; ++i) {
    const Step& step = steps_[i];
    args_.a = lhs + step.a_offset;
    args_.a_tile_bytes = step.a_tile_bytes;
    args_.b = rhs + step.b_offset;
    args_.tiles = step.tiles;
    args_.row = step.row;
    args_.col = step.col;
    step.function(&args_);
  }
  engine.cache().CountHit();
  return true;
}

bool RecordedCall::Begin(const SmallCall& small, const GemmCall& call, const PreparedGemm& gemm,
                         const std::byte* scratch) {
  ready_ = false;
  const Schedule& schedule = gemm.schedule();
  const bool one_fetch = schedule.division.tasks == 1 && gemm.BlocksOf(0).size() == 1 &&
                         schedule.chunk_rows >= call.lhs.lines;
  if (!one_fetch || schedule.depth_block < call.lhs.depth || schedule.tile.prefetch_lines > 0 ||
      schedule.tile.decoding != TileKey::Decoding::kEveryTile ||
      !IsRepeatable(call.lhs, schedule.lhs) || !IsRepeatable(call.rhs, schedule.rhs))
    return false;
  owner_ = small.owner;
  alpha_ = small.alpha;
  beta_ = small.beta;
  transposed_ = schedule.transposed;
  matrices_ = {Matrix::Of(small.a.layout()), Matrix::Of(small.w.layout()),
               Matrix::Of(small.c.layout())};
  const GemmOperand& w = transposed_ ? call.lhs : call.rhs;
  if (w.kind == InputKind::kPacked) matrices_[1].bytes = {0, w.packed->data_bytes()};
  const auto source = [&](const GemmOperand& operand, Access access, const PanelFormat& format,
                          ScratchLayout::Operand place) {
    const bool packs = access == Access::kPacking;
    return Source{packs, operand, &format, place, packs ? scratch + place.offset : operand.data};
  };
  lhs_ = source(call.lhs, schedule.lhs, schedule.lhs_format, gemm.scratch().lhs);
  rhs_ = source(call.rhs, schedule.rhs, schedule.rhs_format, gemm.scratch().rhs);
  sums_offset_ = gemm.scratch().sums;
  call_ = &call;
  output_ = small.c.data();
  step_count_ = 0;
  return true;
}

void RecordedCall::Add(const TileKernel& kernel, const TileArgs& args) {
  // Such a microkernel needs more than its arguments, so the recording is spoilt.
  if (!kernel.has_epilogue) step_count_ = static_cast<int>(steps_.size());
  if (++step_count_ > std::ssize(steps_)) return;
  steps_[step_count_ - 1] = {kernel.function,   args.a - lhs_.recorded_at,
                             args.a_tile_bytes, args.b - rhs_.recorded_at,
                             args.tiles,        args.row,
                             args.col};
  if (step_count_ > 1) return;
  const int matrices = call_->epilogue.matrix_count;
  std::memcpy(&args_, &args, offsetof(TileArgs, matrices) + matrices * sizeof(MatrixRef));
  for (int i = 0; i == 0 || (segments_[i - 1].flags & Segment::kLast) == 0; ++i)
    segments_[i] = args.segments[i];
  args_.segments = segments_.data();
  outputs_ = 0;
  for (int i = 0; i < matrices; ++i) {
    const std::byte*& data = args_.matrices[i].data;
    if (data == output_) outputs_ |= 1U << i;
    if (!call_->IsScalar(i)) continue;
    std::memcpy(&scalars_[i], data, sizeof(scalars_[i]));
    data = reinterpret_cast<const std::byte*>(&scalars_[i]);
  }
}

}  // namespace kiln
