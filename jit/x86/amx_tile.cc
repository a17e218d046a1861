// The depth loop on AMX. A tile of up to 32 x 32 sums lives in four tile registers: two halves of
// 16 rows by two micro-panels of 16 columns. Each iteration loads 64 bytes of depth of both halves
// of A and of both micro-panels, and multiplies the four pairs. Both operands are padded with zeros
// to whole iterations. The sums are stored to memory, where the shared epilogue finds them.

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>

#include "kiln/jit/tile/dot_recipe.h"
#include "kiln/jit/x86/x86_emitter.h"

namespace kiln {
namespace {

namespace x86 = asmjit::x86;

// AMX has eight tile registers of up to 16 rows by 64 bytes: four for C, two for A and two for B.
constexpr int kTileRows = 16;
x86::Tmm TileOfC(int half, int panel) { return x86::tmm(2 * half + panel); }
x86::Tmm TileOfA(int half) { return x86::tmm(4 + half); }
x86::Tmm TileOfB(int panel) { return x86::tmm(6 + panel); }

TileShapes TileConfiguration(const TileKey& key) {
  TileShapes shapes;
  for (int panel = 0; panel < key.panels(); ++panel) {
    shapes.Set(TileOfB(panel), kTileRows, kPanelStepBytes);
    for (int half = 0; half * kTileRows < key.rows; ++half) {
      const int rows = std::min(kTileRows, key.rows - half * kTileRows);
      shapes.Set(TileOfA(half), rows, kPanelStepBytes);
      shapes.Set(TileOfC(half, panel), rows, kPanelStepBytes);
    }
  }
  return shapes;
}

constexpr auto Rows = X86Emitter::Rows;

class AmxUnit final : public MatrixUnit {
 public:
  explicit AmxUnit(X86Emitter& e) : e_(e) {}

  void EmitSums(const TileKey& key, Gp a, Gp sums) override;

 private:
  X86Emitter& e_;
};

void AmxUnit::EmitSums(const TileKey& key, Gp a, Gp sums) {
  x86::Assembler& as = e_.assembler();
  e_.ConfigureTiles(TileConfiguration(key));
  const int halves = static_cast<int>(CeilDiv(key.rows, kTileRows));
  const ScopedGp a_stride = e_.TakeGp();
  const ScopedGp b_stride = e_.TakeGp();
  const ScopedGp sums_stride = e_.TakeGp();
  const ScopedGp lower_a = e_.TakeGp();
  const ScopedGp left = e_.TakeGp();
  const std::array b = {e_.TakeGp(), e_.TakeGp()};
  e_.Load(a_stride, e_.Argument(offsetof(TileArgs, a_row_bytes)));
  e_.Set(b_stride, kPanelStepBytes);
  e_.Set(sums_stride, key.sums_row_bytes());
  as.imul(x86::gpq(lower_a.id), x86::gpq(a_stride.id), kTileRows);
  e_.Add(lower_a, a);
  e_.Load(b[0], e_.Argument(offsetof(TileArgs, b)));
  e_.Set(b[1], b[0]);
  e_.Add(b[1], e_.Argument(offsetof(TileArgs, b_panel_bytes)));
  const auto for_each_sum = [&](auto visit) {
    for (int half = 0; half < halves; ++half) {
      for (int panel = 0; panel < key.panels(); ++panel) {
        visit(TileOfC(half, panel),
              Rows({sums, half * kTileRows * key.sums_row_bytes() + panel * kPanelStepBytes},
                   sums_stride));
      }
    }
  };

  const Label started = e_.NewLabel();
  const Label turn = e_.NewLabel();
  const Label test = e_.NewLabel();
  for_each_sum([&](const x86::Tmm& c, const x86::Mem&) { as.tilezero(c); });
  e_.Load(left, e_.Argument(offsetof(TileArgs, segments)));
  as.test(x86::dword_ptr(x86::gpq(left.id), offsetof(Segment, flags)), Segment::kAddTotal);
  as.jz(asmjit::Label(started.id));
  for_each_sum([&](const x86::Tmm& c, const x86::Mem& total) { as.tileloadd(c, total); });
  e_.Bind(started);
  e_.Load(left, {left, offsetof(Segment, steps)});
  e_.Add(left, kTileRows - 1);
  e_.Jump(test);
  e_.BindLoop(turn);
  for (int half = 0; half < halves; ++half) {
    as.tileloadd(TileOfA(half), Rows({half == 0 ? a : Gp{lower_a}}, a_stride));
    for (int panel = 0; panel < key.panels(); ++panel) {
      if (half == 0) as.tileloadd(TileOfB(panel), Rows({b[panel]}, b_stride));
      as.emit(key.kernel_family().yields_floats() ? x86::Inst::kIdTdpbf16ps : x86::Inst::kIdTdpbusd,
              TileOfC(half, panel), TileOfA(half), TileOfB(panel));
    }
    e_.Add(half == 0 ? a : Gp{lower_a}, kPanelStepBytes);
  }
  for (int panel = 0; panel < key.panels(); ++panel)
    e_.Add(b[panel], int64_t{kTileRows} * kPanelStepBytes);
  e_.Bind(test);
  e_.SubtractAndJump(left, kTileRows, /*negative=*/false, turn);
  for_each_sum([&](const x86::Tmm& c, const x86::Mem& total) { as.tilestored(total, c); });
}

}  // namespace

std::unique_ptr<MatrixUnit> X86Emitter::NewMatrixUnit() { return std::make_unique<AmxUnit>(*this); }

}  // namespace kiln
