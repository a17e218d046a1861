// Two tensors overlap when the address of a byte of one equals that of a byte of the other. That is
// a bounded linear Diophantine equation, sum(step[i] * x[i]) = target with 0 <= x[i] <= limit[i],
// which has a term for each axis. It is NP-hard in general, but the strides of real arrays leave it
// few candidates:
//
//   1. Tensors whose address ranges are apart, as most are, need no equation.
//   2. Terms that together cover a range without gaps merge, so a dense array is one term.
//   3. The rest are cut into a group of small steps and one of large steps. The groups' greatest
//      common divisors leave few ways to divide the target between them, and each way is tried
//      recursively.
//
// The search has a budget, past which the answer is kTooHardToTell.

#include "kiln/core/tensor/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "absl/types/span.h"
#include "kiln/core/base/arithmetic.h"

namespace kiln {
namespace {

// Wide enough for the product of two offsets.
using Wide = __int128;

// The x in [0, modulus) with value * x = 1 (mod modulus), for coprime arguments.
int64_t ModularInverse(int64_t value, int64_t modulus) {
  int64_t inverse = 1;
  int64_t next = 0;
  for (int64_t divisor = modulus; divisor != 0;) {
    inverse = std::exchange(next, inverse - value / divisor * next);
    value = std::exchange(divisor, value % divisor);
  }
  return (inverse % modulus + modulus) % modulus;
}

class Equation {
 public:
  // Adds the term step * x, with 0 <= x <= limit.
  void Add(int64_t step, int64_t limit) {
    if (step == 0 || limit == 0) return;
    terms_[size_] = {step, limit};
    for (size_t i = size_++; i > 0 && terms_[i].step < terms_[i - 1].step; --i) {
      std::swap(terms_[i], terms_[i - 1]);
    }
  }

  // kYes if the terms can add up to the target.
  Overlap Solve(int64_t target) {
    MergeTerms();
    if (size_ == 0) return target == 0 ? Overlap::kYes : Overlap::kNo;
    if (Reaches({terms_.data(), size_}, target)) return Overlap::kYes;
    return budget_ < 0 ? Overlap::kTooHardToTell : Overlap::kNo;
  }

 private:
  struct Term {
    int64_t step;
    int64_t limit;
  };
  using Terms = absl::Span<const Term>;

  // The values first, first + step, ... of which there are `count`.
  struct Candidates {
    Wide first = 0;
    Wide step = 0;
    int64_t count = 0;
  };

  // A single term whose values include every sum of these terms.
  static Term Envelope(Terms terms) {
    int64_t step = 0;
    int64_t reach = 0;
    for (const Term& term : terms) {
      step = std::gcd(step, term.step);
      reach += term.step * term.limit;
    }
    return {step, reach / std::max<int64_t>(step, 1)};
  }

  // The values of `fine` that leave a value of `coarse` as the rest of the target.
  static Candidates Split(Term fine, Term coarse, int64_t target) {
    const int64_t low = std::max<int64_t>(0, target - coarse.step * coarse.limit);
    const int64_t high = std::min(target, fine.step * fine.limit);
    const int64_t divisor = std::gcd(fine.step, coarse.step);
    if (low > high || target % divisor != 0) return {};
    const int64_t period = coarse.step / divisor;
    const Wide step = Wide{fine.step} * period;
    const Wide x = Wide{target / divisor} * ModularInverse(fine.step / divisor, period) % period;
    Wide first = x * fine.step;
    if (first < low) first += (low - first + step - 1) / step * step;
    return {first, step, first > high ? 0 : static_cast<int64_t>((high - first) / step) + 1};
  }

  // Merges a term into a finer one whose step divides its own, if the finer one's values fill the
  // gaps between its values.
  void MergeTerms() {
    size_t kept = 0;
    for (const Term term : Terms(terms_.data(), size_)) {
      auto* const end = terms_.begin() + kept;
      auto* const fine = std::find_if(terms_.begin(), end, [&](const Term& other) {
        return term.step % other.step == 0 && term.step / other.step <= other.limit + 1;
      });
      if (fine == end) {
        terms_[kept++] = term;
      } else {
        fine->limit += term.step / fine->step * term.limit;
      }
    }
    size_ = kept;
  }

  // Cuts the terms into a fine and a coarse group, where that leaves the fewest ways to share the
  // target between them, and tries each way.
  // NOLINTNEXTLINE(misc-no-recursion): each level has fewer terms.
  bool Reaches(Terms terms, int64_t target) {
    if (terms.size() == 1) {
      return target >= 0 && target % terms[0].step == 0 && target / terms[0].step <= terms[0].limit;
    }
    size_t best_cut = 0;
    Candidates best = {.count = INT64_MAX};
    for (size_t cut = 1; cut < terms.size() && best.count > 0; ++cut) {
      const Candidates ways =
          Split(Envelope(terms.first(cut)), Envelope(terms.subspan(cut)), target);
      if (ways.count < best.count) {
        best = ways;
        best_cut = cut;
      }
    }
    for (int64_t i = 0; i < best.count && --budget_ >= 0; ++i) {
      const auto share = static_cast<int64_t>(best.first + i * best.step);
      if (Reaches(terms.first(best_cut), share) &&
          Reaches(terms.subspan(best_cut), target - share)) {
        return true;
      }
    }
    return false;
  }

  // In ascending order of step. Each tensor brings its axes and the bytes of one element.
  std::array<Term, size_t{2} * (kMaxRank + 1)> terms_;
  size_t size_ = 0;
  int budget_ = 1 << 15;  // Some milliseconds of search.
};

// Adds terms whose sums are the offsets of the layout's bytes from its lowest one.
void AddBytes(const Layout& layout, Equation& equation) {
  const int bits = BitsOf(layout.dtype);
  int64_t run_elements = 1;  // Only a stride of 1 can be a fraction of a byte.
  for (int axis = 0; axis < layout.rank; ++axis) {
    const int64_t stride = std::abs(layout.strides[axis]);
    if (stride == 1) {
      run_elements += layout.extents[axis] - 1;
    } else {
      equation.Add(stride * bits / 8, layout.extents[axis] - 1);
    }
  }
  equation.Add(1, CeilDiv(run_elements * bits, 8) - 1);
}

// Counts up from the first byte of `a` and down from the last byte of `b`, `distance` above it.
[[gnu::noinline]] Overlap SearchBetween(const Layout& a, const Layout& b, int64_t distance) {
  Equation equation;
  AddBytes(a, equation);
  AddBytes(b, equation);
  return equation.Solve(distance);
}

// Whether `inner` is another axis than `outer` and takes steps that are no larger.
bool IsInside(const Layout& layout, int inner, int outer) {
  return inner != outer && std::abs(layout.strides[inner]) <= std::abs(layout.strides[outer]);
}

// Whether the axes inside `outer`, which together span `reach` and may each move either way, can
// undo one or more steps along it.
[[gnu::noinline]] Overlap SearchInside(const Layout& layout, int outer, int64_t reach) {
  const int64_t stride = std::abs(layout.strides[outer]);
  Equation equation;
  equation.Add(stride, layout.extents[outer] - 2);
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (!IsInside(layout, axis, outer)) continue;
    equation.Add(std::abs(layout.strides[axis]), 2 * (layout.extents[axis] - 1));
  }
  return equation.Solve(reach - stride);
}

}  // namespace

Range internal::ByteBounds(const Layout& layout) {
  if (layout.rank == 0) return {};
  int64_t low = 0;
  int64_t high = 1;
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (layout.extents[axis] == 0) return {};
    const int64_t reach = (layout.extents[axis] - 1) * layout.strides[axis];
    low += std::min<int64_t>(reach, 0);
    high += std::max<int64_t>(reach, 0);
  }
  const int bits = BitsOf(layout.dtype);
  return {low * bits >> 3, (high * bits + 7) >> 3};
}

Overlap FindOverlap(const void* a, const Layout& a_layout, const void* b, const Layout& b_layout) {
  const Range a_bytes = internal::ByteBounds(a_layout);
  const Range b_bytes = internal::ByteBounds(b_layout);
  if (a_bytes.empty() || b_bytes.empty()) return Overlap::kNo;
  const uintptr_t a_first = reinterpret_cast<uintptr_t>(a) + static_cast<uintptr_t>(a_bytes.begin);
  const uintptr_t b_last = reinterpret_cast<uintptr_t>(b) + static_cast<uintptr_t>(b_bytes.end - 1);
  // If `b` ends before `a` begins, this wraps to a large value.
  const uintptr_t distance = b_last - a_first;
  if (distance > static_cast<uintptr_t>(a_bytes.size() + b_bytes.size() - 2)) return Overlap::kNo;
  return SearchBetween(a_layout, b_layout, static_cast<int64_t>(distance));
}

Overlap FindSelfOverlap(const Layout& layout) {
  if (layout.HasZeroExtent()) return Overlap::kNo;
  Overlap answer = Overlap::kNo;
  for (int outer = 0; outer < layout.rank; ++outer) {
    if (layout.extents[outer] == 1) continue;
    int64_t reach = 0;
    for (int axis = 0; axis < layout.rank; ++axis) {
      if (!IsInside(layout, axis, outer)) continue;
      reach += (layout.extents[axis] - 1) * std::abs(layout.strides[axis]);
    }
    if (reach < std::abs(layout.strides[outer])) continue;
    const Overlap found = SearchInside(layout, outer, reach);
    if (found == Overlap::kYes) return found;
    if (found == Overlap::kTooHardToTell) answer = found;
  }
  return answer;
}

}  // namespace kiln
