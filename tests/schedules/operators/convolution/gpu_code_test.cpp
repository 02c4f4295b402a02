// What the emulator's counters and the assembler say of the GPU kernels.
#include "tests/schedules/operators/convolution/images.h"

namespace warpfold::test {
namespace {

class ConvolutionInEmulator : public OnTarget {
 protected:
  // Returns the bytes that it reads.
  std::int64_t expect_clean(const Operator& op, double most_sectors = 1.05) const {
    const CheckReport report = checked(op, {}, {.emulate = true, .compare = false});
    const Counters counters = report.counters.value_or(Counters{});
    EXPECT_EQ(report.spill_bytes.value_or(0), 0);
    EXPECT_EQ(counters.bank_conflicts, 0);
    EXPECT_EQ(counters.widest_access, target.vector_bytes());
    EXPECT_LE(counters.sectors, most_sectors * counters.min_sectors) << report.to_string();
    return counters.global_read_bytes;
  }

  static ops::Window padded() { return {.pads_before = {1, 1}, .pads_after = {1, 1}}; }
};
WARPFOLD_ON_TARGETS(ConvolutionInEmulator, false);

TEST_P(ConvolutionInEmulator, SharesItsLoadsWithoutConflictsOrSpills) {
  for (const ops::Layout layout : {nhwc, nchw}) {
    if (layout == nchw && !is_full_run()) continue;
    const ops::ConvOptions options{.window = padded(), .input = layout, .output = layout};
    // Along a row of NCHW, two taps in three are shifted off the sectors' bounds.
    const std::int64_t read =
        expect_clean(ops::prepacked_conv({1, 16, 4, 16}, {64, 16, 3, 3}, f32, options, target).run,
                     layout == nhwc ? 1.05 : 1.25);
    // One block: each weight once, and each pixel once for each tap.
    EXPECT_LE(read, (64 + 64) * 16 * 9 * f32.bytes());
  }
}

TEST_P(ConvolutionInEmulator, SlidesWindowsOverWholeSectors) {
  const ops::ConvOptions depthwise{.window = padded(), .groups = 32, .input = nhwc, .output = nhwc};
  expect_clean(ops::prepacked_conv({1, 32, 6, 7}, {32, 1, 3, 3}, f32, depthwise, target).run);
  expect_clean(ops::max_pool({1, 32, 6, 7}, f32,
                             {.size = {3, 3}, .window = padded(), .layout = nhwc}, target));
}

// A device's worth of blocks gets the largest register tile.
TEST_P(ConvolutionInEmulator, HasRegistersForItsLargestTile) {
  const ops::ConvOptions options{.window = padded(), .input = nhwc, .output = nhwc};
  const Operator op =
      ops::prepacked_conv({Var("n"), 8, 4, 4}, {256, 8, 3, 3}, f32, options, target).run;
  const CheckReport report =
      checked(op, {}, {.sizes = {{"n", 1}}, .emulate = true, .compare = false});
  EXPECT_EQ(report.spill_bytes.value_or(0), 0);
  EXPECT_EQ(report.counters.value_or(Counters{}).bank_conflicts, 0);
}

}  // namespace
}  // namespace warpfold::test
