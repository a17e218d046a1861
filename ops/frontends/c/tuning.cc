#include <vector>

#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/tuning/tuner.h"

struct kiln_problems {
  std::vector<kiln::TuningProblem> list;
};

namespace kiln::c {

extern "C" {

KILN_API kiln_status kiln_problems_create(kiln_problems** problems) {
  return Guard(__func__, {{"problems", problems}}, [&] {
    *problems = new kiln_problems;
    return absl::OkStatus();
  });
}

KILN_API kiln_status kiln_problems_add_layer(kiln_problems* problems, int64_t m, int64_t n,
                                             int64_t k, const char* type) {
  return Guard(__func__, {{"problems", problems}, {"type", type}}, [&] {
    KILN_ASSIGN_OR_RETURN(const WeightType parsed, ParseWeightType(type));
    KILN_ASSIGN_OR_RETURN(const TuningProblem layer, TuningProblem::OfLayer(m, n, k, {parsed}));
    problems->list.push_back(layer);
    return absl::OkStatus();
  });
}

KILN_API void kiln_problems_destroy(kiln_problems* problems) { delete problems; }

KILN_API kiln_status kiln_recording_start(const kiln_context* context) {
  return Guard(__func__, {}, [&] {
    StartRecording(ToContext(context));
    return absl::OkStatus();
  });
}

KILN_API kiln_status kiln_recording_stop(const kiln_context* context, kiln_problems* problems) {
  return Guard(__func__, {{"problems", problems}}, [&] {
    for (const TuningProblem& problem : StopRecording(ToContext(context)))
      problems->list.push_back(problem);
    return absl::OkStatus();
  });
}

KILN_API kiln_status kiln_tune(const kiln_context* context, const kiln_problems* problems,
                               const kiln_tune_options* options) {
  return Guard(__func__, {{"problems", problems}}, [&] {
    KILN_ASSIGN_OR_RETURN(const kiln_tune_options given, ReadOptions(options));
    TuneOptions read = {.cold = given.cold != 0, .file = given.file != nullptr ? given.file : ""};
    if (given.seconds != 0) read.seconds = given.seconds;
    if (given.progress != nullptr)
      read.progress = [&](double done) { return given.progress(given.user, done) == 0; };
    KILN_ASSIGN_OR_RETURN(const auto results, Tune(ToContext(context), problems->list, read));
    for (const TuneResult& result : results) {
      const kiln_tune_result plain = {result.problem.c_str(), result.choice.c_str(),
                                      result.candidates, result.default_seconds,
                                      result.tuned_seconds};
      if (given.report != nullptr) given.report(given.user, &plain);
    }
    return absl::OkStatus();
  });
}
}
}  // namespace kiln::c
