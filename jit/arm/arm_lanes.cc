// The vector arithmetic of the Arm emitter.

#include <array>

#include "kiln/jit/arm/arm_emitter.h"

namespace kiln {
namespace {

namespace a64 = asmjit::a64;

// A whole vector, as elements of this size.
a64::Vec AsElements(Vec vec, int bytes) {
  const a64::Vec v = a64::v(vec.id);
  if (bytes == 1) return v.b16();
  if (bytes == 2) return v.h8();
  return bytes == 4 ? v.s4() : v.d2();
}

// For the operations that are one instruction, d = op(a, b).
asmjit::InstId InstructionFor(LaneOp op) {
  switch (op) {
      // clang-format off
    case LaneOp::kAddF32: return a64::Inst::kIdFadd_v;
    case LaneOp::kSubF32: return a64::Inst::kIdFsub_v;
    case LaneOp::kMulF32: return a64::Inst::kIdFmul_v;
    case LaneOp::kDivF32: return a64::Inst::kIdFdiv_v;
    case LaneOp::kMinF32: return a64::Inst::kIdFmin_v;
    case LaneOp::kMaxF32: return a64::Inst::kIdFmax_v;
    case LaneOp::kAddProductF32: return a64::Inst::kIdFmla_v;
    case LaneOp::kAddI32: return a64::Inst::kIdAdd_v;
    case LaneOp::kSubI32: return a64::Inst::kIdSub_v;
    case LaneOp::kMulI32: return a64::Inst::kIdMul_v;
    case LaneOp::kMinI32: return a64::Inst::kIdSmin_v;
    case LaneOp::kMaxI32: return a64::Inst::kIdSmax_v;
    case LaneOp::kGreaterI32: return a64::Inst::kIdCmgt_v;
    case LaneOp::kAnd: return a64::Inst::kIdAnd_v;
    case LaneOp::kOr: return a64::Inst::kIdOrr_v;
    case LaneOp::kXor: return a64::Inst::kIdEor_v;
    default: return a64::Inst::kIdNone;
      // clang-format on
  }
}

}  // namespace

// Recent cores take this form without an arithmetic pipe.
void ArmEmitter::Zero(Vec d) { as_.movi(V(d).d2(), 0); }

void ArmEmitter::Lanewise(LaneOp op, Vec d, Vec a, VecSource b) {
  std::optional<ScopedVec> holder;
  switch (op) {
    case LaneOp::kCopy:
      if (b.kind == VecSource::Kind::kRegister)
        as_.mov(V(d).b16(), V(b.vec).b16());
      else if (b.kind == VecSource::Kind::kMemory)
        Load(d, b.address, vector_bytes());
      else
        as_.ldr(V(d).q(), a64::ptr(LabelOf(b)));
      break;
    case LaneOp::kToF32:
    case LaneOp::kRoundToI32:
      as_.emit(op == LaneOp::kToF32 ? a64::Inst::kIdScvtf_v : a64::Inst::kIdFcvtns_v, V(d).s4(),
               V(a).s4());
      break;
    case LaneOp::kHornerF32: {
      // fmla accumulates into its addend, so that needs a register of its own.
      const ScopedVec sum = TakeVec();
      Lanewise(LaneOp::kCopy, sum, sum, b);
      as_.fmla(V(sum).s4(), V(d).s4(), V(a).s4());
      as_.mov(V(d).b16(), V(sum).b16());
      break;
    }
    case LaneOp::kOrderedF32: {
      const ScopedVec larger = TakeVec();
      Lanewise(LaneOp::kMaxF32, larger, a, b);
      as_.fcmeq(V(d).s4(), V(larger).s4(), V(larger).s4());
      break;
    }
    case LaneOp::kMulHighI32: {
      const Vec factor = InRegister(b, holder);
      const ScopedVec upper = TakeVec();
      as_.smull(V(d).d2(), V(a).s2(), V(factor).s2());
      as_.smull2(V(upper).d2(), V(a).s4(), V(factor).s4());
      as_.uzp2(V(d).s4(), V(d).s4(), V(upper).s4());
      break;
    }
    case LaneOp::kShiftLeft:
    case LaneOp::kShiftRightLogical:
    case LaneOp::kShiftRightSigned:
      Shift(op, d, a, b);
      break;
    default: {
      const int bytes = op == LaneOp::kAnd || op == LaneOp::kOr || op == LaneOp::kXor ? 1 : 4;
      as_.emit(InstructionFor(op), AsElements(d, bytes), AsElements(a, bytes),
               AsElements(InRegister(b, holder), bytes));
    }
  }
}

void ArmEmitter::Shift(LaneOp op, Vec d, Vec a, VecSource count) {
  const bool is_signed = op == LaneOp::kShiftRightSigned;
  if (count.kind == VecSource::Kind::kSplat) {
    const asmjit::InstId right = is_signed ? a64::Inst::kIdSshr_v : a64::Inst::kIdUshr_v;
    as_.emit(op == LaneOp::kShiftLeft ? a64::Inst::kIdShl_v : right, V(d).s4(), V(a).s4(),
             count.bits);
    return;
  }
  // By a register there is only a left shift, which takes negative counts.
  const ScopedVec left = TakeVec();
  Lanewise(LaneOp::kCopy, left, left, count);
  if (op != LaneOp::kShiftLeft) as_.neg(V(left).s4(), V(left).s4());
  as_.emit(is_signed ? a64::Inst::kIdSshl_v : a64::Inst::kIdUshl_v, V(d).s4(), V(a).s4(),
           V(left).s4());
}

void ArmEmitter::AddElements(Vec d, VecSource b, int element_bytes) {
  std::optional<ScopedVec> holder;
  as_.add(AsElements(d, element_bytes), AsElements(d, element_bytes),
          AsElements(InRegister(b, holder), element_bytes));
}

void ArmEmitter::Widen(Vec d, DType type) {
  if (type == DType::kF16) {
    as_.fcvtl(V(d).s4(), V(d).h4());
    return;
  }
  const asmjit::InstId extend = IsSigned(type) ? a64::Inst::kIdSshll_v : a64::Inst::kIdUshll_v;
  if (BytesOf(type) == 1) as_.emit(extend, V(d).h8(), V(d).b8(), 0);
  as_.emit(extend, V(d).s4(), V(d).h4(), 0);
}

void ArmEmitter::Narrow(Vec d, DType type) {
  if (type == DType::kF16) {
    as_.fcvtn(V(d).h4(), V(d).s4());
    return;
  }
  as_.emit(type == DType::kU16 ? a64::Inst::kIdSqxtun_v : a64::Inst::kIdSqxtn_v, V(d).h4(),
           V(d).s4());
  if (BytesOf(type) == 1)
    as_.emit(IsSigned(type) ? a64::Inst::kIdSqxtn_v : a64::Inst::kIdSqxtun_v, V(d).b8(), V(d).h8());
}

// A shift of bytes needs no mask for their top bits, and `bit` masks and merges in one instruction.
void ArmEmitter::ExtractBits(Vec d, Address source, int shift, uint8_t mask,
                             std::optional<Vec> held, bool merge) {
  std::optional<ScopedVec> spare;
  std::optional<ScopedVec> holder;
  const Vec part = merge ? Vec{spare.emplace(TakeVec())} : d;
  Load(part, source, vector_bytes());
  if (shift != 0) as_.ushr(V(part).b16(), V(part).b16(), shift);
  if (merge)
    as_.bit(V(d).b16(), V(part).b16(), V(InRegister(ByteMask(mask, held), holder)).b16());
  else if (mask != 0xFF >> shift)
    Lanewise(LaneOp::kAnd, d, d, ByteMask(mask, held));
}

void ArmEmitter::SumPairs(Vec d, Vec source, DType type) {
  as_.emit(IsSigned(type) ? a64::Inst::kIdSaddlp_v : a64::Inst::kIdUaddlp_v,
           AsElements(d, 2 * BytesOf(type)), AsElements(source, BytesOf(type)));
}

void ArmEmitter::Reduce(LaneOp op, Vec d) {
  as_.emit(op == LaneOp::kAddI32 ? a64::Inst::kIdAddv_v : a64::Inst::kIdSmaxv_v, V(d).s(),
           V(d).s4());
  as_.dup(V(d).s4(), V(d).s(0));
}

void ArmEmitter::Zip(Vec d, Vec a, Vec b, int unit_bytes, bool high) {
  as_.emit(high ? a64::Inst::kIdZip2_v : a64::Inst::kIdZip1_v, AsElements(d, unit_bytes),
           AsElements(a, unit_bytes), AsElements(b, unit_bytes));
}

void ArmEmitter::ShuffleBytes(Vec d, VecSource indices) {
  std::optional<ScopedVec> holder;
  as_.tbl(V(d).b16(), V(d).b16(), V(InRegister(indices, holder)).b16());
}

void ArmEmitter::LookUpBytes(Vec d, Vec table, Vec indices) {
  as_.tbl(V(d).b16(), V(table).b16(), V(indices).b16());
}

void ArmEmitter::PermuteLanes(Vec d, VecSource source, absl::Span<const uint8_t> lanes) {
  std::array<uint8_t, kSliceBytes> indices;
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = 4 * lanes[i / 4] + i % 4;
  std::optional<ScopedVec> holder;
  const Vec values = InRegister(source, holder);
  Lanewise(LaneOp::kCopy, d, d, NewTable(indices));
  LookUpBytes(d, values, d);
}

void ArmEmitter::Accumulate(const KernelFamily& family, Vec acc, Vec b, Vec a, int word) {
  if (family.recipe == Recipe::kFma)
    as_.fmla(V(acc).s4(), V(b).s4(), V(a).s(word));
  else if (family.recipe == Recipe::kBF16Dot)
    as_.bfdot(V(acc).s4(), V(b).h8(), V(a).h2(word));
  else
    as_.sdot(V(acc).s4(), V(b).b16(), V(a).b4(word));
}

}  // namespace kiln
