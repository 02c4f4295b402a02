// A fixture for tests that run on every target: on its device if there is one, else emulated.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <warpfold/check.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <limits>
#include <sstream>

#include "tests/support/full_run.h"

namespace warpfold::test {

using Values = std::vector<double>;

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();

/// WARPFOLD_TEST_TARGETS, a list with spaces between, replaces the representative ones.
inline std::vector<std::string> target_names(bool cpu_too = true) {
  std::vector<std::string> names;
  if (const char* list = std::getenv("WARPFOLD_TEST_TARGETS")) {
    std::istringstream words(list);
    for (std::string name; words >> name;) names.push_back(name);
  } else {
    for (const Target& target : representative_targets()) names.push_back(target.name());
  }
  std::erase_if(names, [&](const std::string& name) { return !cpu_too && !Target(name).is_gpu(); });
  return names;
}

inline std::string test_name(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

/// `value` of each flat index.
template <class Value>
Values tabulate(std::int64_t count, const Value& value) {
  Values values;
  for (std::int64_t i = 0; i < count; ++i) values.push_back(static_cast<double>(value(i)));
  return values;
}

template <class Value>
Array array(const std::vector<std::int64_t>& shape, DType type, const Value& value) {
  return Array::from_values(shape, type, tabulate(Array(shape, type).size(), value));
}

inline auto same_values(const Values& expected) {
  return testing::Pointwise(testing::NanSensitiveDoubleEq(), expected);
}

class OnTarget : public testing::TestWithParam<std::string> {
 protected:
  /// Fails unless the result matches the reference and the checker finds nothing. What asks for the
  /// emulator, as for its counters, runs on the device too.
  CheckReport checked(const Operator& op, const std::vector<Array>& inputs = {},
                      CheckOptions options = {.assemble = false}) const {
    options.verify = true;
    if (options.emulate && device != Device{}) {
      CheckOptions on_device = options;
      on_device.emulate = false;
      on_device.compare = true;
      checked(op, inputs, on_device);
    }
    CheckReport report = check(op, target, {inputs.begin(), inputs.end()}, options);
    EXPECT_TRUE(report.ok) << report.to_string();
    return report;
  }

  /// The first output.
  Values run(const Schedule& s, const std::vector<Parameter>& parameters,
             const std::vector<Array>& inputs) const {
    return checked({s, parameters}, inputs).outputs.at(0).values();
  }

  /// Binds a loop on a GPU. On a CPU the same test runs with it serial, or parallel for blocks.
  void spread(Stage stage, const Var& axis, GpuIndex index) const {
    if (target.is_gpu()) {
      stage.bind(axis, index);
    } else if (index >= block_x) {
      stage.parallel(axis);
    }
  }

  const Target target{GetParam()};
  const int warp = target.warp_size();
  /// Where the arguments of a kernel go that was compiled with `where_it_can_run`.
  const Device device{target.has_device() ? target.device_kind() : Device::Kind::cpu};
  const CompileOptions where_it_can_run{.emulate = device == Device{}};
};

}  // namespace warpfold::test

#define WARPFOLD_ON_TARGETS(Suite, cpu_too)                                                     \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);                                         \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(warpfold::test::target_names(cpu_too)), \
                           warpfold::test::test_name)
