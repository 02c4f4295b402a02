// Branches, calls, and how lanes part and meet again.
#include "tests/codegen/emulator/ptx/ptx_kernel.h"

namespace warpfold::ptx_test {
namespace {

const auto whole_warp = [](auto) { return 0xffffffff; };

TEST(PtxControl, LanesMeetAgainAfterABlockThatLiesPastTheExit) {
  const Outcome outcome = check_body(R"(
      setp.lt.u32 %p0, %t, 5; @%p0 bra COLD;
    JOIN: activemask.b32 %r0; st.global.u32 [%own], %r0; ret;
    COLD: add.u32 %r1, %t, 1; bra JOIN;)");
  EXPECT_THAT(outcome.y, testing::Each(0xffffffff));
}

TEST(PtxControl, LanesWaitAtTheEndOfALoopForTheLongestTrip) {
  expect_threads(R"(mov.u32 %r1, 0; bra TEST;
    DONE: activemask.b32 %r0; bra END;
    BODY: add.u32 %r1, %r1, 1;
    TEST: mul.lo.u32 %r2, %t, 100; setp.ge.u32 %p0, %r1, %r2; @%p0 bra DONE; bra BODY;
    END:)",
                 whole_warp);
}

TEST(PtxControl, LanesThatContinueEarlyWaitForTheNextIteration) {
  expect_threads(R"(mov.u32 %r1, 0; mov.u32 %r0, -1;
    TOP: activemask.b32 %r2; and.b32 %r0, %r0, %r2; add.u32 %r1, %r1, 1;
      setp.eq.u32 %p0, %r1, 40; @%p0 bra END;
      setp.eq.u32 %p1, %r1, %t; @%p1 bra TOP;
      add.u32 %r3, %r1, 1; bra TOP;
    END:)",
                 whole_warp);
}

TEST(PtxControl, ALoopMayHaveTwoEntries) {
  expect_threads(R"(mov.u32 %r0, 0; setp.lt.u32 %p0, %t, 7; @%p0 bra SECOND;
    FIRST: add.u32 %r0, %r0, 10;
    SECOND: add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 30; @%p1 bra FIRST;)",
                 [](auto t) { return t < 7 ? 34 : 33; });
}

TEST(PtxControl, SpinningLanesDoNotStarveTheOneThatHoldsTheLock) {
  const Outcome outcome = check_body(R"(
    SPIN: atom.acquire.gpu.global.cas.b32 %r0, [%y], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra SPIN;
      ld.global.u32 %r1, [%y+4]; add.u32 %r1, %r1, 1; st.global.u32 [%y+4], %r1;
      st.release.gpu.global.u32 [%y], 0;)",
                                     {.block = {34}});
  EXPECT_THAT(outcome, IsClean());
  EXPECT_EQ(outcome.y[1], 34);
}

TEST(PtxControl, IndexedBranch) {
  const std::string text = R"(rem.u32 %r1, %t, ?;
    TABLE: .branchtargets A, B, A;
      brx.idx %r1, TABLE;
    A: mov.u32 %r0, 7; bra END;
    B: mov.u32 %r0, 8;
    END:)";
  expect_threads(filled(text, "?", "3"), [](auto t) { return t % 3 == 1 ? 8 : 7; });
  EXPECT_THAT(check_body(filled(text, "?", "4")),
              Reports(Fault::Kind::runaway, {"thread 3 ", "past its table"}));
}

TEST(PtxControl, CallsPassParametersAndRegisters) {
  expect_threads(R"(mov.u32 %r0, 0; setp.lt.u32 %p0, %t, 20;
    { .param .b32 in; .param .b32 out;
      st.param.b32 [in], %t; call.uni (out), outer, (in); ld.param.b32 %r0, [out]; }
    @%p0 call (%r0), twice, (%r0);)",
                 [](auto t) { return (t < 3 ? 1 : 2 * t) * (t < 20 ? 2 : 1); }, {.before = R"(
    .func (.reg .b32 result) twice(.reg .b32 x);
    .func (.param .b32 result) outer(.param .b32 x) {
      .reg .b32 r; .reg .pred p;
      ld.param.b32 r, [x]; st.param.b32 [result], 1; setp.lt.u32 p, r, 3; @p ret;
      call (r), twice, (r); st.param.b32 [result], r; ret; }
    .func (.reg .b32 result) twice(.reg .b32 x) { add.u32 result, x, x; })"});
}

TEST(PtxControl, ScopesHideRegistersAndLabels) {
  const std::string block = R"({ .reg .pred %p0; .reg .b32 %r1; mov.u32 %r1, 3;
    AGAIN: add.u32 %r0, %r0, 1; sub.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra AGAIN; })";
  expect_threads("mov.u32 %r0, 0; mov.u32 %r1, 100;" + block + block + "add.u32 %r0, %r0, %r1;",
                 [](auto) { return 106; });
}

TEST(PtxControl, AnInstructionMayOverwriteItsOwnGuard) {
  expect_threads(R"(setp.lt.u32 %p0, %t, 8; setp.eq.u32 %p1, 1, 1;
    @%p0 setp.lt.u32 %p1|%p0, %t, 4; selp.u32 %r0, 1, 0, %p0; @%p1 add.u32 %r0, %r0, 2;)",
                 [](auto t) { return t < 4 || t >= 8 ? 2 : 1; });
}

TEST(PtxControl, LanesShuffleFromTwoBranches) {
  expect_threads(R"(setp.lt.u32 %p0, %t, 16; @%p0 bra LOW;
      add.u32 %r1, %t, 100; shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra END;
    LOW: add.u32 %r2, %t, 200; shfl.sync.bfly.b32 %r0, %r2, 16, 31, -1;
    END:)",
                 [](auto t) { return (t ^ 16) + (t < 16 ? 100 : 200); });
}

TEST(PtxControl, LanesThatHaveExitedAreNotWaitedFor) {
  expect_threads("setp.ge.u32 %p0, %t, 40; @%p0 exit; bar.sync 0; redux.sync.add.u32 %r0, 1, -1;",
                 [](auto t) { return t < 32   ? 32
                                     : t < 40 ? 8
                                              : 0; }, {.block = {96}});
}

TEST(PtxControl, AProducerArrivesAtANamedBarrierWithoutWaiting) {
  expect_threads(R"(.shared .b32 s[32];
      mov.u32 %r0, 0; mov.u32 %r1, %laneid; mov.u32 %r2, s; mad.lo.u32 %r2, %r1, 4, %r2;
      setp.ge.u32 %p0, %t, 64; @%p0 bra END; setp.ge.u32 %p0, %t, 32; @%p0 bra CONSUMER;
      st.shared.u32 [%r2], %t; bar.arrive 3, 64; bra END;
    CONSUMER: bar.sync 3, 64; ld.shared.u32 %r0, [%r2];
    END:)",
                 [](auto t) { return t / 32 == 1 ? t - 32 : 0; }, {.block = {96}});
}

}  // namespace
}  // namespace warpfold::ptx_test
