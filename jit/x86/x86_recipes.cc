// The ways to multiply 8-bit integers that only x86 has.

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "kiln/jit/tile/dot_recipe.h"
#include "kiln/jit/x86/x86_emitter.h"

namespace kiln {
namespace {

namespace x86 = asmjit::x86;

// vpmaddubsw would saturate, so B's even and odd bytes are widened in turn and meet the pairs
// of a 16-bit A in vpmaddwd, which cannot.
class WideningDot final : public DotRecipe {
 public:
  WideningDot(X86Emitter& e, TileFrame& frame)
      : e_(e),
        f_(frame),
        b_(e.TakeVecs(frame.acc.rows() == 1 && frame.acc.vectors() > 2 ? 1 : frame.acc.vectors())),
        a_(e.TakeVec()) {}

  void EmitStep(int step, int /*steps*/) override {
    for (int odd = 0; odd < 2; ++odd) {
      if (std::ssize(b_) < f_.acc.vectors()) {
        EmitWideRow(step, odd);
        continue;
      }
      for (int vector = 0; vector < f_.acc.vectors(); ++vector)
        LoadWidened(b_[vector], vector, step, odd);
      for (int row = 0; row < f_.acc.rows(); ++row) {
        e_.Broadcast(a_, f_.a.At(row, step) + int64_t{4} * odd);
        AddProducts(f_, row, b_, a_, DType::kI16, step == 0 && odd == 0);
      }
    }
  }

 private:
  // B streams through one register, which leaves the others to the sums.
  void EmitWideRow(int step, int odd) {
    e_.Broadcast(a_, f_.a.At(0, step) + int64_t{4} * odd);
    for (int vector = 0; vector < f_.acc.vectors(); ++vector) {
      LoadWidened(b_[0], vector, step, odd);
      e_.MultiplyPairs(b_[0], b_[0], a_, DType::kI16);
      e_.AddElements(f_.acc(0, vector), b_[0], 4);
    }
  }

  void LoadWidened(Vec d, int vector, int step, int odd) {
    f_.Decode(d, vector, 2 * step + odd, [&] { Widen(d, vector, step, odd == 1); });
  }

  void Widen(Vec d, int vector, int step, bool odd) {
    x86::Assembler& as = e_.assembler();
    const x86::Vec b = e_.Whole(d);
    f_.LoadB(d, vector, step);
    if (IsSigned(f_.key.kernel_family().b_type)) {
      if (!odd) as.vpsllw(b, b, 8);
      as.vpsraw(b, b, 8);
    } else if (odd) {
      as.vpsrlw(b, b, 8);
    } else {
      e_.Lanewise(LaneOp::kAnd, d, d, VecSource::Splat(0x00FF00FF));
    }
  }

  X86Emitter& e_;
  TileFrame& f_;
  std::vector<ScopedVec> b_;
  ScopedVec a_;
};

// AMX has eight tile registers of up to 16 rows by 64 bytes: four for C, two for A and two for B.
constexpr int kTileRows = 16;
x86::Tmm TileOfC(int half, int panel) { return x86::tmm(2 * half + panel); }
x86::Tmm TileOfA(int half) { return x86::tmm(4 + half); }
x86::Tmm TileOfB(int panel) { return x86::tmm(6 + panel); }

// The operand of ldtilecfg: a palette, then each register's bytes per row and rows.
std::array<uint8_t, 64> TileConfiguration(const TileKey& key) {
  std::array<uint8_t, 64> bytes = {1};
  const auto shape = [&](const x86::Tmm& tile, int rows) {
    bytes[16 + 2 * tile.id()] = kPanelStepBytes;
    bytes[48 + tile.id()] = static_cast<uint8_t>(rows);
  };
  for (int panel = 0; panel < key.panels(); ++panel) {
    shape(TileOfB(panel), kTileRows);
    for (int half = 0; half * kTileRows < key.rows; ++half) {
      const int rows = std::min(kTileRows, key.rows - half * kTileRows);
      shape(TileOfA(half), rows);
      shape(TileOfC(half, panel), rows);
    }
  }
  return bytes;
}

x86::Mem Rows(Address first, Gp stride) {
  x86::Mem rows = X86Emitter::At(first);
  rows.setIndex(x86::gpq(stride.id));
  return rows;
}

}  // namespace

std::unique_ptr<DotRecipe> X86Emitter::NewOwnRecipe(Recipe /*recipe*/, TileFrame& frame) {
  return std::make_unique<WideningDot>(*this, frame);
}

// Both operands are padded with zeros to whole turns of 16 steps.
void X86Emitter::SumInMatrixUnit(const TileKey& key, Gp a, Gp sums) {
  tile_configuration_ = NewTable(TileConfiguration(key));
  const int halves = static_cast<int>(CeilDiv(key.rows, kTileRows));
  const ScopedGp a_stride = TakeGp();
  const ScopedGp b_stride = TakeGp();
  const ScopedGp sums_stride = TakeGp();
  const ScopedGp lower_a = TakeGp();
  const ScopedGp left = TakeGp();
  const std::array b = {TakeGp(), TakeGp()};
  Load(a_stride, Argument(offsetof(TileArgs, a_row_bytes)));
  Set(b_stride, kPanelStepBytes);
  Set(sums_stride, key.sums_row_bytes());
  as_.imul(x86::gpq(lower_a.id), x86::gpq(a_stride.id), kTileRows);
  Add(lower_a, a);
  Load(b[0], Argument(offsetof(TileArgs, b)));
  Set(b[1], b[0]);
  Add(b[1], Argument(offsetof(TileArgs, b_panel_bytes)));
  const auto for_each_sum = [&](auto visit) {
    for (int half = 0; half < halves; ++half) {
      for (int panel = 0; panel < key.panels(); ++panel) {
        visit(TileOfC(half, panel),
              Rows({sums, half * kTileRows * key.sums_row_bytes() + panel * kPanelStepBytes},
                   sums_stride));
      }
    }
  };

  const Label started = NewLabel();
  const Label turn = NewLabel();
  const Label test = NewLabel();
  for_each_sum([&](const x86::Tmm& c, const x86::Mem&) { as_.tilezero(c); });
  Load(left, Argument(offsetof(TileArgs, segments)));
  as_.test(x86::dword_ptr(x86::gpq(left.id), offsetof(Segment, flags)), Segment::kAddTotal);
  as_.jz(asmjit::Label(started.id));
  for_each_sum([&](const x86::Tmm& c, const x86::Mem& total) { as_.tileloadd(c, total); });
  Bind(started);
  Load(left, {left, offsetof(Segment, steps)});
  Add(left, kTileRows - 1);
  Jump(test);
  BindLoop(turn);
  for (int half = 0; half < halves; ++half) {
    as_.tileloadd(TileOfA(half), Rows({half == 0 ? a : Gp{lower_a}}, a_stride));
    for (int panel = 0; panel < key.panels(); ++panel) {
      if (half == 0) as_.tileloadd(TileOfB(panel), Rows({b[panel]}, b_stride));
      as_.emit(
          key.kernel_family().yields_floats() ? x86::Inst::kIdTdpbf16ps : x86::Inst::kIdTdpbusd,
          TileOfC(half, panel), TileOfA(half), TileOfB(panel));
    }
    Add(half == 0 ? a : Gp{lower_a}, kPanelStepBytes);
  }
  for (int panel = 0; panel < key.panels(); ++panel)
    Add(b[panel], int64_t{kTileRows} * kPanelStepBytes);
  Bind(test);
  SubtractAndJump(left, kTileRows, /*negative=*/false, turn);
  for_each_sum([&](const x86::Tmm& c, const x86::Mem& total) { as_.tilestored(total, c); });
}

}  // namespace kiln
