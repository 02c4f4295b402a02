// Gathers, scatters and segment reductions, against plain loops.
#include <warpfold/error.h>
#include <warpfold/ops/indexing.h>

#include <algorithm>
#include <numeric>

#include "tests/support/on_targets.h"
#include "tests/support/stray_index.h"

namespace warpfold::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Sizes = std::vector<std::int64_t>;

// Three dimensions, as those before an axis, the axis and those after it.
struct Along {
  Sizes with(std::int64_t size) const {
    Sizes result = sizes;
    result[axis] = size;
    return result;
  }
  std::int64_t length() const { return sizes[axis]; }
  std::int64_t inner() const { return axis == 0 ? sizes[1] * sizes[2] : axis == 1 ? sizes[2] : 1; }
  std::int64_t count(std::int64_t size) const {
    return sizes[0] * sizes[1] * sizes[2] / length() * size;
  }
  // In a tensor whose axis has `size` elements.
  std::int64_t position(std::int64_t flat, std::int64_t size) const {
    return flat / inner() % size;
  }
  std::int64_t moved(std::int64_t flat, std::int64_t size, std::int64_t to,
                     std::int64_t new_size) const {
    return (flat / inner() / size * new_size + to) * inner() + flat % inner();
  }

  Sizes sizes;
  int axis;
};

Shape shape_of(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }
double datum(std::int64_t i) { return static_cast<double>(i * 37 % 23 - 11); }

class Indexing : public OnTarget {
 protected:
  static std::vector<Along> cases() { return {{{7, 2, 20}, 0}, {{3, 6, 9}, 1}, {{2, 3, 11}, 2}}; }
};

TEST_P(Indexing, GathersAndScattersSlicesAndElements) {
  constexpr std::int64_t picks = 13;
  for (const Along& data : cases()) {
    for (const bool slices : {true, false}) {
      SCOPED_TRACE(testing::Message() << "axis " << data.axis << ", slices " << slices);
      const Sizes sizes = slices ? Sizes{picks} : data.with(picks);
      const auto index = [&](std::int64_t i) { return i * i % data.length(); };
      const auto source = [&](std::int64_t i) {
        return data.moved(i, picks, index(slices ? data.position(i, picks) : i), data.length());
      };
      const Array x = array(data.sizes, f32, datum);
      const Array indices = array(sizes, i64, index);
      EXPECT_EQ(checked(ops::gather(shape_of(data.sizes), shape_of(sizes), f32, data.axis, target),
                        {x, indices})
                    .outputs[0]
                    .values(),
                tabulate(data.count(picks), [&](auto i) { return datum(source(i)); }));

      Values expected = x.values();
      for (std::int64_t i = 0; i < data.count(picks); ++i) {
        expected[source(i)] = (slices ? expected[source(i)] : 0) + static_cast<double>(i);
      }
      const Operator op = ops::scatter(shape_of(data.sizes), shape_of(sizes), f32, data.axis - 3,
                                       slices ? Reducer::sum(f32) : Reducer::last(f32), target);
      const Array updates = array(data.with(picks), f32, std::identity());
      EXPECT_EQ(checked(op, {x, indices, updates}).outputs[0].values(), expected);
    }
  }
}

TEST_P(Indexing, ReducesSegmentsByOffsetsAndByIds) {
  for (const Along& data : cases()) {
    SCOPED_TRACE(data.axis);
    const Values offsets{0, 1, 1, 4, static_cast<double>(data.length())};
    const auto id = [](std::int64_t i) { return i < 1 ? 0 : i < 4 ? 2 : 3; };
    const Array x = array(data.sizes, f32, datum);
    Values peaks(data.count(4), -inf);
    Values places(peaks.size(), 0x1p63);
    for (std::int64_t i = 0; i < x.size(); ++i) {
      const std::int64_t position = data.position(i, data.length());
      const std::int64_t segment = data.moved(i, data.length(), id(position), 4);
      if (datum(i) > peaks[segment]) places[segment] = static_cast<double>(position);
      peaks[segment] = std::max(peaks[segment], datum(i));
    }
    const Shape shape = shape_of(data.sizes);
    for (const CheckReport& report :
         {checked(ops::segment_reduce(shape, 5, f32, data.axis, Reducer::argmax(f32), target),
                  {x, Array::from_values({5}, i64, offsets)}),
          checked(
              ops::segment_reduce_by_ids(shape, 4, f32, data.axis, Reducer::argmax(f32), target),
              {x, array({data.length()}, i64, id)})}) {
      EXPECT_EQ(report.outputs[0].values(), peaks);
      EXPECT_EQ(report.outputs[1].values(), places);
    }
  }
}

TEST_P(Indexing, SumsLongSegmentsOfHalvesInF32) {
  const Operator op = ops::segment_reduce({4100}, 3, f16, 0, Reducer::sum(f32), target);
  const Array ones = array({4100}, f16, [](auto) { return 1; });
  const Array offsets = Array::from_values({3}, i64, Values{1, 4097, 4100});
  EXPECT_EQ(checked(op, {ones, offsets}).outputs[0].values(), (Values{4096, 3}));
}

TEST_P(Indexing, TakesRunTimeSizes) {
  const Var rows("rows");
  const Var width("width");
  const Var count("count");
  const Array x = array({3, 2}, i32, std::identity());
  const Array indices = Array::from_values({3}, i64, Values{2, 0, 2});
  EXPECT_EQ(checked(ops::gather({rows, width}, {count}, i32, 0, target), {x, indices})
                .outputs[0]
                .values(),
            (Values{4, 5, 0, 1, 4, 5}));
  EXPECT_EQ(checked(ops::scatter({rows, width}, {count}, i32, 0, Reducer::sum(i32), target),
                    {x, indices, x})
                .outputs[0]
                .values(),
            (Values{2, 4, 2, 3, 8, 11}));
  EXPECT_EQ(checked(ops::segment_reduce({rows, width}, count, i32, 0, Reducer::sum(i32), target),
                    {x, Array::from_values({3}, i64, Values{0, 2, 3})})
                .outputs[0]
                .values(),
            (Values{2, 4, 4, 5}));
}

TEST_P(Indexing, ReportsIndicesAndOffsetsOutOfRange) {
  const Array x = array({4, 8}, f32, datum);
  for (const double bad : {-1, 5}) {
    const Array indices = Array::from_values({2}, i64, Values{0, bad});
    for (const Operator& op : {ops::gather({4, 8}, {2}, f32, 0, target),
                               ops::segment_reduce({4, 8}, 2, f32, 0, Reducer::sum(f32), target)}) {
      EXPECT_TRUE(strays(op, target, {x, indices}));
    }
  }
}

WARPFOLD_ON_TARGETS(Indexing, true);

TEST(IndexingOnCpu, OnlyAGatherTooLargeForTheSharedCacheIsWrittenPastIt) {
  constexpr std::int64_t width = 1024;
  const std::int64_t rows = 64 * Target("cpu").cache_bytes() / f32.bytes() / width;
  const auto gather = [](std::int64_t n) { return ops::gather({2, width}, {n}, f32, 0, "cpu"); };
  EXPECT_THAT(emit(gather(rows / 2), "cpu", Format::ir), testing::Not(HasSubstr("streaming")));
  EXPECT_THAT(emit(gather(rows), "cpu", Format::ir), HasSubstr("streaming"));

  const Array x({2, width}, f32);
  const Array indices({rows}, i64);
  const Array y({rows, width}, f32);
  std::iota(x.data<float>(), x.data<float>() + x.size(), 1.0F);
  for (std::int64_t i = 0; i < rows; ++i) indices.data<std::int64_t>()[i] = i % 2;
  compile(gather(rows), "cpu")(x, indices, y);
  for (std::int64_t i = 0; i < y.size(); i += x.size()) {
    ASSERT_TRUE(std::equal(x.data<float>(), x.data<float>() + x.size(), y.data<float>() + i)) << i;
  }
}

TEST(IndexingArguments, AreChecked) {
  EXPECT_THAT([] { ops::gather({4, 8}, {3, 2}, f32, 1, "cpu"); },
              ThrowsMessage<InputError>(HasSubstr("sizes off the axis")));
  EXPECT_THAT([] { ops::gather({4, 8}, {3}, f32, 2, "cpu"); },
              ThrowsMessage<InputError>(HasSubstr("no axis 2")));
  const Reducer pair({0.0F, 0.0F}, [](const Tuple& a, const Tuple&) { return a; });
  EXPECT_THAT([&] { ops::scatter({4}, {3}, f32, 0, pair, "cpu"); },
              ThrowsMessage<InputError>(HasSubstr("a reducer of one value")));
}

}  // namespace
}  // namespace warpfold::test
