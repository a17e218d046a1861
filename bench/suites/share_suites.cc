// How evenly work divides among many threads, measured on one. Each of n shares is timed alone, in
// turn, and the slowest bounds what n threads could gain.

#include <kiln/kiln.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/attention/attention_shape.h"
#include "kiln/bench/harness/conv_problem.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {
namespace {

constexpr std::array kShareCounts = {2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 37, 48, 64};
// A share may take this many times its part of an even split, and then this long.
constexpr double kAllowedUnevenness = 1.25;
constexpr double kAllowedSeconds = 1e-6;

// An even split cuts only between tiles: a panel's columns, by this many rows.
int64_t TilesOf(int64_t rows, int64_t cols) { return CeilDiv(rows, 8) * CeilDiv(cols, 16); }

struct Sharable {
  std::function<absl::Status(const Resources&)> run;
  absl::Span<float> output;
  int64_t tiles;
};

absl::Span<float> FloatsOf(const MutableView& dense) {
  const absl::Span<const int64_t> shape = dense.layout().shape();
  return {reinterpret_cast<float*>(dense.data()),
          static_cast<size_t>(ProductOf({shape.begin(), shape.end()}))};
}

absl::StatusOr<PackedWeights> RandomWeights(const Context& context, WeightType type, int64_t n,
                                            int64_t k) {
  return PackWeights(context, View(RandomFloats(n * k, 2).get(), n, k).Transposed(), {type});
}

// Random rows, quantised already if the weights are, and what keeps them alive.
struct ReadyRows {
  static absl::StatusOr<ReadyRows> For(const Context& context, const PackedWeights& weights,
                                       int64_t m) {
    const auto floats = RandomFloats(m * weights.k(), 1);
    const Input plain = View(floats.get(), m, weights.k());
    const WeightFormat& format = weights.weight_format();
    if (format.type == WeightType::kF32) return ReadyRows{plain, floats};
    KILN_ASSIGN_OR_RETURN(const int64_t bytes,
                          QuantizedActivations::Bytes(context, format, m, weights.k()));
    const auto memory = Allocate<std::byte>(bytes);
    KILN_ASSIGN_OR_RETURN(const QuantizedActivations rows,
                          QuantizedActivations::Wrap(context, format, m, weights.k(),
                                                     absl::MakeSpan(memory.get(), bytes)));
    KILN_RETURN_IF_ERROR(rows.Quantize(context, plain));
    return ReadyRows{rows, memory};
  }

  Input input;
  std::shared_ptr<void> memory;
};

absl::StatusOr<Sharable> SharedProduct(const Context& context, WeightType type, MatMulShape shape) {
  KILN_ASSIGN_OR_RETURN(const PackedWeights w, RandomWeights(context, type, shape.n, shape.k));
  KILN_ASSIGN_OR_RETURN(const MatMulPlan plan, PlanMatMul(context, w));
  KILN_ASSIGN_OR_RETURN(const ReadyRows a, ReadyRows::For(context, w, shape.m));
  const auto output = Allocate<float>(shape.m * shape.n);
  const MutableView c = View(output.get(), shape.m, shape.n);
  return Sharable{[=, keep = output](const Resources& r) { return plan.Run(a.input, c, {}, r); },
                  FloatsOf(c), TilesOf(shape.m, shape.n)};
}

// Each token goes to 8 of 32 experts.
absl::StatusOr<Sharable> SharedExperts(const Context& context, MatMulShape shape) {
  constexpr int64_t kExperts = 32;
  constexpr int64_t kSlots = 8;
  struct State {
    std::array<std::optional<PackedWeights>, kExperts> experts;
    std::array<const PackedWeights*, kExperts> list{};
    std::vector<int32_t> ids;
    std::vector<float> output;
  };
  const auto state = std::make_shared<State>();
  for (int64_t i = 0; i < kExperts; ++i) {
    KILN_ASSIGN_OR_RETURN(state->experts[i],
                          RandomWeights(context, WeightType::kQ8_0, shape.n, shape.k));
    state->list[i] = &*state->experts[i];
  }
  std::mt19937 random(1);
  std::array<int32_t, kExperts> all{};
  std::iota(all.begin(), all.end(), 0);
  for (int64_t token = 0; token < shape.m; ++token)
    std::ranges::sample(all, std::back_inserter(state->ids), kSlots, random);
  int64_t tiles = 0;
  for (const int32_t expert : all)
    tiles += TilesOf(std::ranges::count(state->ids, expert), shape.n);
  state->output.resize(shape.m * kSlots * shape.n);
  KILN_ASSIGN_OR_RETURN(const ReadyRows a, ReadyRows::For(context, *state->list[0], shape.m));
  const MutableView c = ViewNd(state->output.data(), {shape.m, kSlots, shape.n});
  const TensorView ids = View(state->ids.data(), shape.m, kSlots);
  return Sharable{[=](const Resources& r) {
                    return MatMulExperts(context, a.input, state->list, ids, c, {}, r);
                  },
                  FloatsOf(c), tiles};
}

absl::StatusOr<Sharable> SharedAttention(const Context& context, const char* text) {
  KILN_ASSIGN_OR_RETURN(const AttentionShape shape, ParseAttentionShape(text));
  KILN_ASSIGN_OR_RETURN(const ProductType type, ParseProductType("f32"));
  const int64_t rows = shape.heads * shape.queries;
  const auto q = RandomFloats(rows * shape.depth, 1);
  const auto k = RandomFloats(shape.kv_heads * shape.keys * shape.depth, 2);
  const auto v = RandomFloats(shape.kv_heads * shape.keys * shape.depth, 3);
  const auto output = Allocate<float>(rows * shape.depth);
  const Layout queries = shape.QueryLayout();
  const Layout cache = shape.CacheLayout(type);
  const auto run = [=, options = AttentionShape::OptionsFor(type)](const Resources& r) {
    return Attention(context, {{q.get(), queries}, {k.get(), cache}, {v.get(), cache}},
                     {output.get(), queries}, options, r);
  };
  // A query's sums are one chain over its keys, so a tile here is some queries of one key head.
  return Sharable{run, FloatsOf({output.get(), queries}),
                  shape.kv_heads * TilesOf(rows / shape.kv_heads, 1)};
}

absl::StatusOr<Sharable> SharedConv(const Context& context, const char* text) {
  KILN_ASSIGN_OR_RETURN(const ConvShape shape, ParseConvShape(text));
  KILN_ASSIGN_OR_RETURN(const ProductType type, ParseProductType("f32"));
  const auto problem = std::make_shared<ConvProblem>(shape, type, /*cold=*/false);
  KILN_ASSIGN_OR_RETURN(const ConvPlan plan, PlanConv(context, problem->filter(), shape.options()));
  const absl::Span<float> output = FloatsOf(problem->output());
  return Sharable{
      [=](const Resources& r) { return plan.Run(problem->image(), problem->output(), {}, r); },
      output, TilesOf(std::ssize(output) / shape.out_channels, shape.out_channels)};
}

// The least time of each share, and last of the whole, which takes a turn after them. So each finds
// the caches as the whole does, and not holding its own small part.
std::vector<double> SecondsOfShares(const Sharable& job, int shares) {
  constexpr int kRounds = 7;
  std::vector<double> seconds(shares + 1, 1e9);
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i <= shares; ++i) {
      const Resources part = i < shares ? Resources{i, shares} : Resources{0, 1};
      const absl::StatusOr<double> taken =
          SecondsPerCall({.call = [&] { return job.run(part); }}, 1);
      seconds[i] = std::min(seconds[i], taken.value_or(1e9));
    }
  }
  return seconds;
}

std::map<std::string, double> EvennessOf(const Sharable& job) {
  std::map<std::string, double> figures;
  for (const int shares : kShareCounts) {
    const std::vector<double> seconds = SecondsOfShares(job, shares);
    const double slowest = *std::max_element(seconds.begin(), seconds.end() - 1);
    const double even = seconds.back() * static_cast<double>(CeilDiv(job.tiles, shares)) /
                        static_cast<double>(job.tiles);
    const double used = slowest / (kAllowedUnevenness * even + kAllowedSeconds);
    if (used > figures["of allowed"]) {
      figures["of allowed"] = used;
      figures["at shares"] = shares;
    }
    figures["gain"] = seconds.back() / slowest;
    figures["even gain"] = seconds.back() / even;
  }
  return figures;
}

// All the shares, one after another, against the call that is not divided.
absl::StatusOr<Contest> SharesContest(const absl::StatusOr<Sharable>& made) {
  KILN_ASSIGN_OR_RETURN(const Sharable job, made);
  const auto in_turn = [job](int shares) {
    return [job, shares] {
      for (int share = 0; share < shares; ++share) KILN_RETURN_IF_ERROR(job.run({share, shares}));
      return absl::OkStatus();
    };
  };
  KILN_RETURN_IF_ERROR(job.run({}));
  const std::vector<float> expected(job.output.begin(), job.output.end());
  const auto check = [job, expected](const Contender& contender) {
    std::ranges::fill(job.output, NAN);
    KILN_RETURN_IF_ERROR(contender.call());
    return std::ranges::equal(job.output, expected) ? absl::OkStatus()
                                                    : absl::InternalError("the outputs differ");
  };
  return Contest{.contenders = {{"kiln", "64 shares in turn", in_turn(kShareCounts.back())},
                                {"whole", "Kiln, undivided", in_turn(1)}},
                 .check = check,
                 .figures = [job](double /*ratio*/) { return EvennessOf(job); }};
}

}  // namespace

std::vector<Case> ShareCases(const Context& context) {
  std::vector<Case> cases;
  if (context.info().threads > 1) return cases;
  const auto add = [&](const char* kind, const std::string& shape, const auto& make) {
    cases.push_back(
        {absl::StrCat("shares/", kind, "/", shape), [=] { return SharesContest(make()); }});
  };
  for (const MatMulShape shape : std::vector<MatMulShape>{{1, 512, 2048},
                                                          {1, 576, 576},
                                                          {1, 8192, 2048},
                                                          {4, 2048, 2048},
                                                          {16, 512, 2048},
                                                          {50, 2048, 2048},
                                                          {128, 512, 2048},
                                                          {512, 2048, 2048}})
    add("q4_0", shape.ToString(), [=] { return SharedProduct(context, WeightType::kQ4_0, shape); });
  for (const MatMulShape shape : {MatMulShape{1, 768, 768}, MatMulShape{128, 768, 768}})
    add("f32", shape.ToString(), [=] { return SharedProduct(context, WeightType::kF32, shape); });
  for (const MatMulShape shape : {MatMulShape{1, 768, 1024}, MatMulShape{64, 768, 1024}})
    add("experts", shape.ToString(), [=] { return SharedExperts(context, shape); });
  for (const char* shape : {"1x1024x64-h32kv8", "1x1024x128-h32", "256x256x64-h32kv8"})
    add("attention", shape, [=] { return SharedAttention(context, shape); });
  for (const char* shape : {"56x56x64-64-k3", "7x7x512-512-k3", "28x28x192-192-k3g192"})
    add("conv", shape, [=] { return SharedConv(context, shape); });
  return cases;
}

}  // namespace kiln::bench
