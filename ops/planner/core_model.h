#ifndef KILN_OPS_PLANNER_CORE_MODEL_H_
#define KILN_OPS_PLANNER_CORE_MODEL_H_

// Every number that the planner goes by. The values here are Microarchitecture::kGeneric's, and
// core_model.cc lists how each other core differs. Each group says where its values come from:
//
//   Zen 3       Set by timing on Zen 3, and checked on Zen 2.
//   Zen 2       Set by timing on Zen 2 alone.
//   Zen 5       Likewise. So is Ice Lake, a Xeon with 48 KiB of L1 and 1.25 MiB of L2.
//   Estimated   From instruction counts and the cores' published rates. Only their ratios matter.

#include <cstdint>

#include "kiln/core/platform/cpu.h"

namespace kiln {

struct CoreModel {
  // Regimes. Zen 3.

  // Up to this many rows, a product takes about as long as bringing its RHS does.
  int64_t few_rows = 32;
  // An RHS that is larger than this share of L2 is taken to come from memory.
  double cached_rhs_share_of_l2 = 1.0 / 2;

  // Reading an operand against the grain, without packing it. Zen 3.

  // It is worth that if all its depth spans at most this many times L1,
  int64_t in_place_span_in_l1s = 4;
  // or if it is an RHS that at most this many tiles of rows read.
  int64_t in_place_rhs_tiles = 2;
  // An RHS that spans at most this share of L2 is worth it for this many rows, times the panels of
  // the usual tile. Estimated.
  double in_place_share_of_l2 = 1;
  int64_t in_place_rows_per_panel = 16;
  // A large RHS of at least this many columns is then read a few rows at a time, end to end,
  int64_t streamed_rows_least_cols = 256;
  int64_t streamed_rows_at_once = 8;
  // by a tile of this many vectors.
  int streamed_rows_vectors = 2;

  // Streaming packed weights from memory. Each panel is a stream. Zen 3.

  int one_row_panels = 4;  // Zero treats one row as it does a few.
  int few_rows_panels = 2;
  // If true, one tile of rows reads a single panel of integers.
  bool prefers_one_stream = false;
  // In bytes. A tile that mostly waits for memory prefetches just ahead of itself. Zero leaves it
  // to prefetch the next strip, as a busier tile does.
  int64_t waiting_tile_prefetch = 256;
  // It does that anyway if a strip fits in this share of L2, and its task has this many, since the
  // last one's prefetches are wasted.
  double fetched_strip_share_of_l2 = 0;
  int64_t least_fetched_strips = 8;
  // If positive, any lone tile of rows prefetches this far ahead, shared among its panels.
  int64_t lone_tile_prefetch = 0;
  // Up to two tiles of rows fetch the next strip as this many streams.
  int next_strip_streams = 2;

  // With up to this many rows, weights that are larger than L1 are prefetched too. Ice Lake.
  int64_t cold_rhs_rows = 512;

  // Lookaheads. Ice Lake.

  // A matrix that is larger than this share of L2 is taken to come from beyond it.
  double distant_rows_share_of_l2 = 1.0 / 2;
  // A chunk's rows of all such take this share, or up to twice that if they would be too few.
  double lookahead_share_of_l2 = 1.0 / 8;
  int64_t least_lookahead_rows = 48;

  // A tile prefetches an output that is larger than this share of L2, and its residual, if K is at
  // most this. Zen 5.
  double cached_output_share_of_l2 = 1.0 / 4;
  int64_t output_prefetch_depth = 512;

  // The tile. Zen 3.

  // Another width replaces the family's usual one if its estimated time is below this share.
  double other_tile_threshold = 0.97;
  // Rows of the LHS that are a multiple of this many elements apart compete for one set of L1.
  int64_t aliasing_stride = 1024;
  // Up to this K, the distance between dense rows is a constant of the microkernel. Zen 5.
  int64_t baked_row_depth = 64;
  // A tile that transposes its RHS has at least this many accumulators, to hide their latency.
  // Zen 5.
  int transposing_vectors = 4;
  // A tile with at most this many accumulators runs the longer unrolled loop.
  int small_tile_vectors = 12;
  int small_tile_unroll = 8;
  int large_tile_unroll = 4;
  // Narrow weights are decoded once for a strip if more than this many tiles read it.
  int64_t tiles_worth_decoding = 4;
  // With 512-bit vectors, so are 16-bit floats if more than this many do. That costs 5% on Zen 5,
  // where widening in every tile costs f16 25% on Ice Lake, which has only two ports. Estimated.
  int64_t tiles_worth_widening = 12;
  // Tiles run along the rows of C if K is at most this and N is more than that.
  int64_t shallow_depth = 16;
  int64_t shallow_least_cols = 128;

  // KC. Zen 3.

  // A strip of the RHS, and the next, share L2 with a chunk of the LHS.
  double strip_share_of_l2 = 1.0 / 8;
  int64_t most_lhs_row_bytes = 4096;
  int64_t quantized_depth = 4096;
  // A lone tile of rows reuses nothing, so this only bounds the scratch.
  int64_t lone_tile_depth = 16384;
  int64_t packed_rhs_steps = 512;
  // Up to this many rows, packing a row-major RHS matters, and is fastest along long, few rows.
  int64_t wide_packing_rows = 256;

  // MC. Zen 3.

  double chunk_share_of_l2 = 3.0 / 8;
  // For an image's patches, which overlap, and where decoding is paid once a chunk.
  double tall_chunk_share_of_l2 = 9.0 / 4;
  int64_t most_chunk_rows = 512;
  // A shallower chunk is sized as if it had this depth.
  int64_t least_sizing_depth = 64;

  // The block of outputs, and NC. Zen 3.

  int64_t usual_cols = 512;
  // The weights of a block that all the products of a batch read in turn. Estimated.
  double shared_rhs_share_of_l2 = 1.0 / 2;
  // Packing the RHS is paid once a block, so the block is tall, and its RHS fills a share of L2.
  int64_t packed_rhs_rows = 2048;
  double packed_rhs_share_of_l2 = 1.0 / 4;
  double wide_packed_rhs_share_of_l2 = 3.0 / 4;
  // Past this many rows, the packed RHS may as well come from L3.
  int64_t tall_rows = 512;
  double tall_packed_rhs_share_of_l2 = 2;
  // Converting the LHS is paid once a block too, so past that many rows a block is this wide.
  int64_t converted_lhs_rows = 64;
  int64_t converted_lhs_cols = 1024;
  // With that few rows, or one depth block, the sums between depth blocks cost little scratch.
  int64_t cheap_sums_rows = 16;
  int64_t cheap_sums_cols = 4096;

  // The time of arithmetic, in cycles. Estimated.

  double products_per_cycle = 2;
  double loads_per_cycle = 2;
  double product_latency = 4;
  double l2_elements_per_cycle = 6;
  // Breaks ties in favour of fewer loads.
  double cycles_per_hidden_load = 1.0 / 8;
  double cycles_per_tile_row = 3;  // To find it, clear it and store it.
  double cycles_per_output = 1.0 / 4;
  double cycles_per_scattered_output = 2;
  double cycles_per_column_store = 1.3;  // Zen 5.

  // The time to fetch one element, in cycles. Estimated.

  double packing_cycles = 1.0 / 6;
  double strided_packing_cycles = 1;
  double quantizing_cycles = 1.0 / 3;
  double extracting_cycles = 2;
  double strided_gather_cycles = 2;
  double transposing_cycles = 1.0 / 8;    // In registers.
  double rhs_expanding_cycles = 1.0 / 4;  // From quantised blocks to f32.
  double lhs_expanding_cycles = 4;
  // The transposed product runs if its estimated time is below this share.
  double transposed_threshold = 0.8;

  // Threads.

  // A task has at least this much work, since handing it to another core and hearing back takes up
  // to 2 microseconds. Zen 5.
  double cycles_per_task = 10000;
  // A host's share is awake already, and only has to set out. Zen 5.
  double cycles_per_share = 600;
  // For threads that have just ended one job to start and end another. Zen 5.
  double cycles_per_dispatch = 3000;
  // Threads may convert an LHS together if it has at most this much for each. Estimated.
  double shared_lhs_share_of_l2 = 1;
  // For one core to bring weights from memory. Estimated.
  double dram_cycles_per_byte = 1.0 / 8;
  // For a block to read one step of a row of the LHS, or of a column of the RHS, again. Estimated.
  double lhs_reread_cycles = 1.0 / 16;
  double rhs_reread_cycles = 1.0 / 8;
  // For each row of C that two blocks share, since a core's prefetcher runs on into the cache lines
  // that another is writing. Zen 2.
  double shared_row_cycles = 200;
  // The same where one thread runs both. Estimated.
  double cut_row_cycles = 8;
  // Another division of the work wins if its estimated time is below this share. Estimated.
  double other_division_threshold = 0.99;
  // And a narrower tile, for its more even division, if it is below this. Estimated.
  double narrower_tile_threshold = 0.9;
  // A thread's region is cut into this many blocks, for others to take, unless that adds more than
  // this share to its time. Starting a block takes these cycles. Zen 5.
  double blocks_per_task = 16;
  double stealing_overhead = 0.05;
  double cycles_per_block = 200;
  // Taking another's block moves a few cache lines between cores. So a block should be this long,
  // and a region have this many such, or else each thread keeps to its own. Zen 5.
  double stolen_block_cycles = 12000;
  double fewest_blocks_to_steal = 4;
};

const CoreModel& ModelOf(Microarchitecture core);

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_CORE_MODEL_H_
