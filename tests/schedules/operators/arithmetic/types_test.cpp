// Mixed types, literals, sums of halves and guarded reductions, under the automatic schedule.
#include <warpfold/warpfold.h>

#include "tensor/reference.h"
#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

class Types : public OnTarget {
 protected:
  Values computed(const std::vector<Parameter>& parameters,
                  const std::vector<Array>& inputs) const {
    return checked(auto_schedule(parameters, target), inputs).outputs.at(0).values();
  }

  // Of `formula` on each element of x, which must have the type `result`.
  template <class Formula>
  Values mapped(DType type, const Values& values, DType result, const Formula& formula) const {
    const Tensor x = placeholder("x", {values.size()}, type);
    const Tensor y = compute("y", x.shape(), [&](const Var& i) { return formula(x(i), i); });
    EXPECT_EQ(y.type().name(), result.name());
    return computed({x, y}, {Array::from_values({std::ssize(values)}, type, values)});
  }

  // The kernel and the reference each find it, apart from the other.
  void expect_out_of_range(const std::vector<Parameter>& parameters,
                           const std::vector<Array>& inputs, const Array& output) const {
    const Kernel kernel = compile(parameters, target, {.emulate = target.is_gpu()});
    EXPECT_THROW(kernel(inputs[0], inputs[1], output), InputError);
    EXPECT_THROW(tensor::evaluate(parameters, std::vector<Argument>(inputs.begin(), inputs.end())),
                 InputError);
  }
};
WARPFOLD_ON_TARGETS(Types, true);

TEST_P(Types, MixedIntegersCompareByValue) {
  for (const auto& [s, u] : {std::pair(i8, u8), {i32, u32}, {i8, u64}, {i64, u64}}) {
    const Tensor a = placeholder("a", {4}, s);
    const Tensor b = placeholder("b", {4}, u);
    const Tensor y = compute("y", {4}, [&](const Var& i) { return a(i) < b(i); });
    EXPECT_EQ(computed({a, b, y}, {Array::from_values({4}, s, {-5, -1, 3, 9}),
                                   Array::from_values({4}, u, {2, 255, 200, 9})}),
              (Values{1, 1, 1, 0}));
  }
}

TEST_P(Types, LiteralsLoseNoValue) {
  EXPECT_EQ(mapped(u64, {3}, boolean,
                   [](const Expr& x, const Var&) {
                     return x * 0x9E3779B97F4A7C15 == 0xDAA66D2C7DDF743F && x < 1ULL << 63 &&
                            x > -1;
                   }),
            Values{1});
  EXPECT_EQ(mapped(i32, {4097}, i32, [](const Expr& x, const Var&) { return pow(x, 2); }),
            Values{16785409});
  EXPECT_EQ(mapped(f16, {60000}, f32, [](const Expr& x, const Var&) { return x / 100000; }),
            Values{0.6F});
  EXPECT_EQ(mapped(f64, {1, 1}, f64, [](const Expr& x, const Var& i) { return x + i * 0.1; }),
            (Values{1, 1.1}));
}

TEST_P(Types, LiteralsAloneTakeTheTypeThatTheyMeet) {
  const auto masked = [](const Expr& x, const Var& i) { return x + select(i < 1, 0.0, -inf); };
  for (const DType type : {f16, bf16, f32, f64}) {
    EXPECT_EQ(mapped(type, {2, 3}, type, masked), (Values{2, -inf}));
  }
  const Tensor x = placeholder("x", {2}, f32);
  const Tensor y =
      compute("y", {2}, [&](const Var& i) { return masked(x(i), i) * sqrt(Expr(2.0)); });
  EXPECT_THAT(Schedule({y}).to_string(), testing::Not(testing::HasSubstr("f64")));
}

TEST_P(Types, ASumOfHalvesStaysInF32UntilItIsStored) {
  const auto finished = [&](const Expr& n, std::int64_t count, double value, const auto& finish) {
    const Tensor h = placeholder("h", {n}, f16);
    const Var k = reduce_axis("k", n);
    const Tensor y = compute("y", {}, [&] { return finish(reduce_sum(h(k), k), n); });
    return std::pair(y.type(),
                     computed({h, y}, {Array::from_values({count}, f16, Values(count, value))}));
  };
  const auto mean = [](const Expr& sum, const Expr& n) { return sum / n; };
  EXPECT_EQ(finished(128256, 128256, 0.25, mean), std::pair(f16, Values{0.25}));
  EXPECT_EQ(finished(Var("n"), 70000, 2, mean), std::pair(f16, Values{2}));
  EXPECT_EQ(finished(4096, 4096, 32, [](const Expr& sum, const Expr&) { return cast(f32, sum); }),
            std::pair(f32, Values{131072}));
  EXPECT_EQ(
      finished(4096, 4096, 32, [](const Expr& sum, const Expr& n) { return cast(f16, sum) / n; }),
      std::pair(f16, Values{inf}));
}

TEST_P(Types, ProductsOfHalvesAreSummedUnrounded) {
  constexpr std::int64_t depth = 256;
  // Each product has 16 bits, and each sum fits the 24 of an f32.
  const Array a = array({4, depth}, bf16, [](std::int64_t i) { return i * 37 % 511 - 255; });
  const Array b = array({8, depth}, bf16, [](std::int64_t i) { return i * 101 % 509 - 254; });
  const Values left = a.values();
  const Values right = b.values();
  const Array exact = array({4, 8}, bf16, [&](std::int64_t i) {
    double sum = 0;
    for (std::int64_t k = 0; k < depth; ++k)
      sum += left[i / 8 * depth + k] * right[i % 8 * depth + k];
    return sum;
  });
  const Tensor x = placeholder("x", {4, depth}, bf16);
  const Tensor w = placeholder("w", {8, depth}, bf16);
  const Var k = reduce_axis("k", depth);
  const auto summed = [&](const auto& term) {
    const Tensor y = compute("y", {4, 8}, [&](const Var& i, const Var& j) {
      return reduce_sum(term(x(i, k) * w(j, k)), k);
    });
    return computed({x, w, y}, {a, b});
  };
  EXPECT_EQ(summed([](const Expr& product) { return product; }), exact.values());
  EXPECT_EQ(summed([&](const Expr& product) { return select(k >= 0, product, 0); }),
            exact.values());
  EXPECT_NE(summed([](const Expr& product) { return cast(bf16, product); }), exact.values());
}

TEST_P(Types, ASelectGuardsTheReadsOfAReductionInIt) {
  const Tensor x = placeholder("x", {2, 4}, f32);
  const Tensor t = placeholder("t", {2}, i64);
  const Var k = reduce_axis("k", 4);
  const Array ones = Array::from_values({2, 4}, f32, Values(8, 1));
  const std::vector<std::function<Expr(const Expr& row)>> sums{
      [&](const Expr& row) { return reduce_sum(x(row, k), k); },
      [&](const Expr& row) {
        const Var some = reduce_axis("some", cast(i32, x(row, 0)) * 4);
        return reduce_sum(x(0, some), some);
      },
      [&](const Expr& row) { return reduce(Reducer::sum(f32), {0.75}, k, {x(row, 0)})[0]; },
      [&](const Expr& row) {
        return fold({x(0, 0)}, 3,
                    [&](const Var& step, const Tuple& s) { return Tuple{s[0] + x(row, step)}; })[0];
      }};
  for (const auto& sum : sums) {
    const Tensor y =
        compute("y", {2}, [&](const Var& i) { return select(t(i) >= 0, sum(t(i)), 0); });
    EXPECT_EQ(computed({x, t, y}, {ones, Array::from_values({2}, i64, {1, -1})}), (Values{4, 0}));
    expect_out_of_range({x, t, y}, {ones, Array::from_values({2}, i64, {2, -1})}, Array({2}, f32));
  }
}

TEST_P(Types, ASelectGuardsOnlyTheReadsThatNoElementOfAScanNeeds) {
  const Tensor x = placeholder("x", {2}, f32);
  const Tensor t = placeholder("t", {4}, i64);
  const Tensor y =
      compute("y", {4}, [&](const Var& i) { return select(t(i) >= 0, scan_sum(x(t(i)), i), 0); });
  const Array values = Array::from_values({2}, f32, {1, 10});
  EXPECT_EQ(computed({x, t, y}, {values, Array::from_values({4}, i64, {1, 0, -1, -1})}),
            (Values{10, 11, 0, 0}));
  expect_out_of_range({x, t, y}, {values, Array::from_values({4}, i64, {1, -1, 0, -1})},
                      Array({4}, f32));
}

TEST_P(Types, ASelectGuardsTheReadsOfTheElementsOfAScatterThatDoNotTakeIt) {
  const Tensor x = placeholder("x", {2}, f32);
  // The second is long enough for a GPU to sort its updates.
  for (const std::int64_t count : {6, 600}) {
    const Tensor t = placeholder("t", {2, count}, i64);
    const Var e = reduce_axis("e", count);
    const Tensor y = compute("y", {500}, [&](const Var& n) {
      return select(
          n < 2,
          scatter(Reducer::sum(f32), {x(t(1, e))}, e, {{n, t(0, e)}}, {.initial = {x(n)}})[0], -1);
    });
    // Every update after the first two reads out of range, and goes to `rest`.
    const auto updates = [&](double rest) {
      Values both(count, rest);
      both.resize(2 * count, 7);
      both[0] = both[1] = both[count] = 1;
      both[count + 1] = 0;
      return Array::from_values({2, count}, i64, both);
    };
    const Array values = Array::from_values({2}, f32, {1, 10});
    Values expected{1, 21};
    expected.resize(500, -1);
    EXPECT_EQ(computed({x, t, y}, {values, updates(2)}), expected);
    expect_out_of_range({x, t, y}, {values, updates(0)}, Array({500}, f32));
  }
}

TEST_P(Types, TheLibraryAddsIntegersIn64Bits) {
  const Array x = Array::from_values({300}, u8, Values(300, 200));
  EXPECT_EQ(checked(ops::sum({300}, u8, {0}, target), {x}).outputs.at(0).values(), Values{60000});
  EXPECT_EQ(checked(ops::cumsum({300}, u8, 0, target), {x}).outputs.at(0).values().back(), 60000);
}

TEST(Depth, AnExpressionThatIsTooDeepIsRefused) {
  const auto deepen = [] {
    Expr e = Var("x", f32);
    for (int i = 0; i < 200000; ++i) e = e + 1;
  };
  EXPECT_THAT(deepen, testing::ThrowsMessage<InputError>(testing::HasSubstr("limit of 10000")));
}

TEST(Depth, AChainOfStagesThatIsTooLongIsRefusedAndFreed) {
  const Tensor x = placeholder("x", {}, f32);
  Tensor y = x;
  for (int i = 0; i < 200000; ++i) y = compute("y", {}, [&] { return y(); });
  EXPECT_THAT([&] { compile({x, y}, "cpu"); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("limit is 20000")));
}

}  // namespace
}  // namespace warpfold::test
