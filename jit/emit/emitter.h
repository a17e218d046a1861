#ifndef KILN_JIT_EMIT_EMITTER_H_
#define KILN_JIT_EMIT_EMITTER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/core/kernel/lane_program.h"
#include "kiln/core/platform/isa.h"
#include "kiln/core/tensor/dtype.h"
#include "kiln/jit/emit/registers.h"

namespace kiln {

class BlockDots;
class DotRecipe;
class TileFrame;
struct TileKey;

// A finished function, void(const Args*). It is position-independent.
struct Code {
  std::vector<uint8_t> bytes;
  int64_t entry = 0;
  std::string listing;  // Empty unless asked for.
};

// Vectors are made of 16-byte slices, and shuffles do not cross them.
inline constexpr int kSliceBytes = 16;

// The depth loop of a unit, such as AMX, that keeps a tile's sums outside the vector registers.
class MatrixUnit {
 public:
  virtual ~MatrixUnit() = default;

  // Emits the one segment of a tile whose rows are at `a`, and leaves its totals at `sums`. Both
  // registers are left undefined.
  virtual void EmitSums(const TileKey& key, Gp a, Gp sums) = 0;
};

// All that the generators know of an instruction set. An emitter writes one function; it saves the
// registers that turn out to be used, and reports any error when finished.
class Emitter {
 public:
  // Works on any host, though only one with `isa` can run the result.
  static std::unique_ptr<Emitter> Create(Isa isa, bool with_listing);

  virtual ~Emitter() = default;
  virtual absl::StatusOr<Code> Finish() = 0;

  int vector_bytes() const { return traits_.vector_bytes; }
  int lanes() const { return vector_bytes() / 4; }
  // How many consecutive 32-bit words one LoadSplats can make available to Accumulate.
  int splat_words() const { return traits_.splat_words; }
  // If not, Lanewise takes a register for an operand that is in memory.
  bool has_memory_operands() const { return traits_.memory_operands; }

  ScopedVec TakeVec() { return ScopedVec(vecs_); }
  // Some instructions can name only the low registers, so accumulators take the highest.
  std::vector<ScopedVec> TakeVecs(int count, bool highest = false);
  ScopedGp TakeGp() { return ScopedGp(gps_); }
  int free_vecs() const { return vecs_.free_count(); }

  // A field of the function's argument, by offsetof.
  Address Argument(size_t offset) const {
    return {traits_.arguments, static_cast<int64_t>(offset)};
  }
  // Stack space, aligned to its size, which is a power of two.
  Address NewLocal(int bytes);
  virtual VecSource NewTable(absl::Span<const uint8_t> vector) = 0;

  // Control.
  virtual Label NewLabel() = 0;
  virtual void Bind(Label label) = 0;
  virtual void BindLoop(Label label) = 0;  // Aligned, for a hot loop.
  virtual void Jump(Label label) = 0;
  virtual void JumpIfBits(Gp value, int mask, bool any_set, Label label) = 0;
  // value -= amount, then jumps if it is negative or, if `negative` is false, if it is not.
  virtual void SubtractAndJump(Gp value, int amount, bool negative, Label label) = 0;

  // 64-bit integers.
  virtual void Set(Gp d, int64_t value) = 0;
  virtual void Set(Gp d, Gp source) = 0;
  virtual void Load(Gp d, Address source) = 0;
  virtual void Store(Address d, Gp source) = 0;
  virtual void Add(Gp d, int64_t value) = 0;
  virtual void Add(Gp d, Gp source) = 0;
  virtual void Add(Gp d, Address source) = 0;
  virtual void Multiply(Gp d, Address source) = 0;
  virtual void AddWord(Address d, Address source) = 0;  // Of 32 bits.

  // Memory. No operation touches a byte that it was not asked for.
  virtual void Prefetch(Address address, std::optional<Gp> offset) = 0;
  virtual void Load(Vec d, Address source, int bytes) = 0;  // The rest of d becomes zero.
  // Stores `bytes` bytes of the source, starting at its byte `first`.
  virtual void Store(Address d, Vec source, int first, int bytes) = 0;
  // A whole, aligned vector that will not be read again soon.
  virtual void StoreStreaming(Address d, Vec source) = 0;
  // Replaces 1, 2, 4 or 8 bytes of d's first slice. Its other slices become zero.
  virtual void LoadPiece(Vec d, int first, Address source, int bytes) = 0;
  // Replaces a slice of d, other than the first, by 16 bytes of memory or the source's first slice.
  virtual void InsertSlice(Vec d, int slice, VecSource source) = 0;
  // Only for vectors of four slices. The first replaces d's upper half by 32 bytes of memory. The
  // second takes the even slices, or the odd ones, of a and then of b.
  virtual void InsertUpperHalf(Vec d, Address source) = 0;
  virtual void UnzipSlices(Vec d, Vec a, Vec b, bool odd) = 0;
  virtual void Broadcast(Vec d, Address word) = 0;

  // Lanes.
  virtual void Zero(Vec d) = 0;
  // kMulHighI32 needs d to be neither operand; kHornerF32 and kAddProductF32 also read d.
  virtual void Lanewise(LaneOp op, Vec d, Vec a, VecSource b) = 0;
  virtual void AddElements(Vec d, VecSource b, int element_bytes) = 0;
  // Between 32-bit lanes and packed elements at the start of the vector. The type is f16 or an
  // integer of 8 or 16 bits. Narrowing rounds to nearest even or saturates.
  virtual void Widen(Vec d, DType type) = 0;
  virtual void LoadWidened(Vec d, Address source, DType type);  // A whole vector's worth.
  virtual void Narrow(Vec d, DType type) = 0;
  // d = source >> shift & mask in each byte, ORed into d if `merge`. `held` may hold the mask.
  virtual void ExtractBits(Vec d, Address source, int shift, uint8_t mask, std::optional<Vec> held,
                           bool merge);
  // Sums neighbouring integers of 8 or 16 bits into ones twice as wide.
  virtual void SumPairs(Vec d, Vec source, DType type) = 0;
  // Every lane becomes the kAddI32 or kMaxI32 of them all.
  virtual void Reduce(LaneOp op, Vec d) = 0;

  // Within each slice. Zip alternates the units of a and b, from their low or high halves.
  virtual void Zip(Vec d, Vec a, Vec b, int unit_bytes, bool high) = 0;
  virtual void ShuffleBytes(Vec d, VecSource indices) = 0;      // An index of 0x80 gives zero.
  virtual void LookUpBytes(Vec d, Vec table, Vec indices) = 0;  // The same, from another vector.
  // Across slices: lane i of d, which is not the source, becomes the source's lane lanes[i].
  virtual void PermuteLanes(Vec d, VecSource source, absl::Span<const uint8_t> lanes) = 0;

  // Dot products. Accumulate does acc += b * (word `word` of what LoadSplats put in a).
  virtual void LoadSplats(Vec d, Address source, int words) = 0;
  virtual void Accumulate(const KernelFamily& family, Vec acc, Vec b, Vec a, int word) = 0;
  // For Recipe::kPairDot: sums the products of neighbouring elements into ones twice as wide. Those
  // of `a` are u8 or i16, and those of `b` as wide and signed. It is optional: where a back end
  // lacks it, a call makes Finish fail.
  virtual void MultiplyPairs(Vec d, Vec a, Vec b, DType type) = 0;
  // The same for i16, with the sums added to d. Only x86's Recipe::kByteDot needs it.
  virtual void AddPairProducts(Vec d, Vec a, Vec b) = 0;
  // A recipe that is particular to this instruction set, or null.
  virtual std::unique_ptr<DotRecipe> NewOwnRecipe(Recipe recipe, TileFrame& frame) = 0;
  // For Recipe::kTileMatrix. Null if the instruction set has no such unit.
  virtual std::unique_ptr<MatrixUnit> NewMatrixUnit() { return nullptr; }
  // For block-quantised weights. Null unless the frame's family makes its dot products that way.
  virtual std::unique_ptr<BlockDots> NewBlockDots(TileFrame& frame) = 0;

 protected:
  struct Traits {
    int vector_bytes;
    int splat_words;
    bool memory_operands;
    uint32_t vecs;  // A bit for each register that generators may take.
    uint32_t gps;
    Gp arguments;
    Gp stack;
  };

  explicit Emitter(const Traits& traits) : traits_(traits), vecs_(traits.vecs), gps_(traits.gps) {}

  const RegisterPool& vecs() const { return vecs_; }
  const RegisterPool& gps() const { return gps_; }
  int local_bytes() const { return local_bytes_; }

  // The largest power of two, up to `bytes`, that position `first` is aligned to.
  static int LargestPiece(int first, int bytes);
  static VecSource ByteMask(uint8_t mask, std::optional<Vec> held) {
    return held ? VecSource(*held) : VecSource::Splat(mask * 0x01010101U);
  }

 private:
  Traits traits_;
  RegisterPool vecs_;
  RegisterPool gps_;
  int local_bytes_ = 0;
};

}  // namespace kiln

#endif  // KILN_JIT_EMIT_EMITTER_H_
