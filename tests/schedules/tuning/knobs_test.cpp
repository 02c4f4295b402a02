// The knobs of softmax and of the automatic schedule.
#include <set>

#include "schedules/tuning/trial.h"
#include "tests/support/on_targets.h"
#include "warpfold/ops/reductions.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::test {
namespace {

class RowKnobs : public OnTarget {
 protected:
  // Checks each knob's last value, or in a full run all of them. Returns the knobs' names.
  template <class Make>
  std::set<std::string> try_values(const Make& make) const {
    const tuning::Trial usual({});
    const std::string plain = emit(make(), target, Format::ir);
    std::set<std::string> names;
    int changes = 0;
    for (const tuning::Trial::Knob& knob : usual.chosen) {
      if (!names.insert(knob.name).second) continue;
      for (const int value : knob.choices) {
        if (value != knob.choices.back() && !is_full_run()) continue;
        SCOPED_TRACE(knob.name + "=" + std::to_string(value));
        const tuning::Trial trial(tuning::Records{{knob.work, {{knob.name, value}}}});
        checked(make());
        changes += emit(make(), target, Format::ir) != plain ? 1 : 0;
      }
    }
    EXPECT_GT(changes, 0);
    return names;
  }
};
WARPFOLD_ON_TARGETS(RowKnobs, true);

TEST_P(RowKnobs, ChangeTheKernelButNotItsResult) {
  using Names = std::set<std::string>;
  const bool gpu = target.is_gpu();
  EXPECT_EQ(try_values([&] { return ops::softmax({19, 200}, f32, 1, target); }),
            (gpu ? Names{"steps", "warps"} : Names{"rows", "vectors"}));
  EXPECT_EQ(try_values([&] { return ops::sum({40, 1100}, f32, {0}, target); }),
            (gpu ? Names{"threads"} : Names{"columns", "vectors"}));
}

TEST_P(RowKnobs, AnInvariantTargetHasNone) {
  const tuning::Trial trial({});
  ops::softmax({19, 200}, f32, 1, GetParam() + ",invariant");
  EXPECT_THAT(trial.chosen, testing::IsEmpty());
}

}  // namespace
}  // namespace warpfold::test
