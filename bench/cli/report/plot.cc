#include "kiln/bench/cli/report/plot.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace kiln::cli {
namespace {

// The edges of the plotting area, in a picture of 900 by 420.
constexpr double kLeft = 70, kRight = 880, kTop = 15, kBottom = 365;

class Axis {
 public:
  Axis(const std::vector<Series>& all, double Series::Point::* coordinate, bool logarithmic,
       double start, double end)
      : logarithmic_(logarithmic), start_(start), end_(end) {
    double least = HUGE_VAL;
    double most = 0;
    for (const Series& series : all) {
      for (const Series::Point& point : series.points) {
        least = std::min(least, point.*coordinate);
        most = std::max(most, point.*coordinate);
      }
    }
    if (logarithmic) {
      const double factor = std::exp2(std::max(1.0, std::ceil(std::log2(most / least) / 12)));
      ticks_ = {std::exp2(std::floor(std::log2(least)))};
      while (ticks_.size() < 2 || ticks_.back() < most) ticks_.push_back(ticks_.back() * factor);
    } else {
      double step = std::pow(10, std::floor(std::log10(most)));
      step /= most < 2 * step ? 5 : most < 5 * step ? 2 : 1;
      for (ticks_ = {0}; ticks_.back() < most;) ticks_.push_back(ticks_.back() + step);
    }
  }

  const std::vector<double>& ticks() const { return ticks_; }
  double Place(double value) const {
    const double share = logarithmic_
                             ? std::log(value / ticks_[0]) / std::log(ticks_.back() / ticks_[0])
                             : value / ticks_.back();
    return start_ + share * (end_ - start_);
  }

 private:
  bool logarithmic_;
  double start_;
  double end_;
  std::vector<double> ticks_;
};

// The golden angle keeps any number of hues apart.
std::string ColourOf(int index) {
  return absl::StrFormat("hsl(%.0f,70%%,%d%%)", std::fmod(210 + 137.5 * index, 360),
                         index / 8 % 2 == 0 ? 42 : 60);
}

std::string Draw(const Series& series, const std::string& colour, const Axis& x, const Axis& y) {
  std::string line;
  std::string marks;
  for (const Series::Point& point : series.points) {
    absl::StrAppendFormat(&line, "%.1f,%.1f ", x.Place(point.x), y.Place(point.y));
    if (series.is_limit) continue;
    absl::StrAppendFormat(
        &marks, R"(<circle cx="%.1f" cy="%.1f" r="4" fill="%s"><title>%s</title></circle>)",
        x.Place(point.x), y.Place(point.y), point.hollow ? "Canvas" : colour,
        HtmlEscaped(point.tooltip));
  }
  if (series.joined) {
    line = absl::StrFormat(R"(<polyline points="%s" fill="none" stroke-dasharray="%s"/>)", line,
                           series.is_limit ? "7 4" : "none");
  }
  return absl::StrFormat("<g stroke=\"%s\" stroke-width=\"2\">%s%s</g>\n", colour,
                         series.joined ? line : "", marks);
}

}  // namespace

std::string HtmlEscaped(absl::string_view text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

std::string Plot(const std::vector<Series>& series, const std::string& x_title,
                 const std::string& y_title, bool logarithmic_y) {
  const Axis x(series, &Series::Point::x, /*logarithmic=*/true, kLeft, kRight);
  const Axis y(series, &Series::Point::y, logarithmic_y, kBottom, kTop);
  std::string svg = absl::StrFormat(
      R"svg(<svg viewBox="0 0 900 420" role="img" aria-label="%1$s against %2$s" fill="currentColor">
<text transform="translate(14 190) rotate(-90)" text-anchor="middle">%1$s</text>
<text x="475" y="412" text-anchor="middle">%2$s</text>
)svg",
      HtmlEscaped(y_title), HtmlEscaped(x_title));
  for (const double tick : x.ticks()) {
    absl::StrAppendFormat(&svg,
                          R"(<path d="M%1$.1f %2$.0fV%3$.0f" stroke="#8884"/>)"
                          R"(<text x="%1$.1f" y="%3$.0f" dy="20" text-anchor="middle">%4$g</text>)",
                          x.Place(tick), kTop, kBottom, tick);
  }
  for (const double tick : y.ticks()) {
    absl::StrAppendFormat(
        &svg,
        R"(<path d="M%2$.0f %1$.1fH%3$.0f" stroke="#8884"/>)"
        R"(<text x="%2$.0f" y="%1$.1f" dx="-8" dy="4" text-anchor="end">%4$g</text>)",
        y.Place(tick), kLeft, kRight, tick);
  }
  std::string legend;
  for (int index = -1; const Series& one : series) {
    const std::string colour = ColourOf(one.is_limit ? index : ++index);
    svg += Draw(one, colour, x, y);
    absl::StrAppendFormat(&legend, "<li><b style=\"color:%s\">%s</b> %s</li>\n", colour,
                          one.is_limit ? "- -" : "●", HtmlEscaped(one.name));
  }
  return absl::StrCat(svg, "</svg>\n<ul class=\"legend\">\n", legend, "</ul>\n");
}

}  // namespace kiln::cli
