// The floats of 8 bits, beside tables that are made here from each format's fields.
#include <cmath>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

struct Format {
  // What the code would mean if the format had no special values.
  double magnitude(int code) const {
    const int exponent = code >> fraction_bits;
    const int fraction = code % (1 << fraction_bits);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  double value(int code) const {
    if (code == 128 && !has_minus_zero) return nan;
    const int low = code % 128;
    const double size = low <= largest ? magnitude(low) : (low == largest + 1 ? overflow : nan);
    return code < 128 ? size : -size;
  }

  DType type;
  int fraction_bits;
  int bias;
  int largest;  // The code of the greatest finite value.
  double overflow;
  bool has_minus_zero;
};

const std::array<Format, 4> formats{{{f8e4m3, 3, 7, 126, nan, true},
                                     {f8e5m2, 2, 15, 123, inf, true},
                                     {f8e4m3fnuz, 3, 8, 127, nan, false},
                                     {f8e5m2fnuz, 2, 16, 127, nan, false}}};

// Tells -0 from 0.
void expect_same(const Array& output, const Values& expected) {
  const Values got = output.values();
  EXPECT_THAT(got, same_values(expected)) << output.type().name();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == 0) EXPECT_EQ(std::signbit(got[i]), std::signbit(expected[i])) << i;
  }
}

class Fp8 : public OnTarget {
 protected:
  std::vector<Array> outputs(std::vector<Parameter> parameters, const std::vector<Tensor>& results,
                             const std::vector<Array>& inputs = {}) const {
    parameters.insert(parameters.end(), results.begin(), results.end());
    return checked(auto_schedule(parameters, target), inputs).outputs;
  }
};

TEST_P(Fp8, WidensEveryValue) {
  const Tensor codes = placeholder("codes", {256}, u8);
  const auto wide = compute("wide", {256}, [&](Var i) {
    Tuple values;
    for (const Format& format : formats) {
      const Expr x = bitcast(format.type, codes(i));
      values.insert(values.end(), {cast(f32, x), cast(bf16, x), x});
    }
    return values;
  });
  const auto got = outputs({codes}, wide, {array({256}, u8, std::identity())});
  for (std::size_t i = 0; i < got.size(); ++i) {
    expect_same(got[i], tabulate(256, [&](auto code) {
                  return formats[i / 3].value(static_cast<int>(code));
                }));
  }
}

TEST_P(Fp8, RoundsEveryTieToEvenAndOverflows) {
  for (const DType source : {f32, f64}) {
    std::vector<Parameter> parameters;
    std::vector<Array> inputs;
    std::vector<Values> expected;
    for (const Format& format : formats) {
      Values given{nan, inf, 1e30, 1e-40};
      Values rounded{nan, format.overflow, format.overflow, 0};
      const auto value = [&](int code) {
        return code > format.largest ? format.overflow : format.magnitude(code);
      };
      const double nudge = source == f32 ? 0x1p-23 : 0x1p-50;
      for (int code = 0; code < 128; ++code) {
        const double tie = (format.magnitude(code) + format.magnitude(code + 1)) / 2;
        given.insert(given.end(), {tie * (1 - nudge), tie, tie * (1 + nudge)});
        rounded.insert(rounded.end(), {value(code), value(code + code % 2), value(code + 1)});
      }
      for (std::size_t i = given.size(); i-- > 0;) {
        given.push_back(-given[i]);
        rounded.push_back(rounded[i] == 0 && !format.has_minus_zero ? 0 : -rounded[i]);
      }
      inputs.push_back(Array::from_values({std::ssize(given)}, source, given));
      parameters.emplace_back(placeholder("x", {given.size()}, source));
      expect_same(Array::from_values({std::ssize(given)}, format.type, given), rounded);
      expected.push_back(rounded);
    }
    const auto narrow = compute("narrow", {inputs[0].size()}, [&](Var i) {
      Tuple values;
      for (std::size_t f = 0; f < formats.size(); ++f)
        values.push_back(cast(formats[f].type, parameters[f].tensor(i)));
      return values;
    });
    const auto got = outputs(parameters, narrow, inputs);
    for (std::size_t f = 0; f < formats.size(); ++f) expect_same(got[f], expected[f]);
  }
}

TEST_P(Fp8, SumsInF32) {
  const Tensor x = placeholder("x", {2, 700}, f8e4m3);
  const Var k = reduce_axis("k", 700);
  const Tensor sum = compute("sum", {2}, [&](Var i) { return reduce_sum(x(i, k), k); });
  const Tensor running =
      compute("running", x.shape(), [&](Var i, Var j) { return scan_sum(x(i, j), j); });
  const Tensor peak = compute("peak", {2}, [&](Var i) { return reduce_max(x(i, k), k); });
  const auto got =
      outputs({x}, {sum, running, peak},
              {array({2, 700}, f8e4m3, [](auto i) { return i < 700 ? 1.125 : -448; })});
  EXPECT_EQ(got[0].type(), f32);
  EXPECT_EQ(got[0].values(), (Values{787.5, -313600}));
  EXPECT_EQ(got[1].values()[699], 787.5);
  EXPECT_EQ(got[2].values(), (Values{1.125, -448}));
}

// The outputs round, which the checker must allow for.
TEST_P(Fp8, PassesTheCheckerOnGeneratedInputs) {
  const Tensor x = placeholder("x", {300}, f8e4m3);
  const Tensor z = placeholder("z", {300}, f8e5m2fnuz);
  outputs({x, z}, compute("y", {300}, [&](Var i) {
            return Tuple{select(z(i) > 0, x(i), 0),
                         select(x(i) > 0, z(i), z(299 - i)),
                         x(i) * z(i) + 0.1,
                         cast(f8e5m2, tanh(x(i)) / 3),
                         cast(f8e4m3, x(i) * z(i) / 1000),
                         cast(f8e4m3fnuz, x(i) * 100)};
          }));
}

WARPFOLD_ON_TARGETS(Fp8, true);

TEST(Fp8Types, ArithmeticGivesF32AndChoosingDoesNot) {
  const Var c("c", boolean);
  for (const Format& format : formats) {
    const Var x("x", format.type);
    for (const Expr& e : {x + x, x * 2, x / 0.5, -x, x * Var("h", f16), x + Var("n", i8), sqrt(x),
                          rsqrt(x), sigmoid(x), fma(x, x, x), select(c, x, 1.5)}) {
      EXPECT_EQ(e.type(), f32) << e.to_string();
    }
    EXPECT_EQ((x + Var("d", f64)).type(), f64);
    EXPECT_EQ(select(c, x, x).type(), format.type);
    EXPECT_EQ(select(c, 0, x).type(), format.type);
    EXPECT_EQ(select(c, x, 0.0).type(), format.type);
    EXPECT_EQ(max(x, x).type(), format.type);
    EXPECT_EQ(DType::parse(format.type.name()), format.type);
  }
}

}  // namespace
}  // namespace warpfold::test
