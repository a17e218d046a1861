#include "kiln/ops/conv/transposed/sliding_transposed.h"

#include <algorithm>
#include <cstring>

#include "absl/hash/hash.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/conv/transposed/sliding_transposed_loop.h"
#include "kiln/ops/runtime/verbose.h"

namespace kiln {
namespace {

// A plane of a phase's taps is one window of a kernel, which is unrolled.
constexpr int64_t kMostPhaseWindowSide = 7;
// These bound a box's inputs and its outputs, however few cells it has.
constexpr int64_t kMostCellInputs = 256;
constexpr int64_t kMostSlidingPhases = 1024;

}  // namespace

bool SlidingTransposed::Suits(const Context& context, const TransposedShape& shape) {
  const auto& [z, y, x] = shape.spatial;
  const int64_t lanes = EngineOf(context).Family(ProductKind::kF32).lanes;
  return IsFloat(shape.filter.dtype) && !shape.filter.HasZeroExtent() && shape.groups > 1 &&
         std::max(shape.channels, shape.outputs) <= lanes &&
         std::max(y.TapsOf(0), x.TapsOf(0)) <= kMostPhaseWindowSide &&
         shape.most_taps() * shape.channels <= kRunDepth &&
         (z.overlap() + 1) * (y.overlap() + 1) * (x.overlap() + 1) <= kMostCellInputs &&
         z.stride * y.stride * x.stride <= kMostSlidingPhases;
}

SlidingTransposed::SlidingTransposed(const Context& context, const TransposedShape& shape,
                                     const TensorView& filter)
    : context_(context),
      shape_(shape),
      family_(EngineOf(context).Family(ProductKind::kF32)),
      block_groups_(
          std::min(shape.groups, family_.lanes / std::max(shape.channels, shape.outputs))),
      filter_(filter) {}

template <typename Visit>
void SlidingTransposed::ForEachWeight(Range some, const Layout& layout, Visit visit) const {
  const int64_t block_floats = block_bytes() / int64_t{sizeof(float)};
  shape_.ForEachTap(layout, [&](int64_t offset, int64_t place) {
    for (int64_t block = some.begin; block < some.end; ++block) {
      const int64_t first_group = block * block_groups_;
      for (int64_t i = 0; i < std::min(block_groups_, shape_.groups - first_group); ++i) {
        for (int64_t channel = 0; channel < shape_.channels; ++channel) {
          const int64_t from =
              offset + ((first_group + i) * shape_.channels + channel) * layout.strides[0];
          const int64_t to = (block - some.begin) * block_floats +
                             (place * shape_.channels + channel) * family_.lanes +
                             i * shape_.outputs;
          for (int64_t out = 0; out < shape_.outputs; ++out)
            visit(from + out * layout.strides[shape_.axes.channel], to + out);
        }
      }
    }
  });
}

const std::byte* SlidingTransposed::Blocks(Range some, std::byte* scratch) const {
  if (is_packed()) return packed_.data() + some.begin * block_bytes();
  std::memset(scratch, 0, some.size() * block_bytes());
  ForEachWeight(some, shape_.filter, [&](int64_t offset, int64_t index) {
    if (filter_.dtype() == DType::kF32)
      std::memcpy(scratch + 4 * index, filter_.data() + 4 * offset, 4);
    else
      WriteElement(scratch, DType::kF32, index,
                   ReadElement(filter_.data(), filter_.dtype(), offset));
  });
  return scratch;
}

absl::Status SlidingTransposed::Pack() {
  KILN_ASSIGN_OR_RETURN(Blob packed, Blob::Allocate(blocks() * block_bytes()));
  KILN_RETURN_IF_ERROR(EngineOf(context_).RunTasks(1, [&](int) {
    Blocks({0, blocks()}, packed.data());
    return absl::OkStatus();
  }));
  packed_ = std::move(packed);
  filter_ = {};
  return absl::OkStatus();
}

absl::Status SlidingTransposed::Unpack(const MutableView& filter) const {
  ForEachWeight({0, blocks()}, filter.layout(), [&](int64_t offset, int64_t index) {
    std::memcpy(filter.data() + 4 * offset, packed_.data() + 4 * index, 4);
  });
  return absl::OkStatus();
}

absl::Status SlidingTransposed::Run(const TransposedCall& call, const Resources& resources) const {
  Engine& engine = EngineOf(context_);
  const SlidingTransposedSchedule schedule(engine, *this, call, resources.shares);
  ReportPlanIfNew(engine, absl::HashOf(schedule.cells, schedule.boxes, schedule.units.task_bytes),
                  [&] { return schedule.Describe(engine).summary; });
  return RunWorkUnits(engine, kConvTransposeName, schedule.units, resources,
                      [&](NextUnit next, std::byte* scratch) {
                        SlidingTransposedLoop loop(schedule, engine.cache(), scratch);
                        while (const std::optional<int64_t> unit = next()) loop.Run(*unit);
                        return absl::OkStatus();
                      });
}

absl::StatusOr<int64_t> SlidingTransposed::ScratchBytes(const TransposedCall& call,
                                                        int shares) const {
  return SlidingTransposedSchedule(EngineOf(context_), *this, call, shares)
      .units.ScratchBytes(shares);
}

absl::StatusOr<Description> SlidingTransposed::Describe(const TransposedCall& call) const {
  const Engine& engine = EngineOf(context_);
  return SlidingTransposedSchedule(engine, *this, call, /*shares=*/0).Describe(engine);
}

}  // namespace kiln
