#include "kiln/ops/gemm/operand_reader.h"

#include "kiln/ops/gemm/activation_quantizer.h"

namespace kiln {
namespace {

// A cache line more than it needs, so that panels do not all fall in the same cache sets.
int64_t Staggered(int64_t bytes) { return bytes % 1024 == 0 ? bytes + kCacheLineBytes : bytes; }

void PointAt(const std::byte* data, int panel_lines, int64_t panel_bytes, int64_t step_bytes,
             FetchedBlock& fetched) {
  fetched.data = data;
  fetched.panel_lines = panel_lines;
  fetched.panel_bytes = panel_bytes;
  fetched.step_bytes = step_bytes;
}

int64_t StepBytes(const OperandReader::Block& block, int64_t depth_stride, DType type) {
  return depth_stride * block.tile.kernel_family().depth_group() * BytesOf(type);
}

bool IsCompiledIn(const TileKey& tile) {
  return tile.kernel_family().recipe == Recipe::kCompiledIn;
}

// A query lists generated packers by running them, which then does nothing. Other code would read
// the operand, so it is left out.
bool SkipsCopy(const GemmOperand& operand, const OperandReader::Block& block,
               const OperandReader::Means& means) {
  if (means.converted) return true;
  return means.query_only && (operand.kind != InputKind::kStrided ||
                              !Packer::IsGeneratedFor(operand) || IsCompiledIn(block.tile));
}

class StridedReader final : public OperandReader {
  absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& /*means*/,
                     FetchedBlock& fetched) const override {
    PointAt(operand.At(block.lines.begin, block.depth.begin), 1,
            operand.line_stride * BytesOf(operand.dtype),
            StepBytes(block, operand.depth_stride, operand.dtype), fetched);
    return absl::OkStatus();
  }
};

// Reads prepacked panels where they lie. They differ in how far a depth is from a panel's start.
class PrepackedReader final : public OperandReader {
 public:
  using DepthBytes = int64_t (*)(const Block& block, const PanelFormat& stored);

  explicit constexpr PrepackedReader(DepthBytes depth_bytes) : depth_bytes_(depth_bytes) {}

  absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& /*means*/,
                     FetchedBlock& fetched) const override {
    const PackedView packed = operand.Packed();
    const int width = packed.format.width;
    PointAt(packed.data + block.lines.begin / width * packed.panel_bytes +
                depth_bytes_(block, packed.format),
            width, packed.panel_bytes, StepBytes(block, width, packed.format.dtype), fetched);
    return absl::OkStatus();
  }

 private:
  DepthBytes depth_bytes_;
};

class GatheringReader final : public OperandReader {
  absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& /*means*/,
                     FetchedBlock& fetched) const override {
    fetched.locator = operand.source->locator();
    PointAt(fetched.locator->base(), 1, 0,
            fetched.locator->step_bytes() * block.tile.kernel_family().depth_group(), fetched);
    return absl::OkStatus();
  }
};

class PackingReader final : public OperandReader {
  ScratchSize Scratch(const OperandShape& /*operand*/, const Block& largest) const override {
    const PanelFormat& format = largest.format;
    const int64_t panel_bytes =
        Staggered(format.PanelLength(largest.depth.size()) * BytesOf(format.dtype));
    return {panel_bytes, CeilDiv(largest.lines.size(), format.width) * panel_bytes};
  }

  absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& means,
                     FetchedBlock& fetched) const override {
    const PanelFormat& format = block.format;
    PointAt(means.scratch.data, format.width, means.scratch.panel_bytes,
            StepBytes(block, format.width, format.dtype), fetched);
    if (SkipsCopy(operand, block, means)) return absl::OkStatus();
    return operand.Fill({format, block.lines, block.depth, means.scratch, Packer(means.kernels)});
  }
};

class QuantizingReader final : public OperandReader {
  ScratchSize Scratch(const OperandShape& /*operand*/, const Block& largest) const override {
    const int64_t row_bytes = largest.tile.a_row_bytes != TileKey::kAtRunTime
                                  ? largest.tile.a_row_bytes
                                  : Staggered(largest.tile.BytesOfA(largest.depth.size()));
    return {row_bytes, largest.lines.size() * row_bytes};
  }

  absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& means,
                     FetchedBlock& fetched) const override {
    PointAt(means.scratch.data, 1, means.scratch.panel_bytes, block.tile.a_step_bytes, fetched);
    if (SkipsCopy(operand, block, means)) return absl::OkStatus();
    // Blocks that lie side by side often need just the rows that the last one did.
    FetchedBlock::Held& held = fetched.held;
    if (held.asked_lines == block.lines && held.channels == block.depth &&
        held.origin == operand.origin)
      return absl::OkStatus();
    held = {.asked_lines = block.lines, .channels = block.depth, .origin = operand.origin};
    return QuantizeRows(operand, block.lines, block.depth, block.tile.activations(), means.scratch,
                        means.kernels);
  }
};

// Copies the band of pixels under as many of the lines as fit. Each depth block reads the same one.
class StagingReader final : public OperandReader {
  ScratchSize Scratch(const OperandShape& operand, const Block& /*largest*/) const override {
    const StagedImage::Size& size = operand.staged;
    return {size.panel_bytes, size.panels * size.panel_bytes};
  }

  absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& means,
                     FetchedBlock& fetched) const override {
    const StagedImage& image = *operand.staged;
    fetched.locator = operand.source->locator();
    PointAt(means.scratch.data, 1, 0, fetched.locator->step_bytes(), fetched);
    if (means.query_only && IsCompiledIn(block.tile)) return absl::OkStatus();

    const Range lines = {operand.origin + block.lines.begin, operand.origin + block.lines.end};
    FetchedBlock::Held& held = fetched.held;
    if (held.asked_lines != lines && held.band.lines != lines)
      held = {lines, {}, image.Copy(lines, means.scratch.data, Packer(means.kernels))};
    fetched.data -= held.band.first_byte;
    fetched.lines = held.band.lines.size();
    return absl::OkStatus();
  }
};

constexpr StridedReader kStridedReader;
constexpr PrepackedReader kPanelReader([](const OperandReader::Block& block,
                                          const PanelFormat& stored) {
  return block.depth.begin * stored.width * BytesOf(stored.dtype);
});
constexpr PrepackedReader kQuantizedWeightReader([](const OperandReader::Block& block,
                                                    const PanelFormat& /*stored*/) {
  return block.tile.BytesOfB(block.depth.begin);
});
constexpr PrepackedReader kQuantizedRowReader([](const OperandReader::Block& block,
                                                 const PanelFormat& /*stored*/) {
  return block.tile.BytesOfA(block.depth.begin);
});
constexpr GatheringReader kGatheringReader;
constexpr PackingReader kPackingReader;
constexpr QuantizingReader kQuantizingReader;
constexpr StagingReader kStagingReader;

// In the order of Access.
constexpr auto kReaders = std::to_array<const OperandReader*>(
    {&kStridedReader, &kPanelReader, &kQuantizedWeightReader, &kQuantizedRowReader,
     &kGatheringReader, &kPackingReader, &kQuantizingReader, &kStagingReader});

}  // namespace

const OperandReader& OperandReader::For(Access access) {
  return *kReaders[static_cast<size_t>(access)];
}

}  // namespace kiln
