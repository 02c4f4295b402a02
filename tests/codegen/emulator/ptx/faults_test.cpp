// Each fault is planted at the "?" of some PTX, and has a twin in which it is corrected.
#include "tests/codegen/emulator/ptx/ptx_kernel.h"

namespace warpfold::ptx_test {
namespace {

using Kind = Fault::Kind;

Outcome plant(const std::string& body, const std::string& wrong, const std::string& right,
              const Conditions& conditions = {}) {
  EXPECT_THAT(check_body(filled(body, "?", right), conditions), IsClean());
  return check_body(filled(body, "?", wrong), conditions);
}

const std::string store = "\nst.global.u32 [%own], %r0;";

/// Each thread fills its word of `s`, and %r2 points to that of its neighbour.
const std::string fill = R"(mov.u32 %r1, s; xor.b32 %r2, %t, 1; mad.lo.u32 %r2, %r2, 4, %r1;
  mad.lo.u32 %r1, %t, 4, %r1; st.shared.u32 [%r1], %t;
)";
const Conditions two_arrays{.before = ".shared .align 8 .b32 s[32]; .shared .b32 next[32];"};

TEST(PtxFaults, LanesRaceWithoutAWarpBarrier) {
  EXPECT_THAT(
      plant(fill + "? ld.shared.u32 %r0, [%r2];" + store, "", "bar.warp.sync -1;", two_arrays),
      Reports(Kind::race, {"ld.shared.u32 %r0, [%r2] (PTX line 10)", "st.shared.u32 [%r1], %t"}));
}

TEST(PtxFaults, ReportsFollowInlinedCalls) {
  const std::string body = fill + R"(.loc 1 40 3
    .loc 2 7 1, function_name $L__info_string0+4, inlined_at 1 40 3
    .loc 2 12 5, function_name $L__info_string1, inlined_at 2 7 1
    ld.shared.u32 %r0, [%r2];)";
  EXPECT_THAT(check_body(body, {.before = two_arrays.before +
                                          R"(.file 1 "main.cu" .file 2 "scan.h", 0, 0)"}),
              Reports(Kind::race, {"scan.h:12, inlined at scan.h:7, inlined at main.cu:40"}));
}

TEST(PtxFaults, AHoistedLoadIsJudgedOnlyForTheLanesThatUseItsValue) {
  // Every lane reads the word that thread 5 writes.
  const std::string hoisted =
      fill + "ld.shared.u32 %r3, [s+20]; setp.eq.u32 %p0, %t, ?; mov.u32 %r0, 0;";
  for (const char* use :
       {"add.u32 %r4, %r3, 1; selp.u32 %r0, %r4, 0, %p0;",
        "not.pred %p1, %p0; selp.u32 %r0, 0, %r3, %p1;",
        "setp.gt.u32 %p1, %r3, 2; and.pred %p2, %p0, %p1; selp.u32 %r0, 1, 0, %p2;",
        "@!%p0 bra END; mov.u32 %r0, %r3; END: bar.sync 0;"}) {
    EXPECT_THAT(plant(hoisted + use + store, "6", "5", two_arrays),
                Reports(Kind::race, {"thread 6 ", "[s+20]"}))
        << use;
  }
}

TEST(PtxFaults, AHoistedVectorIsJudgedElementByElement) {
  // Thread 4 uses its own word, and thread ? that of thread 5.
  const std::string body = fill + R"(ld.shared.v2.u32 {%r3, %r4}, [s+16];
    setp.eq.u32 %p0, %t, 4; setp.eq.u32 %p1, %t, ?;
    selp.u32 %r0, %r3, 0, %p0; selp.u32 %r0, %r4, %r0, %p1;)" +
                           store;
  EXPECT_THAT(plant(body, "4", "5", two_arrays), Reports(Kind::race, {"thread 4 "}));
}

TEST(PtxFaults, AnUnwrittenValueMayBeDiscardedAfterABarrier) {
  const std::string body =
      "ld.shared.u32 %r3, [s]; bar.sync 0; setp.eq.u32 %p0, %t, ?; selp.u32 %r0, %r3, 0, %p0;" +
      store;
  EXPECT_THAT(plant(body, "31", "32", two_arrays), Reports(Kind::unstable_result));
}

TEST(PtxFaults, ABarrierBetweenALoadAndItsUseDoesNotHideARace) {
  const std::string loop =
      "mov.u32 %r4, 0; TOP: setp.eq.u32 %p0, %r4, 1; selp.u32 %r0, %r3, 0, %p0;"
      "bar.sync 0; add.u32 %r4, %r4, 1; @!%p0 bra TOP;";
  for (const std::string& use : {std::string("bar.sync 0; mov.u32 %r0, %r3;"), loop}) {
    EXPECT_THAT(
        plant(fill + "? ld.shared.u32 %r3, [s+20];" + use + store, "", "bar.sync 0;", two_arrays),
        Reports(Kind::race));
  }
}

TEST(PtxFaults, AnOverrunOfOneSharedArrayDoesNotReachTheNext) {
  const std::string body =
      fill + "st.shared.u32 [next], 0; bar.sync 0; ld.shared.u32 %r0, [%r2+?];" + store;
  EXPECT_THAT(plant(body, "4", "0", two_arrays),
              Reports(Kind::out_of_range, {"thread 30 ", "s[128]"}));
}

TEST(PtxFaults, DynamicSharedMemoryIsAsLongAsTheLaunchSays) {
  Conditions conditions{.before = ".extern .shared .align 16 .b8 s[];", .shared_bytes = 128};
  EXPECT_THAT(check_body(fill, conditions), IsClean());
  conditions.shared_bytes = 124;
  EXPECT_THAT(check_body(fill, conditions), Reports(Kind::out_of_range, {"thread 31 "}));
}

TEST(PtxFaults, MisalignedVector) {
  EXPECT_THAT(
      plant(fill + "bar.sync 0; ld.shared.v2.u32 {%r0, _}, [s+?];" + store, "4", "8", two_arrays),
      Reports(Kind::misaligned));
}

TEST(PtxFaults, OnlyTheUsedBytesOfAWidenedAccessCount) {
  const Conditions odd{.before = ".shared .align 16 .b32 s[3];", .block = {1}, .chip = "sm_100a"};
  const std::string widened = R"(st.shared.v4.u32 [s], {1, _, 2, _}; mov.u32 %r5, s;
    .pragma "used_bytes_mask ?";
    ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [%r5]; mad.lo.u32 %r0, %r3, 10, %r1; xor.b32 %r6, %r2, %r4;)";
  expect_threads(filled(widened, "?", "0xf0f"), [](auto) { return 21; }, odd);
  EXPECT_THAT(plant(widened + store, "4095", "3855", odd), Reports(Kind::uninitialized));
  EXPECT_THAT(plant(widened + store, "0xff0f", "0xf0f", odd), Reports(Kind::out_of_range));
}

TEST(PtxFaults, AnElementThatNothingReadsMayLiePastTheEnd) {
  const std::string body =
      "ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%y]; add.u32 %r0, %r1, %r2; add.u32 %r0, %r3, ?;";
  EXPECT_THAT(plant(body, "%r4", "1", {.block = {3}}), Reports(Kind::out_of_range));
  EXPECT_EQ(check_body(filled(body, "?", "1"), {.block = {3}}).counters->narrowest_access, 16);
}

TEST(PtxFaults, AnAsynchronousCopyArrivesAtItsWait) {
  const Conditions tile{.before = ".shared .align 16 .b32 s[64]; .global .u32 seven = 7;"};
  const std::string copies = R"(mov.u32 %r1, s; mad.lo.u32 %r1, %t, 8, %r1;
    cp.async.ca.shared.global [%r1], [seven], 4; cp.async.commit_group;
    cp.async.ca.shared.global [%r1+4], [seven], 4, 0; cp.async.commit_group;)";
  const auto read = [&](const std::string& wait, const std::string& address) {
    return copies + wait + "xor.b32 %r2, %r1, 8; ld.shared.u32 %r0, [" + address + "];" + store;
  };
  EXPECT_THAT(plant(read("cp.async.wait_group ?;", "%r1"), "2", "1", tile),
              Reports(Kind::unstable_result));
  EXPECT_THAT(plant(read("cp.async.wait_group ?;", "%r1+4"), "1", "0", tile),
              Reports(Kind::unstable_result));
  EXPECT_THAT(plant(read("?", "%r2"), "bar.sync 0; cp.async.wait_all;",
                    "cp.async.wait_all; bar.sync 0;", tile),
              Reports(Kind::race, {"cp.async.ca"}));
}

TEST(PtxFaults, LocalMemoryIsBoundedAndStartsUndefined) {
  const std::string body =
      ".local .align 4 .b8 depot[12]; st.local.u32 [depot+8], %t; ld.local.u32 %r0, [depot+?];" +
      store;
  EXPECT_THAT(plant(body, "12", "8"),
              Reports(Kind::out_of_range, {"byte 12 of the local array depot", "has 12"}));
  EXPECT_THAT(plant(body, "-4", "8"), Reports(Kind::out_of_range, {"byte -4 of"}));
  EXPECT_THAT(plant(body, "6", "8"), Reports(Kind::misaligned));
  EXPECT_THAT(plant(body, "4", "8"), Reports(Kind::unstable_result));
}

TEST(PtxFaults, ParametersAreBoundedAndReadOnly) {
  EXPECT_THAT(plant("ld.param.u32 %r0, [y+?];", "8", "4"),
              Reports(Kind::out_of_range, {"parameter y"}));
  EXPECT_THAT(plant("cvta.param.u64 %d0, y; ?", "st.u32 [%d0], 0;", "ld.u32 %r0, [%d0];"),
              Reports(Kind::store_to_input));
}

TEST(PtxFaults, RegistersStartUndefined) {
  EXPECT_THAT(plant("setp.lt.u32 %p0, %t, ?; @%p0 mov.u32 %r0, 1;" + store, "31", "32"),
              Reports(Kind::unstable_result));
  EXPECT_THAT(plant("? selp.u32 %r0, 1, 2, %p0;" + store, "", "mov.pred %p0, 0;"),
              Reports(Kind::unstable_result));
}

TEST(PtxFaults, AShuffleWaitsForLanesThatAreAtABarrier) {
  const std::string body =
      "setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, ?; bar.sync 0;";
  EXPECT_THAT(plant(body, "-1", "0xffff"),
              Reports(Kind::divergent_shuffle, {"thread 16 waits in `bar.sync 0"}));
}

TEST(PtxFaults, AMaskLeavesOutItsOwnLane) {
  EXPECT_THAT(plant("vote.sync.any.pred %p0, 1, ?;", "0xffff", "-1"),
              Reports(Kind::wrong_mask, {"its own lane 16"}));
}

TEST(PtxFaults, ALaneOutsideTheMaskMayBeReadOnlyIfItsValueIsDiscarded) {
  const std::string body = R"(setp.ge.u32 %p0, %t, 20; @%p0 exit;
    shfl.sync.down.b32 %r0, %t, 1, 31, 0xfffff; setp.ge.u32 %p0, %t, ?; @%p0 exit;)" +
                           store;
  EXPECT_THAT(plant(body, "20", "19"), Reports(Kind::unstable_result));
}

TEST(PtxFaults, ABarrierThatNeverFills) {
  const std::string body = "shr.u32 %r0, %t, ?; bar.sync %r0, 64;";
  EXPECT_THAT(plant(body, "5", "6", {.block = {64}}), Reports(Kind::divergent_barrier));
  EXPECT_THAT(plant("bar.sync ?;", "16", "15"), Reports(Kind::divergent_barrier, {"barrier 16"}));
}

TEST(PtxFaults, TrapsAndEndlessLoops) {
  EXPECT_THAT(plant("setp.eq.u32 %p0, %t, ?; @%p0 trap;", "9", "32"),
              Reports(Kind::runaway, {"thread 9 "}));
  EXPECT_THAT(plant("setp.eq.u32 %p0, %t, ?; HERE: @%p0 bra HERE;", "9", "32"),
              Reports(Kind::runaway, {"thread 9 ", "still looping"}));
}

TEST(PtxFaults, AFailedAssertionIsQuoted) {
  const std::string body = R"(setp.ne.u32 %p0, %t, ?; @%p0 ret;
    .param .b64 text, file, function, size; .param .b32 line;
    cvta.global.u64 %d0, condition; st.param.b64 [text], %d0;
    cvta.global.u64 %d0, name; st.param.b64 [file], %d0; st.param.b32 [line], 12;
    call.uni __assertfail, (text, file, line, function, size);)";
  const Conditions conditions{
      .before =
          R"(.global .b8 condition[4] = {105, 60, 110}; .global .b8 name[5] = {97, 46, 99, 117};
    .extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);)"};
  EXPECT_THAT(plant(body, "3", "32", conditions),
              Reports(Kind::runaway, {"thread 3 ", "`i<n` at a.cu:12"}));
}

}  // namespace
}  // namespace warpfold::ptx_test
