#ifndef KILN_TESTS_FUZZ_C_ARGUMENTS_H_
#define KILN_TESTS_FUZZ_C_ARGUMENTS_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "kiln/kiln_c.h"
#include "kiln/ops/frontends/c/options.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln::fuzz {

// Draws the C interface's arguments from a fuzzer's bytes. Each is right unless its byte is high,
// so that calls reach the later checks. A pointer never lies: it is null, or has exactly the memory
// that goes with it, against a guard page.
class CArguments {
 public:
  explicit CArguments(absl::string_view bytes) : rest_(bytes) {}

  int Below(int count) { return Byte() % count; }
  bool Rarely() { return Byte() >= 0xF0; }

  template <typename T>
  T Mostly(T right) {
    constexpr auto kWrong =
        std::to_array<int64_t>({0, 1, -1, 2, 7, 8, 16, 33, INT32_MAX, INT32_MIN, 1LL << 32,
                                1LL << 40, 1LL << 47, 1LL << 62, INT64_MAX, INT64_MIN});
    const int byte = Byte();
    return byte < 0xF0 ? right : static_cast<T>(kWrong[byte - 0xF0]);
  }
  template <typename T>
  T* MostlyNotNull(T* pointer) {
    return Byte() == 0xFF ? nullptr : pointer;
  }
  double Scalar() {
    return std::array<double, 10>{1, 0, 3, -1, 0.01, 1e10, 1e300, 1e-320, INFINITY, NAN}[Below(10)];
  }

  // Null if that is too much.
  void* Memory(uint64_t bytes) {
    if (bytes > kMostBytes) return nullptr;
    const GuardedBuffer& buffer = memory_.emplace_back(static_cast<int64_t>(bytes));
    std::memset(buffer.data(), std::array{1, 0x3C, 0, 0xFF}[Below(4)], buffer.size());
    return buffer.data();
  }

  kiln_view View(int32_t dtype, const std::vector<int64_t>& extents) {
    kiln_view view = kiln_tensor(nullptr, Mostly(dtype), std::ssize(extents), extents.data());
    if (Byte() >= 0xC0) {
      view.rank = Mostly(view.rank);
      for (int axis = 0; axis < std::clamp<int>(view.rank, 0, KILN_MAX_RANK); ++axis) {
        view.extents[axis] = Mostly(view.extents[axis]);
        view.strides[axis] = Mostly(view.strides[axis]);
      }
    }
    Provide(view);
    return view;
  }

  // Of i32 from -1 to count - 1, but for the odd wrong one.
  kiln_view Indices(const std::vector<int64_t>& extents, int count) {
    kiln_view view = View(KILN_I32, extents);
    const kiln_view plain = kiln_tensor(view.data, KILN_I32, std::ssize(extents), extents.data());
    if (view.data == nullptr || std::memcmp(&view, &plain, sizeof view) != 0 ||
        std::ranges::min(extents) <= 0)
      return view;
    for (int64_t i = 0; i < extents[0] * view.strides[0]; ++i)
      static_cast<int32_t*>(view.data)[i] = Mostly((Below(count + 1) + 1) % (count + 1) - 1);
    return view;
  }

  kiln_operand Operand(int32_t dtype, int64_t size, double scalar) {
    const int kind = Below(8);
    if (kind == 1) return {.view = View(dtype, {size})};
    if (kind == 2) return {.per_call = Mostly(1)};
    return {.scalar = kind == 3 ? Scalar() : scalar};
  }

  // The fields that a product's options and a convolution's share.
  template <typename Options>
  Options WithEpilogue(int64_t n) {
    steps_.resize(Rarely() ? Below(40) : Below(3));
    for (kiln_step& step : steps_) {
      step.op = Mostly(KILN_ADD + Below(KILN_HARD_SWISH));
      const int32_t dtype = Below(2) == 0 ? KILN_F32 : KILN_I32;
      const int count = Rarely() ? 4 : c::OperandCountOf(step.op);
      for (int i = 0; i < 4; ++i)
        step.operands[i] = i < count ? Operand(dtype, n, 1) : kiln_operand{};
    }
    Options options = {.size = Size<Options>(),
                       .epilogue = steps_.empty() ? nullptr : MostlyNotNull(steps_.data())};
    options.epilogue_count = steps_.size();
    if (Below(4) == 3) options.a_zero_point = Operand(KILN_U8, 1, 0);
    if (Below(4) == 3) options.w_zero_point = Operand(KILN_I8, n, 0);
    return options;
  }

  kiln_call Call(int64_t n) {
    kiln_call call = {.size = Size<kiln_call>()};
    if (Below(4) == 1) {
      operand_ = View(KILN_F32, {n});
      call.operands = MostlyNotNull(&operand_);
      call.operand_count = Rarely() ? SIZE_MAX : 1;
    }
    call.shares = Mostly(Below(4));
    call.share = Mostly(0);
    if (Below(4) == 1) call.scratch = Memory(call.scratch_bytes = size_t{1} << Below(19));
    return call;
  }

  // That of an older release, which ends after some field, or one that was never set.
  template <typename Options>
  size_t Size() {
    if (!Rarely()) return sizeof(Options);
    return Below(2) == 0 ? Below(sizeof(Options) / 8) * 8 : 4097 + Byte();
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 18;

  int Byte() {
    if (rest_.empty()) return 0;
    return static_cast<uint8_t>(std::exchange(rest_, rest_.substr(1)).front());
  }

  // Leaves the data null where the elements are too many to visit, or lie too far apart.
  void Provide(kiln_view& view) {
    if (view.dtype < 0 || view.dtype > KILN_U8 || view.rank < 0 || view.rank > KILN_MAX_RANK) {
      view.data = Memory(0);
      return;
    }
    double count = 1, low = 0, high = 1;
    for (int axis = 0; axis < view.rank; ++axis) {
      const auto extent = static_cast<double>(view.extents[axis]);
      const auto stride = static_cast<double>(view.strides[axis]);
      count *= std::max(extent, 0.0);
      (stride < 0 ? low : high) += (extent - 1) * stride;
    }
    if (count == 0) low = high = 0;
    if (count > 1 << 14 || high - low > kMostBytes) return;
    const int64_t bytes = std::array{4, 2, 2, 4, 2, 2, 1, 1}[view.dtype];
    if (auto* data = MostlyNotNull(static_cast<char*>(Memory(std::llround(high - low) * bytes))))
      view.data = data - std::llround(low) * bytes;
  }

  absl::string_view rest_;
  std::deque<GuardedBuffer> memory_;
  std::vector<kiln_step> steps_;
  kiln_view operand_ = {};
};

}  // namespace kiln::fuzz

#endif  // KILN_TESTS_FUZZ_C_ARGUMENTS_H_
