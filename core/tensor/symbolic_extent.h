#ifndef KILN_CORE_TENSOR_SYMBOLIC_EXTENT_H_
#define KILN_CORE_TENSOR_SYMBOLIC_EXTENT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/core/base/api.h"

namespace kiln {

// An extent that may depend on sizes known only later, such as 520*ceil(S/8). It is kept as a sum
// of products in one order, so that (S + 1)*2 equals 2 + S*2. A mistake (a bad name or divisor, or
// overflow) passes through the arithmetic and shows in status().
class SymbolicExtent {
 public:
  using Bindings = std::map<std::string, int64_t>;

  KILN_API SymbolicExtent(int64_t value = 0);  // NOLINT(google-explicit-constructor)
  // The name is letters, digits and underscores, and does not start with a digit.
  KILN_API static SymbolicExtent Symbol(const std::string& name);

  friend KILN_API SymbolicExtent operator+(const SymbolicExtent& a, const SymbolicExtent& b);
  friend KILN_API SymbolicExtent operator*(const SymbolicExtent& a, const SymbolicExtent& b);
  friend SymbolicExtent operator-(const SymbolicExtent& a, const SymbolicExtent& b) {
    return a + b * -1;
  }
  // Both take unit > 0.
  friend KILN_API SymbolicExtent CeilDiv(const SymbolicExtent& value, int64_t unit);
  friend SymbolicExtent RoundUp(const SymbolicExtent& value, int64_t unit) {
    return CeilDiv(value, unit) * unit;
  }

  const absl::Status& status() const { return status_; }
  // Fails if a symbol is unbound or negative, or if the arithmetic overflows.
  KILN_API absl::StatusOr<int64_t> Evaluate(const Bindings& bindings = {}) const;
  KILN_API std::string ToString() const;

  // Equal extents always have the same value. Unequal ones may too, through identities of ceil.
  friend bool operator==(const SymbolicExtent& a, const SymbolicExtent& b) {
    return a.ToString() == b.ToString();
  }
  template <typename H>
  friend H AbslHashValue(H state, const SymbolicExtent& extent) {
    return H::combine(std::move(state), extent.ToString());
  }

 private:
  // A symbol, or ceil(numerator / divisor). Its text identifies it.
  struct Factor {
    std::string text;
    std::shared_ptr<const SymbolicExtent> numerator = nullptr;
    int64_t divisor = 1;

    friend auto operator<=>(const Factor& a, const Factor& b) { return a.text <=> b.text; }
  };
  using Product = std::vector<Factor>;  // Sorted. Empty for the constant term.

  static SymbolicExtent Failure(absl::Status status);
  void AddTerm(const Product& product, int64_t coefficient);

  std::map<Product, int64_t> terms_;  // No coefficient is zero.
  absl::Status status_;
};

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_SYMBOLIC_EXTENT_H_
