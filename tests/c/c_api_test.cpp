#include "warpfold/c_api.h"

#include <gmock/gmock.h>

#include <array>
#include <span>
#include <thread>

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct Floats {
  Floats(std::vector<std::int64_t> sizes, std::vector<float> numbers)
      : shape(std::move(sizes)), values(std::move(numbers)) {}
  operator WarpfoldArgument() const { return {.tensor = &tensor}; }

  std::vector<std::int64_t> shape;
  std::vector<float> values;
  DLTensor tensor{
      values.data(), {kDLCPU, 0}, static_cast<int>(shape.size()), {kDLFloat, 32, 1}, shape.data()};
};

class CApi : public testing::Test {
 protected:
  ~CApi() override { warpfold_release(kernel); }

  WarpfoldStatus run(const std::vector<WarpfoldArgument>& arguments) const {
    return warpfold_run(kernel, arguments.data(), static_cast<int>(arguments.size()), nullptr);
  }
  std::vector<float> call(const std::vector<WarpfoldArgument>& inputs) const {
    DLManagedTensor* output = nullptr;
    EXPECT_EQ(
        warpfold_call(kernel, inputs.data(), static_cast<int>(inputs.size()), &output, 1, nullptr),
        WARPFOLD_OK)
        << warpfold_error();
    if (output == nullptr) return {};
    std::int64_t count = 1;
    for (const std::int64_t size : std::span(output->dl_tensor.shape, output->dl_tensor.ndim))
      count *= size;
    const auto* data = static_cast<const float*>(output->dl_tensor.data);
    std::vector<float> values(data, data + count);
    output->deleter(output);
    return values;
  }

  WarpfoldKernel* kernel = nullptr;
};

TEST_F(CApi, RunsAnOperator) {
  ASSERT_EQ(warpfold_compile_operator("sum", "rows,2", nullptr, "axis=0", nullptr, &kernel),
            WARPFOLD_OK);
  EXPECT_STREQ(warpfold_input_name(kernel, 0), "x");
  EXPECT_EQ(warpfold_output_name(kernel, 1), nullptr);
  const Floats x({3, 2}, {1, 2, 3, 4, 5, 6});
  const Floats y({2}, {0, 0});
  EXPECT_EQ(warpfold_load(kernel, {kDLCPU, 0}), WARPFOLD_OK);
  EXPECT_EQ(run({x, y}), WARPFOLD_OK);
  EXPECT_EQ(warpfold_synchronize({kDLCPU, 0}, nullptr), WARPFOLD_OK);
  EXPECT_THAT(y.values, ElementsAre(9, 12));
  EXPECT_THAT(call({x}), ElementsAre(9, 12));

  EXPECT_EQ(run({y, y}), WARPFOLD_BAD_INPUT);
  EXPECT_THAT(warpfold_error(), HasSubstr("[rows, 2]"));
  EXPECT_EQ(run({x}), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(run({x, {}}), WARPFOLD_BAD_INPUT);
}

TEST_F(CApi, RunsIrTextWithAScalar) {
  const char* text = R"(warpfold ir 1
program twice
input x: f32[n]
output y: f32[n]
scalar factor: f32
temporary t: f32[n]
kernel scale grid(n) threads(1) {
  t[block_x] = x[block_x] * factor
  y[block_x] = t[block_x]
})";
  ASSERT_EQ(warpfold_compile_ir(text, "cpu", &kernel), WARPFOLD_OK) << warpfold_error();
  const Floats x({2}, {1, 2});
  const Floats y({2}, {0, 0});
  const WarpfoldArgument factor{.kind = WARPFOLD_REAL, .real = 1.5};
  EXPECT_THAT(call({x, factor}), ElementsAre(1.5, 3));
  std::size_t bytes = 0;
  EXPECT_EQ(warpfold_workspace_bytes(kernel, std::array<WarpfoldArgument, 3>{x, y, factor}.data(),
                                     3, &bytes),
            WARPFOLD_OK);
  EXPECT_GE(bytes, 8);
}

TEST_F(CApi, RunsAnOnnxFile) {
  ASSERT_EQ(warpfold_compile_onnx(NODE_TESTS "/test_neg_example/model.onnx", "cpu", &kernel),
            WARPFOLD_OK)
      << warpfold_error();
  const Floats x({2}, {-4, 2});
  const Floats y({2}, {0, 0});
  EXPECT_THAT(call({x}), ElementsAre(4, -2));
  EXPECT_EQ(run({x, y}), WARPFOLD_OK);
  EXPECT_THAT(y.values, ElementsAre(4, -2));
  EXPECT_EQ(run({x}), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(run({}), WARPFOLD_BAD_INPUT);
}

TEST_F(CApi, ConcurrentCallersGetTheirOwnCodesAndMessages) {
  EXPECT_EQ(warpfold_compile_operator("sofmax", "4", nullptr, nullptr, nullptr, &kernel),
            WARPFOLD_BAD_INPUT);
  std::thread([] {
    WarpfoldKernel* other = nullptr;
    EXPECT_EQ(warpfold_compile_onnx("absent.onnx", nullptr, &other), WARPFOLD_BAD_INPUT);
    EXPECT_THAT(warpfold_error(), HasSubstr("absent.onnx"));
  }).join();
  EXPECT_THAT(warpfold_error(), HasSubstr("no operator 'sofmax'"));
  EXPECT_EQ(kernel, nullptr);
  EXPECT_EQ(warpfold_compile_ir(nullptr, nullptr, &kernel), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(warpfold_compile_ir("", nullptr, nullptr), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(run({}), WARPFOLD_BAD_INPUT);
}

}  // namespace
