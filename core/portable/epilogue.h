#ifndef KILN_CORE_PORTABLE_EPILOGUE_H_
#define KILN_CORE_PORTABLE_EPILOGUE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kiln/core/kernel/lane_program.h"
#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

inline constexpr int kMaxTileCols = kMaxTilePanels * kPanelWidth;

// The values of a lane program's slots, as bits, for up to a tile's row of elements.
using LaneSlots =
    std::array<std::array<uint32_t, kMaxTileCols>, static_cast<size_t>(LaneSlot::kConstant) + 1>;

// Runs a program on at least the first `count` lanes.
void Interpret(std::span<const LaneInstruction> program, LaneSlots& slots, int count);

// Does what a generated epilogue does, for the one tile whose finished sums are at args.sums.
void RunPortableEpilogue(const TileKey& key, const TileArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_EPILOGUE_H_
