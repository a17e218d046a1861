#ifndef KILN_JIT_RUNTIME_KERNEL_LISTER_H_
#define KILN_JIT_RUNTIME_KERNEL_LISTER_H_

#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/core/platform/isa.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

struct WinogradKey;

// Replaces the kernel cache while a call is only being described, and collects the assembly of each
// kernel that is asked for. Its microkernels have no function, and its packers do nothing.
class KernelLister final : public KernelProvider {
 public:
  explicit KernelLister(Isa isa) : isa_(isa) {}

  const TileKernel& FindTile(const TileKey& key) override;
  PackFunction FindPacker(const PackKey& key) override;
  PackFunction FindQuantizer(const QuantizerKey& key) override;
  SoftmaxFunction FindSoftmax(SoftmaxKey key) override;
  SlidingFunction FindSliding(const SlidingKey& key);
  void ListWinograd(const WinogradKey& key);

  const std::string& listing() const { return listing_; }

 private:
  void Append(const std::string& name, absl::FunctionRef<absl::StatusOr<Code>()> generate);

  Isa isa_;
  TileKernel nothing_;
  std::set<std::string> seen_;
  std::string listing_;
};

}  // namespace kiln

#endif  // KILN_JIT_RUNTIME_KERNEL_LISTER_H_
