#include "kiln/core/portable/epilogue.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

using Lanes = LaneSlots::value_type;
using Spacing = MatrixShape::Spacing;

constexpr int kLanesAtOnce = 8;

// In pieces of a fixed size, since the string instructions that serve any size start slowly.
void CopyLanes(void* to, const void* from, int64_t count) {
  auto* d = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  int64_t i = 0;
  for (; i + kPanelWidth <= count; i += kPanelWidth)
    std::memcpy(d + 4 * i, source + 4 * i, kPanelStepBytes);
  for (; i < count; ++i) std::memcpy(d + 4 * i, source + 4 * i, 4);
}

// d = op(d, a, b), with the lanes read as T. Loops of a fixed length on copies become vectors.
template <typename T, typename Op>
void Apply(Lanes& d, const Lanes& a, const Lanes& b, int count, Op op) {
  for (int first = 0; first < count; first += kLanesAtOnce) {
    std::array<uint32_t, kLanesAtOnce> results;
    for (int i = 0; i < kLanesAtOnce; ++i) {
      results[i] =
          std::bit_cast<uint32_t>(op(std::bit_cast<T>(d[first + i]), std::bit_cast<T>(a[first + i]),
                                     std::bit_cast<T>(b[first + i])));
    }
    for (int i = 0; i < kLanesAtOnce; ++i) d[first + i] = results[i];
  }
}

void Execute(LaneOp op, Lanes& result, const Lanes& first, const Lanes& second, int count) {
#define KILN_LANE_OP(name, T, value)  \
  case LaneOp::name:                  \
    return Apply<T>(                  \
        result, first, second, count, \
        []([[maybe_unused]] T d, [[maybe_unused]] T a, [[maybe_unused]] T b) { return value; })
  switch (op) {
    KILN_LANE_OP(kCopy, uint32_t, b);
    KILN_LANE_OP(kAddF32, float, a + b);
    KILN_LANE_OP(kSubF32, float, a - b);
    KILN_LANE_OP(kMulF32, float, (a * b));
    KILN_LANE_OP(kDivF32, float, a / b);
    KILN_LANE_OP(kMinF32, float, b < a ? b : a);
    KILN_LANE_OP(kMaxF32, float, b > a ? b : a);
    KILN_LANE_OP(kAddProductF32, float, std::fma(a, b, d));
    KILN_LANE_OP(kHornerF32, float, std::fma(d, a, b));
    KILN_LANE_OP(kOrderedF32, float, std::isunordered(a, b) ? 0 : -1);
    KILN_LANE_OP(kToF32, int32_t, static_cast<float>(a));
    KILN_LANE_OP(kRoundToI32, float, static_cast<int32_t>(std::nearbyint(a)));
    KILN_LANE_OP(kAddI32, uint32_t, a + b);
    KILN_LANE_OP(kSubI32, uint32_t, a - b);
    KILN_LANE_OP(kMulI32, uint32_t, (a * b));
    KILN_LANE_OP(kMulHighI32, int32_t, static_cast<int32_t>(int64_t{a} * b >> 32));
    KILN_LANE_OP(kMinI32, int32_t, b < a ? b : a);
    KILN_LANE_OP(kMaxI32, int32_t, b > a ? b : a);
    KILN_LANE_OP(kGreaterI32, int32_t, a > b ? -1 : 0);
    KILN_LANE_OP(kAnd, uint32_t, (a & b));
    KILN_LANE_OP(kOr, uint32_t, a | b);
    KILN_LANE_OP(kXor, uint32_t, a ^ b);
    KILN_LANE_OP(kShiftLeft, uint32_t, a << (b & 31));
    KILN_LANE_OP(kShiftRightLogical, uint32_t, a >> (b & 31));
    KILN_LANE_OP(kShiftRightSigned, int32_t, a >> (b & 31));
  }
#undef KILN_LANE_OP
}

// One row of a tile's part of a matrix.
struct MatrixRow {
  MatrixRow(const TileKey& key, const TileArgs& args, int index, int64_t row)
      : shape(key.epilogue.matrices[index]),
        col_bytes(args.matrices[index].col_bytes),
        count(key.cols),
        data(args.matrices[index].data + row * args.matrices[index].row_bytes +
             args.col * col_bytes) {}

  bool IsPlain(bool as_float) const {
    return shape.columns == Spacing::kAdjacent &&
           shape.dtype == (as_float ? DType::kF32 : DType::kI32);
  }

  void Load(uint32_t* lanes, bool as_float) const {
    if (IsPlain(as_float)) {
      CopyLanes(lanes, data, count);
      return;
    }
    std::array<double, kMaxTileCols> values;
    ReadElements(data, shape.dtype, 0, stride(), absl::MakeSpan(values.data(), count));
    for (int j = 0; j < count; ++j) {
      lanes[j] = as_float ? std::bit_cast<uint32_t>(static_cast<float>(values[j]))
                          : static_cast<int32_t>(values[j]);
    }
  }

  void Store(const uint32_t* lanes, bool as_float) const {
    auto* output = const_cast<std::byte*>(data);
    if (IsPlain(as_float)) {
      CopyLanes(output, lanes, count);
      return;
    }
    std::array<double, kMaxTileCols> values;
    for (int j = 0; j < count; ++j) {
      values[j] =
          as_float ? double{std::bit_cast<float>(lanes[j])} : static_cast<int32_t>(lanes[j]);
    }
    WriteElements(output, shape.dtype, 0, stride(), absl::MakeConstSpan(values.data(), count));
  }

  int64_t stride() const { return col_bytes / BytesOf(shape.dtype); }

  MatrixShape shape;
  int64_t col_bytes;
  int count;
  const std::byte* data;
};

}  // namespace

void Interpret(std::span<const LaneInstruction> program, LaneSlots& slots, int count) {
  const auto slot = [&](LaneSlot name) -> Lanes& { return slots[static_cast<size_t>(name)]; };
  RunVectorized([&](auto /*target*/) {
    for (const LaneInstruction& instruction : program) {
      const uint32_t constant = instruction.constant;
      for (int i = 0; i < count && instruction.b == LaneSlot::kConstant; i += kLanesAtOnce)
        std::fill_n(&slot(LaneSlot::kConstant)[i], kLanesAtOnce, constant);
      Execute(instruction.op, slot(instruction.d), slot(instruction.a), slot(instruction.b), count);
    }
  });
}

void RunPortableEpilogue(const TileKey& key, const TileArgs& args) {
  LaneSlots slots;
  if (key.epilogue.step_count > 0) slots = {};
  // Rows share the slots side by side, so that each instruction is decoded once for several.
  const int64_t width = key.cols;
  for (int64_t first = 0; first < key.rows; first += kMaxTileCols / width) {
    const int64_t rows = std::min(key.rows - first, kMaxTileCols / width);
    const auto row_of = [&](int matrix, int64_t i) {
      return MatrixRow(key, args, matrix,
                       key.gathered ? args.gathered[first + i].row : args.row + first + i);
    };
    for (int64_t i = 0; i < rows; ++i)
      CopyLanes(&slots[0][i * width], args.sums + (first + i) * key.sums_row_bytes(), width);
    bool on_float = key.kernel_family().yields_floats();
    int matrix = 1;
    for (int s = 0; s < key.epilogue.step_count; ++s) {
      const EpilogueKey::Step& step = key.epilogue.steps[s];
      for (int j = 1; j <= step.operands; ++j, ++matrix) {
        for (int64_t i = 0; i < rows; ++i) {
          if (i == 0 || key.epilogue.matrices[matrix].rows_differ())
            row_of(matrix, i).Load(&slots[j][i * width], on_float);
          else
            CopyLanes(&slots[j][i * width], slots[j].data(), width);
        }
      }
      Interpret(LaneProgramOf(step.op, on_float), slots, static_cast<int>(rows * width));
      on_float = YieldsFloat(step.op, on_float);
    }
    for (int64_t i = 0; i < rows; ++i) row_of(0, i).Store(&slots[0][i * width], on_float);
  }
}

}  // namespace kiln
