#include <gmock/gmock.h>

#include <deque>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "absl/strings/str_replace.h"
#include "kiln/bench/check/reference.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/kiln.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/tuning/tuning_file.h"
#include "kiln/ops/tuning/tuning_search.h"
#include "kiln/ops/tuning/tuning_table.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

using testing::HasSubstr;
using testing::Not;

// Each value of each knob, alone and then among random values of the others.
TEST(NativeTunerTest, EveryCandidateMatchesTheReference) {
  std::minstd_rand pick;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::deque<GuardedBuffer> memory;
  SeededValues random(8, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (const KernelFamily* family : RunnableFamilies()) {
    if (family->kind == ProductKind::kFastBF16) continue;  // Its bits are not promised.
    const Context context({.threads = 3, .isa = family->isa});
    for (const Knob& knob : kKnobs) {
      for (const int value : std::set(knob.values.begin(), knob.values.end())) {
        for (const bool alone : {true, false}) {
          Tuning tuning;
          for (const Knob& other : kKnobs)
            tuning.*other.field = alone ? 0 : other.values[pick() % other.values.size()];
          tuning.*knob.field = value;
          EngineOf(context).tunings().trial() = {tuning};
          EngineOf(context).NextEpoch();
          memory.clear();
          const SeededProblem problem = {family->kind, 50'000};
          ASSERT_THAT(problem.Run(random, context).status, IsOk())
              << family->name << " " << TuningText(tuning);
        }
      }
    }
    EXPECT_EQ(context.cache_stats().failures, 0) << family->name;
  }
}

// The seeded problems are too small for most block sizes to cut them.
TEST(NativeTunerTest, EveryCandidateMatchesTheReferenceAcrossManyBlocks) {
  constexpr int64_t kM = 70, kN = 150, kK = 1312;
  Tensors tensors;
  std::minstd_rand pick;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (const WeightType type :
       {WeightType::kAuto, WeightType::kF32, WeightType::kInt8, WeightType::kQ4_0}) {
    const DType dtype = type == WeightType::kInt8 ? DType::kI8 : DType::kF32;
    const TensorView a = tensors.Random(dtype, {kM, kK}), w = tensors.Random(dtype, {kK, kN});
    const PackedWeights packed = ValueOf(PackWeights(Context::Default(), w, {type}));
    const MutableView expected = tensors.Make(SumType(dtype), {kM, kN});
    const MutableView c = tensors.Make(SumType(dtype), {kM, kN});
    if (type == WeightType::kQ4_0)
      ReferenceMatMul(a, packed, expected);
    else
      ReferenceMatMul(a, w, expected);
    for (const Isa isa : RunnableIsas()) {
      if (isa == Isa::kPortable) continue;  // It is slow, and its blocks are cut by the same code.
      const Context context({.threads = 3, .isa = isa});
      for (int i = 0; i < 40; ++i) {
        Tuning tuning;
        for (const Knob& knob : kKnobs)
          tuning.*knob.field = knob.values[pick() % knob.values.size()];
        EngineOf(context).tunings().trial() = {tuning};
        EngineOf(context).NextEpoch();
        std::memset(c.data(), 0xFF, 4 * kM * kN);
        ASSERT_THAT(MatMul(context, a, type == WeightType::kAuto ? Input(w) : Input(packed), c),
                    IsOk());
        ASSERT_EQ(std::memcmp(c.data(), expected.data(), 4 * kM * kN), 0)
            << WeightTypeName(type) << " " << IsaName(isa) << " " << TuningText(tuning);
      }
    }
  }
}

// A machine whose samples vary by 10%, and on which two settings each save `gain`.
TuningSearch::Outcome SearchOfModel(double gain, unsigned seed, int& samples_left) {
  std::mt19937 random(seed);
  const TuningSearch search = {[&](const Tuning& tuning) {
                                 --samples_left;
                                 return (tuning.unroll == 8 ? 1 - gain : 1) *
                                        (tuning.tile_rows == 5 ? 1 - gain : 1) *
                                        std::uniform_real_distribution(1.0, 1.1)(random);
                               },
                               TuningText, [&] { return samples_left; }};
  return ValueOf(search.Run({}));
}

TEST(TuningSearchTest, FindsRealGainsAndIsRarelyFooledByNoise) {
  int fooled = 0;
  for (unsigned seed = 0; seed < 100; ++seed) {
    int samples = 5000;
    const TuningSearch::Outcome outcome = SearchOfModel(0.15, seed, samples);
    EXPECT_EQ(outcome.winner.unroll, 8);
    EXPECT_EQ(outcome.winner.tile_rows, 5);
    EXPECT_NEAR(outcome.winner_seconds / outcome.default_seconds, 0.85 * 0.85, 0.05);
    samples = 5000;
    fooled += SearchOfModel(0, seed, samples).winner != Tuning();
  }
  EXPECT_LE(fooled, 2);
}

TEST(TuningSearchTest, StaysWithinItsBudget) {
  for (const int budget : {0, 39, 40, 300, 400}) {
    int samples = budget;
    EXPECT_EQ(SearchOfModel(0.15, 1, samples).candidates > 0, budget >= 40);
    EXPECT_GE(samples, 0);
  }
}

class NativeTuningFileTest : public TensorsTest {
 protected:
  ~NativeTuningFileTest() override { std::filesystem::remove(path_); }

  void Write(const std::string& text) { std::ofstream(path_) << text; }
  std::string Read() { return (std::stringstream() << std::ifstream(path_).rdbuf()).str(); }
  MatMulPlan Layer(const Context& context) {
    return ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, w_))));
  }
  // The entry for that layer, on one thread.
  static std::string Entry(absl::string_view settings) {
    return absl::StrCat(EngineOf(Context::Default()).Family(ProductKind::kF32).name,
                        " 48x160x300 a=f32/300,1 w=f32/panels,16 c=rows threads=1 -> ", settings,
                        "\n");
  }

  const std::string path_ = absl::StrCat(testing::TempDir(), "kiln-tuning-", getpid());
  const std::string head_ = absl::StrCat("kiln-tuning 1\ncpu ", TuningCpuName(), "\n");
  const TensorView a_ = Random(DType::kF32, {48, 300}), w_ = Random(DType::kF32, {300, 160});
  const MutableView c_ = Make(DType::kF32, {48, 160});
};

TEST_F(NativeTuningFileTest, EntriesApplyOnlyToTheirCpuAndProblem) {
  const std::string text = head_ + Entry("block_cols=16 tile_panels=1 transpose=-1  # A remark.") +
                           "\ncpu Another\n" + Entry("tile_rows=1");
  for (const std::string& saved :
       {text, "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", " \r\n"}, {" ->", "\t->"}})}) {
    Write(saved);
    const MatMulPlan layer = Layer(Context({.threads = 1, .tuning_file = path_}));
    EXPECT_THAT(layer.Describe(48), HasSubstr("Blocks of 48x16x"));
    EXPECT_THAT(layer.Describe(48), HasSubstr("Tuning: tile_panels=1 transpose=-1 block_cols=16."));
    EXPECT_THAT(layer.Describe(47),
                HasSubstr("none for this problem. Ignored 1 for another CPU (Another)."));
  }
}

TEST_F(NativeTuningFileTest, AContextWithItsOwnFileIsTunedWhateverTheVariableNames) {
  Write(head_);
  EXPECT_TRUE(PassesInChild([&] {
    setenv("KILN_TUNING", "/no/such/file", 1);
    const TuningProblem layer = ValueOf(TuningProblem::OfLayer(4, 16, 32, {}));
    EXPECT_THAT(Tune(Context({.tuning_file = path_}), {layer}, {.seconds = 0.05}).status(), IsOk());
  }));
}

TEST_F(NativeTuningFileTest, ADamagedFileIsRefusedByLineAndKept) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"{}", "line 1: expected \"kiln-tuning 1\""},
           {"kiln-tuning 2\n", "line 1: version 2 needs a newer Kiln"},
           {"kiln-tuning 1\n\n" + Entry("default"), "line 3: expected \"cpu MODEL\""},
           {head_ + Entry("default").substr(0, 40), "line 3: expected FAMILY"},
           {"kiln-tuning 1\ncpu \x1B[2J", "line 2: expected text without control codes"},
           {head_ + Entry("tile_row=2"), "line 3: expected a setting"},
           {head_ + Entry("default") + Entry("unroll=9999999999"), "line 4: expected a value"}}) {
    Write(text);
    EXPECT_THAT(Context({.tuning_file = path_}).status().message(), HasSubstr(message));
    EXPECT_THAT(Tune(Context(), {}, {.file = path_}).status().message(), HasSubstr(message));
    EXPECT_EQ(Read(), text);
  }
  EXPECT_TRUE(absl::IsNotFound(Context({.tuning_file = path_ + "-absent"}).status()));
}

TEST_F(NativeTuningFileTest, ReadsTheSameHoweverItWasSavedOrPasted) {
  const std::string clean = head_ + Entry("tile_rows=2 unroll=8");
  for (const std::string& text : {"\uFEFF" + absl::StrReplaceAll(clean, {{"\n", "\r\n"}}),
                                  absl::StrReplaceAll(clean, {{"\n", "\r"}, {" ", "\u00A0"}})}) {
    Write(text);
    const TuningsByProblem entries = ValueOf(ReadTuningFile(path_)).at(TuningCpuName());
    EXPECT_EQ(TuningText(entries.begin()->second.tuning), "tile_rows=2 unroll=8");
  }
}

TEST_F(NativeTuningFileTest, WritersAtOnceLoseNothing) {
  Write("kiln-tuning 1\ncpu Another\n" + Entry("tile_rows=1  # Kept."));
  {
    std::vector<std::jthread> writers;
    writers.reserve(6);
    for (int i = 0; i < 6; ++i) {
      writers.emplace_back([&, i] {
        EXPECT_THAT(
            MergeIntoTuningFile(path_, {{absl::StrCat("f 1x1x1 a= w= c= threads=", i), {}}}),
            IsOk());
      });
    }
  }
  EXPECT_EQ(ValueOf(ReadTuningFile(path_)).at(TuningCpuName()).size(), 6);
  EXPECT_THAT(Read(), HasSubstr("cpu Another\n" + Entry("tile_rows=1  # Kept.")));
}

TEST_F(NativeTuningFileTest, ALaterTuningLeavesLentScratchEnough) {
  Write(head_ + Entry("block_cols=16 tile_panels=1 transpose=-1 depth_block=256 chunk_rows=1"));
  const Context context({.threads = 1, .tuning_file = path_});
  const MatMulPlan layer = Layer(context);
  std::vector<std::byte> scratch(ValueOf(layer.ScratchBytes(a_, c_)));
  const std::string entry = Entry("");
  EngineOf(context).tunings().Add(entry.substr(0, entry.find(" ->")),
                                  {.depth_block = 256, .transpose = 1});
  EngineOf(context).NextEpoch();
  EXPECT_THAT(layer.Describe(48), HasSubstr("on the transposed product"));
  for (const Resources& resources : {Resources{}, {.scratch = absl::MakeSpan(scratch)}, {}})
    EXPECT_THAT(layer.Run(a_, c_, {}, resources), IsOk());
}

TEST_F(NativeTuningFileTest, TunesWhatWasRecordedWhileAnotherThreadKeepsCalling) {
  // So poor a start that the search must replace it.
  Write(head_ + Entry("tile_rows=1 tile_panels=1 chunk_rows=1 block_cols=16"));
  const Context context({.threads = 1, .tuning_file = path_});
  const MatMulPlan layer = Layer(context);
  const auto run_others = [&] {
    EXPECT_THAT(MatMul(context, Make(DType::kF32, {4, 4}), Make(DType::kF32, {4, 4}),
                       Make(DType::kF32, {4, 4})),
                IsOk());
    EXPECT_THAT(Conv(context, Make(DType::kU8, {1, 9, 9, 8}), Make(DType::kI8, {20, 3, 3, 8}),
                     Make(DType::kI32, {1, 7, 7, 20})),
                IsOk());
  };
  run_others();
  StartRecording(context);
  run_others();
  for (int i = 0; i < 2; ++i) ASSERT_THAT(layer.Run(a_, c_), IsOk());
  const std::vector<TuningProblem> problems = StopRecording(context);
  ASSERT_EQ(problems.size(), 3);

  const Values expected = Elements(c_);
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      ASSERT_THAT(layer.Run(a_, Assign(c_, {77})), IsOk());
      ASSERT_TRUE(Holds(c_, expected));
    }
  });
  const int64_t code_bytes = context.cache_stats().code_bytes;
  std::vector<double> progress;
  const auto results = ValueOf(Tune(context, problems, {3, false, path_, [&](double done) {
                                                          progress.push_back(done);
                                                          return true;
                                                        }}));
  EXPECT_TRUE(std::ranges::is_sorted(progress));
  EXPECT_EQ(progress.back(), 1);
  ASSERT_EQ(results.size(), 3);
  for (const TuneResult& result : results) {
    EXPECT_GT(result.candidates, 0) << result.problem;
    EXPECT_THAT(Read(), HasSubstr(result.problem + " -> " + result.choice));
  }
  EXPECT_THAT(layer.Describe(48), Not(HasSubstr("chunk_rows=1 ")));
  EXPECT_THAT(Read(), Not(HasSubstr("chunk_rows=1\n")));
  EXPECT_LE(context.cache_stats().code_bytes, code_bytes + (64 << 10))
      << "losing kernels were kept";
}

TEST_F(NativeTuningFileTest, TunesFromC) {
  kiln_problems* problems = nullptr;
  ASSERT_EQ(kiln_problems_create(&problems), KILN_OK);
  EXPECT_EQ(kiln_problems_add_layer(problems, 4, 64, 33, "q4_0"), KILN_INVALID_ARGUMENT);
  ASSERT_EQ(kiln_problems_add_layer(problems, 4, 64, 64, "q4_0"), KILN_OK);
  kiln_context* context = nullptr;
  ASSERT_EQ(kiln_context_create(nullptr, &context), KILN_OK);
  const kiln_input a = {kiln_matrix(a_.data(), KILN_F32, 2, 3)};
  const kiln_input w = {kiln_matrix(w_.data(), KILN_F32, 3, 5)};
  const kiln_view c = kiln_matrix(c_.data(), KILN_F32, 2, 5);
  ASSERT_EQ(kiln_recording_start(context), KILN_OK);
  ASSERT_EQ(kiln_matmul(context, &a, &w, &c, nullptr, nullptr), KILN_OK);
  ASSERT_EQ(kiln_recording_stop(context, problems), KILN_OK);
  std::string reported;
  const kiln_tune_options options = {.size = sizeof options,
                                     .seconds = 2,
                                     .file = path_.c_str(),
                                     .report =
                                         [](void* user, const kiln_tune_result* result) {
                                           *static_cast<std::string*>(user) += result->problem;
                                         },
                                     .user = &reported};
  ASSERT_EQ(kiln_tune(context, problems, &options), KILN_OK) << kiln_last_error();
  EXPECT_THAT(reported, testing::ContainsRegex("4x64x64 .* w=q4_0 .* 2x5x3 "));
  EXPECT_THAT(Read(), HasSubstr("w=q4_0"));
  kiln_problems_destroy(problems);
  kiln_context_destroy(context);
  Write("damaged");
  const kiln_context_options tuned = {.size = sizeof tuned, .tuning_file = path_.c_str()};
  EXPECT_EQ(kiln_context_create(&tuned, &context), KILN_DAMAGED);
}

}  // namespace
}  // namespace kiln
