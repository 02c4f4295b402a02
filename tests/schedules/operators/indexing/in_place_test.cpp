// Scatters that overwrite the tensor that they start from.
#include <sys/mman.h>
#include <unistd.h>
#include <warpfold/compile.h>
#include <warpfold/error.h>
#include <warpfold/ops/indexing.h>

#include "tests/support/on_targets.h"
#include "tests/support/stray_index.h"

namespace warpfold::test {
namespace {

Array counting(const std::vector<std::int64_t>& shape, DType type, int period = 23) {
  return array(shape, type, [&](std::int64_t i) { return i % period - 5; });
}

// Scattered, with many repeats.
Array indices(const std::vector<std::int64_t>& shape, std::int64_t places) {
  return array(shape, i64, [&](std::int64_t i) { return (i * i * 31 + i * 7) % 37 * 5 % places; });
}

Array list(const Values& values) { return Array::from_values({std::ssize(values)}, i64, values); }

// The last pair that is present.
Reducer last_pair(DType type) {
  return {{cast(type, 0), cast(type, 0), false}, [](const Tuple& a, const Tuple& b) {
            return Tuple{select(b[2], b[0], a[0]), select(b[2], b[1], a[1]), a[2] || b[2]};
          }};
}

class SparseScatter : public OnTarget {
 protected:
  CheckReport counted(const Operator& op, const std::vector<Array>& inputs) const {
    return checked(op, inputs, {.emulate = true, .assemble = false});
  }

  // On a GPU: that it is one kernel, which moves at most `limit` bytes.
  void expect_traffic(const CheckReport& report, double limit) const {
    EXPECT_EQ(report.kernels, 1);
    if (!target.is_gpu()) return;
    const Counters& counters = report.counters.value();
    RecordProperty("bytes",
                   std::to_string(counters.global_read_bytes + counters.global_written_bytes));
    EXPECT_LE(counters.global_read_bytes + counters.global_written_bytes, limit);
  }

  // The output of a call that gives it memory of its own.
  Values apart(const Operator& op, const std::vector<Array>& inputs) const {
    std::vector<Array> arrays;
    for (const Array& input : inputs) arrays.push_back(input.to(device));
    arrays.push_back(
        array(inputs[0].shape(), inputs[0].type(), [](auto) { return 99; }).to(device));
    compile(op, target, where_it_can_run).run(std::vector<Argument>(arrays.begin(), arrays.end()));
    EXPECT_EQ(arrays[0].to({}).values(), inputs[0].values());
    return arrays.back().to({}).values();
  }
};

TEST_P(SparseScatter, AppendsToACacheWithoutTouchingTheRest) {
  const Operator op = ops::scatter({64, 1024}, {8}, f16, 0, Reducer::last(f16), target);
  const std::vector inputs{counting({64, 1024}, f16), list({9, 63, 0, 17, 18, 19, 40, 3}),
                           counting({8, 1024}, f16, 101)};
  const CheckReport report = counted(op, inputs);
  expect_traffic(report, 1.1 * 2 * 16384);
  EXPECT_EQ(apart(op, inputs), report.outputs[0].values());
}

TEST_P(SparseScatter, RotatesAndAppendsInOneKernel) {
  const Var tokens("tokens");
  const Var slots("slots");
  const Tensor k = placeholder("k", {tokens, 8, 128}, f16);
  const Tensor v = placeholder("v", {tokens, 8, 128}, f16);
  const Tensor position = placeholder("position", {tokens}, i32);
  const Tensor slot = placeholder("slot", {tokens}, i64);
  const Tensor keys = placeholder("keys", {slots, 8, 128}, f16);
  const Tensor values = placeholder("values", {slots, 8, 128}, f16);
  const auto angle = [&](const Expr& t, const Expr& d) {
    return cast(f32, position(t)) * pow(10000.0F, cast(f32, d % 64) / -64);
  };
  const Tensor cosine =
      compute("cosine", {tokens, 128}, [&](Var t, Var d) { return cos(angle(t, d)); });
  const Tensor rotated = compute("rotated", k.shape(), [&](Var t, Var h, Var d) {
    const Expr other = k(t, h, (d + 64) % 128);
    return cast(f16, k(t, h, d) * cosine(t, d) + select(d < 64, -other, other) * sin(angle(t, d)));
  });
  const Var t = reduce_axis("t", tokens);
  const auto cache = compute("cache", keys.shape(), [&](Var s, Var h, Var d) {
    const Tuple kept =
        scatter(last_pair(f16), {rotated(t, h, d), v(t, h, d), true}, t, {{s, slot(t)}},
                {.initial = {keys(s, h, d), values(s, h, d), true}, .where = slot(t) >= 0});
    return Tuple{kept[0], kept[1]};
  });
  const Operator op = auto_schedule(
      {k, v, position, slot, keys, values, in_place(cache[0], keys), in_place(cache[1], values)},
      target);
  const auto inputs = [](const Values& places) {
    return std::vector{counting({4, 8, 128}, f16),
                       counting({4, 8, 128}, f16, 7),
                       Array::from_values({4}, i32, {0, 1, 5, 30}),
                       list(places),
                       counting({12, 8, 128}, f16, 11),
                       counting({12, 8, 128}, f16, 13)};
  };
  const CheckReport report = counted(op, inputs({7, 0, 11, 3}));
  // The 16 KiB are read once and written once.
  if (target.is_gpu()) expect_traffic(report, 1.1 * 2 * 16384);
  if (target.is_gpu()) EXPECT_EQ(report.counters->bank_conflicts, 0);
  if (is_full_run()) checked(op, inputs({7, -1, 7, 3}));
}

TEST_P(SparseScatter, ManyUpdatesShareTheirReadsOfTheIndices) {
  constexpr std::int64_t width = 512;
  const Var count("count");
  const Tensor x = placeholder("x", {400, width}, f32);
  const Tensor fresh = placeholder("fresh", {count, width}, f32);
  const Tensor to = placeholder("to", {count}, i64);
  const Var t = reduce_axis("t", count);
  const Tensor y = compute("y", x.shape(), [&](Var s, Var d) {
    return scatter(Reducer::last(f32), {fresh(t, d), true}, t, {{s, to(t)}},
                   {.initial = {x(s, d), true}, .where = to(t) >= 0})[0];
  });
  const Operator op = auto_schedule({x, fresh, to, in_place(y, x)}, target);
  // Some are dropped, and others repeat the index of a neighbour or of an update far away.
  const auto place = [](auto i) { return i % 50 == 3 ? -1 : (i % 41 == 1 ? i - 1 : i % 300); };
  const CheckReport report = counted(
      op, {counting({400, width}, f32), counting({331, width}, f32, 5), array({331}, i64, place)});
  if (target.is_gpu()) expect_traffic(report, 1.1 * 2 * 331 * width * f32.bytes());
}

TEST_P(SparseScatter, CombinesRepeatedIndicesInOrder) {
  const Reducer affine({cast(i32, 1), cast(i32, 0)}, [](const Tuple& f, const Tuple& g) {
    return Tuple{f[0] * g[0], f[1] * g[0] + g[1]};
  });
  // On a GPU: a thread for each update, a block for each, and a sort.
  for (const auto [count, width] : {std::pair{50, 3}, {20, 72}, {520, 1}}) {
    if (count > 512 && GetParam() != target_names().back() && !is_full_run()) continue;
    const Tensor x = placeholder("x", {600, width}, i32);
    const Tensor to = placeholder("to", {count}, i64);
    const Var e = reduce_axis("e", count);
    const Tensor y = compute("y", x.shape(), [&](Var n, Var f) {
      return scatter(affine, {3, cast(i32, e + f)}, e, {{n, to(e)}}, {.initial = {1, x(n, f)}})[1];
    });
    const Operator op = auto_schedule({x, to, in_place(y, x)}, target);
    const CheckReport report = counted(op, {counting({600, width}, i32), indices({count}, 600)});
    if (count < 512) EXPECT_EQ(report.kernels, 1);
  }
}

TEST_P(SparseScatter, RoundsASumOfHalvesOnce) {
  const Tensor x = placeholder("x", {9, 40}, f16);
  const Tensor to = placeholder("to", {5}, i64);
  const Var e = reduce_axis("e", 5);
  const Tensor y = compute("y", x.shape(), [&](Var n, Var f) {
    return x(n, f) + scatter_sum(cast(f16, 1), e, {{n, to(e)}});
  });
  const Operator op = auto_schedule({x, to, in_place(y, x)}, target);
  const std::vector inputs{array({9, 40}, f16, [](auto) { return 2048; }), list({4, 4, 4, 8, 4})};
  const Values expected = tabulate(360, [](auto i) { return i / 40 == 4 ? 2052 : 2048; });
  const CheckReport report = counted(op, inputs);
  EXPECT_EQ(report.outputs[0].values(), expected);
  if (target.is_gpu()) EXPECT_EQ(report.counters->global_written_bytes, 2 * 40 * 2);
  EXPECT_EQ(apart(op, inputs), expected);
}

TEST_P(SparseScatter, AppendsRunsFromEachSequencesOwnLength) {
  const Var tokens("tokens");
  const Tensor cache = placeholder("cache", {2, 3, 20, 64}, f32);
  const Tensor fresh = placeholder("fresh", {2, 3, tokens, 64}, f32);
  const Tensor length = placeholder("length", {2}, i64);
  const Var t = reduce_axis("t", tokens);
  const Tensor y = compute("y", cache.shape(), [&](Var b, Var h, Var s, Var d) {
    return scatter(Reducer::last(f32), {fresh(b, h, t, d), true}, t, {{s, length(b) + t}},
                   {.initial = {cache(b, h, s, d), true}})[0];
  });
  const Operator op = auto_schedule({cache, fresh, length, in_place(y, cache)}, target);
  EXPECT_EQ(op.variants().size(), 1);
  const Array old = counting({2, 3, 20, 64}, f32);
  expect_traffic(counted(op, {old, counting({2, 3, 2, 64}, f32, 9), list({18, 0})}),
                 1.1 * 2 * 3072);
  EXPECT_TRUE(strays(op, target, {old, counting({2, 3, 2, 64}, f32), list({19, 0})}));
  EXPECT_EQ(apart(op, {old, Array({2, 3, 0, 64}, f32), list({1, 2})}), old.values());
}

TEST_P(SparseScatter, TakesAnySizesAndReportsAnIndexOutOfRange) {
  const Var rows("rows");
  const Var count("count");
  const Operator op = ops::scatter({rows, 300}, {rows, count}, i32, 1, Reducer::sum(i32), target);
  std::vector inputs{counting({3, 300}, i32), indices({3, 41}, 300), counting({3, 41}, i32)};
  const CheckReport report = checked(op, inputs);
  EXPECT_EQ(report.kernels, 1);
  EXPECT_EQ(apart(op, inputs), report.outputs[0].values());
  for (const double bad : {-1.0, 300.0}) {
    if (bad < 0 && !is_full_run()) continue;
    inputs[1] = array({3, 41}, i64, [&](auto i) { return i == 77 ? bad : 1; });
    EXPECT_TRUE(strays(op, target, inputs));
  }
}

TEST_P(SparseScatter, KeepsTheSkippedCopyInIrText) {
  const std::string text =
      emit(ops::scatter({9, 8}, {2}, i32, 0, Reducer::last(i32), target), target, Format::ir);
  const Operator op = Operator::from_ir(text);
  const std::vector inputs{counting({9, 8}, i32), list({4, 4}), counting({2, 8}, i32, 7)};
  const CheckReport report = checked(op, inputs);
  EXPECT_EQ(report.kernels, 1);
  EXPECT_EQ(apart(op, inputs), report.outputs[0].values());
}

TEST_P(SparseScatter, SortsManyUpdatesOfWhichTheLastWins) {
  if (!is_full_run()) return;
  const Operator op = ops::scatter({5000, 64}, {4100}, i32, 0, Reducer::last(i32), target);
  checked(op, {counting({5000, 64}, i32), indices({4100}, 5000), counting({4100, 64}, i32, 1009)});
}

TEST_P(SparseScatter, StillVisitsEveryElementThatChangesWithoutAnUpdate) {
  const Tensor x = placeholder("x", {30, 4}, f32);
  const Tensor to = placeholder("to", {3}, i64);
  const Var e = reduce_axis("e", 3);
  const Tensor y = compute("y", x.shape(), [&](Var n, Var f) {
    return 2 * x(n, f) + scatter_sum(1.0F, e, {{n, to(e)}});
  });
  checked(auto_schedule({x, to, in_place(y, x)}, target),
          {counting({30, 4}, f32), list({2, 9, 2})});
}

WARPFOLD_ON_TARGETS(SparseScatter, true);

// The rest of the cache is memory that cannot be read or written.
TEST(SparseScatterOnCpu, TouchesNoOtherPage) {
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t width = page / 2;
  void* const memory = mmap(nullptr, 64 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  void* const row = static_cast<std::byte*>(memory) + 17 * page;
  ASSERT_EQ(mprotect(row, page, PROT_READ | PROT_WRITE), 0);
  const Array cache = Array::view(memory, {64, width}, f16);
  const Array updates = array({2, width}, f16, [&](auto i) { return i / width + 1; });
  for (const auto& [reducer, value] : {std::pair{Reducer::last(f16), 2}, {Reducer::sum(f32), 5}}) {
    compile(ops::scatter({64, width}, {2}, f16, 0, reducer, "cpu"), "cpu")(cache, list({17, 17}),
                                                                           updates, cache);
    EXPECT_EQ(Array::view(row, {width}, f16).values(), Values(width, value));
  }
  munmap(memory, 64 * page);
}

}  // namespace
}  // namespace warpfold::test
