// The builder's operators, and what a compiled model promises of its runs.
#include <warpfold/ops/reductions.h>

#include <atomic>
#include <future>

#include "graph/compile/inspect.h"
#include "runtime/models/arena.h"
#include "tests/graph/nets.h"

namespace {
thread_local std::int64_t allocations = 0;
}

// NOLINTBEGIN(cppcoreguidelines-no-malloc)
void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<std::size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(std::max<std::size_t>(bytes, 1));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(cppcoreguidelines-no-malloc)

namespace warpfold::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

template <class Work>
std::string refusal(const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "nothing was refused";
}

Array values(const Sizes& shape, const Values& list, DType type = f32) {
  return Array::from_values(shape, type, list);
}

// The positive elements of a row, each doubled.
ModelBuilder positives() {
  ModelBuilder m;
  const Var n("n");
  const Tensor x = m.input("x", {n}, f32);
  const Tensor before = compute("before", {n}, [&](const Var& i) {
    return scan_sum(cast(i64, x(i) > 0), i, {.exclusive = true});
  });
  const Var k = reduce_axis("k", n);
  const Var count =
      m.size_from(compute("count", {}, [&] { return reduce_sum(cast(i64, x(k) > 0), k); }), n);
  m.output("y", compute("y", {count}, [&](const Var& i) {
             return 2 * reduce_sum(select(x(k) > 0 && before(k) == i, x(k), 0), k);
           }));
  m.require(count != 4, "four is too many");
  return m;
}

void small_network(Net& net) {
  Tensor x = net.conv(net.input({Var("batch"), 3, 6, 6}), 8, 1);
  for (int i = 0; i < 6; ++i) x = relu(net.conv(x, 8, 1));
  net.output(net.softmax(x, 1));
}

class Sized : public OnTarget {};
WARPFOLD_ON_TARGETS(Sized, true);

TEST_P(Sized, ASizeMayDependOnTheData) {
  const Model model = compile_for(positives(), target);
  const auto run = [&](const Values& x) {
    return model(on_device({values({std::ssize(x)}, x)}, model))[0].values();
  };
  EXPECT_THAT(run({1, -2, 3, 0, 5}), ElementsAre(2, 6, 10));
  EXPECT_THAT(run({-1, -2, 7, 0, -5}), ElementsAre(14));
  EXPECT_THAT(run({-1}), ElementsAre());
  EXPECT_THAT(run({}), ElementsAre());
  EXPECT_EQ(refusal([&] { run({1, 1, 1, 1}); }), "four is too many");
}

TEST(Model, EqualLayersShareAKernelAndTwoBuffers) {
  const Model model = compile(Net(small_network, false).builder, "cpu");
  EXPECT_EQ(model.kernels(), 3);  // The first layer, the six others and the softmax.
  const std::vector<Array> inputs{noise({16, 3, 6, 6})};
  const std::size_t layer = sizeof(float) * 16 * 8 * 6 * 6;
  EXPECT_EQ(model.memory(inputs).arena_bytes, 2 * layer);
  const std::vector<LayerProfile> layers = model.profile(inputs);
  ASSERT_EQ(layers.size(), 8);
  EXPECT_EQ(layers[0].live_bytes, layer);
  EXPECT_EQ(layers[1].live_bytes, 2 * layer);
  EXPECT_TRUE(layers[1].milliseconds);
  EXPECT_THAT(model.inputs()[0].shape, ElementsAre(-1, 3, 6, 6));
  EXPECT_EQ(model.outputs()[0].shape_text, "[batch, 8, 6, 6]");
}

TEST(Model, ARepeatedRunAllocatesNothing) {
  const Model fixed = compile(Net(small_network, false).builder, "cpu");
  const Model sized = compile(positives(), "cpu");
  for (const auto& [model, input] :
       {std::pair(fixed, noise({40, 3, 6, 6})), {sized, noise({20})}}) {
    const std::vector<Array> inputs{input};
    std::vector<Array> outputs;
    const std::int64_t before = allocations;
    model.run(inputs, outputs);
    const std::int64_t after_one = allocations;
    const void* memory = outputs[0].data();
    for (int run = 0; run < 3; ++run) model.run(inputs, outputs);
    const std::int64_t after_all = allocations;
    EXPECT_GT(after_one, before);
    EXPECT_EQ(after_all, after_one);
    EXPECT_EQ(outputs[0].data(), memory);
  }
}

TEST(Model, RunsFromManyThreadsAtDifferentSizes) {
  const Model model = compile(Net(small_network, false).builder, "cpu");
  std::vector<std::future<void>> runs;
  for (int batch = 1; batch <= 4; ++batch) {
    const std::vector<Array> inputs{noise({batch, 3, 6, 6}, batch)};
    runs.push_back(std::async(std::launch::async, [=, expected = model(inputs)[0].values()] {
      for (int run = 0; run < 30; ++run) EXPECT_EQ(model(inputs)[0].values(), expected);
    }));
  }
}

TEST(Model, TakesStridedInputsAndTheCallersMemory) {
  const Model model = compile(Net(small_network, false).builder, "cpu");
  const std::vector<Array> turned{noise({2, 6, 6, 3}).permute({0, 3, 1, 2})};
  const std::vector<Array> dense{turned[0].to({})};
  const Values expected = model(dense)[0].values();
  EXPECT_EQ(model(turned)[0].values(), expected);

  const Array arena({static_cast<std::int64_t>(model.memory(dense).arena_bytes)}, u8);
  const std::span workspace(arena.data<std::byte>(), arena.size());
  const Array output({2, 8, 6, 6}, f32);
  std::vector<Array> outputs{output};
  model.run(dense, outputs, {.workspace = workspace});
  EXPECT_EQ(output.values(), expected);
  EXPECT_THAT(refusal([&] { model(dense, {.workspace = workspace.first(64)}); }),
              HasSubstr("needs a workspace of"));
}

TEST(Model, TransposedAndOneDimensionalConvolutions) {
  ModelBuilder m;
  const Tensor x = m.input("x", {1, 2, 3}, f32);
  const Tensor w = m.constant(values({2, 1, 3}, {1, 10, 100, 2, 0, -1}));
  m.output("spread", m.conv_transpose(x, w, {{2}, {}, {1}, {0}}, 2, {1}));
  m.output("pooled", m.avg_pool(x, {2}, {{2}}, {.ceil_mode = true}));
  const std::vector<Array> y = compile(m, "cpu")({values({1, 2, 3}, {1, 2, 3, 4, 5, 6})});
  EXPECT_THAT(y[0].shape(), ElementsAre(1, 2, 7));
  EXPECT_THAT(y[0].values(), ElementsAre(10, 102, 20, 203, 30, 300, 0, 0, 6, 0, 7, 0, -6, 0));
  EXPECT_THAT(y[1].values(), ElementsAre(1.5, 3, 4.5, 6));
}

TEST(Model, ATransposedConvolutionSendsEachPixelThroughItsWindow) {
  const Array x = noise({1, 4, 3, 4});
  const Array w = noise({4, 3, 3, 2}, 1);
  ModelBuilder m;
  m.output("y", m.conv_transpose(m.input("x", {1, 4, 3, 4}, f32), m.constant(w),
                                 {{2, 3}, {1, 2}, {1, 0}, {0, 2}}, 2, {1, 0}));
  Values y(std::size_t{6} * 7 * 10);
  for (int pixel = 0; pixel < x.size(); ++pixel) {
    for (int tap = 0; tap < 3 * 3 * 2; ++tap) {
      const int channel = pixel / 12;
      const int row = pixel / 4 % 3 * 2 + tap / 2 % 3 - 1;
      const int column = pixel % 4 * 3 + tap % 2 * 2;
      if (row < 0 || column >= 10) continue;
      y.at(((channel / 2 * 3 + tap / 6) * 7 + row) * 10 + column) +=
          x.data<float>()[pixel] * w.data<float>()[channel * 18 + tap];
    }
  }
  expect_close(compile(m, "cpu")({x})[0], values({1, 6, 7, 10}, y));
}

TEST(Model, CallsAnyOperator) {
  ModelBuilder m;
  const Var n("n");
  const Tensor x = slice(m.input("x", {n, 3}, f32), 1, 1, 2);
  const Tensor flat = reshape(x, {2 * n});
  const Tensor sums = placeholder("sums", {2 * n}, f32);
  m.call("cumsum", [&](const Target& t) { return ops::cumsum(flat.shape(), f32, 0, t); }, {flat},
         {sums});
  m.output("y", sums);
  EXPECT_THAT(compile(m, "cpu")({values({2, 3}, {1, 2, 3, 4, 5, 6})})[0].values(),
              ElementsAre(2, 5, 10, 16));
}

// A model that passes its run-time size to `op`, which has no use for it.
ModelBuilder calling(const Operator& op) {
  ModelBuilder m;
  m.input("other", {Var("n")}, f32);
  const Tensor sums = placeholder("sums", {3}, f32);
  m.call("cumsum", [op](const Target&) { return op; }, {m.input("x", {3}, f32)}, {sums});
  m.output("y", sums);
  return m;
}

TEST(Model, CompilingLeavesACalledOperatorAsItWas) {
  const Operator op = ops::cumsum({3}, f32, 0, "cpu");
  const std::string before = emit(op, "cpu", Format::ir);
  compile(calling(op), "cpu");
  EXPECT_EQ(emit(op, "cpu", Format::ir), before);
}

TEST(Model, ConcurrentCompilationsShareAnOperator) {
  const Operator op = ops::cumsum({3}, f32, 0, "cpu");
  const auto run = [&] {
    return compile(calling(op), "cpu")({noise({5}), values({3}, {1, 2, 3})})[0].values();
  };
  std::vector<std::future<Values>> runs(4);
  for (auto& each : runs) each = std::async(std::launch::async, run);
  for (auto& each : runs) EXPECT_THAT(each.get(), ElementsAre(1, 3, 6));
}

TEST(Model, RefusesACalledOperatorWhoseVariantsDiffer) {
  const Variant three = ops::cumsum({3}, f32, 0, "cpu").variants()[0];
  Variant first = ops::cumsum({3}, f64, 0, "cpu").variants()[0];
  first.schedule.assume(Expr(1) > 2);
  EXPECT_THAT(refusal([&] { compile(calling(Operator({first, three})), "cpu"); }),
              HasSubstr("differ in their parameters"));
}

TEST(Model, FastMathFoldsBatchNormIntoOneMultiplyAddUnlessThatWouldMakeNaN) {
  const auto norm = [](const Values& spread) {
    ModelBuilder m;
    const Tensor x = m.input("x", {1, 2}, f32);
    const Tensor mean = m.constant(values({2}, {1, 2}));
    const Tensor variance = m.constant(values({2}, spread));
    m.output("y", compute("y", {1, 2}, [&](const Var& i, const Var& c) {
               return (x(i, c) - mean(c)) / sqrt(variance(c));
             }));
    return m;
  };
  const Target fast("cpu,math=fast");
  const auto loops = [&](const ModelBuilder& m) {
    return emit(graph::operators(m, fast).at(0).op, fast, Format::ir);
  };
  const std::vector<Array> x{values({1, 2}, {5, 8})};
  EXPECT_THAT(loops(norm({4, 16})), testing::Not(HasSubstr("sqrt")));
  EXPECT_THAT(compile(norm({4, 16}), fast)(x)[0].values(), ElementsAre(2, 1.5));
  EXPECT_THAT(loops(norm({4, 0})), HasSubstr("sqrt"));
  EXPECT_THAT(compile(norm({4, 0}), fast)(x)[0].values(), ElementsAre(2, inf));
}

TEST(Model, AGatherFromAViewKeepsItsBounds) {
  ModelBuilder m;
  const Tensor part = slice(m.input("x", {6}, f32), 0, 1, 3);
  const Tensor at = m.input("at", {1}, i64);
  m.output("y", compute("pick", {1}, [&](const Var& i) { return part(at(i)); }));
  const Model model = compile(m, "cpu");
  const auto pick = [&](double i) {
    return model({values({6}, {0, 1, 2, 3, 4, 5}), values({1}, {i}, i64)});
  };
  EXPECT_THAT(pick(2)[0].values(), ElementsAre(3));
  EXPECT_THAT(refusal([&] { pick(3); }), testing::ContainsRegex("in pick: .* out of range"));
  EXPECT_THAT(pick(0)[0].values(), ElementsAre(1));
}

// Each stage is recorded only at the end, when the output needs it.
TEST(Model, ALayerHasTheLabelOfItsOperatorOrItsGather) {
  ModelBuilder m;
  const Tensor table = m.input("table", {3, 8}, f32);
  const Tensor at = m.input("at", {4}, i64);
  m.label("embed");
  const Tensor rows =
      compute("pick", {4, 8}, [&](const Var& i, const Var& j) { return table(at(i), j); });
  m.label("activate");
  const Tensor active = relu(rows);
  m.label("project");
  const Tensor projected = m.matmul(active, m.constant(noise({8, 8})));
  m.label("finish");
  const Tensor y = relu(projected);
  m.label("total");
  const Tensor total = sum_along(y, 1);
  m.label("unused");
  m.output("y", total);
  const Model model = compile(m, "cpu");
  const auto inputs = [](double last) {
    return std::vector{noise({3, 8}), values({4}, {0, 1, 2, last}, i64)};
  };
  std::vector<std::string> names;
  for (const LayerProfile& layer : model.profile(inputs(0))) names.push_back(layer.name);
  EXPECT_THAT(names, ElementsAre("embed", "project", "total"));
  EXPECT_THAT(refusal([&] { model(inputs(3)); }), HasSubstr("in embed: "));
}

TEST(Model, ADeepGraphCompilesToAFewKernels) {
  constexpr int depth = 20000;
  ModelBuilder m;
  Tensor x = m.input("x", {4}, i32);
  for (int i = 0; i < depth; ++i)
    x = compute("next", {4}, [&](const Var& j) { return x(3 - j) + 1; });
  m.output("y", std::exchange(x, {}));
  const Model model = compile(m, "cpu");
  EXPECT_LE(model.kernels(), 4);
  EXPECT_THAT(model({values({4}, {0, 1, 2, 3}, i32)})[0].values(),
              ElementsAre(depth, depth + 1, depth + 2, depth + 3));
}

TEST(Model, RefusesBadDescriptions) {
  ModelBuilder m;
  const Tensor x = m.input("x", {2, 3}, f32);
  EXPECT_THAT(refusal([&] { compile(m, "cpu"); }), HasSubstr("no output"));
  EXPECT_THAT(refusal([&] { m.input("x", {1}, f32); }), HasSubstr("given twice"));
  EXPECT_THAT(refusal([&] { m.output("y", relu(placeholder("stray", {1}, f32))); }),
              HasSubstr("stray is not a tensor of this model"));
  EXPECT_THAT(refusal([&] { m.input("z", {Var("n") * 2}, f32); }),
              HasSubstr("not a size of the model"));
  EXPECT_THAT(refusal([&] { m.matmul(x, m.constant(noise({3, 2}, 0, f64))); }),
              HasSubstr("f32 and f64"));
  EXPECT_THAT(refusal([&] { m.softmax(x, 2); }), HasSubstr("no axis 2"));
  EXPECT_THAT(refusal([&] { m.size_from(x, 1); }), HasSubstr("an integer with no axes"));
  EXPECT_THAT(refusal([&] { m.conv_transpose(x, x); }), HasSubstr("conv_transpose cannot take"));
  EXPECT_THAT(refusal([&] { Model().inputs(); }), HasSubstr("empty"));
}

TEST(Model, RefusesBadArguments) {
  ModelBuilder m;
  const Var n("n");
  const Tensor a = m.input("a", {n}, f32);
  m.output("y", add(a, m.input("b", {n}, f32)));
  m.output("huge", compute("huge", {n, n, n, n, n}, [&](const Index& i) { return a(i[0]); }));
  const Model model = compile(m, "cpu");
  const Array x = noise({2});
  EXPECT_THAT(refusal([&] { model({x}); }), HasSubstr("takes 2 inputs (a, b)"));
  EXPECT_THAT(refusal([&] { model({x, noise({3})}); }),
              HasSubstr("b must have shape [n], here [2]"));
  EXPECT_THAT(refusal([&] { model({x, noise({2, 1})}); }), HasSubstr("but has [2, 1]"));
  EXPECT_THAT(refusal([&] { model({x, noise({2}, 0, f64)}); }), HasSubstr("must have type f32"));
  EXPECT_THAT(refusal([&] { model({noise({9000}), noise({9000})}); }), HasSubstr("too large"));
  std::vector<Array> outputs{x};
  EXPECT_THAT(refusal([&] { model.run(std::array{x, x}, outputs); }),
              HasSubstr("overlaps an input"));
}

TEST(Arena, SharesMemoryOnlyBetweenBuffersThatAreNeverLiveTogether) {
  runtime::ArenaPlanner planner({{0, 1}, {1, 2}, {2, 3}, {0, 3}, {3, 3}});
  Sizes offsets(5);
  EXPECT_EQ(planner.place(Sizes{1024, 512, 256, 10, 700}, offsets), 1546);
  EXPECT_THAT(offsets, ElementsAre(0, 1024, 768, 1536, 0));
}

}  // namespace
}  // namespace warpfold::test
