// Convolutions that have a method of their own: transposed ones, and Winograd's.

#include <memory>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/conv_problem.h"
#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {
namespace {

// As in a stage of a ResNet. Transformed filters are large, and those of one layer alone would stay
// in caches that a network's do not.
constexpr size_t kChainedLayers = 4;

absl::StatusOr<Contest> MethodContest(const Context& context, const std::string& text,
                                      ChannelOrder in_memory) {
  KILN_ASSIGN_OR_RETURN(const ConvShape shape, ParseConvShape(text));
  const auto problem =
      std::make_shared<ConvProblem>(shape, ParseProductType("f32").value(), /*cold=*/false,
                                    in_memory, shape.fast_math ? kChainedLayers : 1);
  Contest contest = ContestOn(problem);
  KILN_ASSIGN_OR_RETURN(contest.contenders.emplace_back(), KilnConv(context, *problem));
  KILN_RETURN_IF_ERROR(
      EnterPeers(shape.fast_math ? &Peer::conv_in_own_layout : &Peer::conv, *problem, contest));
  return contest;
}

}  // namespace

std::vector<Case> ConvMethodCases(const Context& context) {
  std::vector<Case> cases;
  const auto add = [&](const char* suite, const std::vector<std::string>& shapes,
                       ChannelOrder in_memory = ChannelOrder::kLast) {
    for (const std::string& shape : shapes) {
      cases.push_back({absl::StrCat(suite, "/", shape),
                       [=] { return MethodContest(context, shape, in_memory); }});
    }
  };
  // As in U-Net, DCGAN, CycleGAN, pose heads, vocoders, 3-D U-Net and learned upsampling.
  add("transposed",
      {"28x28x512-256-k2s2t", "112x112x64-32-k2s2t", "4x4x512-256-k4s2n4t", "16x16x128-64-k4s2t",
       "32x32x64-3-k4s2t", "64x64x128-64-k3s2t", "16x12x256-256-k4s2t", "28x28x96-96-k3t",
       "100x256-128-k16s8t", "2000x64-32-k4s2t", "12x12x12x128-64-k2s2t", "32x32x21-21-k16s8t",
       "28x28x128-128-k4s2g128t", "28x28x128-128-k4s2g4t"});
  add("transposed-first",
      {"28x28x512-256-k2s2t", "16x16x128-64-k4s2t", "32x32x64-3-k4s2t", "64x64x128-64-k3s2t",
       "100x256-128-k16s8t", "28x28x128-128-k4s2g128t"},
      ChannelOrder::kFirst);
  add("winograd", {"112x112x32-32-k3f", "112x112x64-64-k3f", "80x80x48-96-k3f", "56x56x32-32-k3f",
                   "56x56x64-64-k3f", "56x56x128-128-k3f", "56x56x256-256-k3f", "40x40x160-80-k3f",
                   "28x28x64-64-k3f", "28x28x128-128-k3f", "28x28x256-256-k3f", "28x28x512-512-k3f",
                   "20x20x192-192-k3f", "14x14x32-32-k3f", "14x14x128-128-k3f", "14x14x256-256-k3f",
                   "14x14x512-512-k3f"});
  return cases;
}

}  // namespace kiln::bench
