// Compares, bit for bit, with the outputs of ONNX Runtime that run_cases.py wrote.

#include <set>

#include "kiln/tests/onnxruntime/case_files.h"

namespace kiln {
namespace {

class OnnxRuntimeTest : public CaseFilesTest {
 protected:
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
  ForEachCase({"MatMulInteger", "QLinearConv", "QLinearMatMul"},
              [&](const std::string& op, const Case& tensors) {
                const Values expected = Elements(tensors.at("y"));
                // Scales that saturated or zeroed everything would hide the rounding.
                EXPECT_GT(std::set(expected.begin(), expected.end()).size(), 8);
                for (const bool packed : {false, true}) {
                  const MutableView y = Make(tensors.at("y").layout(), {77});
                  ASSERT_THAT(Evaluate(op, tensors, packed, y), IsOk());
                  EXPECT_TRUE(Holds(y, expected));
                }
              });
}

}  // namespace
}  // namespace kiln
