// Products over other semirings, their argmax and their gradients.

#include <cmath>

#include "tests/schedules/operators/products/products.h"
#include "tests/support/stray_index.h"

namespace warpfold::test {
namespace {

using ops::Semiring;
using testing::HasSubstr;

struct Tropical {
  std::string name;
  Semiring (*make)(DType);
  int sign;  // 1 for a maximum.
  bool multiplies;

  double zero(DType type) const {
    if (multiplies) return 0;
    return type.is_float() ? -sign * inf
           : sign > 0      ? -std::ldexp(1, type.bits - 1)
                           : std::ldexp(1, type.bits - 1) - 1;
  }

  // The values, and the first k that gave each.
  std::pair<Values, Values> product(const Problem& problem, const Array& a, const Array& b) const {
    const Values x = a.values();
    const Values y = b.values();
    const double none = zero(problem.type);
    Values best(elements_of(problem), none);
    Values where(best.size(), -1);
    for_each_term(problem, [&](auto element, auto k, auto i, auto j) {
      const double term = multiplies ? x[i] * y[j] : x[i] + y[j];
      if (x[i] == none || y[j] == none || !(sign * term > sign * best[element])) return;
      best[element] = term;
      where[element] = static_cast<double>(k);
    });
    return {best, where};
  }

  // With ties, zeros, a whole run of zeros and, in floats, NaN.
  Array operand(const Sizes& shape, DType type, int seed) const {
    Values values = whole_numbers(shape, f64, seed, multiplies ? 1 : -9, 9).values();
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      if (i % 7 == seed || (seed == 1 && i < shape.back())) values[i] = zero(type);
      if (i % 31 == 30 && type.is_float()) values[i] = nan;
    }
    return Array::from_values(shape, type, values);
  }
};

const Tropical max_plus{"max_plus", Semiring::max_plus, 1, false};
const Tropical min_plus{"min_plus", Semiring::min_plus, -1, false};
const Tropical max_mul{"max_mul", Semiring::max_mul, 1, true};

class TropicalTest : public ProductTest {
 protected:
  void verify(const Tropical& kind, const Problem& problem, bool argmax) const {
    SCOPED_TRACE(kind.name + " " + problem.name());
    const Array a = kind.operand(problem.a, problem.type, 1);
    const Array b = kind.operand(problem.b, problem.type, 2);
    const Semiring semiring = kind.make(problem.type);
    const CheckReport report =
        ran(argmax ? ops::matmul_with_argmax(problem.factors(), semiring, target)
                   : ops::matmul(problem.factors(), semiring, target),
            {a, b});
    const auto [values, where] = kind.product(problem, a, b);
    EXPECT_EQ(report.outputs.at(0).values(), values);
    if (argmax) {
      EXPECT_EQ(report.outputs.at(1).values(), where);
    }
  }

  void verify_backward(const Tropical& kind, const Problem& problem) const {
    SCOPED_TRACE(kind.name + " " + problem.name());
    const Array a = kind.operand(problem.a, problem.type, 1);
    const Array b = kind.operand(problem.b, problem.type, 2);
    const Values where = kind.product(problem, a, b).second;
    Sizes shape;
    for (const Expr& size : ops::product_shape(problem.factors()))
      shape.push_back(size.constant().value_or(-1));
    const Array gradient = whole_numbers(shape, problem.type, 3);
    const Values x = a.values();
    const Values y = b.values();
    const Values g = gradient.values();
    Values to_a(x.size());
    Values to_b(y.size());
    for_each_term(problem, [&](auto element, auto k, auto i, auto j) {
      if (where[element] != static_cast<double>(k)) return;
      to_a[i] += g[element] * (kind.multiplies ? y[j] : 1);
      to_b[j] += g[element] * (kind.multiplies ? x[i] : 1);
    });
    const CheckReport report =
        ran(ops::matmul_backward(problem.factors(), kind.make(problem.type), target),
            {a, b, Array::from_values(shape, i64, where), gradient});
    EXPECT_EQ(report.outputs.at(0).values(), to_a);
    EXPECT_EQ(report.outputs.at(1).values(), to_b);
  }
};

class Semirings : public TropicalTest {};
class SemiringSweep : public TropicalTest {};

TEST_P(Semirings, PaddingNeverWinsAndIntegerZerosDoNotWrap) {
  for (const DType type : {f32, i32}) {
    const auto product = [&](const Tropical& kind, const Values& a) {
      Values b{-7, -1, -2, -8, -3, -9};
      for (double& value : b) value *= kind.sign;
      return ran(ops::matmul({{2, 3}, {3, 2}, type}, kind.make(type), target),
                 {Array::from_values({2, 3}, type, a), Array::from_values({3, 2}, type, b)})
          .outputs.at(0)
          .values();
    };
    const double zero = max_plus.zero(type);
    EXPECT_EQ(product(max_plus, {-1, -5, -3, -4, -2, -6}), (Values{-6, -2, -4, -5}));
    EXPECT_EQ(product(min_plus, {1, 5, 3, 4, 2, 6}), (Values{6, 2, 4, 5}));
    EXPECT_EQ(product(max_plus, {zero, zero, zero, -4, -2, -6}), (Values{zero, zero, -4, -5}));
  }
}

TEST_P(Semirings, EmptyDepthGivesTheZeroAndNoArgmax) {
  const CheckReport report =
      ran(ops::matmul_with_argmax({{2, 0}, {0, 2}}, Semiring::max_plus(f32), target),
          {Array({2, 0}, f32), Array({0, 2}, f32)});
  EXPECT_EQ(report.outputs.at(0).values(), Values(4, -inf));
  EXPECT_EQ(report.outputs.at(1).values(), Values(4, -1));
}

TEST_P(Semirings, ArgmaxKeepsTheLowestOfTies) { verify(max_plus, {{13, 21}, {21, 18}}, true); }

TEST_P(Semirings, GradientsFollowTheArgmax) { verify_backward(max_mul, {{7, 9}, {9, 11}}); }

TEST_P(SemiringSweep, EveryBuiltInOne) {
  int turn = 0;
  for (const Tropical& kind : {max_plus, min_plus, max_mul}) {
    for (const DType type : {f32, f64, i32, i64})
      verify(kind, {{7, 11}, {11, 18}, type}, ++turn % 3 == 0);
  }
}

TEST_P(SemiringSweep, IntegersAtTheEdgeOfTheirRange) {
  for (const Tropical& kind : {max_plus, min_plus}) {
    const double edge = kind.sign * std::ldexp(1, 28);
    const Values operands{-edge, edge, kind.zero(i32)};
    const Problem problem{{3, 1}, {1, 3}, i32};
    const Array a = Array::from_values(problem.a, i32, operands);
    const Array b = Array::from_values(problem.b, i32, operands);
    EXPECT_EQ(
        ran(ops::matmul(problem.factors(), kind.make(i32), target), {a, b}).outputs.at(0).values(),
        kind.product(problem, a, b).first);
  }
}

TEST_P(SemiringSweep, LargeIntegersAddExactlyOrSaturate) {
  constexpr double most = 2147483647;
  const Problem problem{{3, 1}, {1, 3}, i32};
  for (const Tropical& kind : {max_plus, min_plus}) {
    const double zero = kind.zero(i32);
    const Array x = Array::from_values(problem.a, i32, {3e8, -2e9, 2e9});
    const Array y = Array::from_values(problem.b, i32, {3e8, -2e9, zero});
    EXPECT_EQ(
        ran(ops::matmul(problem.factors(), kind.make(i32), target), {x, y}).outputs.at(0).values(),
        (Values{6e8, -17e8, zero, -17e8, -most - 1, zero, most, 0, zero}));
  }
}

TEST_P(SemiringSweep, ArgmaxOfSkinnyDeepAndBatchedProducts) {
  verify(max_plus, {{9, 300}, {300}}, true);
  verify(min_plus, {{2, 300}, {300, 37}, i32}, true);
  verify(max_plus, {{5, 1100}, {1100, 6}}, true);
  verify(max_mul, {{2, 9, 6}, {7, 9}, f64, true, true, {6}}, true);
}

TEST_P(SemiringSweep, RowsBeyondTheCacheAreAskedForAhead) {
  const Problem problem{{2, 65, 1024}, {1024, 33}};
  const Operator op = ops::matmul(problem.factors(), Semiring::max_plus(f32), target);
  const std::string loops = op.variants()[0].schedule.to_string();
  EXPECT_EQ(loops.find("prefetch a[") != std::string::npos, !target.is_gpu());
  if (!target.is_gpu()) verify(max_plus, problem, false);
}

TEST_P(SemiringSweep, GradientsOfBroadcastAndTransposedOperands) {
  verify_backward(max_plus, {{2, 1, 5, 6}, {3, 6, 7}});
  verify_backward(max_mul, {{6, 5}, {7, 6}, f64, true, true});
  verify_backward(min_plus, {{6}, {2, 6, 7}, i32});
}

TEST_P(SemiringSweep, ArgmaxOutOfRangeIsAnError) {
  const Operator op = ops::matmul_backward({{1, 2}, {2, 1}}, Semiring::max_plus(f32), target);
  const std::vector<Array> inputs{whole_numbers({1, 2}, f32, 1), whole_numbers({2, 1}, f32, 2),
                                  Array::from_values({1, 1}, i64, {2}),
                                  whole_numbers({1, 1}, f32, 3)};
  EXPECT_TRUE(strays(op, target, inputs));
}

// The widest path, and reachability.
TEST_P(SemiringSweep, UsersDefineTheirOwn) {
  const Semiring bottleneck{lowest(f32), [](const Expr& a, const Expr& b) { return max(a, b); },
                            [](const Expr& a, const Expr& b) { return min(a, b); }};
  const Semiring reaches{false, [](const Expr& a, const Expr& b) { return a || b; },
                         [](const Expr& a, const Expr& b) { return a && b; }};
  for (const auto& [semiring, type] : {std::pair(bottleneck, f32), {reaches, boolean}}) {
    const Problem problem{{9, 3}, {3, 37}, type};
    const Array a = whole_numbers(problem.a, type, 1, 0, type == f32 ? 99 : 1);
    const Array b = whole_numbers(problem.b, type, 2, 0, type == f32 ? 99 : 1);
    const Values x = a.values();
    const Values y = b.values();
    Values expected(elements_of(problem));
    for_each_term(problem, [&](auto element, auto, auto i, auto j) {
      expected[element] = std::max(expected[element], std::min(x[i], y[j]));
    });
    EXPECT_EQ(
        checked(ops::matmul(problem.factors(), semiring, target), {a, b}).outputs.at(0).values(),
        expected);
  }
}

TEST(Products, BadSemiringsAreNamed) {
  const auto says = [](const std::string& text) {
    return testing::ThrowsMessage<InputError>(HasSubstr(text));
  };
  const ops::Factors factors{{2, 2}, {2, 2}};
  EXPECT_THAT([] { Semiring::max_plus(f16); },
              says("max_plus takes f32, f64, i32 or i64, not f16"));
  EXPECT_THAT([&] { ops::matmul(factors, Semiring{}, "cpu"); },
              says("needs a zero, a plus and a times"));
  EXPECT_THAT([&] { ops::matmul_backward(factors, Semiring{.zero = 0.0F}, "cpu"); },
              says("slopes"));
}

WARPFOLD_ON_TARGETS(Semirings, true);
WARPFOLD_ON_FEW_TARGETS(SemiringSweep);

}  // namespace
}  // namespace warpfold::test
