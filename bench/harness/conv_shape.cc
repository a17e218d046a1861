#include "kiln/bench/harness/conv_shape.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace kiln::bench {
namespace {

using Numbers = std::vector<int64_t>;

constexpr absl::string_view kConvLetters = "ksdpgntof";

// Empty unless it is numbers of at least `least`, with an x between them.
Numbers ParseNumbers(absl::string_view text, int least) {
  constexpr int32_t kLargest = 1 << 24;
  Numbers numbers;
  for (const absl::string_view part : absl::StrSplit(text, 'x')) {
    int32_t number = 0;
    if (!absl::SimpleAtoi(part, &number) || number < least || number > kLargest) return {};
    numbers.push_back(number);
  }
  return numbers;
}

std::optional<ConvShape> Parse(absl::string_view text) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, '-');
  if (parts.size() != 3) return std::nullopt;
  const Numbers image = ParseNumbers(parts[0], 1);
  const Numbers out_channels = ParseNumbers(parts[1], 1);
  if (image.size() < 2 || image.size() > 4 || out_channels.size() != 1) return std::nullopt;
  const size_t rank = image.size() - 1;

  std::map<char, Numbers> given;
  for (absl::string_view rest = parts[2]; !rest.empty();) {
    const char letter = rest[0];
    const size_t end = std::min(rest.find_first_of(kConvLetters, 1), rest.size());
    const Numbers numbers =
        ParseNumbers(rest.substr(1, end - 1), absl::StrContains("po", letter) ? 0 : 1);
    const bool per_axis = absl::StrContains("ksdpo", letter);
    const bool fits = absl::StrContains("tf", letter)
                          ? end == 1
                          : numbers.size() == 1 || (per_axis && numbers.size() == rank);
    if (!fits || !absl::StrContains(kConvLetters, letter) ||
        !given.emplace(letter, numbers).second) {
      return std::nullopt;
    }
    rest.remove_prefix(end);
  }
  if (!given.contains('k') || (given.contains('o') && !given.contains('t'))) return std::nullopt;

  const auto value = [&](char letter, size_t axis, int64_t otherwise) {
    return given.contains(letter) ? given[letter][axis % given[letter].size()] : otherwise;
  };
  ConvShape shape = {
      {}, image.back(), out_channels[0], value('g', 0, 1), value('n', 0, 1), given.contains('f')};
  for (size_t i = 0; i < rank; ++i) {
    ConvShape::Axis& axis = shape.axes.emplace_back(
        ConvShape::Axis{image[i], value('k', i, 1), value('s', i, 1), value('d', i, 1)});
    axis.transposed = given.contains('t');
    axis.padding = value('p', i, axis.usual_padding());
    axis.output_padding = value('o', i, axis.usual_output_padding());
  }
  return shape;
}

bool IsTooLarge(const Numbers& extents) {
  return std::accumulate(extents.begin(), extents.end(), 1.0, std::multiplies<double>()) > 0x1p48;
}

}  // namespace

int64_t ProductOf(const Numbers& extents) {
  return std::accumulate(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

int64_t ConvShape::Axis::usual_padding() const {
  return transposed ? std::max<int64_t>(0, reach() - stride + 1) / 2 : reach() / 2;
}

int64_t ConvShape::Axis::usual_output_padding() const {
  const int64_t missing = stride + 2 * padding - reach();
  return transposed && missing > 0 && missing < std::max(stride, dilation) ? missing : 0;
}

Numbers ConvShape::Each(int64_t Axis::* field) const {
  Numbers values(axes.size());
  std::ranges::transform(axes, values.begin(), field);
  return values;
}

Numbers ConvShape::ImageExtents() const {
  Numbers extents = {batch};
  for (const Axis& axis : axes) extents.push_back(axis.image);
  extents.push_back(in_channels);
  return extents;
}

Numbers ConvShape::FilterExtents() const {
  Numbers extents = {transposed() ? in_channels : out_channels};
  for (const Axis& axis : axes) extents.push_back(axis.filter);
  extents.push_back((transposed() ? out_channels : in_channels) / groups);
  return extents;
}

Numbers ConvShape::OutputExtents() const {
  Numbers extents = {batch};
  for (const Axis& axis : axes) extents.push_back(axis.output());
  extents.push_back(out_channels);
  return extents;
}

int64_t ConvShape::depth() const {
  int64_t terms = in_channels / groups;
  for (const Axis& axis : axes)
    terms *= CeilDiv(axis.filter,
                     axis.transposed ? axis.stride / std::gcd(axis.stride, axis.dilation) : 1);
  return terms;
}

double ConvShape::multiplications() const {
  const int64_t pixels = transposed() ? ProductOf(ImageExtents()) / in_channels
                                      : ProductOf(OutputExtents()) / out_channels;
  return static_cast<double>(pixels) * static_cast<double>(ProductOf(FilterExtents()));
}

ConvOptions ConvShape::options() const {
  ConvOptions options = {.groups = groups, .fast_math = fast_math};
  for (size_t i = 0; i < axes.size(); ++i) {
    options.strides[i] = axes[i].stride;
    options.dilations[i] = axes[i].dilation;
    options.pad_before[i] = options.pad_after[i] = axes[i].padding;
  }
  return options;
}

ConvTransposeOptions ConvShape::transpose_options() const {
  const ConvOptions same = options();
  ConvTransposeOptions options = {same.order, same.strides, same.dilations, same.pad_before,
                                  same.pad_after};
  std::ranges::transform(axes, options.output_padding.begin(), &Axis::output_padding);
  options.groups = groups;
  return options;
}

std::string ConvShape::ToString() const {
  std::string text = absl::StrCat(absl::StrJoin(Each(&Axis::image), "x"), "x", in_channels, "-",
                                  out_channels, "-");
  const auto append = [&](const char* letter, Numbers values) {
    if (std::ranges::min(values) == std::ranges::max(values)) values.resize(1);
    absl::StrAppend(&text, letter, absl::StrJoin(values, "x"));
  };
  const auto append_above_one = [&](const char* letter, const Numbers& values) {
    if (std::ranges::max(values) > 1) append(letter, values);
  };
  append("k", Each(&Axis::filter));
  append_above_one("s", Each(&Axis::stride));
  append_above_one("d", Each(&Axis::dilation));
  if (std::ranges::any_of(axes,
                          [](const Axis& one) { return one.padding != one.usual_padding(); })) {
    append("p", Each(&Axis::padding));
  }
  append_above_one("g", {groups});
  append_above_one("n", {batch});
  if (transposed()) text += 't';
  if (std::ranges::any_of(
          axes, [](const Axis& one) { return one.output_padding != one.usual_output_padding(); })) {
    append("o", Each(&Axis::output_padding));
  }
  if (fast_math) text += 'f';
  return text;
}

absl::StatusOr<ConvShape> ParseConvShape(absl::string_view text) {
  const auto refuse = [&](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat("'", text, "' ", why));
  };
  const std::optional<ConvShape> shape = Parse(absl::AsciiStrToLower(text));
  if (!shape) {
    return refuse(
        "is not a convolution. Write HxWxIN-OUT-kFILTER, such as 56x56x64-128-k3, then any of "
        "sSTRIDE, dDILATION, pPADDING, gGROUPS and nBATCH; t, for transposed, with "
        "oOUTPUT_PADDING; and f, for fast_math.");
  }
  if (shape->in_channels % shape->groups != 0 || shape->out_channels % shape->groups != 0) {
    return refuse("has channels that its groups do not divide.");
  }
  for (const ConvShape::Axis& axis : shape->axes) {
    if (axis.transposed && axis.output() < 1) return refuse("has padding that leaves no output.");
    if (axis.output_padding >= std::max(axis.stride, axis.dilation))
      return refuse("has output padding that is not less than its stride or its dilation.");
    if (!axis.transposed && axis.reach() > axis.image + 2 * axis.padding) {
      return refuse("has a filter larger than its padded image.");
    }
  }
  if (IsTooLarge(shape->ImageExtents()) || IsTooLarge(shape->FilterExtents()) ||
      IsTooLarge(shape->OutputExtents())) {
    return refuse("is too large.");
  }
  return *shape;
}

}  // namespace kiln::bench
