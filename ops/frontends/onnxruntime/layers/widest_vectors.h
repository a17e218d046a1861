#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_WIDEST_VECTORS_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_WIDEST_VECTORS_H_

#include <type_traits>

namespace kiln::ort {

#if defined(__x86_64__)
template <typename Body>
[[gnu::target("avx2"), gnu::flatten]] void WithAvx2(const Body& body) {
  body(std::integral_constant<int, 32>());
}

template <typename Body>
[[gnu::target("avx512bw"), gnu::flatten]] void WithAvx512(const Body& body) {
  body(std::integral_constant<int, 64>());
}
#endif

// Runs body(bytes), compiled for the widest vectors that this CPU has. It may pass no vector by
// value, since a call that is not inlined would have another convention.
template <typename Body>
void WithWidestVectors(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw")) return WithAvx512(body);
  if (__builtin_cpu_supports("avx2")) return WithAvx2(body);
#endif
  body(std::integral_constant<int, 16>());
}

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_WIDEST_VECTORS_H_
