#include "kiln/ops/matmul/grouped_matmul.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resource_checks.h"

namespace kiln {
namespace {

using Groups = absl::Span<const MatMulGroup>;

absl::Status InGroup(size_t index, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), StringPrintf("MatMulGroups: group %d: %s", index, status.message())};
}

absl::Status CheckPlans(Groups groups) {
  for (size_t i = 0; i < groups.size(); ++i) {
    if (groups[i].plan == nullptr) return InGroup(i, absl::InvalidArgumentError("it has no plan."));
    if (&EngineOf(groups[i].plan->context()) != &EngineOf(groups[0].plan->context())) {
      return InGroup(i, absl::InvalidArgumentError(
                            "its plan has another context than group 0's. Make all from one."));
    }
  }
  return absl::OkStatus();
}

// The addresses from the first byte of some views to the last.
class Hull {
 public:
  void Add(const TensorView& view) {
    if (view.layout().HasZeroExtent()) return;
    const Range own = AddressesOf(view);
    range_ = {std::min(range_.begin, own.begin), std::max(range_.end, own.end)};
  }
  bool Meets(const TensorView& view) const {
    if (view.layout().HasZeroExtent()) return false;
    const Range own = AddressesOf(view);
    return own.begin < range_.end && range_.begin < own.end;
  }

 private:
  static Range AddressesOf(const TensorView& view) {
    const Range bytes = internal::ByteBounds(view.layout());
    const auto origin = reinterpret_cast<intptr_t>(view.data());
    return {origin + bytes.begin, origin + bytes.end};
  }

  Range range_ = {INT64_MAX, INT64_MIN};
};

// Each group has been checked alone. The hull spares the usual calls a comparison of every pair.
absl::Status CheckApart(Groups groups) {
  Hull outputs;
  const auto check = [&](size_t own, const char* name, const TensorView& view, size_t others) {
    for (size_t i = outputs.Meets(view) ? 0 : others; i < others; ++i) {
      const MutableView& c = groups[i].c;
      if (i != own &&
          FindOverlap(c.data(), c.layout(), view.data(), view.layout()) != Overlap::kNo) {
        return InGroup(own, absl::InvalidArgumentError(StringPrintf(
                                "%s shares elements with the output of group %d. Groups run at "
                                "once, so give each output its own memory.",
                                name, i)));
      }
    }
    return absl::OkStatus();
  };
  for (size_t i = 0; i < groups.size(); ++i) {
    KILN_RETURN_IF_ERROR(check(i, "the output", groups[i].c, i));
    outputs.Add(groups[i].c);
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    const Input& a = groups[i].a;
    if (a.kind() == InputKind::kStrided)
      KILN_RETURN_IF_ERROR(check(i, "A", {a.data(), a.layout()}, groups.size()));
    for (const TensorView& operand : groups[i].operands) {
      if (operand.layout().Validate().ok())  // An empty place holds no operand.
        KILN_RETURN_IF_ERROR(check(i, "an operand", operand, groups.size()));
    }
  }
  return absl::OkStatus();
}

// Cuts each group into as few shares as keep the threads evenly loaded, since each share of a group
// packs its rows again.
class Division {
 public:
  Division(Groups groups, int shares)
      : groups_(groups),
        threads_(shares > 0 ? shares : EngineOf(groups[0].plan->context()).threads()) {
    // Less than this is done before another thread has woken.
    constexpr double kWorkPerTask = 1 << 19;
    for (const MatMulGroup& group : groups) total_ += WorkOf(group);
    if (shares == 0)
      threads_ = static_cast<int>(std::clamp<double>(total_ / kWorkPerTask, 1, threads_));
  }

  int threads() const { return threads_; }

  // Calls visit(group, its share and shares, where in 0..1 of all the work that share lies).
  template <typename Visit>
  absl::Status ForEachShare(Visit visit) const {
    constexpr double kSharesPerThread = 4;
    double done = 0;
    for (size_t i = 0; i < groups_.size(); ++i) {
      if (groups_[i].c.layout().HasZeroExtent()) continue;
      const double part = WorkOf(groups_[i]) / total_;
      const int shares = static_cast<int>(
          std::clamp<double>(std::ceil(kSharesPerThread * threads_ * part), 1, threads_));
      for (int share = 0; share < shares; ++share) {
        KILN_RETURN_IF_ERROR(InGroup(
            i, visit(groups_[i], Resources{share, shares}, done + part * (share + 0.5) / shares)));
      }
      done += part;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> ScratchBytesPerThread() const {
    int64_t most = 0;
    KILN_RETURN_IF_ERROR(ForEachShare([&](const MatMulGroup& group, Resources part, double) {
      if (part.share > 0) return absl::OkStatus();
      const absl::StatusOr<int64_t> bytes =
          group.plan->ScratchBytes(group.a, group.c, group.operands, part.shares);
      most = std::max(most, bytes.value_or(0));
      return bytes.status();
    }));
    return most;
  }

 private:
  // In multiplications. Reading the weights takes about as long as four rows do.
  static double WorkOf(const MatMulGroup& group) {
    if (group.c.layout().HasZeroExtent()) return 0;
    const PackedWeights& weights = group.plan->weights();
    double outputs = 1;
    for (const int64_t extent : group.c.layout().shape()) outputs *= static_cast<double>(extent);
    return std::max({outputs, 4 * static_cast<double>(weights.n()), 1.0}) *
           static_cast<double>(weights.k() + 1);
  }

  Groups groups_;
  int threads_;
  double total_ = 0;
};

}  // namespace

absl::Status MatMulGroups(Groups groups, const Resources& resources) try {
  KILN_RETURN_IF_ERROR(CheckShare("MatMulGroups", resources.share, resources.shares));
  if (groups.empty()) return absl::OkStatus();
  KILN_RETURN_IF_ERROR(CheckPlans(groups));
  for (size_t i = 0; i < groups.size(); ++i) {
    const MatMulGroup& group = groups[i];
    KILN_RETURN_IF_ERROR(InGroup(i, group.plan->Check(group.a, group.c, group.operands)));
  }
  KILN_RETURN_IF_ERROR(CheckApart(groups));

  const Division division(groups, resources.shares);
  const int tasks = resources.shares > 0 ? 1 : division.threads();
  int64_t task_bytes = 0;
  if (resources.scratch.data() != nullptr) {
    KILN_ASSIGN_OR_RETURN(task_bytes, division.ScratchBytesPerThread());
    KILN_RETURN_IF_ERROR(CheckScratch("MatMulGroups", resources, tasks * task_bytes));
  }
  std::atomic<int64_t> next = 0;
  return EngineOf(groups[0].plan->context()).RunTasks(tasks, [&](int task) {
    int64_t index = 0;
    int64_t claimed = -1;
    return division.ForEachShare([&](const MatMulGroup& group, Resources part, double position) {
      // A host's shares cannot see each other, so each takes a fixed stretch of the work.
      if (claimed < index) claimed = next++;
      const bool own = resources.shares > 0
                           ? std::min(static_cast<int>(position * resources.shares),
                                      resources.shares - 1) == resources.share
                           : claimed == index;
      ++index;
      part.scratch = resources.scratch.subspan(task * task_bytes, task_bytes);
      return own ? group.plan->Run(group.a, group.c, group.operands, part) : absl::OkStatus();
    });
  });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<int64_t> MatMulGroupsScratchBytes(Groups groups, int shares) try {
  KILN_RETURN_IF_ERROR(CheckShare("MatMulGroups", 0, shares));
  if (groups.empty()) return 0;
  KILN_RETURN_IF_ERROR(CheckPlans(groups));
  const Division division(groups, shares);
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, division.ScratchBytesPerThread());
  return shares > 0 ? bytes : bytes * division.threads();
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
