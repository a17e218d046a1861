#ifndef KILN_BENCH_HARNESS_LAYER_WEIGHTS_H_
#define KILN_BENCH_HARNESS_LAYER_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/bench/harness/product_type.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {

// Columns of W, one after another, as a model's file holds them.
struct EncodedColumns {
  std::vector<std::byte> codes;
  std::vector<float> scales;  // Of MatMulNBits, which keeps them apart.
};

// Encodes columns of `k` values each, and replaces the values by those that the codes stand for.
using Encoder = std::function<absl::StatusOr<EncodedColumns>(absl::Span<float> values, int64_t k)>;

// Floats are rounded, and integers scaled so that each column's largest magnitude is 127.
Encoder PlainEncoder(DType dtype);
// Ignores the values, and draws every i8 equally often.
Encoder UniformInt8Encoder();
// Without zero points.
inline constexpr int kNBitsBlock = 32;
Encoder NBitsEncoder(int bits);

// The bell-shaped weights of a layer. Preparing them can take seconds, so products of different M
// share them, along with what each library has made of them.
class LayerWeights {
 public:
  // The columns repeat with this period, which makes encoding and checking quick. It is prime, so
  // that no mistake of a whole tile goes unseen.
  static constexpr int64_t kPeriod = 127;

  // `cold` asks contenders to rotate over enough copies that the weights come from DRAM.
  static absl::StatusOr<std::shared_ptr<LayerWeights>> Make(const ProductType& type, int64_t n,
                                                            int64_t k, bool cold,
                                                            const Encoder& encode);

  // What `make` returned the first time that this key was asked for.
  template <typename T, typename Maker>
  absl::StatusOr<std::shared_ptr<T>> Prepared(const std::string& key, Maker make) {
    if (!prepared_.contains(key)) {
      KILN_ASSIGN_OR_RETURN(T made, absl::StatusOr<T>(make()));
      prepared_[key] = std::make_shared<T>(std::move(made));
    }
    return std::static_pointer_cast<T>(prepared_[key]);
  }

  int64_t bytes() const { return std::ssize(source.codes) + 4 * std::ssize(source.scales); }
  int64_t period() const { return std::min(n, kPeriod); }

  ProductType type;
  int64_t n = 0;
  int64_t k = 0;
  bool cold = false;
  size_t copies = 1;
  EncodedColumns source;
  std::vector<float> values;  // K x period().
  std::vector<double> norms;  // Of each of those columns.

 private:
  std::map<std::string, std::shared_ptr<void>> prepared_;
};

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_LAYER_WEIGHTS_H_
