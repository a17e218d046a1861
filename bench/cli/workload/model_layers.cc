#include "kiln/bench/cli/workload/model_layers.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

struct Layer {
  std::string name;
  std::string shape;  // M stands for the rows.
};
using Layers = std::vector<Layer>;

Layers BertBase() {
  return {{"qkv", "Mx2304x768"},
          {"attention-out", "Mx768x768"},
          {"ffn-up", "Mx3072x768"},
          {"ffn-down", "Mx768x3072"}};
}

// A decoder needs logits only for the last row.
Layers Gpt2() {
  Layers layers = BertBase();
  layers.push_back({"logits", "1x50257x768"});
  return layers;
}

Layers Llama3() {
  return {{"q-out", "Mx4096x4096"},
          {"k-v", "Mx1024x4096"},
          {"gate-up", "Mx14336x4096"},
          {"down", "Mx4096x14336"},
          {"logits", "1x128256x4096"}};
}

std::string SquareConv(int side, int in, int out, int filter, int stride = 1, int groups = 1) {
  return absl::StrFormat("%dx%dx%d-%d-k%ds%dg%d", side, side, in, out, filter, stride, groups);
}

// The usual variant, whose stride is in the 3x3. Blocks after a stage's second repeat it.
Layers ResNet50() {
  Layers layers = {{"stem", SquareConv(224, 3, 64, 7, 2)}};
  int side = 56;
  int in = 64;
  for (const int width : {64, 128, 256, 512}) {
    const int stride = width == 64 ? 1 : 2;
    layers.insert(layers.end(), {{"reduce", SquareConv(side, in, width, 1)},
                                 {"3x3", SquareConv(side, width, width, 3, stride)},
                                 {"expand", SquareConv(side / stride, width, 4 * width, 1)},
                                 {"shortcut", SquareConv(side, in, 4 * width, 1, stride)},
                                 {"reduce", SquareConv(side / stride, 4 * width, width, 1)},
                                 {"3x3", SquareConv(side / stride, width, width, 3)}});
    side /= stride;
    in = 4 * width;
  }
  layers.push_back({"classifier", "1x1000x2048"});
  return layers;
}

Layers MobileNetV2() {
  struct Stage {
    int expansion, out, blocks, stride;
  };
  Layers layers = {{"stem", SquareConv(224, 3, 32, 3, 2)}};
  int side = 112;
  int in = 32;
  for (const Stage& stage : {Stage{1, 16, 1, 1},
                             {6, 24, 2, 2},
                             {6, 32, 3, 2},
                             {6, 64, 4, 2},
                             {6, 96, 3, 1},
                             {6, 160, 3, 2},
                             {6, 320, 1, 1}}) {
    for (int block = 0; block < stage.blocks; ++block) {
      const int wide = in * stage.expansion;
      const int stride = block == 0 ? stage.stride : 1;
      if (wide != in) layers.push_back({"expand", SquareConv(side, in, wide, 1)});
      layers.push_back({"depthwise", SquareConv(side, wide, wide, 3, stride, wide)});
      side /= stride;
      in = stage.out;
      layers.push_back({"project", SquareConv(side, wide, in, 1)});
    }
  }
  layers.insert(layers.end(),
                {{"head", SquareConv(7, 320, 1280, 1)}, {"classifier", "1x1000x1280"}});
  return layers;
}

struct Model {
  const char* name;
  Layers (*layers)();
  std::vector<int64_t> rows;
};

std::vector<Model> Models() {
  return {{"bert-base", BertBase, {32, 128, 512}},
          {"gpt2", Gpt2, {1, 8, 128}},
          {"llama-3-8b", Llama3, {1, 4, 16, 128}},
          {"resnet-50", ResNet50, {1}},
          {"mobilenet-v2", MobileNetV2, {1}}};
}

}  // namespace

std::string ModelNames() {
  return absl::StrJoin(Models(), ", ",
                       [](std::string* out, const Model& one) { *out += one.name; });
}

absl::StatusOr<std::vector<Workload>> LayersOf(absl::string_view name, std::vector<int64_t> rows,
                                               const Workload& defaults) {
  const std::vector<Model> models = Models();
  const auto model = std::ranges::find_if(
      models, [&](const Model& one) { return absl::EqualsIgnoreCase(one.name, name); });
  if (model == models.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", name, "' is not a suite. Choose from ", ModelNames(), "."));
  }
  if (rows.empty()) rows = model->rows;
  std::vector<Workload> workloads;
  std::set<std::string> seen;
  for (const Layer& layer : model->layers()) {
    for (const int64_t m : rows) {
      const std::string shape =
          layer.shape[0] == 'M' ? absl::StrCat(m, layer.shape.substr(1)) : layer.shape;
      if (!seen.insert(shape).second) continue;
      Workload& workload = workloads.emplace_back(defaults);
      workload.label = absl::StrCat(model->name, "/", layer.name);
      KILN_ASSIGN_OR_RETURN(workload.shape, ParseAnyShape(shape));
    }
  }
  return workloads;
}

}  // namespace kiln::cli
