// Derives the transforms from their points of interpolation: zero, pairs of p and -p, and infinity,
// in that order. Each pair shares the even and the odd half of its sums.

#include "kiln/core/kernel/winograd_abi.h"

#include <type_traits>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/epilogue_text.h"
#include "kiln/core/kernel/lane_program.h"

namespace kiln {
namespace {

static_assert(std::has_unique_object_representations_v<WinogradKey>);
static_assert(offsetof(WinogradArgs, output) == 0);

class WinogradBuilder {
 public:
  // Every factor of the input and output transforms is exact in f32.
  constexpr explicit WinogradBuilder(int tile)
      : tile_(tile),
        pairs_(tile / 2),
        points_(tile == 4 ? std::array{0.625, 1.5, 0.0} : std::array{1.0, 2.0, 0.5}) {}

  // The filter is a polynomial, and this is its value at each point, over the product of that
  // point's distances to the other finite ones.
  constexpr WinogradProgram Filter() {
    program_ = {.inputs = 3, .outputs = tile_ + 2};
    Output(0, Step(1 / Vanishing(kNoPair)[0], 0));
    for (int pair = 0; pair < pairs_; ++pair) {
      const double p = points_[pair];
      double distances = 2 * p * p;
      for (int other = 0; other < pairs_; ++other)
        distances *= other == pair ? 1 : p * p - points_[other] * points_[other];
      const int even = Step(p * p, 2, 0);
      Output(1 + 2 * pair, Step(1 / distances, Step(p, 1, even)));
      Output(2 + 2 * pair, Step(1 / distances, Step(-p, 1, even)));
    }
    Output(tile_ + 1, Step(1, 2));
    return program_;
  }

  // The inputs are weighted by the polynomial that vanishes at the other finite points.
  constexpr WinogradProgram Input() {
    program_ = {.inputs = tile_ + 2, .outputs = tile_ + 2};
    const auto chain = [&](int without_pair, int lowest) {
      const int degree = without_pair == kNoPair ? pairs_ : pairs_ - 1;
      int sum = lowest + 2 * degree;
      for (int i = degree - 1; i >= 0; --i)
        sum = Step(Vanishing(without_pair)[i], lowest + 2 * i, sum);
      return sum;
    };
    Output(0, chain(kNoPair, 0));
    Output(tile_ + 1, chain(kNoPair, 1));
    for (int pair = 0; pair < pairs_; ++pair) {
      const int even = chain(pair, 2);
      const int odd = chain(pair, 1);
      Output(1 + 2 * pair, Step(points_[pair], odd, even));
      Output(2 + 2 * pair, Step(-points_[pair], odd, even));
    }
    return program_;
  }

  // Output k weights each point's product by its k-th power. Infinity adds only to the last.
  constexpr WinogradProgram Output() {
    program_ = {.inputs = tile_ + 2, .outputs = tile_};
    std::array<std::array<int, 2>, 3> halves = {};
    for (int pair = 0; pair < pairs_; ++pair)
      halves[pair] = {Step(1, 2 + 2 * pair, 1 + 2 * pair), Step(-1, 2 + 2 * pair, 1 + 2 * pair)};
    std::array<double, 3> powers = {1, 1, 1};
    for (int k = 0; k < tile_; ++k) {
      int sum = k == 0 ? 0 : (k == tile_ - 1 ? tile_ + 1 : WinogradProgram::kNone);
      for (int pair = 0; pair < pairs_; ++pair) {
        const int half = halves[pair][k % 2];
        sum = sum == WinogradProgram::kNone && powers[pair] == 1 ? half
                                                                 : Step(powers[pair], half, sum);
        powers[pair] *= points_[pair];
      }
      Output(k, sum);
    }
    return program_;
  }

 private:
  static constexpr int kNoPair = -1;

  // The coefficients, by powers of x^2, of the product of x^2 - p^2 over the pairs but one.
  constexpr std::array<double, 4> Vanishing(int without_pair) const {
    std::array<double, 4> terms = {1};
    for (int pair = 0; pair < pairs_; ++pair) {
      for (int i = 3; i >= 0 && pair != without_pair; --i)
        terms[i] = (i > 0 ? terms[i - 1] : 0) - points_[pair] * points_[pair] * terms[i];
    }
    return terms;
  }

  constexpr int Step(double factor, int scaled, int added = WinogradProgram::kNone) {
    program_.steps[program_.step_count] = {static_cast<float>(factor), static_cast<int16_t>(scaled),
                                           static_cast<int16_t>(added)};
    return program_.inputs + program_.step_count++;
  }

  constexpr void Output(int index, int value) {
    program_.steps[value - program_.inputs].output = static_cast<int16_t>(index);
  }

  int tile_;
  int pairs_;
  std::array<double, 3> points_;
  WinogradProgram program_;
};

// In the order of WinogradStage.
constexpr std::array<WinogradProgram, 3> WinogradProgramsFor(int tile) {
  WinogradBuilder builder(tile);
  return {builder.Filter(), builder.Input(), builder.Output()};
}

constexpr std::array kWinogradPrograms = {WinogradProgramsFor(2), WinogradProgramsFor(4),
                                          WinogradProgramsFor(6)};

WinogradKey::Part WholeGrid(int side) {
  return {.end_row = static_cast<uint8_t>(side), .end_col = static_cast<uint8_t>(side)};
}

}  // namespace

const WinogradProgram& WinogradProgramOf(WinogradStage stage, int tile) {
  return kWinogradPrograms[tile / 2 - 1][static_cast<size_t>(stage)];
}

WinogradKey::Part WinogradKey::source_part() const {
  return stage == WinogradStage::kOutput ? WholeGrid(program().inputs) : part;
}

WinogradKey::Part WinogradKey::target_part() const {
  return stage == WinogradStage::kOutput ? part : WholeGrid(program().outputs);
}

std::string WinogradKey::ToString() const {
  constexpr std::array kNames = {"filter", "input", "output"};
  std::string text = StringPrintf("F(%dx%d) %s transform, rows %d..%d, columns %d..%d, %d channels",
                                  tile, tile, kNames[static_cast<size_t>(stage)], part.first_row,
                                  part.end_row, part.first_col, part.end_col, channels);
  return text + EpilogueSuffix(epilogue);
}

}  // namespace kiln
