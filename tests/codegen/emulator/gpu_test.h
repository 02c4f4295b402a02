// A fixture that checks IR text on each GPU target, in the emulator.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

#include "driver/check/check.h"
#include "tests/codegen/backend_harness.h"
#include "warpfold/check.h"

namespace warpfold {

inline const CheckOptions emulated{.emulate = true, .assemble = false};

/// Those whose name starts with `prefix`.
inline std::vector<std::string> gpu_targets(std::string_view prefix = "") {
  std::vector<std::string> names;
  for (const Target& target : representative_targets()) {
    if (target.is_gpu() && target.name().starts_with(prefix)) names.push_back(target.name());
  }
  return names;
}

inline std::string target_label(const testing::TestParamInfo<std::string>& info) {
  std::string label = info.param;
  std::ranges::replace_if(label, [](char c) { return std::isalnum(c) == 0; }, '_');
  return label;
}

#define INSTANTIATE_ON_GPUS(Suite, prefix)              \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(gpu_targets(prefix)), target_label)

inline Operator from_ir(const std::string& text) {
  return Operator::from_ir("warpfold ir 1\n" + text);
}

inline codegen::BackendHarness harness_for(const Target& target) {
  return codegen::BackendHarness(target.info().kind, target.info().arch, target.warp_size());
}

/// Runs `text` with the target's rules and no other pass, so that nothing mends it. The passes see
/// `stand_in`, if there is one.
inline CheckReport check_as_written(const std::string& text, const Target& target,
                                    const std::vector<Argument>& inputs = {},
                                    const CheckOptions& options = emulated,
                                    const std::string& stand_in = "") {
  return driver::check_edited(
      from_ir(stand_in.empty() ? text : stand_in), target, inputs, options,
      [&](ir::Program& program) { program = harness_for(target).program(text); });
}

/// `text` with every `mark` replaced.
inline std::string filled(std::string text, const std::string& mark, const std::string& with) {
  for (auto at = text.find(mark); at != std::string::npos; at = text.find(mark, at + with.size())) {
    text.replace(at, mark.size(), with);
  }
  return text;
}

inline void PrintTo(const CheckReport& report, std::ostream* out) { *out << report.to_string(); }

MATCHER(IsClean, "") { return arg.ok; }

/// Has a fault of that kind whose message holds each of `pieces`.
inline auto Reports(Fault::Kind kind, const std::vector<std::string>& pieces = {}) {
  return testing::Truly([=](const CheckReport& report) {
    return !report.ok && std::ranges::any_of(report.faults, [&](const Fault& fault) {
      return fault.kind == kind && std::ranges::all_of(pieces, [&](const std::string& piece) {
               return fault.message.find(piece) != std::string::npos;
             });
    });
  });
}

class GpuTest : public testing::TestWithParam<std::string> {
 protected:
  const Target target{GetParam()};
  const int warp = target.warp_size();

  /// "$W" stands for the warp size.
  std::string sized(const std::string& text) const {
    return filled(text, "$W", std::to_string(warp));
  }
  CheckReport as_written(const std::string& text, const std::vector<Argument>& inputs = {},
                         const CheckOptions& options = emulated) const {
    return check_as_written(sized(text), target, inputs, options);
  }
  CheckReport through_passes(const std::string& text, const std::vector<Argument>& inputs = {},
                             const CheckOptions& options = emulated) const {
    return check(from_ir(sized(text)), target, inputs, options);
  }
};

}  // namespace warpfold
