#include "kiln/core/base/string_printf.h"
#include "kiln/ops/frontends/c/boundary.h"
#include "kiln/ops/weights/block_weights.h"

namespace kiln::c {
namespace {

absl::Span<const std::byte> ToSpan(kiln_bytes bytes) {
  return {static_cast<const std::byte*>(bytes.data), bytes.size};
}

// Hands `use` the C++ form of the options.
template <typename Use>
auto WithOptions(const kiln_pack_options* tagged, Use use)
    -> decltype(use(WeightFormat(), WeightPlacement())) {
  KILN_ASSIGN_OR_RETURN(const kiln_pack_options given, ReadOptions(tagged));
  WeightFormat format = {.dtype = ToDType(given.dtype)};
  KILN_ASSIGN_OR_RETURN(format.type, ParseWeightType(given.type != nullptr ? given.type : "auto"));
  if (given.zero_points < 0 || given.zero_points > KILN_FLOAT_ZERO_POINTS)
    return absl::InvalidArgumentError(
        StringPrintf("zero_points has the unknown value %d.", given.zero_points));
  format.zero_points = static_cast<ZeroPoints>(given.zero_points);
  if (given.block_size != 0) format.block_size = given.block_size;
  return use(format, WeightPlacement{{static_cast<std::byte*>(given.memory), given.memory_bytes},
                                     given.first_col,
                                     given.total_cols});
}

// Weights in the caller's memory need no handle.
template <typename Pack>
absl::Status PackWith(const kiln_pack_options* options, kiln_weights** handle, Pack pack) {
  return WithOptions(options, [&](const WeightFormat& format, const WeightPlacement& placement) {
    if (handle == nullptr && placement.memory.data() == nullptr)
      return absl::InvalidArgumentError("weights is NULL.");
    return StoreWeights(pack(format, placement), handle);
  });
}

absl::Status CopyTypeInfo(WeightType type, kiln_weight_type_info* info) {
  const GgmlType ggml = GgmlTypeOf(type).value_or(GgmlType{-1, 0, 0});
  const kiln_weight_type_info all = {0, WeightTypeName(type), ggml.id, ggml.block_weights,
                                     ggml.block_bytes};
  // Without the padding, where a later release may put a field.
  return CopyInfo(&all, offsetof(kiln_weight_type_info, block_bytes) + sizeof all.block_bytes,
                  info);
}

}  // namespace

extern "C" {

KILN_API int32_t kiln_weight_type_count() { return static_cast<int32_t>(WeightTypes().size()); }

KILN_API kiln_status kiln_weight_type_get_info(int32_t index, kiln_weight_type_info* info) {
  return Guard(__func__, {{"info", info}}, [&] {
    if (index >= 0 && index < kiln_weight_type_count())
      return CopyTypeInfo(WeightTypes()[index], info);
    return absl::OutOfRangeError(StringPrintf("index is %d, but there are %d types of weights.",
                                              index, kiln_weight_type_count()));
  });
}

KILN_API kiln_status kiln_weight_type_of_ggml(int32_t ggml_type, kiln_weight_type_info* info) {
  return Guard(__func__, {{"info", info}}, [&] {
    if (const std::optional<WeightType> type = WeightTypeOfGgml(ggml_type))
      return CopyTypeInfo(*type, info);
    return absl::NotFoundError(StringPrintf("Kiln lacks ggml's type %d.", ggml_type));
  });
}

KILN_API kiln_status kiln_pack(const kiln_context* context, const kiln_view* w,
                               const kiln_pack_options* options, kiln_weights** weights) {
  return Guard(__func__, {{"w", w}}, [&] {
    return PackWith(options, weights, [&](auto& format, auto& placement) {
      return PackWeights(ToContext(context), ToView(*w), format, placement);
    });
  });
}

KILN_API kiln_status kiln_pack_blocks(const kiln_context* context, kiln_bytes blocks, int64_t n,
                                      int64_t k, const kiln_pack_options* options,
                                      kiln_weights** weights) {
  return Guard(__func__, {}, [&] {
    return PackWith(options, weights, [&](auto& format, auto& placement) {
      return PackBlocks(ToContext(context), ToSpan(blocks), format.type, n, k, placement);
    });
  });
}

KILN_API kiln_status kiln_pack_nbits(const kiln_context* context, kiln_bytes codes,
                                     kiln_bytes scales, kiln_bytes zero_points, int64_t n,
                                     int64_t k, const kiln_pack_options* options,
                                     kiln_weights** weights) {
  return Guard(__func__, {}, [&] {
    return PackWith(options, weights, [&](auto& format, auto& placement) {
      return PackNBits(ToContext(context),
                       {format, n, k, {ToSpan(codes), ToSpan(scales), ToSpan(zero_points)}},
                       placement);
    });
  });
}

KILN_API kiln_status kiln_packed_weights_bytes(int64_t n, int64_t k,
                                               const kiln_pack_options* options, size_t* bytes) {
  return Guard(__func__, {{"bytes", bytes}}, [&] {
    return StoreSize(
        WithOptions(options, [&](const auto& format,
                                 const auto&) { return PackedWeightsBytes(format, n, k); }),
        bytes);
  });
}

KILN_API kiln_status kiln_weights_wrap(int64_t n, int64_t k, const kiln_pack_options* options,
                                       kiln_weights** weights) {
  return Guard(__func__, {{"weights", weights}}, [&] {
    return PackWith(options, weights, [&](auto& format, auto& placement) {
      return PackedWeights::Wrap(format, n, k, placement.memory);
    });
  });
}

KILN_API kiln_status kiln_weights_get_info(const kiln_weights* weights, kiln_weights_info* info) {
  return Guard(__func__, {{"weights", weights}, {"info", info}}, [&] {
    const PackedWeights& w = weights->weights;
    const kiln_weights_info all = {0, WeightTypeName(w.weight_format().type), w.n(), w.k(),
                                   static_cast<size_t>(w.view().total_bytes())};
    return CopyInfo(&all, sizeof all, info);
  });
}

KILN_API kiln_status kiln_weights_unpack(const kiln_weights* weights, const kiln_view* w) {
  return Guard(__func__, {{"weights", weights}, {"w", w}},
               [&] { return weights->weights.Unpack(ToView(*w)); });
}

KILN_API void kiln_weights_destroy(kiln_weights* weights) { delete weights; }
}
}  // namespace kiln::c
