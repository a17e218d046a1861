#ifndef KILN_BENCH_CLI_PROGRAM_H_
#define KILN_BENCH_CLI_PROGRAM_H_

// How the kiln program reads and checks its arguments, and runs a command. Only main.cc includes
// this, since the parser is slow to compile.

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln::cli {

inline constexpr int kFailure = 1;
inline constexpr int kUsageError = 2;

// The parser's own checks would read 010 as octal, and let an empty word or NaN through.
inline CLI::Validator WholeNumber(int most) {
  const auto check = [most](std::string& text) -> std::string {
    int number = 0;
    if (!absl::SimpleAtoi(text, &number) || number < 1 || number > most) {
      return absl::StrCat(Quote(text), " is not a whole number from 1 to ", most);
    }
    text = absl::StrCat(number);
    return "";
  };
  return {check, ""};
}

inline CLI::Validator Number(double least, double most) {
  const auto check = [=](std::string& text) -> std::string {
    double number = 0;
    if (absl::SimpleAtod(text, &number) && least <= number && number <= most) return "";
    return absl::StrCat(Quote(text), " is not a number from ", least, " to ", most);
  };
  return {check, ""};
}

// An unset shell variable must not pass for an option that was left out.
inline std::string CheckPath(const std::string& path) {
  if (path.empty()) return "the name is empty";
  return path == "-" ? "'-' stands for no stream here; name a file" : "";
}

template <typename T>
CLI::Option* AddPath(CLI::App& parser, const std::string& name, T& path, const std::string& help) {
  return parser.add_option(name, path, help)
      ->type_name(name[0] == '-' ? "FILE" : "")
      ->check(CheckPath);
}

// It takes one word each time, so that a positional argument may follow.
template <typename T>
CLI::Option* AddRepeated(CLI::App& parser, const char* name, const char* value_name,
                         std::vector<T>& values, const std::string& help) {
  return parser.add_option(name, values, help)->type_name(value_name)->allow_extra_args(false);
}

// The commands, each with a parser that fills its arguments.
class Program {
 public:
  CLI::App& parser() { return parser_; }

  CLI::App& Add(const char* name, const char* help, const std::function<absl::Status()>& run) {
    CLI::App* command = parser_.add_subcommand(name, help);
    runs_[command] = run;
    return *command;
  }

  // For one that computes, and so takes the options of a context.
  CLI::App& AddWithContext(const char* name, const char* help,
                           const std::function<absl::Status(const Context&)>& run) {
    CLI::App& command = Add(name, help, [this, run] {
      ContextOptions options = {.threads = threads_};
      if (isa_) {
        KILN_ASSIGN_OR_RETURN(options.isa, ParseIsa(*isa_));
      }
      const Context context(options);
      return context.status().ok() ? run(context) : context.status();
    });
    command.add_option("--threads", threads_, "At most this many (default: KILN_THREADS, or all)")
        ->type_name("N")
        ->transform(WholeNumber(kMaxThreads));
    command
        .add_option("--isa", isa_, "Use nothing beyond this ISA (default: KILN_ISA, or the best)")
        ->type_name("NAME");
    return command;
  }

  // Returns the exit status.
  int Run(int argc, char** argv) {
    try {
      parser_.parse(argc, argv);
    } catch (const CLI::Success& help_or_version) {
      return parser_.exit(help_or_version);
    } catch (const CLI::ParseError& error) {
      absl::FPrintF(stderr, "kiln: %s\n", UsageMessage(error));
      return kUsageError;
    }
    if (parser_.get_subcommands().empty()) {
      absl::FPrintF(stderr, "%s", parser_.help());
      return kUsageError;
    }
    const absl::Status status = runs_[parser_.get_subcommands().front()]();
    if (!status.ok()) absl::FPrintF(stderr, "kiln: %s\n", status.message());
    return status.ok() ? 0 : kFailure;
  }

 private:
  std::string UsageMessage(const CLI::ParseError& error) const {
    if (const std::vector<std::string> stray = parser_.remaining(); !stray.empty()) {
      return absl::StrCat(Quote(stray[0]),
                          " is not a command. The command comes first; kiln --help lists them.");
    }
    const std::vector<CLI::App*> commands = parser_.get_subcommands();
    return absl::StrCat(error.what(), "\nSee kiln ",
                        commands.empty() ? "" : commands[0]->get_name() + " ", "--help.");
  }

  CLI::App parser_{"Matrix products on kernels generated for this CPU.", "kiln"};
  std::map<const CLI::App*, std::function<absl::Status()>> runs_;
  int threads_ = 0;
  std::optional<std::string> isa_;
};

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_PROGRAM_H_
