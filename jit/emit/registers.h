#ifndef KILN_JIT_EMIT_REGISTERS_H_
#define KILN_JIT_EMIT_REGISTERS_H_

#include <bit>
#include <cstdint>
#include <utility>

namespace kiln {

// What generators hand to an emitter. None of it names an ISA.

struct Vec {
  int id = 0;
  friend bool operator==(Vec, Vec) = default;
};

struct Gp {
  int id = 0;
};

struct Label {
  uint32_t id = 0;
};

struct Address {
  Gp base;
  int64_t offset = 0;

  Address operator+(int64_t bytes) const { return {base, offset + bytes}; }
};

// A vector operand that need not be in a register.
struct VecSource {
  enum class Kind : uint8_t { kRegister, kMemory, kSplat, kTable };

  // NOLINTBEGIN(google-explicit-constructor)
  VecSource(Vec value) : kind(Kind::kRegister), vec(value) {}
  VecSource(Address where) : kind(Kind::kMemory), address(where) {}
  // NOLINTEND(google-explicit-constructor)
  // This value in every 32-bit lane.
  static VecSource Splat(uint32_t bits) { return {Kind::kSplat, bits}; }
  // A whole vector among the kernel's constants.
  static VecSource Table(Label label) { return {Kind::kTable, label.id}; }

  Kind kind;
  Vec vec;
  Address address;
  uint32_t bits = 0;  // The splat's value, or the table's label.

 private:
  VecSource(Kind source_kind, uint32_t source_bits) : kind(source_kind), bits(source_bits) {}
};

// The registers of one kind that a kernel may use.
class RegisterPool {
 public:
  explicit RegisterPool(uint32_t available) : free_(available) {}

  // Running out gives a meaningless register and fails the kernel.
  int Take(bool highest = false) {
    if (free_ == 0) {
      exhausted_ = true;
      return 0;
    }
    const int id = highest ? 31 - std::countl_zero(free_) : std::countr_zero(free_);
    free_ &= ~(1U << id);
    touched_ |= 1U << id;
    return id;
  }
  void Release(int id) { free_ |= 1U << id; }

  int free_count() const { return std::popcount(free_); }
  bool touched(int id) const { return (touched_ >> id & 1) != 0; }
  bool exhausted() const { return exhausted_; }

 private:
  uint32_t free_;
  uint32_t touched_ = 0;
  bool exhausted_ = false;
};

// A register that returns to its pool at the end of the scope.
template <typename Register>
class Scoped : public Register {
 public:
  explicit Scoped(RegisterPool& pool, bool highest = false)
      : Register{pool.Take(highest)}, pool_(&pool) {}
  Scoped(Scoped&& other) noexcept : Register(other), pool_(std::exchange(other.pool_, nullptr)) {}
  Scoped& operator=(Scoped&& other) noexcept {
    std::swap(this->id, other.id);
    std::swap(pool_, other.pool_);
    return *this;
  }
  ~Scoped() {
    if (pool_ != nullptr) pool_->Release(this->id);
  }

 private:
  RegisterPool* pool_;
};

using ScopedVec = Scoped<Vec>;
using ScopedGp = Scoped<Gp>;

}  // namespace kiln

#endif  // KILN_JIT_EMIT_REGISTERS_H_
