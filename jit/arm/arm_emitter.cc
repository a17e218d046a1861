// The frame, control flow, integers and memory. arm_lanes.cc has the vector arithmetic.

#include "kiln/jit/arm/arm_emitter.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "kiln/core/base/arithmetic.h"

namespace kiln {
namespace {

namespace a64 = asmjit::a64;
using a64::x;

constexpr int kStack = a64::Gp::kIdSp;
// x1 to x15 and x19 to x28. x18 belongs to the platform.
constexpr uint32_t kFreeGps = 0x1FF8FFFE;
constexpr a64::Gp kAddressScratch = a64::x16;
constexpr a64::Gp kValueScratch = a64::x17;
// d8 to d15, then x19 to x28.
constexpr int kSavedBytes = 8 * 8 + 10 * 8;

// The first `bytes` bytes of a vector, as ldr and str name them.
a64::Vec Scalar(Vec vec, int bytes) {
  const a64::Vec v = a64::v(vec.id);
  if (bytes == 1) return v.b();
  if (bytes == 2) return v.h();
  if (bytes == 4) return v.s();
  if (bytes == 8) return v.d();
  return v.q();
}

// The element of `bytes` bytes that starts at byte `first`.
a64::Vec Element(Vec vec, int first, int bytes) {
  const a64::Vec v = a64::v(vec.id);
  if (bytes == 1) return v.b(first);
  if (bytes == 2) return v.h(first / 2);
  if (bytes == 4) return v.s(first / 4);
  return v.d(first / 8);
}

}  // namespace

ArmEmitter::ArmEmitter(bool with_listing)
    : AsmjitEmitter({.vector_bytes = 16,
                     .splat_words = 4,
                     .memory_operands = false,
                     .vecs = 0xFFFFFFFF,
                     .gps = kFreeGps,
                     .arguments = {0},
                     .stack = {kStack}}) {
  Start(asmjit::Arch::kAArch64, as_, with_listing);
}

void ArmEmitter::TransferSaved(bool save) {
  int offset = 0;
  for (int id = 8; id < 16; id += 2, offset += 16) {
    if (vecs().touched(id) || vecs().touched(id + 1))
      as_.emit(save ? a64::Inst::kIdStp_v : a64::Inst::kIdLdp_v, a64::d(id), a64::d(id + 1),
               a64::ptr(a64::sp, offset));
  }
  for (int id = 19; id < 29; id += 2, offset += 16) {
    if (gps().touched(id))
      as_.emit(save ? a64::Inst::kIdStp : a64::Inst::kIdLdp, x(id), x(id + 1),
               a64::ptr(a64::sp, offset));
  }
}

void ArmEmitter::EmitEntry() {
  AddOffset(a64::sp, a64::sp, -kSavedBytes);
  TransferSaved(/*save=*/true);
  AddOffset(a64::sp, a64::sp, -RoundUp(local_bytes(), 16));
}

void ArmEmitter::EmitExit() {
  AddOffset(a64::sp, a64::sp, RoundUp(local_bytes(), 16));
  TransferSaved(/*save=*/false);
  AddOffset(a64::sp, a64::sp, kSavedBytes);
  as_.ret(a64::x30);
}

void ArmEmitter::AddOffset(const a64::Gp& d, const a64::Gp& base, int64_t offset) {
  // An immediate has twelve bits, which may be shifted up by twelve.
  const asmjit::InstId instruction = offset < 0 ? a64::Inst::kIdSub : a64::Inst::kIdAdd;
  int64_t rest = std::abs(offset);
  as_.emit(instruction, d, base, rest & 0xFFF);
  for (rest &= ~int64_t{0xFFF}; rest > 0; rest -= 0xFFF000)
    as_.emit(instruction, d, d, std::min<int64_t>(rest, 0xFFF000));
}

a64::Mem ArmEmitter::Bare(Address address) {
  if (address.offset == 0) return a64::ptr(x(address.base.id));
  AddOffset(kAddressScratch, x(address.base.id), address.offset);
  return a64::ptr(kAddressScratch);
}

a64::Mem ArmEmitter::At(Address address, int bytes) {
  const int64_t offset = address.offset;
  if (offset < 0 || offset % bytes != 0 || offset / bytes > 0xFFF) return Bare(address);
  return a64::ptr(x(address.base.id), static_cast<int32_t>(offset));
}

void ArmEmitter::Jump(Label label) { as_.b(asmjit::Label(label.id)); }

void ArmEmitter::JumpIfBits(Gp value, int mask, bool any_set, Label label) {
  as_.tst(x(value.id), mask);
  as_.b(any_set ? a64::CondCode::kNE : a64::CondCode::kEQ, asmjit::Label(label.id));
}

void ArmEmitter::SubtractAndJump(Gp value, int amount, bool negative, Label label) {
  if (amount <= 0xFFF) {
    as_.subs(x(value.id), x(value.id), amount);
  } else {
    as_.mov(kValueScratch, amount);
    as_.subs(x(value.id), x(value.id), kValueScratch);
  }
  as_.b(negative ? a64::CondCode::kLT : a64::CondCode::kGE, asmjit::Label(label.id));
}

void ArmEmitter::Set(Gp d, int64_t value) { as_.mov(x(d.id), value); }
void ArmEmitter::Set(Gp d, Gp source) { as_.mov(x(d.id), x(source.id)); }
void ArmEmitter::Load(Gp d, Address source) { as_.ldr(x(d.id), At(source, 8)); }
void ArmEmitter::Store(Address d, Gp source) { as_.str(x(source.id), At(d, 8)); }
void ArmEmitter::Add(Gp d, int64_t value) { AddOffset(x(d.id), x(d.id), value); }
void ArmEmitter::Add(Gp d, Gp source) { as_.add(x(d.id), x(d.id), x(source.id)); }

void ArmEmitter::Add(Gp d, Address source) {
  as_.ldr(kValueScratch, At(source, 8));
  as_.add(x(d.id), x(d.id), kValueScratch);
}

void ArmEmitter::Multiply(Gp d, Address source) {
  as_.ldr(kValueScratch, At(source, 8));
  as_.mul(x(d.id), x(d.id), kValueScratch);
}

void ArmEmitter::AddWord(Address d, Address source) {
  as_.ldr(kValueScratch.w(), At(source, 4));
  as_.ldr(kAddressScratch.w(), At(d, 4));
  as_.add(kValueScratch.w(), kValueScratch.w(), kAddressScratch.w());
  as_.str(kValueScratch.w(), At(d, 4));
}

void ArmEmitter::Prefetch(Address address, std::optional<Gp> offset) {
  // Debian's asmjit has no prfm. This is its register-offset form, as pldl1keep.
  const uint32_t base = asmjit_compat::BaseId(Bare(address));
  constexpr Gp kZeroRegister = {31};
  const auto index = static_cast<uint32_t>(offset.value_or(kZeroRegister).id);
  const uint32_t instruction = 0xF8A06800 | index << 16 | base << 5;
  as_.embed(&instruction, sizeof instruction);
}

void ArmEmitter::Load(Vec d, Address source, int bytes) {
  int done = LargestPiece(0, bytes);
  as_.ldr(Scalar(d, done), At(source, done));
  while (done < bytes) {
    const int piece = LargestPiece(done, bytes - done);
    LoadPiece(d, done, source + done, piece);
    done += piece;
  }
}

void ArmEmitter::LoadPiece(Vec d, int first, Address source, int bytes) {
  as_.ld1(Element(d, first, bytes), Bare(source));
}

// A NEON vector has only one slice.
void ArmEmitter::InsertSlice(Vec /*d*/, int /*slice*/, VecSource /*source*/) {
  Fail("NEON has no second slice");
}

void ArmEmitter::Store(Address d, Vec source, int first, int bytes) {
  for (int done = 0; done < bytes;) {
    const int piece = LargestPiece(first + done, bytes - done);
    if (first + done == 0)
      as_.str(Scalar(source, piece), At(d, piece));
    else
      as_.st1(Element(source, first + done, piece), Bare(d + done));
    done += piece;
  }
}

// Arm cores notice a stream of whole-line stores by themselves.
void ArmEmitter::StoreStreaming(Address d, Vec source) { Store(d, source, 0, vector_bytes()); }

void ArmEmitter::Broadcast(Vec d, Address word) { as_.ld1r(V(d).s4(), Bare(word)); }
void ArmEmitter::LoadSplats(Vec d, Address source, int words) { Load(d, source, 4 * words); }

Vec ArmEmitter::InRegister(const VecSource& source, std::optional<ScopedVec>& holder) {
  if (source.kind == VecSource::Kind::kRegister) return source.vec;
  const Vec loaded = holder.emplace(TakeVec());
  Lanewise(LaneOp::kCopy, loaded, loaded, source);
  return loaded;
}

}  // namespace kiln
