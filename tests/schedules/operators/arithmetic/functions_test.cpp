// The accuracy of rsqrt, exp2, expm1, log1p and sigmoid, beside the C library's in long double.
#include <cmath>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

struct Function {
  const char* name;
  Expr (*build)(const Expr&);
  long double (*exact)(long double);
  double ulps;  // In f32 and f64.
};

const std::array<Function, 5> functions{{
    {"rsqrt", rsqrt, [](long double x) { return 1 / std::sqrt(x); }, 2},
    {"exp2", exp2, [](long double x) { return std::exp2(x); }, 8},
    {"expm1", expm1, [](long double x) { return std::expm1(x); }, 8},
    {"log1p", log1p, [](long double x) { return std::log1p(x); }, 8},
    {"sigmoid", sigmoid, [](long double x) { return 1 / (1 + std::exp(-x)); }, 8},
}};

struct Format {
  DType type;
  int precision;
  int least_exponent;  // Of a subnormal number.
  int most_exponent;
};

// Special values, the ends of each function's range, and both signs of every magnitude.
Values arguments(const Format& format) {
  Values x{nan,
           inf,
           0,
           1,
           0.75,
           1 - std::ldexp(1, -format.precision),
           std::ldexp(1, format.least_exponent)};
  for (const int exponent : {format.most_exponent, format.least_exponent}) {
    for (const double near : {-1.0, -0.01, 0.0, 0.99, 1.0, 2.0}) {
      x.insert(x.end(), {exponent + near, (exponent + near) * std::log(2)});
    }
  }
  const int count = is_full_run() ? 20000 : 150;
  for (int i = 0; i < count; ++i) {
    const double share = (i + 0.37) / count;
    x.push_back(std::exp2(std::lerp(format.least_exponent, format.most_exponent + 1, share)));
    x.insert(x.end(), {share * 2, share * format.most_exponent});
  }
  for (std::size_t i = x.size(); i-- > 0;) x.push_back(-x[i]);
  return x;
}

class Functions : public OnTarget {
 protected:
  void expect_accurate(const Format& format) const {
    const DType type = format.type;
    const Values wanted = arguments(format);
    const Array input = Array::from_values({std::ssize(wanted)}, type, wanted);
    const Tensor x = placeholder("x", {input.size()}, type);
    const std::vector<Tensor> y = compute("y", x.shape(), [&](Var i) {
      Tuple values;
      for (const Function& function : functions) values.push_back(function.build(x(i)));
      return values;
    });
    const auto outputs = checked(auto_schedule({x, y[0], y[1], y[2], y[3], y[4]}, target), {input},
                                 {.assemble = false, .compare = false})
                             .outputs;
    const Values given = input.values();
    for (std::size_t f = 0; f < functions.size(); ++f) {
      EXPECT_EQ(outputs[f].type(), type);
      const Values got = outputs[f].values();
      double worst = 0;
      double worst_at = 0;
      for (std::size_t i = 0; i < given.size(); ++i) {
        const double error = ulps_between(got[i], functions[f].exact(given[i]), format);
        if (error > worst) std::tie(worst, worst_at) = std::pair(error, given[i]);
      }
      RecordProperty(functions[f].name + ("_" + type.name()), std::to_string(worst));
      // A half is computed in f32 and rounded once.
      EXPECT_LE(worst, type.bits < 32 ? 0.51 : functions[f].ulps)
          << functions[f].name << " of " << worst_at << " in " << type.name();
    }
  }

  // Infinite unless NaNs and signs agree. An infinity counts as the first power of two past the
  // range.
  static double ulps_between(double got, long double exact, const Format& format) {
    if (std::isnan(got) || std::isnan(exact)) return std::isnan(got) && std::isnan(exact) ? 0 : inf;
    if (std::signbit(got) != std::signbit(exact)) return inf;
    const long double end = std::ldexp(1.0L, format.most_exponent + 1);
    const long double size = std::min(std::abs(exact), end);
    const int last_place =
        size == 0 ? format.least_exponent
                  : std::max(std::ilogb(size) - format.precision + 1, format.least_exponent);
    return static_cast<double>(
        std::ldexp(std::abs(std::min<long double>(std::abs(got), end) - size), -last_place));
  }
};

TEST_P(Functions, MeetTheirBoundsInF32) { expect_accurate({f32, 24, -149, 127}); }
TEST_P(Functions, MeetTheirBoundsInF64) { expect_accurate({f64, 53, -1074, 1023}); }
TEST_P(Functions, RoundOnceInHalves) {
  expect_accurate({f16, 11, -24, 15});
  if (is_full_run()) expect_accurate({bf16, 8, -133, 127});
}

TEST_P(Functions, GiveExactPowersOfTwo) {
  const Tensor x = placeholder("x", {280}, i32);
  const Tensor y = compute("y", {280}, [&](Var i) { return exp2(x(i)); });
  const Array exponents = array({280}, i32, [](auto i) { return i - 151; });
  EXPECT_EQ(checked(auto_schedule({x, y}, target), {exponents}).outputs[0].values(),
            tabulate(280, [](auto i) { return std::ldexp(1.0F, static_cast<int>(i) - 151); }));
}

TEST_P(Functions, AgreeWithTheReference) {
  const Tensor x = placeholder("x", {300}, f32);
  const Tensor y = compute("y", {300}, [&](Var i) {
    return log1p(exp2(x(i))) + expm1(x(i)) * sigmoid(x(i)) + rsqrt(abs(x(i)) + 1);
  });
  checked(auto_schedule({x, y}, target));
}

WARPFOLD_ON_TARGETS(Functions, true);

}  // namespace
}  // namespace warpfold::test
