// What the emulator counts and the assemblers report for a GPU's products.

#include "tests/schedules/operators/products/products.h"

namespace warpfold::test {
namespace {

class ProductsInEmulator : public ProductTest {
 protected:
  Counters counted(const Operator& op, const Problem& problem) const {
    SCOPED_TRACE(problem.name());
    const Array a = whole_numbers(problem.a, problem.type, 1);
    const Array b = whole_numbers(problem.b, problem.type, 2);
    const CheckReport report = checked(op, {a, b}, {.emulate = true, .compare = false});
    EXPECT_TRUE(report.outputs.at(0).values() == plain_product(problem, a, b));
    EXPECT_EQ(report.spill_bytes.value_or(0), 0);
    const Counters counters = report.counters.value_or(Counters{});
    EXPECT_EQ(counters.sectors, counters.min_sectors);
    EXPECT_EQ(counters.narrowest_access, 16);
    return counters;
  }
};

// Run-time columns get the largest tile, whatever their number.
TEST_P(ProductsInEmulator, MainLoopIsCoalescedAndFreeOfConflictsAndSpills) {
  std::vector<Problem> problems{{{96, 40}, {40, 128}, f32, false, false, {128}}};
  if (is_full_run()) problems.push_back({{40, 96}, {128, 40}, f32, true, true, {128}});
  for (const Problem& problem : problems) {
    const Counters counters = counted(ops::matmul(problem.factors(), target), problem);
    EXPECT_EQ(counters.bank_conflicts, 0);
    EXPECT_LE(counters.barriers, 40 / 8 + 1);
    const std::int64_t without_reuse = std::int64_t{2} * 96 * 128 * 40 * f32.bytes();
    EXPECT_LE(counters.global_read_bytes, without_reuse / 32);
  }
}

TEST_P(ProductsInEmulator, HalvesAlongTheDepthAreReadInWholeSectors) {
  const Problem problem{{64, 32}, {64, 32}, f16, false, true};
  const CheckReport report = checked(ops::matmul(problem.factors(), target), {}, {.emulate = true});
  const Counters counters = report.counters.value();
  EXPECT_EQ(counters.sectors, counters.min_sectors);
  EXPECT_EQ(counters.bank_conflicts, 0);
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
}

TEST_P(ProductsInEmulator, MaxPlusIsCoalescedAndFreeOfConflictsAndSpills) {
  const Problem problem{{32, 24}, {24, 64}, f32, false, false, {32, 64}};
  const ops::Semiring semiring = ops::Semiring::max_plus(f32);
  const std::vector<Array> inputs{whole_numbers(problem.a, f32, 1),
                                  whole_numbers(problem.b, f32, 2)};
  for (const bool argmax : {false, true}) {
    if (!argmax && !is_full_run()) continue;
    const Operator op = argmax ? ops::matmul_with_argmax(problem.factors(), semiring, target)
                               : ops::matmul(problem.factors(), semiring, target);
    const CheckReport report = checked(op, inputs, {.emulate = true});
    const Counters counters = report.counters.value();
    EXPECT_EQ(report.spill_bytes.value_or(0), 0);
    EXPECT_EQ(counters.bank_conflicts, 0);
    // A thread stores its four positions in two halves, each of which touches the same sector.
    EXPECT_LE(counters.sectors, counters.min_sectors + (argmax ? 32 * 64 / 4 : 0));
  }
}

TEST_P(ProductsInEmulator, BatchedMaxPlusOfRaggedSizesDoesNotSpill) {
  const Problem problem{{2, 33, 24}, {2, 24, 35}, f32, false, false, {2, 33, 35}};
  const CheckReport report = checked(
      ops::matmul(problem.factors(), ops::Semiring::max_plus(f32), target),
      {whole_numbers(problem.a, f32, 1), whole_numbers(problem.b, f32, 2)}, {.emulate = true});
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
}

TEST_P(ProductsInEmulator, MatrixVectorProductsAreCoalesced) {
  for (const bool transposed : {false, true}) {
    const Problem problem{{1, 256}, {256, 256}, f32, false, transposed};
    const CheckReport report =
        checked(ops::matmul(problem.factors(), target), {}, {.emulate = true, .compare = false});
    const Counters counters = report.counters.value_or(Counters{});
    EXPECT_EQ(counters.widest_access, 16);
    EXPECT_LE(counters.sectors, counters.min_sectors * 21 / 20);
    EXPECT_EQ(report.spill_bytes.value_or(0), 0);
  }
}

WARPFOLD_ON_TARGETS(ProductsInEmulator, false);

}  // namespace
}  // namespace warpfold::test
