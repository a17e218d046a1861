#include "kiln/ops/gemm/scheduler.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/environment.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/gemm/gemm_loop.h"
#include "kiln/ops/planner/planner.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/ops/tuning/tuning_table.h"
#include "kiln/storage/image/staged_image.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

// The blocks that one task starts with. It takes from the others' when its own run out.
struct alignas(64) Backlog {
  std::atomic<int64_t> next;
  int64_t end;
};

// What a calling thread keeps between calls, so that a warm one allocates nothing: the scratch of
// all its tasks, and the programs that it ran lately.
struct Workspace {
  struct Recent {
    uint64_t engine = 0;
    uint64_t epoch = 0;
    int threads = 0;
    Problem problem;
    Program program;
  };

  Blob scratch;
  // The oldest gives way, so any 64 problems can take turns and never be planned again.
  std::array<uint64_t, 64> hashes = {};
  std::array<Recent, 64> recent;
  size_t oldest = 0;
};

Problem ProblemOf(const Product& product) {
  return {product.kind,
          SideShape::Of(product.left),
          SideShape::Of(product.right),
          product.left.depth,
          product.batch_count(),
          product.Uses(Product::LineTerm::kLeftSums),
          product.Uses(Product::LineTerm::kRightSums),
          product.epilogue,
          product.staged_image != nullptr ? product.staged_image->size() : StagedImage::Size{}};
}

bool IsEmpty(const Product& product) {
  return product.left.lines == 0 || product.right.lines == 0 || product.batch_count() == 0;
}

int ThreadsFor(const Engine& engine, int shares) { return shares > 0 ? shares : engine.threads(); }

// The shares of a call must agree on its schedule, and scratch must stay as large as was asked for.
// So a call that `lends` either sees no tuning that is newer than its context.
void Prepare(Engine& engine, const Problem& problem, int threads, bool lends, Program& program) {
  const KernelFamily& family = engine.Family(problem.kind);
  const Tuning tuning = engine.tunings().Find(problem, family, threads, /*only_loaded=*/lends);
  program.Prepare(problem, Plan(problem, family, HostCpu(), threads, tuning));
}

std::string Summary(const Engine& engine, const Problem& problem, const Program& program,
                    int threads, bool lends) {
  return absl::StrCat(
      program.schedule.Describe(problem),
      engine.tunings().Describe(problem, engine.Family(problem.kind), threads, lends),
      " ISA: ", engine.isa().reason);
}

const Program& ProgramFor(Engine& engine, const Problem& problem, int threads, bool lends,
                          Workspace& workspace) {
  const uint64_t epoch = lends ? 0 : engine.epoch();
  uint64_t hash = engine.id() + (epoch << 16) + (static_cast<uint64_t>(threads) << 32);
  for (const int64_t part : {problem.left.lines, problem.right.lines, problem.depth,
                             int64_t{problem.epilogue.step_count}}) {
    hash = (hash ^ static_cast<uint64_t>(part)) * 0x9E3779B97F4A7C15;
  }
  for (size_t i = 0; i < workspace.hashes.size(); ++i) {
    const Workspace::Recent& recent = workspace.recent[i];
    if (workspace.hashes[i] == hash && recent.engine == engine.id() && recent.epoch == epoch &&
        recent.threads == threads && recent.problem == problem) {
      engine.cache().CountHit();
      return recent.program;
    }
  }
  const size_t slot = workspace.oldest++ % workspace.recent.size();
  workspace.hashes[slot] = hash;
  Workspace::Recent& recent = workspace.recent[slot];
  recent.engine = engine.id();
  recent.epoch = epoch;
  recent.threads = threads;
  recent.problem = problem;
  Prepare(engine, problem, threads, lends || epoch == 0, recent.program);
  if (IsSwitchedOn("KILN_VERBOSE") && !engine.tunings().trial())
    absl::FPrintF(stderr, "kiln: %s\n", Summary(engine, problem, recent.program, threads, lends));
  return recent.program;
}

// A share is one task. A whole call has the scratch of all its tasks, and then their backlogs.
// There is room to align either.
int64_t ScratchBytes(const Program& program, int shares) {
  return Blob::kDefaultAlignment +
         (shares > 0 ? program.scratch.bytes
                     : program.schedule.tasks * (program.scratch.bytes + int64_t{sizeof(Backlog)}));
}

}  // namespace

absl::Status RunProduct(Engine& engine, Product& product, const Resources& resources,
                        Replay* replay) {
  KILN_RETURN_IF_ERROR(CheckShare(product.call(), resources.share, resources.shares));
  if (IsEmpty(product)) return absl::OkStatus();
  const Borrowed<Workspace> workspace;
  const bool lends = resources.shares > 0 || resources.scratch.data() != nullptr;
  const Program& program = ProgramFor(engine, ProblemOf(product),
                                      ThreadsFor(engine, resources.shares), lends, *workspace);
  if (program.schedule.transposed) product.Transpose();
  const int tasks = program.schedule.tasks;
  const int64_t task_bytes = program.scratch.bytes;
  const int64_t bytes = ScratchBytes(program, resources.shares);
  std::byte* scratch = resources.scratch.data();
  if (scratch == nullptr) {
    KILN_RETURN_IF_ERROR(workspace->scratch.Ensure(bytes));
    scratch = workspace->scratch.data();
  } else {
    KILN_RETURN_IF_ERROR(CheckScratch(product.call(), resources, bytes));
    scratch += -reinterpret_cast<uintptr_t>(scratch) % Blob::kDefaultAlignment;
  }

  const int64_t blocks = product.batch_count() * program.row_blocks * program.col_blocks;
  const auto blocks_of = [&](int task) {
    return tasks == 1 ? Range{0, blocks}
                      : Range{blocks * task / tasks, blocks * (task + 1) / tasks};
  };
  if (resources.share >= tasks) return absl::OkStatus();
  if (resources.shares > 0 || tasks == 1) {
    return engine.RunTasks(1, [&](int) {
      BlockRunner runner(product, program, engine.cache(), scratch);
      const bool notes = replay != nullptr &&
                         replay->Begin(product, program.schedule, program.scratch.right_bytes);
      if (notes) runner.NoteIn(*replay);
      const Range own = blocks_of(resources.share);
      for (int64_t block = own.begin; block < own.end; ++block)
        KILN_RETURN_IF_ERROR(runner.Run(block));
      if (notes) replay->End();
      return absl::OkStatus();
    });
  }

  auto* const backlogs = reinterpret_cast<Backlog*>(scratch + tasks * task_bytes);
  for (int i = 0; i < tasks; ++i) new (&backlogs[i]) Backlog{blocks_of(i).begin, blocks_of(i).end};
  return engine.RunTasks(tasks, [&](int task) {
    BlockRunner runner(product, program, engine.cache(), scratch + task * task_bytes);
    for (int i = 0; i < tasks; ++i) {
      Backlog& backlog = backlogs[(task + i) % tasks];
      while (backlog.next.load(std::memory_order_relaxed) < backlog.end) {
        if (const int64_t block = backlog.next++; block < backlog.end)
          KILN_RETURN_IF_ERROR(runner.Run(block));
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<int64_t> ProductScratchBytes(Engine& engine, const Product& product, int shares) {
  KILN_RETURN_IF_ERROR(CheckShare(product.call(), 0, shares));
  if (IsEmpty(product)) return 0;
  Program program;
  Prepare(engine, ProblemOf(product), ThreadsFor(engine, shares), /*lends=*/true, program);
  return ScratchBytes(program, shares);
}

absl::StatusOr<Description> DescribeProduct(Engine& engine, Product& product, bool with_listing) {
  if (IsEmpty(product)) return Description{.summary = "The output is empty, so no kernel runs."};
  const Problem problem = ProblemOf(product);
  Program program;
  Prepare(engine, problem, engine.threads(), /*lends=*/false, program);
  Description description = {
      .summary = Summary(engine, problem, program, engine.threads(), /*lends=*/false)};
  if (!with_listing) return description;

  if (program.schedule.transposed) product.Transpose();
  KILN_ASSIGN_OR_RETURN(Blob scratch, Blob::Allocate(program.scratch.bytes));
  KernelLister lister(engine.isa().isa);
  BlockRunner runner(product, program, lister, scratch.data(), /*dry=*/true);
  // The blocks at the corners have every kind of tile.
  for (const int64_t row : {int64_t{0}, program.row_blocks - 1}) {
    for (const int64_t col : {int64_t{0}, program.col_blocks - 1})
      KILN_RETURN_IF_ERROR(runner.Run(row * program.col_blocks + col));
  }
  description.listing = lister.listing();
  return description;
}

}  // namespace kiln
