// Attention against plain loops, and the folds that it is written with.
#include <warpfold/error.h>
#include <warpfold/ops/attention.h>

#include <cmath>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

auto refuses(const std::string& message) { return ThrowsMessage<Error>(HasSubstr(message)); }

struct Sizes {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t shared_heads = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  std::int64_t width = 1;
  std::int64_t value_width = 1;
};

// Exact in every float type.
double element(std::int64_t i) { return static_cast<double>((i * i * 7 + i * 3) % 61 - 30) / 16; }
// The third query sees nothing, and the fourth only late keys.
bool unmasked(std::int64_t query, std::int64_t key) {
  return query != 2 && (query == 3 ? key > 65 : (query + key) % 3 != 0);
}

Values plain_attention(const Sizes& n, const ops::AttentionOptions& options) {
  const double scale = options.scale.value_or(1 / std::sqrt(n.width));
  Values y;
  for (std::int64_t row = 0; row < n.batch * n.heads * n.queries; ++row) {
    const std::int64_t i = row % n.queries;
    const std::int64_t first_key = row / n.queries / (n.heads / n.shared_heads) * n.keys;
    Values sums(n.value_width);
    double total = 0;
    for (std::int64_t j = 0; j < n.keys; ++j) {
      if ((options.causal && j > i) || (options.mask && !unmasked(i, j))) continue;
      double score = 0;
      for (std::int64_t d = 0; d < n.width; ++d) {
        score += element(row * n.width + d) * element((first_key + j) * n.width + d + 1);
      }
      total += std::exp(score * scale);
      for (std::int64_t d = 0; d < n.value_width; ++d) {
        sums[d] += std::exp(score * scale) * element((first_key + j) * n.value_width + d + 2);
      }
    }
    for (const double sum : sums) y.push_back(total > 0 ? sum / total : 0);
  }
  return y;
}

class Attention : public OnTarget {
 protected:
  CheckReport attends(const Sizes& n, DType type, const ops::AttentionOptions& options,
                      bool run_time = false, bool assemble = false) const {
    const Expr batch = run_time ? Expr(Var("batch")) : n.batch;
    const Expr queries = run_time ? Expr(Var("queries")) : n.queries;
    const Expr keys = run_time ? Expr(Var("keys")) : n.keys;
    const Operator op =
        ops::attention({batch, n.heads, queries, n.width}, {batch, n.shared_heads, keys, n.width},
                       {batch, n.shared_heads, keys, n.value_width}, type, options, target);
    std::vector<Array> inputs{array({n.batch, n.heads, n.queries, n.width}, type, element),
                              array({n.batch, n.shared_heads, n.keys, n.width}, type,
                                    [](auto i) { return element(i + 1); }),
                              array({n.batch, n.shared_heads, n.keys, n.value_width}, type,
                                    [](auto i) { return element(i + 2); })};
    if (options.mask) {
      inputs.push_back(array({1, n.queries, n.keys}, boolean,
                             [&](auto i) { return unmasked(i / n.keys, i % n.keys); }));
    }
    CheckReport report = checked(op, inputs, {.assemble = assemble, .compare = n.keys < 10});
    EXPECT_EQ(report.kernels, 1);
    EXPECT_THAT(report.outputs.at(0).values(),
                testing::Pointwise(testing::DoubleNear(type.bits < 32 ? 1e-2 : 3e-5),
                                   plain_attention(n, options)));
    return report;
  }
};

TEST_P(Attention, IsCausalWithGroupedHeadsAndRunTimeLengths) {
  attends({2, 2, 1, 70, 75, 5, 3}, f32, {.causal = true}, /*run_time=*/true);
}

TEST_P(Attention, GivesZerosWhereTheMaskHidesEveryKey) {
  attends({1, 2, 2, 5, 70, 6, 18}, f16, {.mask = Shape{1, 5, 70}});
}

TEST_P(Attention, TakesScoresTooLargeToExponentiateInF32) {
  attends({.queries = 3, .keys = 7, .width = 4}, f32, {.scale = 32});
  if (is_full_run()) attends({.queries = 3, .keys = 70, .width = 4}, f64, {.scale = 32});
}

TEST_P(Attention, IsCheckedOnGeneratedInputs) {
  const Shape shape{1, 1, 3, 4};
  EXPECT_EQ(checked(ops::attention(shape, shape, shape, f32, {}, target)).kernels, 1);
}

TEST_P(Attention, DoesNotSpill) {
  const int width = is_full_run() ? 128 : 64;
  const CheckReport report =
      attends({.queries = 2, .keys = 11, .width = width, .value_width = width}, bf16, {},
              /*run_time=*/true, /*assemble=*/true);
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
}

WARPFOLD_ON_TARGETS(Attention, true);

TEST(AttentionOnCpu, NeedsNoWorkspace) {
  const Shape shape{1, 1, Var("length"), 8};
  const Array x({1, 1, 4096, 8}, f32);
  const Array y({1, 1, 4096, 8}, f32);
  const Kernel kernel = compile(ops::attention(shape, shape, shape, f32, {}, "cpu"), "cpu");
  EXPECT_EQ(kernel.workspace_bytes(std::vector<Argument>{x, x, x, y}), 0);
}

using AttentionSizes = Attention;
INSTANTIATE_TEST_SUITE_P(On, AttentionSizes, testing::Values("cpu"), test_name);

TEST_P(AttentionSizes, FewQueriesGoSinglyOrInANarrowTile) {
  attends({1, 4, 2, 1, 150, 12, 9}, f32, {}, /*run_time=*/true);
  attends({1, 2, 2, 4, 70, 40, 72}, f16, {.mask = Shape{1, 4, 70}});
  attends({1, 2, 2, 11, 70, 5, 5}, f32, {.causal = true});
}

TEST_P(AttentionSizes, ManyQueriesOfHalvesAreMasked) {
  attends({1, 1, 1, 50, 70, 6, 18}, bf16, {.mask = Shape{1, 50, 70}});
}

TEST_P(AttentionSizes, NoQueriesLaunchNothing) {
  const Shape keys{1, 2, 5, 4};
  EXPECT_EQ(checked(ops::attention({1, 2, 0, 4}, keys, keys, f32, {}, target)).kernels, 0);
}

TEST(AttentionArguments, AreChecked) {
  const auto make = [](const Shape& q, const Shape& k, const ops::AttentionOptions& options = {}) {
    return [=] { ops::attention(q, k, k, f32, options, "cpu"); };
  };
  EXPECT_THAT(make({2, 8, 4}, {2, 8, 4}), refuses("[batch, heads, length, width]"));
  EXPECT_THAT(make({1, 3, 8, 4}, {1, 2, 8, 4}), refuses("heads"));
  EXPECT_THAT(make({1, 2, 8, 4}, {1, 2, 8, 5}), refuses("one width"));
  EXPECT_THAT(make({1, 2, 8, 4}, {1, 2, 0, 4}), refuses("at least one key"));
  EXPECT_THAT(make({1, 2, 8, 4}, {1, 2, 8, 4}, {.mask = Shape{8, 7}}), refuses("a mask whose"));
}

// Each row of x, multiplied by a matrix as many times as the row's number.
struct Powers {
  Tensor x = placeholder("x", {5, 2}, i32);
  Tensor matrix = placeholder("matrix", {2, 2}, i32);
  Tensor state;
  Tensor product;
  Tensor next;
  Tensor y = compute("y", {5, 2}, [&](Var row, Var column) {
    state = compute("state", {2}, [&](Var j) { return x(row, j); });
    const auto step = [&](const Var& t) {
      const Var k = reduce_axis("k", 2);
      product =
          compute("product", {2}, [&](Var j) { return reduce_sum(state(k) * matrix(k, j), k); });
      next = compute("next", {2}, [&](Var j) { return product(j) + cast(i32, t); });
      return std::vector{next};
    };
    return fold({state}, row, step, {state(column) * 10})[0];
  });
  std::vector<Parameter> parameters{x, matrix, y};
};

class Fold : public OnTarget {};

TEST_P(Fold, FollowsIndicesThatItsStateGives) {
  const Tensor link = placeholder("link", {5}, i64);
  const Tensor y = compute("y", {4}, [&](Var i) {
    const auto hop = [&](const Var&, const Tuple& state) {
      return Tuple{link(state[0]), state[1] * 10 + state[0]};
    };
    return fold({i, 0}, i + 1, hop)[1];
  });
  const Array links = Array::from_values({5}, i64, Values{2, 4, 3, 1, 0});
  EXPECT_EQ(checked(auto_schedule({link, y}, target), {links}).outputs[0].values(),
            (Values{0, 14, 231, 3140}));
}

TEST_P(Fold, CarriesTensorsUnderAnySchedule) {
  const Powers p;
  const std::vector<Array> inputs{array({5, 2}, i32, [](auto) { return 1; }),
                                  Array::from_values({2, 2}, i32, Values{0, 1, 1, 1})};
  const Values expected{10, 10, 10, 20, 30, 40, 60, 90, 120, 180};
  EXPECT_EQ(run(Schedule({p.y}), p.parameters, inputs), expected);
  EXPECT_EQ(checked(auto_schedule(p.parameters, target), inputs).outputs[0].values(), expected);

  const Schedule s({p.y});
  const auto [block, row] = s[p.y].split(s[p.y].axis(0), 2);
  spread(s[p.y], block, block_x);
  s[p.product].compute_at(s[p.next], s[p.next].axis(0));
  for (const Tensor& t : {p.state, p.next, p.y}) spread(s[t], s[t].axis(-1), thread_x);
  s[p.state].store_in(shared);
  EXPECT_EQ(run(s, p.parameters, inputs), expected);
}

WARPFOLD_ON_TARGETS(Fold, true);

TEST(FoldSchedule, IsRefusedIfItWouldChangeTheResult) {
  const Powers p;
  const auto lowering = [&](const std::function<void(Schedule&, Stage)>& change) {
    return [&, change] {
      Schedule s({p.y});
      change(s, s[p.y]);
      return s.to_string();
    };
  };
  EXPECT_THAT(lowering([](Schedule&, Stage y) { y.parallel(y.reduce_axis(1)); }),
              refuses("needs the one before it"));
  EXPECT_THAT(lowering([](Schedule&, Stage y) { y.unroll(y.split(y.reduce_axis(1), 2)[1]); }),
              refuses("plain loops"));
  EXPECT_THAT(lowering([](Schedule&, Stage y) { y.reorder({y.reduce_axis(0), y.axis(0)}); }),
              refuses("just inside the loop once"));
  EXPECT_THAT(lowering([&](Schedule& s, Stage) { s[p.state].compute_inline(); }),
              refuses("carry state"));
  EXPECT_THAT(lowering([&](Schedule& s, Stage y) { s[p.product].compute_at(y, y.reduce_axis(0)); }),
              refuses("step or state"));
  EXPECT_THAT(lowering([&](Schedule& s, Stage y) {
                y.bind(y.axis(0), thread_x);
                s[p.state].store_in(shared);
              }),
              refuses("threads share that stage"));
}

TEST(FoldDefinition, RefusesAStateThatCannotBeCarried) {
  const Tensor x = placeholder("x", {2}, f32);
  const Tensor state = compute("state", {2}, [&](Var i) { return x(i); });
  const Tensor twice = compute("twice", {2}, [&](Var i) { return state(i) * 2; });
  const Tensor longer = compute("longer", {3}, [&](Var) { return state(0); });
  const auto defining = [](const Tensor& from, const Tensor& to, const Tensor& result) {
    return [=] {
      compute("y", {2}, [&](Var i) {
        return fold({from}, 3, [&](const Var&) { return std::vector{to}; }, {result(i)});
      });
    };
  };
  EXPECT_THAT(defining(x, twice, x), refuses("cannot be a fold's state"));
  EXPECT_THAT(defining(state, longer, state), refuses("type or shape"));
  EXPECT_THAT(defining(state, state, state), refuses("does not compute it"));
  EXPECT_THAT(defining(state, twice, twice), refuses("outside its steps"));
}

}  // namespace
}  // namespace warpfold::test
