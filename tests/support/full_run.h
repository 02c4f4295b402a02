// Cases that are too slow for every run, and that `tools/dev test --full` takes.
#pragma once

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

namespace warpfold::test {

/// If it is not, this reports that the running test skips some cases. GTEST_SKIP would not do, as
/// it ends the test and hides that its other cases passed.
inline bool is_full_run() {
  if (std::getenv("WARPFOLD_FULL_TESTS") != nullptr) return true;
  const testing::TestInfo* const test = testing::UnitTest::GetInstance()->current_test_info();
  const std::string name =
      test != nullptr ? std::string(test->test_suite_name()) + "." + test->name() : "Some targets";
  static std::set<std::string> reported;
  // A listing of the tests is read by programs.
  if (reported.insert(name).second && !GTEST_FLAG_GET(list_tests)) {
    std::printf("[  SKIPPED ] %s: cases for the full run\n", name.c_str());
  }
  return false;
}

}  // namespace warpfold::test
