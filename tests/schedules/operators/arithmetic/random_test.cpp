// Counter-based random numbers.
#include <warpfold/error.h>
#include <warpfold/random.h>

#include <cmath>
#include <numbers>

#include "tests/support/on_targets.h"

namespace warpfold::test {
namespace {

// Bits, uniform numbers in three types, normal ones, and the second word of Philox.
std::vector<Array> draw(const Target& target, std::int64_t count, std::int64_t seed,
                        std::int64_t stream) {
  const Var key("seed", i64);
  const Var step("stream", i64);
  const auto y = compute("y", {count}, [&](Var i) {
    return Tuple{
        random_bits(key, i, step),          random_uniform(key, i, step),
        random_uniform(key, i, step, bf16), random_uniform(key, i, step, f64),
        random_normal(key, i, step),        philox({i, 0, step, step >> 32}, {key, key >> 32})[1]};
  });
  const CheckReport report =
      check(auto_schedule({key, step, y[0], y[1], y[2], y[3], y[4], y[5]}, target), target,
            {seed, stream}, {.assemble = false, .compare = count < 1000, .verify = true});
  EXPECT_TRUE(report.ok) << report.to_string();
  return report.outputs;
}

class Random : public OnTarget {};

// From the file kat_vectors of Random123.
TEST_P(Random, GivesPhiloxsKnownAnswers) {
  constexpr double ones = 0xffffffff;
  const Array operands =
      Array::from_values({3, 6}, u32,
                         {0, 0, 0, 0, 0, 0, ones, ones, ones, ones, ones, ones, 0x243f6a88,
                          0x85a308d3, 0x13198a2e, 0x03707344, 0xa4093822, 0x299f31d0});
  const Tensor x = placeholder("x", {3, 6}, u32);
  const auto y = compute("y", {3}, [&](Var i) {
    const auto words = philox({x(i, 0), x(i, 1), x(i, 2), x(i, 3)}, {x(i, 4), x(i, 5)});
    const auto joined = [&](int low) { return cast(u64, x(i, low + 1)) << 32 | x(i, low); };
    return Tuple{words[0], words[1], words[2], words[3],
                 random_bits(joined(4), joined(0), joined(2))};
  });
  const auto got =
      checked(auto_schedule({x, y[0], y[1], y[2], y[3], y[4]}, target), {operands}).outputs;
  EXPECT_EQ(got[0].values(), (Values{0x6627e8d5, 0x408f276d, 0xd16cfe09}));
  EXPECT_EQ(got[1].values(), (Values{0xe169c58d, 0x41c83b0e, 0x94fdcceb}));
  EXPECT_EQ(got[2].values(), (Values{0xbc57ac4c, 0xa20bc7c6, 0x5001e420}));
  EXPECT_EQ(got[3].values(), (Values{0x9b00dbd8, 0x6d5451fd, 0x24126ea1}));
  EXPECT_EQ(got[4].values(), got[0].values());
}

TEST_P(Random, GivesTheSameBitsAsACpuThatFusesAllItCan) {
  static const std::vector<Array> expected = draw("cpu,math=fast", 500, -3, 1LL << 40);
  const std::vector<Array> got = draw(target, 500, -3, 1LL << 40);
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_EQ(got[i].values(), expected[i].values()) << i;
}

WARPFOLD_ON_TARGETS(Random, true);

TEST(RandomNumbers, FollowFromTheWordsAndHaveTheirDistributions) {
  constexpr int count = 200000;
  const std::vector<Array> drawn = draw("cpu", count, 12345, 7);
  std::vector<Values> columns;
  for (const Array& column : drawn) columns.push_back(column.values());
  for (int i = 0; i < count; ++i) {
    const double first = columns[0][i];
    const auto second = static_cast<std::uint32_t>(columns[5][i]);
    ASSERT_EQ(columns[1][i], std::floor(first / 0x1p8) / 0x1p24);
    ASSERT_EQ(columns[2][i], std::floor(first / 0x1p24) / 0x1p8);
    ASSERT_EQ(columns[3][i], (first * 0x1p21 + (second >> 11)) / 0x1p53);
    const double above_zero = static_cast<float>(static_cast<float>(first) + 0.5) / 0x1p32;
    const double angle = static_cast<std::int32_t>(second | 1) / 0x1p32 * std::numbers::pi;
    ASSERT_NEAR(columns[4][i], std::sqrt(-2 * std::log(above_zero)) * std::sin(angle), 2e-6);
  }
  // Kolmogorov and Smirnov's test, which a true sample fails once in a thousand.
  Values& normal = columns[4];
  std::ranges::sort(normal);
  for (int i = 0; i < count; ++i) {
    ASSERT_NEAR(std::erfc(-normal[i] / std::numbers::sqrt2) / 2, (i + 0.5) / count,
                1.95 / std::sqrt(count));
  }
}

TEST(RandomNumbers, RefuseOperandsThatAreNotIntegers) {
  EXPECT_THROW(random_bits(0.5, 1), InputError);
  EXPECT_THROW(random_uniform(1, 1, 0, i32), InputError);
}

}  // namespace
}  // namespace warpfold::test
