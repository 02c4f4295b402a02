// What `check` holds against a result, and what it says when passing proves little.
#include <cmath>

#include "tests/codegen/emulator/gpu_test.h"
#include "tests/support/on_targets.h"
#include "warpfold/ops.h"

namespace warpfold::test {
namespace {

using Kind = Fault::Kind;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Judging : public OnTarget {
 protected:
  CheckReport report_of(const std::vector<Parameter>& parameters,
                        const std::vector<Argument>& inputs = {}, CheckOptions options = {}) const {
    options.assemble = false;
    return check(auto_schedule(parameters, target), target, inputs, options);
  }
};
WARPFOLD_ON_TARGETS(Judging, true);

TEST_P(Judging, ALargeElementDoesNotExcuseTheOthers) {
  const Reducer average(
      {Expr(0.0F)}, [](const Tuple& a, const Tuple& b) { return Tuple{(a[0] + b[0]) / 2}; },
      Symmetry::commutative);
  const Var k = reduce_axis("k", 64);
  const Tensor x = placeholder("x", {4, 64}, f32);
  const Tensor y = compute("y", {4}, [&](Var i) { return reduce(average, {x(i, k)}, k)[0]; });
  const Tensor z = compute("z", {4}, [&](Var i) { return select(i == 0, -1e9F, y(i)); });
  const Schedule s({z});
  if (target.is_gpu()) {
    s[y].bind(s[y].axis(0), block_x).bind(s[y].reduce_axis(), thread_x);
  } else {
    s[y].vectorize(s[y].reduce_axis());
  }
  EXPECT_THAT(check({s, {x, z}}, target, {}, {.assemble = false}),
              Reports(Kind::wrong_result, {"z[1] is", "3 of 4"}));
}

TEST_P(Judging, AnElementMayBeOffByTheRoundingOfItsOwnTerms) {
  // Each row's terms cancel but for their rounding, which a ReLU may then keep or drop.
  const Var k = reduce_axis("k", 300);
  const Tensor x = placeholder("x", {9, 300}, f32);
  const Tensor sum = compute("sum", {9}, [&](Var i) { return reduce_sum(x(i, k), k); });
  const Tensor y = compute("y", {9}, [&](Var i) { return select(sum(i) > 0, sum(i), 0.0F); });
  const Array values = array({9, 300}, f32, [](auto i) {
    return i < 300 ? 1e4 : std::sin(i / 300 * 150 + i % 150) * (i % 300 < 150 ? 100 : -100);
  });
  const CheckReport report = report_of({x, y}, {values});
  EXPECT_THAT(report, IsClean());
  EXPECT_GT(report.error, 0);
}

TEST_P(Judging, SaysThatAnOutputIsAllNanOrEmpty) {
  const Var n("n");
  const Tensor x = placeholder("x", {n}, f32);
  const Tensor y = compute("y", {n}, [&](Var i) { return sqrt(x(i)); });
  const auto with = [&](const Values& values) {
    const Array input = Array::from_values({std::ssize(values)}, f32, values);
    const CheckReport report = report_of({x, y}, {input});
    EXPECT_THAT(report, IsClean());
    return report;
  };
  EXPECT_THAT(with({-1, -2}).to_string(), HasSubstr("note: y is all NaN"));
  EXPECT_THAT(with({-1, inf}).notes, ElementsAre(HasSubstr("y is all infinite or NaN")));
  EXPECT_THAT(with({}).notes, ElementsAre(HasSubstr("y is empty")));
  EXPECT_THAT(with({-1, 4}).notes, IsEmpty());
}

TEST_P(Judging, SaysThatASizeIsUnknown) {
  const Var rows("rows");
  const Tensor x = placeholder("x", {rows}, f32);
  const Tensor y = compute("y", {rows}, [&](Var i) { return x(i) + 1; });
  EXPECT_THAT(report_of({x, y}, {}, {.sizes = {{"rows", 3}, {"colums", 5}}}).notes,
              ElementsAre(AllOf(HasSubstr("colums"), HasSubstr("only rows"))));
}

TEST_P(Judging, NamesAReadOutOfRangeWithItsIndexAndRange) {
  const Var n("n");
  const Tensor x = placeholder("x", {2, n}, f32);
  const Tensor y = compute("y", {2, n}, [&](Var i, Var j) { return x(i, j + 1); });
  EXPECT_THAT(report_of({x, y}, {}, {.sizes = {{"n", 8}}}),
              Reports(Kind::out_of_range, {"`x(i, j + 1)`", "index [0, 8]", "shape is [2, 8]"}));
}

TEST_P(Judging, RunsALoopWhoseLengthIsAGeneratedInput) {
  const Tensor x = placeholder("x", {2, 300}, f32);
  const Tensor length = placeholder("length", {1}, i32);
  const Tensor row = placeholder("row", {1}, i32);
  const Var k = reduce_axis("k", length(0));
  const Tensor steps = compute(
      "steps", {1}, [&](Var i) { return reduce_sum(select(x(row(i), k) < 5, 1.0F, 0.0F), k); });
  for (const std::uint64_t seed : {0, 1}) {
    const CheckReport report = report_of({x, length, row, steps}, {}, {.seed = seed});
    ASSERT_THAT(report, IsClean());
    EXPECT_THAT(report.outputs[0].values(), ElementsAre(300));
  }
}

TEST_P(Judging, RunsTheSegmentThatGeneratedOffsetsBound) {
  const Operator op = ops::segment_reduce({500, 1}, 2, f32, 0, Reducer::sum(f32), target);
  const CheckReport report = checked(op);
  EXPECT_THAT(report.outputs.at(0).values(), Each(testing::Ne(0)));
}

TEST(TextLoop, RunsForTheLengthInAGeneratedInput) {
  const CheckReport report = check(from_ir(R"(input x: f32[40] input n: i32[1] output y: i32[1]
    error_word error: i32[1]
    kernel k { y[0] = 0  for i in 0..index(n[0]) { error[0 if i >= 40] = 1  y[0] = y[0] + 1 } })"),
                                   "cpu");
  ASSERT_THAT(report, IsClean());
  EXPECT_THAT(report.outputs[0].values(), ElementsAre(40));
}

using TextBarriers = GpuTest;
INSTANTIATE_ON_GPUS(TextBarriers, "");

TEST_P(TextBarriers, OneThatTheCompilerAddsIsNoted) {
  const std::string text = R"(input x: i32[128] output y: i32[128]
    kernel k threads(128) {
      shared s: i32[128]  s[thread_x] = x[thread_x]  ?  y[thread_x] = s[127 - thread_x] })";
  const CheckReport mended = through_passes(filled(text, "?", ""));
  EXPECT_THAT(mended, IsClean());
  EXPECT_THAT(mended.notes, ElementsAre(HasSubstr("put a barrier before `y[thread_x] = s[")));
  EXPECT_THAT(through_passes(filled(text, "?", "barrier")).notes, IsEmpty());
}

}  // namespace
}  // namespace warpfold::test
