// Addresses and loads a tile's operands, so that a dot recipe need not know how they are stored. A
// vector of B is loaded as it is, widened from f16 or bf16, or unpacked from block-quantised codes:
// a shift and a mask for each piece of a code, and then a byte shuffle if there is a codebook.
// Where a strip is decoded once, its decoder stores each such vector, and its tiles only load them.

#include "kiln/jit/tile/tile_frame.h"

#include <cstddef>

#include "kiln/jit/emit/element_access.h"

namespace kiln {

RunningValues::RunningValues(Emitter& e, int count, bool in_registers)
    : e_(e),
      taken_(e.TakeVecs(in_registers ? count : 0, /*highest=*/true)),
      registers_(taken_.begin(), taken_.end()) {
  for (int i = 0; i < count && !in_registers; ++i) locals_.push_back(e.NewLocal(e.vector_bytes()));
}

RunningValues::RunningValues(Emitter& e, const Accumulators& acc) : e_(e) {
  for (int row = 0; row < acc.rows(); ++row) {
    for (int vector = 0; vector < acc.vectors(); ++vector) registers_.push_back(acc(row, vector));
  }
}

void RunningValues::Set(int index, Vec value) const {
  if (registers_.empty())
    e_.Store(locals_[index], value, 0, e_.vector_bytes());
  else if (value != registers_[index])
    e_.Lanewise(LaneOp::kCopy, registers_[index], value, value);
}

DepthCursor::DepthCursor(Emitter& e, int lines, Distance line, Distance step)
    : e_(e), line_(line), step_(step) {
  const int count = line.baked == TileKey::kAtRunTime ? lines : 1;
  pointers_.reserve(count);
  for (int i = 0; i < count; ++i) pointers_.push_back(e.TakeGp());
}

void DepthCursor::SpreadFromFirst() {
  for (size_t i = 1; i < pointers_.size(); ++i) {
    e_.Set(pointers_[i], pointers_[i - 1]);
    e_.Add(pointers_[i], line_.argument);
  }
}

Address DepthCursor::At(int line, int step) const {
  return {pointers_[line_.baked == TileKey::kAtRunTime ? line : 0],
          origin_ + line * line_.baked + step * step_.baked};
}

Address DepthCursor::Ahead(int line, int step, Gp scratch) {
  const Address address = At(line, step);
  if (step_.baked != TileKey::kAtRunTime) return address;
  e_.Set(scratch, step);
  e_.Multiply(scratch, step_.argument);
  e_.Add(scratch, address.base);
  return {scratch, address.offset};
}

void DepthCursor::AfterStep() {
  if (step_.baked != TileKey::kAtRunTime) return;
  for (const ScopedGp& pointer : pointers_) e_.Add(pointer, step_.argument);
}

void DepthCursor::Advance(int64_t bytes) {
  if (bytes == 0) return;
  for (const ScopedGp& pointer : pointers_) e_.Add(pointer, bytes);
}

TileFrame::TileFrame(Emitter& emitter, const TileKey& tile_key, const Accumulators& accumulators,
                     Gp decoded)
    : e(emitter),
      key(tile_key),
      acc(accumulators),
      a(e, std::max<int>(key.rows, 1),
        {key.a_row_bytes, e.Argument(offsetof(TileArgs, a_row_bytes))},
        {key.a_step_bytes, e.Argument(offsetof(TileArgs, a_step_bytes))}),
      b(e, key.panels(), {key.b_panel_bytes, e.Argument(offsetof(TileArgs, b_panel_bytes))},
        {key.b_step_bytes, e.Argument(offsetof(TileArgs, b_step_bytes))}),
      decoded_(decoded) {}

void TileFrame::AfterTurn(int steps) {
  const int64_t depth = int64_t{steps} * key.kernel_family().depth_group();
  const int64_t blocks = depth / key.quant.block_depth;
  a.Advance(key.quantized() ? blocks * key.activations().block_bytes() : steps * key.a_step_bytes);
  if (key.expands()) return;  // The recipe has moved on, to read the next header.
  // Where a span has several blocks, the block recipe moves past its header.
  b.Advance(key.quant.span_blocks == 1 ? key.BytesOfB(depth) : blocks * key.quant.block_bytes());
  if (key.decoding != TileKey::Decoding::kEveryTile) e.Add(decoded_, key.DecodedBytes(depth));
}

Address TileFrame::DecodedAt(int vector, int index) const {
  const int64_t first = block_ * key.DecodedBytes(key.quant.block_depth);
  return {decoded_, first + index * key.sums_row_bytes() + vector * e.vector_bytes()};
}

void TileFrame::Decode(Vec d, int vector, int index, absl::FunctionRef<void()> decode) {
  const Address kept = DecodedAt(vector, index);
  if (decodes())
    decode();
  else
    e.Load(d, kept, e.vector_bytes());
  if (key.decoding == TileKey::Decoding::kToScratch) e.Store(kept, d, 0, e.vector_bytes());
}

Address TileFrame::FieldOfB(int vector, int at, int bytes) const {
  const int col = vector * e.lanes();
  return b.At(col / kPanelWidth, 0) + (at + col % kPanelWidth * bytes);
}

int TileFrame::SpareVecs() const {
  if (key.quantized()) return 3;
  return key.b_stored == DType::kBF16 ? 1 : 0;
}

void TileFrame::LoadB(Vec d, int vector, int step) {
  if (key.kernel_family().decoded_parts() == 1)
    Decode(d, vector, step, [&] { LoadStoredB(d, vector, step); });
  else
    LoadStoredB(d, vector, step);
}

void TileFrame::LoadStoredB(Vec d, int vector, int step) {
  const int step_at = step * key.b_step_bytes;
  if (key.quantized() || (key.expands() && !key.quant.empty())) {
    LoadCodes(d, vector, step);
  } else if (key.b_stored == DType::kF16) {
    LoadLanes(e, d, {DType::kF16, FieldOfB(vector, step_at, 2), e.lanes()}, /*as_float=*/true);
  } else if (key.b_stored == DType::kBF16) {
    // Two depths share a word, and a turn starts at the first of them.
    e.Load(d, FieldOfB(vector, step / 2 * kPanelStepBytes, 4), e.vector_bytes());
    if (step % 2 == 0)
      e.Lanewise(LaneOp::kShiftLeft, d, d, VecSource::Splat(16));
    else
      e.Lanewise(LaneOp::kAnd, d, d, VecSource::Splat(0xFFFF0000));
  } else {
    const bool padded = key.b_layout == TileKey::BLayout::kPanels || key.expands();
    e.Load(d, FieldOfB(vector, step_at, 4), padded ? e.vector_bytes() : 4 * acc.ColumnsIn(vector));
  }
}

void TileFrame::BeginBlock(int block) {
  block_ = block;
  if (key.quantized()) a.SetOrigin(block * key.activations().block_bytes());
}

bool TileFrame::ScalesLevels() const {
  constexpr int kLargestNibble = 15;
  const QuantLayout& quant = key.quant;
  // Sums of pairs would overflow.
  return key.decoding != TileKey::Decoding::kEveryTile &&
         key.kernel_family().recipe != Recipe::kPairDot &&
         quant.block_scales == QuantLayout::BlockScales::kNibbles && quant.zero == 0 &&
         LargestLevel(quant) * kLargestNibble <= INT8_MAX;
}

bool TileFrame::CentresCodebook() const {
  const KernelFamily& family = key.kernel_family();
  const QuantLayout& quant = key.quant;
  return family.isa == Isa::kAvx2 && family.recipe == Recipe::kWideningDot && key.rows == 1 &&
         key.decoding == TileKey::Decoding::kEveryTile && quant.has_codebook() &&
         std::max<int>(quant.zero, LargestLevel(quant) - quant.zero) <= INT8_MAX;
}

uint32_t TileFrame::CodeConstant() const {
  if (key.quant.bits < 8) return CodePackingOf(key.quant.bits).pieces[0].mask();
  return LevelBias(key.kernel_family(), key.quant) * 0x01010101U;
}

ScopedVec TileFrame::LoadCodebook() {
  const Codebook& codebook = CodebookOf(key.quant);
  std::vector<uint8_t> bytes(e.vector_bytes());
  const int bias = CentresCodebook() ? key.quant.zero : LevelBias(key.kernel_family(), key.quant);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = codebook.entries[i % kSliceBytes] - bias;
  ScopedVec table = e.TakeVec();
  e.Lanewise(LaneOp::kCopy, table, table, e.NewTable(bytes));
  return table;
}

void TileFrame::HoldCodeConstants() {
  if (!decodes() || key.quant.empty()) return;
  if (key.quant.has_codebook() && e.free_vecs() >= SpareVecs()) codebook_ = LoadCodebook();
  if (CodeConstant() == 0 || e.free_vecs() < SpareVecs()) return;
  const Vec constant = code_constant_.emplace(e.TakeVec());
  e.Lanewise(LaneOp::kCopy, constant, constant, VecSource::Splat(CodeConstant()));
}

void TileFrame::ReleaseCodeConstants() {
  code_constant_.reset();
  codebook_.reset();
}

void TileFrame::LoadCodes(Vec d, int vector, int step) {
  const CodePacking& packing = CodePackingOf(key.quant.bits);
  const int step_in_group = key.quant.FirstStepOf(block_) + step;
  const auto word = [&](int index) {
    const int words_before = step_in_group / packing.steps * packing.words + index;
    return FieldOfB(vector, key.quant.CodesAt(block_) + words_before * kPanelStepBytes, 4);
  };
  if (key.quant.bits == 8) {
    e.Load(d, word(0), e.vector_bytes());
    if (CodeConstant() == 0) return;
    e.Lanewise(LaneOp::kXor, d, d,
               code_constant_ ? VecSource(*code_constant_) : VecSource::Splat(CodeConstant()));
    return;
  }
  bool merge = false;
  for (const CodePacking::Piece& piece : packing.pieces) {
    if (piece.mask() == 0 || piece.step != step_in_group % packing.steps) continue;
    std::optional<Vec> held;
    if (code_constant_ && piece.mask() == CodeConstant()) held = *code_constant_;
    e.ExtractBits(d, word(piece.word), piece.shift, piece.byte_mask, held, merge);
    merge = true;
  }
  if (codebook_)
    e.LookUpBytes(d, *codebook_, d);
  else if (key.quant.has_codebook())
    e.LookUpBytes(d, LoadCodebook(), d);
  if (!ScalesLevels()) return;
  const ScopedVec scale = e.TakeVec();
  LoadBlockScale(scale, vector, 0, block_);
  e.Lanewise(LaneOp::kMulI32, d, d, scale);  // No byte carries into the next.
}

void TileFrame::LoadField(Vec d, int vector, int at, DType type) {
  LoadLanes(e, d, {type, FieldOfB(vector, at, BytesOf(type)), e.lanes()}, /*as_float=*/false);
}

void TileFrame::LoadSpanScale(Vec d, int vector, int span_at) {
  LoadField(d, vector, span_at, key.quant.scale_type);
  if (key.quant.scale_type != QuantLayout::kExponent) return;
  // As ScaleOfExponent: the larger of (e - 1) << 23 and (e + 1) << 21.
  const ScopedVec normal = e.TakeVec();
  e.Lanewise(LaneOp::kShiftLeft, normal, d, VecSource::Splat(23));
  e.Lanewise(LaneOp::kSubI32, normal, normal, VecSource::Splat(1 << 23));
  e.Lanewise(LaneOp::kShiftLeft, d, d, VecSource::Splat(21));
  e.Lanewise(LaneOp::kAddI32, d, d, VecSource::Splat(1 << 21));
  e.Lanewise(LaneOp::kMaxI32, d, d, normal);
}

void TileFrame::LoadSpanOffset(Vec d, int vector, int span_at) {
  const QuantLayout& quant = key.quant;
  LoadField(d, vector, span_at + quant.offsets_at(), quant.offset_type);
  if (IsFloat(quant.offset_type)) return;
  if (quant.bits < 8) e.Lanewise(LaneOp::kAnd, d, d, VecSource::Splat((1U << quant.bits) - 1));
  e.Lanewise(LaneOp::kToF32, d, d, d);
}

void TileFrame::LoadBlockScale(Vec d, int vector, int span_at, int block) {
  LoadField(d, vector, span_at + key.quant.BlockScaleAt(block), DType::kI8);
  if (key.quant.block_scales == QuantLayout::BlockScales::kNibbles)
    e.Lanewise(LaneOp::kAnd, d, d, VecSource::Splat(0x0F));
}

void TileFrame::LoadBlockMinimum(Vec d, int vector, int span_at, int block) {
  LoadField(d, vector, span_at + key.quant.MinimumAt(block), DType::kU8);
  if (key.quant.block_scales == QuantLayout::BlockScales::kNibbles)
    e.Lanewise(LaneOp::kShiftRightLogical, d, d, VecSource::Splat(4));
}

}  // namespace kiln
