#include "kiln/core/portable_epilogue.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kiln/core/element.h"
#include "kiln/core/portable_target.h"

namespace kiln {
namespace {

using Lanes = LaneSlots::value_type;
using Spacing = MatrixShape::Spacing;

// In pieces of a fixed size, since the string instructions that serve any size start slowly.
void CopyLanes(void* to, const void* from, int64_t count) {
  auto* d = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  int64_t i = 0;
  for (; i + kPanelWidth <= count; i += kPanelWidth)
    std::memcpy(d + 4 * i, source + 4 * i, kPanelStepBytes);
  for (; i < count; ++i) std::memcpy(d + 4 * i, source + 4 * i, 4);
}

// d = op(d, a, b), with the lanes read as T.
template <typename T, typename Op>
void Apply(Lanes& d, const Lanes& a, const Lanes& b, int count, Op op) {
  for (int i = 0; i < count; ++i) {
    d[i] = std::bit_cast<uint32_t>(
        op(std::bit_cast<T>(d[i]), std::bit_cast<T>(a[i]), std::bit_cast<T>(b[i])));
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

  void Load(Lanes& lanes, bool as_float) const {
    if (IsPlain(as_float)) {
      CopyLanes(lanes.data(), data, count);
      return;
    }
    const int distinct = shape.columns == Spacing::kSame ? 1 : count;
    for (int j = 0; j < distinct; ++j) {
      const double value = ReadElement(data + j * col_bytes, shape.dtype, 0);
      lanes[j] = as_float ? std::bit_cast<uint32_t>(static_cast<float>(value))
                          : static_cast<int32_t>(value);
    }
    std::fill(lanes.begin() + distinct, lanes.begin() + count, lanes[0]);
  }

  void Store(const Lanes& lanes, bool as_float) const {
    auto* output = const_cast<std::byte*>(data);
    if (IsPlain(as_float)) {
      CopyLanes(output, lanes.data(), count);
      return;
    }
    for (int j = 0; j < count; ++j) {
      const double value =
          as_float ? double{std::bit_cast<float>(lanes[j])} : static_cast<int32_t>(lanes[j]);
      WriteElement(output + j * col_bytes, shape.dtype, 0, value);
    }
  }

  MatrixShape shape;
  int64_t col_bytes;
  int count;
  const std::byte* data;
};

}  // namespace

void Interpret(std::span<const LaneInstruction> program, LaneSlots& slots, int count) {
  const auto slot = [&](LaneSlot name) -> Lanes& { return slots[static_cast<size_t>(name)]; };
  RunVectorized([&] {
    for (const LaneInstruction& instruction : program) {
      if (instruction.b == LaneSlot::kConstant)
        std::fill_n(slot(instruction.b).begin(), count, instruction.constant);
      Execute(instruction.op, slot(instruction.d), slot(instruction.a), slot(instruction.b), count);
    }
  });
}

void RunPortableEpilogue(const TileKey& key, const TileArgs& args) {
  LaneSlots slots;
  for (size_t i = 1; i < slots.size() && key.epilogue.step_count > 0; ++i)
    std::fill_n(slots[i].begin(), key.cols, 0);
  for (int64_t i = 0; i < key.rows; ++i) {
    const int64_t row = key.gathered ? args.gathered[i].row : args.row + i;
    CopyLanes(slots[0].data(), args.sums + i * key.sums_row_bytes(), key.cols);
    bool on_float = key.kernel_family().yields_floats();
    int next_matrix = 1;
    for (int s = 0; s < key.epilogue.step_count; ++s) {
      const EpilogueKey::Step& step = key.epilogue.steps[s];
      for (int j = 0; j < step.operands; ++j)
        MatrixRow(key, args, next_matrix++, row).Load(slots[1 + j], on_float);
      Interpret(ProgramOf(step.op, on_float), slots, key.cols);
      on_float = YieldsFloat(step.op, on_float);
    }
    MatrixRow(key, args, 0, row).Store(slots[0], on_float);
  }
}

}  // namespace kiln
