#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <csignal>
#include <cstdio>
#include <exception>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/bench_commands.h"
#include "kiln/bench/cli/commands.h"
#include "kiln/bench/cli/model_layers.h"
#include "kiln/bench/harness/product_type.h"
#include "kiln/core/status_macros.h"

namespace kiln::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

constexpr const char* kExamples = R"(Examples:
  kiln demo
  kiln matmul a.npy w.npy -o c.npy
  kiln matmul x.npy model.safetensors:lm_head.weight --transpose-w -o logits.npy
  kiln dump 128x3072x768 --prepacked --isa avx2
  kiln bench --suite gpt2 --type f32,q4_0 --cold --html report.html
Run kiln COMMAND --help for a command's options.)";

constexpr const char* kMatMulExamples =
    R"(An operand is FILE.npy or FILE.safetensors:TENSOR. Vectors and batches work as in numpy.matmul.
Two 8-bit operands give the exact int32 product.
Examples:
  kiln matmul a.npy w.npy -o c.npy
  kiln matmul uint8.npy int8.npy --a-zero-point 128 -o int32.npy
  kiln matmul x.npy model.safetensors:fc.weight --transpose-w \
      --bias model.safetensors:fc.bias -o y.npy)";

constexpr const char* kPackExamples = R"(--kxn and --skip take a shell pattern, and may be repeated.
Examples:
  kiln pack model.safetensors --type q4_0 -o model.kiln
  kiln pack gpt2.safetensors --kxn '*.c_*.weight' --skip wpe.weight -o gpt2.kiln)";

constexpr const char* kTuneExamples = R"(Programs use the file if KILN_TUNING names it.
Examples:
  kiln tune 128x3072x768 -o tuning.txt
  kiln tune --suite gpt2 --rows 1,128 --type q4_0 --cold --seconds 60 -o tuning.txt)";

constexpr const char* kDumpExamples = R"(Examples:
  kiln dump 128x3072x768 --prepacked
  kiln dump 16x4096x4096 --type u8s8 --prepacked
  kiln dump 1x4096x4096 --transpose-w --isa avx2)";

constexpr const char* kBenchExamples = R"(Examples:
  kiln bench 128x3072x768 56x56x64-64-k3 --threads 1
  kiln bench 1x4096x4096 --rows 1,4,16,128 --type q4_0,q8_0 --cold --html report.html
  kiln bench --suite resnet-50 --json before.json
  kiln bench --csv shapes.csv)";

using Command = std::function<absl::Status(const Context&)>;

absl::Status Run(const Command& command, int threads, const std::optional<std::string>& isa) {
  ContextOptions options = {.threads = threads};
  if (isa) {
    KILN_ASSIGN_OR_RETURN(options.isa, ParseIsa(*isa));
  }
  const Context context(options);
  KILN_RETURN_IF_ERROR(context.status());
  const absl::Status status = command(context);
  const bool printed = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
  return printed || !status.ok() ? status : absl::UnavailableError("can't write to stdout");
}

void AddCaseOptions(CLI::App& parser, BenchArguments& arguments) {
  // One word for each, so that a shape may follow.
  const auto add_list = [&](const char* name, auto& values, const std::string& description) {
    return parser.add_option(name, values, description)->allow_extra_args(false);
  };
  parser.add_option("SHAPE", arguments.shapes,
                    "MxNxK, BATCHxMxNxK, or a convolution: HxWxIN-OUT-kFILTER[sSTRIDE][gGROUPS]");
  add_list("--suite", arguments.suites, "The layers of " + ModelNames())->delimiter(',');
  add_list("--csv", arguments.lists, "A file with the columns M, N and K, or shape");
  add_list("--type", arguments.types, bench::ProductTypeNames() + " (default: f32)")
      ->delimiter(',');
  add_list("--rows", arguments.rows, "These values of M, for each SHAPE and transformer layer")
      ->delimiter(',')
      ->check(CLI::Range(1, std::numeric_limits<int>::max()).description(""));
  parser.add_flag("--cold", arguments.cold, "The weights come from DRAM, as in a large model");
  parser.add_flag("--one-shot", arguments.one_shot, "W is packed in every call");
}

void AddBenchOptions(CLI::App& parser, BenchArguments& arguments) {
  AddCaseOptions(parser, arguments);
  parser.add_option("--rounds", arguments.rounds, "Turns of about 10 ms (default: 11; 5 if slow)")
      ->check(CLI::Range(1, 10000).description(""));
  parser.add_flag("--list", arguments.list_only, "Only print the cases");
  parser.add_option("--json", arguments.files.json, "Save the run in this file");
  parser.add_option("--html", arguments.files.html, "Write a report with plots to this file");
  parser.footer(kBenchExamples);
}

int Main(int argc, char** argv) {
  CLI::App app("Matrix products on kernels generated for this CPU.", "kiln");
  app.set_version_flag("--version", absl::StrCat("kiln ", Version()));
  app.require_subcommand(0, 1);

  int threads = 0;
  std::optional<std::string> isa;
  std::map<const CLI::App*, Command> commands;
  const auto add = [&](const char* name, const char* description, const Command& command) {
    CLI::App* parser = app.add_subcommand(name, description);
    parser->add_option("--threads", threads, "At most this many (default: KILN_THREADS, or all)")
        ->check(CLI::Range(1, std::numeric_limits<int>::max()).description(""));
    parser->add_option("--isa", isa,
                       "Use nothing beyond this ISA (default: KILN_ISA, or the best)");
    commands[parser] = command;
    return parser;
  };

  MatMulArguments product;
  CLI::App* matmul = add("matmul", "Compute C = alpha * A x W + bias, from files to a file",
                         [&](const Context& context) { return RunMatMul(context, product); });
  matmul->add_option("A", product.a, "The left operand, [..., M, K]")->required();
  matmul->add_option("W", product.w, "The right operand, [..., K, N]")->required();
  matmul->add_option("-o,--output", product.output, "The .npy file to write")->required();
  matmul->add_flag("--transpose-w", product.transpose_w, "W is stored [..., N, K]");
  matmul->add_option("--bias", product.bias, "An operand to add, which broadcasts against C");
  matmul->add_option("--alpha", product.alpha, "Scales the product (default: 1)");
  matmul->add_option("--a-zero-point", product.a_zero_point,
                     "For 8-bit operands: a number, or an operand with one for each row");
  matmul->add_option("--w-zero-point", product.w_zero_point,
                     "For 8-bit operands: a number, or an operand with one for each column");
  matmul->footer(kMatMulExamples);

  PackArguments packing;
  CLI::App* pack =
      add("pack", "Pack the matrices of a checkpoint into a file that runs from a mapping",
          [&](const Context& context) { return RunPack(context, packing); });
  pack->add_option("MODEL", packing.inputs, "A .safetensors file, or all the shards of one")
      ->required();
  pack->add_option("-o,--output", packing.output, "The file to write")->required();
  pack->add_option("--type", packing.type,
                   "f32, f16, bf16, q8_0, q4_0, q6_k, q4_k, nbits8 or nbits4 (default: as stored)");
  pack->add_option("--kxn", packing.kxn, "Matrices that match are stored KxN, not NxK")
      ->allow_extra_args(false);
  pack->add_option("--skip", packing.skip, "Leave out matrices that match")
      ->allow_extra_args(false);
  pack->footer(kPackExamples);

  std::string inspected;
  add("inspect", "List a file of packed weights and verify its checksums",
      [&](const Context&) { return RunInspect(inspected); })
      ->add_option("FILE", inspected, "What kiln pack wrote")
      ->required();

  DumpArguments listing;
  CLI::App* dump = add("dump", "List the kernels that a product of some shape uses",
                       [&](const Context& context) { return RunDump(context, listing); });
  dump->add_option("SHAPE", listing.shape, "MxNxK or BATCHxMxNxK")->required();
  dump->add_option("--type", listing.type, bench::ProductTypeNames() + " (default: f32)");
  dump->add_flag("--prepacked", listing.prepacked, "W was packed beforehand");
  dump->add_flag("--transpose-w", listing.transpose_w, "W is stored NxK");
  dump->footer(kDumpExamples);

  BenchArguments timing;
  AddBenchOptions(*add("bench", "Check and time products and convolutions",
                       [&](const Context& context) { return RunBench(context, timing); }),
                  timing);

  TuneArguments tuning;
  CLI::App* tune = add("tune", "Search for faster ways to run products and convolutions here",
                       [&](const Context& context) { return RunTune(context, tuning); });
  AddCaseOptions(*tune, tuning.cases);
  tune->add_option("--seconds", tuning.seconds, "For all the cases together (default: 10)")
      ->check(CLI::Range(0.01, 1e6).description(""));
  tune->add_option("-o,--output", tuning.output, "Merge the results into this tuning file");
  tune->footer(kTuneExamples);

  std::string saved_run;
  CLI::App* report = add("report", "Show a run that kiln bench saved",
                         [&](const Context&) { return RunReport(saved_run, timing.files); });
  report->add_option("RUN", saved_run, "A JSON file")->required();
  report->add_option("--html", timing.files.html, "Write a report with plots to this file");

  CompareArguments runs;
  CLI::App* compare = add("compare", "Flag the changes between two saved runs",
                          [&](const Context&) { return RunCompare(runs); });
  compare->add_option("BEFORE", runs.before, "A JSON file")->required();
  compare->add_option("AFTER", runs.after, "Another")->required();
  compare
      ->add_option("--threshold", runs.least_percent, "The least change, in percent (default: 5)")
      ->check(CLI::Range(0, 1000).description(""));

  add("info", "Show the CPU, its caches, the ISA chosen and why, and the threads", RunInfo);
  SelfCheckOptions checking;
  CLI::App* check =
      add("check", "Test every kernel family that this CPU can run against the reference",
          [&](const Context& context) { return RunCheck(context, checking); });
  check->add_flag("--selected", checking.selected_only, "Only the families that products use");
  check->add_flag("--seven-bit", checking.seven_bit,
                  "Keep 8-bit operands in 0..127, for emulated AMX");
  add("demo", "Run, check and time a transformer-sized product", RunDemo);
  app.footer(kExamples);  // Last, or the commands would inherit it.

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (app.get_subcommands().empty()) {
    absl::FPrintF(stderr, "%s", app.help());
    return kUsageError;
  }
  const absl::Status status = Run(commands[app.get_subcommands().front()], threads, isa);
  if (!status.ok()) absl::FPrintF(stderr, "kiln: %s\n", status.message());
  return status.ok() ? 0 : kFailure;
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
