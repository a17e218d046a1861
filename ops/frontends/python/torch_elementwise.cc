// kiln.torch's activations, RMS normalisation and rotary position embedding.
//
// PyTorch computes an activation with one formula for whole vectors and another for the elements
// that are left over, so a value's bits depend on where it lies in the batch. Here they don't.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <initializer_list>
#include <numeric>

#include "kiln/ops/frontends/python/steps.h"
#include "kiln/ops/frontends/python/torch_host.h"

namespace kiln::python {
namespace {

// The elements in one task. It is PyTorch's own grain for elementwise work.
constexpr int64_t kElementsInTask = 32768;

// Calls `work` on ranges of at most `step` items, on the host's threads if there are several.
void ForEachStretch(const HostContext& host, int64_t items, int64_t step,
                    absl::FunctionRef<void(Range)> work) {
  const int tasks = static_cast<int>((items + step - 1) / step);
  const auto task = [&](int i) { work({i * step, std::min(items, (i + 1) * step)}); };
  if (tasks > 1 && host.executor != nullptr) return host.executor->ParallelFor(tasks, task);
  for (int i = 0; i < tasks; ++i) task(i);
}

// An activation on its own is the epilogue of a product of zeros, so it has the bits that it has
// when it is fused into a layer. The elements are taken as rows of this many, whatever their shape.
constexpr int64_t kActivationCols = 64;

absl::Status ActivateRows(const Context& context, Steps::Append activation, const TensorView& x,
                          const MutableView& y, int64_t first, int64_t rows, int64_t cols) {
  if (rows == 0 || cols == 0) return absl::OkStatus();
  static constexpr std::array<float, std::max(kActivationCols, kElementsInTask / kActivationCols)>
      kZeros = {};
  Layout layout = View(kZeros.data(), rows, cols, kActivationCols).layout();
  layout.dtype = x.dtype();
  const int64_t offset = first * BytesOf(x.dtype());
  MatMulOptions options;
  (options.epilogue.Add(TensorView(x.data() + offset, layout)).*activation)();
  return MatMul(context, View(kZeros.data(), rows, 1), View(kZeros.data(), 1, cols),
                MutableView(y.data() + offset, layout), options, {.shares = 1});
}

// The two have the same layout, without gaps or overlaps, and may be the same tensor.
void TorchActivate(nb::handle input, nb::handle name, nb::handle out) {
  TorchCall call;
  const Steps::Append activation = ReadActivation(name);
  const TensorView x = call.Read("input", input);
  const MutableView y = call.Writable(out);
  const int64_t count = x.rank() == 0 ? 1 : Check(x.layout().ElementCount());
  int64_t span = 1;
  bool is_alike = x.dtype() == y.dtype() && x.layout().shape() == y.layout().shape();
  for (int axis = 0; is_alike && axis < x.rank(); ++axis) {
    is_alike = x.extent(axis) == 1 || x.layout().strides[axis] == y.layout().strides[axis];
    span += (x.extent(axis) - 1) * x.layout().strides[axis];
  }
  if (count != 0 && (!is_alike || span != count))
    Raise(PyExc_ValueError, "input and out must be dense, and of the same layout.");
  const Context& context = call.host().context;
  WithoutGil([&] {
    absl::Status first_error;
    std::atomic<bool> has_failed = false;
    ForEachStretch(call.host(), count, kElementsInTask, [&](Range range) {
      const int64_t size = range.end - range.begin;
      const int64_t rest = size % kActivationCols;
      absl::Status status = ActivateRows(context, activation, x, y, range.begin,
                                         size / kActivationCols, kActivationCols);
      status.Update(ActivateRows(context, activation, x, y, range.end - rest, 1, rest));
      if (!status.ok() && !has_failed.exchange(true)) first_error = status;
    });
    return first_error;
  });
}

// The squares are summed in this many chains, which the compiler keeps in vectors.
constexpr int kNormChains = 16;

void NormalizeRow(const float* __restrict x, const float* __restrict weight, int64_t size,
                  float epsilon, float offset, float* __restrict y) {
  const int64_t whole = size - size % kNormChains;
  std::array<float, kNormChains> sums = {};
  for (int64_t i = 0; i < whole; i += kNormChains) {
#pragma GCC unroll 16
    for (int j = 0; j < kNormChains; ++j) sums[j] += x[i + j] * x[i + j];
  }
  double total = std::accumulate(sums.begin(), sums.end(), 0.0);
  for (int64_t i = whole; i < size; ++i) total += x[i] * x[i];
  const auto scale = static_cast<float>(1 / std::sqrt(total / static_cast<double>(size) + epsilon));
  for (int64_t i = 0; i < whole; i += kNormChains) {
#pragma GCC unroll 16
    for (int j = 0; j < kNormChains; ++j) y[i + j] = x[i + j] * scale * (weight[i + j] + offset);
  }
  for (int64_t i = whole; i < size; ++i) y[i] = x[i] * scale * (weight[i] + offset);
}

absl::Span<const float> ContiguousFloats(const char* name, const TensorView& view) {
  if (view.dtype() != DType::kF32) Raise(PyExc_TypeError, "RMS normalisation takes float32.");
  const absl::Span<const std::byte> bytes = BytesOfView(name, view);
  return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
}

// x / sqrt(mean(x * x) + epsilon) * (weight + offset), along the last axis.
nb::object TorchRmsNorm(nb::handle input, nb::handle weights, float epsilon, float offset) {
  TorchCall call;
  const TensorView view = call.Read("input", input);
  const absl::Span<const float> x = ContiguousFloats("input", view);
  const absl::Span<const float> weight = ContiguousFloats("weight", call.Read("weight", weights));
  const int64_t size = std::ssize(weight);
  if (size == 0 || view.rank() == 0 || view.layout().shape().back() != size)
    Raise(PyExc_ValueError, "The last axis of input must have an element for each weight.");
  auto* const y = reinterpret_cast<float*>(call.Allocate(input, view.layout().shape()).data());
  {
    const ReleasedGil released;
    ForEachStretch(call.host(), std::ssize(x) / size, kElementsInTask / size + 1, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row)
        NormalizeRow(&x[row * size], weight.data(), size, epsilon, offset, y + row * size);
    });
  }
  return call.result();
}

void RotateRow(const float* __restrict x, const float* __restrict cos, const float* __restrict sin,
               int64_t half, float* __restrict y) {
  constexpr int kLanes = 4;  // A fixed count, so that the compiler uses vectors.
  const auto rotate = [&](int64_t i) {
    y[i] = x[i] * cos[i] - x[half + i] * sin[i];
    y[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i];
  };
  int64_t i = 0;
  for (; i + kLanes <= half; i += kLanes) {
#pragma GCC unroll 4
    for (int lane = 0; lane < kLanes; ++lane) rotate(i + lane);
  }
  for (; i < half; ++i) rotate(i);
}

// Writes x * cos + (-x's second half, x's first half) * sin, with the roundings of PyTorch's
// separate operations. x and out are [batch, heads, tokens, depth], and the others [batch or 1,
// tokens, depth]. Returns false, having written nothing, for other shapes, types or strides of the
// depth.
bool TorchRotate(nb::handle input, nb::handle cosines, nb::handle sines, nb::handle out) {
  TorchCall call;
  const TensorView x = call.Read("input", input);
  const TensorView cos = call.Read("cos", cosines);
  const TensorView sin = call.Read("sin", sines);
  const MutableView y = call.Writable(out);
  const auto has_rows = [](const Layout& layout, int rank) {
    return layout.dtype == DType::kF32 && layout.rank == rank && layout.strides[rank - 1] == 1;
  };
  if (!has_rows(x.layout(), 4) || !has_rows(y.layout(), 4) || !has_rows(cos.layout(), 3) ||
      !has_rows(sin.layout(), 3) || x.layout().shape() != y.layout().shape() ||
      cos.layout().shape() != sin.layout().shape() || x.layout().HasZeroExtent()) {
    return false;
  }
  const int64_t heads = x.extent(1);
  const int64_t tokens = x.extent(2);
  const int64_t depth = x.extent(3);
  if (depth % 2 != 0 || cos.extent(1) != tokens || cos.extent(2) != depth ||
      (cos.extent(0) != 1 && cos.extent(0) != x.extent(0))) {
    return false;
  }
  const auto row = [](const auto& view, std::initializer_list<int64_t> index) {
    const int64_t offset =
        std::inner_product(index.begin(), index.end(), view.layout().strides.begin(), int64_t{0});
    return view.data() + offset * BytesOf(DType::kF32);
  };
  const auto floats = [](const std::byte* bytes) { return reinterpret_cast<const float*>(bytes); };
  const ReleasedGil released;
  ForEachStretch(
      call.host(), x.extent(0) * tokens, kElementsInTask / (heads * depth) + 1, [&](Range places) {
        for (int64_t place = places.begin; place < places.end; ++place) {
          const int64_t batch = place / tokens;
          const int64_t token = place % tokens;
          const int64_t angles = cos.extent(0) == 1 ? 0 : batch;
          for (int64_t head = 0; head < heads; ++head) {
            RotateRow(floats(row(x, {batch, head, token})), floats(row(cos, {angles, token})),
                      floats(row(sin, {angles, token})), depth / 2,
                      reinterpret_cast<float*>(row(y, {batch, head, token})));
          }
        }
      });
  return true;
}

}  // namespace

void DefineTorchElementwise(nb::module_& module) {
  module.def("torch_activate", TorchActivate);
  module.def("torch_rotate", TorchRotate);
  module.def("torch_rms_norm", TorchRmsNorm);
}

}  // namespace kiln::python
