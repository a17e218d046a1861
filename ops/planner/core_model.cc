#include "kiln/ops/planner/core_model.h"

namespace kiln {
namespace {

constexpr CoreModel kGenericModel;

// Set by timing on an EPYC with 48 KiB of L1 and 1 MiB of L2.
constexpr CoreModel kZen5Model = {
    // Its prefetcher follows the stride of a strip that is read in place, even from L3.
    .in_place_share_of_l2 = 4,
    .in_place_rows_per_panel = 40,
    .streamed_rows_vectors = 4,
    // It reads memory faster from one stream, prefetched far ahead, than from two.
    .one_row_panels = 0,
    .prefers_one_stream = true,
    .waiting_tile_prefetch = 0,
    .lone_tile_prefetch = 8192,
    .next_strip_streams = 1,
    // It widens on pipes that the products leave idle.
    .tiles_worth_widening = INT64_MAX,
    // Its L2 holds these, and reaching past it costs more than on Zen 3.
    .quantized_depth = 8192,
    .packed_rhs_share_of_l2 = 1.0 / 2,
    .tall_packed_rhs_share_of_l2 = 1.0 / 2,
};

// Set by timing on Ice Lake, with AVX-512 and with AVX2.
constexpr CoreModel kIntelModel = {
    // Memory is far away. For one row these gain 10%: the first on two threads, the second on one.
    .waiting_tile_prefetch = 768,
    .fetched_strip_share_of_l2 = 1.0 / 4,
    // Worth 1% to 2% of a whole network.
    .large_tile_unroll = 8,
};

}  // namespace

const CoreModel& ModelOf(Microarchitecture core) {
  switch (core) {
    case Microarchitecture::kZen5:
      return kZen5Model;
    case Microarchitecture::kIntel:
      return kIntelModel;
    case Microarchitecture::kGeneric:
      break;
  }
  return kGenericModel;
}

}  // namespace kiln
