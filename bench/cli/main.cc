// The kiln program's commands, with their options and help.

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <limits>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/cli/program.h"
#include "kiln/bench/cli/workload/model_layers.h"
#include "kiln/bench/harness/product_type.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  kiln demo
  kiln matmul a.npy w.npy -o c.npy
  kiln matmul x.npy model.safetensors:lm_head.weight --transpose-w -o logits.npy
  kiln dump 128x3072x768 --isa avx2
  kiln bench --suite gpt2 --type f32,q4_0 --cold --html report.html
Run kiln COMMAND --help for a command's options.)";

constexpr const char* kMatMulExamples =
    R"(An operand is FILE.npy or FILE.safetensors:TENSOR, and W may also be FILE.kiln:NAME.
Vectors and batches work as in numpy.matmul. Two 8-bit operands give the exact int32 product.
Examples:
  kiln matmul a.npy w.npy -o c.npy
  kiln matmul uint8.npy int8.npy --a-zero-point 128 -o int32.npy
  kiln matmul x.npy model.safetensors:fc.weight --transpose-w \
      --bias model.safetensors:fc.bias -o y.npy)";

constexpr const char* kPackExamples =
    R"(A PATTERN is a shell's, and covers a tensor's whole name. Options with one may be repeated.
Output heads and token tables get 8 bits or more, unless a pattern gives them a type.
Examples:
  kiln pack path/to/model --type q4_0 -o model.kiln
  kiln pack model.gguf -o model.kiln
  kiln pack model.safetensors --type q4_0 --type '*.down_proj.*=q8_0' --skip wpe.weight -o m.kiln)";

constexpr const char* kTuneExamples = R"(Programs use the file if KILN_TUNING names it.
Examples:
  kiln tune 128x3072x768 -o tuning.txt
  kiln tune model.gguf --threads 8 --seconds 300 -o tuning.txt
  kiln tune --suite gpt2 --rows 1,128 --type q4_0 --cold --seconds 60 -o tuning.txt)";

constexpr const char* kDumpExamples = R"(Examples:
  kiln dump 128x3072x768
  kiln dump 16x4096x4096 --type u8i8 --one-shot
  kiln dump 1x4096x4096 --transpose-w --isa avx2
  kiln dump 56x56x64-64-k3)";

constexpr const char* kBenchExamples = R"(Options with a LIST take commas, and may be repeated.
Examples:
  kiln bench 128x3072x768 56x56x64-64-k3 --threads 1
  kiln bench 1x4096x4096 --rows 1,4,16,128 --type q4_0,q8_0 --cold --html report.html
  kiln bench --suite resnet-50 --json before.json
  kiln bench model.gguf --rows 1,16
  kiln bench --csv shapes.csv)";

void AddMatMul(Program& program) {
  const auto arguments = std::make_shared<MatMulArguments>();
  CLI::App& command = program.AddWithContext(
      "matmul", "Compute C = alpha * A x W + bias, from files to a file",
      [=](const Context& context) { return RunMatMul(context, *arguments); });
  AddPath(command, "A", arguments->a, "The left operand, [..., M, K]")->required();
  AddPath(command, "W", arguments->w, "The right operand, [..., K, N]")->required();
  AddPath(command, "-o,--output", arguments->output, "The .npy file to write")->required();
  command.add_flag("--transpose-w", arguments->transpose_w, "W is stored [..., N, K]");
  command.add_flag("--verify,!--no-verify", arguments->verify,
                   "Check a packed W against its checksum (default: yes)");
  AddPath(command, "--bias", arguments->bias, "Added to C, against which it broadcasts")
      ->type_name("OPERAND");
  constexpr float kLargest = std::numeric_limits<float>::max();
  command.add_option("--alpha", arguments->alpha, "Scales the product (default: 1)")
      ->type_name("X")
      ->check(Number(-kLargest, kLargest));
  AddPath(command, "--a-zero-point", arguments->a_zero_point,
          "Of 8-bit operands: a number, or an operand with one for each row")
      ->type_name("Z");
  AddPath(command, "--w-zero-point", arguments->w_zero_point,
          "Of 8-bit operands: a number, or an operand with one for each column")
      ->type_name("Z");
  command.footer(kMatMulExamples);
}

void AddPack(Program& program) {
  const auto arguments = std::make_shared<PackArguments>();
  CLI::App& command = program.AddWithContext(
      "pack", "Pack the matrices of a checkpoint into a file that runs from a mapping",
      [=](const Context& context) { return RunPack(context, *arguments); });
  AddPath(command, "MODEL", arguments->inputs,
          "A model's folder, its index of shards, its .safetensors files, or a GGUF file")
      ->required();
  AddPath(command, "-o,--output", arguments->output, "The file to write")->required();
  AddRepeated(command, "--type", "[PATTERN=]NAME", arguments->types,
              WeightTypeNamesWhere([](WeightType type) { return type != WeightType::kInt8; }) +
                  " (default: as stored)");
  AddRepeated(command, "--kxn", "PATTERN", arguments->kxn,
              "Matrices that match are stored KxN (default: detected)");
  AddRepeated(command, "--nxk", "PATTERN", arguments->nxk, "Matrices that match are stored NxK");
  AddRepeated(command, "--skip", "PATTERN", arguments->skip, "Leave out tensors that match");
  command.footer(kPackExamples);
}

void AddInspect(Program& program) {
  const auto path = std::make_shared<std::string>();
  CLI::App& command =
      program.Add("inspect", "List a file of packed weights and verify its checksums",
                  [=] { return RunInspect(*path); });
  AddPath(command, "FILE", *path, "What kiln pack wrote")->required();
}

constexpr const char* kShapeHelp =
    "MxNxK, BATCHxMxNxK, a convolution: HxWxIN-OUT-kFILTER[sSTRIDE][gGROUPS][t][f], or attention: "
    "QUERIESxKEYSxDEPTH-hHEADS[kvHEADS]";
constexpr const char* kOneShotHelp = "W is packed in every call, not beforehand";
constexpr const char* kFastMathHelp =
    "Allow Winograd's method for convolutions, and the CPU's bf16 instructions for bf16 weights";
constexpr const char* kHtmlHelp = "Write a report with plots to this file";

std::string TypeHelp() { return bench::ProductTypeNames() + " (default: f32)"; }

void AddDump(Program& program) {
  const auto arguments = std::make_shared<DumpArguments>();
  CLI::App& command =
      program.AddWithContext("dump", "List the plan and the kernels for a shape",
                             [=](const Context& context) { return RunDump(context, *arguments); });
  command.add_option("SHAPE", arguments->shape, kShapeHelp)->type_name("")->required();
  command.add_option("--type", arguments->type, TypeHelp())->type_name("NAME");
  command.add_flag("--one-shot", arguments->one_shot, kOneShotHelp);
  command.add_flag("--transpose-w", arguments->transpose_w,
                   "The same, from a W that is stored NxK");
  command.add_flag("--fast-math", arguments->fast_math, kFastMathHelp);
  command.footer(kDumpExamples);
}

void AddChoiceOptions(CLI::App& command, WorkloadChoice& choice) {
  command
      .add_option("SHAPE", choice.shapes,
                  absl::StrCat(kShapeHelp, "; or a GGUF file, for its layers"))
      ->type_name("");
  AddRepeated(command, "--suite", "LIST", choice.suites, "The layers of " + ModelNames())
      ->delimiter(',');
  AddRepeated(command, "--csv", "FILE", choice.csv_files,
              "A file with the columns M, N and K, or shape")
      ->check(CheckPath);
  AddRepeated(command, "--type", "LIST", choice.types, TypeHelp())->delimiter(',');
  AddRepeated(command, "--rows", "LIST", choice.rows,
              "These values of M, for each SHAPE and transformer layer")
      ->delimiter(',')
      ->transform(WholeNumber(std::numeric_limits<int>::max()));
  command.add_flag("--cold", choice.cold, "The weights come from DRAM, as in a large model");
  command.add_flag("--one-shot", choice.one_shot, kOneShotHelp);
  command.add_flag("--fast-math", choice.fast_math, kFastMathHelp);
}

void AddBench(Program& program) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App& command =
      program.AddWithContext("bench", "Check and time products, convolutions and attention",
                             [=](const Context& context) { return RunBench(context, *arguments); });
  AddChoiceOptions(command, arguments->choice);
  command
      .add_option("--rounds", arguments->rounds, "Turns of about 10 ms (default: 11; 5 if slow)")
      ->type_name("N")
      ->transform(WholeNumber(10000));
  command.add_flag("--list", arguments->list_only, "Only print the cases");
  AddPath(command, "--json", arguments->json, "Save the run in this file");
  AddPath(command, "--html", arguments->html, kHtmlHelp);
  command.footer(kBenchExamples);
}

void AddTune(Program& program) {
  const auto arguments = std::make_shared<TuneArguments>();
  CLI::App& command =
      program.AddWithContext("tune", "Search for faster ways to run products and convolutions here",
                             [=](const Context& context) { return RunTune(context, *arguments); });
  AddChoiceOptions(command, arguments->choice);
  command.add_option("--seconds", arguments->seconds, "For all the cases together (default: 10)")
      ->type_name("X")
      ->check(Number(0.01, 100'000));
  AddPath(command, "-o,--output", arguments->output, "Merge the results into this tuning file");
  command.footer(kTuneExamples);
  // The search starts from the defaults, and this may name the file that it is about to create.
  command.callback([] { unsetenv("KILN_TUNING"); });
}

void AddReport(Program& program) {
  const auto arguments = std::make_shared<ReportArguments>();
  CLI::App& command = program.Add("report", "Show a run that kiln bench saved",
                                  [=] { return RunReport(*arguments); });
  AddPath(command, "RUN", arguments->run, "What kiln bench --json wrote")->required();
  AddPath(command, "--html", arguments->html, kHtmlHelp);
}

void AddCompare(Program& program) {
  const auto arguments = std::make_shared<CompareArguments>();
  CLI::App& command = program.Add("compare", "Flag the changes between two saved runs",
                                  [=] { return RunCompare(*arguments); });
  AddPath(command, "BEFORE", arguments->before, "What kiln bench --json wrote")->required();
  AddPath(command, "AFTER", arguments->after, "Another")->required();
  command
      .add_option("--threshold", arguments->least_percent, "The least change to flag (default: 5)")
      ->type_name("PERCENT")
      ->check(Number(0, 1000));
}

void AddCheck(Program& program) {
  const auto options = std::make_shared<SelfCheckOptions>();
  CLI::App& command = program.AddWithContext(
      "check", "Test every kernel family that this CPU can run against the reference",
      [=](const Context& context) { return RunCheck(context, *options); });
  command.add_flag("--selected", options->selected_only, "Only the families that products use");
  command.add_flag("--seven-bit", options->seven_bit,
                   "Keep 8-bit operands in 0..127, for emulated AMX");
}

int Main(int argc, char** argv) {
  Program program;
  CLI::App& parser = program.parser();
  parser.set_version_flag("--version", absl::StrCat("kiln ", Version()));
  parser.require_subcommand(0, 1);
  parser.get_formatter()->label("SUBCOMMAND", "COMMAND");
  parser.group("Commands");
  for (const auto add :
       {AddMatMul, AddPack, AddInspect, AddDump, AddBench, AddTune, AddReport, AddCompare}) {
    add(program);
  }
  program.AddWithContext(
      "info", "Show the CPU, its caches, the ISA chosen and why, and the threads", RunInfo);
  AddCheck(program);
  program.AddWithContext("demo", "Run, check and time a transformer-sized product", RunDemo);
  parser.footer(kExamples);  // Last, or the commands would inherit it.

  const int exit_status = program.Run(argc, argv);
  if (exit_status != 0 || (std::fflush(stdout) == 0 && std::ferror(stdout) == 0))
    return exit_status;
  std::fputs("kiln: cannot write to standard output\n", stderr);
  return kFailure;
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) try {
  // A write past the file size limit should fail, and be cleaned up, rather than kill.
  std::signal(SIGXFSZ, SIG_IGN);
  return kiln::cli::Main(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "kiln: %s\n", error.what());
  return kiln::cli::kFailure;
}
