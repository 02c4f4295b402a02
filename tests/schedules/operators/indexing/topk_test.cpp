// Top-k, against a sort.
#include <warpfold/error.h>
#include <warpfold/ops/indexing.h>

#include <cmath>
#include <numeric>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// With many ties.
double noise(std::int64_t i) { return static_cast<double>((i * i * 13 + i * 7919) % 251 - 125); }

class TopK : public OnTarget {
 protected:
  // `x` has one dimension or two.
  CheckReport sorts(const Operator& op, const Array& x, const ops::TopKOptions& options,
                    bool assemble = false) const {
    const bool columns = options.axis == 0 && x.shape().size() == 2;
    const std::int64_t length = columns ? x.shape()[0] : x.shape().back();
    const std::int64_t rows = x.size() / length;
    const Values data = x.values();
    Values values(rows * options.k);
    Values indices(values.size());
    for (std::int64_t row = 0; row < rows; ++row) {
      const auto at = [&](std::int64_t i) {
        return data[columns ? i * rows + row : row * length + i];
      };
      std::vector<std::int64_t> order(length);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, [&](std::int64_t i, std::int64_t j) {
        if (at(i) == at(j) || (std::isnan(at(i)) && std::isnan(at(j)))) return i < j;
        if (std::isnan(at(i)) || std::isnan(at(j))) return std::isnan(at(i)) == options.largest;
        return options.largest ? at(i) > at(j) : at(i) < at(j);
      });
      for (std::int64_t rank = 0; rank < options.k; ++rank) {
        const std::int64_t place = columns ? rank * rows + row : row * options.k + rank;
        values[place] = at(order[rank]);
        indices[place] = static_cast<double>(order[rank]);
      }
    }
    CheckReport report = checked(op, {x}, {.assemble = assemble, .compare = x.size() < 500});
    EXPECT_THAT(report.outputs.at(0).values(), same_values(values));
    EXPECT_EQ(report.outputs.at(1).values(), indices);
    return report;
  }

  CheckReport sorts(const Array& x, const ops::TopKOptions& options, bool assemble = false) const {
    SCOPED_TRACE(testing::Message()
                 << x.type().name() << " of " << x.size() << ", k " << options.k);
    const Shape shape(x.shape().begin(), x.shape().end());
    return sorts(ops::topk(shape, x.type(), options, target), x, options, assemble);
  }
};

TEST_P(TopK, TakesNanAsTheLargestAndBreaksTiesByPosition) {
  const Array x = Array::from_values({9}, f32, Values{-0.0, inf, nan, 0.0, -inf, -nan, 2, -0.0, 2});
  EXPECT_EQ(sorts(x, {.k = 9}).outputs[1].values(), (Values{2, 5, 1, 6, 8, 0, 3, 7, 4}));
  EXPECT_EQ(sorts(x, {.k = 8, .largest = false}).outputs[1].values(),
            (Values{4, 0, 3, 7, 6, 8, 1, 2}));
}

TEST_P(TopK, SelectsAlongEitherAxis) {
  sorts(array({5, 203}, f32, noise), {.k = 7});
  sorts(array({3, 1000}, f32, noise), {.k = 1});
  sorts(array({150, 19}, f32, noise), {.k = 3, .axis = 0, .largest = false});
}

TEST_P(TopK, FindsWinnersThatShareAGroup) {
  const Operator op = ops::topk({1100}, i32, {.k = 6}, target);
  for (const int period : {1, 8, 48, 88, 192}) {
    sorts(op, array({1100}, i32, [&](auto i) { return i % period == 0 ? -0x1p31 + 1 : -0x1p31; }),
          {.k = 6});
  }
  sorts(op, array({1100}, i32, std::identity()), {.k = 6});
}

TEST_P(TopK, TakesAnyK) {
  sorts(array({601}, f32, noise), {.k = 601});
  if (is_full_run()) sorts(array({2, 5000}, f32, noise), {.k = 200});
  EXPECT_EQ(checked(ops::topk({2, 5}, f32, {.k = 0}, target)).outputs[0].size(), 0);
}

TEST_P(TopK, OrdersEveryType) {
  std::vector<DType> types{f16, u32, i64};
  if (is_full_run()) types.insert(types.end(), {bf16, f64, i8, u8, u64, boolean});
  for (const DType type : types) {
    const auto value = [&](std::int64_t i) {
      return type == u32                           ? (noise(i) + 125) * 0x1p24
             : type.is_float() || type.is_signed() ? noise(i)
                                                   : std::abs(noise(i));
    };
    sorts(array({2, 21}, type, value), {.k = 4, .largest = type != i64});
  }
}

TEST_P(TopK, TakesARunTimeLength) {
  const Operator op = ops::topk({Var("rows"), Var("length")}, f32, {.k = 3}, target);
  for (const int length : {3, 300}) sorts(op, array({2, length}, f32, noise), {.k = 3});
  EXPECT_THAT([&] { checked(op, {array({2, 2}, f32, noise)}); },
              ThrowsMessage<InputError>(HasSubstr("length")));
}

TEST_P(TopK, IsPartOfALargerGraph) {
  const Tensor x = placeholder("x", {2, is_full_run() ? Expr(Var("length")) : 77}, f32);
  const Tensor negated = compute("negated", x.shape(), [&](Var i, Var j) { return -x(i, j); });
  const ops::TopK best = ops::topk(negated, {.k = 2});
  const Tensor values = compute("values", {2, 2}, [&](Var i, Var j) { return -best.values(i, j); });
  sorts(auto_schedule({x, values, best.indices}, target), array({2, 77}, f32, noise),
        {.k = 2, .largest = false});
}

TEST_P(TopK, GatesExpertsInOneKernel) {
  const Array logits = array({3, 70}, f32, [](std::int64_t i) {
    return i % 70 == 9                   ? std::log(6) + 90
           : i % 70 == 4 || i % 70 == 66 ? 90
           : i == 140                    ? nan
                                         : -inf;
  });
  const CheckReport report =
      checked(ops::gate_experts({Var("tokens"), 70}, f32, 3, target), {logits});
  EXPECT_EQ(report.kernels, 1);
  EXPECT_THAT(report.outputs[0].values(),
              testing::Pointwise(testing::NanSensitiveDoubleNear(1e-5),
                                 Values{0.75, 0.125, 0.125, 0.75, 0.125, 0.125, nan, nan, nan}));
  EXPECT_EQ(report.outputs[1].values(), (Values{9, 4, 66, 9, 4, 66, 0, 9, 4}));
}

WARPFOLD_ON_TARGETS(TopK, true);

class TopKInEmulator : public TopK {};

TEST_P(TopKInEmulator, IsOneKernelThatReadsARowOnce) {
  std::vector<std::array<int, 3>> cases{{9, 64, 8}, {2, 1000, 10}, {1, 8200, 16}};
  if (is_full_run()) cases.insert(cases.end(), {{1, 4096, 64}, {1, 131072, 50}});
  for (const auto [rows, length, k] : cases) {
    const Operator op = ops::topk({rows, length}, f32, {.k = k}, target);
    const CheckReport report =
        checked(op, {array({rows, length}, f32, noise)}, {.emulate = true, .compare = false});
    EXPECT_EQ(report.kernels, 1);
    EXPECT_EQ(report.spill_bytes.value_or(0), 0);
    EXPECT_LE(report.counters->global_read_bytes + report.counters->global_written_bytes,
              1.05 * rows * (length * 4 + k * 12));
  }
}

WARPFOLD_ON_TARGETS(TopKInEmulator, false);

TEST(TopKArguments, AreChecked) {
  for (const int k : {-1, 6}) {
    EXPECT_THAT([&] { ops::topk({2, 5}, f32, {.k = k}, "cpu"); },
                ThrowsMessage<InputError>(HasSubstr("Give a k from 0")));
  }
}

}  // namespace
}  // namespace warpfold::test
