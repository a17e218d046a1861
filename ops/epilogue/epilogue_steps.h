#ifndef KILN_OPS_EPILOGUE_EPILOGUE_STEPS_H_
#define KILN_OPS_EPILOGUE_EPILOGUE_STEPS_H_

#include "absl/types/span.h"
#include "kiln/core/kernel/epilogue_op.h"
#include "kiln/ops/epilogue/epilogue.h"

namespace kiln {

using internal::EpilogueStep;

inline absl::Span<const EpilogueStep> StepsOf(const Epilogue& epilogue) { return epilogue.steps_; }

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_EPILOGUE_STEPS_H_
