// Symbolic sizes, shape arithmetic, and plans that are specialised.
#include <set>
#include <thread>

#include "graph/compile/inspect.h"
#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;

/// Runs a net on the CPU, and counts the plans that it took.
class Runner {
 public:
  explicit Runner(const Net& net) : model_(net.file(), "cpu") {}

  Array operator()(const std::vector<Array>& inputs) {
    plans_.insert(&model_.plan_for(inputs).network());
    return model_(inputs).at(0);
  }
  std::size_t plans() const { return plans_.size(); }

 private:
  OnnxModel model_;
  std::set<const void*> plans_;
};

std::string size_of(Net& net, const std::string& x, int axis) {
  return net.add("Gather", {net.add("Shape", {x}), net.list({axis})});
}

TEST(OnnxSizes, ShapeArithmeticNeedsOnePlanForAllSizes) {
  // Splits the last axis into two heads and adds a position, as a transformer's export does.
  Net net;
  const std::string x = net.input("x", "batch,length,4");
  const std::string length = size_of(net, x, 1);
  const std::string shape =
      net.add("Concat", {size_of(net, x, 0), length, net.list({-1, 2})}, {{"axis", 0}});
  const std::string table = net.constant(array({9, 1, 1}, f32, [](auto i) { return 100 * i; }));
  const std::string y = net.add(
      "Add", {net.add("Reshape", {x, shape}), net.add("Slice", {table, net.list({0}), length})});
  Runner run(net.output(net.add("Reshape", {y, net.list({-1, 4})})));
  for (const auto& [batch, n] : {std::pair{1, 1}, {3, 5}, {2, 9}}) {
    EXPECT_THAT(
        run({counting({batch, n, 4})}),
        holds({std::int64_t{batch} * n, 4}, tabulate(std::int64_t{batch} * n * 4, [&](auto i) {
                return i + 100 * (i / 4 % n);
              })));
  }
  EXPECT_EQ(run.plans(), 1);
  EXPECT_THAT([&] { run({counting({1, 10, 4})}); }, refuses("(Add)", "do not broadcast"));
}

TEST(OnnxSizes, FloatArithmeticOnSizesStaysSymbolic) {
  // Range(0, ceil(n / 3) * 1.5), in floats.
  Net net;
  const auto real = [&](double value) { return net.constant(floats({}, {value})); };
  const std::string n = net.add("Cast", {net.add("Size", {net.input("x", "n")})}, {{"to", 1}});
  const std::string thirds = net.add("Ceil", {net.add("Div", {n, real(3)})});
  Runner run(net.output(net.add("Range", {real(0), net.add("Mul", {thirds, real(1.5)}), real(1)})));
  EXPECT_THAT(run({counting({3})}), holds({2}, {0, 1}));
  EXPECT_THAT(run({counting({4})}), holds({3}, {0, 1, 2}));
  EXPECT_THAT(run({counting({7})}), holds({5}, {0, 1, 2, 3, 4}));
  EXPECT_EQ(run.plans(), 1);
}

TEST(OnnxSizes, ASymbolicSizeOfOneBroadcasts) {
  Net net;
  Runner run(net.output(net.add("Sub", {net.input("a", "m"), net.input("b", "n")})));
  EXPECT_THAT(run({counting({2}), floats({2}, {5, 7})}), holds({2}, {-5, -6}));
  EXPECT_THAT(run({counting({3}), counting({3})}), holds({3}, {0, 0, 0}));
  EXPECT_EQ(run.plans(), 1);
  EXPECT_THAT(run({counting({3}), floats({1}, {5})}), holds({3}, {-5, -4, -3}));
  EXPECT_THAT(run({counting({2}), floats({1}, {5})}), holds({2}, {-5, -4}));
  EXPECT_THAT(run({floats({1}, {5}), counting({2})}), holds({2}, {5, 4}));
  EXPECT_EQ(run.plans(), 3);
  EXPECT_THAT([&] { run({counting({2}), counting({3})}); },
              refuses("[2] and [3] do not broadcast"));
}

TEST(OnnxSizes, AnInputThatSetsAShapeSpecialisesThePlan) {
  Net net;
  net.output(net.add("Reshape", {net.input("x", "n"), net.input("shape", "2", i64)}));
  Runner run(net);
  EXPECT_THAT(run({counting({6}), ints({2}, {2, -1})}), holds({2, 3}, {0, 1, 2, 3, 4, 5}));
  EXPECT_THAT(run({counting({4}), ints({2}, {2, -1})}), holds({2, 2}, {0, 1, 2, 3}));
  EXPECT_EQ(run.plans(), 1);
  EXPECT_THAT(run({counting({4}), ints({2}, {-1, 1})}), holds({4, 1}, {0, 1, 2, 3}));
  EXPECT_THAT(run({counting({2}), ints({2}, {2, -1})}), holds({2, 1}, {0, 1}));
  EXPECT_EQ(run.plans(), 2);
  EXPECT_THAT([&] { run({counting({5}), ints({2}, {2, -1})}); }, refuses("cannot reshape [5]"));

  const OnnxFile file = net.file();
  EXPECT_THAT([&] { file.import(); }, refuses("needs the value of input \"shape\""));
  const Model bound = compile(file.import({.values = {{"shape", ints({2}, {2, -1})}}}), "cpu");
  EXPECT_THAT(bound({counting({2}), counting({2}, i64)}), ElementsAre(holds({2, 1}, {0, 1})));
  EXPECT_THAT([&] { bound({counting({5}), counting({2}, i64)}); }, refuses("cannot reshape"));
}

TEST(OnnxSizes, InputsMustFitTheFile) {
  Net net;
  net.output(net.add("Add", {net.input("a", "n,2"), net.input("b", "n,2")}));
  Runner run(net);
  const Array good = counting({1, 2});
  run({good, good});
  EXPECT_THAT([&] { run({good}); }, refuses("takes 2 inputs"));
  EXPECT_THAT([&] { run({good, counting({1, 3})}); }, refuses("\"b\" must have the shape [n, 2]"));
  EXPECT_THAT([&] { run({good, counting({1, 2}, f64)}); }, refuses("f32", "f64"));

  const Model fixed = compile(net.file().import({.shapes = {{"a", {5, 2}}}}), "cpu");
  EXPECT_EQ(fixed.inputs().at(1).shape, (Ints{5, 2}));
  EXPECT_THAT([&] { net.file().import({.shapes = {{"c", {}}}}); }, refuses("no input \"c\""));
}

TEST(OnnxSizes, SlicesAreClampedAtEverySize) {
  constexpr std::int64_t end = std::numeric_limits<std::int64_t>::max();
  const std::vector<std::pair<Ints, std::vector<Values>>> cases{
      {{1, 4, 2}, {{}, {}, {1}, {1, 3}}},
      {{-2, end, 1}, {{}, {0}, {1, 2}, {4, 5}}},
      {{-1, -end - 1, -2}, {{}, {0}, {2, 0}, {5, 3, 1}}},
      {{4, -4, -1}, {{}, {0}, {2, 1, 0}, {4, 3}}}};
  for (const auto& [bounds, expected] : cases) {
    Net net;
    net.output(net.add("Slice", {net.input("x", "n"), net.list({bounds[0]}), net.list({bounds[1]}),
                                 "", net.list({bounds[2]})}));
    Runner run(net);
    const Model general = compile(net.file().import(), "cpu");
    auto values = expected.begin();
    for (const std::int64_t n : {0, 1, 3, 6}) {
      const auto right = holds({std::ssize(*values)}, *values);
      EXPECT_THAT(run({counting({n})}), right) << bounds[0] << " of " << n;
      EXPECT_THAT(general({counting({n})}), ElementsAre(right)) << bounds[0] << " of " << n;
      ++values;
    }
  }
}

TEST(OnnxSizes, ABranchOnASizeIsTakenWhileImporting) {
  Net net;
  const std::string x = net.input("x", "n,m");
  Net squeezes;
  squeezes.output(squeezes.add("Squeeze", {x, squeezes.list({1})}));
  Net negates;
  negates.output(negates.add("Neg", {x}));
  const std::string is_column = net.add("Equal", {size_of(net, x, 1), net.list({1})});
  Runner run(net.output(
      net.add("If", {is_column}, {{"then_branch", &squeezes}, {"else_branch", &negates}})));
  EXPECT_THAT(run({counting({2, 1})}), holds({2}, {0, 1}));
  EXPECT_THAT(run({counting({1, 2})}), holds({1, 2}, {0, -1}));
  EXPECT_THAT(run({counting({1, 3})}), holds({1, 3}, {0, -1, -2}));
  EXPECT_EQ(run.plans(), 2);
}

TEST(OnnxSizes, ConcurrentRunsShareTheirPlans) {
  Net net;
  net.output(net.add("Tile", {net.input("x", "n"), net.input("times", "1", i64)}));
  const OnnxModel model(net.file(), "cpu");
  std::vector<std::jthread> threads;
  for (std::int64_t n = 1; n <= 4; ++n) {
    threads.emplace_back([&, n] {
      for (std::int64_t round = 0; round < 20; ++round) {
        const std::int64_t times = 1 + round % 2;
        EXPECT_THAT(
            model({counting({n}), ints({1}, {static_cast<double>(times)})}),
            ElementsAre(holds({n * times}, tabulate(n * times, [&](auto i) { return i % n; }))));
      }
    });
  }
}

using SymbolicSizes = OnTarget;

TEST_P(SymbolicSizes, PassThroughPaddingAndAConvolution) {
  Net net;
  const std::string padded =
      net.add("Pad", {net.input("x", "1,1,t"), net.list({0, 0, 2, 0, 0, 0})});
  net.output(net.add("Conv", {padded, net.constant(floats({1, 1, 3}, {1, 1, 1}))}));
  net.output(net.add("MaxPool", {padded}, {{"kernel_shape", Ints{3}}}));
  const OnnxModel model(net.file(), target, {.emulate = true});
  EXPECT_THAT(model({floats({1, 1, 3}, {1, 2, 3})}),
              ElementsAre(holds({1, 1, 3}, {1, 3, 6}), holds({1, 1, 3}, {1, 2, 3})));
  EXPECT_THAT(model({floats({1, 1, 1}, {-4})}),
              ElementsAre(holds({1, 1, 1}, {-4}), holds({1, 1, 1}, {0})));
}

TEST_P(SymbolicSizes, PassThroughReflectionAndResizing) {
  Net net;
  const std::string ones = net.constant(floats({1, 1, 3, 3}, Values(9, 1)));
  std::string y = net.add("Pad", {net.input("x", "n,1,h,w"), net.list({0, 0, 1, 1, 0, 0, 1, 1})},
                          {{"mode", "reflect"}});
  y = net.add("Resize", {net.add("Conv", {y, ones}), "", net.constant(floats({4}, {1, 1, 2, 2}))});
  const OnnxModel model(net.output(net.add("Conv", {y, ones})).file(), target, {.emulate = true});
  EXPECT_THAT(model({counting({1, 1, 2, 2})}),
              ElementsAre(holds({1, 1, 2, 2}, {135, 126, 117, 108})));
  EXPECT_THAT(model({floats({2, 1, 3, 4}, Values(24, 1))}),
              ElementsAre(holds({2, 1, 4, 6}, Values(48, 81))));
}

TEST_P(SymbolicSizes, ACountOfOneBroadcasts) {
  Net net;
  const std::string found = net.add("NonZero", {net.input("x", "n")});
  net.output(net.add("Add", {found, net.list({10, 20, 30})}));
  net.output(net.add("Sub", {found, net.add("NonZero", {net.input("y", "m")})}));
  const OnnxModel model(net.file(), target, {.emulate = true});
  const Array one = floats({3}, {0, 0, 5});
  const Array three = floats({4}, {1, 1, 0, 1});
  EXPECT_THAT(model({one, three}),
              ElementsAre(holds({1, 3}, {12, 22, 32}), holds({1, 3}, {2, 1, -1})));
  EXPECT_THAT(model({three, one}),
              ElementsAre(holds({1, 3}, {10, 21, 33}), holds({1, 3}, {-2, -1, 1})));
  EXPECT_THAT([&] { model({floats({2}, {1, 1}), one}); }, refuses("(Add)", "do not broadcast"));
}

TEST(OnnxSizes, KernelsAssumeThatBroadcastFormulasAreEqual) {
  // Checks of the indices would make a kernel slow, and very slow to compile.
  Net net;
  const std::string padded = net.add("Pad", {net.input("x", "n"), net.list({2, 2})});
  net.output(net.add("Mul", {net.input("y", "m"), padded}));
  for (const auto& kernel : graph::operators(net.file().import(), "cpu")) {
    EXPECT_THAT(emit(kernel.op, "cpu", Format::ir), testing::Not(testing::HasSubstr("error[")));
  }
  EXPECT_THAT(Runner(net)({floats({1}, {3}), counting({5})}), holds({5}, {0, 0, 6, 0, 0}));
}

WARPFOLD_ON_TARGETS(SymbolicSizes, true);

using MessagePassing = OnTarget;

TEST_P(MessagePassing, TakesAnyNumbersOfNodesAndEdges) {
  // Each node adds up `x(source) * weights` over its edges, less self-loops.
  Net net;
  const std::string x = net.input("x", "nodes,2");
  const Names ends{net.input("source", "edges", i64), net.input("target", "edges", i64)};
  const std::string kept = net.add(
      "Squeeze", {net.add("NonZero", {net.add("Not", {net.add("Equal", ends)})}), net.list({0})});
  const std::string sources = net.add("Gather", {x, net.add("Gather", {ends[0], kept})});
  const std::string sent = net.add("MatMul", {sources, net.constant(floats({2, 2}, {1, 2, 0, 1}))});
  const std::string slots =
      net.add("Unsqueeze", {net.add("Gather", {ends[1], kept}), net.list({1})});
  net.output(net.add("ScatterElements",
                     {net.add("ConstantOfShape", {net.add("Shape", {x})}),
                      net.add("Expand", {slots, net.add("Shape", {sent})}), sent},
                     {{"reduction", "add"}}));
  const OnnxModel model(net.file(), target, {.emulate = true});

  std::set<const void*> plans;
  for (const auto& [nodes, edges] : {std::pair{5, 23}, {1, 2}, {3, 0}, {0, 0}, {40, 70}}) {
    const Array from = array({edges}, i64, [&](auto e) { return e * 7 % nodes; });
    const Array to = array({edges}, i64, [&](auto e) { return e * e % nodes; });
    Values expected(std::size_t{2} * nodes);
    for (int e = 0; e < edges; ++e) {
      const std::int64_t a = from.data<std::int64_t>()[e];
      const std::int64_t b = to.data<std::int64_t>()[e];
      if (a == b) continue;
      expected[2 * b] += static_cast<double>(2 * a);
      expected[2 * b + 1] += static_cast<double>(6 * a + 1);
    }
    const std::vector inputs{counting({nodes, 2}), from, to};
    EXPECT_THAT(model(inputs), ElementsAre(holds({nodes, 2}, expected)));
    plans.insert(&model.plan_for(inputs).network());
  }
  EXPECT_EQ(plans.size(), 1);
}

WARPFOLD_ON_TARGETS(MessagePassing, true);

}  // namespace
}  // namespace warpfold::test
