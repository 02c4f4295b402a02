// One chip of each family of matrix units, of those whose back end is built.
#pragma once

#include "tests/support/on_targets.h"

namespace warpfold::test {

inline std::vector<std::string> matrix_chips() {
  if (std::getenv("WARPFOLD_TEST_TARGETS") != nullptr) return target_names(false);
  std::vector<std::string> chips{"nvptx:sm_80",  "cuda:sm_90a",  "rocm:gfx942",
                                 "rocm:gfx1100", "rocm:gfx1201", "spirv:pvc,warp=16"};
  if (is_full_run()) {
    chips.insert(chips.end(), {"nvptx:sm_75", "cuda:sm_80", "cuda:sm_89", "nvptx:sm_90a",
                               "cuda:sm_120", "rocm:gfx90a", "rocm:gfx950", "rocm:gfx1100,warp=64",
                               "rocm:gfx1201,warp=64", "spirv:dg2,warp=8"});
  }
  const std::vector<std::string> built = target_names(false);
  std::erase_if(chips, [&](const std::string& chip) {
    return std::ranges::none_of(
        built, [&](const std::string& name) { return name.starts_with(chip.substr(0, 4)); });
  });
  return chips;
}

}  // namespace warpfold::test

#define WARPFOLD_ON_MATRIX_CHIPS(Suite)                                                  \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);                                  \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(warpfold::test::matrix_chips()), \
                           warpfold::test::test_name)
