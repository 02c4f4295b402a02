// The reduction operators, against plain loops.
#include "warpfold/ops/reductions.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "tests/support/on_targets.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using Sizes = std::vector<std::int64_t>;
using Make = std::function<Operator(const Shape&, DType, int, const Target&)>;

Make along(Operator (*op)(const Shape&, DType, const ops::Axes&, const Target&)) {
  return [op](const Shape& shape, DType type, int axis, const Target& target) {
    return op(shape, type, {axis}, target);
  };
}

Operator recurrence(const Shape& shape, DType type, int axis, const Target& target) {
  return ops::linear_recurrence(shape, type, axis, target);
}

struct Named {
  std::string name;
  Make make;
};

std::vector<Named> row_operators() {
  return {{"sum", along(ops::sum)},         {"var", along(ops::var)},
          {"max", along(ops::max)},         {"argmax", ops::argmax},
          {"cumsum", ops::cumsum},          {"logsumexp", along(ops::logsumexp)},
          {"linear_recurrence", recurrence}};
}

Array noise(const Sizes& shape, DType type = f32, double low = -1, double high = 1) {
  std::mt19937 random(shape.front());
  std::uniform_real_distribution<double> uniform(low, high);
  return array(shape, type, [&](auto) { return uniform(random); });
}

// The rows of a matrix along an axis.
std::vector<Values> rows_of(const Array& x, int axis) {
  const Values values = x.values();
  const std::int64_t columns = x.shape()[1];
  std::vector<Values> rows(x.shape()[1 - axis]);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    rows[axis == 1 ? i / columns : i % columns].push_back(values[i]);
  }
  return rows;
}

template <class Reduce>
Values each_row(const Array& x, int axis, const Reduce& reduce) {
  const std::vector<Values> rows = rows_of(x, axis);
  return tabulate(std::ssize(rows), [&](auto i) { return reduce(rows[i]); });
}

double sum_of(const Values& row) { return std::accumulate(row.begin(), row.end(), 0.0); }

auto near(const Values& expected, double error = 2e-6) {
  return testing::Pointwise(testing::DoubleNear(error), expected);
}

// A shape and an axis for each way of tiling: short, ragged and long rows, and likewise columns.
std::vector<std::pair<Sizes, int>> layouts() {
  std::vector<std::pair<Sizes, int>> all{
      {{19, 10}, 1}, {{3, 279}, 1}, {{2, 20001}, 1}, {{601, 37}, 0}};
  if (is_full_run()) {
    all.insert(all.end(),
               {{{9, 3}, 1}, {{17, 32}, 1}, {{1, 270001}, 1}, {{9, 1100}, 0}, {{5000, 3}, 0}});
  }
  return all;
}

class Reductions : public OnTarget {
 protected:
  // The caller does the comparing.
  Array output(const Operator& op, const std::vector<Array>& inputs) const {
    return checked(op, inputs, {.assemble = false, .compare = false}).outputs.at(0);
  }
  Array output(const Make& make, const Array& x, int axis) const {
    return output(make({x.shape().begin(), x.shape().end()}, x.type(), axis, target), {x});
  }
  Values result(const Make& make, const Array& x, int axis) const {
    return output(make, x, axis).values();
  }
};

TEST_P(Reductions, EachOperatorGivesItsKnownAnswer) {
  const Array x = Array::from_values({2, 3}, f32, {1, 2, 6, -4, 0, -4});
  EXPECT_THAT(result(along(ops::prod), x, -1), ElementsAre(12, 0));
  EXPECT_THAT(result(along(ops::min), x, -1), ElementsAre(1, -4));
  EXPECT_THAT(result(along(ops::mean), x, -1), near({3, -8.0 / 3}));
  EXPECT_THAT(result(ops::argmin, x, 1), ElementsAre(0, 0));
  EXPECT_THAT(result(along(ops::all), x, 0), ElementsAre(1, 0, 1));
  const Array flags = Array::from_values({3, 2}, f32, {0, -0.0, 0, nan, -1e-40, 0});
  EXPECT_THAT(result(along(ops::any), flags, 1), ElementsAre(0, 1, 1));
  EXPECT_THAT(result(along(ops::any), Array::from_values({2, 2}, boolean, {0, 0, 0, 1}), 1),
              ElementsAre(0, 1));
}

TEST_P(Reductions, SumsAndMomentsOnEveryTiling) {
  for (const auto& [shape, axis] : layouts()) {
    SCOPED_TRACE(testing::PrintToString(shape));
    const Array x = noise(shape);
    const auto count = static_cast<double>(shape[axis]);
    EXPECT_THAT(result(along(ops::mean), x, axis),
                near(each_row(x, axis, [&](const Values& row) { return sum_of(row) / count; })));
    EXPECT_THAT(result(along(ops::var), x, axis), near(each_row(x, axis, [&](Values row) {
                  const double mean = sum_of(row) / count;
                  for (double& value : row) value = (value - mean) * (value - mean);
                  return sum_of(row) / count;
                })));
    const Values logarithms = each_row(x, axis, [](Values row) {
      for (double& value : row) value = std::exp(value);
      return std::log(sum_of(row));
    });
    EXPECT_THAT(result(along(ops::logsumexp), x, axis), near(logarithms, 4e-6));
  }
}

TEST_P(Reductions, ExtremesOnEveryTilingWithTiesInfinitiesAndNan) {
  for (const auto& [shape, axis] : layouts()) {
    SCOPED_TRACE(testing::PrintToString(shape));
    // Few values, so that most rows tie. The first row is all -inf, and the last has two NaN.
    const std::int64_t length = shape[axis];
    const Array x = array(shape, f32, [&, &shape = shape, axis = axis](std::int64_t i) {
      const Sizes at{i / shape[1], i % shape[1]};
      if (at[1 - axis] + 1 == shape[1 - axis] &&
          (at[axis] == length / 2 || at[axis] == length - 1)) {
        return nan;
      }
      return at[1 - axis] == 0 ? -inf : static_cast<double>(i * 7919 % 10007 % 23);
    });
    const auto first = [](const Values& row) {
      const auto found = std::ranges::find_if(row, [](double v) { return std::isnan(v); });
      return (found != row.end() ? found : std::ranges::max_element(row)) - row.begin();
    };
    EXPECT_EQ(result(ops::argmax, x, axis), each_row(x, axis, first));
    EXPECT_THAT(result(along(ops::max), x, axis),
                same_values(each_row(x, axis, [&](const Values& row) { return row[first(row)]; })));
  }
}

TEST_P(Reductions, ScansOnEveryTiling) {
  for (const auto& [shape, axis] : layouts()) {
    SCOPED_TRACE(testing::PrintToString(shape));
    const Array a = noise(shape, f32, 0.5, 1);
    const Array b = array(shape, f32, [](auto i) { return i * 31 % 9 - 4; });
    const Array state = noise({shape[1 - axis]});
    std::vector<Values> sums = rows_of(b, axis);
    for (Values& row : sums) std::partial_sum(row.begin(), row.end(), row.begin());
    EXPECT_EQ(rows_of(output(ops::cumsum, b, axis), axis), sums);

    const Operator op = ops::linear_recurrence({shape[0], shape[1]}, f32, axis, target, true);
    const std::vector<Values> got = rows_of(output(op, {a, b, state}), axis);
    const std::vector<Values> gains = rows_of(a, axis);
    std::vector<Values> want = rows_of(b, axis);
    for (std::size_t row = 0; row < want.size(); ++row) {
      double h = state.values()[row];
      for (std::size_t t = 0; t < want[row].size(); ++t) h = want[row][t] += gains[row][t] * h;
      EXPECT_THAT(got[row], near(want[row], 1e-5));
    }
  }
}

TEST_P(Reductions, TheRecurrenceStartsAtZero) {
  const Array twos = Array::from_values({5}, f16, Values(5, 2));
  const Array b = Array::from_values({5}, f16, {1, 0, 0, 1, 1});
  EXPECT_THAT(output(recurrence({5}, f16, 0, target), {twos, b}).values(),
              ElementsAre(1, 2, 4, 9, 19));
  EXPECT_THROW(recurrence({5}, i32, 0, target), InputError);
  checked(recurrence({2, 3000}, f32, 1, target));
}

TEST_P(Reductions, TheLastOfEqualExtremesCanWin) {
  const Tensor x = placeholder("x", {2, 70}, f32);
  const Var k = reduce_axis("k", 70);
  const Tensor last = compute("last", {2}, [&](Var i) {
    return reduce(Reducer::argmax(f32, /*last=*/true), {x(i, k), k}, k)[1];
  });
  const Array values = array({2, 70}, f32, [](auto i) { return i >= 70 ? -inf : (i % 29 == 6); });
  EXPECT_THAT(output(auto_schedule({x, last}, target), {values}).values(), ElementsAre(64, 69));
}

TEST_P(Reductions, NarrowFloatsAccumulateInF32AndLongSumsDoNotDrift) {
  const Array halves = Array::from_values({4}, f16, {40000, 40000, -40000, -40000});
  EXPECT_THAT(result(along(ops::sum), halves, 0), ElementsAre(0));
  // One f32 chain would be off by 1e-3.
  for (const auto& [shape, axis] : {std::pair(Sizes{1, 300000}, 1), {{100000, 2}, 0}}) {
    const Array tenths = array(shape, f32, [](auto) { return 0.1; });
    EXPECT_THAT(result(along(ops::mean), tenths, axis), Each(testing::DoubleNear(0.1, 1e-6)));
  }
}

TEST_P(Reductions, VarianceIsCentredAndLogsumexpKeepsInfinities) {
  const auto jitter = [](auto i) { return 1e4 + (i % 2 == 0 ? 1 : -1); };
  EXPECT_THAT(result(along(ops::var), array({4}, f32, jitter), 0), ElementsAre(1));
  EXPECT_THAT(result(along(ops::var), array({40000}, f32, jitter), 0), near({1}, 1e-3));
  const Array x =
      Array::from_values({5, 2}, f32, {-inf, -inf, 0, inf, inf, inf, nan, 1, 1e4, -inf});
  for (const Shape& shape : {Shape{5, 2}, Shape{5, Var("n")}}) {
    EXPECT_THAT(output(ops::logsumexp(shape, f32, {1}, target), {x}).values(),
                same_values({-inf, inf, inf, nan, 1e4}));
  }
}

TEST_P(Reductions, AnyAxesAndTypes) {
  for (const ops::Axes& axes : std::vector<ops::Axes>{{0, 2}, {1, 2}, {0, 1, 2}, {}}) {
    checked(ops::var({5, 6, 20}, f32, axes, target));
  }
  checked(ops::sum({3, 70}, boolean, {1}, target));
  checked(ops::sum({70, 3}, c64, {0}, target));
  checked(ops::cumsum({3, 70}, c64, 1, target));
  checked(ops::argmax({700, 6}, i16, 0, target));
  checked(ops::cumsum({2, 41}, i64, 1, target));
}

TEST_P(Reductions, OneKernelServesEverySize) {
  for (const int axis : {1, 0}) {
    const Kernel kernel =
        compile(ops::sum({Var("m"), Var("n")}, i32, {axis}, target), target, where_it_can_run);
    for (const Sizes& shape : std::vector<Sizes>{{5, 12}, {0, 4}, {3, 0}, {2, 70001}, {601, 45}}) {
      const Array x = array(shape, i32, [](auto i) { return i % 101; });
      const Array y({shape[1 - axis]}, i64, device);
      kernel(x.to(device), y);
      EXPECT_EQ(y.to({}).values(), each_row(x, axis, sum_of));
    }
  }
}

TEST_P(Reductions, AnEmptyAxisGivesTheIdentityOrAnError) {
  const Array empty({3, 0}, f32);
  const Array sums = Array::from_values({3}, f32, {99, 99, 99}).to(device);
  compile(ops::sum({3, 0}, f32, {1}, target), target, where_it_can_run)(empty.to(device), sums);
  EXPECT_THAT(sums.values(), ElementsAre(0, 0, 0));
  EXPECT_THAT(output(ops::max({3, Var("n")}, f32, {1}, target), {empty}).values(), Each(-inf));
  EXPECT_THAT(result(along(ops::all), empty, 1), ElementsAre(1, 1, 1));
  EXPECT_THROW(ops::argmax({3, 0}, f32, 1, target), InputError);
  EXPECT_THROW(check(ops::argmax({3, Var("n")}, f32, 1, target), target, {empty}), InputError);
  EXPECT_THROW(ops::sum({3, 4}, f32, {1, -1}, target), InputError);
}

TEST_P(Reductions, ViewsMayStepBackwardsOrStartOffAlignment) {
  const Array buffer = array({16}, f32, std::identity());
  float* const b = buffer.data<float>();
  EXPECT_THAT(result(ops::cumsum, Array::view(b + 2, {2, 3}, f32, {}, {3, -1}), 1),
              ElementsAre(2, 3, 3, 5, 9, 12));
  const Make sum = along(ops::sum);
  EXPECT_THAT(result(sum, Array::view(b, {2, 5}, f32), 1), ElementsAre(10, 35));
  EXPECT_THAT(result(sum, Array::view(b + 3, {4}, f32), 0), ElementsAre(18));
  EXPECT_THAT(result(sum, Array::view(b, {1, 5}, f32, {}, {999, 1}), 1), ElementsAre(10));
}

TEST_P(Reductions, OffsetsPastTwoToThe31) {
  const std::int64_t stride = std::int64_t{1} << 30;
  const Array pages({2 * stride + 4}, u8, device);  // Only three of its pages are ever touched.
  for (int row = 0; row < 3; ++row) {
    pages.slice(0, row * stride, row * stride + 4).copy_from(array({4}, u8, [&](auto) {
      return row + 1;
    }));
  }
  const Array sums({3}, u64, device);
  compile(ops::sum({3, 4}, u8, {1}, target), target, where_it_can_run)(
      Array::view(pages.data(), {3, 4}, u8, device, {stride, 1}), sums);
  EXPECT_THAT(sums.values(), ElementsAre(4, 8, 12));
}

TEST_P(Reductions, TheWorkspaceIsASmallShareOfTheInput) {
  std::vector<Named> all = row_operators();
  all.push_back({"softmax", ops::softmax});
  for (const auto& [name, make] : all) {
    for (const auto& [shape, axis] : {std::pair(Sizes{2, 1 << 23}, 1), {{1 << 16, 256}, 0}}) {
      const Operator op = make({shape[0], shape[1]}, f32, axis, target);
      std::vector<Array> arrays;
      for (const Parameter& parameter : op.variants()[0].parameters) {
        Sizes sizes;
        for (const Expr& size : parameter.tensor.shape()) sizes.push_back(size.constant().value());
        arrays.emplace_back(sizes, parameter.tensor.type());
      }
      const std::vector<Argument> arguments(arrays.begin(), arrays.end());
      EXPECT_LE(compile(op, target, {.emulate = true}).workspace_bytes(arguments),
                shape[0] * shape[1] * f32.bytes() / 50)
          << name << " along " << axis;
    }
  }
}

// The same row, alone and then last among others.
TEST_P(Reductions, AnInvariantTargetGivesARowTheSameBitsInAnyBatch) {
  const Target invariant(GetParam() + ",invariant");
  std::vector<Named> all{{"softmax", ops::softmax}, {"sum", along(ops::sum)}};
  if (is_full_run()) all.insert(all.end(), {{"var", along(ops::var)}, {"cumsum", ops::cumsum}});
  for (const auto& [name, make] : all) {
    for (const auto& [length, axis] : {std::pair(21, 1), {300, 1}, {700, 0}}) {
      const Values row = noise({length}).values();
      std::vector<Values> results;
      for (const std::int64_t batch : {1, 12}) {
        const Sizes shape = axis == 1 ? Sizes{batch, length} : Sizes{length, batch};
        const Array x = array(shape, f32, [&, axis = axis](std::int64_t i) {
          const Sizes at{i / shape[1], i % shape[1]};
          return at[1 - axis] + 1 == batch ? row[at[axis]] : 0.5;
        });
        const CheckReport report = check(make({shape[0], shape[1]}, f32, axis, invariant),
                                         invariant, {x}, {.assemble = false, .compare = false});
        const Array& y = report.outputs.at(0);
        results.push_back(y.shape().size() == 2 ? rows_of(y, axis).back()
                                                : Values{y.values().back()});
      }
      EXPECT_EQ(results[0], results[1]) << name << " of " << length << " along " << axis;
    }
  }
}

// Short enough to be fetched whole, too long for that, and long enough to be cut into runs.
TEST(ReductionsOnCpu, LongRowsShareALoopWhateverTheirNumber) {
  const Kernel any_size = compile(ops::sum({Var("m"), Var("n")}, f32, {1}, "cpu"), "cpu");
  for (const Sizes& shape : {Sizes{131, 1027}, {67, 4099}, {33, 9001}}) {
    const Array x = array(shape, f32, [](auto i) { return i % 103; });
    for (const Kernel& kernel :
         {any_size, compile(ops::sum({shape[0], shape[1]}, f32, {1}, "cpu"), "cpu")}) {
      const Array y({shape[0]}, f32);
      kernel(x, y);
      EXPECT_EQ(y.values(), each_row(x, 1, sum_of));
    }
  }
}

class GpuReductions : public Reductions {
 protected:
  // Holds the traffic to 1.05 times the tensors' bytes.
  CheckReport frugal(const Make& make, const Sizes& shape, int axis) const {
    const Operator op = make({shape[0], shape[1]}, f32, axis, target);
    const std::vector<Array> inputs(op.variants()[0].parameters.size() - 1, noise(shape));
    CheckReport report = checked(op, inputs, {.emulate = true, .compare = false});
    const Counters counters = report.counters.value();
    const Array& y = report.outputs.at(0);
    const auto least =
        std::ssize(inputs) * inputs[0].size() * f32.bytes() + y.size() * y.type().bytes();
    EXPECT_LE(20 * (counters.global_read_bytes + counters.global_written_bytes), 21 * least);
    EXPECT_LE(20 * counters.sectors, 21 * counters.min_sectors);
    // SPIR-V has no assembler until a chip is named.
    if (target.device_kind() != Device::Kind::opencl) EXPECT_EQ(report.spill_bytes, 0);
    return report;
  }
};

TEST_P(GpuReductions, TheEmulatorSeesOneFrugalKernelForEachRowOperator) {
  for (const auto& [name, make] : row_operators()) {
    for (const std::int64_t n : is_full_run() ? Sizes{32, 1000, 8192, 32768, 50000} : Sizes{8192}) {
      SCOPED_TRACE(name + " " + std::to_string(n));
      EXPECT_EQ(frugal(make, {n > 1000 ? 2 : 16, n}, 1).kernels, 1);
    }
  }
}

TEST_P(GpuReductions, TheEmulatorSeesCoalescedColumns) {
  for (const auto& [name, make] : row_operators()) {
    if (!is_full_run() && name != "argmax" && name != "var") continue;
    for (const Sizes& shape : {Sizes{200, 64}, Sizes{1100, 32}}) {
      SCOPED_TRACE(name + " " + testing::PrintToString(shape));
      EXPECT_EQ(frugal(make, shape, 0).kernels, 1);
    }
  }
}

TEST_P(GpuReductions, TheEmulatorSeesFewLongRowsSplitAmongBlocks) {
  EXPECT_EQ(frugal(ops::argmax, {1, 100000}, 1).kernels, 2);
  EXPECT_EQ(frugal(along(ops::sum), {5000, 16}, 0).kernels, 2);
  const auto splits = [](std::int64_t rows, const Target& on) {
    const std::string text = emit(ops::sum({rows, 100000}, f32, {1}, on), on, Format::ir);
    return text.find("kernel sum_partial") != std::string::npos;
  };
  EXPECT_FALSE(splits(1000, target));
  EXPECT_FALSE(splits(1, GetParam() + ",invariant"));
}

// The emulator would take hours over so many elements, and so would a stand-in GPU.
std::vector<std::string> targets_with_devices() {
  std::vector<std::string> names = target_names();
  std::erase_if(names, [](const std::string& name) {
    const Target target(name);
    return !target.has_device() || devices(target.device_kind())[0].name.starts_with("Stand-in");
  });
  return names;
}

class Long : public OnTarget {};

TEST_P(Long, ARowMayBeLongerThanTwoToThe31) {
  const Tensor x = placeholder("x", {Var("n")}, i8);
  const Var k = reduce_axis("k", x.shape()[0]);
  const Tensor y = compute("y", {}, [&] { return reduce_sum(cast(i64, x(k)), k); });
  Schedule by_hand({y});
  const auto [part, element] = by_hand[y].split(k, 1024);
  spread(by_hand[y], part, block_x);
  spread(by_hand[y], element, thread_x);
  std::vector<Operator> schedules{{by_hand, {x, y}}};
  if (is_full_run()) schedules.push_back(auto_schedule({x, y}, target));

  const Array one = Array::from_values({1}, i8, {1}).to(device);
  const Array sum({}, i64, device);
  for (const Operator& op : schedules) {
    for (const std::int64_t length : {(1LL << 31) - 1, (1LL << 31) + 5}) {
      compile(op, target)(one.broadcast({length}), sum);
      EXPECT_THAT(sum.to({}).values(), ElementsAre(length));
    }
  }
}

TEST_P(Long, SoftmaxReachesARowPastTwoToThe31) {
  if (!is_full_run()) return;  // It takes 8 GiB.
  const std::int64_t rows = (1 << 21) + 1;
  const Array zeros({rows, 1024}, f16);
  std::fill_n(zeros.data<std::uint16_t>(), zeros.size(), 0);
  const Array y({rows, 1024}, f16, device);
  compile(ops::softmax({rows, 1024}, f16, 1, target), target)(
      target.is_gpu() ? zeros.to(device) : zeros, y);
  const Array result = target.is_gpu() ? y.to({}) : y;
  constexpr std::uint16_t two_to_the_minus_ten = 0x1400;
  const std::span bits(result.data<std::uint16_t>(), result.size());
  EXPECT_EQ(std::ranges::count(bits, two_to_the_minus_ten), result.size());
}

WARPFOLD_ON_TARGETS(Reductions, true);
WARPFOLD_ON_TARGETS(GpuReductions, false);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Long);
INSTANTIATE_TEST_SUITE_P(On, Long, testing::ValuesIn(targets_with_devices()), test_name);

}  // namespace
}  // namespace warpfold::test
