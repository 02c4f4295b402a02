// Reductions and scans across threads and blocks.
#include <numeric>
#include <set>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::ElementsAre;

// Composes the maps h -> a * h + b, which do not commute. Odd factors keep every term alive.
Reducer affine(DType type) {
  return {{cast(type, 1), cast(type, 0)},
          [](const Tuple& f, const Tuple& g) { return Tuple{g[0] * f[0], g[0] * f[1] + g[1]}; }};
}

class Collectives : public OnTarget {
 protected:
  // Reduces each row with a thread for each element, `rows_per_block` rows a block. Every thread
  // stores the result that it holds.
  template <class Reduce>
  CheckReport row_totals(const Array& input, const Reduce& reduce_row, int rows_per_block,
                         GpuIndex along = thread_x, GpuIndex across = thread_y) const {
    const Shape shape{input.shape()[0], input.shape()[1]};
    const Tensor x = placeholder("x", shape, input.type());
    const Var k = reduce_axis("k", shape[1]);
    const Tensor total =
        compute("total", {shape[0]}, [&](Var i) { return reduce_row(x(i, k), k); });
    const Tensor y = compute("y", shape, [&](Var i, Var) { return total(i); });
    Schedule s({y});
    const auto [block, row] = s[y].split(s[y].axis(0), rows_per_block);
    spread(s[y], block, block_x);
    spread(s[y], row, across);
    spread(s[y], s[y].axis(1), along);
    spread(s[total].compute_at(s[y], row), k, along);
    return checked({s, {x, y}}, {input});
  }

  static Values firsts(const CheckReport& report) {
    const Array& y = report.outputs.at(0);
    const Values all = y.values();
    const std::int64_t columns = y.shape()[1];
    const Values first = tabulate(y.shape()[0], [&](auto i) { return all[i * columns]; });
    EXPECT_THAT(all, same_values(tabulate(y.size(), [&](auto i) { return first[i / columns]; })));
    return first;
  }

  // Reduces a vector; thread t takes t, t + threads, and so on.
  template <class Reduce>
  Values strided(const Array& input, int threads, const Reduce& reduce_all) const {
    const Tensor x = placeholder("x", {input.size()}, input.type());
    const Var k = reduce_axis("k", input.size());
    const Tensor y = compute("y", {}, [&] { return reduce_all(x(k), k); });
    Schedule s({y});
    spread(s[y], s[y].split(k, threads)[1], thread_x);
    return run(s, {x, y}, {input});
  }

  // One kernel holds a symmetric allreduce, an ordered one and an ordered scan over a block of
  // these extents, for the axes that are marked.
  void all_kinds(std::array<int, 3> threads, std::array<bool, 3> reduced) const {
    SCOPED_TRACE(testing::PrintToString(threads) + testing::PrintToString(reduced));
    const auto list = [](const std::array<bool, 3>& axes) {
      std::string text;
      for (int d = 0; d < 3; ++d) {
        if (axes[d]) text += (text.empty() ? "thread_" : ", thread_") + std::string(1, "xyz"[d]);
      }
      return text;
    };
    const auto [nx, ny, nz] = threads;
    const int count = nx * ny * nz;
    const std::string n = std::to_string(count);
    const std::string over = " over(" + list(reduced) + ") ";
    const std::string compose =
        "identity(u32(1), u32(0)) ordered(a, b; c, d -> c * a, c * b + d)\n";
    const std::string text =
        "warpfold ir 1\ninput x: u32[" + n + "]\noutput y: u32[" + n + ", 4]\nkernel k threads(" +
        std::to_string(nx) + ", " + std::to_string(ny) + ", " + std::to_string(nz) + ") {\n" +
        "let t = (thread_z * " + std::to_string(ny) + " + thread_y) * " + std::to_string(nx) +
        " + thread_x\nlet v = x[t]\n" + "let sum = allreduce(v)" + over +
        "identity(u32(0)) bitwise(a; b -> a + b)\n" + "let m, h = allreduce(u32(3), v)" + over +
        compose + "let pm, ph; tm, th = scan(u32(3), v)" + over + compose +
        "y[t * 4] = sum; y[t * 4 + 1] = h; y[t * 4 + 2] = ph; y[t * 4 + 3] = th\n}";
    const auto value = [](std::int64_t t) { return static_cast<std::uint32_t>(t * t * 977 + 13); };
    const auto group_of = [&](int t) {
      return std::array{reduced[0] ? 0 : t % threads[0],
                        reduced[1] ? 0 : t / threads[0] % threads[1],
                        reduced[2] ? 0 : t / (threads[0] * threads[1])};
    };
    std::map<std::array<int, 3>, std::array<std::uint32_t, 2>> totals;
    std::vector<std::uint32_t> prefixes;
    for (int t = 0; t < count; ++t) {
      auto& [sum, h] = totals[group_of(t)];
      prefixes.push_back(h);
      sum += value(t);
      h = 3 * h + value(t);
    }
    const Values expected = tabulate(count * 4, [&](auto i) {
      const auto t = static_cast<int>(i / 4);
      return i % 4 == 2 ? prefixes[t] : totals[group_of(t)][i % 4 == 0 ? 0 : 1];
    });
    EXPECT_EQ(checked(Operator::from_ir(text), {array({count}, u32, value)}).outputs.at(0).values(),
              expected);
  }
};

class GpuCollectives : public Collectives {};

TEST_P(Collectives, AbsentLanesContributeTheIdentity) {
  const Array x = array({2, 11}, f32, [](auto i) { return -3 - i / 11 - std::abs(i % 11 - 7); });
  EXPECT_THAT(firsts(row_totals(x, reduce_max, 1)), ElementsAre(-3, -4));
  const Array twos = array({1, 11}, f32, [](auto) { return 2; });
  EXPECT_THAT(firsts(row_totals(twos, reduce_prod, 1)), ElementsAre(2048));
}

TEST_P(Collectives, GroupsThatStraddleWarpsStayApart) {
  for (const int n : {26, 3, 33, 48, 65}) {
    const Array x = array({5, n}, i32, [&](auto i) { return 100 * (i / n) + i % n; });
    EXPECT_EQ(firsts(row_totals(x, reduce_sum, 5)),
              tabulate(5, [&](auto r) { return 100 * r * n + n * (n - 1) / 2; }));
  }
}

TEST_P(Collectives, ReducesAlongThreadY) {
  const Array x = array({3, 32}, i32, [](auto i) { return i % 32 + 1000 * (i / 32); });
  EXPECT_THAT(firsts(row_totals(x, reduce_sum, 3, thread_y, thread_x)),
              ElementsAre(496, 32496, 64496));
  EXPECT_THAT(firsts(row_totals(x, reduce_max, 3, thread_y, thread_x)),
              ElementsAre(31, 1031, 2031));
}

TEST_P(Collectives, GroupsWithinAWarpNeedNoBarrier) {
  for (const int n : {warp, 8}) {
    const CheckReport report =
        row_totals(array({4, n}, i32, [&](auto i) { return i / n + 1; }), reduce_sum, 4);
    EXPECT_THAT(firsts(report), ElementsAre(n, 2 * n, 3 * n, 4 * n));
    if (report.counters) EXPECT_EQ(report.counters->barriers, 0);
  }
}

TEST_P(Collectives, EveryThreadOfManyWarpsHoldsTheTotal) {
  for (const auto& [n, total] : {std::pair(256, 32640), {96, 4560}, {128, 8128}, {1024, 523776}}) {
    const CheckReport report = row_totals(array({1, n}, i32, std::identity()), reduce_sum, 1);
    EXPECT_THAT(firsts(report), ElementsAre(total));
    if (report.counters) EXPECT_EQ(report.counters->barriers, 1);
  }
}

TEST_P(Collectives, RowsDoNotDependOnHowADeviceShapesItsWarps) {
  const Array x = array({4, 32}, i32, [](auto i) { return 100 * (i / 32) + i % 32; });
  EXPECT_THAT(firsts(row_totals(x, reduce_sum, 4)), ElementsAre(496, 3696, 6896, 10096));
}

TEST_P(Collectives, APartlyFilledLastBlockStillReachesItsBarrier) {
  const Array x = array({5, 128}, i32, [](auto i) { return i / 128 + 1; });
  EXPECT_THAT(firsts(row_totals(x, reduce_sum, 4)), ElementsAre(128, 256, 384, 512, 640));
}

TEST_P(Collectives, BackToBackAllreducesDoNotShareScratch) {
  const Tensor x = placeholder("x", {1, 128}, f32);
  const Var k = reduce_axis("k", 128);
  const Tensor peak = compute("peak", {1}, [&](Var i) { return reduce_max(x(i, k), k); });
  const Tensor total =
      compute("total", {1}, [&](Var i) { return reduce_sum(exp(x(i, k) - peak(i)), k); });
  const Tensor y =
      compute("y", {1, 128}, [&](Var i, Var j) { return exp(x(i, j) - peak(i)) / total(i); });
  Schedule s({y});
  spread(s[y], s[y].axis(1), thread_x);
  for (const Tensor& t : {peak, total}) s[t].compute_at(s[y], s[y].axis(0)).tile_like(s[y]);
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const CheckReport report = checked({s, {x, y}}, {array({1, 128}, f32, [](auto) { return 5; })},
                                       {.seed = seed, .assemble = false});
    EXPECT_THAT(report.outputs.at(0).values(), Each(0.0078125));
  }
}

TEST_P(Collectives, AnAllreduceInALoopNeedsOneBarrierARound) {
  const Tensor x = placeholder("x", {3, 128}, i32);
  const Var k = reduce_axis("k", 128);
  const Tensor total = compute("total", {3}, [&](Var i) { return reduce_sum(x(i, k), k); });
  const Tensor y = compute("y", {3, 128}, [&](Var i, Var) { return total(i); });
  Schedule s({y});
  spread(s[y], s[y].axis(1), thread_x);
  spread(s[total].compute_at(s[y], s[y].axis(0)), k, thread_x);
  const CheckReport report = checked(
      {s, {x, y}}, {array({3, 128}, i32, [](auto i) { return 1000 * (i / 128) + i % 128; })});
  EXPECT_THAT(firsts(report), ElementsAre(8128, 136128, 264128));
  if (report.counters) EXPECT_EQ(report.counters->barriers, 3);
}

TEST_P(GpuCollectives, ABarrierThatOnlySomeThreadsWouldReachIsRefused) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
    output y: i32[64]
    kernel k threads(64) {
      shared s: i32[64]
      if thread_x < 8 || thread_x > 55 { y[thread_x] = 0 } else {
        s[thread_x] = i32(thread_x)
        y[thread_x] = s[63 - thread_x]
      }
    })");
  EXPECT_THAT([&] { check(op, target); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("only some threads reach")));
}

TEST_P(Collectives, ArgmaxBreaksTiesByPositionAndPutsNanFirst) {
  const auto argmax = [&](const Values& values, bool last = false) {
    return strided(Array::from_values({std::ssize(values)}, f32, values), warp,
                   [&](const Expr& v, const Var& k) {
                     return reduce(Reducer::argmax(f32, last), {v, k}, k)[1];
                   })
        .at(0);
  };
  const Values ties = tabulate(70, [](auto i) { return i == 6 || i == 37 || i == 64 ? 9 : 0; });
  EXPECT_EQ(argmax(ties), 6);
  EXPECT_EQ(argmax(ties, true), 64);
  EXPECT_EQ(argmax(Values(70, -inf)), 0);
  EXPECT_EQ(argmax({nan, inf}), 0);
  EXPECT_EQ(argmax({inf, nan}), 1);
  EXPECT_EQ(argmax({1, nan, 7, nan}), 1);
  EXPECT_EQ(argmax(Values(5, nan)), 0);
}

TEST_P(Collectives, MaxAndMinKeepNanAndInfinity) {
  const Array x = array({4, 40}, f32, [](auto i) {
    if (i >= 120) return -inf;
    return i == 0 || i == 40 + 17 || i == 80 + 39 ? nan : static_cast<double>(i % 40);
  });
  for (const auto extreme : {reduce_max, reduce_min}) {
    EXPECT_THAT(firsts(row_totals(x, extreme, 1)), same_values({nan, nan, nan, -inf}));
  }
}

TEST_P(Collectives, AnInitialValueCountsOnce) {
  const Tensor x = placeholder("x", {100}, i32);
  const Var k = reduce_axis("k", 100);
  const Tensor y = compute("y", {}, [&] { return reduce(Reducer::sum(i32), {x(k)}, k, {7})[0]; });
  Schedule s({y});
  const Tensor partial = s.rfactor(y, s[y].split(k, 8)[1]);
  spread(s[y], s[y].reduce_axis(), thread_x);
  s[partial].compute_at(s[y], s[y].reduce_axis());
  EXPECT_THAT(run(s, {x, y}, {array({100}, i32, [](auto i) { return i + 1; })}), ElementsAre(5057));
}

TEST_P(Collectives, HalvesAccumulateInF32) {
  const Array x = Array::from_values({4}, f16, {40000, 40000, -40000, -40000});
  for (const int threads : {1, 4}) EXPECT_THAT(strided(x, threads, reduce_sum), ElementsAre(0));
}

TEST_P(Collectives, ATupleOfEveryTypeCrossesLanesInFewWords) {
  const std::vector<DType> types{boolean, i8, f16, u16, bf16, u8, i64, f64, f32};
  const Tensor x = placeholder("x", {3, 8}, i32);
  const Var k = reduce_axis("k", 8);
  Tuple identity;
  for (const DType type : types) identity.push_back(lowest(type));
  const Reducer greatest(
      identity,
      [](Tuple a, const Tuple& b) {
        for (std::size_t i = 0; i < a.size(); ++i) a[i] = max(a[i], b[i]);
        return a;
      },
      Symmetry::bitwise);
  const std::vector<Tensor> y = compute("y", {3}, [&](Var i) {
    Tuple values;
    for (const DType type : types)
      values.push_back(cast(type, cast(i64, x(i, k)) * 0x100000001 + std::ssize(values)));
    return reduce(greatest, values, k);
  });
  Schedule s(y);
  spread(s[y[0]], k, thread_x);
  std::vector<Parameter> parameters{x};
  parameters.insert(parameters.end(), y.begin(), y.end());
  const CheckReport report =
      checked({s, parameters}, {array({3, 8}, i32, [](auto i) { return i * 37 % 23 - 11; })});
  // Nine bytes of narrow values fill three words. Three rows of three steps follow.
  if (report.counters) EXPECT_EQ(report.counters->cross_lane_operations, (3 + 2 + 2 + 1) * 3 * 3);
}

TEST_P(Collectives, ScansComposeInOrder) {
  const auto scanned = [&](const Array& input, const auto& formula) {
    const Tensor x = placeholder("x", {input.size()}, i32);
    const Tensor y = compute("y", x.shape(), [&](Var j) { return formula(x(j), j); });
    Schedule s({y});
    spread(s[y], s[y].split(s[y].axis(0), warp)[1], thread_x);
    return run(s, {x, y}, {input});
  };
  EXPECT_THAT(scanned(Array::from_values({5}, i32, {1, 0, 0, 1, 1}),
                      [](const Expr& b, const Var& j) { return scan(affine(i32), {2, b}, j)[1]; }),
              ElementsAre(1, 2, 4, 9, 19));

  const Reducer latest({cast(i32, 0)}, [](const Tuple& a, const Tuple& b) {
    return Tuple{select(b[0] != 0, b[0], a[0])};
  });
  const Array marks = array({70}, i32, [](auto i) { return i == 3 ? 4 : (i == 40 ? 9 : 0); });
  const auto seen = [&](ScanOptions options) {
    return scanned(marks,
                   [&](const Expr& v, const Var& j) { return scan(latest, {v}, j, options)[0]; });
  };
  EXPECT_EQ(seen({}), tabulate(70, [](auto i) { return i < 3 ? 0 : (i < 40 ? 4 : 9); }));
  EXPECT_EQ(seen({.reverse = true}),
            tabulate(70, [](auto i) { return i <= 3 ? 4 : (i <= 40 ? 9 : 0); }));
  EXPECT_EQ(seen({.exclusive = true}),
            tabulate(70, [](auto i) { return i <= 3 ? 0 : (i <= 40 ? 4 : 9); }));
}

TEST_P(Collectives, RowsTooLongForABlockBecomeSeveralKernels) {
  const Var n("n");
  const Tensor x = placeholder("x", {2, n}, u32);
  const Var k = reduce_axis("k", n);
  const auto across_blocks = [&](const Tensor& y, int position, bool vectorize) {
    Schedule s({y});
    const auto [block, step, lane, element] = s[y].split(s[y].loops()[position], 2, 96, 4);
    spread(s[y], s[y].axis(0), block_y);
    spread(s[y], block, block_x);
    spread(s[y], lane, thread_x);
    if (vectorize) s[y].vectorize(element);
    return checked({s, {x, y}}, {}, {.sizes = {{"n", 5003}}, .assemble = false}).kernels;
  };
  EXPECT_EQ(across_blocks(
                compute("y", {2}, [&](Var i) { return reduce(affine(u32), {3, x(i, k)}, k)[1]; }),
                1, false),
            2);
  for (const ScanOptions options : {ScanOptions{}, {.exclusive = true, .reverse = true}}) {
    const Tensor y = compute(
        "y", {2, n}, [&](Var i, Var j) { return scan(affine(u32), {3, x(i, j)}, j, options)[1]; });
    EXPECT_EQ(across_blocks(y, 1, true), 3);
  }
}

TEST_P(Collectives, AScanAcrossBlocksMayBeVectorizedAcrossRows) {
  const Tensor x = placeholder("x", {50, 6}, i32);
  const Tensor y = compute("y", x.shape(), [&](Var i, Var j) { return scan_sum(x(i, j), i); });
  Schedule s({y});
  spread(s[y], s[y].split(s[y].axis(0), 8)[0], block_x);
  s[y].vectorize(s[y].axis(1));
  EXPECT_EQ(run(s, {x, y}, {array({50, 6}, i32, [](auto) { return 1; })}),
            tabulate(300, [](auto n) { return n / 6 + 1; }));
}

// A full run takes every count, except through NVRTC, which is slow.
TEST_P(GpuCollectives, AnyNumberOfThreads) {
  std::set<int> counts{1, 2, 3, warp - 1, warp + 1, 2 * warp, 9 * warp, 1023, 1024};
  if (is_full_run() && !target.name().starts_with("cuda")) {
    for (int n = 1; n <= target.max_threads(); ++n) counts.insert(n);
  }
  for (const int n : counts) all_kinds({n, 1, 1}, {true, false, false});
}

TEST_P(GpuCollectives, AnyAxesOfAnyBlock) {
  std::vector<std::array<int, 3>> blocks{{3, 7, 5}};
  if (is_full_run())
    blocks.insert(blocks.end(), {{4, 16, 2}, {33, 3, 10}, {64, 2, 8}, {2, 170, 3}, {8, 4, 32}});
  for (const auto& threads : blocks) {
    for (int axes = 1; axes < 8; ++axes)
      all_kinds(threads, {(axes & 1) != 0, (axes & 2) != 0, (axes & 4) != 0});
  }
  all_kinds({4, 32, 2}, {false, true, false});
  all_kinds({70, 3, 1}, {false, true, false});
}

WARPFOLD_ON_TARGETS(Collectives, true);
WARPFOLD_ON_TARGETS(GpuCollectives, false);

}  // namespace
}  // namespace warpfold::test
