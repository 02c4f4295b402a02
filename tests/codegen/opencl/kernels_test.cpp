// Our lowering, as run by a runtime that is not ours.
#include <fmt/core.h>

#include "tests/codegen/against_cpu.h"
#include "tests/codegen/opencl/pocl.h"
#include "warpfold/check.h"
#include "warpfold/ops/softmax.h"

namespace warpfold {
namespace {

class PoclWidth : public Pocl, public testing::WithParamInterface<int> {
 protected:
  const int width = GetParam();
  const Target target{fmt::format("spirv,warp={}", width)};

  /// The values of each output of a program whose one input is `x`.
  std::vector<std::vector<double>> run(const std::string& text, const Array& x) const {
    const Kernel kernel = compile(Operator::from_ir("warpfold ir 1\n" + text), target);
    const Array input = x.to(device);
    std::vector<Argument> arguments{input};
    const std::vector<Array> outputs = kernel.allocate_outputs(arguments);
    arguments.insert(arguments.end(), outputs.begin(), outputs.end());
    kernel.run(arguments);
    std::vector<std::vector<double>> values;
    for (const Array& output : outputs) values.push_back(output.values());
    return values;
  }
};

TEST_P(PoclWidth, SoftmaxMatchesTheReference) {
  for (const auto& [columns, type] : {std::pair(1000, f32), {5000, f16}}) {
    const CheckReport report = check(ops::softmax({5, columns}, type, -1, target), target);
    EXPECT_EQ(report.ran_on, CheckReport::RanOn::device);
    EXPECT_TRUE(report.ok) << report.to_string();
  }
}

TEST_P(PoclWidth, EveryThreadGetsTheFirstMaximumOfATupleReduction) {
  std::vector<double> x(200, -1);
  x[77] = x[130] = x[199] = 9;
  const auto outputs = run(R"(
    input x: f32[200] output top: f32[200] output at: i64[200]
    kernel k threads(200) {
      let value, index = allreduce(x[thread_x], i64(thread_x)) over(thread_x) identity(-inf, i64(999)) commutative(a, i; b, j -> max(a, b), select(a > b || (a == b && i < j), i, j))
      top[thread_x] = value
      at[thread_x] = index
    })",
                           Array::from_values({200}, f32, x));
  EXPECT_THAT(outputs[0], testing::Each(9));
  EXPECT_THAT(outputs[1], testing::Each(77));
}

TEST_P(PoclWidth, GroupsThatFillPartOfAWarpStayApart) {
  for (const int n : {width / 2, width - 3}) {
    std::vector<double> x;
    std::vector<double> sums;
    for (int row = 0; row < 5; ++row) {
      for (int k = 0; k < n; ++k) x.push_back(100 * row + k);
      sums.resize(x.size(), 100 * row * n + (n * (n - 1) >> 1));
    }
    const auto outputs = run(fmt::format(R"(
      input x: i32[5, {0}] output y: i32[5, {0}]
      kernel k threads({0}, 5) {{
        let i = thread_y * {0} + thread_x
        let sum = allreduce(x[i]) over(thread_x) identity(i32(0)) bitwise(a; b -> a + b)
        y[i] = sum
      }})",
                                         n),
                             Array::from_values({5, n}, i32, x));
    EXPECT_EQ(outputs[0], sums) << n;
  }
}

TEST_P(PoclWidth, AScanKeepsItsOrderAcrossWarps) {
  std::vector<double> x(150);
  x[3] = 4;
  x[70] = 9;
  std::vector<double> latest_before(4, 0);
  latest_before.resize(71, 4);
  latest_before.resize(150, 9);
  const auto outputs = run(R"(
    input x: i32[150] output y: i32[150] output last: i32[150]
    kernel k threads(150) {
      let before; total = scan(x[thread_x]) over(thread_x) identity(i32(0)) ordered(a; b -> select(b == 0, a, b))
      y[thread_x] = before
      last[thread_x] = total
    })",
                           Array::from_values({150}, i32, x));
  EXPECT_EQ(outputs[0], latest_before);
  EXPECT_THAT(outputs[1], testing::Each(9));
}

INSTANTIATE_TEST_SUITE_P(Lanes, PoclWidth, testing::Values(8, 16, 32, 64),
                         testing::PrintToStringParamName());

TEST_F(Pocl, EveryOperationGivesWhatItDoesOnTheCpu) {
  using namespace codegen::lowered;
  for (const int lanes : test::is_full_run() ? std::vector{1, 2, 5, 8} : std::vector{2}) {
    expect_every_operation_as_on_cpu("spirv,warp=16", lanes, device);
  }
}

TEST(Ocloc, BuildsSoftmaxForEachChip) {
  for (const Target target : {"spirv:tgllp", "spirv:dg2", "spirv:pvc"}) {
    const Operator softmax = ops::softmax({Var("rows"), 1000}, f32, -1, target);
    EXPECT_THAT(emit(softmax, target, Format::binary), testing::StartsWith("\177ELF"));
  }
}

}  // namespace
}  // namespace warpfold
