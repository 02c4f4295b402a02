#include <warpfold/ops/reductions.h>

#include <complex>

#include "tests/schedules/operators/views/fixture.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Number = std::complex<double>;

template <class Value>
Values parts(std::int64_t count, const Value& value) {
  return tabulate(2 * count, [&](std::int64_t i) {
    const Number z = value(i / 2);
    return i % 2 == 0 ? z.real() : z.imag();
  });
}

template <class Value>
Array complex_array(const Sizes& shape, DType type, const Value& value) {
  return Array::from_values(shape, type, parts(Array(shape, type).size(), value));
}

Number sample(std::int64_t i) {
  return {static_cast<double>(i % 13 - 6) / 4, static_cast<double>(i % 7 - 3) / 2 + 0.25};
}

auto near(const Values& expected, double tolerance) {
  return testing::Pointwise(testing::DoubleNear(tolerance), expected);
}

class Complex : public OnViews {};
WARPFOLD_ON_TARGETS(Complex, true);

TEST_P(Complex, ArithmeticAgreesWithTheStandardLibrary) {
  for (const DType type : {c64, c128}) {
    const Tensor x = placeholder("x", {75}, type);
    const Tensor y = compute("y", {75}, [&](Var i) {
      const Expr a = x(i);
      const Expr b = x(74 - i);
      return select(a != b && real(a) > 0, a * conj(b) - 2,
                    -a / b + make_complex(0.5, 1.0) * abs(b)) +
             exp(a) / 4;
    });
    ASSERT_EQ(y.type(), type);
    const Values expected = parts(75, [](std::int64_t i) {
      const Number a = sample(i);
      const Number b = sample(74 - i);
      return (a != b && a.real() > 0 ? a * std::conj(b) - 2.0
                                     : -a / b + Number(0.5, 1) * std::abs(b)) +
             std::exp(a) / 4.0;
    });
    const CheckReport report =
        checked(auto_schedule({x, y}, target), {complex_array({75}, type, sample)});
    EXPECT_THAT(report.outputs.at(0).values(), near(expected, type == c64 ? 1e-5 : 1e-13));
  }
}

TEST_P(Complex, MagnitudesAndQuotientsDoNotOverflowOnTheWay) {
  const Array z =
      Array::from_values({4}, c64, {0x3p100, 0x4p100, 0x3p-100, -0x4p-100, 0, 0, nan, -inf});
  const Array size({4}, f32);
  traverse({size, {z}, [](Expr a) { return abs(a); }});
  EXPECT_THAT(size.values(), ElementsAre(0x5p100, 0x5p-100, 0, inf));
  const Array ratio({2}, c64);
  traverse({ratio, {z.slice(0, 0, 2)}, [](Expr a) { return a / conj(a); }});
  EXPECT_THAT(ratio.values(), near({-0.28, 0.96, -0.28, -0.96}, 1e-6));
}

TEST_P(Complex, SumsProductsAndScans) {
  const auto unit = [](std::int64_t i) { return std::polar(1.0, 0.01 * static_cast<double>(i)); };
  const Array x = complex_array({3, 300}, c64, unit);
  Values sums;
  Values products;
  Values running;
  for (std::int64_t row = 0; row < 3; ++row) {
    Number sum = 0;
    Number product = 1;
    for (std::int64_t j = 0; j < 300; ++j) {
      sum += unit(300 * row + j);
      product *= unit(300 * row + j);
      running.insert(running.end(), {sum.real(), sum.imag()});
    }
    sums.insert(sums.end(), {sum.real(), sum.imag()});
    products.insert(products.end(), {product.real(), product.imag()});
  }
  const auto result = [&](const Operator& op) { return checked(op, {x}).outputs.at(0).values(); };
  EXPECT_THAT(result(ops::sum({3, 300}, c64, {1}, target)), near(sums, 1e-3));
  EXPECT_THAT(result(ops::prod({3, 300}, c64, {1}, target)), near(products, 1e-4));
  EXPECT_THAT(result(ops::cumsum({3, 300}, c64, 1, target)), near(running, 1e-3));
  checked(ops::sum({20000, 2}, c128, {0}, target));
}

TEST_P(Complex, ConjugateAndAdjointViews) {
  const Array a = complex_array({35, 35}, c64, sample);
  const Array hermitian({35, 35}, c64);
  traverse({hermitian, {a, a.adjoint()}, [](Expr x, Expr y) { return (x + y) / 2; }});
  EXPECT_EQ(hermitian.values(), parts(a.size(), [](std::int64_t i) {
              return (sample(i) + std::conj(sample(i % 35 * 35 + i / 35))) / 2.0;
            }));

  // What is written through a conjugated view, or accumulated into it, reads back as it was meant.
  const Array dot = Array::from_values({}, c128, {1, 1});
  const Array b = Array::from_values({2}, c128, {1, 2, 3, -1});
  traverse({dot.conjugate(),
            {b.conjugate(), b.reverse(0).slice(0, 0, 1)},
            std::multiplies(),
            {.reducer = std::plus(), .accumulate = true}});
  const Number sum = Number(1, -1) + (Number(1, -2) + Number(3, 1)) * Number(3, -1);
  EXPECT_THAT(dot.conjugate().values(), ElementsAre(sum.real(), sum.imag()));

  traverse({b, {b.conjugate(), b}, [](Expr x, Expr y) { return x * x + y; }});
  EXPECT_THAT(b.values(), ElementsAre(-2, -2, 11, 5));
}

TEST_P(Complex, AnArrayNeedsOnlyTheAlignmentOfItsParts) {
  const Array floats = counting({9});
  const Array product({}, c64);
  traverse({product,
            {Array::view(floats.data<float>() + 1, {2}, c64, {}, {2})},
            same,
            {.reducer = std::multiplies(), .initial = {make_complex(0, 1)}}});
  EXPECT_THAT(product.values(), ElementsAre(-16, -7));
}

TEST(ComplexText, NamesTheTypeOnlyInParametersAndReadsBack) {
  const std::string text = emit(ops::sum({Var("n"), 5}, c64, {1}, "cpu"), "cpu", Format::ir);
  EXPECT_THAT(text, HasSubstr("x: c64[n, 5]"));
  EXPECT_THAT(text.substr(text.find("kernel")), Not(HasSubstr("c64")));
  const Array sums({2}, c64);
  compile(Operator::from_ir(text), "cpu")(
      complex_array({2, 5}, c64, [](auto i) { return Number(i, 1); }), sums);
  EXPECT_THAT(sums.values(), ElementsAre(10, 5, 35, 5));
}

TEST(ComplexTypes, PromoteLikeTheirParts) {
  const Var z("z", c64);
  EXPECT_EQ((z * 2.0).type(), c64);
  EXPECT_EQ((z / conj(make_complex(1.0, 2.0))).type(), c64);
  EXPECT_EQ((z + Var("n", i64)).type(), c64);
  EXPECT_EQ((Var("h", f16) - z).type(), c64);
  EXPECT_EQ((Var("d", f64) / z).type(), c128);
  EXPECT_EQ(abs(z).type(), f32);
  EXPECT_EQ(cast(boolean, z).type(), boolean);
}

TEST(ComplexTypes, RefuseWhatNeedsARealNumber) {
  const Var z("z", c64);
  const std::vector<std::function<Expr()>> uses{[&] { return z < 1; },
                                                [&] { return max(z, z); },
                                                [&] { return z % 2; },
                                                [&] { return floor(z); },
                                                [&] { return log(z); },
                                                [&] { return ~z; },
                                                [&] { return cast(f32, z); },
                                                [&] { return bitcast(f64, z); },
                                                [&] { return make_complex(z, 1); }};
  for (const auto& use : uses) EXPECT_THAT(use, refused("z is c64. Take its real, imag or abs"));
  EXPECT_THAT([] { ops::max({4}, c64, {0}, "cpu"); }, refused("c64 has no least or greatest"));
  const Tensor y = compute("y", {2}, [&](Var) { return Expr(z); });
  EXPECT_THAT([&] { compile({z, y}, "cpu"); }, refused("the scalar z is complex"));
}

}  // namespace
}  // namespace warpfold::test
