// For tests of kernels that are given an index out of range.
#pragma once

#include <gtest/gtest.h>
#include <warpfold/check.h>

namespace warpfold::test {

/// Whether the one fault is such an index, which the kernel caught before it touched any memory.
/// The report must come from a check that did not compare.
inline bool caught_stray_index(const CheckReport& report) {
  return report.faults.size() == 1 && report.faults[0].kind == Fault::Kind::out_of_range &&
         report.faults[0].message.find("is out of range for") != std::string::npos;
}

inline testing::AssertionResult strays(const Operator& op, const Target& target,
                                       const std::vector<Array>& inputs) {
  const CheckReport report = check(op, target, {inputs.begin(), inputs.end()},
                                   {.assemble = false, .compare = false, .verify = true});
  return testing::AssertionResult(caught_stray_index(report)) << report.to_string();
}

}  // namespace warpfold::test
