// What the compiler makes of a network: the right values, from few calls.
#include <random>

#include "tests/graph/nets.h"

namespace warpfold::test {
namespace {

// The passes hardly depend on the target, so each test runs on the CPU and on one GPU.
std::vector<std::string> two_targets() {
  std::vector<std::string> names = target_names();
  if (!is_full_run() && names.size() > 2) names = {names.front(), names.back()};
  return names;
}

class Fusion : public OnTarget {};
INSTANTIATE_TEST_SUITE_P(On, Fusion, testing::ValuesIn(two_targets()), test_name);

Tensor batch_norm(Net& net, const Tensor& x) {
  const Sizes channels{*x.shape()[1].constant()};
  const Tensor mean = net.weights(channels);
  const Tensor spread = net.weights(channels);
  const Tensor scale = net.weights(channels);
  const Tensor normal = compute("norm", x.shape(), [&](const Index& i) {
    return (x(i) - mean(i[1])) / sqrt(spread(i[1]) + 2) * scale(i[1]);
  });
  return add_along(normal, 1, net.weights(channels));
}

TEST_P(Fusion, AResidualBlockIsItsConvolutions) {
  const auto block = [](Net& net) {
    const Tensor x = relu(batch_norm(net, net.conv(net.input({2, 3, 6, 5}), 8)));
    const Tensor y = relu(add(batch_norm(net, net.conv(x, 8)), x));
    net.output(net.softmax(net.matmul(reshape(net.max_pool(y), {2, 48}), net.weights({48, 7})), 1));
  };
  EXPECT_EQ(checked_calls(block, target, {{noise({2, 3, 6, 5})}}),
            "conv conv max_pool fused matmul softmax");
}

TEST_P(Fusion, PlainDefinitionsCompileAsTheBuildersOperatorsDo) {
  const auto block = [](Net& net) {
    const Tensor x = relu(net.conv(net.input({2, 3, 6, 6}), 12));
    const Tensor y = relu(add(net.conv(relu(net.conv(x, 12, 1)), 12), x));
    net.output(net.matmul(reshape(net.max_pool(y), {2, 108}), net.weights({108, 21})));
  };
  const std::vector<Array> image{noise({2, 3, 6, 6})};
  const Model built = compile_for(Net(block, false).builder, target);
  const Model written = compile_for(Net(block, false, true).builder, target);
  const std::vector<Array> inputs = on_device(image, built);
  expect_close(written(inputs)[0], Net(block, true).evaluate(image)[0]);
  EXPECT_EQ(written.kernels(), built.kernels());
  EXPECT_EQ(written.memory(inputs).weight_bytes, built.memory(inputs).weight_bytes);
  EXPECT_EQ(written.memory(inputs).arena_bytes, built.memory(inputs).arena_bytes);
}

// The first sum must not overwrite x, which the second still reads.
TEST_P(Fusion, AResultOverwritesAResidualThatIsDead) {
  const auto blocks = [](Net& net) {
    const Tensor narrow = net.conv(net.input({2, 3, 7, 5}), 4, 1);
    const Tensor x = net.conv(narrow, 64, 1);
    const Tensor y = relu(add(net.conv(net.conv(x, 4, 1), 64), x));
    const Tensor z = relu(add(net.conv(net.conv(y, 4, 1), 64, 1), x));
    net.output(net.conv(relu(add(net.conv(net.conv(z, 4, 1), 64), z)), 2, 1));
  };
  checked_calls(blocks, target, {{noise({2, 3, 7, 5})}});

  const auto block = [](Net& net) {
    const Tensor x = net.conv(net.input({1, 3, 16, 16}), 64, 1);
    net.output(net.conv(relu(add(net.conv(net.conv(x, 4, 1), 64, 1), x)), 2, 1));
  };
  const Model model = compile_for(Net(block, false).builder, target);
  const std::size_t image_bytes = std::size_t{16} * 16 * 64 * f32.bytes();
  const std::size_t arena = model.memory(on_device({noise({1, 3, 16, 16})}, model)).arena_bytes;
  if (!target.is_gpu()) EXPECT_LT(arena, image_bytes * 5 / 4);
}

// A division is too costly for a prologue, unless fast math folds it into a factor.
TEST_P(Fusion, ConcatenationsCopyNothing) {
  const auto scaled = [](Net& net, const Tensor& x) {
    const Sizes channels{*x.shape()[1].constant()};
    const Tensor mean = net.weights(channels);
    const Tensor gain = net.weights(channels);
    const Tensor normal = compute("norm", x.shape(),
                                  [&](const Index& i) { return (x(i) - mean(i[1])) * gain(i[1]); });
    return add_along(normal, 1, net.weights(channels));
  };
  for (const bool fast : {false, true}) {
    const auto dense = [&](Net& net) {
      const auto norm = [&](const Tensor& x) { return fast ? batch_norm(net, x) : scaled(net, x); };
      std::vector<Tensor> parts{net.conv(net.input({Var("batch"), 3, 4, 4}), 8, 1)};
      parts.push_back(net.conv(relu(norm(parts[0])), 4, 1));
      parts.push_back(net.conv(relu(norm(concat(parts, 1))), 4, 1));
      net.output(net.max_pool(concat(parts, 1)));
    };
    EXPECT_EQ(checked_calls(dense, GetParam() + (fast ? ",math=fast" : ""),
                            {{noise({1, 3, 4, 4})}, {noise({3, 3, 4, 4})}}),
              "conv conv conv max_pool fused");
  }
}

TEST_P(Fusion, AnEpilogueCrossesAConcatenationAndAReshape) {
  const auto both = [](Net& net) {
    const Tensor x = net.input({6, 8});
    const Tensor joined =
        concat({net.matmul(x, net.weights({8, 4})), net.matmul(x, net.weights({8, 12}))}, 1);
    const Tensor y =
        net.matmul(relu(add_along(joined, 1, net.weights({16}))), net.weights({16, 10}));
    net.output(relu(add_along(reshape(y, {3, 2, 2, 5}), 2, net.weights({2}))));
  };
  EXPECT_EQ(checked_calls(both, target, {{noise({6, 8})}}), "matmul matmul matmul");
}

TEST_P(Fusion, AttentionTakesItsHeadsAsTheyLie) {
  const auto attention = [](Net& net) {
    const Var length("length");
    const Tensor x = net.input({2, length, 8});
    const auto heads = [&](const std::vector<int>& axes) {
      const Tensor y = add_along(net.matmul(x, net.weights({8, 8})), 2, net.weights({8}));
      return transpose(reshape(y, {2, length, 2, 4}), axes);
    };
    const Tensor scores = net.matmul(heads({0, 2, 1, 3}), heads({0, 2, 3, 1}));
    net.output(net.matmul(net.softmax(scores, 3), heads({0, 2, 1, 3})));
  };
  const std::string calls = checked_calls(
      attention, target, {{noise({2, 5, 8})}, {noise({2, 0, 8})}, {noise({2, 11, 8})}});
  EXPECT_EQ(calls, "matmul matmul matmul matmul");
}

TEST_P(Fusion, ReductionsTakeInTheViewsAroundThem) {
  const auto centred = [](Net& net) {
    const Tensor x = net.input({4, 6, 5});
    const Tensor rows = reshape(transpose(slice(x, 1, 1, 4), {2, 0, 1}), {5, 16});
    net.output(relu(sum_along(concat({rows, net.input({5, 3})}, 1), 1)));
  };
  EXPECT_EQ(checked_calls(centred, target, {{noise({4, 6, 5}), noise({5, 3})}}), "fused");
}

TEST_P(Fusion, WhatDependsOnConstantsRunsOnce) {
  const auto folded = [](Net& net) {
    const Tensor wide = relu(net.matmul(net.weights({200, 3}), net.weights({3, 200})));
    const Tensor sums = reshape(sum_along(wide, 0), {200});
    net.output(add_along(net.matmul(net.input({2, 200}), transpose(wide, {1, 0})), 1, sums));
  };
  EXPECT_EQ(checked_calls(folded, target, {{noise({2, 200})}}), "matmul");
}

TEST_P(Fusion, AnOutputMayBeAnInputAConstantOrAnotherOutput) {
  const auto outputs = [](Net& net) {
    const Tensor x = net.input({3, 4});
    const Tensor y = relu(x);
    for (const Tensor& value : {x, net.weights({2}), y, y, reshape(y, {12}), slice(y, 0, 1, 0)}) {
      net.output(value);
    }
  };
  checked_calls(outputs, target, {{noise({3, 4})}});
}

// Each step takes one or two of the latest tensors, which all have four axes.
void random_network(Net& net, int seed) {
  std::mt19937 random(seed);
  const auto below = [&](std::int64_t n) { return static_cast<int>(random() % n); };
  const auto size = [](const Tensor& x, int axis) { return *x.shape()[axis].constant(); };
  std::vector<Tensor> values{net.input({2, 8, 4, 4})};
  const auto pick = [&] {
    return values[values.size() - 1 - below(std::min<int>(values.size(), 3))];
  };
  const auto like = [&](const Tensor& x, int free_axis) {
    std::vector<Tensor> fits;
    std::ranges::copy_if(values, std::back_inserter(fits), [&](const Tensor& y) {
      return std::ranges::all_of(std::array{0, 1, 2, 3},
                                 [&](int d) { return d == free_axis || size(x, d) == size(y, d); });
    });
    return fits[below(std::ssize(fits))];
  };
  const auto step = [&](const Tensor& x) {
    const int axis = below(4);
    const std::int64_t length = size(x, axis);
    std::vector<int> order{0, 1, 2, 3};
    std::swap(order[axis], order[below(4)]);
    switch (below(13)) {
      case 0: return relu(x);
      case 1: return add(x, like(x, -1));
      case 2: return batch_norm(net, x);
      case 3: return net.conv(x, 4 + 4 * below(2), 1);
      case 4: return std::min(size(x, 2), size(x, 3)) > 1 ? net.max_pool(x) : x;
      case 5: return net.matmul(x, net.weights({size(x, 3), 4}));
      case 6: return net.matmul(x, transpose(like(x, 2), {0, 1, 3, 2}));
      case 7: return transpose(x, order);
      case 8: return reshape(x, transpose(x, order).shape());
      case 9:
        return below(2) == 0 ? slice(x, axis, length / 2, length - length / 2)
                             : slice(x, axis, 0, (length + 1) / 2, 2);
      case 10: return sum_along(x, axis);
      default: return length < 16 ? concat({like(x, axis), x}, axis) : x;
    }
  };
  while (values.size() < 12) values.push_back(step(pick()));
  net.output(values.back());
  net.output(pick());
}

TEST_P(Fusion, RandomNetworksMatchTheirDefinitions) {
  const char* wanted = std::getenv("WARPFOLD_RANDOM_NETWORKS");
  const int count = wanted != nullptr ? std::stoi(wanted)
                    : target.is_gpu() ? 1
                    : is_full_run()   ? 40
                                      : 8;
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE(seed);
    EXPECT_NO_THROW(checked_calls([&](Net& net) { random_network(net, seed); }, target,
                                  {{noise({2, 8, 4, 4})}}));
  }
}

}  // namespace
}  // namespace warpfold::test
