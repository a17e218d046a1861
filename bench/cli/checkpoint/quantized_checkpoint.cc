// The tensors decide whether a checkpoint is quantised, since its config.json may be absent, or may
// have outlived a conversion back to floats.

#include "kiln/bench/cli/checkpoint/quantized_checkpoint.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/cli/messages.h"

namespace kiln::cli {
namespace {

// A tensor that only quantised checkpoints have.
struct SchemeMark {
  const char* scheme;
  const char* name;  // Shell patterns. The name is matched with a dot in front.
  const char* dtype = "*";
  size_t least_rank = 0;  // For names that a float model might give to a vector.
};

// The first row that any tensor matches names the scheme, so the most telling ones come first.
constexpr auto kSchemeMarks = std::to_array<SchemeMark>({
    {"bitsandbytes", "*.quant_state.bitsandbytes*"},
    {"bitsandbytes", "*.weight.*absmax"},
    {"bitsandbytes", "*.weight.*quant_map"},
    {"bitsandbytes", "*.SCB"},
    {"compressed-tensors", "*.weight_packed"},
    {"NVFP4", "*.weight_scale_2"},
    {"MXFP4", "*[._]blocks", "U8"},
    {"MXFP4", "*_scales", "U8"},
    {"FP4", "*", "F4*"},
    {"FP8", "*", "F8_E[45]*"},
    {"FP8", "*_scale_inv"},
    {"FP8", "*.scale_weight"},
    {"MXFP4 or MXFP8", "*", "F8_E8M0"},
    {"GPTQ", "*.g_idx"},
    {"GPTQ or AWQ", "*.qweight"},
    {"GPTQ or AWQ", "*.qzeros"},
    {"EXL2", "*.q_weight"},
    {"EXL3", "*.trellis"},
    {"HQQ", "*.W_q"},
    {"AQLM", "*.codes", "I*", 3},
    {"quanto", "*.weight._data*"},
    {"quanto", "*.weight._scale"},
    {"MLX", "*.weight", "U32"},
    {"MLX", "*.biases", "*", 2},
    {"compressed-tensors or the like", "*.weight_scale"},
    {"compressed-tensors or the like", "*.weight_zero_point"},
    {"GPTQ, AWQ or MLX", "*.scales", "*", 2},
});

bool HasMark(const SchemeMark& mark, const std::string& name, const Checkpoint::Tensor& tensor) {
  return tensor.shape.size() >= mark.least_rank &&
         fnmatch(mark.dtype, tensor.dtype.c_str(), 0) == 0 &&
         fnmatch(mark.name, ("." + name).c_str(), 0) == 0;
}

// Whether the tensor holds weights in a type that is not a float's. Models also save integers that
// are no weights: counters, positions, routing tables and masks.
bool HoldsCodes(const std::string& name, const Checkpoint::Tensor& tensor) {
  if (tensor.is_float()) return false;
  const absl::string_view last = LastPart(name);
  if (absl::EndsWith(last, "weight")) return true;
  if (tensor.shape.size() < 2 || tensor.dtype == "I64" || tensor.dtype == "BOOL") return false;
  return std::ranges::none_of(std::array{"bias", "mask", "_ids", "index", "idxs"},
                              [&](const char* end) { return absl::EndsWith(last, end); });
}

absl::Status QuantizedError(const Checkpoint& checkpoint, const std::string& name,
                            absl::string_view scheme) {
  const std::string& configured = checkpoint.config.quantization;
  const Checkpoint::Tensor& tensor = checkpoint.tensors.at(name);
  return absl::UnimplementedError(absl::StrCat(
      tensor.path, ": the checkpoint is quantised with ", scheme,
      configured.empty() ? "" : absl::StrCat(" (", Quote(configured), " in config.json)"), ", as ",
      Quote(name), " of type ", Quote(tensor.dtype),
      " shows. kiln pack takes weights of F64, F32, F16 or BF16: pack the model that this one was "
      "made from, or dequantise it first"));
}

}  // namespace

absl::Status CheckUnquantized(const Checkpoint& checkpoint, const std::set<std::string>& skipped) {
  for (const SchemeMark& mark : kSchemeMarks) {
    for (const auto& [name, tensor] : checkpoint.tensors) {
      if (HasMark(mark, name, tensor) && !skipped.contains(name))
        return QuantizedError(checkpoint, name, mark.scheme);
    }
  }
  std::set<absl::string_view> modules_with_codes;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!HoldsCodes(name, tensor)) continue;
    modules_with_codes.insert(ModulePrefix(name));
    if (skipped.contains(name)) continue;
    if (!checkpoint.config.quantization.empty())
      return QuantizedError(checkpoint, name, "integer codes");
    return absl::UnimplementedError(absl::StrCat(
        tensor.path, ": ", Quote(name), " has the type ", Quote(tensor.dtype),
        ", so it may be quantised, and kiln pack takes weights of F64, F32, F16 or BF16. If it "
        "is no weight, leave it out with --skip"));
  }
  // Skipping the codes must not turn their scales into weights.
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const absl::string_view last = LastPart(name);
    if (tensor.shape.size() >= 2 && !skipped.contains(name) &&
        (absl::StrContains(last, "scale") || absl::StrContains(last, "zero")) &&
        modules_with_codes.contains(ModulePrefix(name))) {
      return QuantizedError(checkpoint, name, "codes and scales");
    }
  }
  return absl::OkStatus();
}

}  // namespace kiln::cli
