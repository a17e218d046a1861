#include "kiln/jit/runtime/kernel_lister.h"

#include "absl/strings/str_cat.h"
#include "kiln/jit/pack/pack_generator.h"
#include "kiln/jit/pack/quantizer_generator.h"
#include "kiln/jit/sliding/sliding_generator.h"
#include "kiln/jit/tile/softmax_generator.h"
#include "kiln/jit/tile/tile_generator.h"
#include "kiln/jit/winograd/winograd_generator.h"

namespace kiln {

const TileKernel& KernelLister::FindTile(const TileKey& key) {
  if (key.kernel_family().recipe != Recipe::kCompiledIn)
    Append(key.ToString(), [&] { return GenerateTile(key, /*with_listing=*/true); });
  return nothing_;
}

PackFunction KernelLister::FindPacker(const PackKey& key) {
  Append(key.ToString(), [&] { return GeneratePacker(isa_, key, /*with_listing=*/true); });
  return [](const PackArgs*) {};
}

PackFunction KernelLister::FindQuantizer(const QuantizerKey& key) {
  Append(key.ToString(), [&] { return GenerateQuantizer(isa_, key, /*with_listing=*/true); });
  return [](const PackArgs*) {};
}

SoftmaxFunction KernelLister::FindSoftmax(SoftmaxKey key) {
  if (isa_ != Isa::kPortable)
    Append(key.ToString(), [&] { return GenerateSoftmax(isa_, key, /*with_listing=*/true); });
  return nullptr;
}

SlidingFunction KernelLister::FindSliding(const SlidingKey& key) {
  Append(key.ToString(), [&] { return GenerateSliding(key, /*with_listing=*/true); });
  return nullptr;
}

void KernelLister::ListWinograd(const WinogradKey& key) {
  if (key.kernel_family().recipe != Recipe::kCompiledIn)
    Append(key.ToString(), [&] { return GenerateWinograd(key, /*with_listing=*/true); });
}

void KernelLister::Append(const std::string& name,
                          absl::FunctionRef<absl::StatusOr<Code>()> generate) {
  if (!seen_.insert(name).second) return;
  const absl::StatusOr<Code> code = generate();
  absl::StrAppend(&listing_, "// ", name, ": ");
  if (code.ok())
    absl::StrAppend(&listing_, code->bytes.size(), " bytes\n", code->listing, "\n");
  else
    absl::StrAppend(&listing_, code.status().message(), "\n");
}

}  // namespace kiln
