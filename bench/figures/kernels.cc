// Prints the kernels that the planner chooses on an ISA, which need not be the host's. Each line
// holds, with tabs between: a product, the kernel's key, its code in hexadecimal, the depth of a
// turn of its loop, and that of a span of the weights. A strip's decoder has a line of its own.

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/jit/tile/tile_generator.h"
#include "kiln/ops/planner/planner.h"

namespace kiln::bench {
namespace {

// f32 operands that are not packed.
Problem PlainProblem(const MatMulShape& shape) {
  Problem problem = {.lhs = {.lines = shape.m, .line_stride = shape.k, .depth_stride = 1},
                     .rhs = {.lines = shape.n, .line_stride = 1, .depth_stride = shape.n},
                     .depth = shape.k,
                     .epilogue = {.matrix_count = 1}};
  problem.epilogue.matrices[0] = {.rows = MatrixShape::Spacing::kStrided,
                                  .columns = MatrixShape::Spacing::kAdjacent};
  return problem;
}

Problem PrepackedProblem(const MatMulShape& shape, const QuantLayout& quant) {
  Problem problem = PlainProblem(shape);
  if (quant.empty()) {
    problem.rhs = {.form = OperandForm::kPanels,
                   .panels = {.width = kPanelWidth, .depth_group = 1, .depth_multiple = 1},
                   .lines = shape.n};
  } else {
    problem.kind = KindOfQuantized(quant);
    problem.rhs = {.form = OperandForm::kQuantizedWeights, .quant = quant, .lines = shape.n};
  }
  return problem;
}

absl::Status PrintKernel(absl::string_view product, const TileKey& key) {
  KILN_ASSIGN_OR_RETURN(const Code code, GenerateTile(key));
  const absl::string_view bytes(reinterpret_cast<const char*>(code.bytes.data()),
                                code.bytes.size());
  absl::PrintF("%s\t%s\t%s\t%d\t%d\n", product, key.ToString(), absl::BytesToHexString(bytes),
               key.unroll * key.kernel_family().depth_group(), key.quant.span_depth());
  return absl::OkStatus();
}

absl::Status PrintKernelsOf(absl::string_view product, const Problem& problem, Isa isa) {
  CpuFacts server = {.l1_bytes = 32 << 10, .l2_bytes = 1 << 20, .l3_bytes = 32 << 20};
  for (const Isa part : kAllIsas) {
    if (Includes(isa, part)) server.isas.Add(part);
  }
  TileKey key =
      ChooseSchedule(problem, SelectFamily(problem.kind, server.isas), server, /*workers=*/1).tile;
  KILN_RETURN_IF_ERROR(PrintKernel(product, key));
  if (key.decoding == TileKey::Decoding::kEveryTile) return absl::OkStatus();
  key.rows = key.prefetch_lines = 0;
  key.decoding = TileKey::Decoding::kToScratch;
  key.epilogue = {};
  return PrintKernel(product, key);
}

absl::Status PrintKernels(absl::string_view isa_name, absl::string_view type_name,
                          absl::Span<char*> shapes) {
  KILN_ASSIGN_OR_RETURN(const Isa isa, ParseIsa(isa_name));
  KILN_ASSIGN_OR_RETURN(const WeightType type, ParseWeightType(type_name));
  const QuantLayout quant = QuantLayoutOf({type});
  if (quant.empty() && type != WeightType::kF32)
    return absl::InvalidArgumentError("the type must be f32, or block-quantised");
  for (const char* text : shapes) {
    KILN_ASSIGN_OR_RETURN(const MatMulShape shape, ParseMatMulShape(text));
    KILN_RETURN_IF_ERROR(
        PrintKernelsOf(absl::StrCat(text, " prepacked"), PrepackedProblem(shape, quant), isa));
    if (quant.empty()) {
      KILN_RETURN_IF_ERROR(
          PrintKernelsOf(absl::StrCat(text, " one shot"), PlainProblem(shape), isa));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) {
  const absl::Status status =
      argc < 4 ? absl::InvalidArgumentError("give an ISA, a type of weights, and then shapes")
               : kiln::bench::PrintKernels(argv[1], argv[2], absl::MakeSpan(argv + 3, argc - 3));
  if (!status.ok()) absl::FPrintF(stderr, "kiln_kernels: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
