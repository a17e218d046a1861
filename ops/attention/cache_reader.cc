// A score is one chain along the depth, so the keys must lie across the lanes, and K is transposed.
// That is cheapest on its own 16-bit elements: bf16 moves as pairs, and f16 into one panel as wide
// as the block. For many rows, that panel is then widened once instead of by every tile.

#include "kiln/ops/attention/cache_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kiln/core/kernel/softmax_abi.h"
#include "kiln/ops/attention/float_rows.h"

namespace kiln {
namespace {

int64_t KeysInBlock(const AttentionCall& call) { return std::min<int64_t>(kBlockKeys, call.keys); }

}  // namespace

void CacheReader::Repacker::Pack(const StridedLines& source, const PanelFormat& format,
                                 PanelTarget target) {
  if (source.depth == 0) return;
  const std::array shape = {source.lines, source.line_stride, source.depth_stride};
  if (std::exchange(shape_, shape) != shape) {
    const bool one_call = source.lines < format.width || source.lines % format.width == 0;
    call_ = one_call ? packer_.CallFor(source, format, target) : PackCall();
  }
  if (call_.function == nullptr) return packer_.PackBlock(source, format, target);
  call_.args.source = source.At(0, 0);
  call_.function(&call_.args);
}

CacheReader::CacheReader(const AttentionSchedule& schedule, PackerProvider& packers,
                         std::byte* scratch)
    : schedule_(schedule),
      panels_(scratch + schedule.scratch.panels),
      staging_(scratch + schedule.scratch.staging),
      gathered_(scratch + schedule.scratch.gathered),
      transposer_(packers),
      widener_(packers),
      value_packer_(packers) {}

DType CacheReader::TypeOfKeys(const AttentionCall& call, const AttentionSchedule& schedule) {
  const DType type = call.k.dtype;
  return type == DType::kBF16 || (type == DType::kF16 && schedule.few_rows) ? type : DType::kF32;
}

DType CacheReader::TypeOfValues(const AttentionCall& call, const AttentionSchedule& schedule) {
  return schedule.values == AttentionSchedule::Values::kInPlace ? call.v.dtype : DType::kF32;
}

int64_t CacheReader::KeyStepBytes(DType type) {
  return int64_t{type == DType::kF16 ? kBlockKeys : kPanelWidth} * BytesOf(type);
}

HeadTensor CacheReader::BlockOf(const AttentionCall& call, const HeadTensor& tensor,
                                int64_t kv_head, const KeyBlock& block) {
  HeadTensor rows = tensor;
  if (!block.scattered) {
    rows.data = tensor.Row(kv_head, block.first_row);
    return rows;
  }
  rows.data = gathered_;
  rows.element_bytes = BytesOf(tensor.dtype);
  rows.row_bytes = rows.elements * rows.element_bytes;
  const int64_t run = tensor.element_bytes == rows.element_bytes ? rows.elements : 1;
  for (int64_t lane = 0; lane < KeysInBlock(call); ++lane) {
    std::byte* const to = gathered_ + lane * rows.row_bytes;
    const int32_t row = call.RowOfKey(block.first_key + lane);
    if (row < 0) std::memset(to, 0, rows.row_bytes);
    for (int64_t i = 0; i < rows.elements && row >= 0; i += run) {
      std::memcpy(to + i * rows.element_bytes, tensor.Row(kv_head, row) + i * tensor.element_bytes,
                  run * rows.element_bytes);
    }
  }
  return rows;
}

StridedLines CacheReader::RowsOf(const HeadTensor& block, int64_t keys, int64_t depth) {
  if (block.blocks == WeightType::kAuto) {
    const int64_t bytes = BytesOf(block.dtype);
    const int64_t depth_stride = depth > 1 ? block.element_bytes / bytes : 1;
    return {block.dtype, block.data, 0, keys, depth, block.row_bytes / bytes, depth_stride};
  }
  ExpandBlockRows(block.data, block.row_bytes, keys, block.blocks, depth,
                  reinterpret_cast<float*>(staging_));
  return {DType::kF32, staging_, 0, keys, depth, depth, 1};
}

CacheReader::Panels CacheReader::Keys(const AttentionCall& call, int64_t kv_head,
                                      const KeyBlock& block) {
  const int64_t keys = KeysInBlock(call);
  const StridedLines rows = RowsOf(BlockOf(call, call.k, kv_head, block), keys, call.depth);
  const bool halves = rows.dtype == DType::kF16;
  const bool widens = halves && !schedule_.few_rows;
  PanelFormat format = FormatOfFloatWeights(rows.dtype);
  if (halves) format.width = kBlockKeys;
  const PanelTarget target = {widens ? staging_ : panels_,
                              format.PanelLength(call.depth) * BytesOf(format.dtype)};
  // The packer fills whole panels. Lanes past those are masked, but must not be slow to multiply.
  if (keys < kBlockKeys)
    std::memset(panels_, 0, RoundUp(call.depth, 2) * kBlockKeys * sizeof(float));
  transposer_.Pack(rows, format, target);
  if (!halves) return {panels_, target.panel_bytes, KeyStepBytes(rows.dtype)};
  if (!widens) return {panels_, kPanelWidth * sizeof(Float16), KeyStepBytes(DType::kF16)};
  const int64_t panel_bytes = call.depth * kPanelStepBytes;
  widener_.Pack({DType::kF16, staging_, 0, kBlockKeys, call.depth, 1, kBlockKeys},
                FormatOfFloatWeights(DType::kF32), {panels_, panel_bytes});
  return {panels_, panel_bytes, kPanelStepBytes};
}

CacheReader::Panels CacheReader::Values(const AttentionCall& call, int64_t kv_head,
                                        const KeyBlock& block, Range cols) {
  const HeadTensor v = BlockOf(call, call.v, kv_head, block);
  if (schedule_.values == AttentionSchedule::Values::kInPlace) {
    return {v.data + cols.begin * v.element_bytes, kPanelWidth * v.element_bytes, v.row_bytes};
  }
  constexpr int64_t kPanelBytes = int64_t{kBlockKeys} * kPanelStepBytes;
  const int64_t keys = KeysInBlock(call);
  StridedLines columns = RowsOf(v, keys, call.value_depth);
  std::swap(columns.lines, columns.depth);
  std::swap(columns.line_stride, columns.depth_stride);
  value_packer_.Pack(columns.Segment(cols, {0, keys}), FormatOfFloatWeights(DType::kF32),
                     {panels_, kPanelBytes});
  return {panels_, kPanelBytes, kPanelStepBytes};
}

}  // namespace kiln
