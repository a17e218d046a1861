// Calls the C interface with arguments that are nearly right.

#include <unistd.h>

#include <filesystem>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/tests/fuzz/c_checks.h"
#include "kiln/tests/fuzz/targets.h"

namespace kiln::fuzz {
namespace {

struct Types {
  int32_t a, w, c;
};

Types AnyTypes(CArguments& draw) {
  return std::to_array<Types>({{KILN_F32, KILN_F32, KILN_F32},
                               {KILN_U8, KILN_I8, KILN_I32},
                               {KILN_I8, KILN_U8, KILN_U8},
                               {KILN_F32, KILN_I8, KILN_F32},
                               {KILN_F16, KILN_BF16, KILN_F16}})[draw.Below(5)];
}

void RunPlan(CArguments& draw, const kiln_plan* plan, const kiln_input& input,
             const kiln_view& output, const kiln_call& call) {
  size_t bytes = 0;
  Succeeds(kiln_plan_scratch_bytes(plan, &input, &output, &call, &bytes));
  std::array<char, 16> text;
  Succeeds(kiln_plan_describe(plan, &input, &output, &call, text.data(), text.size()));
  // A warm-up makes its own operands, and takes as long as they are large.
  if (input.view.data != nullptr && output.data != nullptr && draw.Rarely())
    Succeeds(kiln_plan_warm_up(plan, &input, &output, &call));
  RunInto(output, [&] { return kiln_plan_run(plan, &input, &output, &call); });
  const kiln_matmul_group group = {plan, input, output, call.operands, call.operand_count};
  kiln_call shared = call;
  shared.operand_count = 0;
  Succeeds(kiln_matmul_groups_scratch_bytes(&group, 1, &shared, &bytes));
  RunInto(output, [&] { return kiln_matmul_groups(&group, 1, &shared); });
}

void Pack(CArguments& draw, const kiln_context* context, const kiln_view& w, int64_t n, int64_t k,
          kiln_weights** weights) {
  std::vector<const char*> names = {nullptr};
  for (const WeightType type : WeightTypes()) names.push_back(WeightTypeName(type));
  names.push_back("");
  kiln_pack_options options = {draw.Size<kiln_pack_options>(), names[draw.Below(names.size())],
                               draw.Mostly(draw.Below(8)), draw.Mostly(draw.Below(3)),
                               draw.Mostly(16 * draw.Below(3))};
  options.first_col = draw.Mostly<int64_t>(0);
  options.total_cols = draw.Mostly<int64_t>(0);
  if (draw.Below(2) == 1 &&
      Succeeds(kiln_packed_weights_bytes(n, k, &options, &options.memory_bytes)))
    options.memory = draw.Memory(options.memory_bytes = draw.Mostly(options.memory_bytes));
  const auto bytes = [&](uint64_t right) {
    const size_t size = draw.Mostly(right);
    return kiln_bytes{draw.MostlyNotNull(draw.Memory(size)), size};
  };
  const uint64_t blocks = static_cast<uint64_t>(n) * static_cast<uint64_t>(k / 32);
  switch (draw.Below(4)) {
    case 0:
      Succeeds(kiln_pack(context, &w, &options, draw.MostlyNotNull(weights)));
      break;
    case 1:
      Succeeds(kiln_weights_wrap(n, k, &options, weights));
      break;
    case 2: {
      size_t size = 18 * blocks;
      Succeeds(kiln_block_bytes(options.type, n, k, &size));
      Succeeds(kiln_pack_blocks(context, bytes(size), n, k, &options, weights));
      break;
    }
    default:
      const absl::string_view type = absl::NullSafeStringView(options.type);
      const uint64_t bits = type == "nbits2" ? 2 : type == "nbits8" ? 8 : 4;
      const std::array parts = {bytes(4 * bits * blocks), bytes(4 * blocks),
                                bytes(draw.Below(3) * static_cast<uint64_t>(n))};
      Succeeds(kiln_pack_nbits(context, parts[0], parts[1], parts[2], n, k, &options, weights));
  }
}

void SaveAndLoad(CArguments& draw, const kiln_weights* weights) {
  const auto name = [&] { return draw.MostlyNotNull(std::array{"w", "v", ""}[draw.Below(3)]); };
  const auto path = std::filesystem::temp_directory_path() / absl::StrCat("kiln-fuzz-", getpid());
  const kiln_named_weights entries[] = {{name(), weights}, {name(), draw.MostlyNotNull(weights)}};
  const kiln_named_bytes attached = {name(), {draw.MostlyNotNull("bytes"), 5}};
  const char* const target = draw.MostlyNotNull(path.c_str());
  const kiln_named_weights* const list = draw.MostlyNotNull(entries);
  const size_t count = draw.Below(3);
  Succeeds(draw.Below(2) == 0 ? kiln_file_save(target, list, count)
                              : kiln_file_save_with_attachments(target, list, count,
                                                                draw.MostlyNotNull(&attached), 1));
  Handle<kiln_file, kiln_file_destroy> file;
  const kiln_file_options options = {draw.Size<kiln_file_options>(), draw.Mostly(0)};
  Succeeds(draw.Below(2) == 0 ? kiln_file_open(target, draw.MostlyNotNull(&file.pointer))
                              : kiln_file_open_with_options(target, &options, &file.pointer));
  std::filesystem::remove(path);
  Handle<kiln_attachment, kiln_attachment_destroy> attachment;
  const char* const first = kiln_file_attachment_name(file.pointer, draw.Mostly<size_t>(0));
  if (Succeeds(kiln_file_map_attachment(file.pointer, first, &attachment.pointer)))
    Require(kiln_attachment_bytes(attachment.pointer).size == 5, "an attachment changed");
  Succeeds(kiln_file_verify(file.pointer, kiln_file_name(file.pointer, draw.Mostly<size_t>(0))));
  WeightsHandle whole;
  Succeeds(kiln_file_get(file.pointer, name(), draw.MostlyNotNull(&whole.pointer)));
  WeightsHandle part;
  Succeeds(kiln_file_get_columns(file.pointer, name(), draw.Mostly<int64_t>(0),
                                 draw.Mostly<int64_t>(16), &part.pointer));
  kiln_weights_info info = {.size = draw.Size<kiln_weights_info>()};
  Succeeds(kiln_weights_get_info(part.pointer, draw.MostlyNotNull(&info)));
}

void Multiply(CArguments& draw, const kiln_context* context) {
  const int route = draw.Below(4);
  const Types types = AnyTypes(draw);
  const auto m = draw.Mostly<int64_t>(1 + draw.Below(9));
  const auto n = draw.Mostly<int64_t>(1 + draw.Below(40));
  const auto k = draw.Mostly(std::array<int64_t, 4>{32, 5, 64, 256}[draw.Below(4)]);
  std::vector<int64_t> batch(draw.Below(3));
  for (int64_t& extent : batch) extent = draw.Mostly<int64_t>(2);
  const auto matrices = [&](int32_t dtype, int64_t rows, int64_t cols) {
    std::vector<int64_t> extents = batch;
    extents.insert(extents.end(), {rows, cols});
    return draw.View(dtype, extents);
  };
  kiln_input a = {matrices(types.a, m, k)};
  kiln_input w = {draw.Below(2) == 0 ? draw.View(types.w, {k, n})
                                     : kiln_transposed(draw.View(types.w, {n, k}))};
  const kiln_view c = draw.Rarely() ? a.view : matrices(types.c, m, n);
  auto options = draw.WithEpilogue<kiln_matmul_options>(n);
  const auto alpha = static_cast<float>(draw.Scalar());
  options.alpha = &alpha;
  options.beta = draw.Mostly(0.0F);
  options.quantize_activations = draw.Mostly(0);
  options.fast_math = draw.Mostly(0);
  const kiln_call call = draw.Call(n);

  WeightsHandle weights;
  Handle<kiln_source, kiln_source_destroy> source;
  if (route == 1) {
    const kiln_source_options zeros = {
        .size = draw.Size<kiln_source_options>(),
        .read =
            [](void*, int64_t, int64_t, const kiln_view* block) {
              const int64_t bytes = std::array{4, 2, 2, 4, 2, 2, 1, 1}[block->dtype];
              for (int64_t i = 0; i < block->extents[0]; ++i) {
                std::memset(static_cast<char*>(block->data) + i * block->strides[0] * bytes, 0,
                            block->extents[1] * bytes);
              }
              return 0;
            },
        .dtype = draw.Mostly(types.a),
        .lines = draw.Mostly(m),
        .depth = draw.Mostly(k)};
    if (Succeeds(kiln_source_create(&zeros, &source.pointer))) a = {.source = source.pointer};
  } else if (route > 1) {
    Pack(draw, context, w.view, n, k, &weights.pointer);
    const kiln_view unpacked = draw.View(types.w, {k, n});
    RunInto(unpacked, [&] { return kiln_weights_unpack(weights.pointer, &unpacked); });
    w = {.weights = weights.pointer};
    if (draw.Rarely()) SaveAndLoad(draw, weights.pointer);
  }
  if (route == 3) {
    PlanHandle plan;
    Succeeds(kiln_plan_matmul(context, weights.pointer, &options, &plan.pointer));
    return RunPlan(draw, plan.pointer, a, c, call);
  }
  size_t bytes = 0;
  Succeeds(kiln_matmul_scratch_bytes(context, &a, &w, &c, &options, &call, &bytes));
  RunInto(c, [&] { return kiln_matmul(context, draw.MostlyNotNull(&a), &w, &c, &options, &call); });
}

enum class ConvMethod : uint8_t { kPlain, kWinograd, kTransposed };

void Convolve(CArguments& draw, const kiln_context* context, ConvMethod method) {
  const bool winograd = method == ConvMethod::kWinograd;
  const bool transposed = method == ConvMethod::kTransposed;
  const Types types = AnyTypes(draw);
  const int64_t groups = 1 + draw.Below(3);
  // Winograd's method and the dense transposed one are only for wider groups.
  const int64_t widening = winograd ? 8 : transposed ? 1 + 4 * draw.Below(2) : 1;
  const int64_t group_channels = widening * (1 + draw.Below(4));
  const int64_t n = groups * widening * (1 + draw.Below(6));
  auto options = draw.WithEpilogue<kiln_conv_options>(n);
  options.groups = draw.Mostly(groups);
  options.channels_first = draw.Below(2);
  std::vector<int64_t> image = {draw.Mostly<int64_t>(1)};
  std::vector<int64_t> taps = {draw.Mostly(n)};
  options.fast_math = winograd;
  for (int axis = 0, axes = winograd ? 2 : 1 + draw.Below(3); axis < axes; ++axis) {
    image.push_back(draw.Mostly<int64_t>(3 + draw.Below(winograd ? 24 : 4)));
    taps.push_back(draw.Mostly<int64_t>(winograd ? 3 : 1 + draw.Below(3)));
    for (int64_t* field : {options.strides, options.dilations})
      field[axis] = draw.Mostly<int64_t>(winograd ? 1 : draw.Below(3));
    for (int64_t* field : {options.pad_before, options.pad_after})
      field[axis] = draw.Mostly<int64_t>(draw.Below(3));
    if (transposed) options.output_padding[axis] = draw.Mostly<int64_t>(draw.Below(2));
  }
  const int64_t channel_axis = options.channels_first != 0 ? 1 : std::ssize(image);
  image.insert(image.begin() + channel_axis, groups * group_channels);
  taps.insert(taps.begin() + channel_axis, transposed ? n / groups : group_channels);
  if (transposed && taps[0] == n) taps[0] = groups * group_channels;
  const kiln_input input = {draw.View(types.a, image)};
  const kiln_view filter = draw.View(types.w, taps);
  std::vector<int64_t> extents(KILN_MAX_RANK);
  Succeeds((transposed ? kiln_conv_transpose_output_shape : kiln_conv_output_shape)(
      &input.view, &filter, &options, extents.data()));
  extents.resize(image.size());
  const kiln_view output = draw.View(types.c, extents);
  const kiln_call call = draw.Call(n);
  kiln_call one_shot = call;
  LendExactScratch(draw, one_shot, [&](size_t* bytes) {
    return (transposed ? kiln_conv_transpose_scratch_bytes : kiln_conv_scratch_bytes)(
        context, &input.view, &filter, &output, &options, &call, bytes);
  });
  RunInto(output, [&] {
    return (transposed ? kiln_conv_transpose : kiln_conv)(context, &input.view, &filter, &output,
                                                          &options, &one_shot);
  });
  PlanHandle plan;
  Succeeds((transposed ? kiln_plan_conv_transpose : kiln_plan_conv)(context, &filter, &options,
                                                                    &plan.pointer));
  RunPlan(draw, plan.pointer, input, output, call);
}

void Configure(CArguments& draw) {
  kiln_context_options options = {.size = draw.Size<kiln_context_options>(),
                                  .threads = draw.Mostly(1),
                                  .isa = std::array{"portable", "avx2", "neon", ""}[draw.Below(4)],
                                  .code_budget_bytes = draw.Mostly<size_t>(0)};
  Handle<kiln_context, kiln_context_destroy> context;
  if (Succeeds(kiln_context_create(&options, draw.MostlyNotNull(&context.pointer)))) {
    Succeeds(kiln_recording_start(context.pointer));
    Multiply(draw, context.pointer);
  }
  kiln_context_info info = {.size = draw.Size<kiln_context_info>()};
  Succeeds(kiln_context_get_info(context.pointer, &info));
  Handle<kiln_problems, kiln_problems_destroy> problems;
  Succeeds(kiln_problems_create(&problems.pointer));
  const std::array<int64_t, 3> sides = {draw.Mostly<int64_t>(4), draw.Mostly<int64_t>(16),
                                        draw.Mostly<int64_t>(32)};
  Succeeds(kiln_problems_add_layer(problems.pointer, sides[0], sides[1], sides[2],
                                   std::array{"f32", "int8", "q4_0", "auto"}[draw.Below(4)]));
  Succeeds(kiln_recording_stop(context.pointer, draw.MostlyNotNull(problems.pointer)));
  // The search itself takes as long as the problems are large, so it is ended at once.
  const kiln_tune_options tune = {.size = draw.Size<kiln_tune_options>(),
                                  .seconds = draw.Scalar(),
                                  .cold = draw.Mostly(0),
                                  .progress = [](void*, double) { return 1; }};
  Succeeds(kiln_tune(context.pointer, draw.MostlyNotNull(problems.pointer), &tune));
}

}  // namespace

void CCalls(absl::string_view bytes) {
  CArguments draw(bytes);
  const int kind = draw.Below(8);
  if (kind == 7) return Configure(draw);
  const kiln_context* context = AnyContext(draw);
  if (kind < 5) return Multiply(draw, context);
  Convolve(draw, context, ConvMethod::kPlain);
}

void CConvMethods(absl::string_view bytes) {
  CArguments draw(bytes);
  const ConvMethod method = draw.Below(3) == 0 ? ConvMethod::kWinograd : ConvMethod::kTransposed;
  Convolve(draw, AnyContext(draw), method);
}

}  // namespace kiln::fuzz
