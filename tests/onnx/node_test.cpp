// ONNX's own tests of single operators. Each passes or is refused; none gives a wrong answer.
#include <cmath>
#include <regex>

#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

namespace fs = std::filesystem;

/// The tests that need something which is not supported.
const std::regex& refused_names() {
  static const std::regex names(
      // Training.
      "adagrad.*|adam.*|.*momentum.*|"
      // Values that are not tensors of numbers.
      ".*STRING.*|strnormalizer.*|tfidf.*|sequence_.*|optional_.*|(identity|if)_(opt|seq).*|"
      "loop1[36]_seq.*|"
      // Scan before opset 9.
      "scan_sum|"
      // An input of these does not have the shape that their file declares.
      "castlike_.*BFLOAT16.*");
  return names;
}

/// These expect NumPy's random numbers, or results that later releases of ONNX have corrected.
/// tests/python/test_onnx_nodes.py runs the corrected ones.
bool is_left_out(const std::string& name) {
  static const std::regex names(
      "bernoulli.*|training_dropout(_default)?(_mask)?|maxunpool_export_with_output_shape|"
      "resize_downsample_scales_(cubic|linear)_align_corners");
  return std::regex_match(name, names);
}

Names all_names() {
  Names names;
  for (const auto& entry : fs::directory_iterator(ONNX_NODE_TESTS)) {
    names.push_back(entry.path().filename().string().substr(std::string_view("test_").size()));
  }
  std::erase_if(names, is_left_out);
  std::ranges::sort(names);
  return names;
}

std::vector<Array> read_tensors(const fs::path& folder, const std::string& prefix) {
  std::vector<Array> arrays;
  const auto next = [&] { return folder / (prefix + std::to_string(arrays.size()) + ".pb"); };
  while (fs::exists(next())) {
    Array array = read_tensor(next());
    // These tests store bf16 as u16.
    if (array.type() == u16 && folder.string().find("BFLOAT16") != std::string::npos) {
      array = Array::view(array.data(), array.shape(), bf16).to({});
    }
    arrays.push_back(array);
  }
  return arrays;
}

/// To the tolerance of ONNX's own runner. The expected bf16 values were truncated, where the
/// specification now rounds, so those may be one step away.
void expect_close(const Array& actual, const Array& expected) {
  ASSERT_EQ(actual.type().name(), expected.type().name());
  ASSERT_EQ(actual.shape(), expected.shape());
  const double relative = expected.type() == bf16 ? 0x1p-7 : 1e-3;
  const Values got = actual.values();
  const Values wanted = expected.values();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    ASSERT_TRUE(expected.type().is_float()) << got[i] << " for " << wanted[i] << " at " << i;
    ASSERT_NEAR(got[i], wanted[i], 1e-7 + relative * std::abs(wanted[i])) << "at " << i;
  }
}

void run_node_test(const std::string& name, const Target& target) {
  const fs::path folder = fs::path(ONNX_NODE_TESTS) / ("test_" + name);
  const OnnxModel model(OnnxFile(folder / "model.onnx"), target, {.emulate = true});
  const std::vector<Array> outputs = model(read_tensors(folder / "test_data_set_0", "input_"));
  const std::vector<Array> expected = read_tensors(folder / "test_data_set_0", "output_");
  ASSERT_EQ(outputs.size(), expected.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    SCOPED_TRACE("output " + std::to_string(i));
    expect_close(outputs[i], expected[i]);
  }
}

bool is_refused(const std::string& name) { return std::regex_match(name, refused_names()); }

using NodeTest = testing::TestWithParam<std::string>;

TEST_P(NodeTest, PassesOrIsRefused) {
  const auto run = [] { run_node_test(GetParam(), "cpu"); };
  if (is_refused(GetParam())) {
    EXPECT_THAT(run, testing::ThrowsMessage<InputError>(testing::ContainsRegex(
                         "not supported|in opsets|not a dense|must have the shape")));
  } else {
    run();
  }
}

INSTANTIATE_TEST_SUITE_P(Onnx, NodeTest, testing::ValuesIn(all_names()), test_name);

TEST(NodeTests, AtLeast680AreSupported) {
  EXPECT_GE(std::ranges::count_if(all_names(), std::not_fn(is_refused)), 680);
}

using EmulatorNodeTests = OnTarget;

TEST_P(EmulatorNodeTests, ASamplePasses) {
  const Names names = all_names();
  // Each target starts elsewhere, so that together they see more.
  const std::size_t step = is_full_run() ? 20 : 200;
  for (std::size_t i = std::hash<std::string>()(GetParam()) % step; i < names.size(); i += step) {
    SCOPED_TRACE(names[i]);
    if (!is_refused(names[i])) EXPECT_NO_THROW(run_node_test(names[i], target));
  }
}

WARPFOLD_ON_TARGETS(EmulatorNodeTests, false);

}  // namespace
}  // namespace warpfold::test
