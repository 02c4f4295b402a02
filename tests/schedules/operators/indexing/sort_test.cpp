// Sorting along an axis, beside the standard library's sort.
#include <warpfold/error.h>
#include <warpfold/ops/indexing.h>

#include <cmath>
#include <numeric>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

// With many ties and, if the type has them, special values.
Array shuffled(const std::vector<std::int64_t>& shape, DType type) {
  const std::array special{nan, -0.0, inf, 0.0, -inf, -nan};
  return array(shape, type, [&](std::int64_t i) {
    const std::int64_t hash = (i * i * 31 + i * 7919) % 1021;
    return type.is_float() && hash < 24 ? special[hash % 6] : static_cast<double>(hash % 251 - 125);
  });
}

class Sort : public OnTarget {
 protected:
  CheckReport expect_sorted(const Operator& op, const Array& x, int axis, bool descending) const {
    // The comparison below is stricter than the reference's, and much faster.
    CheckReport report = checked(op, {x}, {.assemble = false, .compare = false});
    const Values given = x.values();
    const std::int64_t length = x.shape()[axis];
    const std::int64_t stride = x.strides()[axis];
    Values values(given.size());
    Values positions(given.size());
    for (std::int64_t start = 0; start < x.size(); ++start) {
      if (start / stride % length != 0) continue;
      std::vector<std::int64_t> order(length);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, [&](std::int64_t i, std::int64_t j) {
        const double a = given[start + (descending ? j : i) * stride];
        const double b = given[start + (descending ? i : j) * stride];
        if (a == b || (std::isnan(a) && std::isnan(b))) return i < j;
        return a < b || std::isnan(b);
      });
      for (std::int64_t i = 0; i < length; ++i) {
        values[start + i * stride] = given[start + order[i] * stride];
        positions[start + i * stride] = static_cast<double>(order[i]);
      }
    }
    EXPECT_EQ(report.outputs.back().values(), positions) << length;
    if (report.outputs.size() > 1) EXPECT_THAT(report.outputs[0].values(), same_values(values));
    return report;
  }
};

TEST_P(Sort, OrdersShortRowsInOneKernel) {
  const Operator up = ops::sort({3, 37}, f32, {}, target);
  EXPECT_EQ(expect_sorted(up, shuffled({3, 37}, f32), 1, false).kernels, 1);
  const Operator down = ops::sort({70, 3}, f16, {.axis = 0, .descending = true}, target);
  EXPECT_EQ(expect_sorted(down, shuffled({70, 3}, f16), 0, true).kernels, 1);
}

TEST_P(Sort, MergesRunsOfALongerRow) {
  const Operator op = ops::argsort({1100}, f32, {.descending = true}, target);
  expect_sorted(op, shuffled({1100}, f32), 0, true);
}

TEST_P(Sort, KeepsTheExtremesOfIntegers) {
  const Array x = Array::from_values({5}, i32, {0x1p31 - 1, -0x1p31, 0, -0x1p31, 0x1p31 - 1});
  expect_sorted(ops::sort({5}, i32, {}, target), x, 0, false);
}

TEST_P(Sort, TakesAnyLength) {
  if (!is_full_run()) return;
  const Operator op = ops::sort({2, Var("length")}, f32, {}, target);
  for (const int length : {0, 1, 16, 17, 256, 257, 1024, 1025, 2049, 4097})
    expect_sorted(op, shuffled({2, length}, f32), 1, false);
}

TEST_P(Sort, TakesEveryRealType) {
  if (!is_full_run()) return;
  for (const DType type : {boolean, i8, i32, i64, f8e5m2, bf16, f64}) {
    for (const bool descending : {false, true}) {
      const Operator op = ops::sort({2, 700}, type, {.descending = descending}, target);
      expect_sorted(op, shuffled({2, 700}, type), 1, descending);
    }
  }
}

WARPFOLD_ON_TARGETS(Sort, true);

TEST(SortDefinition, RefusesComplexNumbersAndAMissingAxis) {
  EXPECT_THROW(ops::sort({4}, c64, {}, "cpu"), InputError);
  EXPECT_THROW(ops::argsort({4}, f32, {.axis = 1}, "cpu"), InputError);
}

}  // namespace
}  // namespace warpfold::test
