// The PTX that is checked is the PTX that ships, but for what only informs tools and the numbers of
// its registers.
#include <map>
#include <set>
#include <sstream>

#include "driver/jit.h"
#include "tests/codegen/emulator/gpu_test.h"
#include "warpfold/ops.h"

namespace warpfold {
namespace {

/// Numbers the registers in the order of their first use.
std::string renumbered(std::string line, std::map<std::string, std::size_t>& registers) {
  for (auto at = line.find('%'); at != std::string::npos; at = line.find('%', at + 1)) {
    const std::string name = line.substr(at, line.find_first_of(" ,;+]}|", at) - at);
    if (std::isdigit(name.back()) == 0) continue;
    line.replace(at + 1, name.size() - 1,
                 std::to_string(registers.emplace(name, registers.size()).first->second));
  }
  return line;
}

/// The lines that the assembler makes code from, without comments or debug information.
std::vector<std::string> code_of(const std::string& ptx) {
  std::istringstream lines(filled(ptx.substr(0, ptx.find(".section")), ", debug\n", "\n"));
  std::vector<std::string> code;
  std::map<std::string, std::size_t> registers;
  for (std::string line; std::getline(lines, line);) {
    line.erase(std::min(line.find("//"), line.size()));
    line.erase(0, line.find_first_not_of(" \t"));
    line.erase(line.find_last_not_of(" \t") + 1);
    const auto starts = [&](const char* prefix) { return line.starts_with(prefix); };
    if (line.empty() ||
        std::ranges::any_of(std::array{".loc\t", ".loc ", ".file", ".version",
                                       ".pragma \"used_bytes_mask", "$L__tmp", "$L__func_"},
                            starts))
      continue;
    if (!starts(".reg")) code.push_back(renumbered(line, registers));
  }
  return code;
}

class ShippedPtx : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, ShippedPtx, testing::ValuesIn([] {
                           std::vector<std::string> names = gpu_targets("cuda");
                           std::ranges::copy(gpu_targets("nvptx"), std::back_inserter(names));
                           return names;
                         }()),
                         target_label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ShippedPtx);

TEST_P(ShippedPtx, IsWhatIsChecked) {
  const Target target(GetParam());
  const codegen::Backend& backend = driver::backend_of(target);
  const Operator operators[] = {ops::softmax({64, 1000}, f32, -1, target),
                                ops::softmax({Var("rows"), Var("columns")}, f16, -1, target),
                                ops::matmul({{64, 40}, {40, 36}}, target)};
  for (const Operator& op : operators) {
    const ir::Program program = driver::run_passes(driver::lower(op, target), target, false);
    // NVRTC's PTX for one source varies a little from run to run, so a few of each are compared.
    std::set<std::vector<std::string>> checked;
    std::set<std::vector<std::string>> shipped;
    const auto agree = [&] {
      return std::ranges::any_of(checked, [&](const auto& code) { return shipped.contains(code); });
    };
    for (int attempt = 0; attempt < 12 && !agree(); ++attempt) {
      std::vector<codegen::Resources> used;
      const std::string ptx = &op == operators
                                  ? backend.checked_and_assembled(program, target.info(), used)
                                  : backend.checked_code(program, target.info());
      ASSERT_THAT(ptx, testing::HasSubstr(".loc\t"));
      checked.insert(code_of(ptx));
      shipped.insert(code_of(backend.emit(program, target.info(), Format::assembly)));
    }
    if (!agree()) {
      EXPECT_THAT(*checked.begin(), testing::ContainerEq(*shipped.begin()));
    }
  }
}

}  // namespace
}  // namespace warpfold
