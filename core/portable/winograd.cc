#include "kiln/core/portable/winograd.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kiln/core/portable/target.h"

namespace kiln {
namespace {

// A value of a program, for each line of the grid: they all run it in step.
using WinogradLines = std::array<Columns<float>, kMaxWinogradSide>;
using WinogradValues = std::array<WinogradLines, WinogradProgram::kMaxValues>;

// Hands `take` each output's index and its lines.
template <typename Take>
void InterpretWinograd(const WinogradProgram& program, int lines, WinogradValues& values,
                       Take take) {
  for (int i = 0; i < program.step_count; ++i) {
    const WinogradProgram::Step step = program.steps[i];
    WinogradLines& result = values[program.inputs + i];
    for (int line = 0; line < lines; ++line) {
      const Columns<float>& scaled = values[step.scaled][line];
      Columns<float> sum;
      if (step.added == WinogradProgram::kNone) {
        for (size_t j = 0; j < sum.size(); ++j) sum[j] = step.factor * scaled[j];
      } else {
        const Columns<float>& added = values[step.added][line];
        for (size_t j = 0; j < sum.size(); ++j) sum[j] = std::fma(step.factor, scaled[j], added[j]);
      }
      for (size_t j = 0; j < sum.size(); ++j) result[line][j] = sum[j];
    }
    if (step.output != WinogradProgram::kNone) take(step.output, result);
  }
}

// A size that the compiler knows becomes a few moves.
void CopyChannels(void* to, const void* from, int64_t bytes) {
  if (bytes == sizeof(Columns<float>))
    std::memcpy(to, from, sizeof(Columns<float>));
  else
    std::memcpy(to, from, bytes);
}

void TransformGrid(const WinogradKey& key, const WinogradArgs& args, const std::byte* source,
                   std::byte* target, int64_t bytes) {
  const WinogradProgram& program = key.program();
  const WinogradKey::Part from = key.source_part();
  const WinogradKey::Part to = key.target_part();
  WinogradValues down;
  WinogradValues along;
  for (int row = 0; row < program.inputs; ++row) down[row] = {};
  for (int64_t row = from.first_row; row < from.end_row; ++row) {
    for (int64_t col = from.first_col; col < from.end_col; ++col) {
      CopyChannels(&down[row][col],
                   source + (row - from.first_row) * args.source.row_bytes +
                       (col - from.first_col) * args.source.col_bytes,
                   bytes);
    }
  }
  InterpretWinograd(program, program.inputs, down, [&](int row, const WinogradLines& cols) {
    for (int col = 0; col < program.inputs; ++col) along[col][row] = cols[col];
  });
  InterpretWinograd(program, to.end_row, along, [&](int64_t col, const WinogradLines& rows) {
    for (int64_t row = 0; row < to.end_row && col < to.end_col; ++row)
      CopyChannels(target + row * args.target.row_bytes + col * args.target.col_bytes, &rows[row],
                   bytes);
  });
}

}  // namespace

void RunPortableWinograd(const WinogradKey& key, const WinogradArgs& args) {
  const int64_t bytes = args.vectors * key.channels * int64_t{sizeof(float)};
  RunVectorized([&](auto /*target*/) {
    for (int64_t tile = 0; tile < args.tiles; ++tile) {
      for (int64_t done = 0; done < bytes; done += kPanelStepBytes) {
        TransformGrid(key, args, args.source.data + tile * args.source.tile_bytes + done,
                      args.target.data + tile * args.target.tile_bytes + done,
                      std::min<int64_t>(kPanelStepBytes, bytes - done));
      }
    }
  });
}

}  // namespace kiln
