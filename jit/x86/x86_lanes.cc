// The vector arithmetic of the x86 emitter.

#include <array>
#include <bit>
#include <utility>

#include "kiln/jit/x86/x86_emitter.h"

namespace kiln {
namespace {

namespace x86 = asmjit::x86;
namespace Inst = x86::Inst;

// The immediate of a shuffle of four lanes: the source of each, from the highest down.
constexpr uint32_t ShuffleOrder(uint32_t lane3, uint32_t lane2, uint32_t lane1, uint32_t lane0) {
  return lane3 << 6 | lane2 << 4 | lane1 << 2 | lane0;
}

constexpr uint32_t kOneInEachByte = 0x01010101;
constexpr uint32_t kOneInEachHalf = 0x00010001;

// For the operations that are one instruction, d = op(a, b).
asmjit::InstId InstructionFor(LaneOp op, bool by_constant) {
  switch (op) {
      // clang-format off
    case LaneOp::kAddF32: return Inst::kIdVaddps;
    case LaneOp::kSubF32: return Inst::kIdVsubps;
    case LaneOp::kMulF32: return Inst::kIdVmulps;
    case LaneOp::kDivF32: return Inst::kIdVdivps;
    case LaneOp::kAddProductF32: return Inst::kIdVfmadd231ps;
    case LaneOp::kHornerF32: return Inst::kIdVfmadd213ps;
    case LaneOp::kAddI32: return Inst::kIdVpaddd;
    case LaneOp::kSubI32: return Inst::kIdVpsubd;
    case LaneOp::kMulI32: return Inst::kIdVpmulld;
    case LaneOp::kMinI32: return Inst::kIdVpminsd;
    case LaneOp::kMaxI32: return Inst::kIdVpmaxsd;
    case LaneOp::kAnd: return Inst::kIdVandps;
    case LaneOp::kOr: return Inst::kIdVorps;
    case LaneOp::kXor: return Inst::kIdVxorps;
    case LaneOp::kShiftLeft: return by_constant ? Inst::kIdVpslld : Inst::kIdVpsllvd;
    case LaneOp::kShiftRightLogical: return by_constant ? Inst::kIdVpsrld : Inst::kIdVpsrlvd;
    case LaneOp::kShiftRightSigned: return by_constant ? Inst::kIdVpsrad : Inst::kIdVpsravd;
    default: return Inst::kIdNone;
      // clang-format on
  }
}

asmjit::InstId WideningFor(DType type) {
  if (IsFloat(type)) return Inst::kIdVcvtph2ps;
  if (BytesOf(type) == 1) return IsSigned(type) ? Inst::kIdVpmovsxbd : Inst::kIdVpmovzxbd;
  return IsSigned(type) ? Inst::kIdVpmovsxwd : Inst::kIdVpmovzxwd;
}

}  // namespace

void X86Emitter::Zero(Vec d) { as_.vxorps(x86::xmm(d.id), x86::xmm(d.id), x86::xmm(d.id)); }

void X86Emitter::Lanewise(LaneOp op, Vec d, Vec a, VecSource b) {
  const bool by_constant = op >= LaneOp::kShiftLeft && b.kind == VecSource::Kind::kSplat;
  switch (op) {
    case LaneOp::kCopy:
      as_.emit(Inst::kIdVmovups, Whole(d), OperandOf(b));
      break;
    case LaneOp::kToF32:
    case LaneOp::kRoundToI32:
      as_.emit(op == LaneOp::kToF32 ? Inst::kIdVcvtdq2ps : Inst::kIdVcvtps2dq, Whole(d), Whole(a));
      break;
    case LaneOp::kMinF32:
    case LaneOp::kMaxF32:
      MinOrMax(op == LaneOp::kMinF32 ? Inst::kIdVminps : Inst::kIdVmaxps, d, a, b);
      break;
    case LaneOp::kOrderedF32:
    case LaneOp::kGreaterI32:
      Compare(op, d, a, b);
      break;
    case LaneOp::kMulHighI32:
      MultiplyHigh(d, a, b);
      break;
    default:
      as_.emit(InstructionFor(op, by_constant), Whole(d), Whole(a),
               by_constant ? asmjit::Operand(asmjit::Imm(b.bits)) : OperandOf(b));
  }
}

// These instructions give their last operand if either is NaN, and that must be a.
void X86Emitter::MinOrMax(asmjit::InstId instruction, Vec d, Vec a, VecSource b) {
  if (b.kind == VecSource::Kind::kRegister) {
    as_.emit(instruction, Whole(d), Whole(b.vec), Whole(a));
    return;
  }
  const ScopedVec loaded = TakeVec();
  Lanewise(LaneOp::kCopy, loaded, loaded, b);
  as_.emit(instruction, Whole(d), Whole(loaded), Whole(a));
}

void X86Emitter::Compare(LaneOp op, Vec d, Vec a, VecSource b) {
  const asmjit::Operand result = avx512_ ? asmjit::Operand(x86::k7) : Whole(d);
  if (op == LaneOp::kOrderedF32) {
    as_.emit(Inst::kIdVcmpps, result, Whole(a), OperandOf(b), x86::VCmpImm::kORD_Q);
  } else {
    as_.emit(Inst::kIdVpcmpgtd, result, Whole(a), OperandOf(b));
  }
  if (avx512_) as_.vpmovm2d(Whole(d), x86::k7);
}

// vpmuldq multiplies only the even lanes, so the odd ones take a second turn.
void X86Emitter::MultiplyHigh(Vec d, Vec a, VecSource b) {
  const ScopedVec other = TakeVec();
  as_.vmovshdup(Whole(d), Whole(a));
  as_.emit(Inst::kIdVmovshdup, Whole(other), OperandOf(b));
  as_.vpmuldq(Whole(d), Whole(d), Whole(other));
  as_.emit(Inst::kIdVpmuldq, Whole(other), Whole(a), OperandOf(b));
  as_.vshufps(Whole(d), Whole(other), Whole(d), ShuffleOrder(3, 1, 3, 1));
  as_.vpshufd(Whole(d), Whole(d), ShuffleOrder(3, 1, 2, 0));
}

void X86Emitter::AddElements(Vec d, VecSource b, int element_bytes) {
  constexpr std::array kAdd = {Inst::kIdVpaddb, Inst::kIdVpaddw, Inst::kIdVpaddd};
  as_.emit(kAdd[element_bytes / 2], Whole(d), Whole(d), OperandOf(b));
}

void X86Emitter::Widen(Vec d, DType type) {
  as_.emit(WideningFor(type), Whole(d), Part(d, lanes() * BytesOf(type)));
}

// From memory, the instruction needs no shuffle unit.
void X86Emitter::LoadWidened(Vec d, Address source, DType type) {
  as_.emit(WideningFor(type), Whole(d), At(source));
}

void X86Emitter::Narrow(Vec d, DType type) {
  const bool to_bytes = BytesOf(type) == 1;
  const x86::Vec narrow = Part(d, lanes() * BytesOf(type));
  if (type == DType::kF16) {
    as_.vcvtps2ph(narrow, Whole(d), 0);
  } else if (avx512_ && IsSigned(type)) {
    as_.emit(to_bytes ? Inst::kIdVpmovsdb : Inst::kIdVpmovsdw, narrow, Whole(d));
  } else if (avx512_) {
    Lanewise(LaneOp::kMaxI32, d, d, VecSource::Splat(0));
    as_.emit(to_bytes ? Inst::kIdVpmovusdb : Inst::kIdVpmovusdw, narrow, Whole(d));
  } else {
    const ScopedVec upper = TakeVec();
    as_.vextracti128(x86::xmm(upper.id), Whole(d), 1);
    as_.emit(type == DType::kU16 ? Inst::kIdVpackusdw : Inst::kIdVpackssdw, narrow, narrow,
             x86::xmm(upper.id));
    if (to_bytes)
      as_.emit(IsSigned(type) ? Inst::kIdVpacksswb : Inst::kIdVpackuswb, narrow, narrow, narrow);
  }
}

// The load is folded into the first operation where that has a form for it, and AVX-512 masks and
// merges in one instruction.
void X86Emitter::ExtractBits(Vec d, Address source, int shift, uint8_t mask,
                             std::optional<Vec> held, bool merge) {
  if (shift == 0 && !merge && held) {
    Lanewise(LaneOp::kAnd, d, *held, source);
  } else if (shift == 0 || !avx512_) {
    Emitter::ExtractBits(d, source, shift, mask, held, merge);
  } else if (merge) {
    constexpr int kFirstOrBothOthers = 0xF8;
    const ScopedVec part = TakeVec();
    as_.vpsrld(Whole(part), At(source), shift);
    as_.emit(Inst::kIdVpternlogd, Whole(d), Whole(part), OperandOf(ByteMask(mask, held)),
             kFirstOrBothOthers);
  } else {
    as_.vpsrld(Whole(d), At(source), shift);
    Lanewise(LaneOp::kAnd, d, d, ByteMask(mask, held));
  }
}

void X86Emitter::SumPairs(Vec d, Vec source, DType type) {
  if (type == DType::kU16) {
    const ScopedVec upper = TakeVec();
    Lanewise(LaneOp::kShiftRightLogical, upper, source, VecSource::Splat(16));
    Lanewise(LaneOp::kAnd, d, source, VecSource::Splat(0xFFFF));
    Lanewise(LaneOp::kAddI32, d, d, upper);
  } else if (type == DType::kI8) {  // vpmaddubsw takes its unsigned operand first.
    const ScopedVec ones = TakeVec();
    Lanewise(LaneOp::kCopy, ones, ones, VecSource::Splat(kOneInEachByte));
    as_.vpmaddubsw(Whole(d), Whole(ones), Whole(source));
  } else {
    const bool bytes = type == DType::kU8;
    as_.emit(bytes ? Inst::kIdVpmaddubsw : Inst::kIdVpmaddwd, Whole(d), Whole(source),
             OperandOf(VecSource::Splat(bytes ? kOneInEachByte : kOneInEachHalf)));
  }
}

void X86Emitter::Reduce(LaneOp op, Vec d) {
  const ScopedVec other = TakeVec();
  for (const uint32_t order : {ShuffleOrder(1, 0, 3, 2), ShuffleOrder(2, 3, 0, 1)}) {
    as_.vpshufd(Whole(other), Whole(d), order);
    Lanewise(op, d, d, other);
    if (!avx512_) continue;
    as_.vshufi32x4(Whole(other), Whole(d), Whole(d), order);
    Lanewise(op, d, d, other);
  }
  if (avx512_) return;
  as_.vperm2i128(x86::ymm(other.id), x86::ymm(d.id), x86::ymm(d.id), 1);
  Lanewise(op, d, d, other);
}

void X86Emitter::Zip(Vec d, Vec a, Vec b, int unit_bytes, bool high) {
  constexpr std::array kLow = {Inst::kIdVpunpcklbw, Inst::kIdVpunpcklwd, Inst::kIdVpunpckldq,
                               Inst::kIdVpunpcklqdq};
  constexpr std::array kHigh = {Inst::kIdVpunpckhbw, Inst::kIdVpunpckhwd, Inst::kIdVpunpckhdq,
                                Inst::kIdVpunpckhqdq};
  as_.emit((high ? kHigh : kLow)[std::countr_zero(static_cast<unsigned>(unit_bytes))], Whole(d),
           Whole(a), Whole(b));
}

void X86Emitter::ShuffleBytes(Vec d, VecSource indices) {
  as_.emit(Inst::kIdVpshufb, Whole(d), Whole(d), OperandOf(indices));
}

void X86Emitter::LookUpBytes(Vec d, Vec table, Vec indices) {
  as_.vpshufb(Whole(d), Whole(table), Whole(indices));
}

// If every slice is shuffled alike, that needs no indices, and is faster on most cores.
void X86Emitter::PermuteLanes(Vec d, VecSource source, absl::Span<const uint8_t> lanes) {
  std::array<uint8_t, 64> indices{};
  bool slices_alike = true;
  for (size_t i = 0; i < lanes.size(); ++i) {
    indices[4 * i] = lanes[i];
    slices_alike &= lanes[i % 4] < 4 && lanes[i] == i / 4 * 4 + lanes[i % 4];
  }
  if (slices_alike) {
    as_.emit(Inst::kIdVpshufd, Whole(d), OperandOf(source),
             lanes[0] | lanes[1] << 2 | lanes[2] << 4 | lanes[3] << 6);
    return;
  }
  Lanewise(LaneOp::kCopy, d, d, NewTable(indices));
  as_.emit(Inst::kIdVpermps, Whole(d), Whole(d), OperandOf(source));
}

void X86Emitter::AddPairProducts(Vec d, Vec a, Vec b) {
  if (!avx512_) as_.vex();  // The default encoding is AVX-512's.
  as_.vpdpwssd(Whole(d), Whole(a), Whole(b));
}

void X86Emitter::MultiplyPairs(Vec d, Vec a, Vec b, DType type) {
  as_.emit(type == DType::kU8 ? Inst::kIdVpmaddubsw : Inst::kIdVpmaddwd, Whole(d), Whole(a),
           Whole(b));
}

void X86Emitter::Accumulate(const KernelFamily& family, Vec acc, Vec b, Vec a, int /*word*/) {
  // The byte instructions take their unsigned operand first.
  if (family.b_type == DType::kU8) std::swap(a, b);
  if (family.recipe == Recipe::kFma) {
    as_.vfmadd231ps(Whole(acc), Whole(a), Whole(b));
  } else if (family.recipe == Recipe::kBF16Dot) {
    as_.vdpbf16ps(Whole(acc), Whole(a), Whole(b));
  } else if (family.recipe == Recipe::kPairDot) {
    const ScopedVec pairs = TakeVec();
    MultiplyPairs(pairs, a, b, DType::kU8);
    as_.vpaddw(Whole(acc), Whole(acc), Whole(pairs));
  } else {
    if (!avx512_) as_.vex();  // The default encoding is AVX-512's.
    as_.vpdpbusd(Whole(acc), Whole(a), Whole(b));
  }
}

}  // namespace kiln
