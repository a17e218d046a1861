// Emits the arithmetic of a sliding kernel, as straight-line code.
//
// The window's products are listed, without those on the padding, and sorted so that those with the
// same input are neighbours. Every such order keeps each accumulator's own products in the order
// (row, column, channel) of the filter, which fixes the bits. The registers that the accumulators
// leave then serve as a cache of weights and inputs. As the whole list is known, the value to drop
// is the one that is needed latest. So a 3x3 filter stays in registers and each input is loaded
// once, while a larger one keeps the part that is in use, without a case for either.

#include "kiln/jit/sliding/window_generator.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kiln/jit/emit/element_access.h"

namespace kiln {
namespace {

constexpr int kNeverAgain = std::numeric_limits<int>::max();
// A window with more products loops over the filter's rows, to stay in the micro-op cache.
constexpr int kMostUnrolledProducts = 800;
// As many as x86 has registers left for.
constexpr int kMostRowPointers = 5;

// Finds a tile's inputs, and brings them to the lanes that multiply them.
class InputReader {
 public:
  explicit InputReader(const PassFrame& frame) : e_(frame.e), key_(frame.key), image_(frame.image) {
    for (int i = 0; i < std::min(key_.y.outputs + 1, kMostRowPointers); ++i)
      rows_.push_back({e_.TakeGp()});
  }

  // Whether a channel is one f32 in memory, for all the lanes.
  bool broadcasts() const { return key_.groups == 1 && IsPlain(); }
  // Whether the lanes are a permutation of a *source*: a vector's worth of a pixel's inputs.
  bool permutes() const {
    return !broadcasts() && (key_.group_inputs > 1 || key_.groups != key_.cols);
  }
  // Whether an instruction can take a source straight from memory.
  bool SourceIsInMemory() const {
    return !broadcasts() && IsPlain() && key_.inputs() == e_.lanes();
  }
  int SourceOf(int channel) const { return channel / e_.lanes(); }

  // The pointers to rows are kept until ForgetRows.
  Address At(int64_t y, int64_t x) {
    if (y == 0) return {image_, x * key_.pixel_bytes};
    auto row = std::ranges::find(rows_, y, &Row::y);
    if (row == rows_.end()) {
      row = std::ranges::min_element(rows_, {}, &Row::last_use);
      row->y = y;
      e_.Set(row->pointer, y);
      e_.Multiply(row->pointer, e_.Argument(offsetof(SlidingArgs, image_row_bytes)));
      e_.Add(row->pointer, image_);
    }
    row->last_use = ++uses_;
    return {row->pointer, x * key_.pixel_bytes};
  }
  void ForgetRows() {
    for (Row& row : rows_) row.y = 0;
  }

  void LoadSource(Vec d, Address pixel, int channel) {
    const int first = SourceOf(channel) * e_.lanes();
    LoadLanes(e_, d,
              {key_.image, pixel + int64_t{first} * BytesOf(key_.image),
               std::min(e_.lanes(), key_.inputs() - first)},
              /*as_float=*/true);
    if (key_.zero_point)
      e_.Lanewise(LaneOp::kSubF32, d, d, e_.Argument(offsetof(SlidingArgs, zero_point)));
  }

  void Permute(Vec d, VecSource source, int channel) {
    std::vector<uint8_t> lanes(e_.lanes());
    for (int lane = 0; lane < e_.lanes(); ++lane)
      lanes[lane] = key_.InputOf(lane, channel) % e_.lanes();
    e_.PermuteLanes(d, source, lanes);
  }

 private:
  struct Row {
    ScopedGp pointer;
    int64_t y = 0;
    int last_use = 0;
  };

  bool IsPlain() const { return key_.image == DType::kF32 && !key_.zero_point; }

  Emitter& e_;
  const SlidingKey& key_;
  Gp image_;
  std::vector<Row> rows_;
  int uses_ = 0;
};

// One use of a value that may be kept in a register.
struct ValueUse {
  int64_t name;
  int next = kNeverAgain;  // The number of the next product that needs it.
};

// Belady's cache, in vector registers.
class ValueCache {
 public:
  explicit ValueCache(std::vector<ScopedVec> vecs) {
    for (ScopedVec& vec : vecs) slots_.push_back({std::move(vec)});
  }

  // Until the next call, no value that is asked for gives way to another.
  void BeginProduct() {
    for (Slot& slot : slots_) slot.pinned = false;
  }

  std::optional<Vec> Find(const ValueUse& use) {
    const auto slot = std::ranges::find(slots_, use.name, &Slot::name);
    if (slot == slots_.end()) return std::nullopt;
    return Hold(*slot, use);
  }
  // Lets a value go, though this product asked for it.
  void Unpin(const ValueUse& use) {
    const auto slot = std::ranges::find(slots_, use.name, &Slot::name);
    if (slot != slots_.end()) slot->pinned = false;
  }

  // Whether the value is needed again before the one that it would replace.
  bool IsWorthKeeping(const ValueUse& use) { return use.next < Victim().next; }
  // The caller puts the value there.
  Vec Admit(const ValueUse& use) { return Hold(Victim(), use); }

 private:
  struct Slot {
    ScopedVec vec;
    int64_t name = -1;
    int next = kNeverAgain;
    bool pinned = false;
  };

  static Vec Hold(Slot& slot, const ValueUse& use) {
    slot.name = use.name;
    slot.next = use.next;
    slot.pinned = true;
    return slot.vec;
  }
  Slot& Victim() {
    return *std::ranges::max_element(slots_, {},
                                     [](const Slot& slot) { return slot.pinned ? -1 : slot.next; });
  }

  std::vector<Slot> slots_;
};

class WindowGenerator {
 public:
  explicit WindowGenerator(const PassFrame& frame)
      : f_(frame), e_(frame.e), key_(frame.key), reader_(frame), work_(e_.TakeGp()) {}

  void Emit() {
    const int products = key_.pixels() * key_.y.taps * key_.x.taps * key_.group_inputs;
    if (key_.stretch == 0 || products <= kMostUnrolledProducts) return EmitRows({0, key_.y.taps});
    for (int ky = 0, end = 1; ky < key_.y.taps; ky = end++) {
      while (end < key_.y.taps && HaveSameRealRows(ky, end)) ++end;
      if (end == ky + 1)
        EmitRows({ky, end});
      else
        EmitLoopOverRows({ky, end});
    }
  }

 private:
  struct Product {
    std::array<int64_t, 3> order;
    int pixel;
    int64_t y;  // The input's position.
    int64_t x;
    int channel;
    int depth;
    ValueUse weight;
    ValueUse input;
    ValueUse source;
  };

  bool HaveSameRealRows(int ky, int other) const {
    for (int row = 0; row < key_.y.outputs; ++row) {
      if (key_.y.IsReal(row, ky) != key_.y.IsReal(row, other)) return false;
    }
    return true;
  }

  int64_t FilterRowBytes() const {
    return int64_t{key_.x.taps} * key_.group_inputs * e_.vector_bytes();
  }

  void EmitLoopOverRows(Range kys) {
    const Label loop = e_.NewLabel();
    e_.Set(work_, kys.size() - 1);
    e_.BindLoop(loop);
    reader_.ForgetRows();
    EmitRows({kys.begin, kys.begin + 1});
    e_.Set(f_.image, reader_.At(key_.y.dilation, 0).base);
    e_.Add(f_.filter, FilterRowBytes());
    e_.SubtractAndJump(work_, 1, /*negative=*/false, loop);
    reader_.ForgetRows();
    rows_passed_ += static_cast<int>(kys.size());
  }

  std::vector<Product> ListProducts(Range kys) const {
    std::vector<Product> products;
    for (auto ky = static_cast<int>(kys.begin); ky < kys.end; ++ky) {
      for (int pixel = 0; pixel < key_.pixels(); ++pixel) {
        const int row = pixel / key_.x.outputs;
        const int col = pixel % key_.x.outputs;
        for (int kx = 0; kx < key_.x.taps; ++kx) {
          if (!key_.y.IsReal(row, ky) || !key_.x.IsReal(col, kx)) continue;
          const int64_t y = key_.y.Position(row, ky - rows_passed_);
          const int64_t x = key_.x.Position(col, kx);
          for (int channel = 0; channel < key_.group_inputs; ++channel) {
            const int depth =
                ((ky - rows_passed_) * key_.x.taps + kx) * key_.group_inputs + channel;
            const int64_t place = (y << 28 | x) * kMaxSlidingInputs;
            products.push_back(
                {key_.stretch == 0
                     ? std::array<int64_t, 3>{y, x, channel}
                     : std::array<int64_t, 3>{ky, key_.x.Position(col % key_.stretch, kx), channel},
                 pixel,
                 y,
                 x,
                 channel,
                 depth,
                 {int64_t{4} * depth},
                 {4 * (place + channel) + 1},
                 {4 * (place + reader_.SourceOf(channel)) + 2}});
          }
        }
      }
    }
    std::ranges::sort(products, {}, [](const Product& product) {
      return std::tie(product.order, product.pixel);
    });
    std::unordered_map<int64_t, int> next_uses;
    for (auto i = static_cast<int>(products.size()); i-- > 0;) {
      for (ValueUse* use : {&products[i].weight, &products[i].input, &products[i].source})
        use->next = std::exchange(next_uses.try_emplace(use->name, kNeverAgain).first->second, i);
    }
    return products;
  }

  void EmitRows(Range kys) {
    const std::vector<Product> products = ListProducts(kys);
    ValueCache cache(e_.TakeVecs(e_.free_vecs() - (e_.has_memory_operands() ? 0 : 1)));
    for (const Product& product : products) EmitProduct(product, cache);
  }

  // At most one factor comes from memory: the one that is least worth a register.
  void EmitProduct(const Product& product, ValueCache& cache) {
    cache.BeginProduct();
    const Address weight_place = {f_.filter, int64_t{product.depth} * e_.vector_bytes()};
    const Vec acc = f_.acc(product.pixel, 0);
    std::optional<Vec> weight = cache.Find(product.weight);
    std::optional<Vec> input = cache.Find(product.input);
    const std::optional<Vec> source = cache.Find(product.source);
    if (!input && reader_.SourceIsInMemory() && !reader_.permutes() &&
        (weight || product.weight.next < product.input.next) &&
        !cache.IsWorthKeeping(product.input)) {
      if (!weight)
        e_.Load(weight.emplace(cache.Admit(product.weight)), weight_place, e_.vector_bytes());
      return e_.Lanewise(LaneOp::kAddProductF32, acc, *weight, reader_.At(product.y, product.x));
    }
    if (!input) input = LoadInput(product, source, cache);
    cache.Unpin(product.source);
    if (!weight && cache.IsWorthKeeping(product.weight))
      e_.Load(weight.emplace(cache.Admit(product.weight)), weight_place, e_.vector_bytes());
    e_.Lanewise(LaneOp::kAddProductF32, acc, *input, weight ? VecSource(*weight) : weight_place);
  }

  Vec LoadInput(const Product& product, std::optional<Vec> source, ValueCache& cache) {
    const Vec input = cache.Admit(product.input);
    const auto pixel = [&] { return reader_.At(product.y, product.x); };
    if (reader_.broadcasts()) {
      e_.Broadcast(input, pixel() + int64_t{4} * product.channel);
    } else if (!reader_.permutes()) {
      reader_.LoadSource(input, pixel(), 0);
    } else if (!source && reader_.SourceIsInMemory() && !cache.IsWorthKeeping(product.source)) {
      reader_.Permute(input, pixel(), product.channel);
    } else {
      if (!source)
        reader_.LoadSource(source.emplace(cache.Admit(product.source)), pixel(), product.channel);
      reader_.Permute(input, *source, product.channel);
    }
    return input;
  }

  const PassFrame& f_;
  Emitter& e_;
  const SlidingKey& key_;
  InputReader reader_;
  ScopedGp work_;
  int rows_passed_ = 0;  // Of the filter, by the frame's pointers.
};

// The products of one channel, each under a test of its pixel's bit.
void EmitGuardedProducts(const PassFrame& f, InputReader& reader, Gp pixels, int channel) {
  Emitter& e = f.e;
  const ScopedVec weight = e.TakeVec();
  const ScopedVec source = e.TakeVec();
  const ScopedVec permuted = e.TakeVec();
  e.Load(weight, {f.filter}, e.vector_bytes());
  reader.ForgetRows();
  for (int pixel = 0; pixel < f.key.pixels(); ++pixel) {
    const Address place = reader.At(f.key.y.Position(pixel / f.key.x.outputs, 0),
                                    f.key.x.Position(pixel % f.key.x.outputs, 0));
    const Label skip = e.NewLabel();
    e.JumpIfBits(pixels, 1 << pixel, /*any_set=*/false, skip);
    if (reader.broadcasts())
      e.Broadcast(source, place);
    else
      reader.LoadSource(source, place, channel);
    if (reader.permutes()) reader.Permute(permuted, source, channel);
    e.Lanewise(LaneOp::kAddProductF32, f.acc(pixel, 0), weight,
               reader.permutes() ? Vec{permuted} : Vec{source});
    e.Bind(skip);
  }
}

}  // namespace

void EmitWindowPass(const PassFrame& frame) { WindowGenerator(frame).Emit(); }

void EmitStepPass(const PassFrame& frame, Gp pass) {
  Emitter& e = frame.e;
  InputReader reader(frame);
  const ScopedGp channel = e.TakeGp();
  const ScopedGp pixels = e.TakeGp();
  e.Load(channel, {pass, offsetof(SlidingPass, channel)});
  e.Load(pixels, {pass, offsetof(SlidingPass, pixels)});
  if (reader.broadcasts()) {
    for (size_t i = 0; i < sizeof(float); ++i) e.Add(frame.image, channel);
    return EmitGuardedProducts(frame, reader, pixels, 0);
  }
  // Each channel has a permutation, and so code, of its own.
  const Label done = e.NewLabel();
  for (int i = 0; i < frame.key.group_inputs; ++i) {
    const Label next = e.NewLabel();
    e.SubtractAndJump(channel, 1, /*negative=*/false, next);
    EmitGuardedProducts(frame, reader, pixels, i);
    e.Jump(done);
    e.Bind(next);
  }
  e.Bind(done);
}

}  // namespace kiln
