#ifndef KILN_BENCH_CLI_REPORT_HTML_REPORT_H_
#define KILN_BENCH_CLI_REPORT_HTML_REPORT_H_

#include <string>

#include "kiln/bench/harness/files/output_file.h"
#include "kiln/bench/harness/files/saved_run.h"

namespace kiln::cli {

extern const bench::FileKind kHtmlReportKind;

// A page that needs no other file and no script: a roofline, speed against M, and the table.
std::string HtmlReport(const bench::SavedRun& run);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_REPORT_HTML_REPORT_H_
