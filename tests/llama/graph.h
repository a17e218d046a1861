#ifndef KILN_TESTS_LLAMA_GRAPH_H_
#define KILN_TESTS_LLAMA_GRAPH_H_

// Small graphs on the real ggml, in a process that has the plug-in preloaded.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include "ggml-cpp.h"
#include "ggml-cpu.h"

namespace kiln::llama {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;
using Shape = std::vector<int64_t>;  // From the innermost axis.

// Asks as llama.cpp does, which is what attaches the plug-in.
inline ggml_backend_buffer_type_t KilnBufferType() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  const auto get =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
  ggml_backend_buffer_type_t first = get(cpu)[0];
  if (first == nullptr || std::string_view(ggml_backend_buft_name(first)) != "CPU_KILN")
    GGML_ABORT("Run this with libggml-kiln.so in LD_PRELOAD.");
  return first;
}

template <typename T = float>
std::vector<T> Contents(const ggml_tensor* tensor) {
  std::vector<T> values(ggml_nbytes(tensor) / sizeof(T));
  ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
  return values;
}

// The root of the squared error over the squared values.
inline double RelativeError(const Floats& actual, const Floats& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual.at(i) - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

class GraphTest : public testing::Test {
 protected:
  // The same values in Kiln's buffer and, dequantised to f32, in ggml's.
  struct Weights {
    ggml_tensor* kiln;
    ggml_tensor* exact;
    Bytes bytes;
  };

  GraphTest() { ggml_backend_cpu_set_threadpool(backend_.get(), pool_); }
  ~GraphTest() override {
    backend_.reset();
    ggml_threadpool_free(pool_);
  }

  ggml_context* context() const { return context_.get(); }

  ggml_tensor* Tensor(ggml_type type, const Shape& shape, const void* data,
                      ggml_backend_buffer_type_t place = ggml_backend_cpu_buffer_type()) {
    ggml_tensor* tensor =
        ggml_new_tensor(context(), type, static_cast<int>(shape.size()), shape.data());
    buffers_.emplace_back(ggml_backend_buft_alloc_buffer(place, ggml_nbytes(tensor)));
    ggml_backend_buffer_t buffer = buffers_.back().get();
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
    ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
    return tensor;
  }

  Floats RandomFloats(const Shape& shape) {
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return values;
  }
  ggml_tensor* Random(const Shape& shape) {
    return Tensor(GGML_TYPE_F32, shape, RandomFloats(shape).data());
  }

  Weights RandomWeights(ggml_type type, const Shape& shape) {
    Floats values = RandomFloats(shape);
    const auto count = static_cast<int64_t>(values.size());
    Bytes bytes(ggml_row_size(type, count));
    ggml_quantize_chunk(type, values.data(), bytes.data(), 0, count / shape[0], shape[0],
                        Floats(shape[0], 1).data());
    if (type != GGML_TYPE_F32)
      ggml_get_type_traits(type)->to_float(bytes.data(), values.data(), count);
    return {Tensor(type, shape, bytes.data(), KilnBufferType()),
            Tensor(GGML_TYPE_F32, shape, values.data()), bytes};
  }

  // Computes the results in this order, and returns the last.
  Floats Run(const std::vector<ggml_tensor*>& results, int threads = 2) {
    ggml_cgraph* graph = ggml_new_graph_custom(context(), 32, /*grads=*/false);
    for (ggml_tensor* result : results) ggml_build_forward_expand(graph, result);
    buffers_.emplace_back(ggml_backend_alloc_ctx_tensors(context(), backend_.get()));
    ggml_backend_cpu_set_n_threads(backend_.get(), threads);
    EXPECT_EQ(ggml_backend_graph_compute(backend_.get(), graph), GGML_STATUS_SUCCESS);
    return Contents(results.back());
  }

 private:
  std::mt19937 random_;
  ggml_context_ptr context_{ggml_init({.mem_size = 16 << 20, .no_alloc = true})};
  std::vector<ggml_backend_buffer_ptr> buffers_;
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  ggml_threadpool_params pool_options_ = ggml_threadpool_params_default(3);
  ggml_threadpool_t pool_ = ggml_threadpool_new(&pool_options_);
};

}  // namespace kiln::llama

#endif  // KILN_TESTS_LLAMA_GRAPH_H_
