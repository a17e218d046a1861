#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <memory>
#include <random>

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

// Draws the same shapes on every machine. Extents are log-uniform. Of ten convolutions, six are
// dense, two depthwise and two have other groups; one is 1-D and one is 3-D.
class ConvDraw {
 public:
  explicit ConvDraw(unsigned seed) : random_(seed) {}

  std::vector<std::string> Shapes(size_t count) {
    std::vector<std::string> shapes;
    while (shapes.size() < count) {
      const ConvShape shape = Next();
      // Larger ones take seconds to check.
      const int64_t outputs = ProductOf(shape.OutputExtents());
      if (outputs * shape.depth() <= 200'000'000 &&
          std::max(outputs, ProductOf(shape.ImageExtents())) <= 2'000'000)
        shapes.push_back(shape.ToString());
    }
    return shapes;
  }

 private:
  ConvShape Next() {
    ConvShape shape;
    const int64_t rank = OneOf({1, 2, 2, 2, 2, 2, 2, 2, 2, 3});
    const int64_t filter = OneOf({1, 1, 3, 3, 3, 3, 5, 7});
    const int64_t stride = OneOf({1, 1, 1, 2});
    const int64_t dilation = filter == 1 ? 1 : OneOf({1, 1, 1, 1, 1, 1, 2, 4});
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t side = rank == 1 ? Between(32, 4096) : Between(7, rank == 2 ? 128 : 32);
      shape.axes.push_back({side, filter, stride, dilation, (filter - 1) * dilation / 2});
    }
    const int64_t kind = OneOf({0, 0, 0, 1, 2});
    if (kind == 0) {
      shape.in_channels = Between(3, 512);
      shape.out_channels = Between(8, 512);
    } else if (kind == 1) {
      shape.groups = shape.in_channels = Between(8, 1024);
      shape.out_channels = shape.groups * OneOf({1, 1, 1, 2});
    } else {
      shape.groups = Between(2, 32);
      shape.in_channels = shape.groups * Between(2, 48);
      shape.out_channels = OneOf({0, 1}) == 0 ? shape.in_channels : shape.groups * Between(2, 48);
    }
    shape.batch = OneOf({1, 1, 1, 2, 4});
    return shape;
  }

  int64_t OneOf(std::initializer_list<int64_t> values) {
    return values.begin()[random_() % values.size()];
  }
  int64_t Between(double least, double most) {
    return std::llround(least * std::pow(most / least, static_cast<double>(random_()) / 0x1p32));
  }

  std::mt19937 random_;
};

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
  add("conv-odd",
      {"35x35x48-72-k5", "27x27x100-136-k3s2", "29x29x72-72-k5s2g72", "33x33x256-256-k3d12"});
  add("depthwise", {"112x112x32-32-k3g32", "112x112x96-96-k3s2g96", "28x28x192-192-k3g192",
                    "14x14x576-576-k3g576", "7x7x960-960-k3g960", "56x56x144-144-k3s2g144",
                    "14x14x576-576-k3s2g576", "28x28x240-240-k5g240", "14x14x672-672-k5g672",
                    "56x56x144-144-k5s2g144", "14x14x672-672-k5s2g672"});
  add("groups",
      {"56x56x128-128-k3g64", "56x56x128-128-k3g32", "28x28x96-96-k3g16", "28x28x256-256-k3g32",
       "56x56x256-256-k3s2g32", "14x14x384-384-k3g32", "14x14x512-512-k3g32"});
  add("conv-first",
      {"56x56x64-64-k3", "14x14x256-256-k3", "224x224x3-64-k7s2", "56x56x256-64-k1",
       "56x56x128-128-k3g128", "112x112x96-96-k3s2g96", "14x14x576-576-k3g576",
       "28x28x256-256-k3g32"},
      ChannelOrder::kFirst);
  add("conv-random/last", ConvDraw(1).Shapes(60));
  add("conv-random/first", ConvDraw(2).Shapes(40), ChannelOrder::kFirst);
  return cases;
}

}  // namespace kiln::bench
