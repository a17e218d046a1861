#include <array>
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kiln/bench/check/attention_reference.h"
#include "kiln/bench/check/reference.h"
#include "kiln/bench/check/seeded_problem.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Visits the offset of each element of a tensor of four axes, with its last index.
template <typename Visit>
void ForEachOfFourAxes(const TensorView& view, Visit visit) {
  for (int64_t a = 0; a < view.extent(0); ++a) {
    for (int64_t b = 0; b < view.extent(1); ++b) {
      for (int64_t c = 0; c < view.extent(2); ++c) {
        const int64_t row = a * view.stride(0) + b * view.stride(1) + c * view.stride(2);
        for (int64_t d = 0; d < view.extent(3); ++d) visit(row + d * view.stride(3), d);
      }
    }
  }
}

class AttentionDraw {
 public:
  AttentionDraw(SeededValues& random, int64_t max_work) : r_(random) {
    do {
      batch_ = r_.OneIn(4) ? 2 : 1;
      kv_heads_ = r_.Size(4);
      heads_ = kv_heads_ * (r_.OneIn(2) ? 1 : r_.Size(r_.OneIn(8) ? 100 : 8));
      queries_ = r_.OneIn(3) ? 1 : r_.Size(200);
      keys_ = r_.OneIn(30) ? 0 : r_.Size(3000);
      depth_ = Depth(options.k_type);
      value_depth_ = Depth(options.v_type);
    } while (batch_ * heads_ * queries_ * (keys_ + 4) * (depth_ + value_depth_ + 16) > max_work);
    const double unit = r_.OneIn(5) ? 1.0 / 2 : 1.0 / 128;
    inputs.q =
        r_.Refill(r_.Tensor(FloatType(), {batch_, heads_, queries_, depth_}), -255, 255, unit);
    inputs.k = Cache(options.k_type, depth_);
    inputs.v = Cache(options.v_type, value_depth_);
    if (r_.OneIn(2)) inputs.mask = Mask();
    DrawOptions();
  }

  MutableView Output(DType type) {
    return r_.Tensor(type, {batch_, heads_, queries_, value_depth_});
  }
  DType FloatType() { return std::array{DType::kF32, DType::kF16, DType::kBF16}[r_.Between(0, 2)]; }

  AttentionInputs inputs;
  AttentionOptions options;

 private:
  int64_t Depth(WeightType& blocks) {
    blocks = WeightType::kAuto;
    if (r_.OneIn(2)) return r_.Size(300);
    if (r_.OneIn(3)) blocks = r_.OneIn(2) ? WeightType::kQ8_0 : WeightType::kQ4_0;
    return 32 * r_.Size(5);
  }

  MutableView Cache(WeightType blocks, int64_t depth) {
    const int64_t batch = r_.OneIn(4) ? 1 : batch_;
    if (blocks != WeightType::kAuto) {
      const int64_t block_bytes = blocks == WeightType::kQ8_0 ? 34 : 18;
      const MutableView bytes =
          r_.Tensor(DType::kU8, {batch, kv_heads_, keys_, depth / 32 * block_bytes},
                    /*last_adjacent=*/true);
      // The top byte of each scale, which makes it about 2^-6.
      ForEachOfFourAxes(bytes, [&](int64_t offset, int64_t i) {
        if (i % block_bytes == 1)
          bytes.data()[offset] = (bytes.data()[offset] & std::byte{0x87}) | std::byte{0x20};
      });
      return bytes;
    }
    const DType type = FloatType();
    const bool adjacent = !r_.OneIn(4);
    const MutableView values = r_.Tensor(type, {batch, kv_heads_, keys_, depth}, adjacent);
    const int64_t one_in = r_.OneIn(6) ? 1 + keys_ * depth : 0;
    ForEachOfFourAxes(values, [&](int64_t offset, int64_t /*i*/) {
      if (one_in > 0 && r_.OneIn(one_in))
        WriteElement(values.data(), type, offset, r_.OneIn(2) ? NAN : kInfinity);
    });
    return values;
  }

  // Stretches that are masked, kept or biased, from single keys to several blocks.
  MutableView Mask() {
    const auto maybe = [&](int64_t extent, int64_t one_in) {
      return r_.OneIn(one_in) ? extent : 1;
    };
    const DType type = r_.OneIn(3) ? DType::kU8 : FloatType();
    const std::array extents = {maybe(batch_, 2), maybe(heads_, 3), r_.OneIn(4) ? 1 : queries_,
                                r_.OneIn(20) ? 1 : keys_};
    const bool adjacent = !r_.OneIn(4);
    const MutableView mask = r_.Tensor(type, extents, adjacent);
    const int64_t longest = r_.Size(400);
    int64_t left = 0;
    int64_t kind = 0;
    ForEachOfFourAxes(mask, [&](int64_t offset, int64_t /*key*/) {
      if (left-- == 0) {
        left = r_.Between(0, longest);
        kind = r_.Between(0, 4);
      }
      const double lowest = type == DType::kF16 ? -65504 : -kInfinity;
      const double bias = static_cast<double>(r_.Between(-64, 16)) / 8;
      WriteElement(mask.data(), type, offset,
                   IsFloat(type) ? std::array{-kInfinity, lowest, 0.0, 0.0, bias}[kind]
                                 : std::array{0, 0, 1, 1, 255}[kind]);
    });
    return mask;
  }

  void DrawOptions() {
    options.causal = r_.OneIn(2);
    if (r_.OneIn(4)) options.window = r_.Size(300);
    if (r_.OneIn(4)) options.scale = static_cast<float>(r_.Between(-20, 40)) / 64;
    if (r_.OneIn(5)) options.soft_cap = static_cast<float>(r_.Between(1, 50));
    if (r_.OneIn(5))
      options.alibi_slopes = r_.Refill(r_.Tensor(FloatType(), {heads_}), 0, 64, 1.0 / 128);
    if (r_.OneIn(5)) options.sinks = r_.Refill(r_.Tensor(FloatType(), {heads_}), -64, 64, 1.0 / 16);
  }

  SeededValues& r_;
  int64_t batch_ = 0;
  int64_t heads_ = 0;
  int64_t kv_heads_ = 0;
  int64_t queries_ = 0;
  int64_t keys_ = 0;
  int64_t depth_ = 0;
  int64_t value_depth_ = 0;
};

std::vector<uint32_t> BitsOfFourAxes(const TensorView& view) {
  std::vector<uint32_t> bits;
  ForEachOfFourAxes(
      view, [&](int64_t offset, int64_t /*i*/) { bits.push_back(CanonicalBits(view, offset)); });
  return bits;
}

}  // namespace

SeededProblem::Outcome SeededProblem::RunAttention(SeededValues& random,
                                                   const Context& context) const {
  AttentionDraw draw(random, max_work);
  const DType type = draw.FloatType();
  const MutableView output = draw.Output(type);
  const MutableView expected = draw.Output(type);
  const auto shares = static_cast<int>(random.OneIn(3) ? random.Size(40) : 0);
  const absl::Status status = invoke([&] {
    absl::Status all;
    for (int share = 0; share < std::max(shares, 1); ++share)
      all.Update(Attention(context, draw.inputs, output, draw.options, {share, shares}));
    return all;
  });
  ReferenceAttention(draw.inputs, expected, draw.options);
  Outcome outcome = {status, BitsOfFourAxes(output)};
  if (status.ok() && outcome.output != BitsOfFourAxes(expected)) {
    const absl::StatusOr<Description> how =
        DescribeAttention(context, draw.inputs, output, draw.options);
    outcome.status = absl::InternalError(absl::StrCat(
        "attention differs from the reference: ", how.ok() ? how->summary : "", " K is ",
        draw.inputs.k.layout().ToString(), ", V is ", draw.inputs.v.layout().ToString(),
        ", the mask is ", draw.inputs.mask.layout().ToString(), ", in ", shares, " shares."));
  }
  return outcome;
}

}  // namespace kiln
