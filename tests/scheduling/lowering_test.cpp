// Regions, tails, storage and expressions, from schedule to result.
#include <numeric>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class Lowering : public OnTarget {
 protected:
  static Array counting(const std::vector<std::int64_t>& shape, DType type = i32, int first = 0) {
    return array(shape, type, [&](auto i) { return i + first; });
  }

  // Spreads a cached tile's elements over a block of `x` by `y` threads.
  void load_together(Stage tile, int x, int y) const {
    const auto [step, row, column] = tile.split(tile.fuse(tile.loops()), y, x);
    spread(tile, row, thread_y);
    spread(tile, column, thread_x);
  }
};

TEST_P(Lowering, MatmulThroughSharedMemory) {
  const Var m("m");
  const Tensor a = placeholder("a", {m, 45}, f32);
  const Tensor b = placeholder("b", {45, 50}, f32);
  const Var k = reduce_axis("k", 45);
  const Tensor c =
      compute("c", {m, 50}, [&](Var i, Var j) { return reduce_sum(a(i, k) * b(k, j), k); });
  Schedule s({c});
  // A thread's rows are 8 apart, and its columns are a vector.
  const auto [bi, ii, ti] = s[c].split(s[c].axis(0), 4, 8);
  const auto [bj, tj, jj] = s[c].split(s[c].axis(1), 8, 2);
  const auto [ko, ki] = s[c].split(k, 16);
  s[c].reorder({bi, bj, ti, tj, ko, ki, ii, jj}).unroll(ii).vectorize(jj);
  for (const auto& [axis, index] :
       {std::pair(bi, block_y), {bj, block_x}, {ti, thread_y}, {tj, thread_x}}) {
    spread(s[c], axis, index);
  }
  const Tensor a_tile = s.cache_read(a, shared);
  load_together(s[a_tile].compute_at(s[c], ko).reorder_storage({1, 0}).pad_storage(1, 1), 8, 8);
  load_together(s[s.cache_read(b, shared)].compute_at(s[c], ko), 8, 8);
  s[s.cache_read(a_tile, local)].compute_at(s[c], ki).tile_like(s[c]);

  const CheckReport report = checked({s, {a, b, c}}, {}, {.sizes = {{"m", 37}}, .assemble = false});
  if (!report.counters) return;
  // Each of the 2 by 4 blocks reads its rows of a and its columns of b once.
  EXPECT_EQ(report.counters->global_read_bytes, (4 * 37 * 45 + 2 * 45 * 50) * 4);
  // An AMD block that is one wave needs no barrier.
  const bool one_wave = target.device_kind() == Device::Kind::rocm && warp == 8 * 8;
  EXPECT_EQ(report.counters->barriers, one_wave ? 0 : 2 * 3);
  EXPECT_THAT(s.to_string(), HasSubstr("shared a_shared: f32[528]"));
  EXPECT_THAT(s.to_string(), HasSubstr("local a_shared_local: f32[4]"));
}

TEST_P(Lowering, ConvolutionWithAHalo) {
  const Tensor x = placeholder("x", {19, 21}, f32);
  const Tensor w = placeholder("w", {3, 3}, f32);
  const Tensor padded = compute("padded", {21, 23}, [&](Var i, Var j) {
    return select(i >= 1 && i <= 19 && j >= 1 && j <= 21, x(i - 1, j - 1), 0);
  });
  const Var r = reduce_axis("r", 3);
  const Var q = reduce_axis("q", 3);
  const Tensor y = compute("y", {19, 21}, [&](Var i, Var j) {
    return reduce_sum(padded(i + r, j + q) * w(r, q), {r, q});
  });
  Schedule s({y});
  const auto [bi, ti] = s[y].split(s[y].axis(0), 4);
  const auto [bj, tj] = s[y].split(s[y].axis(1), 8);
  s[y].reorder({bi, bj, ti, tj}).unroll(q);
  for (const auto& [axis, index] :
       {std::pair(bi, block_y), {bj, block_x}, {ti, thread_y}, {tj, thread_x}}) {
    spread(s[y], axis, index);
  }
  load_together(s[padded].store_in(shared).compute_at(s[y], bj), 8, 4);
  checked({s, {x, w, y}});
  // A 6 by 10 tile, rounded up to whole rounds of the block. Every read is proved in range.
  EXPECT_THAT(s.to_string(), HasSubstr("padded: f32[64]"));
  EXPECT_THAT(s.to_string(), testing::Not(HasSubstr("error_word")));
}

TEST_P(Lowering, RfactorTwiceReadsEachElementOnce) {
  const Tensor x = placeholder("x", {37}, i32);
  const Var k = reduce_axis("k", 37);
  const Tensor y = compute("y", {}, [&] { return reduce_sum(x(k), k); });
  Schedule s({y});
  const auto [outer, inner] = s[y].split(k, 8);
  const Tensor first = s.rfactor(y, inner);
  s.rfactor(first, s[first].split(outer, 2)[1]);
  const CheckReport report = checked({s, {x, y}}, {counting({37}, i32, 1)});
  EXPECT_THAT(report.outputs.at(0).values(), ElementsAre(703));
  if (report.counters) EXPECT_EQ(report.counters->global_read_bytes, (37 + 16 + 8) * 4);
}

TEST_P(Lowering, AnOutputComputedInsideAnotherIsNotWrittenPastItsEnd) {
  const Tensor a = placeholder("a", {7, 3}, i32);
  const Var k = reduce_axis("k", 3);
  const Tensor b = compute("b", {7}, [&](Var i) { return reduce_sum(a(i, k), k); });
  const Tensor c = compute("c", {7}, [&](Var i) { return b(i) + 1; });
  Schedule s({b, c});
  s[b].compute_at(s[c], s[c].split(s[c].axis(0), 5)[1]);
  const CheckReport report =
      checked({s, {a, c, b}}, {array({7, 3}, i32, [](auto i) { return 10 * (i / 3) + i % 3; })});
  EXPECT_EQ(report.kernels, 1);
  EXPECT_THAT(report.outputs.at(0).values(), ElementsAre(4, 34, 64, 94, 124, 154, 184));
  EXPECT_THAT(report.outputs.at(1).values(), ElementsAre(3, 33, 63, 93, 123, 153, 183));
}

TEST_P(Lowering, ASplitOfASplitStoresEachOutputOnce) {
  const Tensor x = placeholder("x", {20}, i32);
  const Tensor y = compute("y", {20}, [&](Var i) { return 2 * x(i); });
  Schedule s({y});
  const auto [outer, rest] = s[y].split(s[y].axis(0), 10);
  const Var middle = s[y].split(rest, 4)[0];
  s[s.cache_read(x, local)].compute_at(s[y], outer);
  s[s.cache_write(y, local)].compute_at(s[y], middle);
  const CheckReport report = checked({s, {x, y}}, {counting({20}, i32, 1)});
  EXPECT_EQ(report.outputs.at(0).values(), tabulate(20, [](auto i) { return 2 * i + 2; }));
  if (report.counters) EXPECT_EQ(report.counters->global_written_bytes, 80);
}

TEST_P(Lowering, DivideCoversARunTimeExtentWithSoManyLoops) {
  const Var n("n");
  const Tensor x = placeholder("x", {n}, i32);
  const Var k = reduce_axis("k", n);
  const Tensor y = compute("y", {n}, [&](Var i) { return 2 * x(i); });
  const Tensor sum = compute("sum", {1}, [&](Var) { return reduce_sum(x(k), k); });
  Schedule s({y, sum});
  spread(s[y], s[y].divide(s[y].axis(0), 4)[0], thread_x);
  spread(s[sum], s[sum].divide(k, 4)[0], thread_x);
  for (const int size : {0, 1, 5, 12}) {
    const CheckReport report = checked({s, {x, y, sum}}, {counting({size}, i32, 1)});
    EXPECT_EQ(report.outputs.at(0).values(), tabulate(size, [](auto i) { return 2 * i + 2; }));
    EXPECT_THAT(report.outputs.at(1).values(), ElementsAre(size * (size + 1) / 2));
    if (report.counters) EXPECT_EQ(report.counters->global_written_bytes, 4 * size + 4);
  }
}

TEST(Reads, OfRunTimeGroupsAreCheckedOnlyIfTheyMayOverrun) {
  const Var n("n");
  const Tensor x = placeholder("x", {n}, i32);
  const auto sums_of_groups = [&](const Expr& size) {
    const Var k = reduce_axis("k", size);
    const Tensor y = compute("y", {8}, [&](Var i) { return reduce_sum(x(i * size + k), k); });
    return Schedule({y}).to_string();
  };
  EXPECT_THAT(sums_of_groups(n / 8), Not(HasSubstr("error")));
  EXPECT_THAT(sums_of_groups(ceil_div(n, 8)), HasSubstr("error"));
}

TEST_P(Lowering, RfactorKeepsTheStartOfAnAxis) {
  for (const bool split_first : {false, true}) {
    const Var k = reduce_axis("k", -3, 4);
    const Tensor y = compute("y", {}, [&] { return reduce_sum(cast(i32, (k + 4) * (k + 4)), k); });
    Schedule s({y});
    s.rfactor(y, split_first ? s[y].split(k, 2)[1] : k);
    EXPECT_THAT(run(s, {y}, {}), ElementsAre(140));
  }
}

TEST_P(Lowering, FusedChunksThatCrossARowReadOnlyComputedValues) {
  const Tensor a = placeholder("a", {5, 7}, i32);
  const Tensor b = compute("b", {5, 7}, [&](Var i, Var j) { return 2 * a(i, j); });
  const Tensor c = compute("c", {5, 7}, [&](Var i, Var j) { return b(i, j) + 1; });
  Schedule s({c});
  s[b].compute_at(s[c], s[c].split(s[c].fuse(s[c].loops()), 4)[0]);
  EXPECT_EQ(run(s, {a, c}, {counting({5, 7})}), tabulate(35, [](auto n) { return 2 * n + 1; }));
  EXPECT_THAT(s.to_string(), HasSubstr("b: i32[14]"));
}

// The same formulas on data, which the simplifier leaves alone, and on indices, which it rewrites.
TEST_P(Lowering, DivisionFloorsAndTruncDivTruncates) {
  const Tensor x = placeholder("x", {8}, i32);
  const std::vector<Tensor> y = compute("y", {8, 2}, [&](Var i, Var as_index) {
    const auto formulas = [](const Expr& v) {
      return Tuple{(4 * (v - 3) + 1) / 4, trunc_div(4 * (v - 3) + 1, 4), (v - 5) / 3, (v - 5) % 3,
                   trunc_div(3 * v - 4, 3)};
    };
    Tuple values = formulas(x(i));
    for (std::size_t f = 0; f < values.size(); ++f)
      values[f] = select(as_index == 1, cast(i32, formulas(i)[f]), values[f]);
    return values;
  });
  std::vector<Parameter> parameters{x};
  parameters.insert(parameters.end(), y.begin(), y.end());
  const CheckReport report = checked({Schedule(y), parameters}, {counting({8})});
  const std::vector<Values> expected{{-3, -2, -1, 0, 1, 2, 3, 4},
                                     {-2, -1, 0, 0, 1, 2, 3, 4},
                                     {-2, -2, -1, -1, -1, 0, 0, 0},
                                     {1, 2, 0, 1, 2, 0, 1, 2},
                                     {-1, 0, 0, 1, 2, 3, 4, 5}};
  for (std::size_t f = 0; f < expected.size(); ++f) {
    EXPECT_EQ(report.outputs.at(f).values(),
              tabulate(16, [&](auto i) { return expected[f][i / 2]; }));
  }
}

TEST_P(Lowering, AVectorOfRemaindersWrapsAround) {
  const Tensor t = placeholder("t", {6}, i32);
  const Tensor y = compute("y", {12}, [&](Var i) { return t(i % 6); });
  Schedule s({y});
  s[y].vectorize(s[y].split(s[y].axis(0), 4)[1]);
  EXPECT_EQ(run(s, {t, y}, {counting({6}, i32, 10)}),
            tabulate(12, [](auto i) { return 10 + i % 6; }));
}

TEST_P(Lowering, ExtentsMayDependOnTheRowOrComeFromATensor) {
  const Tensor x = placeholder("x", {4, 40}, i32);
  const Tensor lengths = placeholder("lengths", {4}, i32);
  const Var scale("scale", i32);
  for (const bool causal : {true, false}) {
    const Tensor y = compute("y", {4}, [&](Var i) {
      const Var k = reduce_axis("k", causal ? i + 1 : lengths(i));
      return reduce_sum(x(i, k), k) * scale;
    });
    Schedule s({y});
    spread(s[y], s[y].axis(0), thread_y);
    spread(s[y], s[y].split(s[y].reduce_axis(), 8)[1], thread_x);
    const Array ones = array({4, 40}, i32, [](auto) { return 1; });
    const Array counts = Array::from_values({4}, i32, {40, 0, -2, 9});
    const CheckReport report =
        check({s, {x, lengths, scale, y}}, target, {ones, counts, 10}, {.assemble = false});
    ASSERT_TRUE(report.ok) << report.to_string();
    EXPECT_EQ(report.outputs.at(0).values(),
              (causal ? Values{10, 20, 30, 40} : Values{400, 0, 0, 90}));
  }
}

TEST_P(Lowering, AnIndexOutOfRangeIsAnErrorUnlessASelectGuardsIt) {
  const Tensor table = placeholder("table", {4}, f32);
  const Tensor picks = placeholder("picks", {6}, i64);
  const Array values = counting({4}, f32, 10);
  const Array indices = Array::from_values({6}, i64, {3, 0, -1, 4, 0x1p62, 2});
  const auto gather = [&](bool guarded) {
    const Tensor y = compute("y", {6}, [&](Var i) {
      return guarded ? select(picks(i) >= 0 && picks(i) < 4, table(picks(i)), -1) : table(picks(i));
    });
    Schedule s({y});
    s[y].vectorize(s[y].split(s[y].axis(0), 4)[1]);
    return Operator(s, {table, picks, y});
  };
  EXPECT_THAT(checked(gather(true), {values, indices}).outputs.at(0).values(),
              ElementsAre(13, 10, -1, -1, -1, 12));
  const Kernel kernel = compile(gather(false), target, where_it_can_run);
  const std::array arrays{values.to(device), indices.to(device), Array({6}, f32, device)};
  const auto call = [&] {
    kernel(arrays[0], arrays[1], arrays[2]);
    synchronize(device);
  };
  EXPECT_THAT(call, testing::ThrowsMessage<Error>(HasSubstr("out of range")));
}

TEST_P(Lowering, CastsRoundOnceAndSurviveInlining) {
  const Tensor x = placeholder("x", {5}, f64);
  const Tensor half = compute("half", {5}, [&](Var i) { return cast(f16, x(i)); });
  const std::vector<Tensor> y =
      compute("y", {5}, [&](Var i) { return Tuple{cast(f64, half(i)), cast(i8, x(i))}; });
  Schedule s(y);
  s[half].compute_inline();
  // The first is just above a tie in f16, and exactly on it once rounded to f32.
  const CheckReport report = checked(
      {s, {x, y[0], y[1]}},
      {Array::from_values({5}, f64, {1 + 0x1p-11 + 0x1p-40, 1 + 0x1p-11, -1e9, nan, 127.9})});
  EXPECT_THAT(report.outputs.at(0).values(), same_values({1 + 0x1p-10, 1, -inf, nan, 127.875}));
  EXPECT_THAT(report.outputs.at(1).values(), ElementsAre(1, 1, -128, 0, 127));
}

TEST_P(Lowering, ATemporaryTakesAnyStorageLayout) {
  const Var n("n");
  const Tensor x = placeholder("x", {n, 10}, i32);
  const Tensor packed = compute("packed", {n, 10}, [&](Var i, Var j) { return x(i, j) + 1; });
  const Tensor y = compute("y", {10, n}, [&](Var j, Var i) { return packed(i, j); });
  Schedule s({y});
  s[packed].split_storage(1, 4).reorder_storage({1, 0, 2}).pad_storage(1, 1);
  EXPECT_EQ(checked({s, {x, y}}, {}, {.sizes = {{"n", 3}}, .assemble = false}).kernels, 2);
  EXPECT_THAT(s.to_string(), HasSubstr("temporary packed: i32[n * 12 + 12]"));
}

TEST_P(Lowering, AnEmptyReductionGivesItsIdentityAndAnEmptyOutputNoLaunch) {
  const Var m("m");
  const Var n("n");
  const Tensor x = placeholder("x", {m, n}, f32);
  const Var k = reduce_axis("k", n);
  const Tensor y = compute("y", {m}, [&](Var i) { return reduce_max(x(i, k), k); });
  Schedule s({y});
  spread(s[y], s[y].axis(0), block_x);
  spread(s[y], s[y].split(k, 8)[0], block_y);
  EXPECT_THAT(run(s, {x, y}, {Array({3, 0}, f32)}), Each(-inf));
  EXPECT_THAT(run(s, {x, y}, {Array({0, 3}, f32)}), testing::IsEmpty());
}

WARPFOLD_ON_TARGETS(Lowering, true);

class Primitives : public testing::Test {
 protected:
  // `action` or lowering throws an error with these parts, and a remedy on its second line.
  void refused(const std::function<void()>& action, const std::string& head,
               const std::string& remedy) {
    s = Schedule({y});
    const auto attempt = [&] {
      action();
      (void)s.to_string();
    };
    EXPECT_THAT(attempt, testing::ThrowsMessage<ScheduleError>(
                             testing::AllOf(testing::StartsWith(head), HasSubstr(".\n" + remedy))));
  }

  const Var rows{"rows"};
  const Tensor x = placeholder("x", {rows, 64}, f32);
  const Var k = reduce_axis("k", 64);
  const Tensor e = compute("e", {rows, 64}, [&](Var i, Var j) { return exp(x(i, j)); });
  const Tensor last = compute("last", {rows}, [&](Var i) {
    return reduce(
        Reducer({0.0F}, [](const Tuple& a,
                           const Tuple& b) { return Tuple{select(b[0] != 0, b[0], a[0])}; }),
        {e(i, k)}, k)[0];
  });
  const Tensor y = compute("y", {rows, 64}, [&](Var i, Var j) { return e(i, 63 - j) / last(i); });
  Schedule s{y};
};

TEST_F(Primitives, AnIllegalScheduleNamesTheStageTheAxisAndARemedy) {
  refused([&] { s[last].vectorize(k); }, "cannot vectorize axis k of stage last", "Unroll it");
  refused([&] { s[y].split(k, 4); }, "cannot split axis k of stage y",
          "Use one of the stage's loops: [i, j]");
  refused([&] { s[y].split(s[y].axis(1), 0); }, "cannot split axis j of stage y", "Use positive");
  refused([&] { s[y].unroll(s[y].axis(0)); }, "cannot unroll axis i of stage y", "Split it");
  refused([&] { s[last].fuse({s[last].axis(0), k}); }, "cannot fuse axis k of stage last",
          "Fuse loops of one kind");
  refused([&] { s[last].compute_inline(); }, "cannot inline axis k of stage last",
          "Use compute_at");
  refused([&] { s[y].vectorize(s[y].split(s[y].axis(0), 4)[1]); },
          "cannot vectorize axis i_1 of stage y", "Reorder");
  refused([&] { s.rfactor(last, s[last].split(k, 8)[1]); }, "cannot rfactor axis k_1 of stage last",
          "Use the outermost");
  refused(
      [&] {
        const auto [outer, inner] = s[last].split(k, 8);
        s[last].reorder({inner, outer});
      },
      "cannot lower axis k_1 of stage last", "Keep those loops");
}

TEST_F(Primitives, ABadPlaceListsTheLegalOnes) {
  refused(
      [&] {
        s[last].compute_at(s[y], s[y].axis(0));
        s[e].compute_at(s[y], s[y].axis(1));
      },
      "cannot compute e at axis j of stage y: last reads it outside that loop",
      "Compute it at one of: y.i.");
}

TEST_F(Primitives, ReadingAnotherThreadsRegistersIsRefused) {
  refused(
      [&] {
        s[y].bind(s[y].axis(1), thread_x);
        for (const Tensor& t : {e, last}) s[t].compute_at(s[y], s[y].axis(0));
        s[e].bind(s[e].axis(1), thread_x);
        s[last].bind(k, thread_x);
      },
      "cannot bind axis j of stage e", "Tile both stages alike, or store e in shared memory");
}

TEST_F(Primitives, AScheduleCanBePrintedAtAnyStep) {
  EXPECT_THAT(s.to_string(), testing::AllOf(HasSubstr("kernel e "), HasSubstr("for k in 0..64")));
  s[e].compute_inline();
  s[y].unroll(s[y].split(s[y].axis(1), 4)[1]);
  EXPECT_THAT(s.to_string(), testing::AllOf(testing::Not(HasSubstr("kernel e ")),
                                            HasSubstr("unrolled for j_1 in 0..4")));
}

TEST_F(Primitives, StagesShareLoopsOnlyWhereTheOrderAllows) {
  const auto loops_with = [&](const auto& position) {
    const Tensor f = compute("f", {rows, 64}, [&](Var i, Var j) { return e(i, position(j)) + 1; });
    const Tensor z = compute("z", {rows, 64}, [&](Var i, Var j) { return f(i, j); });
    Schedule own({z});
    for (const Tensor& t : {e, f}) own[t].compute_at(own[z], own[z].axis(0));
    own[f].compute_with(own[e]);
    EXPECT_TRUE(check({own, {x, z}}, "cpu", {}, {.sizes = {{"rows", 2}}}).ok);
    const std::string text = own.to_string();
    return std::ranges::count(text, '{') - 2;
  };
  EXPECT_EQ(loops_with([](const Var& j) -> Expr { return j; }), 2);
  EXPECT_EQ(loops_with([](const Var& j) { return 63 - j; }), 3);
}

TEST_F(Primitives, AMissingParameterIsNamed) {
  const auto names = [](const char* text) {
    return testing::ThrowsMessage<InputError>(HasSubstr(text));
  };
  EXPECT_THAT([&] { compile(s, {y}, "cpu"); }, names("reads the input x"));
  EXPECT_THAT([&] { compile(s, {x}, "cpu"); }, names("the output y"));
  EXPECT_THAT([&] { compile(s, {x, y, e}, "cpu"); }, names("e is a parameter"));
  const Var eps("eps", f32);
  const Tensor z = compute("z", {rows}, [&](Var i) { return x(i, 0) + eps; });
  EXPECT_THAT([&] { compile(Schedule({z}), {x, z}, "cpu"); }, names("z uses eps"));
}

TEST_F(Primitives, ACallOutsideTheAssumptionsIsRefused) {
  s.assume(rows <= 4);
  const Kernel kernel = compile(s, {x, y}, "cpu");
  EXPECT_THAT([&] { kernel(Array({5, 64}, f32), Array({5, 64}, f32)); },
              testing::ThrowsMessage<InputError>(HasSubstr("rows <= 4")));
}

}  // namespace
}  // namespace warpfold::test
