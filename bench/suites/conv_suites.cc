#include <memory>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/conv_problem.h"
#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {
namespace {

absl::StatusOr<Contest> Convolution(const Context& context, const std::string& text,
                                    ChannelOrder in_memory, bool in_own_layouts) {
  KILN_ASSIGN_OR_RETURN(const ConvShape shape, ParseConvShape(text));
  const auto problem = std::make_shared<ConvProblem>(shape, ParseProductType("f32").value(),
                                                     /*cold=*/false, in_memory);
  Contest contest = ContestOn(problem);
  KILN_ASSIGN_OR_RETURN(contest.contenders.emplace_back(), KilnConv(context, *problem));
  KILN_RETURN_IF_ERROR(EnterPeers(&Peer::conv, *problem, contest));
  if (in_own_layouts)
    KILN_RETURN_IF_ERROR(EnterPeers(&Peer::conv_in_own_layout, *problem, contest));
  return contest;
}

}  // namespace

std::vector<Case> ConvCases(const Context& context) {
  std::vector<Case> cases;
  const auto add = [&](const char* suite, const std::vector<std::string>& shapes,
                       ChannelOrder in_memory = ChannelOrder::kLast) {
    const bool in_own_layouts = absl::string_view(suite) == "depthwise";
    for (const std::string& shape : shapes) {
      cases.push_back({absl::StrCat(suite, "/", shape),
                       [=] { return Convolution(context, shape, in_memory, in_own_layouts); }});
    }
  };
  add("conv", {"56x56x64-64-k3", "28x28x128-128-k3", "14x14x256-256-k3", "7x7x512-512-k3",
               "224x224x3-64-k7s2", "56x56x256-64-k1", "56x56x128-128-k3g128"});
  add("conv-odd", {"35x35x48-72-k5", "27x27x100-136-k3s2", "29x29x72-72-k5s2g72",
                   "33x33x256-256-k3d12", "28x28x256-256-k3g32", "56x56x128-128-k3g32"});
  add("depthwise", {"112x112x32-32-k3g32", "112x112x96-96-k3s2g96", "28x28x192-192-k3g192",
                    "14x14x576-576-k3g576", "7x7x960-960-k3g960", "56x56x144-144-k3s2g144",
                    "14x14x576-576-k3s2g576", "28x28x240-240-k5g240", "14x14x672-672-k5g672",
                    "56x56x144-144-k5s2g144", "14x14x672-672-k5s2g672"});
  add("conv-first",
      {"56x56x64-64-k3", "14x14x256-256-k3", "224x224x3-64-k7s2", "56x56x256-64-k1",
       "56x56x128-128-k3g128", "112x112x96-96-k3s2g96", "14x14x576-576-k3g576"},
      ChannelOrder::kFirst);
  return cases;
}

}  // namespace kiln::bench
