#ifndef KILN_CORE_KERNEL_EPILOGUE_TEXT_H_
#define KILN_CORE_KERNEL_EPILOGUE_TEXT_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "kiln/core/kernel/lane_program.h"
#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

// How the name of any kernel ends, such as " add relu -> f32". Empty without an epilogue.
inline std::string EpilogueSuffix(const EpilogueKey& epilogue) {
  std::string text;
  for (int i = 0; i < epilogue.step_count; ++i)
    absl::StrAppend(&text, " ", EpilogueOpName(epilogue.steps[i].op));
  if (epilogue.matrix_count > 0)
    absl::StrAppend(&text, " -> ", DTypeName(epilogue.matrices[0].dtype));
  return text;
}

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_EPILOGUE_TEXT_H_
