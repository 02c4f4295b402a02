#include <gmock/gmock.h>
#include <stored.h>

#include <memory>

#include "warpfold/dlpack.h"

namespace warpfold {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class StoredLibrary : public testing::TestWithParam<Device::Kind> {
 protected:
  void SetUp() override {
    if (devices(GetParam()).empty()) GTEST_SKIP() << "there is no such device, nor a stand-in";
  }

  Array array(const std::vector<std::int64_t>& shape, const std::vector<double>& values) const {
    return Array::from_values(shape, f32, values).to(device);
  }
  const DLTensor* tensor(const Array& values) {
    const auto release = [](DLManagedTensor* managed) { managed->deleter(managed); };
    return &tensors.emplace_back(to_dlpack(values), release)->dl_tensor;
  }
  std::vector<double> result(const Array& y) {
    EXPECT_EQ(stored_synchronize(tensor(y)->device, nullptr), WARPFOLD_OK) << stored_error();
    return y.to({}).values();
  }

  const Device device{GetParam()};
  std::vector<std::shared_ptr<DLManagedTensor>> tensors;
};
INSTANTIATE_TEST_SUITE_P(On, StoredLibrary, testing::Values(Device::Kind::cpu, Device::Kind::rocm));

// y = factor * x / (the sum of its row), in two kernels with a workspace between them.
TEST_P(StoredLibrary, RunsItsOperator) {
  const Array x = array({2, 4}, {1, 1, 2, 4, 1, 3, 5, 7});
  const Array y = array({2, 4}, std::vector<double>(8));
  ASSERT_EQ(stored_load(tensor(x)->device), WARPFOLD_OK) << stored_error();
  WarpfoldRunOptions options{};
  ASSERT_EQ(stored_shares_workspace(tensor(x), 16, tensor(y), &options.workspace_bytes),
            WARPFOLD_OK);
  ASSERT_GT(options.workspace_bytes, 0U);
  const Array workspace({static_cast<std::int64_t>(options.workspace_bytes)}, u8, device);
  options.workspace = workspace.data();
  ASSERT_EQ(stored_shares(tensor(x), 16, tensor(y), &options), WARPFOLD_OK) << stored_error();
  EXPECT_THAT(result(y), ElementsAre(2, 2, 4, 8, 1, 3, 5, 7));
}

// The column sums of relu(x @ [[1, 2], [3, 4]]).
TEST_P(StoredLibrary, RunsItsModel) {
  const Array x = array({3, 2}, {1, 1, -5, 2, 0, -1});
  const Array y = array({2}, {0, 0});
  ASSERT_EQ(stored_net(tensor(x), tensor(y), nullptr), WARPFOLD_OK) << stored_error();
  EXPECT_THAT(result(y), ElementsAre(5, 6));
}

TEST_P(StoredLibrary, RefusesAWrongShape) {
  const Array x = array({1, 3}, {1, 2, 3});
  EXPECT_EQ(stored_shares(tensor(x), 1, tensor(x), nullptr), WARPFOLD_BAD_INPUT);
  EXPECT_THAT(stored_error(), HasSubstr("[rows, 4]"));
}

}  // namespace
}  // namespace warpfold
