#include <cstdint>
#include <cstdlib>
#include <map>

#include "kiln/tests/fuzz/targets.h"

namespace kiln::fuzz {
namespace {

using Target = void (*)(absl::string_view);

Target ChosenTarget() {
  const std::map<absl::string_view, Target> targets = {{"c_attention", CAttention},
                                                       {"c_calls", CCalls},
                                                       {"c_conv_methods", CConvMethods},
                                                       {"c_experts", CExperts},
                                                       {"checkpoint", CheckpointLayers},
                                                       {"gguf", Gguf},
                                                       {"model_config", ModelConfig},
                                                       {"npy", Npy},
                                                       {"shard_index", ShardIndex},
                                                       {"safetensors", Safetensors},
                                                       {"saved_run", SavedRun},
                                                       {"shape_list", ShapeList},
                                                       {"tensor_format", SerialisedFormat},
                                                       {"tuning_file", TuningFile},
                                                       {"weight_file", PackedWeightFile}};
  const char* name = std::getenv("KILN_FUZZ_TARGET");
  Require(name != nullptr && targets.contains(name),
          "Set KILN_FUZZ_TARGET to the name of a folder in tests/fuzz/seeds.");
  return targets.at(name);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Target target = ChosenTarget();
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}

}  // namespace kiln::fuzz
