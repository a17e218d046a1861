#ifndef KILN_BENCH_CLI_REPORT_PLOT_H_
#define KILN_BENCH_CLI_REPORT_PLOT_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace kiln::cli {

std::string HtmlEscaped(absl::string_view text);

struct Series {
  struct Point {
    double x;  // Both are positive.
    double y;
    std::string tooltip;
    bool hollow = false;
  };

  std::string name;
  std::vector<Point> points;
  bool joined = true;
  bool is_limit = false;  // A dashed line without marks, in the colour of the series before it.
};

// An inline SVG and its legend. The x axis is logarithmic; the y axis is too, or starts at zero.
// There must be a point.
std::string Plot(const std::vector<Series>& series, const std::string& x_title,
                 const std::string& y_title, bool logarithmic_y);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_REPORT_PLOT_H_
