#include "kiln/core/tensor/symbolic_extent.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

absl::Status Overflow() { return absl::OutOfRangeError("A symbolic extent overflows 64 bits."); }

// Unlike CeilDiv on integers, this takes a negative value too.
int64_t SignedCeilDiv(int64_t value, int64_t unit) {
  return value / unit + (value % unit > 0 ? 1 : 0);
}

}  // namespace

SymbolicExtent::SymbolicExtent(int64_t value) { AddTerm({}, value); }

SymbolicExtent SymbolicExtent::Symbol(const std::string& name) {
  const auto is_allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (name.empty() || absl::ascii_isdigit(name[0]) || !std::ranges::all_of(name, is_allowed)) {
    return Failure(absl::InvalidArgumentError(StringPrintf(
        "\"%s\" cannot name a symbol; use letters, digits and underscores, and no digit first.",
        name)));
  }
  SymbolicExtent symbol;
  symbol.AddTerm({Factor{name}}, 1);
  return symbol;
}

SymbolicExtent SymbolicExtent::Failure(absl::Status status) {
  SymbolicExtent failure;
  failure.status_ = std::move(status);
  return failure;
}

void SymbolicExtent::AddTerm(const Product& product, int64_t coefficient) {
  int64_t& sum = terms_[product];
  if (__builtin_add_overflow(sum, coefficient, &sum)) status_.Update(Overflow());
  if (sum == 0) terms_.erase(product);
}

SymbolicExtent operator+(const SymbolicExtent& a, const SymbolicExtent& b) {
  SymbolicExtent sum = a;
  sum.status_.Update(b.status_);
  for (const auto& [product, coefficient] : b.terms_) sum.AddTerm(product, coefficient);
  return sum;
}

SymbolicExtent operator*(const SymbolicExtent& a, const SymbolicExtent& b) {
  SymbolicExtent result;
  result.status_ = a.status_.ok() ? b.status_ : a.status_;
  for (const auto& [a_product, a_coefficient] : a.terms_) {
    for (const auto& [b_product, b_coefficient] : b.terms_) {
      SymbolicExtent::Product product;
      std::merge(a_product.begin(), a_product.end(), b_product.begin(), b_product.end(),
                 std::back_inserter(product));
      int64_t coefficient = 0;
      if (__builtin_mul_overflow(a_coefficient, b_coefficient, &coefficient)) {
        result.status_.Update(Overflow());
      }
      result.AddTerm(product, coefficient);
    }
  }
  return result;
}

SymbolicExtent CeilDiv(const SymbolicExtent& value, int64_t unit) {
  if (!value.status_.ok()) return value;
  if (unit <= 0) {
    return SymbolicExtent::Failure(absl::InvalidArgumentError(
        StringPrintf("Cannot divide %s by %d; it must be positive.", value.ToString(), unit)));
  }
  // Terms that divide exactly move out of the ceiling, and the rest is put in lowest terms.
  SymbolicExtent quotient;
  SymbolicExtent rest;
  int64_t common = unit;
  for (const auto& [product, coefficient] : value.terms_) {
    if (coefficient % unit == 0) {
      quotient.AddTerm(product, coefficient / unit);
    } else {
      rest.AddTerm(product, coefficient);
      common = std::gcd(common, coefficient % unit);
    }
  }
  if (const auto constant = rest.Evaluate(); constant.ok()) {
    return quotient + SignedCeilDiv(*constant, unit);
  }
  for (auto& [product, coefficient] : rest.terms_) coefficient /= common;
  const std::string numerator =
      rest.terms_.size() == 1 ? rest.ToString() : absl::StrCat("(", rest.ToString(), ")");
  quotient.AddTerm({{.text = StringPrintf("ceil(%s/%d)", numerator, unit / common),
                     .numerator = std::make_shared<const SymbolicExtent>(rest),
                     .divisor = unit / common}},
                   1);
  return quotient;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the ceilings are nested.
absl::StatusOr<int64_t> SymbolicExtent::Evaluate(const Bindings& bindings) const {
  KILN_RETURN_IF_ERROR(status_);
  int64_t sum = 0;
  for (const auto& [product, coefficient] : terms_) {
    int64_t term = coefficient;
    for (const Factor& factor : product) {
      int64_t value = 0;
      if (factor.numerator != nullptr) {
        KILN_ASSIGN_OR_RETURN(value, factor.numerator->Evaluate(bindings));
      } else if (const auto it = bindings.find(factor.text);
                 it != bindings.end() && it->second >= 0) {
        value = it->second;
      } else {
        return absl::InvalidArgumentError(StringPrintf(
            "To evaluate %s, bind %s to a value of zero or more.", ToString(), factor.text));
      }
      if (__builtin_mul_overflow(term, SignedCeilDiv(value, factor.divisor), &term)) {
        return Overflow();
      }
    }
    if (__builtin_add_overflow(sum, term, &sum)) return Overflow();
  }
  return sum;
}

std::string SymbolicExtent::ToString() const {
  if (!status_.ok()) return absl::StrCat("<", status_.message(), ">");
  std::string text;
  // Backwards, so that the constant comes last.
  for (auto term = terms_.rbegin(); term != terms_.rend(); ++term) {
    const auto& [product, coefficient] = *term;
    const auto magnitude = static_cast<uint64_t>(coefficient) * (coefficient < 0 ? -1 : 1);
    std::vector<std::string> parts;
    if (magnitude != 1 || product.empty()) parts.push_back(absl::StrCat(magnitude));
    for (const Factor& factor : product) parts.push_back(factor.text);
    if (coefficient < 0 || !text.empty()) text += coefficient < 0 ? '-' : '+';
    text += absl::StrJoin(parts, "*");
  }
  return text.empty() ? "0" : text;
}

}  // namespace kiln
