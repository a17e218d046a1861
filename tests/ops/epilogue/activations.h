#ifndef KILN_TESTS_OPS_EPILOGUE_ACTIVATIONS_H_
#define KILN_TESTS_OPS_EPILOGUE_ACTIVATIONS_H_

// The activations that round, each beside its definition in double precision.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kiln/ops/epilogue/epilogue.h"

namespace kiln {

struct Activation {
  static constexpr double kTolerance = 1e-6;

  const char* name;
  Epilogue& (Epilogue::*append)();
  double (*exact)(double);

  // Relative to max(1, |expected|), and infinite for a NaN.
  static double Error(double result, double expected) {
    const double error = std::abs(result - expected) / std::max(1.0, std::abs(expected));
    return std::isnan(error) ? INFINITY : error;
  }
};

inline constexpr Activation kActivations[] = {
    {"sigmoid", &Epilogue::Sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
    {"tanh", &Epilogue::Tanh, [](double x) { return std::tanh(x); }},
    {"silu", &Epilogue::Silu, [](double x) { return x / (1 + std::exp(-x)); }},
    {"gelu", &Epilogue::Gelu, [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }},
    {"gelu-tanh", &Epilogue::GeluTanh,
     [](double x) {
       constexpr double kSqrt2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
       return x / 2 * (1 + std::tanh(kSqrt2OverPi * (x + 0.044715 * x * x * x)));
     }},
    {"hard-swish", &Epilogue::HardSwish,
     [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }},
};

}  // namespace kiln

#endif  // KILN_TESTS_OPS_EPILOGUE_ACTIVATIONS_H_
