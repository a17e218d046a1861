// What lies between the convolutions of a quantised model, and is no epilogue. These
// layers read and write codes, and so keep its images channels last without making floats of them.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"
#include "kiln/ops/frontends/onnxruntime/layers/quantized/coding.h"

namespace kiln::ort {
namespace {

// A layer from codes to codes, without its kernel.
struct CodedLayer {
  // Of a QLinear operator, whose inputs come in threes.
  CodedLayer(const Node& node, Range coded_inputs, size_t output_scale) {
    layer.nodes = {&node};
    for (int64_t index = coded_inputs.begin; index < coded_inputs.end; index += 3)
      AddInput(Coded::Input(node, index));
    AddOutput(Coded::Output(node, output_scale));
  }

  // Of a node in a QDQ model, whose first inputs and whose outputs are converted.
  CodedLayer(const Search& search, const Node& node, size_t coded_inputs) {
    const auto take = [&](const Node* conversion) -> const Node& {
      Require(conversion != nullptr, "it is not quantised");
      return *layer.nodes.emplace_back(conversion);
    };
    layer.nodes = {&node};
    for (size_t index = 0; index < coded_inputs; ++index)
      AddInput(Coded::Input(take(DequantizerOf(search, node.input(index))), 0));
    for (size_t index = 0; index < node.outputs.size(); ++index)
      AddOutput(Coded::Output(take(QuantizerOf(search, node.output(index))), 1));
  }

  void AddInput(const Coded& input) {
    layer.AddInput(*input.codes);
    inputs.push_back(input.RequireCoding());
  }
  void AddOutput(const Coded& output) {
    layer.AddOutput(*output.codes);
    outputs.push_back(output.RequireCoding());
  }

  Layer layer;
  std::vector<Coding> inputs;
  std::vector<Coding> outputs;
};

// Copies an image less its zero point, through an epilogue. That is a depthwise filter of single
// ones, which takes any strides.
void ConvertImage(const Context& context, Call& call, const ImageCopy& copy, int zero_point,
                  const Epilogue& epilogue) {
  const std::vector<int8_t> ones(copy.from.extent(1), 1);
  Shape filter(copy.from.rank(), 1);
  filter[0] = std::ssize(ones);
  const ConvOptions options = {.order = ChannelOrder::kFirst,
                               .groups = filter[0],
                               .epilogue = epilogue,
                               .quantization = {.a_zero_point = zero_point}};
  call.Share(4 * kWorkPerByte * ElementsIn(copy.to.layout().shape()), [&](const Resources& share) {
    return Conv(context, copy.from, ViewNd(ones.data(), filter), copy.to, options, share);
  });
}

Epilogue Rescaling(float scale, const Coding& to) {
  return Epilogue().Requantize({.rounding = Rounding::kFloat,
                                .a_scale = scale,
                                .y_scale = to.scale,
                                .y_zero_point = to.zero_point});
}

// Adds `count` bytes, `step` apart, to each of the sums, whose first bytes are adjacent. Each byte
// has its bits in `flip` inverted first.
void SumColumns(const uint8_t* bytes, int64_t count, int64_t step, uint8_t flip,
                absl::Span<int32_t> sums) {
  using Pairs [[gnu::vector_size(16)]] = uint16_t;
  constexpr int64_t kRowsIn16Bits = 256;
  const auto flip_both = static_cast<uint16_t>(flip * 0x101);
  for (int64_t first = 0; first < count; first += kRowsIn16Bits) {
    const int64_t end = std::min(count, first + kRowsIn16Bits);
    size_t column = 0;
    for (; column + sizeof(Pairs) <= sums.size(); column += sizeof(Pairs)) {
      Pairs even = {};
      Pairs odd = {};
      for (int64_t row = first; row < end; ++row) {
        Pairs pairs;
        std::memcpy(&pairs, bytes + row * step + column, sizeof(pairs));
        even += (pairs ^ flip_both) & 0xFF;
        odd += (pairs ^ flip_both) >> 8;
      }
      for (size_t i = 0; i < sizeof(Pairs) / 2; ++i) {
        sums[column + 2 * i] += even[i];
        sums[column + 2 * i + 1] += odd[i];
      }
    }
    for (; column < sums.size(); ++column) {
      int32_t sum = 0;
      for (int64_t row = first; row < end; ++row) sum += bytes[row * step + column] ^ flip;
      sums[column] += sum;
    }
  }
}

// The layer is kept only where its image is channels last.
void AverageCodes(Call& call, Coding from, Coding to) {
  const Array x = call.Input(0);
  Require(x.channels_last, "GlobalAveragePool needs an image");
  const int64_t channels = x.shape[1];
  const int64_t pixels = ElementsIn(absl::MakeSpan(x.shape).subspan(2));
  Require(pixels > 0 && pixels <= INT32_MAX / 255, "an image has no pixels, or too many to add up");
  Shape shape = x.shape;
  std::fill(shape.begin() + 2, shape.end(), 1);
  const Array y = call.Output(0, shape);
  const float ratio = from.scale / (to.scale * static_cast<float>(pixels));
  call.ForRanges(channels, kWorkPerByte * x.bytes(), [&](Range some) {
    std::vector<int32_t> sums;
    for (int64_t image = 0; image < shape[0]; ++image) {
      // Codes are counted from their lowest.
      sums.assign(some.size(), (from.lowest() - from.zero_point) * static_cast<int32_t>(pixels));
      SumColumns(x.as<uint8_t>() + image * channels * pixels + some.begin, pixels, channels,
                 -from.lowest(), absl::MakeSpan(sums));
      for (int64_t i = 0; i < some.size(); ++i)
        y.data[image * channels + some.begin + i] = to.CodeOf(static_cast<float>(sums[i]) * ratio);
    }
  });
}

using CodeTable = std::array<std::byte, 256>;

void LookUpCodes(Call& call, const CodeTable& table) {
  const Array x = call.Input(0);
  const Array y = call.Output(0, x.shape);
  const Array codes =
      x.channels_last == y.channels_last ? y : call.Temporary(y.type, y.shape, x.channels_last);
  call.ForRanges(x.size(), 8 * kWorkPerByte * x.size(), [&](Range range) {
    const uint8_t* const from = x.as<uint8_t>();
    std::byte* const to = codes.data;
    const std::byte* const entries = table.data();
#pragma GCC unroll 8
    for (int64_t i = range.begin; i < range.end; ++i) to[i] = entries[from[i]];
  });
  if (codes.data != y.data) CopyImages(call, {{codes.view(), y.view()}});
}

}  // namespace

// SiLU, as x * sigmoid(x). With one image of bytes, all its nodes come to a table.
Layer MatchSiluOfCodes(const Search& search, const Node& node) {
  const bool is_qdq = node.op == "Sigmoid";
  const CodedLayer gate = is_qdq ? CodedLayer(search, node, 1) : CodedLayer(node, {0, 3}, 3);
  const Node* next = search.SoleConsumer(*gate.layer.outputs[0]);
  if (is_qdq && next != nullptr) next = search.SoleConsumer(next->output());
  Require(next != nullptr && next->op == (is_qdq ? "Mul" : "com.microsoft.QLinearMul"),
          "it is no gate");
  CodedLayer product = is_qdq ? CodedLayer(search, *next, 2) : CodedLayer(*next, {0, 6}, 6);
  Layer& layer = product.layer;
  const int own = layer.inputs[0] == gate.layer.inputs[0] ? 0 : 1;
  Require(
      layer.inputs[own] == gate.layer.inputs[0] && layer.inputs[1 - own] == gate.layer.outputs[0],
      "it gates another value");
  CodeTable table;
  for (int bits = 0; bits < std::ssize(table); ++bits) {
    const auto code = static_cast<std::byte>(bits);
    const float sigmoid = 1 / (1 + std::exp(-gate.inputs[0].ValueOf(code)));
    const std::byte opening = gate.outputs[0].CodeOf(sigmoid / gate.outputs[0].scale);
    const float y = product.inputs[own].ValueOf(code) * product.inputs[1 - own].ValueOf(opening);
    table[bits] = product.outputs[0].CodeOf(y / product.outputs[0].scale);
  }
  layer.nodes.insert(layer.nodes.end(), gate.layer.nodes.begin(), gate.layer.nodes.end());
  layer.inputs = gate.layer.inputs;
  layer.images = Images::kBetween;
  layer.kernel = [table](Call& call) { LookUpCodes(call, table); };
  return layer;
}

// The layer for floats serves, since its kernel takes the type of its arrays.
Layer MatchChoiceOfCodes(const Search& search, const Node& node) {
  const bool is_pool = node.op == "MaxPool";
  Require(node.Text("mode", "nearest") == "nearest", "it interpolates");
  Require(search.HasImages(), "ONNX Runtime has all the convolutions");
  Layer layer = MatcherOfImageOp(node.op)(search, node);
  // ONNX Runtime pools bytes ten times as slowly with channels first, so this is always a gain.
  if (is_pool) layer.images = Images::kConvolution;
  if (is_pool && IsBytes(node.input(0))) return layer;
  const CodedLayer coded(search, node, 1);
  Require(std::ranges::count(coded.outputs, coded.inputs[0]) == std::ssize(coded.outputs),
          "it changes the scale");
  layer.nodes = coded.layer.nodes;
  layer.inputs[0] = coded.layer.inputs[0];
  layer.outputs = coded.layer.outputs;
  return layer;
}

Layer MatchConcatOfCodes(const Search& search, const Node& node) {
  CodedLayer coded = node.op == "Concat" ? CodedLayer(search, node, node.inputs.size())
                                         : CodedLayer(node, {2, std::ssize(node.inputs)}, 0);
  Require(node.output().rank() >= 3 && node.output().rank() <= 5, "it may not join images");
  coded.layer.images = Images::kBetween;
  coded.layer.kernel = [context = search.session().context(), from = coded.inputs,
                        to = coded.outputs[0], axis = node.Int("axis", 1)](Call& call) {
    PlaceConcatenated(call, std::ssize(from), axis, [&](int index, const ImageCopy& copy) {
      if (from[index] == to) return CopyImages(call, {copy});
      ConvertImage(context, call, copy, from[index].zero_point, Rescaling(from[index].scale, to));
    });
  };
  return coded.layer;
}

Layer MatchAveragePoolOfCodes(const Search& search, const Node& node) {
  node.RequireOnly(5, {"auto_pad", "ceil_mode", "channels_last", "count_include_pad",
                       "kernel_shape", "pads", "strides"});
  Require(node.Int("channels_last") == 0, "its image is channels last already");
  Require(node.Int("ceil_mode") == 0 || node.Int("count_include_pad") == 0,
          "ONNX Runtime has its own divisor for the last window");
  CodedLayer coded(node, {0, 3}, 3);
  coded.layer.images = Images::kReducing;
  coded.layer.kernel = [context = search.session().context(), from = coded.inputs[0],
                        to = coded.outputs[0],
                        pooling = ReadPooling(node, Combination::kWeightedSum)](Call& call) {
    const Array x = call.Input(0);
    const Resampling means = pooling(x);
    const Array y = call.Output(0, means.OutputShape(x.shape));
    if (y.size() == 0) return;
    const Array before = call.Temporary(kFloat, x.shape, /*channels_last=*/true);
    const Array after = call.Temporary(kFloat, y.shape, /*channels_last=*/true);
    ConvertImage(context, call, {x.view(), before.view()}, from.zero_point, {});
    means.Run(call, before, after);
    ConvertImage(context, call, {after.view(), y.view()}, 0, Rescaling(from.scale, to));
  };
  return coded.layer;
}

Layer MatchGlobalAverageOfCodes(const Search& search, const Node& node) {
  node.RequireOnly(5, {"channels_last"});
  Require(node.Int("channels_last") == 0, "its image is channels last already");
  CodedLayer coded =
      node.op == "GlobalAveragePool" ? CodedLayer(search, node, 1) : CodedLayer(node, {0, 3}, 3);
  coded.layer.images = Images::kReducing;
  coded.layer.kernel = [from = coded.inputs[0], to = coded.outputs[0]](Call& call) {
    AverageCodes(call, from, to);
  };
  return coded.layer;
}

}  // namespace kiln::ort
