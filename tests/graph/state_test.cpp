// State that stays in a model between runs.
#include <dlfcn.h>
#include <warpfold/c_types.h>
#include <warpfold/export.h>

#include <future>

#include "codegen/external_tool.h"
#include "runtime/arrays/dlpack_codes.h"
#include "tests/graph/nets.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

auto refuses(const std::string& words) {
  return testing::ThrowsMessage<InputError>(HasSubstr(words));
}

Array list(const Values& values) { return Array::from_values({std::ssize(values)}, f32, values); }

// Keeps twice each number that it is given, and returns all that it has kept.
ModelBuilder doubler(std::int64_t capacity) {
  ModelBuilder m;
  const Tensor x = m.input("x", {Var("n")}, f32);
  const Var length("length");
  m.state(length);
  const Tensor twice = compute("twice", x.shape(), [&](const Var& i) { return 2 * x(i); });
  m.output("all", m.append(m.state("kept", {capacity}, f32), twice, 0, length));
  return m;
}

// Adds each input to a total, and returns the total before that.
ModelBuilder adder() {
  ModelBuilder m;
  const Tensor x = m.input("x", {Var("n")}, f32);
  const Tensor total = m.state("total", x.shape(), f32);
  m.update(total, add(total, x));
  m.output("before", relu(total));
  return m;
}

class States : public OnTarget {
 protected:
  Model compiled(const ModelBuilder& m) const { return compile(m, target, where_it_can_run); }
  Values step(const Model& model, State& state, const Values& x) const {
    return model(state, {list(x).to(device)}).at(0).values();
  }
};

TEST_P(States, ACacheGrowsUntilItIsFull) {
  const Model model = compiled(doubler(4));
  State state;
  EXPECT_THAT(step(model, state, {1, 2}), ElementsAre(2, 4));
  EXPECT_THAT(step(model, state, {}), ElementsAre(2, 4));
  EXPECT_THAT(step(model, state, {3}), ElementsAre(2, 4, 6));
  EXPECT_THAT([&] { step(model, state, {4, 5}); }, refuses("the cache is full: it has room for 4"));
  EXPECT_EQ(state.length(), 3);

  State other = state.clone();
  state.truncate(1);
  EXPECT_THAT(step(model, state, {5}), ElementsAre(2, 10));
  EXPECT_THAT(step(model, other, {4}), ElementsAre(2, 4, 6, 8));
  other.reset();
  EXPECT_THAT(step(model, other, {7}), ElementsAre(14));
  EXPECT_THAT(other.get("kept").values(), ElementsAre(14, 0, 0, 0));
}

TEST_P(States, AFixedOneIsReadBeforeItIsOverwritten) {
  const Model model = compiled(adder());
  State state;
  EXPECT_THAT(step(model, state, {1, 2}), ElementsAre(0, 0));
  EXPECT_THAT(step(model, state, {3, 4}), ElementsAre(1, 2));
  EXPECT_THAT(step(model, state, {0, 0}), ElementsAre(4, 6));
  EXPECT_EQ(model.profile({{list({1, 2}).to(device)}}).size(), 2);  // With no copy.

  EXPECT_THAT([&] { step(model, state, {1}); }, refuses("holds total as f32 [2]"));
  state.reset();
  EXPECT_THAT(step(model, state, {1}), ElementsAre(0));
  state.set("total", list({9}));
  EXPECT_THAT(step(model, state, {1}), ElementsAre(9));
}

TEST_P(States, NextValuesMayReadAnyOfTheOldOnes) {
  ModelBuilder m;
  const Tensor x = m.input("x", {3}, f32);
  const Tensor a = m.state("a", {3}, f32);
  const Tensor b = m.state("b", {3}, f32);
  const Tensor c = m.state("c", {3}, f32);
  m.update(a, b);
  m.update(b, a);
  m.update(c, compute("reversed", {3}, [&](const Var& i) { return c(2 - i) + x(i); }));
  m.output("y", add(a, c));
  const Model model = compiled(m);
  State state;
  state.set("a", list({100, 200, 300}));
  EXPECT_THAT(step(model, state, {1, 2, 3}), ElementsAre(100, 200, 300));
  EXPECT_THAT(step(model, state, {0, 0, 0}), ElementsAre(1, 2, 3));
  EXPECT_THAT(step(model, state, {0, 0, 0}), ElementsAre(103, 202, 301));
}

WARPFOLD_ON_TARGETS(States, true);

TEST(State, AStepTouchesOnlyItsOwnRows) {
  // Reading or copying a cache of this size would take seconds.
  const Model model = compile(doubler(std::int64_t{1} << 30), "cpu");
  State state;
  for (int i = 0; i < 100; ++i) model(state, {list({1})});
  EXPECT_EQ(state.length(), 100);
  EXPECT_EQ(model.profile(state, {{list({1})}}).size(), 2);
}

TEST(State, ThreadsThatShareOneTakeTurns) {
  const Model model = compile(adder(), "cpu");
  State shared;
  const auto count = [&] {
    State own;
    for (int i = 0; i < 500; ++i) {
      model(shared, {list({1})});
      model(own, {list({2})});
    }
    return own.get("total").values();
  };
  auto other = std::async(std::launch::async, count);
  EXPECT_THAT(count(), ElementsAre(1000));
  EXPECT_THAT(other.get(), ElementsAre(1000));
  EXPECT_THAT(shared.get("total").values(), ElementsAre(1000));
}

TEST(State, MisuseIsRefused) {
  const Model model = compile(adder(), "cpu");
  EXPECT_THAT([&] { model({list({1})}); }, refuses("Give the run a State"));
  State state;
  state.set("totl", list({1}));
  EXPECT_THAT([&] { model(state, {list({1})}); }, refuses("holds totl, which this model does not"));
  EXPECT_THAT([&] { state.get("total"); }, refuses("holds no total"));

  ModelBuilder m;
  const Tensor x = m.input("x", {2}, f32);
  const Tensor kept = m.state("kept", {3}, f32);
  EXPECT_THAT([&] { m.update(x, x); }, refuses("not part of the state"));
  EXPECT_THAT([&] { m.update(kept, x); }, refuses("is f32 [3], but its next value is f32 [2]"));
  m.update(kept, relu(kept));
  EXPECT_THAT([&] { m.update(kept, relu(kept)); }, refuses("updated twice"));
  const Var length("length");
  m.state(length);
  m.state("growing", {length}, f32);
  EXPECT_THAT([&] { compile(m, "cpu"); }, refuses("the inputs' shapes must settle"));
}

TEST(State, AnExportedLibraryKeepsItInTheCallersTensors) {
  const codegen::ToolFolder folder;
  export_library(folder.path("libkept.so"), {{"step", doubler(3)}}, {"cpu"});
  void* const library = dlopen(folder.path("libkept.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(library, nullptr) << dlerror();
  using Step = WarpfoldStatus(const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*,
                              const WarpfoldRunOptions*);
  const Array kept = list({0, 0, 0});
  const Array length = Array::from_values({}, i64, {0});
  const auto step = [&](const Array& x, const Array& all) {
    std::vector<DLTensor> t;
    for (const Array* array : {&x, &all, &kept, &length}) {
      t.push_back({array->data(), runtime::dlpack_device({}),
                   static_cast<int>(array->shape().size()), runtime::dlpack_type(array->type()),
                   const_cast<std::int64_t*>(array->shape().data())});
    }
    return reinterpret_cast<Step*>(dlsym(library, "kept_step"))(t.data(), &t[1], &t[2], &t[3],
                                                                nullptr);
  };
  const Array all({3}, f32);
  EXPECT_EQ(step(list({1, 2}), all.slice(0, 0, 2)), WARPFOLD_OK);
  EXPECT_EQ(step(list({3}), kept), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(step(list({3}), all), WARPFOLD_OK);
  EXPECT_EQ(step(list({4}), Array({4}, f32)), WARPFOLD_BAD_INPUT);
  EXPECT_THAT(all.values(), ElementsAre(2, 4, 6));
  EXPECT_THAT(length.values(), ElementsAre(3));
}

}  // namespace
}  // namespace warpfold::test
