// What AMD code objects compute with each release of the math library, and in a grid of rows.
#include <gmock/gmock.h>

#include <filesystem>

#include "runtime/grid_rows.h"
#include "tests/codegen/against_cpu.h"
#include "tests/support/environment.h"
#include "warpfold/check_kernel.h"

namespace warpfold::codegen::lowered {
namespace {

TEST(Rocm, EveryOperationIsRightWithTheSystemsMathLibrary) {
  expect_every_operation_as_on_cpu("rocm:gfx942", 1);
}

TEST(Rocm, EveryOperationIsRightWithTheMathLibraryOfRocm6) {
  if (!std::filesystem::exists(WARPFOLD_ROCM6_ROOT "/amdgcn/bitcode/ocml.bc")) {
    GTEST_SKIP() << "ROCm 6's ocml.bc is not in " WARPFOLD_ROCM6_ROOT
                    ". `tools/dev test` installs it";
  }
  const Setting root("ROCM_PATH", WARPFOLD_ROCM6_ROOT);
  expect_every_operation_as_on_cpu("rocm:gfx942", 1);
  if (!test::is_full_run()) return;
  for (const char* target : {"rocm:gfx90a", "rocm:gfx1100", "rocm:gfx1201,warp=64"})
    expect_every_operation_as_on_cpu(target, 1);
}

TEST(Rocm, ABlockInAGridOfRowsKnowsItsIndexAndASpareOneDoesNothing) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
    scalar n: index output y: i32[6]
    kernel k grid((n + 2) / 3) threads(1) { y[block_x / 65536 * 2 + block_x % 65536] = i32(block_x) })");
  constexpr std::int64_t row = runtime::blocks_per_row;
  for (const char* target : {"rocm:gfx942", "rocm:gfx1100", "rocm:gfx1201"}) {
    const Array y = Array::from_values({6}, i32, std::vector<double>(6, -1));
    // The first two columns of three rows, of which the last has one real block.
    const CheckReport report =
        check_kernel(emit(op, target, Format::binary), {2, 3}, {1}, {y, 3 * (2 * row + 1)});
    EXPECT_TRUE(report.ok) << report.to_string();
    EXPECT_THAT(y.values(), testing::ElementsAre(0, 1, row, row + 1, 2 * row, -1)) << target;
  }
}

}  // namespace
}  // namespace warpfold::codegen::lowered
