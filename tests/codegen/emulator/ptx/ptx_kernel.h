// Checks a few lines of PTX as a kernel from elsewhere.
#pragma once

#include <cstring>

#include "tests/codegen/emulator/gpu_test.h"
#include "warpfold/check_kernel.h"

namespace warpfold::ptx_test {

/// `body` has its thread's index in %t, the address of the output in %y, and that of the output's
/// element %t in %own. It may use the predicates %p0 to %p7, and likewise %h, %r and %d of 16, 32
/// and 64 bits. `before` goes outside the kernel.
inline std::string kernel_text(const std::string& body, const std::string& before = "",
                               const std::string& chip = "sm_90") {
  return ".version 8.8\n.target " + chip + "\n.address_size 64\n" + before + R"(
.visible .entry k(.param .u64 y) {
  .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %t, %r<8>; .reg .b64 %y, %own, %d<8>;
  ld.param.u64 %y, [y]; mov.u32 %t, %tid.x; mad.wide.u32 %own, %t, 4, %y;
)" + body +
         "\n}\n";
}

struct Outcome : CheckReport {
  std::vector<std::uint32_t> y;
};

inline void PrintTo(const Outcome& outcome, std::ostream* out) { *out << outcome.to_string(); }

struct Conditions {
  std::string before;
  std::vector<std::int64_t> block{32};
  std::vector<std::int64_t> grid{1};
  std::string chip = "sm_90";
  std::int64_t shared_bytes = 0;
};

/// The output has a word for each thread along x, and starts as zeros.
inline Outcome check_body(const std::string& body, const Conditions& conditions = {}) {
  std::vector<std::uint32_t> y(conditions.block[0]);
  const CheckReport report = check_kernel(
      kernel_text(body, conditions.before, conditions.chip), Target("nvptx:" + conditions.chip),
      conditions.grid, conditions.block, {Array::view(y.data(), {std::ssize(y)}, u32)},
      {.shared_bytes = conditions.shared_bytes, .loop_limit = 1 << 22});
  return {report, y};
}

/// Expects no fault, and `value(t)` in %r0 of each thread.
inline void expect_threads(const std::string& body,
                           const std::function<std::uint32_t(std::uint32_t)>& value,
                           const Conditions& conditions = {}) {
  const Outcome outcome = check_body(body + "\nst.global.u32 [%own], %r0;", conditions);
  EXPECT_THAT(outcome, IsClean()) << body;
  std::vector<std::uint32_t> wanted;
  for (std::uint32_t t = 0; t < outcome.y.size(); ++t) wanted.push_back(value(t));
  EXPECT_EQ(outcome.y, wanted) << body;
}

}  // namespace warpfold::ptx_test
