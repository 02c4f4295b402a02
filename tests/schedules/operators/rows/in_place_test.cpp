// Outputs that overwrite an input.
#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class InPlace : public OnTarget {
 protected:
  void expect_unsafe(const Operator& op, const std::string& reason) const {
    EXPECT_THAT([&] { compile(op, target); },
                ThrowsMessage<ScheduleError>(
                    testing::AllOf(HasSubstr("cannot overwrite x in"), HasSubstr(reason))));
  }

  const Tensor x = placeholder("x", {5, 37}, i32);
  const Array ramp = array({5, 37}, i32, [](auto i) { return i; });
  const Var k = reduce_axis("k", 37);
};
WARPFOLD_ON_TARGETS(InPlace, true);

TEST_P(InPlace, ARowIsReadWholeBeforeItIsOverwritten) {
  const Tensor peak = compute("peak", {5}, [&](Var i) { return reduce_max(x(i, k), k); });
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return peak(i) - x(i, j); });
  EXPECT_EQ(checked(auto_schedule({x, in_place(y, x)}, target), {ramp}).outputs[0].values(),
            tabulate(185, [](auto i) { return 36 - i % 37; }));
  EXPECT_EQ(ramp.values()[1], 1) << "check must leave its inputs alone";
}

TEST_P(InPlace, TwoOutputsSwapTheirInputs) {
  const Tensor z = placeholder("z", {5, 37}, i32);
  const auto y = compute("y", {5, 37}, [&](Var i, Var j) { return Tuple{z(i, j), x(i, j)}; });
  const Array negative = array({5, 37}, i32, [](auto i) { return -i; });
  const CheckReport report = checked(
      auto_schedule({x, z, in_place(y[0], x), in_place(y[1], z)}, target), {ramp, negative});
  EXPECT_EQ(report.outputs[0].values(), negative.values());
  EXPECT_EQ(report.outputs[1].values(), ramp.values());
}

TEST_P(InPlace, AReductionAccumulatesIntoItsOutput) {
  for (const std::int64_t n : {0, 37, 70001}) {
    const Tensor a = placeholder("a", {3, n}, i32);
    const Tensor old = placeholder("old", {3}, i32);
    const Var j = reduce_axis("j", n);
    const Tensor sum = compute(
        "sum", {3}, [&](Var i) { return reduce(Reducer::sum(i32), {a(i, j)}, j, {old(i)})[0]; });
    const CheckReport report = checked(
        auto_schedule({a, old, in_place(sum, old)}, target),
        {array({3, n}, i32, [](auto) { return 1; }), Array::from_values({3}, i32, {7, 8, 9})});
    EXPECT_THAT(report.outputs[0].values(), ElementsAre(n + 7, n + 8, n + 9));
  }
}

TEST_P(InPlace, AScanRunsEitherWay) {
  for (const bool reverse : {false, true}) {
    const Tensor y = compute(
        "y", {5, 37}, [&](Var i, Var j) { return scan_sum(x(i, j), j, {.reverse = reverse}); });
    EXPECT_EQ(checked(auto_schedule({x, in_place(y, x)}, target), {ramp}).outputs[0].values()[0],
              reverse ? 666 : 0);
  }
}

TEST_P(InPlace, AnotherIterationsElementIsRefused) {
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return x(i, 36 - j); });
  expect_unsafe({Schedule({y}), {x, in_place(y, x)}}, "another iteration overwrites");
}

TEST_P(InPlace, ACopyOfTheRowMakesAReversalSafeOnlyInOneThread) {
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return x(i, 36 - j); });
  Schedule s({y});
  spread(s[y], s[y].axis(0), block_x);
  s[s.cache_read(x, local)].compute_at(s[y], s[y].axis(0));
  EXPECT_EQ(run(s, {x, in_place(y, x)}, {ramp})[1], 35);
  if (!target.is_gpu()) return;
  s[y].bind(s[y].axis(1), thread_x);
  expect_unsafe({s, {x, in_place(y, x)}}, "another thread overwrites");
}

TEST_P(InPlace, ALaterKernelCannotReadTheInput) {
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return x(i, j) + 1; });
  const Tensor z = compute("z", {5}, [&](Var i) { return reduce_sum(x(i, k) * y(i, k), k); });
  expect_unsafe({Schedule({y, z}), {x, in_place(y, x), z}}, "z reads it in a later kernel");
}

TEST_P(InPlace, AnOutputThatAReductionStoresCannotOverwrite) {
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return x(i, j) + 1; });
  const auto inside = [&](const Var& along) {
    const Tensor z = compute("z", {5}, [&](Var i) { return reduce_sum(y(i, along), along); });
    Schedule s({y, z});
    const auto [part, step] = s[z].split(along, 8);
    spread(s[z], part, block_x);
    s[y].compute_at(s[z], step);
    return Variant{s, {x, y, z}};
  };
  Variant whole = inside(k);
  EXPECT_EQ(run(whole.schedule, whole.parameters, {ramp}),
            tabulate(185, [](auto i) { return i + 1; }));
  whole.parameters[1] = in_place(y, x);
  expect_unsafe(Operator({whole}), "it is stored while");
  EXPECT_THAT([&] { compile(Operator({inside(reduce_axis("most", 36))}), target); },
              ThrowsMessage<ScheduleError>(HasSubstr("does not read all of it")));
}

TEST_P(InPlace, TheTensorsMustBeAlikeAndListed) {
  const Tensor wide = compute("wide", {5, 37}, [&](Var i, Var j) { return cast(i64, x(i, j)); });
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return -x(i, j); });
  EXPECT_THAT([&] { compile(Schedule({wide}), {x, in_place(wide, x)}, target); },
              ThrowsMessage<InputError>(HasSubstr("whose type or shape is different")));
  EXPECT_THAT([&] { compile(Schedule({y}), {in_place(y, x), x}, target); },
              ThrowsMessage<InputError>(HasSubstr("which comes before it")));
}

TEST_P(InPlace, ACallPassesTheSameViewOrASeparateOne) {
  const Tensor a = placeholder("a", {3}, i32);
  const Tensor y = compute("y", {3}, [&](Var i) { return a(i) * 10; });
  const Kernel kernel = compile({a, in_place(y, a)}, target, where_it_can_run);
  const Array memory = Array::from_values({6}, i32, {1, 2, 3, 4, 5, 6}).to(device);
  const auto view = [&](int first, int stride) {
    return Array::view(memory.data<std::int32_t>() + first, {3}, i32, device, {stride});
  };
  kernel(view(0, 2), view(0, 2));
  EXPECT_THAT(memory.values(), ElementsAre(10, 2, 30, 4, 50, 6));
  kernel(view(0, 1), view(3, 1));
  EXPECT_THAT(memory.values(), ElementsAre(10, 2, 30, 100, 20, 300));
  for (const Array& output : {view(1, 1), view(0, 2), view(2, -1)}) {
    EXPECT_THAT([&] { kernel(view(0, 1), output); },
                ThrowsMessage<InputError>(HasSubstr("Give it exactly the same view")));
  }
}

TEST_P(InPlace, IrTextKeepsTheDeclaration) {
  const Tensor y = compute("y", {5, 37}, [&](Var i, Var j) { return x(i, j) + 1; });
  const std::string text = emit(auto_schedule({x, in_place(y, x)}, target), target, Format::ir);
  EXPECT_THAT(text, HasSubstr(" overwrites x\n"));
  EXPECT_EQ(checked(Operator::from_ir(text), {ramp}).outputs[0].values()[184], 185);
}

TEST_P(InPlace, TheEmulatorFindsAnUnsafeOverwriteInIrText) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
      input x: i32[8]
      output y: i32[8] overwrites x
      kernel reverse grid(1) threads(8) { y[thread_x] = x[7 - thread_x] })");
  if (!target.is_gpu()) {
    EXPECT_THROW(check(op, target), InputError);
    return;
  }
  const CheckReport report = check(op, target, {}, {.emulate = true, .assemble = false});
  ASSERT_FALSE(report.ok);
  EXPECT_EQ(report.faults[0].kind, Fault::Kind::race);
}

}  // namespace
}  // namespace warpfold::test
