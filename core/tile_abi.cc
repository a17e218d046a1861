#include "kiln/core/tile_abi.h"

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/core/lane_program.h"

namespace kiln {

static_assert(std::has_unique_object_representations_v<TileKey>);

std::string TileKey::ToString() const {
  const KernelFamily& row = kernel_family();
  std::string text =
      absl::StrFormat("%s %dx%d k=%s%s", row.name, rows, cols,
                      steps == kAtRunTime ? "any" : absl::StrCat(steps * row.depth_group()),
                      gathered ? " gathered" : "");
  for (int i = 0; i < epilogue.step_count; ++i)
    absl::StrAppend(&text, " ", EpilogueOpName(epilogue.steps[i].op));
  if (epilogue.matrix_count > 0)
    absl::StrAppend(&text, " -> ", DTypeName(epilogue.matrices[0].dtype));
  return text;
}

}  // namespace kiln
