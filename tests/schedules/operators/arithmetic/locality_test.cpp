// One NaN, infinity or outlier changes no output whose definition does not read it.
#include <warpfold/ops.h>
#include <warpfold/ops/named.h>

#include <set>

#include "tensor/definition.h"
#include "tests/schedules/operators/arithmetic/calls.h"

namespace warpfold::test {
namespace {

// Whether the output at `to` reads the input at `from`.
using Reads = std::function<bool(const Sizes& from, const Sizes& to)>;

struct Case {
  std::string name;
  std::vector<Shape> shapes;
  std::vector<std::string> settings;
  Reads reads;
  int input = 0;
};

// For an output that keeps the axis, or lacks it.
Reads same_row(int axis) {
  return [=](Sizes from, Sizes to) {
    if (to.size() == from.size()) to.erase(to.begin() + axis);
    from.erase(from.begin() + axis);
    return from == to;
  };
}

// For images as [batch, channels, rows, columns], with `channels` and `filters` in each group.
Reads under_window(int taps, int stride, int pad, int channels, int filters, int dilation = 1) {
  return [=](const Sizes& from, const Sizes& to) {
    const auto covers = [&](int d) {
      const std::int64_t offset = from[d] + pad - to[d] * stride;
      return offset >= 0 && offset % dilation == 0 && offset / dilation < taps;
    };
    return from[0] == to[0] && from[1] / channels == to[1] / filters && covers(2) && covers(3);
  };
}

void add_rows(std::vector<Case>& all, int axis) {
  const Shape shape{7, 37};
  const std::vector<std::string> along{"axis=" + std::to_string(axis)};
  for (const char* name : {"softmax",
                           "log_softmax",
                           "logsumexp",
                           "sum",
                           "prod",
                           "mean",
                           "var",
                           "max",
                           "min",
                           "any",
                           "all",
                           "argmax",
                           "argmin",
                           "topk",
                           "sort",
                           "argsort",
                           "layer_norm",
                           "rms_norm",
                           "add_rms_norm",
                           "l2_normalize",
                           "cross_entropy",
                           "softmax_backward",
                           "log_softmax_backward",
                           "layer_norm_backward",
                           "rms_norm_backward",
                           "cross_entropy_backward"}) {
    all.push_back({name, {shape}, along, same_row(axis)});
  }
  const Reads later = [=](const Sizes& from, const Sizes& to) {
    return same_row(axis)(from, to) && from[axis] <= to[axis];
  };
  all.push_back({"cumsum", {shape}, along, later});
  for (const int input : {0, 1}) all.push_back({"linear_recurrence", {shape}, along, later, input});
}

// Integer inputs count from 0 to 2 and start again.
void add_indexing(std::vector<Case>& all) {
  const Shape shape{3, 37};
  const auto in_place = [](const Sizes& from, const Sizes& to) { return from == to; };
  const auto by_id = [](const Sizes& from, const Sizes& to) {
    return to == Sizes{from[0], from[1] % 3};
  };
  all.insert(all.end(), {{"gather", {shape, {3}}, {"axis=0"}, in_place},
                         {"scatter", {shape, {3}}, {"axis=0"}, in_place, 2},
                         {"segment_reduce", {shape, {3}}, {"axis=0"}, in_place},
                         {"segment_reduce_by_ids", {shape}, {"segments=3"}, by_id},
                         {"gate_experts", {shape}, {"k=2"}, same_row(1)},
                         {"masked_softmax",
                          {shape},
                          {},
                          [](const Sizes& from, const Sizes& to) {
                            return from[0] == to[0] && std::max(from[1], to[1]) < from[0];
                          }},
                         {"transpose",
                          {shape},
                          {},
                          [](auto& from, auto& to) { return to == Sizes{from[1], from[0]}; }},
                         {"symmetrize", {{9, 9}}, {}, [](auto& from, auto& to) {
                            return std::ranges::is_permutation(from, to);
                          }}});
}

void add_products(std::vector<Case>& all) {
  for (const char* name : {"matmul", "tropical_matmul"}) {
    for (const int input : {0, 1}) {
      all.push_back({name, {{13, 21}, {21, 19}}, {}, same_row(1 - input), input});
    }
  }
  all.push_back({"tropical_matmul_backward", {{13, 21}, {21, 19}}, {}, same_row(1)});
  all.push_back({"int4_matvec", {{64}, {5, 8}}, {"group=32"}, same_row(1), 2});
}

void add_windows(std::vector<Case>& all) {
  const Shape image{2, 16, 13, 14};
  all.insert(
      all.end(),
      {{"conv2d", {image, {16, 16, 3, 3}}, {"pad=1"}, under_window(3, 1, 1, 16, 16)},
       {"conv2d", {image, {8, 16, 1, 1}}, {}, under_window(1, 1, 0, 16, 8)},
       {"conv2d",
        {{1, 3, 23, 22}, {16, 3, 7, 7}},
        {"stride=2", "pad=3"},
        under_window(7, 2, 3, 3, 16)},
       {"conv2d",
        {image, {6, 8, 3, 3}},
        {"groups=2", "dilation=2"},
        under_window(3, 1, 0, 8, 3, 2)},
       {"conv2d", {image, {16, 1, 3, 3}}, {"groups=16", "pad=1"}, under_window(3, 1, 1, 1, 1)},
       {"conv2d",
        {image, {5, 16, 3, 3}},
        {},
        [](const Sizes& from, const Sizes& to) { return from[0] == to[1]; },
        1},
       {"max_pool", {image}, {"size=3", "stride=2", "pad=1"}, under_window(3, 2, 1, 1, 1)},
       {"average_pool", {image}, {"size=3", "pad=1"}, under_window(3, 1, 1, 1, 1)},
       {"group_norm", {image}, {"groups=4"}, [](const Sizes& from, const Sizes& to) {
          return from[0] == to[0] && from[1] / 4 == to[1] / 4;
        }}});
}

// A mask's flat index counts the queries and keys, and hides every third.
void add_attention(std::vector<Case>& all) {
  constexpr std::int64_t keys = 70;
  for (const std::int64_t queries : {2, 67}) {
    for (const int input : {1, 2}) {
      const auto where = [=](bool (*sees)(std::int64_t, std::int64_t)) -> Reads {
        return [=](const Sizes& from, const Sizes& to) {
          return from[1] == to[1] && sees(to[2], from[2]) && (input == 1 || from[3] == to[3]);
        };
      };
      const Shape q{1, 2, queries, 4};
      const Shape k{1, 2, keys, 4};
      all.push_back(
          {"attention", {q, k}, {"causal=1"}, where([](auto i, auto j) { return j <= i; }), input});
      all.push_back({"attention",
                     {q, k, k, {queries, keys}},
                     {},
                     where([](auto i, auto j) { return (i * keys + j) % 3 != 0; }),
                     input});
    }
  }
}

void add_scans(std::vector<Case>& all) {
  const auto later_along = [](int axis) -> Reads {
    return [=](const Sizes& from, const Sizes& to) {
      return same_row(axis)(from, to) && from[axis] <= to[axis];
    };
  };
  const Shape mamba{2, 5, 9};
  all.push_back({"selective_scan", {mamba, mamba, {5, 2}}, {}, later_along(2)});
  all.push_back({"wkv6", {{2, 2, 9, 4}}, {}, later_along(2), 2});
  all.push_back({"rg_lru", {{2, 9, 5}}, {}, later_along(1)});
}

std::vector<Case> cases() {
  std::vector<Case> all;
  add_rows(all, 0);
  add_rows(all, 1);
  add_indexing(all);
  add_products(all);
  add_windows(all);
  add_attention(all);
  add_scans(all);
  return all;
}

TEST(LocalitySweep, HasEveryOperator) {
  std::set<std::string> swept;
  for (const Case& c : cases()) swept.insert(c.name);
  EXPECT_THAT(ops::names(), testing::UnorderedElementsAreArray(swept));
}

class Locality : public Calling {
 protected:
  // Returns how many changes it saw where they belong.
  static int expect_local(const Call& call, std::vector<Array> inputs, int input,
                          const Reads& reads) {
    const Array clean = inputs.at(input);
    const Array output = call(inputs)[0];
    const Values before = output.values();
    int changed = 0;
    const std::int64_t last = clean.size() - 1;
    for (const auto& [position, odd] : {std::pair(last * 2 / 3, nan),
                                        {last * 2 / 3, 1e6},
                                        {0, nan},
                                        {last, nan},
                                        {last * 3 / 7, inf},
                                        {last / 3, 0}}) {
      Values values = clean.values();
      values[position] = odd;
      inputs[input] = Array::from_values(clean.shape(), clean.type(), values);
      const Values after = call(inputs)[0].values();
      const Sizes from = index_at(position, clean.shape());
      int strays = 0;
      for (std::int64_t i = 0; i < output.size(); ++i) {
        if (after[i] == before[i]) continue;
        ++(reads(from, index_at(i, output.shape())) ? changed : strays);
      }
      EXPECT_EQ(strays, 0) << odd << " at " << testing::PrintToString(from);
    }
    return changed;
  }
};

TEST_P(Locality, InEveryOperator) {
  const bool takes_all = is_full_run();
  const std::size_t turn = std::hash<std::string>()(GetParam());
  const std::size_t step = takes_all ? 1 : target.is_gpu() ? 11 : 2;
  const std::vector<Case> all = cases();
  int changed = 0;
  for (std::size_t n = turn % step; n < all.size(); n += step) {
    const Case& c = all[n];
    SCOPED_TRACE(c.name + " " + testing::PrintToString(c.settings) + ", case " + std::to_string(n));
    const Operator op = ops::named(c.name, c.shapes, f32, c.settings, target);
    std::vector<Array> inputs;
    for (const Parameter& parameter : op.variants()[0].parameters) {
      const Tensor& x = parameter.tensor;
      if (!x.definition() || !x.definition()->is_input()) continue;
      Sizes shape;
      for (const Expr& size : x.shape()) shape.push_back(*size.constant());
      inputs.push_back(array(shape, x.type(), [&](std::int64_t i) {
        return x.type().is_float() ? noise(i + std::ssize(inputs)) : static_cast<double>(i % 3);
      }));
    }
    changed += expect_local(compiled(op), inputs, c.input, c.reads);
  }
  EXPECT_GT(changed, 0);
}

TEST_P(Locality, InATransposedConvolution) {
  for (const auto& [taps, stride, dilation] : {std::tuple(3, 2, 1), {2, 3, 1}, {3, 2, 3}}) {
    ModelBuilder model;
    const Tensor x = model.input("x", {1, 4, 5, 6}, f32);
    const Tensor weights = model.input("weights", {4, 3, taps, taps}, f32);
    const Window window{{stride, stride}, {dilation, dilation}, {1, 1}, {1, 1}};
    model.output("y", model.conv_transpose(x, weights, window, 2));
    const Call call = compiled(model);
    const std::vector inputs{array({1, 4, 5, 6}, f32, noise),
                             array({4, 3, taps, taps}, f32, noise)};
    const Reads forward = under_window(taps, stride, 1, 3, 2, dilation);
    int changed =
        expect_local(call, inputs, 0, [&](auto& pixel, auto& to) { return forward(to, pixel); });
    const auto lands = [step = stride, gap = dilation](std::int64_t tap, std::int64_t at,
                                                       int size) {
      const std::int64_t start = at + 1 - tap * gap;
      return start >= 0 && start % step == 0 && start / step < size;
    };
    changed += expect_local(call, inputs, 1, [&](const Sizes& w, const Sizes& to) {
      return to[1] == w[0] / 2 * 3 + w[1] && lands(w[2], to[2], 5) && lands(w[3], to[3], 6);
    });
    EXPECT_GT(changed, 0);
  }
}

TEST_P(Locality, AValueThatNoQuerySeesReachesNothing) {
  for (const auto& [queries, type] : {std::pair(1, f32), {9, f16}}) {
    const Operator op = ops::attention({1, 1, queries, 2}, {1, 1, 3, 2}, {1, 1, 3, 2}, type,
                                       {.mask = Shape{3}}, target);
    const Array y =
        compiled(op)({all_of({1, 1, queries, 2}, 0, type), all_of({1, 1, 3, 2}, 0, type),
                      Array::from_values({1, 1, 3, 2}, type, {1, 2, 3, 4, nan, nan}),
                      Array::from_values({3}, boolean, {1, 1, 0})})[0];
    EXPECT_EQ(y.values(), tabulate(y.size(), [](std::int64_t i) { return 2 + i % 2; }));
  }
}

TEST_P(Locality, AnOutlierTimesAQuantisedZeroIsNothing) {
  const Call call = compiled(ops::int4_matvec(1, 8, 8, f32, target));
  const Array x = array({8}, f32, [](std::int64_t i) { return i == 0 ? 1e9 : 1; });
  // The first weight is 0, and the others are -1.
  EXPECT_EQ(call({x, all_of({1, 1}, 0x77777778, i32), all_of({1, 1}, 1)})[0].values(), Values{-7});
}

WARPFOLD_ON_TARGETS(Locality, true);

}  // namespace
}  // namespace warpfold::test
