#ifndef KILN_BENCH_RANDOM_VALUES_H_
#define KILN_BENCH_RANDOM_VALUES_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <random>

#include "kiln/bench/process.h"

namespace kiln::bench {

// Uniform in -1..1.
inline std::shared_ptr<float> RandomFloats(int64_t count, unsigned seed) {
  std::minstd_rand random(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  auto values = Allocate<float>(count);
  std::generate_n(values.get(), count, [&] { return uniform(random); });
  return values;
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_RANDOM_VALUES_H_
