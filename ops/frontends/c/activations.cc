#include <memory>

#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/matmul/quantized_activations.h"

struct kiln_activations {
  kiln_context context;
  kiln::QuantizedActivations rows;
  kiln_source source;
};

namespace kiln::c {
extern "C" {

KILN_API kiln_status kiln_activations_bytes(const kiln_context* context,
                                            const kiln_weights* weights, int64_t rows,
                                            size_t* bytes) {
  return Guard(__func__, {{"weights", weights}, {"bytes", bytes}}, [&] {
    const PackedWeights& w = weights->weights;
    return StoreSize(
        QuantizedActivations::Bytes(ToContext(context), w.weight_format(), rows, w.k()), bytes);
  });
}

KILN_API kiln_status kiln_activations_wrap(const kiln_context* context, const kiln_weights* weights,
                                           int64_t rows, void* memory, size_t memory_bytes,
                                           kiln_activations** activations) {
  return Guard(__func__, {{"weights", weights}, {"activations", activations}},
               [&]() -> absl::Status {
                 const PackedWeights& w = weights->weights;
                 KILN_ASSIGN_OR_RETURN(
                     const QuantizedActivations wrapped,
                     QuantizedActivations::Wrap(ToContext(context), w.weight_format(), rows, w.k(),
                                                {static_cast<std::byte*>(memory), memory_bytes}));
                 *activations = new kiln_activations{
                     {context != nullptr ? context->executor : nullptr, ToContext(context)},
                     wrapped,
                     {std::nullopt, wrapped}};
                 return absl::OkStatus();
               });
}

KILN_API kiln_status kiln_activations_quantize(const kiln_activations* activations,
                                               const kiln_input* a, const kiln_call* call) {
  return Guard(__func__, {{"activations", activations}, {"a", a}}, [&]() -> absl::Status {
    KILN_ASSIGN_OR_RETURN(const Resources resources, OneShotResources(call));
    KILN_ASSIGN_OR_RETURN(const Input input, ToInput(*a));
    return activations->rows.Quantize(activations->context.context, input, resources);
  });
}

KILN_API int32_t kiln_activations_suit(const kiln_activations* activations,
                                       const kiln_weights* weights) {
  bool suits = false;
  Guard(__func__, {{"activations", activations}, {"weights", weights}}, [&] {
    const PackedWeights& w = weights->weights;
    suits = w.k() == activations->rows.k() &&
            activations->rows.Suits(activations->context.context, w.weight_format());
    return absl::OkStatus();
  });
  return suits ? 1 : 0;
}

KILN_API const kiln_source* kiln_activations_source(const kiln_activations* activations) {
  return activations != nullptr ? &activations->source : nullptr;
}

KILN_API void kiln_activations_destroy(kiln_activations* activations) { delete activations; }
}
}  // namespace kiln::c
