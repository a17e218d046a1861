#include "kiln/core/portable/sliding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#include "kiln/core/portable/epilogue.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// A row of bits for each pixel or channel, as RunPortableEpilogue takes them.
using SlidingSums = std::array<Columns<uint32_t>, kMaxSlidingPixels>;

// The sums of one tile of one block, in kLanes lanes.
template <int kLanes>
class PortableSlider {
 public:
  PortableSlider(const SlidingKey& key, const SlidingArgs& args)
      : key_(key), args_(args), in_place_(key.group_inputs == 1 && key.groups == key.cols) {
    for (int lane = 0; lane < key.cols; ++lane) first_input_[lane] = key.InputOf(lane, 0);
  }

  void Sum(const std::byte* image, const std::byte* filter, SlidingSums& totals) {
    std::fill_n(sums_.begin(), key_.pixels(), Lanes{});
    std::fill_n(totals.begin(), key_.pixels(), Columns<uint32_t>{});
    for (const SlidingPass* pass = args_.passes; pass->kind != SlidingPass::kEnd; ++pass) {
      if (pass->kind == SlidingPass::kCloseRun)
        CloseRun(totals);
      else if (pass->kind == SlidingPass::kStep)
        Step(image + pass->image_offset, filter + pass->filter_offset, *pass);
      else
        Window(image + pass->image_offset, filter + pass->filter_offset);
    }
    CloseRun(totals);
  }

 private:
  using Lanes = std::array<float, kLanes>;

  void Window(const std::byte* image, const std::byte* filter) {
    const int64_t channels = key_.group_inputs;
    for (int ky = 0; ky < key_.y.taps; ++ky) {
      const Range rows = RealOutputs(key_.y, ky);
      for (int kx = 0; kx < key_.x.taps; ++kx, filter += channels * sizeof(Lanes)) {
        const Range cols = RealOutputs(key_.x, kx);
        for (int64_t row = rows.begin; row < rows.end; ++row)
          Multiply(row, cols, ky, kx, image, filter, {0, channels});
      }
    }
  }

  static Range RealOutputs(const SlidingKey::Axis& axis, int tap) {
    Range real = {0, axis.outputs};
    while (!real.empty() && !axis.IsReal(real.begin, tap)) ++real.begin;
    while (!real.empty() && !axis.IsReal(real.end - 1, tap)) --real.end;
    return real;
  }

  void Step(const std::byte* image, const std::byte* filter, const SlidingPass& pass) {
    for (int pixel = 0; pixel < key_.pixels(); ++pixel) {
      if ((pass.pixels >> pixel & 1) == 0) continue;
      const int col = pixel % key_.x.outputs;
      Multiply(pixel / key_.x.outputs, {col, col + 1}, 0, 0, image, filter,
               {pass.channel, pass.channel + 1});
    }
  }

  // Adds some channels of one tap to the sums of some pixels of a row. `filter` is at the first.
  void Multiply(int64_t row, Range cols, int ky, int kx, const std::byte* image,
                const std::byte* filter, Range channels) {
    const int64_t step_bytes = int64_t{key_.x.stride} * key_.pixel_bytes;
    const bool plain = key_.image == DType::kF32 && !key_.zero_point;
    const std::byte* pixel = image + (key_.y.Position(row, ky) * args_.image_row_bytes +
                                      key_.x.Position(cols.begin, kx) * key_.pixel_bytes);
    Lanes* sums = sums_.data() + row * key_.x.outputs + cols.begin;
    const auto for_each_pixel = [&](auto load) {
      for (int64_t left = cols.size(); left > 0; --left, pixel += step_bytes, ++sums) {
        if (!plain) ReadInputs(pixel);
        const std::byte* inputs = plain ? pixel : reinterpret_cast<std::byte*>(inputs_.data());
        // A local copy, which the compiler can see is apart from the operands.
        Lanes total = *sums;
        for (int64_t i = 0; i < channels.size(); ++i) {
          const Lanes values = load(inputs + (channels.begin + i) * sizeof(float));
          const Lanes weights = Gather(filter + i * sizeof(Lanes), std::identity());
#pragma GCC unroll 16
          for (int lane = 0; lane < kLanes; ++lane)
            total[lane] = std::fma(values[lane], weights[lane], total[lane]);
        }
        *sums = total;
      }
    };
    if (in_place_ && key_.cols == kLanes)
      for_each_pixel([](const std::byte* at) { return Gather(at, std::identity()); });
    else if (key_.groups == 1)
      for_each_pixel([](const std::byte* at) { return Gather(at, [](int) { return 0; }); });
    else
      for_each_pixel([&](const std::byte* at) {
        return Gather(at, [&](int lane) { return first_input_[lane]; });
      });
  }

  template <typename IndexOfLane>
  static Lanes Gather(const std::byte* floats, IndexOfLane index) {
    Lanes lanes;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      float value = 0;
      std::memcpy(&value, floats + index(lane) * sizeof(float), sizeof(float));
      lanes[lane] = value;
    }
    return lanes;
  }

  void ReadInputs(const std::byte* pixel) {
    const float zero_point = key_.zero_point ? args_.zero_point[0] : 0;
    const auto read = [&]<typename T>(T value) {
      for (int i = 0; i < key_.inputs(); ++i) {
        std::memcpy(&value, pixel + i * sizeof(T), sizeof(T));
        inputs_[i] = static_cast<float>(value) - zero_point;
      }
    };
    if (key_.image == DType::kF32) return read(float{});
    if (key_.image == DType::kU8) return read(uint8_t{});
    if (key_.image == DType::kI8) return read(int8_t{});
    for (int i = 0; i < key_.inputs(); ++i)
      inputs_[i] = static_cast<float>(ReadElement(pixel, key_.image, i));
  }

  void CloseRun(SlidingSums& totals) {
    for (int pixel = 0; pixel < key_.pixels(); ++pixel) {
      Columns<uint32_t>& total = totals[pixel];
      const Lanes sums = std::exchange(sums_[pixel], {});
      if (key_.integer) {
        for (int lane = 0; lane < kLanes; ++lane) total[lane] += static_cast<int32_t>(sums[lane]);
        continue;
      }
      for (int lane = 0; lane < kLanes; ++lane)
        total[lane] = std::bit_cast<uint32_t>(std::bit_cast<float>(total[lane]) + sums[lane]);
    }
  }

  const SlidingKey& key_;
  const SlidingArgs& args_;
  bool in_place_;  // Whether each lane takes the input of its own number.
  std::array<int, kLanes> first_input_{};
  std::array<float, kMaxSlidingInputs> inputs_{};
  std::array<Lanes, kMaxSlidingPixels> sums_{};
};

template <int kLanes>
void ConvolveInLanes(const SlidingKey& key, const SlidingArgs& args) {
  PortableSlider<kLanes> slider(key, args);
  const TileKey line_key = key.EpilogueTile(key.x.outputs);
  TileArgs line = args.output;
  line.gathered = nullptr;
  SlidingSums sums;
  for (int64_t tile = 0; tile < args.tiles; ++tile) {
    for (int64_t block = 0; block < args.blocks; ++block) {
      RunVectorized([&](auto /*target*/) {
        slider.Sum(args.image + (tile * args.image_tile_bytes + block * args.image_block_bytes),
                   args.filter + block * args.filter_block_bytes, sums);
      });
      line.row = tile * key.x.outputs;
      line.col = block * key.cols;
      for (int64_t row = 0; row < key.y.outputs; ++row) {
        for (int i = 0; i < key.epilogue.matrix_count; ++i) {
          const MatrixRef& matrix = args.output.matrices[i];
          line.matrices[i].data =
              matrix.data + row * (args.wrap_bytes[i] + (key.x.outputs - 1) * matrix.row_bytes);
        }
        line.sums = reinterpret_cast<std::byte*>(&sums[row * key.x.outputs]);
        RunPortableEpilogue(line_key, line);
      }
    }
  }
}

void TransposePortably(const SlidingKey& key, const SlidingArgs& args) {
  const TileKey tile_key = key.EpilogueTile(key.y.outputs);
  TileArgs tile = args.output;
  SlidingSums sums;
  tile.sums = reinterpret_cast<std::byte*>(sums.data());
  for (tile.row = 0; tile.row < args.blocks * key.y.outputs; tile.row += key.y.outputs) {
    for (tile.col = 0; tile.col < args.tiles * key.cols; tile.col += key.cols) {
      for (int64_t pixel = 0; pixel < key.cols; ++pixel) {
        const std::byte* const from = args.image + (tile.col + pixel) * args.image_row_bytes;
        for (int64_t channel = 0; channel < key.y.outputs; ++channel)
          std::memcpy(&sums[channel][pixel], from + 4 * (tile.row + channel), 4);
      }
      RunPortableEpilogue(tile_key, tile);
    }
  }
}

}  // namespace

void SlidePortably(const SlidingKey& key, const SlidingArgs& args) {
  if (key.job == SlidingKey::Job::kTranspose) return TransposePortably(key, args);
  if (key.lanes() == 4) return ConvolveInLanes<4>(key, args);
  if (key.lanes() == 8) return ConvolveInLanes<8>(key, args);
  ConvolveInLanes<kPanelWidth>(key, args);
}

}  // namespace kiln
