// Prints the f32 kernels that the planner chooses on an ISA, which need not be the host's. Each
// line holds a product, the kernel's key and its code in hexadecimal, with tabs between.

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/jit/tile/tile_generator.h"
#include "kiln/ops/planner/planner.h"

namespace kiln::bench {
namespace {

Problem ProblemOf(const MatMulShape& shape, bool prepacked) {
  Problem problem = {.lhs = {.lines = shape.m, .line_stride = shape.k, .depth_stride = 1},
                     .rhs = {.lines = shape.n, .line_stride = 1, .depth_stride = shape.n},
                     .depth = shape.k,
                     .epilogue = {.matrix_count = 1}};
  problem.epilogue.matrices[0] = {.rows = MatrixShape::Spacing::kStrided,
                                  .columns = MatrixShape::Spacing::kAdjacent};
  if (prepacked) {
    problem.rhs = {.form = OperandForm::kPanels,
                   .panels = {.width = kPanelWidth, .depth_group = 1, .depth_multiple = 1},
                   .lines = shape.n};
  }
  return problem;
}

absl::Status Print(absl::string_view isa_name, absl::Span<char*> shapes) {
  KILN_ASSIGN_OR_RETURN(const Isa isa, ParseIsa(isa_name));
  CpuFacts server = {.l1_bytes = 32 << 10, .l2_bytes = 1 << 20, .l3_bytes = 32 << 20};
  server.isas.Add(isa);
  const KernelFamily& family = SelectFamily(ProductKind::kF32, server.isas);
  for (const bool prepacked : {true, false}) {
    for (const char* text : shapes) {
      KILN_ASSIGN_OR_RETURN(const MatMulShape shape, ParseMatMulShape(text));
      const TileKey key =
          ChooseSchedule(ProblemOf(shape, prepacked), family, server, /*threads=*/1).tile;
      KILN_ASSIGN_OR_RETURN(const Code code, GenerateTile(key));
      const absl::string_view bytes(reinterpret_cast<const char*>(code.bytes.data()),
                                    code.bytes.size());
      absl::PrintF("%s %s\t%s\t%s\n", text, prepacked ? "prepacked" : "one shot", key.ToString(),
                   absl::BytesToHexString(bytes));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) {
  const absl::Status status = argc < 3
                                  ? absl::InvalidArgumentError("give an ISA, and then shapes")
                                  : kiln::bench::Print(argv[1], absl::MakeSpan(argv + 2, argc - 2));
  if (!status.ok()) absl::FPrintF(stderr, "kiln_f32_kernels: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
