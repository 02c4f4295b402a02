#include "tensor/reference.h"

#include <gmock/gmock.h>

#include <cmath>

namespace warpfold::tensor {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::IsNan;
using ::testing::ThrowsMessage;

using Numbers = std::vector<double>;
constexpr double inf = HUGE_VAL;
const double not_a_number = std::nan("");

Numbers values_of(const std::vector<Parameter>& parameters, const std::vector<Argument>& arguments,
                  ReferenceOptions options = {}) {
  return evaluate(parameters, arguments, options).back().values();
}

Array vector_of(DType type, const Numbers& values) {
  return Array::from_values({std::ssize(values)}, type, values);
}

// `formula` of each element of a vector.
template <class Formula>
Numbers map(DType type, const Numbers& values, const Formula& formula,
            ReferenceOptions options = {}) {
  const Tensor x = placeholder("x", {values.size()}, type);
  const Tensor y = compute("y", x.shape(), [&](const Var& i) { return formula(x(i)); });
  return values_of({x, y}, {vector_of(type, values)}, options);
}

std::int64_t bits_of(const Expr& e) {
  const Tensor y = compute("y", {}, [&] { return cast(i64, e); });
  return *evaluate({y}, {})[0].data<std::int64_t>();
}

TEST(Reference, DivisionFloorsTruncatesAndSurvivesZero) {
  const Numbers x{-5, -3, -1, 0, 2, 7};
  EXPECT_THAT(map(i32, x, [](const Expr& v) { return v / 3; }), ElementsAre(-2, -1, -1, 0, 0, 2));
  EXPECT_THAT(map(i32, x, [](const Expr& v) { return v % -3; }), ElementsAre(-2, 0, -1, 0, -1, -2));
  EXPECT_THAT(map(i32, x, [](const Expr& v) { return trunc_div(v, 3); }),
              ElementsAre(-1, -1, 0, 0, 0, 2));
  EXPECT_THAT(map(i32, x, [](const Expr& v) { return trunc_mod(v, 3); }),
              ElementsAre(-2, 0, -1, 0, 2, 1));
  EXPECT_THAT(map(i32, x, [](const Expr& v) { return 7 / v + 7 % v; }),
              ElementsAre(-5, -5, -7, 0, 4, 1));
  EXPECT_EQ(bits_of(lowest(i64) / -1), INT64_MIN);
  EXPECT_EQ(bits_of(lowest(i64) % -1), 0);
  EXPECT_EQ(bits_of(highest(u64) / 2), INT64_MAX);
}

TEST(Reference, IntegersWrapAndShiftCountsAreTakenModuloTheWidth) {
  EXPECT_THAT(map(i8, {127, -128}, [](const Expr& v) { return v + 1; }), ElementsAre(-128, -127));
  EXPECT_THAT(map(i8, {-5, -128}, [](const Expr& v) { return abs(v); }), ElementsAre(5, -128));
  EXPECT_THAT(map(u8, {0, 200}, [](const Expr& v) { return v * 2 - 1; }), ElementsAre(255, 143));
  EXPECT_THAT(map(i8, {1, 9, -1}, [](const Expr& v) { return cast(i8, -128) >> v; }),
              ElementsAre(-64, -64, -1));
  EXPECT_THAT(map(u16, {1, 17}, [](const Expr& v) { return ~v << v; }), ElementsAre(65532, 65500));
  EXPECT_THAT(map(boolean, {0, 1}, [](const Expr& v) { return !v; }), ElementsAre(1, 0));
  EXPECT_EQ(bits_of(highest(u64) > cast(u64, 1)), 1);
  EXPECT_EQ(bits_of(min(highest(u64), cast(u64, 1))), 1);
}

TEST(Reference, CastsSaturateAndRoundOnce) {
  const Numbers x{not_a_number, -inf, -1.9, 0, 200.9, 1e30};
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return cast(i8, v); }),
              ElementsAre(0, -128, -1, 0, 127, 127));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return cast(u8, v); }),
              ElementsAre(0, 0, 0, 0, 200, 255));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return cast(boolean, v); }),
              ElementsAre(1, 1, 1, 0, 1, 1));
  EXPECT_THAT(map(i32, {2049, 2051, 70000}, [](const Expr& v) { return cast(f16, v); }),
              ElementsAre(2048, 2052, inf));
  // Just above a tie of bf16, by less than a double can hold.
  constexpr std::int64_t one = 1;
  EXPECT_EQ(bits_of(cast(bf16, Expr((one << 60) + (one << 52) + 1))), (one << 60) + (one << 53));
  EXPECT_EQ(bits_of(cast(u64, Expr(1e30))), -1);
  EXPECT_EQ(bits_of(bitcast(i16, cast(f16, -2))), -16384);
  EXPECT_THAT(map(i16, {-16384}, [](const Expr& v) { return bitcast(f16, v); }), ElementsAre(-2));
}

TEST(Reference, NanFollowsTheRules) {
  const Numbers x{not_a_number, -1, 2.5};
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return max(0, v); }), ElementsAre(IsNan(), 0, 2.5));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return min(v, 0); }), ElementsAre(IsNan(), -1, 0));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return max_number(v, 0); }), ElementsAre(0, 0, 2.5));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return min_number(0, v); }), ElementsAre(0, -1, 0));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return v != v; }), ElementsAre(1, 0, 0));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return v >= v; }), ElementsAre(0, 1, 1));
  EXPECT_THAT(map(f32, x, [](const Expr& v) { return round(v); }), ElementsAre(IsNan(), -1, 2));
}

TEST(Reference, InF64OnlyNarrowingCastsRound) {
  const auto plain = [](const Expr& v) { return cast(f32, v + 1) - 2048; };
  const auto narrowed = [](const Expr& v) { return cast(f32, cast(f16, cast(f32, v) + 1)) - 2048; };
  EXPECT_THAT(map(f16, {2048}, plain), ElementsAre(0));
  EXPECT_THAT(map(f16, {2048}, plain, {.in_f64 = true}), ElementsAre(1));
  EXPECT_THAT(map(f16, {2048}, narrowed, {.in_f64 = true}), ElementsAre(0));
  EXPECT_THAT(map(f32, {3}, [](const Expr& v) { return 1 / v; }, {.in_f64 = true}),
              ElementsAre(1.0 / 3));
}

TEST(Reference, SoftmaxOfAStridedViewWithRunTimeRows) {
  const Var rows("rows");
  const Var k = reduce_axis("k", 2);
  const Tensor x = placeholder("x", {rows, 2}, f64);
  const Tensor peak = compute("peak", {rows}, [&](const Var& i) { return reduce_max(x(i, k), k); });
  const Tensor e =
      compute("e", x.shape(), [&](const Var& i, const Var& j) { return exp(x(i, j) - peak(i)); });
  const Tensor total =
      compute("total", {rows}, [&](const Var& i) { return reduce_sum(e(i, k), k); });
  const Tensor y =
      compute("y", x.shape(), [&](const Var& i, const Var& j) { return e(i, j) / total(i); });
  Numbers data{-inf, 0, 5, std::log(3.0)};
  const Array view = Array::view(&data[1], {2, 2}, f64, {}, {-1, 2});
  EXPECT_THAT(values_of({x, y}, {view}),
              ElementsAre(DoubleNear(0.25, 1e-15), DoubleNear(0.75, 1e-15), 0, 1));
  EXPECT_THAT(values_of({x, y}, {Array({0, 2}, f64)}), IsEmpty());
}

TEST(Reference, OnlyASelectGuardsARead) {
  const Tensor x = placeholder("x", {3}, i32);
  const Array data = vector_of(i32, {1, 2, 9});
  const auto run = [&](const auto& body) {
    return values_of({x, compute("y", {3}, body)}, {data});
  };
  EXPECT_THAT(run([&](const Var& i) { return select(i > 0, x(i - 1), -1); }),
              ElementsAre(-1, 1, 2));
  EXPECT_THAT([&] { run([&](const Var& i) { return x(x(i)) * 0; }); },
              ThrowsMessage<InputError>(HasSubstr("[9] is out of range for x")));
  EXPECT_THROW(run([&](const Var& i) { return i < 2 && x(x(i)) > 0; }), InputError);
  EXPECT_THROW(run([&](const Var& i) { return select(x(x(i)) > 0, 1, 1); }), InputError);
  // As in a kernel, an exclusive scan reads its last element although no result holds it.
  EXPECT_THROW(run([&](const Var& i) { return scan_sum(x(i + 1), i, {.exclusive = true}); }),
               InputError);
}

TEST(Reference, ExtentsMayComeFromAxesAndTensors) {
  const Tensor lengths = placeholder("lengths", {4}, i32);
  const Var start("start", i32);
  const Tensor y = compute("y", {4}, [&](const Var& i) {
    const Var k = reduce_axis("k", i, lengths(i));
    return reduce(Reducer::sum(i32), {cast(i32, k)}, k, {start})[0] * 2;
  });
  EXPECT_THAT(values_of({lengths, start, y}, {vector_of(i32, {4, 1, -1, 5}), 7}),
              ElementsAre(26, 14, 14, 28));
}

TEST(Reference, ArgmaxPutsNanFirstAndTiesLowest) {
  const Var k = reduce_axis("k", 3);
  const Tensor x = placeholder("x", {3, 3}, f32);
  const auto best = compute("best", {3}, [&](const Var& i) {
    return reduce(Reducer::argmax(f32), {x(i, k), cast(i64, k)}, k);
  });
  const Array data =
      Array::from_values({3, 3}, f32, {1, 9, 9, inf, not_a_number, not_a_number, -inf, -inf, -inf});
  const auto outputs = evaluate({x, best[0], best[1]}, std::vector<Argument>{data});
  EXPECT_THAT(outputs[0].values(), ElementsAre(9, IsNan(), -inf));
  EXPECT_THAT(outputs[1].values(), ElementsAre(1, 1, 0));
}

TEST(Reference, ScansKeepTheirOrderInEveryDirection) {
  const Reducer affine({cast(i32, 1), cast(i32, 0)}, [](const Tuple& a, const Tuple& b) {
    return Tuple{a[0] * b[0], a[1] * b[0] + b[1]};
  });
  const Tensor x = placeholder("x", {4, 2}, i32);
  const Array data = Array::from_values({4, 2}, i32, {1, 0, 0, 0, 0, 3, 1, 0});
  const auto run = [&](ScanOptions options) {
    const Tensor y = compute("y", x.shape(), [&](const Var& i, const Var& j) {
      return scan(affine, {cast(i32, 2), x(i, j)}, i, options)[1];
    });
    return values_of({x, y}, {data});
  };
  EXPECT_THAT(run({}), ElementsAre(1, 0, 2, 0, 4, 3, 9, 6));
  EXPECT_THAT(run({.exclusive = true}), ElementsAre(0, 0, 1, 0, 2, 0, 4, 3));
  EXPECT_THAT(run({.reverse = true}), ElementsAre(9, 12, 4, 6, 2, 3, 1, 0));
  EXPECT_THAT(run({.exclusive = true, .reverse = true}), ElementsAre(4, 6, 2, 3, 1, 0, 0, 0));
}

TEST(Reference, ArgumentsMustFit) {
  const Var n("n");
  const Var m("m");
  const Tensor x = placeholder("x", {n, n}, f32);
  const Tensor y = compute("y", {m}, [&](const Var& i) { return x(0, 0) + i; });
  const Array square = Array::from_values({1, 1}, f32, {5});
  const auto refused = [](const char* message) {
    return ThrowsMessage<InputError>(HasSubstr(message));
  };
  EXPECT_THAT(values_of({x, y}, {square, Array({2}, f32)}), ElementsAre(5, 6));
  EXPECT_THAT([&] { values_of({x, y}, {square}); }, refused("m has no value"));
  EXPECT_THAT([&] { values_of({x, m, y}, {Array({1, 2}, f32), 1}); }, refused("shape [1, 1]"));
  EXPECT_THAT([&] { values_of({x, m, y}, {Array({1, 1}, f64), 1}); }, refused("type f32"));
  EXPECT_THAT([&] { values_of({x, m, y}, {square, 1.5}); }, refused("scalar of type index"));
  EXPECT_THAT([&] { values_of({m, y}, {1}); }, refused("x is read but is not a parameter"));
  EXPECT_THAT([&] { values_of({x, y}, {}); }, refused("expected 2 arguments"));
}

}  // namespace
}  // namespace warpfold::tensor
