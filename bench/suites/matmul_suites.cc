#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/kiln_contenders.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/suites.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/ops/runtime/thread_pool.h"

namespace kiln::bench {
namespace {

using SharedProblem = std::shared_ptr<MatMulProblem>;

absl::StatusOr<Contest> F32Product(const Context& context, const SharedProblem& problem) {
  Contest contest = ContestOn(problem);
  KILN_ASSIGN_OR_RETURN(contest.contenders.emplace_back(), KilnMatMul(context, *problem));
  KILN_RETURN_IF_ERROR(EnterPeers(&Peer::matmul, *problem, contest));
  return contest;
}

// Against memcpy on as many threads. Both write the same memory, which is already touched.
absl::StatusOr<Contest> Packing(const Context& context, const SharedProblem& problem) {
  const MatMulViews views(*problem);
  const TensorView w = views.weights[0];
  const size_t bytes = problem->weight_count() * sizeof(float);
  KILN_ASSIGN_OR_RETURN(const int64_t packed_bytes,
                        PackedWeightsBytes({WeightType::kF32}, w.cols(), w.rows()));
  const auto owner = Allocate<std::byte>(packed_bytes);
  const absl::Span<std::byte> memory(owner.get(), packed_bytes);

  const auto pack = [=] { return PackWeights(context, w, {}, {memory}).status(); };
  const int threads = context.info().threads;
  const auto copy = [=, pool = std::make_shared<ThreadPool>(threads)] {
    pool->ParallelFor(threads, [&](int thread) {
      const size_t begin = bytes * thread / threads;
      std::memcpy(&memory[begin], w.data() + begin, bytes * (thread + 1) / threads - begin);
    });
    return absl::OkStatus();
  };
  const auto check = [=, keep = owner](const Contender& contender) -> absl::Status {
    std::memset(memory.data(), 0, memory.size());
    if (contender.name == "memcpy") {
      KILN_RETURN_IF_ERROR(contender.call());
      const bool same = std::memcmp(memory.data(), w.data(), bytes) == 0;
      return same ? absl::OkStatus() : absl::InternalError("the copy differs");
    }
    KILN_ASSIGN_OR_RETURN(const PackedWeights packed, PackWeights(context, w, {}, {memory}));
    return problem->Check({.call = [&] { return MatMul(context, views.a, packed, views.c); }});
  };
  return Contest{.contenders = {{"kiln", "PackWeights", pack}, {"memcpy", "libc", copy}},
                 .check = check,
                 .bytes = static_cast<double>(bytes)};
}

// A shape that the context has not seen, with all the code generation that it needs.
absl::StatusOr<Contest> FirstCall(const Context& like, const SharedProblem& problem) {
  struct State {
    Context context;
    std::vector<double> kernel_microseconds;
    int64_t kernels = 0;
  };
  const ContextOptions options = {.threads = 1, .isa = like.info().isa};
  const auto state = std::make_shared<State>(State{Context(options)});
  const auto reset = [=] {
    state->context = Context(options);
    // Another shape goes first and pays for what is set up once per context.
    const float one = 1;
    float product = 0;
    return MatMul(state->context, View(&one, 1, 1), View(&one, 1, 1), View(&product, 1, 1));
  };
  const auto call = [state, views = MatMulViews(*problem)] {
    const KernelCacheStats before = state->context.cache_stats();
    const absl::Status status = MatMul(state->context, views.a, views.weights[0], views.c);
    const KernelCacheStats after = state->context.cache_stats();
    if (after.kernels > before.kernels) {
      state->kernels = after.kernels - before.kernels;
      state->kernel_microseconds.push_back(
          static_cast<double>(after.compile_nanoseconds - before.compile_nanoseconds) / 1e3 /
          static_cast<double>(state->kernels));
    }
    return status;
  };
  Contest contest = {{{"kiln", "MatMul", call, reset}}, ContestOn(problem).check};
  KILN_RETURN_IF_ERROR(EnterPeers(&Peer::first_matmul, *problem, contest));
  contest.figures = [state](double /*ratio*/) {
    std::map<std::string, double> figures = {{"kernels", state->kernels}};
    if (state->kernels > 0) figures["us_per_kernel"] = Median(state->kernel_microseconds);
    return figures;
  };
  return contest;
}

struct Suite {
  const char* name;
  absl::StatusOr<Contest> (*prepare)(const Context&, const SharedProblem&);
  MatMulMode mode;
  std::vector<MatMulShape> shapes;
};

// The same on every machine: sides log-uniform from 1 to 2048.
std::vector<MatMulShape> RandomShapes(unsigned seed) {
  std::mt19937 random(seed);
  const auto side = [&] {
    return std::llround(std::pow(2048, static_cast<double>(random()) / 0x1p32));
  };
  std::vector<MatMulShape> shapes(50);
  std::ranges::generate(shapes, [&] { return MatMulShape{side(), side(), side()}; });
  return shapes;
}

std::vector<Suite> Suites() {
  constexpr WeightOrder kNxK = WeightOrder::kNxK;
  const std::vector<MatMulShape> large = {{1024, 1024, 1024}, {2048, 2048, 2048}, {128, 768, 768},
                                          {128, 3072, 768},   {128, 768, 3072},   {384, 1536, 384}};
  const std::vector<MatMulShape> prefill(large.begin() + 2, large.end());
  const std::vector<MatMulShape> decode = {
      {1, 4096, 4096}, {4, 4096, 4096}, {8, 4096, 4096}, {16, 4096, 4096}};
  const std::vector<MatMulShape> small = {{4, 4, 4},    {8, 8, 8},    {16, 16, 16}, {32, 32, 32},
                                          {64, 64, 64}, {13, 27, 41}, {49, 96, 24}};
  const std::vector<MatMulShape> weights = {{1, 768, 768}, {1, 4096, 4096}};
  return {
      {"packed", F32Product, {.prepacked = true}, large},
      {"oneshot", F32Product, {}, large},
      {"oneshot-nk", F32Product, {.order = kNxK}, prefill},
      {"cold-packed", F32Product, {.prepacked = true, .cold = true}, decode},
      {"cold-kn", F32Product, {.cold = true}, {decode[0]}},
      {"cold-nk", F32Product, {.order = kNxK, .cold = true}, {decode[0]}},
      {"small-packed", F32Product, {.prepacked = true}, small},
      {"small-oneshot", F32Product, {}, small},
      {"batch", F32Product, {}, {{128, 128, 64, 12}}},
      {"pack-kn", Packing, {}, weights},
      {"pack-nk", Packing, {.order = kNxK}, weights},
      {"first-call", FirstCall, {}, {{13, 27, 41}, {64, 64, 64}, {1, 768, 768}, {128, 768, 768}}},
      {"random/nn", F32Product, {.blas_only = true}, RandomShapes(1)},
      {"random/nt", F32Product, {.order = kNxK, .blas_only = true}, RandomShapes(2)},
      {"random/tn", F32Product, {.blas_only = true, .transposed_a = true}, RandomShapes(3)},
      {"random/tt",
       F32Product,
       {.order = kNxK, .blas_only = true, .transposed_a = true},
       RandomShapes(4)},
  };
}

bool Applies(const Suite& suite, const MatMulShape& shape, int threads) {
  if (suite.mode.cold && shape.batch * shape.k * shape.n < kFewestColdWeights) return false;
  if (suite.prepare == FirstCall && threads > 1) return false;
  return shape.batch == 1 || (suite.prepare == F32Product && !suite.mode.prepacked);
}

}  // namespace

std::vector<Case> MatMulCases(const Context& context, const std::vector<MatMulShape>& shapes) {
  std::vector<Case> cases;
  const std::vector<Suite> suites = Suites();
  for (auto suite = suites.begin(); suite != suites.end(); ++suite) {
    // Suites that differ only in their shapes would run the given ones twice.
    const bool repeats = std::any_of(suites.begin(), suite, [&](const Suite& earlier) {
      return earlier.prepare == suite->prepare && earlier.mode == suite->mode;
    });
    if (!shapes.empty() && repeats) continue;
    for (const MatMulShape& shape : GivenOr(shapes, suite->shapes)) {
      if (!Applies(*suite, shape, context.info().threads)) continue;
      cases.push_back(
          {absl::StrCat(suite->name, "/", shape.batch > 1 ? absl::StrCat(shape.batch, "x") : "",
                        suite->prepare == Packing ? "" : absl::StrCat(shape.m, "x"), shape.n, "x",
                        shape.k),
           [context, shape, mode = suite->mode, prepare = suite->prepare] {
             return prepare(context, std::make_shared<MatMulProblem>(shape, mode));
           }});
    }
  }
  return cases;
}

}  // namespace kiln::bench
