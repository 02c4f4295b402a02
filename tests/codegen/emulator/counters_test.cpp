#include "tests/codegen/emulator/gpu_test.h"
#include "warpfold/ops/softmax.h"

namespace warpfold {
namespace {

class Counted : public GpuTest {
 protected:
  Counters count(const std::string& text) const {
    const CheckReport report = as_written(text);
    EXPECT_THAT(report, IsClean());
    return report.counters.value();
  }
};
INSTANTIATE_ON_GPUS(Counted, "");

TEST_P(Counted, WideContiguousCopy) {
  const Counters c = count(R"(input x: f16[2048] align 16 output y: f16[2048] align 16
    kernel k grid(2) threads(128) {
      let i = (block_x * 128 + thread_x) * 8
      y[ramp(i, 1, 8) align 16] = x[ramp(i, 1, 8) align 16] })");
  EXPECT_EQ(c.global_read_bytes, 4096);
  EXPECT_EQ(c.global_written_bytes, 4096);
  EXPECT_EQ(c.narrowest_access, 16);
  EXPECT_EQ(c.widest_access, 16);
  EXPECT_EQ(c.sectors, 256);
  EXPECT_EQ(c.min_sectors, 256);
  EXPECT_EQ(c.bank_conflicts + c.barriers + c.cross_lane_operations, 0);
}

TEST_P(Counted, SoftmaxMovesEachByteOnceInWideAccesses) {
  const CheckReport report = check(ops::softmax({3, 1000}, f32, -1, target), target, {}, emulated);
  ASSERT_THAT(report, IsClean());
  EXPECT_EQ(report.counters->global_read_bytes, 12000);
  EXPECT_EQ(report.counters->global_written_bytes, 12000);
  EXPECT_EQ(report.counters->narrowest_access, 16);
  EXPECT_EQ(report.counters->sectors, 750);
}

TEST_P(Counted, VectorThatIsNotKnownToBeAlignedIsNarrow) {
  const Counters c = count(R"(input x: f32[256] align 16 output y: f32[256] align 16
    kernel k threads(64) {
      y[ramp(thread_x * 4, 1, 4) align 16] = x[ramp(thread_x * 3, 1, 4)] })");
  EXPECT_EQ(c.global_read_bytes, 1024);
  // AMD's chips load 16 bytes from any address.
  EXPECT_EQ(c.narrowest_access, target.info().kind == "rocm" ? 16 : 4);
  EXPECT_EQ(c.widest_access, 16);
}

TEST_P(Counted, StridedReadMovesASectorALane) {
  const Counters c = count(R"(input x: f32[1024] output y: f32[128]
    kernel k threads(128) { y[thread_x] = x[thread_x * 8] })");
  EXPECT_EQ(c.global_read_bytes, 512);
  EXPECT_EQ(c.sectors, 128 + 16);
  EXPECT_EQ(c.min_sectors, 16 + 16);
}

TEST_P(Counted, LanesThatReadOneElementShareASector) {
  const Counters c = count(R"(input x: f32[1] output y: f32[$W]
    kernel k threads($W) { y[thread_x] = x[0] })");
  EXPECT_EQ(c.sectors, 1 + warp / 8);
  EXPECT_EQ(c.min_sectors, c.sectors);
}

TEST_P(Counted, LongLoopWithARaggedEnd) {
  const Counters c = count(R"(input x: f32[$W * 1000 + 3] output y: f32[$W]
    kernel k threads($W) {
      local sum: f32[1]
      sum[0] = 0.0
      for i in 0..1001 { sum[0] = sum[0] + x[i * $W + thread_x if i < 1000 || thread_x < 3] }
      y[thread_x] = sum[0] })");
  EXPECT_EQ(c.global_read_bytes, 4 * (warp * 1000 + 3));
  EXPECT_EQ(c.sectors, 1001 * warp / 8 + 1);
  EXPECT_EQ(c.min_sectors, c.sectors);
}

TEST_P(Counted, PaddingRemovesTheBankConflictsOfATranspose) {
  const std::string text = R"(input x: f32[1024] output y: f32[1024]
    kernel k threads(1024) {
      shared tile: f32[32 * 33]
      tile[(thread_x >> 5) * ? + (thread_x & 31)] = x[thread_x]
      barrier
      y[thread_x] = tile[(thread_x & 31) * ? + (thread_x >> 5)] })";
  const std::string flat = filled(text, "32 * 33", "1056");
  const int together = std::min(warp, 32);
  EXPECT_EQ(count(filled(flat, "?", "32")).bank_conflicts, 1024 / together * (together - 1));
  EXPECT_EQ(count(filled(flat, "?", "33")).bank_conflicts, 0);
}

TEST_P(Counted, BroadcastsAndWideAccessesOfSharedMemoryDoNotConflict) {
  const Counters c = count(R"(input x: f32[256] align 16 output y: f32[64]
    kernel k threads(64) {
      shared s: f32[256] align 16
      s[ramp(thread_x * 4, 1, 4) align 16] = x[ramp(thread_x * 4, 1, 4) align 16]
      barrier
      y[thread_x] = s[thread_x >> 3] })");
  EXPECT_EQ(c.bank_conflicts, 0);
}

TEST_P(Counted, BarriersAndExchangesAreThoseOfTheBusiestThread) {
  const Counters c = count(R"(input x: i32[128] output y: i32[256]
    kernel k grid(2) threads(128) {
      let i = block_x * 128 + thread_x
      y[i] = x[thread_x]
      for round in 0..block_x + 2 {
        if thread_x < $W { y[i] = shuffle_xor(shuffle_xor(y[i], 1) + 1, 2) }
        barrier
      } })");
  EXPECT_EQ(c.barriers, 3);
  EXPECT_EQ(c.cross_lane_operations, 6);
}

}  // namespace
}  // namespace warpfold
