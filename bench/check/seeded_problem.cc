// No two draws are ever arguments of one call: compilers differ in the order that they take them.

#include "kiln/bench/check/seeded_problem.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "kiln/bench/check/reference.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/conv/conv_shape.h"
#include "kiln/ops/epilogue/epilogue_steps.h"

namespace kiln {
namespace {

using Outcome = SeededProblem::Outcome;
using Shape = absl::Span<const int64_t>;

// Runs `reference` on a copy of the memory that the output spans, gaps included, and `run` on the
// output.
Outcome Compare(const SeededProblem& problem, const MutableView& output,
                const std::string& description,
                absl::FunctionRef<void(const MutableView&)> reference, SeededProblem::Call run) {
  const auto failure = [&](absl::string_view what) {
    return Outcome{absl::InternalError(StringPrintf("%s: %s", description, what))};
  };
  const Range span = output.layout().Span()->bytes;
  const std::vector<std::byte> start(output.data() + span.begin, output.data() + span.end);
  std::vector<std::byte> copy = start;
  const MutableView expected(copy.data() - span.begin, output.layout());
  reference(expected);
  const absl::Status status = problem.invoke([&] {
    std::ranges::copy(start, output.data() + span.begin);
    return run();
  });
  if (!status.ok()) return failure(status.message());

  Outcome outcome;
  const int64_t bytes = BytesOf(output.dtype());
  for (int64_t i = 0, count = *output.layout().ElementCount(); i < count; ++i) {
    int64_t offset = 0;
    for (int64_t axis = output.rank() - 1, rest = i; axis >= 0;
         rest /= output.layout().extents[axis--]) {
      offset += rest % output.layout().extents[axis] * output.layout().strides[axis];
    }
    const uint32_t got = outcome.output.emplace_back(CanonicalBits(output, offset));
    const uint32_t wanted = CanonicalBits(expected, offset);
    if (got != wanted)
      return failure(StringPrintf("element %d has the bits %08x, not %08x", i, got, wanted));
    std::memcpy(expected.data() + offset * bytes, output.data() + offset * bytes, bytes);
  }
  if (!std::equal(copy.begin(), copy.end(), output.data() + span.begin))
    return failure("bytes between the output's elements were written");
  return outcome;
}

class Draw {
 public:
  Draw(const SeededProblem& problem, SeededValues& random, const Context& context)
      : problem_(problem),
        r_(random),
        context_(context),
        integer_(problem.kind == ProductKind::kInt8) {}

  Outcome MatMul() {
    const std::array<int64_t, 3> sizes = Sizes(integer_ ? 9000 : 2500);
    const int64_t m = sizes[0];
    const int64_t n = sizes[1];
    MatMulOptions options;
    Quantization& quantization = options.quantization;
    quantization.quantize_activations = integer_ && r_.OneIn(4);
    const MutableView a = *quantization.quantize_activations
                              ? r_.Matrix(FloatType(), m, sizes[2])
                              : Input({m, sizes[2]}, /*is_weights=*/false);
    const MutableView w = Input({sizes[2], n}, /*is_weights=*/true);
    if (!integer_) DrawAlphaAndBeta(options);
    options.fast_math = problem_.kind == ProductKind::kFastBF16;
    if (options.fast_math) {  // Few bits, so that no order or rounding of the sums can matter.
      r_.Refill(a, -8, 8, 0.125);
      r_.Refill(w, -8, 8, 0.125);
    }
    if (!IsFloat(a.dtype())) quantization.a_zero_point = ZeroPoint(a.dtype(), {m, 1});
    if (!IsFloat(w.dtype())) quantization.w_zero_point = ZeroPoint(w.dtype(), {n});
    const MutableView c = Output(options.epilogue, IsFloat(a.dtype()), {m, n}, n);
    const bool prepacked = r_.OneIn(2);
    std::optional<MatMulPlan> plan;
    return Compare(
        problem_, c, Describe(a, w, c, prepacked, options.epilogue),
        [&](const MutableView& expected) { ReferenceMatMul(a, w, expected, options); },
        [&]() -> absl::Status {
          if (!prepacked) return kiln::MatMul(context_, a, w, c, options);
          if (!plan) {
            KILN_ASSIGN_OR_RETURN(const PackedWeights weights, PackWeights(context_, w));
            KILN_ASSIGN_OR_RETURN(plan, PlanMatMul(context_, weights, options));
          }
          return plan->Run(a, c);
        });
  }

  // On the f32 families, the weights are expanded.
  Outcome BlockMatMul() {
    const WeightFormat format = BlockFormat();
    auto [m, n, k] = Sizes(9000);
    if (!IsNBits(format.type)) k = RoundUp(k, QuantLayoutOf(format).span_depth());
    // Rounding K up may have multiplied the work, and the values to draw.
    while (m * n > 1 && std::max(m * n / 4, m + n) * k > problem_.max_work) (m > n ? m : n) /= 2;
    if (m < problem_.least_rows) m += problem_.least_rows - 1;
    const PackedWeights w = BlockWeights(format, n, k);
    const MutableView a = r_.Matrix(FloatType(), m, k);
    if (r_.OneIn(6)) r_.Refill(a, r_.OneIn(2) ? -1 : 1, 1);  // Codes of 127, mostly.
    if (r_.OneIn(6)) {
      const int64_t row = r_.Between(0, m - 1);
      const int64_t depth = r_.Between(0, k - 1);
      WriteElement(a.data(), a.dtype(), row * a.stride(0) + depth * a.stride(1),
                   Pick(std::array<double, 3>{NAN, -INFINITY, 3e4}));
    }
    MatMulOptions options = {
        .quantization = {.quantize_activations = TraitsOf(problem_.kind).quantized}};
    DrawAlphaAndBeta(options);
    const MutableView c = Output(options.epilogue, /*is_float=*/true, {m, n}, n);
    return Compare(
        problem_, c,
        StringPrintf("%s x %s -> %s, %d epilogue steps", a.layout().ToString(), format.ToString(),
                     c.layout().ToString(), StepsOf(options.epilogue).size()),
        [&](const MutableView& expected) { ReferenceMatMul(a, w, expected, options); },
        [&] { return kiln::MatMul(context_, a, w, c, options); });
  }

  Outcome Conv(bool sliding) {
    const int rank = static_cast<int>(r_.Between(3, 5));
    ConvOptions options = {.order = r_.OneIn(sliding ? 3 : 2) ? ChannelOrder::kFirst
                                                              : ChannelOrder::kLast};
    const ConvAxes axes(rank, options.order);
    std::vector<int64_t> image(rank);
    std::vector<int64_t> kernel(rank);
    int64_t work = problem_.max_work / 4;
    const auto size = [&](int64_t most) {
      const int64_t drawn = r_.Size(std::min(most, work));
      work /= drawn;
      return drawn;
    };
    options.groups = sliding ? size(r_.OneIn(2) ? 200 : 12) + 1 : (r_.OneIn(3) ? size(6) : 1);
    const bool pointwise = r_.OneIn(6);
    for (int i = 0; i < axes.spatial_count; ++i) {
      const int64_t taps = kernel[axes.first_spatial + i] = pointwise ? 1 : size(7);
      options.strides[i] = r_.OneIn(3) ? r_.Between(2, 3) : 1;
      options.dilations[i] = r_.OneIn(4) ? r_.Between(2, 3) : 1;
      options.pad_before[i] = pointwise ? 0 : r_.Between(0, taps);
      options.pad_after[i] = pointwise ? 0 : r_.Between(0, taps / 2);
      const int64_t least =
          (taps - 1) * options.dilations[i] + 1 - options.pad_before[i] - options.pad_after[i];
      image[axes.first_spatial + i] = std::max<int64_t>(1, least + size(rank == 5 ? 16 : 64) - 1);
    }
    if (sliding) {
      kernel[axes.channel] = r_.OneIn(2) ? 1 : r_.Between(2, r_.OneIn(2) ? 4 : 16);
      kernel[0] = options.groups * (r_.OneIn(3) ? r_.Size(40) : kernel[axes.channel]);
    } else {
      kernel[axes.channel] = r_.OneIn(8) ? 1 : size(300);
      kernel[0] = options.groups * (r_.OneIn(8) ? 1 : size(150));
    }
    image[0] = size(3);
    image[axes.channel] = options.groups * kernel[axes.channel];

    if (problem_.sliding) integer_ = !problem_.seven_bit && r_.OneIn(3);
    const DType lanes = integer_ ? Pick(std::array{DType::kI8, DType::kU8}) : FloatType();
    const MutableView input = problem_.sliding ? r_.Tensor(lanes, image, /*last_adjacent=*/true)
                                               : Input(image, /*is_weights=*/false);
    const MutableView filter = Input(kernel, /*is_weights=*/true);
    if (integer_)
      options.quantization = {ZeroPoint(input.dtype(), {}), ZeroPoint(filter.dtype(), {kernel[0]})};
    const MutableView output =
        Output(options.epilogue, !integer_,
               *ConvOutputShape(input.layout(), filter.layout(), options), kernel[0]);
    return CompareConv("conv", input, filter, output, options, ReferenceConv, kiln::Conv, PlanConv);
  }

  Outcome ConvTranspose() {
    const int rank = static_cast<int>(r_.Between(3, 5));
    ConvTransposeOptions options = {.order =
                                        r_.OneIn(2) ? ChannelOrder::kFirst : ChannelOrder::kLast};
    const ConvAxes axes(rank, options.order);
    std::vector<int64_t> image(rank);
    std::vector<int64_t> kernel(rank);
    int64_t work = problem_.max_work / 4;
    const auto size = [&](int64_t most) {
      const int64_t drawn = r_.Size(std::clamp<int64_t>(work, 1, most));
      work /= drawn;
      return drawn;
    };
    options.groups = r_.OneIn(3) ? size(20) : 1;
    kernel[axes.channel] = size(150);
    kernel[0] = image[axes.channel] = options.groups * size(300);
    for (int i = 0; i < axes.spatial_count; ++i) {
      const int64_t taps = kernel[axes.first_spatial + i] = size(7);
      const int64_t stride = options.strides[i] = r_.Between(1, rank == 5 ? 2 : 4);
      const int64_t dilation = options.dilations[i] = r_.OneIn(4) ? r_.Between(2, 4) : 1;
      const int64_t inputs = image[axes.first_spatial + i] = size(rank == 3 ? 600 : 30);
      options.output_padding[i] = r_.Between(0, std::max(stride, dilation) - 1);
      const int64_t spare =
          (inputs - 1) * stride + (taps - 1) * dilation + options.output_padding[i];
      options.pad_before[i] = r_.Between(0, std::min(spare, taps + 2));
      options.pad_after[i] = r_.Between(0, std::min(spare - options.pad_before[i], taps + 2));
      work /= stride;
    }
    image[0] = size(3);

    const MutableView input = Input(image, /*is_weights=*/false);
    const MutableView filter = Input(kernel, /*is_weights=*/true);
    const int64_t outputs = options.groups * kernel[axes.channel];
    if (integer_)
      options.quantization = {ZeroPoint(input.dtype(), {}), ZeroPoint(filter.dtype(), {outputs})};
    const MutableView output =
        Output(options.epilogue, !integer_,
               *ConvTransposeOutputShape(input.layout(), filter.layout(), options), outputs);
    return CompareConv("transposed conv", input, filter, output, options, ReferenceConvTranspose,
                       kiln::ConvTranspose, PlanConvTranspose);
  }

  // Whole tiles of some size, less a row or a column, so that each variant is chosen often.
  Outcome Winograd() {
    ConvOptions options = {.order = r_.OneIn(3) ? ChannelOrder::kFirst : ChannelOrder::kLast,
                           .fast_math = true};
    const ConvAxes axes(4, options.order);
    const int64_t tile = 2 * r_.Between(1, 3);
    int64_t work = 8 * problem_.max_work / ((tile + 2) * (tile + 2));
    const auto size = [&](int64_t least, int64_t most) {
      const int64_t drawn = least - 1 + r_.Size(std::clamp<int64_t>(work / least, 1, most));
      work /= drawn;
      return drawn;
    };
    std::vector<int64_t> image(4);
    std::vector<int64_t> kernel(4, 3);
    options.groups = r_.OneIn(8) ? 2 : 1;
    const int64_t least_channels = options.groups > 1 ? 24 : 8;
    const bool deep = r_.OneIn(2);
    (deep ? kernel[axes.channel] : kernel[0]) = size(least_channels, 300);
    (deep ? kernel[0] : kernel[axes.channel]) = size(least_channels, 40);
    kernel[0] *= options.groups;
    image[axes.channel] = options.groups * kernel[axes.channel];
    for (int i = 1; i >= 0; --i) {
      const int64_t tiles = size(2, 24);
      const int64_t padded = tile * tiles - r_.Between(0, 1) + 2;
      options.pad_before[i] = r_.Between(0, std::min<int64_t>(padded - 1, r_.OneIn(5) ? 9 : 1));
      options.pad_after[i] =
          r_.Between(0, std::min<int64_t>(padded - 1 - options.pad_before[i], r_.OneIn(5) ? 9 : 1));
      image[axes.first_spatial + i] = padded - options.pad_before[i] - options.pad_after[i];
    }
    image[0] = size(1, 3);

    const MutableView input = Input(image, /*is_weights=*/false);
    const MutableView filter = Input(kernel, /*is_weights=*/true);
    const MutableView output =
        Output(options.epilogue, /*is_float=*/true,
               *ConvOutputShape(input.layout(), filter.layout(), options), kernel[0]);
    return CompareConv("fast_math conv", input, filter, output, options, ReferenceConv, kiln::Conv,
                       PlanConv);
  }

 private:
  // Draws whether to run it in one shot or through a plan.
  Outcome CompareConv(const char* name, const TensorView& input, const TensorView& filter,
                      const MutableView& output, const auto& options, auto reference, auto one_shot,
                      auto make_plan) {
    const bool prepacked = r_.OneIn(2);
    const std::string description =
        StringPrintf("%s %s; channels %s, %d groups, strides %s, dilations %s, padding %s", name,
                     Describe(input, filter, output, prepacked, options.epilogue),
                     options.order == ChannelOrder::kFirst ? "first" : "last", options.groups,
                     absl::StrJoin(options.strides, ","), absl::StrJoin(options.dilations, ","),
                     absl::StrJoin(options.pad_before, ","));
    decltype(make_plan(context_, filter, options)) plan;
    return Compare(
        problem_, output, description,
        [&](const MutableView& expected) { reference(input, filter, expected, options); },
        [&] {
          if (!prepacked) return one_shot(context_, input, filter, output, options, {});
          if (!plan.ok()) plan = make_plan(context_, filter, options);
          return plan.ok() ? plan->Run(input, output) : plan.status();
        });
  }

  static std::string Describe(const TensorView& a, const TensorView& w, const TensorView& c,
                              bool prepacked, const Epilogue& epilogue) {
    return StringPrintf("%s x %s%s -> %s, %d epilogue steps", a.layout().ToString(),
                        prepacked ? "packed " : "", w.layout().ToString(), c.layout().ToString(),
                        StepsOf(epilogue).size());
  }

  // M, N and K. Whichever is drawn first can be the largest.
  std::array<int64_t, 3> Sizes(int64_t most) {
    std::array<int64_t, 3> sizes{};
    for (int64_t i = 0, first = r_.Between(0, 2), work = problem_.max_work; i < 3; ++i)
      work /= sizes[(first + i) % 3] = r_.Size(std::min(work, most));
    return sizes;
  }

  void DrawAlphaAndBeta(MatMulOptions& options) {
    if (r_.OneIn(4)) options.alpha = static_cast<float>(r_.Between(-9, 9)) / 7;
    if (r_.OneIn(4)) options.beta = static_cast<float>(r_.Between(-9, 9)) / 7;
  }

  WeightFormat BlockFormat() {
    WeightFormat format;
    format.dtype = Pick(std::array{DType::kF32, DType::kF16, DType::kBF16});
    format.zero_points = static_cast<ZeroPoints>(r_.Between(0, 2));
    format.block_size = 16 << r_.Between(0, 5);
    const std::vector<WeightType> types = WeightTypesWhere([&](WeightType type) {
      format.type = type;
      return IsBlockQuantized(type) && (!TraitsOf(problem_.kind).quantized ||
                                        KindOfQuantized(QuantLayoutOf(format)) == problem_.kind);
    });
    const bool in_turn = problem_.number >= 0 && TraitsOf(problem_.kind).quantized;
    format.type =
        types[in_turn ? problem_.number % std::ssize(types) : r_.Between(0, std::ssize(types) - 1)];
    return Normalized(format);
  }

  // Any bits will do, but for the floats. Codes are sometimes all at one extreme.
  PackedWeights BlockWeights(const WeightFormat& format, int64_t n, int64_t k) {
    const QuantLayout layout = QuantLayoutOf(format);
    const absl::Span<std::byte> data = r_.Bytes(*PackedWeightsBytes(format, n, k));
    if (r_.OneIn(4)) std::ranges::fill(data, r_.OneIn(2) ? std::byte{0} : std::byte{0xFF});
    for (size_t span = 0; span < data.size(); span += layout.span_bytes()) {
      for (int j = 0; j < kPanelWidth; ++j) {
        WriteElement(&data[span], layout.scale_type, j,
                     layout.scale_type == QuantLayout::kExponent
                         ? static_cast<double>(r_.Between(112, 124))
                         : static_cast<double>(r_.Between(-9999, 9999)) / 3e6);
        if (!layout.has_offset() || !IsFloat(layout.offset_type)) continue;
        WriteElement(&data[span + layout.offsets_at()], layout.offset_type, j,
                     static_cast<double>(r_.Between(0, 9999)) / 777);
      }
    }
    return *PackedWeights::Wrap(format, n, k, data);
  }

  template <typename T, size_t kCount>
  T Pick(const std::array<T, kCount>& choices) {
    return choices[r_.Between(0, kCount - 1)];
  }
  DType FloatType() {
    return r_.OneIn(6) ? Pick(std::array{DType::kF16, DType::kBF16}) : DType::kF32;
  }

  MutableView Input(Shape shape, bool is_weights) {
    if (is_weights && problem_.kind == ProductKind::kFastBF16)
      return r_.Tensor(DType::kBF16, shape);
    if (!integer_) return r_.Tensor(FloatType(), shape);
    // Packing would shift the other type out of 0..127.
    if (problem_.seven_bit)
      return r_.Refill(r_.Tensor(is_weights ? DType::kI8 : DType::kU8, shape), 0, 127);
    const MutableView values = r_.Tensor(Pick(std::array{DType::kI8, DType::kU8}), shape);
    // Only the extremes saturate a 16-bit intermediate.
    const int64_t extreme = r_.OneIn(2) ? MinOf(values.dtype()) : MaxOf(values.dtype());
    return r_.OneIn(5) ? r_.Refill(values, extreme, extreme) : values;
  }

  Operand ZeroPoint(DType type, Shape shape) {
    if (r_.OneIn(3)) return 0.0;
    if (shape.empty() || r_.OneIn(2))
      return static_cast<double>(r_.Between(MinOf(type), MaxOf(type)));
    return r_.Refill(r_.Tensor(r_.OneIn(2) ? type : DType::kI32, shape), MinOf(type), MaxOf(type));
  }

  // A scalar, or a tensor that broadcasts to `shape`.
  Operand AnyOperand(bool is_float, Shape shape) {
    if (r_.OneIn(4)) return static_cast<double>(r_.Between(-99, 99)) / (is_float ? 64 : 1);
    std::vector<int64_t> own(shape.begin(), shape.end());
    for (int64_t& extent : own) extent = r_.OneIn(3) ? 1 : extent;
    return r_.Tensor(
        is_float ? FloatType() : Pick(std::array{DType::kI32, DType::kI16, DType::kU8}), own);
  }

  void AddPlainSteps(Epilogue& epilogue, bool is_float, Shape shape) {
    // Those that are for floats only come last.
    constexpr std::array kBinary = {
        &Epilogue::Add, &Epilogue::Subtract, &Epilogue::SubtractFrom, &Epilogue::Multiply,
        &Epilogue::Min, &Epilogue::Max,      &Epilogue::LeakyRelu};
    constexpr std::array kUnary = {&Epilogue::Relu,     &Epilogue::Sigmoid, &Epilogue::Tanh,
                                   &Epilogue::Silu,     &Epilogue::Gelu,    &Epilogue::GeluTanh,
                                   &Epilogue::HardSwish};
    for (int count = 0; count < 3 && r_.OneIn(2); ++count) {
      if (r_.OneIn(3)) {
        (epilogue.*(is_float ? Pick(kUnary) : kUnary[0]))();
        continue;
      }
      const Operand first = AnyOperand(is_float, shape);
      if (r_.OneIn(6))
        epilogue.AddProduct(first, AnyOperand(is_float, shape));
      else
        (epilogue.*kBinary[r_.Between(0, std::ssize(kBinary) - (is_float ? 1 : 2))])(first);
    }
  }

  Operand Scale(int64_t channels) {
    const double unit = std::ldexp(1.0, static_cast<int>(r_.Between(-30, -8)));
    if (r_.OneIn(2)) return static_cast<double>(r_.Between(1, 1 << 12)) * unit;
    return r_.Refill(r_.Tensor(DType::kF32, {channels}), 0, 1 << 12, unit);
  }

  // Draws the epilogue, and an output of a type that suits it.
  MutableView Output(Epilogue& epilogue, bool is_float, Shape shape, int64_t channels) {
    if (r_.OneIn(2)) epilogue.Bias(r_.Tensor(is_float ? DType::kF32 : DType::kI16, {channels}));
    AddPlainSteps(epilogue, is_float, shape);
    if (is_float) return r_.Tensor(FloatType(), shape);
    const DType narrow = Pick(std::array{DType::kU8, DType::kI8, DType::kI16, DType::kU16});
    const int64_t choice = r_.Between(0, 7);
    if (choice < 3) {
      const Operand scale = Scale(channels);
      epilogue.Requantize({.rounding = static_cast<Rounding>(choice + 1),
                           .w_scale = scale,
                           .y_zero_point = static_cast<int32_t>(r_.Between(0, 127))});
      return r_.Tensor(narrow, shape);
    }
    if (choice == 3) {
      AddPlainSteps(epilogue.Dequantize(Scale(channels)), /*is_float=*/true, shape);
      return r_.Tensor(FloatType(), shape);
    }
    if (choice == 4) {
      const Operand multiplier = r_.Tensor(DType::kI32, {channels});
      epilogue.FixedPointScale(multiplier, r_.Refill(r_.Tensor(DType::kI32, {channels}), -31, 31),
                               3);
    }
    return r_.Tensor(r_.OneIn(4) ? narrow : DType::kI32, shape);
  }

  const SeededProblem& problem_;
  SeededValues& r_;
  const Context& context_;
  bool integer_;
};

}  // namespace

Outcome SeededProblem::RunTransposed(SeededValues& random, const Context& context) const {
  return Draw(*this, random, context).ConvTranspose();
}

Outcome SeededProblem::RunWinograd(SeededValues& random, const Context& context) const {
  return Draw(*this, random, context).Winograd();
}

Outcome SeededProblem::Run(SeededValues& random, const Context& context) const {
  Draw draw(*this, random, context);
  if (sliding) return draw.Conv(/*sliding=*/true);
  if (TraitsOf(kind).quantized || (kind == ProductKind::kF32 && random.OneIn(12)))
    return draw.BlockMatMul();
  if (kind == ProductKind::kFastBF16) return draw.MatMul();
  return random.OneIn(2) ? draw.Conv(/*sliding=*/random.OneIn(3)) : draw.MatMul();
}

}  // namespace kiln
