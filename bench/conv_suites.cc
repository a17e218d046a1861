#include <kiln/kiln.h>

#include <memory>

#include "absl/strings/str_format.h"
#include "kiln/bench/conv_problem.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites.h"
#include "kiln/core/status_macros.h"

namespace kiln::bench {
namespace {

absl::StatusOr<Contest> Convolution(const Context& context, const SquareConv& shape) {
  const auto problem = std::make_shared<ConvProblem>(shape);
  const TensorView image = ViewNd(problem->image(), {1, shape.side, shape.side, shape.in_channels});
  const TensorView filter = ViewNd(problem->filter(), {shape.out_channels, shape.filter_side,
                                                       shape.filter_side, shape.group_channels()});
  const MutableView output =
      ViewNd(problem->output(), {1, shape.out_side(), shape.out_side(), shape.out_channels});
  ConvOptions options = {.groups = shape.groups};
  options.strides.fill(shape.stride);
  options.pad_before.fill(shape.padding());
  options.pad_after.fill(shape.padding());
  KILN_ASSIGN_OR_RETURN(const ConvPlan plan, PlanConv(context, filter, options));
  const Contender kiln = {"kiln", plan.Describe(image, output),
                          [=] { return plan.Run(image, output); }};
  KILN_ASSIGN_OR_RETURN(Contest contest, AgainstPeers(kiln, &Peer::conv, problem));
  // Taps on the padding count, so one who skips them may pass the FMA limit.
  contest.operations = static_cast<double>(2 * shape.output_count() * shape.depth());
  return contest;
}

}  // namespace

std::vector<Case> ConvCases(const Context& context) {
  std::vector<Case> cases;
  const auto add = [&](const char* suite, const std::vector<SquareConv>& shapes) {
    for (const SquareConv& shape : shapes) {
      cases.push_back({absl::StrFormat("%s/%dx%d-%d-k%ds%d%s", suite, shape.side, shape.in_channels,
                                       shape.out_channels, shape.filter_side, shape.stride,
                                       shape.groups > 1 ? "-dw" : ""),
                       [=] { return Convolution(context, shape); }});
    }
  };
  add("conv", {{56, 64, 64, 3},
               {28, 128, 128, 3},
               {14, 256, 256, 3},
               {7, 512, 512, 3},
               {224, 3, 64, 7, 2},
               {56, 256, 64, 1},
               {56, 128, 128, 3, 1, 128}});
  add("conv-odd", {{35, 48, 72, 5}, {27, 100, 136, 3, 2}, {29, 72, 72, 5, 2, 72}});
  return cases;
}

}  // namespace kiln::bench
