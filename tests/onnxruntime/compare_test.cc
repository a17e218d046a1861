// Compares, bit for bit, with the outputs of ONNX Runtime that run_cases.py wrote.

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "kiln/tests/ops/fixtures.h"

namespace kiln {
namespace {

using Case = std::map<std::string, MutableView>;

class OnnxRuntimeTest : public IsaTest {
 protected:
  Case Read(std::istream& file) {
    Case tensors;
    std::string name, type;
    for (size_t rank = 0; file >> name >> type >> rank;) {
      std::vector<int64_t> extents(rank);
      for (int64_t& extent : extents) file >> extent;
      const auto dtype =
          static_cast<DType>(std::ranges::find(kDTypes, type, &DTypeInfo::name) - kDTypes.begin());
      Values values(ValueOf(Layout::Strided(dtype, extents, {}).ElementCount()));
      for (double& value : values) file >> value;
      tensors[name] = Make(dtype, extents, values);
    }
    return tensors;
  }

  absl::Status Evaluate(const std::string& op, const Case& x, bool packed, const MutableView& y) {
    const auto value = [&](const char* name, int index, double fallback = 0) {
      return x.contains(name) ? Elements(x.at(name)).at(index) : fallback;
    };
    const Quantization zero_points = {value("a_zero", 0), x.at("w_zero")};
    Epilogue steps;
    if (x.contains("bias")) steps.Bias(x.at("bias"));
    if (op != "MatMulInteger") {
      steps.Requantize({Rounding::kFloat, x.at("a_scale"), x.at("w_scale"), x.at("y_scale"),
                        static_cast<int32_t>(value("y_zero", 0))});
    }
    if (op != "QLinearConv") {
      return Multiply(context_, packed, x.at("a"), x.at("w"), y,
                      {.epilogue = steps, .quantization = zero_points});
    }
    ConvOptions options = {.order = ChannelOrder::kFirst,
                           .groups = static_cast<int64_t>(value("group", 0, 1)),
                           .epilogue = steps,
                           .quantization = zero_points};
    const int spatial = y.rank() - 2;
    for (int i = 0; i < spatial; ++i) {
      options.strides[i] = static_cast<int64_t>(value("strides", i, 1));
      options.dilations[i] = static_cast<int64_t>(value("dilations", i, 1));
      options.pad_before[i] = static_cast<int64_t>(value("pads", i));
      options.pad_after[i] = static_cast<int64_t>(value("pads", spatial + i));
    }
    return packed ? ValueOf(PlanConv(context_, x.at("w"), options)).Run(x.at("a"), y)
                  : Conv(context_, x.at("a"), x.at("w"), y, options);
  }
};
KILN_ON_EACH_ISA(OnnxRuntimeTest);

TEST_P(OnnxRuntimeTest, GivesTheSameIntegers) {
  const char* folder = std::getenv("KILN_CASES");
  ASSERT_NE(folder, nullptr) << "run this program through run_cases.py";
  std::set<std::string> seen;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    SCOPED_TRACE(entry.path().filename());
    std::ifstream file(entry.path());
    std::string op;
    file >> op;
    seen.insert(op);
    const Case tensors = Read(file);
    const Values expected = Elements(tensors.at("y"));
    // Scales that saturated or zeroed everything would hide the rounding.
    EXPECT_GT(std::set(expected.begin(), expected.end()).size(), 8);
    for (const bool packed : {false, true}) {
      const MutableView y = Make(tensors.at("y").layout(), {77});
      ASSERT_THAT(Evaluate(op, tensors, packed, y), IsOk());
      EXPECT_TRUE(Holds(y, expected));
    }
  }
  EXPECT_THAT(seen, testing::ElementsAre("MatMulInteger", "QLinearConv", "QLinearMatMul"));
}

}  // namespace
}  // namespace kiln
