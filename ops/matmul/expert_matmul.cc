// Every share sorts the routes by expert for itself, so that none waits for another. The chosen
// experts' costs are laid end to end and each share takes an equal stretch, cutting by columns an
// expert that lies across its edge. It copies an expert's rows of A together, multiplies them into
// a block of scratch, and copies the block's rows to their places in C. An expert with one row, as
// in decoding, needs neither copy. The context's own threads take such shares one after another.

#include "kiln/ops/matmul/expert_matmul.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/matmul/expert_call.h"
#include "kiln/ops/matmul/matmul.h"
#include "kiln/ops/matmul/quantized_activations.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/storage/input/gemm_operand.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

constexpr const char* kExpertsCall = "MatMulExperts";

// The most that one product writes: as f32, 512 KiB, which is still in cache when it is copied out.
constexpr int64_t kExpertBlockRows = 256;
constexpr int64_t kExpertBlockCols = 512;
// Experts are cut between panels.
constexpr int64_t kExpertCutCols = 16;
// Reading an expert's weights takes about as long as multiplying this many rows.
constexpr int64_t kRowsToReadExpert = 4;
// Fewer multiplications than this are done before another thread has woken.
constexpr double kExpertWorkPerTask = 1 << 19;
// The context's threads take the work in up to this many shares each, so that a fast one can take
// more. Each has at least this many multiplications, to repay copying its rows.
constexpr int kExpertSharesPerTask = 8;
constexpr double kExpertWorkPerShare = 1 << 22;

struct ExpertRoute {
  int32_t expert;
  int32_t route;
};
using ExpertRoutes = absl::Span<const ExpertRoute>;

// A call's products, and one share's scratch:
//
//     | sorted routes | counts | gathered rows of A | block of C | the products' own |
class ExpertProducts {
 public:
  explicit ExpertProducts(const ExpertCall& call)
      : call_(call), most_rows_(std::min(call.routes(), kExpertBlockRows)) {
    options_.fast_math = call.options.fast_math;
    if (!call.options.quantize_activations) options_.quantization.quantize_activations = false;
    const Layout& a = call.a.layout();
    if (call.a.kind() == InputKind::kQuantized) {
      source_stride_ = row_bytes_ = gathered_stride_ =
          GemmOperandOf(call.a, /*is_weights=*/false).packed->panel_bytes;
    } else {
      source_stride_ = a.strides[0] * BytesOf(a.dtype);
      row_bytes_ = a.extents[1] * BytesOf(a.dtype);
      // An odd number of cache lines, so that a tile's rows fall in different cache sets.
      gathered_stride_ = (CeilDiv(row_bytes_, kCacheLineBytes) | 1) * kCacheLineBytes;
    }
  }

  // With room to align it.
  int64_t own_bytes() const { return kCacheLineBytes + products_at(); }

  // The most that any product asks for, on top of own_bytes().
  absl::StatusOr<int64_t> MostProductBytes() const {
    const int64_t n = call_.first().n();
    int64_t most = 0;
    for (int64_t cut = kExpertCutCols; cut < n + kExpertCutCols; cut += kExpertCutCols) {
      // Stretches of this many cuts, at the start of an expert and at its end.
      for (const Range columns :
           {Range{0, std::min(cut, n)}, {RoundUp(n, kExpertCutCols) - cut, n}}) {
        for (int64_t rows = cut <= kExpertBlockCols ? most_rows_ : 1; rows > 0; --rows) {
          KILN_ASSIGN_OR_RETURN(const int64_t bytes, ProductBytes(rows, columns));
          most = std::max(most, bytes);
        }
      }
    }
    return most;
  }

  // The most that this call's products ask for, in some of the shares. It sorts in `scratch`, which
  // has own_bytes().
  absl::StatusOr<int64_t> ProductBytesOf(Range some, int shares, std::byte* scratch) const {
    int64_t most = 0;
    const ExpertRoutes sorted = Sort(Aligned(scratch));
    for (int64_t share = some.begin; share < some.end; ++share) {
      KILN_RETURN_IF_ERROR(
          ForEachBlock(sorted, share, shares, [&](ExpertRoutes rows, Range columns, bool) {
            if (rows[0].expert < 0) return absl::OkStatus();
            const absl::StatusOr<int64_t> bytes = ProductBytes(std::ssize(rows), columns);
            most = std::max(most, bytes.value_or(0));
            return bytes.status();
          }));
    }
    return most;
  }

  // Runs the first of `some` shares, and then those that it can take from `next`. `scratch` has
  // own_bytes(). If `for_products` is null, they use the thread's.
  absl::Status RunShares(Range some, std::atomic<int64_t>& next, int shares, std::byte* scratch,
                         absl::Span<std::byte> for_products) const {
    scratch = Aligned(scratch);
    const ExpertRoutes sorted = Sort(scratch);
    for (int64_t share = some.begin; share < some.end; share = next++) {
      KILN_RETURN_IF_ERROR(
          ForEachBlock(sorted, share, shares, [&](ExpertRoutes rows, Range columns, bool new_rows) {
            return RunBlock(rows, columns, new_rows, scratch, for_products);
          }));
    }
    return absl::OkStatus();
  }

 private:
  int64_t counts_at() const { return call_.routes() * int64_t{sizeof(ExpertRoute)}; }
  int64_t count_slots() const { return std::ssize(call_.experts) + 1; }  // One is for id -1.
  int64_t gathered_at() const {
    return RoundUp(counts_at() + count_slots() * int64_t{sizeof(int32_t)}, kCacheLineBytes);
  }
  int64_t block_at() const { return gathered_at() + most_rows_ * gathered_stride_; }
  int64_t products_at() const {
    return block_at() + most_rows_ * std::min(call_.first().n(), kExpertBlockCols) * output_bytes();
  }
  int64_t output_bytes() const { return BytesOf(call_.c.dtype()); }

  static std::byte* Aligned(std::byte* scratch) {
    return scratch + -reinterpret_cast<uintptr_t>(scratch) % kCacheLineBytes;
  }

  // By counting, since every share pays for it.
  ExpertRoutes Sort(std::byte* scratch) const {
    const absl::Span<ExpertRoute> routes(reinterpret_cast<ExpertRoute*>(scratch), call_.routes());
    const absl::Span<int32_t> places(reinterpret_cast<int32_t*>(scratch + counts_at()),
                                     count_slots());
    std::ranges::fill(places, 0);
    call_.ForEachRoute([&](int32_t /*route*/, int32_t id) { ++places[id + 1]; });
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
    call_.ForEachRoute([&](int32_t route, int32_t id) { routes[places[id + 1]++] = {id, route}; });
    return routes;
  }

  // Removes the routes of the first expert, and returns them.
  static ExpertRoutes TakeExpert(ExpertRoutes& sorted) {
    size_t count = 1;
    while (count < sorted.size() && sorted[count].expert == sorted[0].expert) ++count;
    const ExpertRoutes taken = sorted.first(count);
    sorted.remove_prefix(count);
    return taken;
  }

  static double CostOf(ExpertRoutes expert) {
    return expert[0].expert < 0
               ? 1
               : static_cast<double>(std::max<int64_t>(std::ssize(expert), kRowsToReadExpert));
  }

  // Calls visit(routes of one expert, columns, whether the routes differ from the last block's).
  template <typename Visit>
  absl::Status ForEachBlock(ExpertRoutes sorted, int64_t share, int shares, Visit visit) const {
    const int64_t n = call_.first().n();
    double total = 0;
    for (ExpertRoutes rest = sorted; !rest.empty();) total += CostOf(TakeExpert(rest));
    double done = 0;
    while (!sorted.empty()) {
      const ExpertRoutes expert = TakeExpert(sorted);
      const auto first_column_of = [&](int64_t of_share) {
        const double part = std::clamp(
            (total * static_cast<double>(of_share) / shares - done) / CostOf(expert), 0., 1.);
        const auto cuts = static_cast<double>(CeilDiv(n, kExpertCutCols));
        return std::min<int64_t>(n, std::llround(part * cuts) * kExpertCutCols);
      };
      const Range own = {first_column_of(share), first_column_of(share + 1)};
      done += CostOf(expert);
      const int64_t count = std::ssize(expert);
      const int64_t blocks = CeilDiv(count, kExpertBlockRows);
      const int64_t width = count == 1 ? n : kExpertBlockCols;
      for (int64_t i = 0; i < blocks; ++i) {
        const int64_t first = count * i / blocks;
        const ExpertRoutes rows = expert.subspan(first, count * (i + 1) / blocks - first);
        for (int64_t col = own.begin; col < own.end; col += width)
          KILN_RETURN_IF_ERROR(
              visit(rows, Range{col, std::min(own.end, col + width)}, col == own.begin));
      }
    }
    return absl::OkStatus();
  }

  // `rows` rows like A's, gathered_stride_ apart.
  absl::StatusOr<Input> InputAt(const std::byte* data, int64_t rows) const {
    const DType dtype = call_.a.layout().dtype;
    const int64_t k = call_.first().k();
    if (call_.a.kind() == InputKind::kStrided)
      return TensorView(data, {dtype, 2, {}, {rows, k}, {gathered_stride_ / BytesOf(dtype), 1}});
    KILN_ASSIGN_OR_RETURN(const QuantizedActivations quantized,
                          QuantizedActivations::Wrap(
                              call_.context, call_.first().weight_format(), rows, k,
                              absl::MakeSpan(const_cast<std::byte*>(data), rows * row_bytes_)));
    return static_cast<const Input&>(quantized);
  }

  MutableView OutputAt(std::byte* data, int64_t rows, int64_t cols) const {
    return {data, {call_.c.dtype(), 2, {}, {rows, cols}, {cols, 1}}};
  }

  absl::StatusOr<int64_t> ProductBytes(int64_t rows, Range columns) const {
    KILN_ASSIGN_OR_RETURN(const Input a, InputAt(nullptr, rows));
    KILN_ASSIGN_OR_RETURN(const PackedWeights w, call_.first().Columns(columns));
    return MatMulScratchBytes(call_.context, a, w, OutputAt(nullptr, rows, columns.size()),
                              options_,
                              /*shares=*/1);
  }

  absl::Status RunBlock(ExpertRoutes rows, Range columns, bool new_rows, std::byte* scratch,
                        absl::Span<std::byte> for_products) const {
    const int64_t count = std::ssize(rows);
    const int64_t bytes = columns.size() * output_bytes();
    const auto source = [&](int64_t i) {
      return call_.a.data() + call_.InputRowOf(rows[i].route) * source_stride_;
    };
    const auto target = [&](int64_t i) { return call_.OutputOf(rows[i].route, columns.begin); };
    if (rows[0].expert < 0) {
      for (int64_t i = 0; i < count; ++i) std::memset(target(i), 0, bytes);
      return absl::OkStatus();
    }
    KILN_ASSIGN_OR_RETURN(const PackedWeights w, call_.experts[rows[0].expert]->Columns(columns));
    const auto multiply = [&](const std::byte* from, std::byte* to) -> absl::Status {
      KILN_ASSIGN_OR_RETURN(const Input a, InputAt(from, count));
      return MatMul(call_.context, a, w, OutputAt(to, count, columns.size()), options_,
                    {.shares = 1, .scratch = for_products});
    };
    if (count == 1) return multiply(source(0), target(0));

    std::byte* const gathered = scratch + gathered_at();
    std::byte* const block = scratch + block_at();
    for (int64_t i = 0; new_rows && i < count; ++i)
      std::copy_n(source(i), row_bytes_, gathered + i * gathered_stride_);
    KILN_RETURN_IF_ERROR(multiply(gathered, block));
    for (int64_t i = 0; i < count; ++i) std::memcpy(target(i), block + i * bytes, bytes);
    return absl::OkStatus();
  }

  const ExpertCall& call_;
  MatMulOptions options_;
  int64_t most_rows_;
  int64_t row_bytes_;
  int64_t source_stride_;  // These two count bytes.
  int64_t gathered_stride_;
};

double ExpertWork(const ExpertCall& call) {
  return static_cast<double>(std::max(call.routes(), kRowsToReadExpert)) *
         static_cast<double>(call.first().n()) * static_cast<double>(call.first().k());
}

int ExpertTasks(const ExpertCall& call, int shares) {
  if (shares > 0) return 1;
  return static_cast<int>(std::clamp<double>(ExpertWork(call) / kExpertWorkPerTask, 1,
                                             EngineOf(call.context).threads()));
}

int SharesOfTasks(const ExpertCall& call, int tasks) {
  if (tasks == 1) return 1;
  const double each = ExpertWork(call) / tasks / kExpertWorkPerShare;
  return tasks * static_cast<int>(std::clamp<double>(each, 1, kExpertSharesPerTask));
}

struct ExpertScratch {
  Blob blob;
};

}  // namespace

absl::Status MatMulExperts(const Context& context, const Input& a,
                           absl::Span<const PackedWeights* const> experts, const TensorView& ids,
                           const MutableView& c, const ExpertOptions& options,
                           const Resources& resources) try {
  const ExpertCall call = {context, a, experts, ids, c, options};
  KILN_RETURN_IF_ERROR(CheckShare(kExpertsCall, resources.share, resources.shares));
  KILN_RETURN_IF_ERROR(call.CheckShapes());
  if (c.layout().HasZeroExtent()) return absl::OkStatus();
  KILN_RETURN_IF_ERROR(call.CheckData());

  const ExpertProducts products(call);
  const int tasks = ExpertTasks(call, resources.shares);
  const int shares = resources.shares > 0 ? resources.shares : SharesOfTasks(call, tasks);
  const Range own_shares = {resources.share, resources.shares > 0 ? resources.share + 1 : shares};
  const Borrowed<ExpertScratch> kept;
  std::byte* scratch = resources.scratch.data();
  int64_t product_bytes = 0;
  if (scratch == nullptr) {
    KILN_RETURN_IF_ERROR(kept->blob.Ensure(tasks * products.own_bytes()));
    scratch = kept->blob.data();
  } else {
    KILN_RETURN_IF_ERROR(CheckScratch(kExpertsCall, resources, tasks * products.own_bytes()));
    KILN_ASSIGN_OR_RETURN(product_bytes, products.ProductBytesOf(own_shares, shares, scratch));
    KILN_RETURN_IF_ERROR(
        CheckScratch(kExpertsCall, resources, tasks * (products.own_bytes() + product_bytes)));
  }
  std::atomic<int64_t> next = own_shares.begin + tasks;
  return EngineOf(context).RunTasks(tasks, [&](int task) {
    std::byte* const own = scratch + task * (products.own_bytes() + product_bytes);
    return products.RunShares(
        {own_shares.begin + task, own_shares.end}, next, shares, own,
        absl::MakeSpan(product_bytes > 0 ? own + products.own_bytes() : nullptr, product_bytes));
  });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<int64_t> MatMulExpertsScratchBytes(const Context& context, const Input& a,
                                                  absl::Span<const PackedWeights* const> experts,
                                                  const TensorView& ids, const MutableView& c,
                                                  const ExpertOptions& options, int shares) try {
  const ExpertCall call = {context, a, experts, ids, c, options};
  KILN_RETURN_IF_ERROR(CheckShare(kExpertsCall, 0, shares));
  KILN_RETURN_IF_ERROR(call.CheckShapes());
  if (c.layout().HasZeroExtent()) return 0;
  const ExpertProducts products(call);
  KILN_ASSIGN_OR_RETURN(const int64_t product_bytes, products.MostProductBytes());
  return ExpertTasks(call, shares) * (products.own_bytes() + product_bytes);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
