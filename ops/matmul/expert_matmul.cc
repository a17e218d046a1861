// Every share sorts the routes by expert for itself, so that none waits for another. The chosen
// experts' costs are laid end to end and each share takes an equal stretch, cutting by columns an
// expert that lies across its edge. It copies an expert's rows of A together, multiplies them into
// a block of scratch, and copies the block's rows to their places in C. An expert with one row, as
// in decoding, needs neither copy.

#include "kiln/ops/matmul/expert_matmul.h"

#include <algorithm>
#include <cmath>
#include <cstring>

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
// Experts are cut at multiples of this, which every kernel's tile divides.
constexpr int64_t kExpertCutCols = 64;
// Reading an expert's weights takes about as long as multiplying this many rows.
constexpr int64_t kRowsToReadExpert = 4;
// Fewer multiplications than this are done before another thread has woken.
constexpr double kExpertWorkPerTask = 1 << 19;

struct ExpertRoute {
  int32_t expert;
  int32_t route;

  friend auto operator<=>(const ExpertRoute&, const ExpertRoute&) = default;
};
using ExpertRoutes = absl::Span<const ExpertRoute>;

// A call's products, and one share's scratch:
//
//     | sorted routes | gathered rows of A | block of C | the products' own |
class ExpertProducts {
 public:
  explicit ExpertProducts(const ExpertCall& call)
      : call_(call), most_rows_(std::min(call.routes(), kExpertBlockRows)) {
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

  // The most that this call's products ask for. It sorts in `scratch`, which has own_bytes().
  absl::StatusOr<int64_t> ProductBytesOfShare(int share, int shares, std::byte* scratch) const {
    int64_t most = 0;
    KILN_RETURN_IF_ERROR(ForEachBlock(
        Sort(Aligned(scratch)), share, shares, [&](ExpertRoutes rows, Range columns, bool) {
          if (rows[0].expert < 0) return absl::OkStatus();
          const absl::StatusOr<int64_t> bytes = ProductBytes(std::ssize(rows), columns);
          most = std::max(most, bytes.value_or(0));
          return bytes.status();
        }));
    return most;
  }

  // `scratch` has own_bytes(). If `for_products` is null, they use the thread's.
  absl::Status RunShare(int share, int shares, std::byte* scratch,
                        absl::Span<std::byte> for_products) const {
    scratch = Aligned(scratch);
    return ForEachBlock(Sort(scratch), share, shares,
                        [&](ExpertRoutes rows, Range columns, bool new_rows) {
                          return RunBlock(rows, columns, new_rows, scratch, for_products);
                        });
  }

 private:
  int64_t gathered_at() const {
    return RoundUp(call_.routes() * int64_t{sizeof(ExpertRoute)}, kCacheLineBytes);
  }
  int64_t block_at() const { return gathered_at() + most_rows_ * gathered_stride_; }
  int64_t products_at() const {
    return block_at() + most_rows_ * std::min(call_.first().n(), kExpertBlockCols) * output_bytes();
  }
  int64_t output_bytes() const { return BytesOf(call_.c.dtype()); }

  static std::byte* Aligned(std::byte* scratch) {
    return scratch + -reinterpret_cast<uintptr_t>(scratch) % kCacheLineBytes;
  }

  ExpertRoutes Sort(std::byte* scratch) const {
    const absl::Span<ExpertRoute> routes(reinterpret_cast<ExpertRoute*>(scratch), call_.routes());
    for (int32_t i = 0; i < call_.routes(); ++i) routes[i] = {call_.ExpertOf(i), i};
    std::ranges::sort(routes);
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
  absl::Status ForEachBlock(ExpertRoutes sorted, int share, int shares, Visit visit) const {
    const int64_t n = call_.first().n();
    double total = 0;
    for (ExpertRoutes rest = sorted; !rest.empty();) total += CostOf(TakeExpert(rest));
    double done = 0;
    while (!sorted.empty()) {
      const ExpertRoutes expert = TakeExpert(sorted);
      const auto first_column_of = [&](int of_share) {
        const double part = std::clamp((total * of_share / shares - done) / CostOf(expert), 0., 1.);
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

int ExpertTasks(const ExpertCall& call, int shares) {
  if (shares > 0) return 1;
  const double work = static_cast<double>(std::max(call.routes(), kRowsToReadExpert)) *
                      static_cast<double>(call.first().n()) * static_cast<double>(call.first().k());
  return static_cast<int>(
      std::clamp<double>(work / kExpertWorkPerTask, 1, EngineOf(call.context).threads()));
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
  const int shares = std::max(tasks, resources.shares);
  const Borrowed<ExpertScratch> kept;
  std::byte* scratch = resources.scratch.data();
  int64_t product_bytes = 0;
  if (scratch == nullptr) {
    KILN_RETURN_IF_ERROR(kept->blob.Ensure(tasks * products.own_bytes()));
    scratch = kept->blob.data();
  } else {
    KILN_RETURN_IF_ERROR(CheckScratch(kExpertsCall, resources, tasks * products.own_bytes()));
    for (int task = 0; task < tasks; ++task) {
      KILN_ASSIGN_OR_RETURN(const int64_t bytes,
                            products.ProductBytesOfShare(resources.share + task, shares, scratch));
      product_bytes = std::max(product_bytes, bytes);
    }
    KILN_RETURN_IF_ERROR(
        CheckScratch(kExpertsCall, resources, tasks * (products.own_bytes() + product_bytes)));
  }
  return EngineOf(context).RunTasks(tasks, [&](int task) {
    std::byte* const own = scratch + task * (products.own_bytes() + product_bytes);
    return products.RunShare(
        resources.share + task, shares, own,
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
