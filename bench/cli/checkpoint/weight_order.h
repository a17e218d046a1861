#ifndef KILN_BENCH_CLI_CHECKPOINT_WEIGHT_ORDER_H_
#define KILN_BENCH_CLI_CHECKPOINT_WEIGHT_ORDER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "kiln/bench/cli/checkpoint/checkpoint.h"

namespace kiln::cli {

enum class WeightOrder : uint8_t { kNxK, kKxN };

// Tells which axis of a stored matrix is K, which no checkpoint records. PyTorch's Linear is NxK,
// and so is any single matrix that gives no sign of the opposite. Stacks have no such convention.
class WeightOrders {
 public:
  explicit WeightOrders(const Checkpoint& checkpoint);

  // Of a tensor of two axes. Empty if models store such a layer both ways, and nothing tells which.
  std::optional<WeightOrder> OfMatrix(const std::string& name) const;
  // Of the last two axes of a stack of matrices. Empty if nothing tells.
  std::optional<WeightOrder> OfExperts(const std::string& name) const;

 private:
  // What the layers with GPT-2's names in one list of blocks suggest.
  struct Votes {
    std::set<WeightOrder> certain;
    std::set<WeightOrder> likely;
  };

  std::optional<WeightOrder> FromOwnShapes(const std::string& name) const;
  std::optional<WeightOrder> FromExpertShapes(const std::string& name) const;
  int64_t HiddenSizeAt(const std::string& experts) const;

  const Checkpoint& checkpoint_;
  std::map<std::string, Votes> votes_;
  int64_t table_width_ = 0;
};

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_CHECKPOINT_WEIGHT_ORDER_H_
