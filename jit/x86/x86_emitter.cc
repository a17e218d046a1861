// The frame, control flow, integers and memory. x86_lanes.cc has the vector arithmetic.

#include "kiln/jit/x86/x86_emitter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <ranges>

#include "kiln/core/base/arithmetic.h"

namespace kiln {
namespace {

namespace x86 = asmjit::x86;
using x86::gpq;
namespace Inst = x86::Inst;

constexpr int kStack = x86::Gp::kIdSp;
constexpr int kArguments = x86::Gp::kIdDi;
constexpr uint32_t kFreeGps = 0xFFFF & ~(1U << x86::Gp::kIdAx | 1U << kStack | 1U << kArguments);
constexpr std::array kCalleeSaved = {3, 5, 12, 13, 14, 15};
constexpr size_t kLastingMasks = 6;
constexpr int kTileConfigurationBytes = 64;

int Log2(int bytes) { return std::countr_zero(static_cast<unsigned>(bytes)); }

}  // namespace

X86Emitter::X86Emitter(bool avx512, bool with_listing)
    : AsmjitEmitter({.vector_bytes = avx512 ? 64 : 32,
                     .splat_words = 1,
                     .memory_operands = true,
                     .vecs = avx512 ? 0xFFFFFFFF : 0xFFFF,
                     .gps = kFreeGps,
                     .arguments = {kArguments},
                     .stack = {kStack}}),
      avx512_(avx512) {
  Start(asmjit::Arch::kX64, as_, with_listing);
}

x86::Vec X86Emitter::Part(Vec vec, int bytes) {
  if (bytes > 32) return x86::zmm(vec.id);
  if (bytes > 16) return x86::ymm(vec.id);
  return x86::xmm(vec.id);
}

asmjit::Operand X86Emitter::OperandOf(const VecSource& source) {
  if (source.kind == VecSource::Kind::kRegister) return Whole(source.vec);
  if (source.kind == VecSource::Kind::kMemory) return At(source.address);
  return x86::ptr(LabelOf(source));
}

// The locals, then the caller's tile configuration if AMX is used, then the caller's stack pointer.
int X86Emitter::FrameBytes() const {
  return static_cast<int>(RoundUp(local_bytes(), 8)) +
         (tile_configuration_ ? kTileConfigurationBytes : 0) + 8;
}

x86::Mem X86Emitter::CallersTileConfiguration() const {
  return x86::ptr(x86::rsp, FrameBytes() - 8 - kTileConfigurationBytes);
}

// Some hosts, such as ggml, configure the tiles once for each thread. The first byte of a
// configuration is its palette, which is zero if the caller had none.
void X86Emitter::RestoreTileConfiguration() {
  const Label restored = NewLabel();
  const x86::Mem palette =
      x86::byte_ptr(x86::rsp, static_cast<int32_t>(CallersTileConfiguration().offset()));
  as_.tilerelease();
  as_.cmp(palette, 0);
  as_.je(asmjit::Label(restored.id));
  as_.emit(Inst::kIdLdtilecfg, CallersTileConfiguration());
  Bind(restored);
}

void X86Emitter::EmitEntry() {
  for (const int id : kCalleeSaved) {
    if (gps().touched(id)) as_.push(gpq(id));
  }
  as_.mov(x86::rax, x86::rsp);
  as_.sub(x86::rsp, FrameBytes());
  as_.and_(x86::rsp, -64);
  as_.mov(x86::ptr(x86::rsp, FrameBytes() - 8), x86::rax);
  if (tile_configuration_) {
    as_.emit(Inst::kIdSttilecfg, CallersTileConfiguration());
    as_.emit(Inst::kIdLdtilecfg, OperandOf(*tile_configuration_));
  }
  for (size_t i = 0; i < masks_.size(); ++i) SetFirstBits(x86::k(i + 1), masks_[i]);
}

void X86Emitter::EmitExit() {
  if (streamed_) as_.sfence();
  if (tile_configuration_) RestoreTileConfiguration();
  as_.mov(x86::rsp, x86::ptr(x86::rsp, FrameBytes() - 8));
  for (const int id : kCalleeSaved | std::views::reverse) {
    if (gps().touched(id)) as_.pop(gpq(id));
  }
  as_.vzeroupper();
  as_.ret();
}

void X86Emitter::SetFirstBits(const x86::KReg& mask, int count) {
  as_.mov(x86::rax, (uint64_t{1} << count) - 1);
  as_.kmovq(mask, x86::rax);
}

x86::KReg X86Emitter::FirstBits(int count) {
  const size_t index = std::ranges::find(masks_, count) - masks_.begin();
  if (index == kLastingMasks)
    SetFirstBits(x86::k7, count);
  else if (index == masks_.size())
    masks_.push_back(count);
  return x86::k(index + 1);
}

void X86Emitter::Jump(Label label) { as_.jmp(asmjit::Label(label.id)); }

void X86Emitter::JumpIfBits(Gp value, int mask, bool any_set, Label label) {
  as_.test(x86::gpd(value.id), mask);
  as_.emit(any_set ? Inst::kIdJnz : Inst::kIdJz, asmjit::Label(label.id));
}

void X86Emitter::SubtractAndJump(Gp value, int amount, bool negative, Label label) {
  as_.sub(gpq(value.id), amount);
  as_.emit(negative ? Inst::kIdJl : Inst::kIdJge, asmjit::Label(label.id));
}

void X86Emitter::Set(Gp d, int64_t value) { as_.mov(gpq(d.id), value); }
void X86Emitter::Set(Gp d, Gp source) { as_.mov(gpq(d.id), gpq(source.id)); }
void X86Emitter::Load(Gp d, Address source) { as_.mov(gpq(d.id), At(source)); }
void X86Emitter::Store(Address d, Gp source) { as_.mov(At(d), gpq(source.id)); }
void X86Emitter::Add(Gp d, int64_t value) { as_.add(gpq(d.id), value); }
void X86Emitter::Add(Gp d, Gp source) { as_.add(gpq(d.id), gpq(source.id)); }
void X86Emitter::Add(Gp d, Address source) { as_.add(gpq(d.id), At(source)); }
void X86Emitter::Multiply(Gp d, Address source) { as_.imul(gpq(d.id), At(source)); }

void X86Emitter::AddWord(Address d, Address source) {
  as_.mov(x86::eax, At(source));
  as_.add(At(d), x86::eax);
}

void X86Emitter::Prefetch(Address address, std::optional<Gp> offset) {
  x86::Mem where = At(address);
  if (offset) asmjit_compat::SetIndex(where, gpq(offset->id));
  as_.prefetcht0(where);
}

void X86Emitter::Load(Vec d, Address source, int bytes) {
  const bool power_of_two = std::has_single_bit(static_cast<unsigned>(bytes));
  if (power_of_two && bytes >= 4) {
    as_.emit(bytes == 4   ? Inst::kIdVmovd
             : bytes == 8 ? Inst::kIdVmovq
                          : Inst::kIdVmovups,
             Part(d, bytes), At(source));
  } else if (avx512_) {
    const x86::KReg mask = FirstBits(bytes);
    as_.k(mask).z().vmovdqu8(Part(d, bytes), At(source));
  } else if (bytes > kSliceBytes) {
    // vmaskmovps would need a register for its mask, and has no form for bytes.
    Load(d, source + kSliceBytes, bytes - kSliceBytes);
    as_.vinsertf128(x86::ymm(d.id), x86::ymm(d.id), x86::xmm(d.id), 1);
    as_.vinsertf128(x86::ymm(d.id), x86::ymm(d.id), At(source), 0);
  } else {
    int done = bytes >= 4 ? LargestPiece(0, bytes) : 0;
    if (done > 0)
      Load(d, source, done);
    else
      Zero(d);
    while (done < bytes) {
      const int piece = LargestPiece(done, bytes - done);
      LoadPiece(d, done, source + done, piece);
      done += piece;
    }
  }
}

void X86Emitter::LoadPiece(Vec d, int first, Address source, int bytes) {
  constexpr std::array kInsert = {Inst::kIdVpinsrb, Inst::kIdVpinsrw, Inst::kIdVpinsrd,
                                  Inst::kIdVpinsrq};
  as_.emit(kInsert[Log2(bytes)], x86::xmm(d.id), x86::xmm(d.id), At(source), first / bytes);
}

void X86Emitter::InsertSlice(Vec d, int slice, VecSource source) {
  const bool in_register = source.kind == VecSource::Kind::kRegister;
  as_.emit(avx512_ ? Inst::kIdVinsertf32x4 : Inst::kIdVinsertf128, Whole(d), Whole(d),
           in_register ? asmjit::Operand(x86::xmm(source.vec.id)) : OperandOf(source), slice);
}

void X86Emitter::InsertUpperHalf(Vec d, Address source) {
  as_.emit(Inst::kIdVinsertf32x8, Whole(d), Whole(d), At(source), 1);
}

void X86Emitter::UnzipSlices(Vec d, Vec a, Vec b, bool odd) {
  as_.emit(Inst::kIdVshuff32x4, Whole(d), Whole(a), Whole(b), odd ? 0xDD : 0x88);
}

void X86Emitter::Store(Address d, Vec source, int first, int bytes) {
  if (avx512_ && first == 0 && !std::has_single_bit(static_cast<unsigned>(bytes))) {
    const x86::KReg mask = FirstBits(bytes);
    as_.k(mask).vmovdqu8(At(d), Part(source, bytes));
    return;
  }
  for (int done = 0; done < bytes;) {
    const int piece = LargestPiece(first + done, bytes - done);
    StorePiece(d + done, source, first + done, piece);
    done += piece;
  }
}

void X86Emitter::StorePiece(Address d, Vec source, int first, int bytes) {
  constexpr std::array kExtract = {Inst::kIdVpextrb, Inst::kIdVpextrw, Inst::kIdVpextrd,
                                   Inst::kIdVpextrq};
  const asmjit::InstId extract_slice = avx512_ ? Inst::kIdVextractf32x4 : Inst::kIdVextractf128;
  if (first == 0 && bytes >= 4) {
    as_.emit(bytes == 4   ? Inst::kIdVmovd
             : bytes == 8 ? Inst::kIdVmovq
                          : Inst::kIdVmovups,
             At(d), Part(source, bytes));
  } else if (bytes >= kSliceBytes) {
    as_.emit(bytes == kSliceBytes ? extract_slice : Inst::kIdVextractf32x8, At(d), Whole(source),
             first / bytes);
  } else if (first < kSliceBytes) {
    as_.emit(kExtract[Log2(bytes)], At(d), x86::xmm(source.id), first / bytes);
  } else {
    const ScopedVec slice = TakeVec();
    as_.emit(extract_slice, x86::xmm(slice.id), Whole(source), first / kSliceBytes);
    StorePiece(d, slice, first % kSliceBytes, bytes);
  }
}

void X86Emitter::StoreStreaming(Address d, Vec source) {
  as_.vmovntps(At(d), Whole(source));
  streamed_ = true;
}

void X86Emitter::Broadcast(Vec d, Address word) { as_.vbroadcastss(Whole(d), At(word)); }
void X86Emitter::LoadSplats(Vec d, Address source, int /*words*/) { Broadcast(d, source); }

}  // namespace kiln
