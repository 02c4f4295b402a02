// Grids of more threads than HIP takes in one dimension. The kernels are queued but not executed.
#include "driver/plan_builder.h"
#include "driver/stored.h"
#include "runtime/grid_rows.h"
#include "tests/runtime/standin/gpus.h"
#include "warpfold/compile.h"

namespace warpfold {
namespace {

class LargeGrids : public testing::TestWithParam<Gpu> {
 protected:
  LargeGrids() {
    standin::on_launch([this](const standin::Launch& launch) { launches.push_back(launch); },
                       standin::Kernels::skipped);
  }
  ~LargeGrids() override { standin::on_launch(nullptr); }

  const Device device = GetParam().device;
  const Target target{GetParam().target()};
  const bool amd = GetParam().vendor() == standin::Vendor::amd;
  const Operator op = Operator::from_ir(R"(warpfold ir 1
    scalar blocks: index output y: f32[256]
    kernel k grid(blocks) threads(256) { y[thread_x if block_x == 0] = 0.0 })");
  const Array y{{256}, f32, device};
  std::vector<standin::Launch> launches;
};

TEST_P(LargeGrids, AreLaunchedInRowsOnlyWhereTheyMustBe) {
  const Kernel kernel = compile(op, target);
  for (const std::int64_t blocks : {(1 << 24) - 1, 1 << 24, (1 << 24) + 1}) kernel(blocks, y);
  synchronize(device);
  using Grid = std::pair<int, int>;
  std::vector<Grid> grids;
  for (const standin::Launch& launch : launches) grids.emplace_back(launch.grid[0], launch.grid[1]);
  const std::vector<Grid> flat{{(1 << 24) - 1, 1}, {1 << 24, 1}, {(1 << 24) + 1, 1}};
  const std::vector<Grid> in_rows{flat[0], {65536, 256}, {65536, 257}};
  EXPECT_EQ(grids, amd ? in_rows : flat);
}

TEST_P(LargeGrids, StoredCodeThatKnowsNothingOfRowsIsNotGivenThem) {
  runtime::Plan plan = driver::PlanBuilder(op, target).complete();
  std::string& binary = plan.variants.at(0).code.binary;
  const std::size_t mark = binary.find(runtime::reads_rows_mark);
  ASSERT_EQ(mark != std::string::npos, amd);
  if (!amd) return;
  binary[mark] = '-';
  EXPECT_THAT([&] { driver::kernel_from(plan)(1 << 24, y); },
              runtime::fails_with("can launch only 16777215"));
}

INSTANTIATE_TEST_SUITE_P(, LargeGrids, testing::ValuesIn(standin_gpus()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
