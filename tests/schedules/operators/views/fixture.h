#pragma once

#include <warpfold/views.h>

#include <functional>

#include "tests/support/on_targets.h"

namespace warpfold::test {

using Sizes = std::vector<std::int64_t>;

/// Each element holds its position.
inline Array counting(const Sizes& shape, DType type = f32) {
  return array(shape, type, std::identity());
}

inline Array filled(const Sizes& shape, double value, DType type = f32) {
  return array(shape, type, [&](std::int64_t) { return value; });
}

inline Expr same(const Expr& element) { return element; }

inline auto refused(const std::string& text) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(text));
}

class OnViews : public OnTarget {
 protected:
  /// Checks the target's kernel for a traversal of CPU views, and leaves its results in them.
  CheckReport traverse(const Traversal& traversal, bool in_emulator = false) const {
    CheckReport report = check(traversal.schedule(target), target, traversal.arguments(),
                               {.emulate = in_emulator, .assemble = false, .verify = true});
    EXPECT_TRUE(report.ok) << report.to_string();
    return report;
  }
};

}  // namespace warpfold::test
