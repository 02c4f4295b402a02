// The primitives and the lowering that products lean on, in schedules of their own.

#include "tests/schedules/operators/products/products.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::Not;

// Sums of rows, whose loops each test arranges.
struct RowSums {
  RowSums(const Expr& rows, const Expr& columns)
      : x(placeholder("x", {rows, columns}, i32)),
        k(reduce_axis("k", columns)),
        y(compute("y", {rows}, [&](Var i) { return reduce_sum(x(i, k), k); })),
        s({y}) {}

  Tensor x;
  Var k;
  Tensor y;
  Schedule s;
};

class ProductPrimitives : public OnTarget {
 protected:
  CheckReport summed(const RowSums& sums, std::int64_t rows, std::int64_t columns) const {
    const Array x = array({rows, columns}, i32, [](auto i) { return i; });
    CheckReport report = checked({sums.s, {sums.x, sums.y}}, {x});
    EXPECT_EQ(report.outputs.at(0).values(), tabulate(rows, [&](auto i) {
                return columns * (2 * i * columns + columns - 1) / 2;
              }));
    return report;
  }
};

TEST_P(ProductPrimitives, ClampedRowsNeedNoGuardOnTheirReads) {
  const RowSums sums(Var("rows"), 5);
  Stage y = sums.s[sums.y];
  const auto [group, row] = y.split(y.axis(0), 4);
  spread(y.reorder({group, sums.k, row}).unroll(row), group, block_x);
  EXPECT_THAT(sums.s.to_string(), testing::ContainsRegex("x\\[[^]]* if "));
  y.clamp(y.axis(0));
  EXPECT_THAT(sums.s.to_string(), Not(testing::ContainsRegex("x\\[[^]]* if ")));
  for (const int rows : {0, 1, 7}) summed(sums, rows, 5);
}

TEST_P(ProductPrimitives, BlockedSumsStayInRegistersAndLoopsStopAtTheEnd) {
  const RowSums sums(Var("rows"), Var("columns"));
  Stage y = sums.s[sums.y];
  const auto [block, group, row] = y.split(y.axis(0), 8, 2);
  const auto [ko, ki] = y.split(sums.k, 4);
  spread(y.reorder({block, ko, group, ki, row}).unroll(row), block, block_x);
  EXPECT_THAT(sums.s.to_string(), HasSubstr("local y_tile: i32[2]"));
  EXPECT_THAT(sums.s.to_string(), HasSubstr("in 0..min(8, "));
  EXPECT_THAT(sums.s.to_string(), HasSubstr("in 0..min(4, "));
  summed(sums, 19, 10);
}

TEST_P(ProductPrimitives, DoubleBufferHalvesTheBarriers) {
  const auto barriers = [&](bool doubled, std::int64_t columns) {
    RowSums sums(8, Var("columns"));
    Stage y = sums.s[sums.y];
    const auto [ko, ki] = y.split(sums.k, 8);
    spread(y, y.axis(0), thread_x);
    Stage tile = sums.s[sums.s.cache_read(sums.x, shared)].compute_at(y, ko);
    spread(tile.unroll(tile.axis(0)), tile.axis(1), thread_x);
    if (doubled) tile.double_buffer();
    return summed(sums, 8, columns).counters.value_or(Counters{}).barriers;
  };
  for (const int columns : {0, 3}) barriers(true, columns);
  const std::int64_t plain = barriers(false, 83);
  EXPECT_LE(barriers(true, 83), plain / 2 + 2);
}

TEST(Products, PrefetchAtALoopIsIssuedOnceAnIteration) {
  const RowSums sums(4, 64);
  Stage y = sums.s[sums.y];
  const auto [line, element] = y.split(sums.k, 16);
  y.prefetch(sums.x(y.axis(0) + 1, sums.k), line);
  EXPECT_THAT(sums.s.to_string(),
              testing::ContainsRegex("prefetch x\\[[^]]*\\]\n *for k_1 in 0..16"));
}

TEST(Products, MisuseIsRefusedWithARemedy) {
  const auto says = [](const std::string& text) {
    return testing::ThrowsMessage<ScheduleError>(HasSubstr(text));
  };
  RowSums sums(4, 64);
  Stage y = sums.s[sums.y];
  EXPECT_THAT([&] { y.clamp(sums.k); }, says("not one of the definition's own axes"));

  const Tensor first = sums.s.cache_read(sums.x, local);
  Stage second = sums.s[sums.s.cache_read(first, local)].double_buffer();
  EXPECT_THAT([&] { sums.s.to_string(); }, says("Compute it at a serial or unrolled loop"));
  second.compute_at(y, y.axis(0));
  sums.s[first].compute_at(y, y.axis(0));
  EXPECT_THAT([&] { sums.s.to_string(); }, says("Use a cache_read of an input"));
}

WARPFOLD_ON_FEW_TARGETS(ProductPrimitives);

}  // namespace
}  // namespace warpfold::test
