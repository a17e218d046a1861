#include "kiln/ops/gemm/recorded_call.h"

#include <bit>
#include <cstring>

#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/core/tensor/overlap.h"

namespace kiln {
namespace {

// Past this many rows or columns, or one run of depth, the arithmetic hides the rest.
constexpr uint64_t kMaxLines = 128;

constexpr int64_t kReplayPanelBytes = 32 << 10;

struct Table {
  alignas(kCacheLineBytes) std::array<std::byte, kReplayPanelBytes> panels;
  std::array<Replay, 32> replays;
};

bool IsPlainMatrix(const Layout& layout) {
  return layout.rank == 2 && layout.format.kind() == TensorFormat::Kind::kDefault;
}

bool AreApart(const std::byte* a, Range a_bytes, const std::byte* b, Range b_bytes) {
  const auto distance = reinterpret_cast<intptr_t>(b) - reinterpret_cast<intptr_t>(a);
  return a != nullptr && (distance + b_bytes.begin >= a_bytes.end ||  //
                          distance + b_bytes.end <= a_bytes.begin);
}

}  // namespace

Replay* Replay::For(const Call& call) {
  const Layout& c = call.c.layout();
  const auto rows = static_cast<uint64_t>(c.extents[0]);
  const auto cols = static_cast<uint64_t>(c.extents[1]);
  const auto depth = static_cast<uint64_t>(call.a.layout().extents[1]);
  if (rows > kMaxLines || cols > kMaxLines || depth > kRunDepth || !IsPlainMatrix(c) ||
      call.a.kind() != InputKind::kStrided || !IsPlainMatrix(call.a.layout()) ||
      !IsPlainMatrix(call.w.layout()))
    return nullptr;
  Table* const own = ThreadState<Table>();
  if (own == nullptr) return nullptr;
  const uint64_t hash = (call.owner ^ rows << 20 ^ cols << 30 ^ depth << 40) * 0x9E3779B97F4A7C15;
  return &own->replays[hash >> 59];
}

bool Replay::Matrix::Matches(const Layout& layout) const {
  return ((extents[0] ^ layout.extents[0]) | (extents[1] ^ layout.extents[1]) |
          (strides[0] ^ layout.strides[0]) | (strides[1] ^ layout.strides[1])) == 0 &&
         dtype == layout.dtype;
}

bool Replay::Run(const Call& call, Engine& engine) {
  const auto& [a, w, c] = matrices_;
  std::byte* const output = call.c.data();
  // As floats, a denormal would equal zero if the caller flushes them.
  const auto bits = [](float x, float y) { return std::bit_cast<uint64_t>(std::array{x, y}); };
  if (!ready_ || owner_ != call.owner || bits(alpha_, beta_) != bits(call.alpha, call.beta) ||
      !a.Matches(call.a.layout()) || !w.Matches(call.w.layout()) || !c.Matches(call.c.layout()) ||
      output == nullptr || !AreApart(call.a.data(), a.bytes, output, c.bytes) ||
      !AreApart(call.w.data(), w.bytes, output, c.bytes))
    return false;
  const FpModeGuard guard(engine.flushes_denormals());
  const std::byte* left = (transposed_ ? call.w : call.a).data();
  const std::byte* right = (transposed_ ? call.a : call.w).data();
  if (packs_right_) {
    right_.data = right;
    std::byte* const panels = ThreadState<Table>()->panels.data();  // This replay is in it.
    right = panels;
    Packer(engine.cache()).PackBlock(right_, right_format_, {panels, right_panel_bytes_});
  }
  for (uint32_t rest = outputs_; rest != 0; rest &= rest - 1)
    args_.matrices[std::countr_zero(rest)].data = output;
  for (int i = 0; i < step_count_; ++i) {
    const Step& step = steps_[i];
    args_.a = left + step.a_offset;
    args_.a_tile_bytes = step.a_tile_bytes;
    args_.b = right + step.b_offset;
    args_.tiles = step.tiles;
    args_.row = step.row;
    args_.col = step.col;
    step.function(&args_);
  }
  engine.cache().CountHit();
  return true;
}

void Replay::Expect(const Call& call) {
  ready_ = false;
  owner_ = call.owner;
  alpha_ = call.alpha;
  beta_ = call.beta;
  const auto note = [](const std::byte* data, const Layout& layout) {
    return Matrix{data,
                  {},
                  layout.dtype,
                  {layout.extents[0], layout.extents[1]},
                  {layout.strides[0], layout.strides[1]}};
  };
  matrices_ = {note(call.a.data(), call.a.layout()), note(call.w.data(), call.w.layout()),
               note(call.c.data(), call.c.layout())};
}

bool Replay::Begin(const Product& product, const Schedule& schedule, int64_t right_scratch_bytes) {
  const bool one_block = schedule.block_rows >= product.left.lines &&
                         schedule.block_cols >= product.right.lines && !schedule.tile.segmented;
  packs_right_ = schedule.right == Access::kScratch;
  if (product.kind != ProductKind::kF32 || !one_block || schedule.tasks != 1 ||
      schedule.tile.decoding != TileKey::Decoding::kEveryTile ||
      (schedule.left != Access::kInPlace && schedule.left != Access::kPanels) ||
      (packs_right_ &&
       (product.right.kind != InputKind::kStrided || right_scratch_bytes > kReplayPanelBytes)))
    return false;
  transposed_ = schedule.transposed;
  for (Matrix& matrix : matrices_) {
    matrix.bytes = internal::ByteBounds({matrix.dtype,
                                         2,
                                         {},
                                         {matrix.extents[0], matrix.extents[1]},
                                         {matrix.strides[0], matrix.strides[1]}});
  }
  const Side& w = transposed_ ? product.left : product.right;
  if (w.kind == InputKind::kPacked) matrices_[1].bytes = {0, w.packed->data_bytes()};
  right_data_ = matrices_[transposed_ ? 0 : 1].data;
  product_ = &product;
  step_count_ = 0;
  return true;
}

void Replay::NotePacking(const Side& right, const PanelFormat& format, PanelTarget target) {
  right_ = right;
  right_format_ = format;
  right_panel_bytes_ = target.panel_bytes;
  right_data_ = target.data;
}

void Replay::NoteKernel(const TileKernel& kernel, const TileArgs& args) {
  if (!kernel.has_epilogue || kernel.segmented) step_count_ = static_cast<int>(steps_.size());
  if (++step_count_ > std::ssize(steps_)) return;
  steps_[step_count_ - 1] = {kernel.function,   args.a - matrices_[transposed_ ? 1 : 0].data,
                             args.a_tile_bytes, args.b - right_data_,
                             args.tiles,        args.row,
                             args.col};
  if (step_count_ > 1) return;
  std::memcpy(&args_, &args,
              offsetof(TileArgs, matrices) + product_->epilogue.matrix_count * sizeof(MatrixRef));
  outputs_ = 0;
  for (int i = 0; i < product_->epilogue.matrix_count; ++i) {
    const std::byte*& data = args_.matrices[i].data;
    if (data == matrices_[2].data) outputs_ |= 1U << i;
    if (!product_->IsScalar(i)) continue;
    std::memcpy(&scalars_[i], data, sizeof(scalars_[i]));
    data = reinterpret_cast<const std::byte*>(&scalars_[i]);
  }
}

}  // namespace kiln
