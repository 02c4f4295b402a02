// Compiled kernels on views that are misaligned, oddly strided or far apart.
#include <sys/mman.h>
#include <warpfold/ops/reductions.h>

#include "tests/schedules/operators/views/fixture.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;

constexpr std::int64_t gibibyte = std::int64_t{1} << 30;

/// Zeros that take no memory until they are written.
Array lazy_bytes(std::int64_t count) {
  void* const pages = mmap(nullptr, count, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw Error("cannot map the test's memory");
  return Array::view(std::shared_ptr<void>(pages, [count](void* p) { munmap(p, count); }), {count},
                     u8);
}

class Strides : public OnViews {
 protected:
  Values first_output(const Operator& op, const std::vector<Argument>& arguments) const {
    const CheckReport report = check(op, target, arguments, {.assemble = false});
    EXPECT_TRUE(report.ok) << report.to_string();
    return report.outputs.at(0).values();
  }

  DLTensor described(std::span<std::int64_t> shape, std::int64_t* strides,
                     std::uint64_t offset = 0) const {
    return {b.data(), {kDLCPU, 0}, static_cast<int>(shape.size()), {kDLFloat, 32, 1}, shape.data(),
            strides,  offset};
  }

  const Array b = counting({16});
};
WARPFOLD_ON_TARGETS(Strides, true);

TEST_P(Strides, VectorsAreNeverMisaligned) {
  const Tensor x = placeholder("x", {9}, f32);
  const Tensor y = compute("y", {9}, [&](Var i) { return 2 * x(i); });
  const Schedule s({y});
  const auto [thread, lane] = s[y].split(s[y].axis(0), 4);
  spread(s[y].vectorize(lane), thread, thread_x);
  const Array out({10}, f32);
  EXPECT_EQ(first_output({s, {x, y}}, {b.slice(0, 1, 10), out.slice(0, 0, 9)}),
            tabulate(9, [](auto i) { return 2 * i + 2; }));
  EXPECT_EQ(first_output({s, {x, y}}, {b.slice(0, 0, 9), out.slice(0, 1, 10)}),
            tabulate(9, [](auto i) { return 2 * i; }));

  const Var k = reduce_axis("k", 5);
  const Tensor rows = placeholder("rows", {2, 5}, f32);
  const Tensor sums = compute("sums", {2}, [&](Var i) { return reduce_sum(rows(i, k), k); });
  const Schedule by_row({sums});
  spread(by_row[sums].vectorize(by_row[sums].split(k, 4)[1]), by_row[sums].axis(0), thread_x);
  EXPECT_THAT(first_output({by_row, {rows, sums}}, {Array::view(b.data(), {2, 5}, f32)}),
              ElementsAre(10, 35));
}

TEST_P(Strides, EveryOtherElementOfAnyTypeInVectorsOfAnyWidth) {
  for (const auto& [type, lanes] : {std::pair(f16, 8), {boolean, 5}, {i64, 2}}) {
    const Tensor x = placeholder("x", {41}, type);
    const Tensor y = compute("y", {21}, [&](Var i) { return x(2 * i); });
    const Schedule s({y});
    s[y].vectorize(s[y].split(s[y].axis(0), lanes)[1]);
    const Array values = array({41}, type, [](std::int64_t i) { return i % 3; });
    EXPECT_EQ(run(s, {x, y}, {values}), values.slice(0, 0, 41, 2).values());
  }
}

TEST_P(Strides, ByteOffsetsCount) {
  Sizes shape{4};
  EXPECT_THAT(first_output(ops::sum({4}, f32, {0}, target), {described(shape, nullptr, 12)}),
              ElementsAre(18));
}

TEST_P(Strides, AnAxisOfOneElementMayHaveAny) {
  Sizes shape{1, 5};
  Sizes ones{1, 1};
  Sizes odd{999, 1};
  const Operator sum = ops::sum({1, 5}, f32, {0, 1}, target);
  for (std::int64_t* strides : {ones.data(), odd.data(), static_cast<std::int64_t*>(nullptr)}) {
    EXPECT_THAT(first_output(sum, {described(shape, strides)}), ElementsAre(10));
  }
}

TEST_P(Strides, AScanFollowsANegativeOne) {
  Sizes shape{2, 3};
  Sizes strides{3, -1};
  EXPECT_THAT(
      first_output(ops::cumsum({2, 3}, f32, 1, target), {described(shape, strides.data(), 8)}),
      ElementsAre(2, 3, 3, 5, 9, 12));
}

TEST_P(Strides, OffsetsPassTwoToThe31) {
  const Array memory = lazy_bytes(4 * gibibyte + 8);
  const auto rows_from = [&](std::int64_t first) {
    return Array::view(memory.data<char>() + first, {3, 4}, u8, {}, {2 * gibibyte, 1});
  };
  traverse({rows_from(0), {counting({3, 1}, u8)}, [](Expr row) { return row + 1; }});
  EXPECT_EQ(memory.data<char>()[4 * gibibyte + 3], 3);

  const Array sums({3}, i32);
  traverse({sums, {rows_from(0).reverse(0)}, same, {std::plus(), {1}}});
  EXPECT_THAT(sums.values(), ElementsAre(12, 8, 4));

  if (target.is_gpu() && !is_full_run()) return;
  const Array columns({4, 3}, u8);
  traverse({columns, {rows_from(0).permute({1, 0})}, same});
  traverse({rows_from(4).reverse(0), {columns.permute({1, 0})}, same});
  EXPECT_THAT(memory.slice(0, 4, memory.size(), 2 * gibibyte).values(), ElementsAre(3, 2, 1));
}

TEST(LongViews, ABroadcastPassesTwoToThe31Elements) {
  const Array total({}, i64);
  map_reduce_into(total, {filled({}, 1, i8).broadcast({2 * gibibyte + 5})}, same, {std::plus()},
                  {.threads = 1});
  EXPECT_THAT(total.values(), ElementsAre(2147483653));
}

}  // namespace
}  // namespace warpfold::test
