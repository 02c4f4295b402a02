#include <cmath>
#include <random>
#include <set>

#include "runtime/arrays/layout.h"
#include "tests/runtime/plans.h"

namespace warpfold::runtime {
namespace {

using testing::ElementsAre;

TEST(Array, IsRowMajorAndAligned) {
  const Array array({2, 3, 5}, f16);
  EXPECT_THAT(array.strides(), ElementsAre(15, 5, 1));
  EXPECT_EQ(array.size(), 30);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(array.data()) % 256, 0);
  EXPECT_TRUE(Array({3, 0}, f32).values().empty());
  EXPECT_THAT(Array::from_values({}, i64, {-7}).values(), ElementsAre(-7));
}

TEST(Array, ConvertsValuesAsCastDoes) {
  const auto converted = [](DType type) {
    return Array::from_values({5}, type, {-1e30, -2.9, NAN, 257, 1e30}).values();
  };
  EXPECT_THAT(converted(i8), ElementsAre(-128, -2, 0, 127, 127));
  EXPECT_THAT(converted(u16), ElementsAre(0, 0, 0, 257, 65535));
  EXPECT_THAT(converted(i64), ElementsAre(-0x1p63, -2, 0, 257, 0x1p63));
  EXPECT_THAT(converted(u64), ElementsAre(0, 0, 0, 257, 0x1p64));
  EXPECT_THAT(converted(boolean), ElementsAre(1, 1, 1, 1, 1));
  EXPECT_EQ(converted(bf16)[3], 256);
}

TEST(Array, CopiesAnyViewInRowMajorOrder) {
  const Array base = Array::from_values({2, 3}, f32, {0, 1, 2, 3, 4, 5});
  auto* data = base.data<float>();
  EXPECT_THAT(Array::view(data, {3, 2}, f32, {}, {1, 3}).values(), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(Array::view(data + 1, {3}, f32, {}, {0}).values(), ElementsAre(1, 1, 1));
  base.copy_from(Array::view(data + 2, {2, 3}, f32, {}, {3, -1}));
  EXPECT_THAT(base.values(), ElementsAre(2, 1, 0, 5, 4, 3));
}

TEST(Array, RefusesWhatCannotExist) {
  float data = 0;
  EXPECT_THAT([] { Array({2, -1}, f32); }, fails_with("f32 [2, -1]: a size is negative"));
  EXPECT_THAT([] { Array({1LL << 31, 1LL << 31}, f32); }, fails_with("too large"));
  EXPECT_THAT([] { Array({1}, DType{DType::Kind::sint, 24}); }, fails_with("unknown type 'i24'"));
  EXPECT_THAT([] { Array({1}, f32, {Device::Kind::cpu, 1}); }, fails_with("no device cpu:1"));
  EXPECT_THAT([] { Array::view(nullptr, {1}, f32); }, fails_with("pointer is null"));
  EXPECT_THAT([&] { Array::view(&data, {1}, f32, {}, {1, 1}); }, fails_with("strides [1, 1]"));
  EXPECT_THAT([] { Array::from_values({2}, f32, {1}); }, fails_with("takes 2 values, not 1"));
  EXPECT_THAT([] { Array().values(); }, fails_with("no data"));
  EXPECT_THAT([] { Array({2}, f32).copy_from(Array({2}, f64)); }, fails_with("f64 [2] into"));
  EXPECT_THAT([&] { Array::view(&data, {2}, f32, {}, {0}).copy_from(Array({2}, f32)); },
              fails_with("not row-major"));
}

TEST(Event, NeedsToBeRecordedBeforeItIsTimed) {
  Event start{Device{}};
  Event end{Device{}};
  start.record();
  EXPECT_THAT([&] { end.milliseconds_since(start); }, fails_with("Record both"));
  end.record();
  EXPECT_GE(end.milliseconds_since(start), 0);
}

TEST(Formula, FloorsAndNeverTraps) {
  using Op = Formula::Op;
  const auto value = [](Op op, std::int64_t a, std::int64_t b) {
    return apply(op, {slot(0), constant(b)}).evaluate(&a);
  };
  EXPECT_EQ(value(Op::div, -7, 2), -4);
  EXPECT_EQ(value(Op::mod, -7, 2), 1);
  EXPECT_EQ(value(Op::mod, 7, -2), -1);
  EXPECT_EQ(value(Op::div, 7, 0), 0);
  EXPECT_EQ(value(Op::div, INT64_MIN, -1), INT64_MIN);
  EXPECT_EQ(value(Op::sub, 3, 5), -2);
  EXPECT_EQ(value(Op::lt, 3, 5), 1);
  EXPECT_EQ(Formula{}.evaluate(nullptr), 0);
  for (const int condition : {0, 1}) {
    const Formula choice = apply(Op::select, {constant(condition), constant(20), constant(30)});
    EXPECT_EQ(apply(Op::add, {constant(1), choice}).evaluate(nullptr), condition ? 21 : 31);
  }
  Formula deep = constant(0);
  for (int i = 0; i < 300; ++i) deep = apply(Op::add, {constant(1), deep});
  EXPECT_EQ(deep.evaluate(nullptr), 300);
}

/// A small layout with the address of each of its bytes.
struct Enumerated {
  explicit Enumerated(std::mt19937& random) {
    const auto pick = [&](int low, int high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    element_bytes = 1 << pick(0, 2);
    address = 4096 + pick(0, 12) * element_bytes;
    for (int byte = 0; byte < element_bytes; ++byte) bytes.insert(address + byte);
    for (int rank = pick(0, 3); rank > 0; --rank) {
      shape.push_back(pick(1, 3));
      strides.push_back(pick(-9, 9));
      for (const std::int64_t byte : std::multiset(bytes)) {
        for (int i = 1; i < shape.back(); ++i)
          bytes.insert(byte + i * strides.back() * element_bytes);
      }
    }
  }
  Layout layout() const { return {address, element_bytes, shape, strides.data()}; }

  std::int64_t address;
  int element_bytes;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::multiset<std::int64_t> bytes;
};

TEST(Layout, OverlapAgreesWithListingEveryByte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  for (int trial = 0; trial < 5000; ++trial) {
    const Enumerated a(random);
    const Enumerated b(random);
    const bool shared = std::ranges::any_of(a.bytes, [&](auto at) { return b.bytes.contains(at); });
    ASSERT_EQ(overlap(a.layout(), b.layout()), shared) << trial;
    ASSERT_EQ(overlaps_itself(a.layout()), std::ranges::adjacent_find(a.bytes) != a.bytes.end())
        << trial;
  }
}

TEST(Layout, TellsApartTheHalvesOfAHugeMatrix) {
  const std::array<std::int64_t, 2> shape{1 << 20, 1 << 19};
  const std::array<std::int64_t, 2> halves{1 << 20, 1};
  const std::array<std::int64_t, 2> alternate{1 << 20, 2};
  EXPECT_FALSE(overlap({0, 4, shape, halves.data()}, {4 << 19, 4, shape, halves.data()}));
  EXPECT_TRUE(overlap({4, 4, shape, halves.data()}, {4 << 19, 4, shape, halves.data()}));
  EXPECT_FALSE(overlap({0, 4, shape, alternate.data()}, {4, 4, shape, alternate.data()}));
}

}  // namespace
}  // namespace warpfold::runtime
