#include "arith/simplify.h"

#include <cmath>

#include "arith/bounds.h"
#include "arith/fold.h"
#include "tests/arith/space.h"

namespace warpfold::arith {
namespace {

using ir::Op;

// Everything that the simplifier and the facts say about `e`.
Tuple claims_about(const Expr& e, const Facts& facts) {
  Tuple claims{e == simplify(e, facts)};
  if (e->type != index_type) return claims;
  const Polynomial p = Polynomial::of(e);
  const Range r = facts.range(e);
  const std::int64_t divisor = facts.divisor(p);
  claims.insert(claims.end(), {e == p.to_expr(), r.low <= e, e <= r.high,
                               divisor == 0 ? e == 0 : e % divisor == 0});
  if (facts.proves_nonnegative(p)) claims.push_back(0 <= e);
  if (const auto most = facts.upper_bound(e)) claims.push_back(e <= *most);
  return claims;
}

struct Variables {
  Space space;
  Var n = space.add("n", 1, 4);
  Var x = space.add("x", -7, 8, true);
  Var lane = space.add("lane", 0, 4);
  Var i = space.add("i", 0, n);
};

TEST(Simplify, EachRuleApplies) {
  const auto [space, n, x, lane, i] = Variables();
  const Expr real = cast(f32, x);
  for (const auto& [e, expected] : std::vector<std::pair<Expr, std::string>>{
           {(x + 1) * (x - 1) - x * x + 3, "2"},
           {(x * 4 + lane) / 4, "x"},
           {(x * 4 + lane) % 4, "lane"},
           {(x * 4 + lane) / 12, "x / 3"},
           {(x * 4 + lane) % 12, "lane + x % 3 * 4"},
           {(x / 4 + 1) / 3, "(x + 4) / 12"},
           {(x % 12 + 1) % 3, "(x + 1) % 3"},
           {x / 5 * 5 + x % 5, "x"},
           {x / n * n + x % n, "x"},
           {(x * n + i) / n, "x"},
           {(x * n + i) % n, "i"},
           {x / 0 + x % 0, "0"},
           {lane / 4 + x, "x"},
           {trunc_div(lane + 8, 4), "2"},
           {trunc_div(x * 4 + 1, 4), "trunc_div(x * 4 + 1, 4)"},
           {min(i, n) + max(x, x + 1), "x + i + 1"},
           {x * 4 + lane < 8, "x < 2"},
           {x * 6 >= 7, "2 <= x"},
           {i < n, "true"},
           {i == n, "false"},
           {x + 1 != 1 + x, "false"},
           {!(x < 3), "3 <= x"},
           {!(x == 3), "x != 3"},
           {!!(real < 3), "f32(x) < 3.0"},
           {!(real < 3), "!(f32(x) < 3.0)"},
           {x < 3 && (i < n && x < 3), "x < 3"},
           {(x < 3 || i == n) || x < 3, "x < 3"},
           {select(i < n, x, 0) + select(i < 0, 1, 0) + select(x < 0, 2, 2), "x + 2"},
           {cast(index_type, cast(i64, x)) - x, "0"},
           {cast(i8, x) * 64 / 64, "i8(x) * 64 / 64"},
           {real * 0 + 0, "f32(x) * 0.0 + 0.0"}}) {
    EXPECT_EQ(simplify(e, space.facts).to_string(), expected) << e.to_string();
    EXPECT_GT(space.expect(claims_about(e, space.facts)), 0);
  }
}

TEST(Simplify, AMultipleNeedsNoRoundingUp) {
  const Var n("n");
  Facts facts;
  facts.assume(n % 8 == 0);
  EXPECT_EQ(simplify(ceil_div(n, 4), facts).to_string(), "n / 4");
  EXPECT_EQ(simplify((n + 11) % 8, facts).to_string(), "3");
  EXPECT_EQ(simplify(ceil_div(n, 16), facts).to_string(), "(n + 15) / 16");
  facts.assume(n / 3 <= 18);
  EXPECT_EQ(facts.upper_bound(n), 56);
}

TEST(Facts, ABoundOnAMaximumBoundsItsOperands) {
  const Var size("size");
  Facts facts;
  facts.assume(max(size, 0) <= 64);
  EXPECT_EQ(facts.upper_bound(size), 64);
}

TEST(Facts, AMultipleLiesBetweenMultiples) {
  const Var n("n");
  const Var x("x");
  Facts facts;
  facts.assume(n % 4 == 0 && n > 0 && n < 19);
  EXPECT_EQ(facts.range(n).low, 4);
  EXPECT_EQ(facts.range(n).high, 16);
  const Expr vectors = ceil_div(n, 4);
  EXPECT_EQ(simplify(x / vectors * vectors + x % vectors, facts).to_string(), "x");
}

TEST(Simplify, AnUntakenLoadIsZeroButOthersAreNeverAssumedEqual) {
  const ir::Buffer buffer = ir::make_buffer({.name = "b", .type = index_type});
  EXPECT_EQ(simplify(ir::load(buffer, 0, Expr(1) < 0) + 1).to_string(), "1");
  // A store may come between the test and the use.
  Facts facts;
  facts.assume(ir::load(buffer, 0) < 4);
  EXPECT_FALSE(proves(ir::load(buffer, 0) < 4, facts));
}

// Calls `check` with every three small constants; a sample of them in a quick run.
void for_constants(const std::function<void(int, int, int)>& check) {
  int count = 0;
  for (int a = -6; a <= 8; ++a) {
    for (int b = -6; b <= 8; ++b) {
      for (int c = -3; c <= 12 && !::testing::Test::HasFailure(); ++c) {
        if (test::is_full_run() || ++count % 11 == 0) check(a, b, c);
      }
    }
  }
}

TEST(Simplify, DivisionRulesHoldForAllSmallConstants) {
  Space space;
  const Var x = space.add("x", -13, 14, true);
  const Var r = space.add("r", 0, 3);
  for_constants([&](int a, int b, int c) {
    for (const Op op : {Op::div, Op::mod, Op::trunc_div, Op::trunc_mod}) {
      for (const Expr& top :
           {x * a + b, r * a + b, x * a + r + b, x / a + b, x % a + b, x % 12 * a + r * b}) {
        space.expect(claims_about(ir::make(op, {top, c}), space.facts));
      }
    }
    space.expect(claims_about((x + b) / c * a + (x + b) % c, space.facts));
    space.expect(claims_about((x + b) / c * c * a + (x + b) % c * a + r, space.facts));
    space.expect(claims_about(x / (a * c) * (a * c) + x / c % a * c + x % c + b, space.facts));
  });
}

TEST(Simplify, ComparisonRulesHoldForAllSmallConstants) {
  Space space;
  const Var x = space.add("x", -9, 10, true);
  const Var r = space.add("r", 0, 3);
  for_constants([&](int a, int b, int c) {
    for (const Op op : {Op::lt, Op::le, Op::eq, Op::ne, Op::min, Op::max}) {
      for (const Expr& left :
           {x * a + r * b, r * a + b, x / a * b - x, min(x, a) * b, x % a - r * b}) {
        space.expect(claims_about(ir::make(op, {left, c}), space.facts));
      }
    }
  });
}

TEST(Simplify, RulesForRunTimeDivisorsHoldForAllSmallConstants) {
  for_constants([&](int a, int b, int c) {
    Space space;
    const Var n = space.add("n", c % 3, 4);
    const Var x = space.add("x", -3, 4, true);
    const Var i = space.add("i", 0, n);
    for (const Expr& e :
         {(x * n * a + i + b) / n, (x * n * a + i * b) % (n * c), (i * a + b) / (n + c),
          x / n * n * a + x % n * b, x * n + i < n * a + b}) {
      space.expect(claims_about(e, space.facts));
    }
  });
}

TEST(Simplify, ALaneLeavesADivisionByAMultipleOfItsVector) {
  for_constants([&](int a, int b, int c) {
    Space space;
    const Var n = space.add("n", 1, 13);
    const Var x = space.add("x", -3, 4, true);
    const Var lane = space.add("lane", 0, 3);
    space.assume(n % c == 0);
    for (const Expr& e : {(x * a + lane + b) / n, (x * a + lane + b) % n, x * a % n + b < n}) {
      space.expect(claims_about(e, space.facts));
    }
  });
  const auto [space, n, x, lane, i] = Variables();
  EXPECT_EQ(simplify((x * 4 + lane) / (n * 4), space.facts).to_string(), "x * 4 / (n * 4)");
  EXPECT_TRUE(proves((x * 4 + lane) % (n * 4) < n * 4, space.facts));
}

TEST(Facts, WhatIsLearntFromAnAssumptionHoldsForAllSmallConstants) {
  for_constants([&](int a, int b, int c) {
    for (int kind = 0; kind < 7; ++kind) {
      Space space;
      const Var x = space.add("x", -9, 14, true);
      const Var y = space.add("y", 0, 4);
      space.assume(std::array{x * a <= b, !(x * a + y < c), x / a >= b, x / a <= b, x % c == 0,
                              !(x * a != y + b || x < c - 9), abs(x) * y * a > b}
                       .at(kind));
      for (const Expr& e :
           Tuple{x, y, x * a + y - c, x % a, (x + b) / c, (x * y + b) % c, x + y<b, x * y> c}) {
        space.expect(claims_about(e, space.facts));
      }
    }
  });
}

// Loops whose bounds use the loops outside them, a named value and some guards.
Space random_space(RandomExprs& random) {
  Space space;
  for (const char* name : {"x", "y", "z"}) {
    const Expr begin = random.between(0, 2) > 0 ? Expr(random.between(-2, 1)) : random.index(1);
    const Expr extent =
        random.between(0, 2) > 0 ? Expr(random.between(1, 7)) : min(random.index(1), 8);
    random.variables.push_back(space.add(name, begin, begin + extent, random.between(0, 5) == 0));
  }
  random.variables.push_back(space.define("w", random.index(2)));
  for (int i = random.between(0, 2); i > 0; --i) space.assume(random.condition(1));
  return space;
}

TEST(Simplify, RandomExpressionsKeepTheirValuesUnderRandomFacts) {
  const int seeds = test::is_full_run() ? 40000 : 1500;
  int inhabited = 0;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomExprs random(seed);
    const Space space = random_space(random);
    Tuple claims = claims_about(random.condition(2), space.facts);
    for (int depth = 1; depth <= 4; ++depth) {
      for (const Expr& claim : claims_about(random.index(depth), space.facts))
        claims.push_back(claim);
    }
    inhabited += space.expect(claims) > 0 ? 1 : 0;
  }
  EXPECT_GT(inhabited, seeds / 3);
}

TEST(Simplify, HugeConstantsDoNotOverflowTheRules) {
  constexpr std::int64_t one = 1;
  const std::vector<std::int64_t> huge{one << 20,       (one << 31) - 1, one << 31,
                                       (one << 40) + 1, one << 41,       (one << 42) + 3,
                                       one << 59,       (one << 61) + 5, INT64_MAX};
  Space space;
  const Var x = space.add("x", -1, 2, true);
  const Var r = space.add("r", 0, 2);
  for (const std::int64_t a : huge) {
    for (const std::int64_t b : huge) {
      for (const Expr& e :
           {x * a / b, x * a % b, x / a / b, x % a % b, (x / a + (b - 1)) / b, x * a < b,
            -b <= x * a, min(x * a, b), max(r * a, -b - 1), r * a == r * b, x / a * a + x % b,
            (x * (a - 1) + r) / b, x * (a - 1) + r < b, (r * a - b) % 6}) {
        space.expect(claims_about(e, space.facts));
      }
    }
  }
}

TEST(Simplify, DeepSharingTakesNoExponentialTime) {
  Space space;
  const Var x = space.add("x", 0, 3);
  const Var y = space.add("y", -2, 2, true);
  for (const auto& step : std::vector<std::function<Expr(const Expr&)>>{
           [&](const Expr& e) { return max(e, y - e); },
           [&](const Expr& e) { return e / 2 + e % 3; }, [&](const Expr& e) { return e * e % 7; },
           [&](const Expr& e) { return select(e < y, e + 1, e - 1); }}) {
    Expr e = x + y;
    for (int i = 0; i < 40; ++i) e = step(e);
    space.expect(claims_about(e, space.facts));
    const auto interval = bounds(e, {{x, Interval{0, 2}}}, space.facts);
    if (interval) space.expect({interval->low <= e, e <= interval->high});
  }
}

TEST(Bounds, AreTightForTilesAndHalos) {
  Space space;
  const Var n = space.add("n", 1, 9);
  const Var tile = space.add("tile", 0, 3);
  const Var i("i");
  const Var k("k");
  const Varying varying{{i, Interval{0, 3}}, {k, Interval{-1, 1}}};
  for (const auto& [e, expected] : std::vector<std::pair<Expr, std::string>>{
           {tile * 4 + i + k, "tile * 4 - 1 to tile * 4 + 4"},
           {n - 2 * i, "n - 6 to n"},
           {i * n, "0 to n * 3"},
           {(tile * 4 + i) / 2, "tile * 2 to tile * 2 + 1"},
           {(tile * 4 + i) % 8, "tile % 2 * 4 to tile % 2 * 4 + 3"},
           {(tile * 4 + i) % 7, "0 to 6"},
           {max(i + k, 0), "0 to 4"}}) {
    const auto interval = bounds(e, varying, space.facts);
    ASSERT_TRUE(interval) << e.to_string();
    EXPECT_EQ(interval->low.to_string() + " to " + interval->high.to_string(), expected);
  }
  EXPECT_FALSE(bounds(i, {{i, std::nullopt}}, space.facts));
}

TEST(Bounds, ContainEveryValueOfRandomExpressions) {
  const int seeds = test::is_full_run() ? 40000 : 1500;
  int bounded = 0;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomExprs random(seed);
    Space space;
    const int first = random.between(-2, 1);
    random.variables = {space.add("n", first, first + 5), space.add("m", 0, 4, seed % 2 == 0)};
    Varying varying;
    for (const char* name : {"i", "j"}) {
      const Expr low = random.between(0, 1) > 0 ? Expr(0) : random.index(1);
      const Expr high =
          low + (random.between(0, 1) > 0 ? Expr(random.between(0, 5)) : min(random.index(1), 6));
      random.variables.push_back(space.add(name, low, high + 1, random.between(0, 1) == 0));
      varying[random.variables.back()] = Interval{low, high};
    }
    const Expr e = random.index(random.between(1, 4));
    const auto interval = bounds(e, varying, space.facts);
    if (!interval) continue;
    ++bounded;
    space.expect({interval->low <= e, e <= interval->high});
    for (const auto& [var, own] : varying)
      EXPECT_FALSE(ir::uses(interval->low + interval->high, var));
  }
  EXPECT_GT(bounded, seeds / 2);
}

TEST(Polynomial, LinearFormsAddUpAgain) {
  int linear = 0;
  for (int seed = 0; seed < 500; ++seed) {
    RandomExprs random(seed);
    Space space;
    const Var x = space.add("x", -3, 4);
    random.variables = {x, space.add("y", -3, 4)};
    const Expr e = random.index(2);
    const auto form = as_linear(Polynomial::of(e), x);
    if (!form) continue;
    ++linear;
    space.expect({e == form->base.to_expr() + form->stride.to_expr() * x});
    EXPECT_FALSE(form->base.uses(x) || form->stride.uses(x));
  }
  EXPECT_GT(linear, 100);
}

Tuple edge_values(DType type) {
  Tuple values{lowest(type), highest(type)};
  constexpr std::int64_t above_a_tie = (std::int64_t{257} << 52) + 1;
  for (const std::int64_t value :
       std::vector<std::int64_t>{0, 1, -1, 2, -3, 7, 33, 64, 2049, above_a_tie}) {
    values.push_back(ir::constant(type, value));
  }
  if (!type.is_float()) return values;
  for (const double value : {-0.0, 0.1, -2.5, 1e-7, 1e-44, 65519.0, 3e38, 0x1p63, std::nan("")}) {
    values.push_back(ir::real_constant(type, value));
  }
  return values;
}

TEST(Fold, AgreesWithTheReferenceOnEdgeValuesOfEveryType) {
  int folded = 0;
  const auto check = [&](const Expr& e) {
    const Expr result = fold(e);
    if (result.node() == e.node()) return;
    ++folded;
    const tensor::Value value = tensor::Tape({e}, {}).run()[0];
    const Expr expected = e->type.is_float() ? ir::real_constant(e->type, value.real)
                                             : ir::constant(e->type, value.integer);
    EXPECT_TRUE(ir::equal(result, expected) || (std::isnan(result->real) && std::isnan(value.real)))
        << e.to_string() << " is " << expected.to_string() << ", not " << result.to_string();
  };
  const std::vector<DType> types{boolean, i8,  i16, i32,  i64, u8, u16,
                                 u32,     u64, f16, bf16, f32, f64};
  for (const DType type : types) {
    for (const Expr& a : edge_values(type)) {
      for (const DType to : types) check(cast(to, a));
      for (const Expr& e : {-a, abs(a), type.is_float() ? floor(a) : ~a}) check(e);
      for (const Expr& b : edge_values(type)) {
        for (const Expr& e :
             {a + b, a - b, a * b, a / b, min(a, b), max(a, b), a == b, a != b, a < b, a <= b}) {
          check(e);
        }
        if (type.is_float()) continue;
        for (const Expr& e :
             {a % b, trunc_div(a, b), trunc_mod(a, b), a & b, a | b, a ^ b, a << b, a >> b}) {
          check(e);
        }
      }
    }
  }
  EXPECT_GT(folded, 30000);
}

}  // namespace
}  // namespace warpfold::arith
