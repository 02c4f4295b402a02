// The automatic schedule finds matrix products in plain definitions.
#include "tests/schedules/operators/products/products.h"
#include "schedules/automatic/constants.h"
#include "scheduling/graph.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using Parameters = std::vector<Parameter>;

Tensor product(const Tensor& a, const Tensor& b) {
  const Var k = reduce_axis("k", b.shape()[0]);
  return compute("c", {a.shape()[0], b.shape()[1]},
                 [&](Var i, Var j) { return reduce_sum(a(i, k) * b(k, j), k); });
}

template <class Function>
Tensor mapped(const Tensor& x, const Function& function) {
  return compute("mapped", x.shape(), [&](Var i, Var j) { return function(x(i, j), i, j); });
}

// The tilings give the factors stages named so.
bool is_tiled(const Operator& op) {
  const auto& stages = op.variants().back().schedule.graph().stages;
  return std::ranges::count(stages, "right", &scheduling::Node::name) > 0;
}

class PlainProducts : public OnTarget {
 protected:
  CheckReport tiled(const Parameters& parameters, const std::vector<Array>& inputs = {},
                    const std::map<std::string, double>& sizes = {}) const {
    const Operator op = auto_schedule(parameters, target);
    EXPECT_TRUE(is_tiled(op));
    return checked(op, inputs, {.sizes = sizes, .assemble = false});
  }

  CheckReport in_rows(const Parameters& parameters) const {
    const Operator op = auto_schedule(parameters, target);
    EXPECT_FALSE(is_tiled(op));
    return checked(op);
  }

  // A CPU copies a left factor that is not a plain read, in a kernel of its own.
  int with_copy(int kernels) const { return kernels + (target.is_gpu() ? 0 : 1); }

  const Tensor a = placeholder("a", {19, 12}, f32);
  const Tensor b = placeholder("b", {12, 20}, f32);
  const Tensor bias = placeholder("bias", {20}, f32);
  const Var k = reduce_axis("k", 12);
};
class PlainProductSweep : public PlainProducts {};

TEST_P(PlainProducts, BiasGeluAndResidualAreInTheProductsKernel) {
  const Tensor residual = placeholder("residual", {19, 20}, f32);
  const Tensor t = mapped(product(a, b), [&](Expr e, Var, Var j) { return e + bias(j); });
  const Tensor phi = mapped(t, [](Expr e, Var, Var) { return (1 + erf(e * 0.70710678)) / 2; });
  const Tensor y = mapped(t, [&](Expr e, Var i, Var j) { return e * phi(i, j) + residual(i, j); });
  EXPECT_EQ(tiled({a, b, bias, residual, y}).kernels, 1);
}

TEST_P(PlainProducts, SeveralAxesOfEachKind) {
  const Tensor x = placeholder("x", {3, 2, 5, 4, 7}, f32);
  const Tensor w = placeholder("w", {4, 2, 3, 5, 6}, f32);
  const Var p = reduce_axis("p", 5);
  const Var q = reduce_axis("q", 4);
  const Tensor y = compute("y", {2, 3, 7, 3, 6}, [&](Var h, Var n, Var s, Var u, Var v) {
    return reduce_sum(w(q, h, u, p, v) * x(n, h, p, q, s), {p, q});
  });
  tiled({x, w, y});
}

TEST_P(PlainProducts, GroupedExpertsGatherTheirRowsAndWeights) {
  const Tensor w = placeholder("w", {3, 12, 20}, f32);
  const Tensor token = placeholder("token", {2, 9}, i32);
  const Tensor expert = placeholder("expert", {2}, i32);
  const Tensor y = compute("y", {2, 9, 20}, [&](Var g, Var i, Var j) {
    return reduce_sum(a(token(g, i), k) * w(expert(g), k, j), k);
  });
  const Parameters parameters{a, w, token, expert, y};
  const auto inputs = [](int last_token, int last_expert) {
    return std::vector<Array>{
        whole_numbers({19, 12}, f32, 1), whole_numbers({3, 12, 20}, f32, 2),
        array({2, 9}, i32, [&](auto i) { return i == 17 ? last_token : i * 7 % 19; }),
        Array::from_values({2}, i32, {2, 1.0 * last_expert})};
  };
  tiled(parameters, inputs(18, 0));
  for (const std::vector<Array>& bad : {inputs(19, 0), inputs(18, -1)}) {
    const CheckReport report =
        check(auto_schedule(parameters, target), target, {bad.begin(), bad.end()},
              {.assemble = false, .compare = false});
    EXPECT_THAT(report.to_string(), HasSubstr("out_of_range"));
  }
}

TEST_P(PlainProductSweep, AnyTermAndAnyReducer) {
  const auto reduced = [&](const auto& reduction) {
    const std::vector<Tensor> y =
        compute("y", {19, 20}, [&](Var i, Var j) { return Tuple{reduction(a(i, k), b(k, j))}; });
    Parameters parameters{a, b};
    parameters.insert(parameters.end(), y.begin(), y.end());
    EXPECT_EQ(tiled(parameters).kernels, 1);
  };
  reduced([&](Expr x, Expr y) { return reduce_min(x + y, k); });
  reduced([&](Expr x, Expr y) { return sqrt(reduce_sum((x - y) * (x - y), k)); });
  reduced([&](Expr x, Expr y) { return reduce(Reducer::argmax(f32), {x * y, k}, k); });
  reduced([&](Expr x, Expr y) { return reduce(Reducer::last(f32), {x + y, x < y}, k); });
  reduced([&](Expr x, Expr y) { return reduce(Reducer::sum(f32), {x * y}, k, {1}); });
}

TEST_P(PlainProductSweep, AnOrderedReducerKeepsItsOrderInASkinnyProduct) {
  const Reducer affine({cast(u32, 1), cast(u32, 0)}, [](const Tuple& f, const Tuple& g) {
    return Tuple{g[0] * f[0], g[0] * f[1] + g[1]};
  });
  const Tensor x = placeholder("x", {2, 5, 8}, u32);
  const Tensor w = placeholder("w", {9, 8, 5}, u32);
  const Var p = reduce_axis("p", 8);
  const Var q = reduce_axis("q", 5);
  const Tensor y = compute("y", {2, 9}, [&](Var i, Var j) {
    return reduce(affine, {3, x(i, q, p) ^ w(j, p, q)}, {p, q})[1];
  });
  tiled({x, w, y});
}

TEST_P(PlainProductSweep, OperandsAccumulatorsAndResultsHaveTheirOwnTypes) {
  for (const auto& [left, right, sum, result] :
       {std::array{u8, i8, i32, f16}, {f16, i8, f32, bf16}, {f32, f32, f64, f32}}) {
    const Tensor x = placeholder("x", a.shape(), left);
    const Tensor w = placeholder("w", b.shape(), right);
    tiled({x, w, compute("y", {19, 20}, [&, sum = sum, result = result](Var i, Var j) {
             return cast(result, reduce_sum(cast(sum, x(i, k)) * cast(sum, w(k, j)), k));
           })});
  }
  const Tensor z = placeholder("z", {12, 12}, c64);
  tiled({z, product(z, z)});
}

TEST_P(PlainProductSweep, ProductsOfHalvesAreNotRoundedAndTheirStageIs) {
  const Tensor x = placeholder("x", {12, 12}, f16);
  const Tensor c = product(x, x);
  const Tensor y = mapped(c, [](Expr e, Var, Var) { return cast(f32, e) - 24300; });
  // Each term is 2025, which a half holds; their sum, 24300, rounds to 24304.
  EXPECT_THAT(tiled({x, y}, {array({12, 12}, f16, [](auto) { return 45; })}).outputs[0].values(),
              testing::Each(4));
  // Here the terms overflow a half, and cancel.
  const Array wide = array({12, 12}, f16, [](auto i) { return i % 12 < 6 ? 300 : -300; });
  EXPECT_THAT(tiled({x, c}, {wide}).outputs[0].values(), testing::Each(0));
}

TEST_P(PlainProductSweep, StridedAndOffsetAxes) {
  const Var from_two = reduce_axis("k", 2, 7);
  tiled({a, b, compute("y", {10, 19}, [&](Var i, Var j) {
           return reduce_sum(a(2 * i, 11 - from_two) * b(2 * from_two - 3, j + 1), from_two);
         })});
}

TEST_P(PlainProductSweep, AMaskStillGuardsTheReads) {
  const Var past = reduce_axis("k", 16);
  tiled({a, b, compute("y", {19, 20}, [&](Var i, Var j) {
           return reduce_sum(select(past < 12 && past <= i + j, a(i, past) * b(past, j), 0), past);
         })});
}

TEST_P(PlainProductSweep, ABadIndexIsReportedExactlyIfAnElementReadsIt) {
  const Var n("n");
  const Tensor row = placeholder("row", {9}, i32);
  const Tensor w = placeholder("w", {12, n}, f32);
  const Tensor c =
      compute("c", {9, n}, [&](Var i, Var j) { return reduce_sum(a(row(i), k) * w(k, j), k); });
  const Tensor y = mapped(c, [](Expr e, Var i, Var) { return select(i < 8, e, 0); });
  const Operator op = auto_schedule({a, row, w, y}, target);
  EXPECT_TRUE(is_tiled(op));
  const Array x = whole_numbers({19, 12}, f32, 1);
  const Array rows = array({9}, i32, [](auto i) { return i == 8 ? 19 : i; });
  checked(op, {x, rows, Array({12, 0}, f32)});
  const Array some = whole_numbers({12, 6}, f32, 2);
  EXPECT_THAT(check(op, target, {x, rows, some}, {.assemble = false, .compare = false}).to_string(),
              HasSubstr("out_of_range"));
}

TEST_P(PlainProductSweep, AReaderMayTransposeTheProduct) {
  const Tensor c = product(a, b);
  const Tensor y = compute("y", {20, 1, 19}, [&](Var j, Var, Var i) { return c(i, j) + bias(j); });
  EXPECT_EQ(tiled({a, b, bias, y}).kernels, with_copy(1));
  const Tensor x = placeholder("x", {20, 12}, f32);
  const Tensor square = product(x, b);
  const Tensor both = mapped(square, [&](Expr e, Var i, Var j) { return e - square(j, i); });
  EXPECT_EQ(tiled({x, b, both}).kernels, 2);
}

TEST_P(PlainProductSweep, ACostlyPrologueIsComputedAsTheFactorIsLoaded) {
  const auto squashed = [](Expr e, Var, Var) { return tanh(e); };
  EXPECT_EQ(tiled({a, b, product(a, mapped(b, squashed))}).kernels, 1);
  EXPECT_EQ(tiled({a, b, product(mapped(a, squashed), b)}).kernels, with_copy(1));
  // A skinny product has no tile to keep its small factor in.
  const Tensor x = placeholder("x", {1, 40}, f32);
  const Tensor w = placeholder("w", {40, 70}, f32);
  EXPECT_EQ(tiled({x, w, product(mapped(x, squashed), w)}).kernels, 2);
}

TEST_P(PlainProductSweep, AFactorMayBeComputedFromItsIndices) {
  tiled({a, compute("y", {19, 12}, [&](Var i, Var j) {
           return reduce_sum(a(i, k) * cos(cast(f32, j * k % 12) * 0.5236), k);
         })});
}

TEST_P(PlainProductSweep, WorkBetweenTwoProductsIsTheFirstOnesEpilogue) {
  const Tensor w = placeholder("w", {20, 9}, f32);
  const Tensor h = mapped(product(a, b), [&](Expr e, Var, Var j) { return max(e + bias(j), 0); });
  EXPECT_EQ(tiled({a, b, bias, w, product(h, w)}).kernels, 2);
}

TEST_P(PlainProductSweep, RowKernelsBeforeAndAfterStayWhole) {
  const auto softmax = [](const Tensor& x) {
    const Var r = reduce_axis("r", x.shape()[1]);
    const Tensor peak = compute("peak", {19}, [&](Var i) { return reduce_max(x(i, r), r); });
    const Tensor e = mapped(x, [&](Expr v, Var i, Var) { return exp(v - peak(i)); });
    const Tensor total = compute("total", {19}, [&](Var i) { return reduce_sum(e(i, r), r); });
    return mapped(e, [&](Expr v, Var i, Var) { return v / total(i); });
  };
  EXPECT_EQ(tiled({a, b, softmax(product(a, b))}).kernels, 2);
  EXPECT_EQ(tiled({a, b, product(softmax(a), b)}).kernels, 2);
  const Tensor mean = compute("mean", {19}, [&](Var i) { return reduce_sum(a(i, k), k) / 12; });
  const Tensor centred = mapped(a, [&](Expr v, Var i, Var) { return v - mean(i); });
  EXPECT_EQ(tiled({a, b, product(centred, b)}).kernels, with_copy(2));
}

TEST_P(PlainProductSweep, RowWorkThatLooksLikeAProductStaysInRowKernels) {
  const Tensor x = placeholder("x", {9, 200}, f32);
  const Tensor w = placeholder("w", {200}, f32);
  const Var r = reduce_axis("r", 200);
  const Tensor dot = compute("dot", {9}, [&](Var i) { return reduce_sum(x(i, r) * w(r), r); });
  tiled({x, w, dot});
  EXPECT_EQ(in_rows({x, w, mapped(x, [&](Expr e, Var i, Var) { return e / dot(i); })}).kernels, 1);
  in_rows({x, compute("y", {9}, [&](Var i) { return reduce_sum(x(i, r) * x(8 - i, r), r); })});
  in_rows({a, b, compute("y", {19}, [&](Var i) { return reduce_sum(a(i, k) * b(k, 0), k); })});
}

TEST_P(PlainProductSweep, AnOutputMayOverwriteTheResidualOrAFactor) {
  const Tensor x = placeholder("x", {19, 20}, f32);
  const Tensor w = placeholder("w", {20, 20}, f32);
  const auto plus_x = [&](Expr e, Var i, Var j) { return e + x(i, j); };
  tiled({x, w, in_place(mapped(product(x, w), plus_x), x)});
  tiled({x, w, in_place(product(mapped(x, [](Expr e, Var, Var) { return tanh(e); }), w), x)});
}

TEST_P(PlainProductSweep, AProductMayBeAddedToATensorInPlace) {
  for (const auto& [rows, depth, columns] :
       {std::array<Expr, 3>{Var("m"), 12, 20}, {7, 1100, 20}, {1, 600, 260}, {3, 40, 1}}) {
    const Tensor u = placeholder("u", {rows, depth}, f32);
    const Tensor v = placeholder("v", {depth, columns}, f32);
    const Tensor x = placeholder("x", {rows, columns}, f32);
    const Var r = reduce_axis("r", depth);
    const Tensor y = compute(
        "y", x.shape(), [&](Var i, Var j) { return reduce_sum(u(i, r) * v(r, j), r) + x(i, j); });
    checked(auto_schedule({u, v, x, in_place(y, x)}, target), {},
            {.sizes = {{"m", 13}}, .assemble = false});
  }
}

TEST_P(PlainProductSweep, RunTimeSizesOnSeveralAxes) {
  const Shape sizes{Var("n"), Var("s"), Var("h"), Var("d")};
  const Tensor x = placeholder("x", sizes, f32);
  const Tensor w = placeholder("w", {sizes[2], sizes[3], 8}, f32);
  const Var h = reduce_axis("h", sizes[2]);
  const Var d = reduce_axis("d", sizes[3]);
  const Tensor y = compute("y", {sizes[0], sizes[1], 8}, [&](Var n, Var s, Var j) {
    return reduce_sum(x(n, s, h, d) * w(h, d, j), {h, d});
  });
  const Operator op = auto_schedule({x, w, y}, target);
  for (const auto& [s, depth] : {std::pair(7, 4), {1, 5}, {0, 4}, {7, 0}}) {
    checked(op, {}, {.sizes = {{"n", 2}, {"s", s}, {"h", 3}, {"d", depth}}, .assemble = false});
  }
}

TEST_P(PlainProductSweep, AConstantIsPackedAheadOfTheCalls) {
  const Tensor w = placeholder("w", {3, 20, 12}, f16);
  const Tensor expert = placeholder("expert", {2}, i32);
  const Tensor y = compute("y", {2, 9, 20}, [&](Var g, Var i, Var j) {
    return reduce_sum(a(9 * g + i, k) * (w(expert(g), j, k) * bias(j)), k);
  });
  const Parameters parameters{a, w, expert, bias, y};
  const auto [run, packings] = ops::auto_schedule_packed(parameters, {w, bias}, target);
  ASSERT_EQ(packings.size(), 1);
  EXPECT_EQ(packings[0].packed.type(), f16);
  std::vector<Array> inputs{whole_numbers({19, 12}, f32, 1), whole_numbers({3, 20, 12}, f16, 2),
                            Array::from_values({2}, i32, {2, 0}), whole_numbers({20}, f32, 3)};
  const Values expected = tiled(parameters, inputs).outputs.at(0).values();
  inputs[1] = checked(ops::packing_operator(packings[0], target), {inputs[1]}).outputs.at(0);
  EXPECT_EQ(checked(run, inputs).outputs.at(0).values(), expected);
  checked(run);
}

TEST_P(PlainProductSweep, AConstantWithTwoUsesIsNotPacked) {
  const Tensor w = placeholder("w", {12, 12}, f32);
  const Tensor y = product(product(a, w), w);
  const auto [run, packings] = ops::auto_schedule_packed({a, w, y}, {w}, target);
  EXPECT_TRUE(packings.empty());
  checked(run);
}

class PlainProductTraffic : public OnTarget {
 protected:
  std::int64_t bytes_moved(const Operator& op) const {
    const Counters counters = *checked(op, {}, {.emulate = true, .assemble = false}).counters;
    return counters.global_read_bytes + counters.global_written_bytes;
  }
};

TEST_P(PlainProductTraffic, IsTheLibrarysInEveryLayout) {
  constexpr int m = 64;
  constexpr int n = 96;
  constexpr int depth = 16;
  for (const bool flip_a : {false, true}) {
    for (const bool flip_b : {false, true}) {
      const Tensor a = placeholder("a", flip_a ? Shape{depth, m} : Shape{m, depth}, f32);
      const Tensor b = placeholder("b", flip_b ? Shape{n, depth} : Shape{depth, n}, f32);
      const Var k = reduce_axis("k", depth);
      const Tensor c = compute("c", {m, n}, [&](Var i, Var j) {
        return reduce_sum((flip_b ? b(j, k) : b(k, j)) * (flip_a ? a(k, i) : a(i, k)), k);
      });
      const std::int64_t plain = bytes_moved(auto_schedule({a, b, c}, target));
      const Operator library = ops::matmul({a.shape(), b.shape(), f32, flip_a, flip_b}, target);
      EXPECT_LE(plain, bytes_moved(library) * 21 / 20);
      // Even the smallest tile uses each element that it loads 32 times.
      EXPECT_LE(plain, (2 * m * n * depth / 32 + m * n) * f32.bytes());
    }
  }
}

TEST_P(PlainProducts, RowsOfRunTimeAxesNeedNoVariantOfTheirOwn) {
  const Var m("m");
  const Tensor a = placeholder("a", {2, m, 40}, f32);
  const Tensor b = placeholder("b", {40, 24}, f32);
  const Var k = reduce_axis("k", 40);
  const Tensor c = compute(
      "c", {2, m, 24}, [&](Var h, Var i, Var j) { return reduce_sum(a(h, i, k) * b(k, j), k); });
  const Operator op = ops::auto_schedule_packed({a, b, c}, {}, target, {.most_variants = 1}).run;
  for (const double rows : {17, 0}) checked(op, {}, {.sizes = {{"m", rows}}, .assemble = false});
}

WARPFOLD_ON_TARGETS(PlainProducts, true);
WARPFOLD_ON_FEW_TARGETS(PlainProductSweep);
WARPFOLD_ON_TARGETS(PlainProductTraffic, false);

}  // namespace
}  // namespace warpfold::test
