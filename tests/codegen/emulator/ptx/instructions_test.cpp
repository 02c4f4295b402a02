// Instructions give the values that the PTX ISA documents.
#include "tests/codegen/emulator/ptx/ptx_kernel.h"

namespace warpfold::ptx_test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Each text leaves its value in %r0.
void expect_values(const std::vector<std::pair<std::string, std::uint32_t>>& cases,
                   Conditions conditions = {}) {
  conditions.block = {1};
  for (const auto& [text, value] : cases)
    expect_threads(text + ";", [value = value](auto) { return value; }, conditions);
}

const std::string high_word = "; mov.b64 {_, %r0}, %d0";
const std::string half = "; cvt.u32.u16 %r0, %h0";
const std::string truth = "; selp.b32 %r0, 1, 0, %p0";

TEST(PtxInstructions, Integers) {
  expect_values({{"add.sat.s32 %r0, 0x7fffffff, 1", 0x7fffffff},
                 {"mul.hi.s32 %r0, -2, 0x40000001", 0xffffffff},
                 {"mul.hi.u64 %d0, -1, -1" + high_word, 0xffffffff},
                 {"mad.wide.s16 %r0, -3, 300, 1", -899},
                 {"mul24.hi.u32 %r0, 0xff800000, 0x400", 0x20000},
                 {"div.s32 %r0, -7, 2", -3},
                 {"rem.s32 %r0, -7, 2", -1},
                 {"div.s32 %r0, 0x80000000, -1", 0x80000000},
                 {"max.s16 %h0, -1, 1" + half, 1},
                 {"min.relu.s16x2 %r0, 0xffff0005, 0x00010007", 5},
                 {"dp4a.s32.u32 %r0, 0xff000002, 0xff000003, 10", -239},
                 {"dp2a.hi.u32.s32 %r0, 0x00020003, 0xff040000, 0", 10},
                 {"add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0", 6},
                 {"sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 0", 4},
                 {"mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0", 0xffffffff}});
}

TEST(PtxInstructions, Bits) {
  expect_values({{"shl.b32 %r0, 1, 32", 0},
                 {"shr.s16 %h0, 0x8000, 40" + half, 0xffff},
                 {"shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3},
                 {"shf.r.clamp.b32 %r0, 1, 2, 40", 2},
                 {"bfe.s32 %r0, 0x00000f00, 8, 4", 0xffffffff},
                 {"bfe.s32 %r0, 0x80000000, 40, 4", 0xffffffff},
                 {"bfe.s32 %r0, -1, 4, 0", 0},
                 {"bfi.b64 %d0, 0xabcd, 0x1111111122222222, 24, 16" + high_word, 0x111111ab},
                 {"bfind.s32 %r0, -5", 2},
                 {"bfind.shiftamt.u64 %r0, 1", 63},
                 {"fns.b32 %r0, 0xaaaaaaaa, 3, -2", 1},
                 {"lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a},
                 {"prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741", 0xff774411},
                 {"prmt.b32.b4e %r0, 0x33221100, 0x77665544, 1", 0x66770011},
                 {"bmsk.clamp.b32 %r0, 28, 40", 0xf0000000},
                 {"szext.wrap.s32 %r0, 0x1f, 37", 0xffffffff}});
}

TEST(PtxInstructions, Floats) {
  expect_values(
      {{"add.rp.f32 %r0, 1.0, 0f00000001", 0x3f800001},
       {"add.rp.ftz.f32 %r0, 1.0, 0f00000001", 0x3f800000},
       {"mul.ftz.f32 %r0, 0f00800000, 0f3f7fffff", 0},
       {"sub.rm.f32 %r0, 1.0, 1.0", 0x80000000},
       {"div.rz.f32 %r1, 1.0, 3.0; div.rn.f32 %r2, 1.0, 3.0; sub.s32 %r0, %r2, %r1", 1},
       {"fma.rn.f32 %r0, 0f3f800001, 0f3f7fffff, -1.0", 0x337ffffe},
       {"mul.sat.f32 %r0, 0f7f800000, 0.0", 0},
       {"max.f32 %r0, 0fffc00000, 2.0", 0x40000000},
       {"max.NaN.f32 %r0, 0fffc00000, 2.0", 0x7fffffff},
       {"min.f32 %r0, 0.0, -0.0", 0x80000000},
       {"max.xorsign.abs.f32 %r0, -4.0, 2.0", 0xc0800000},
       {"div.approx.f32 %r0, 0f7f000000, 0f7f000000", 0},
       {"ex2.approx.ftz.f32 %r0, -130.0", 0},
       {"copysign.f32 %r0, -1.0, 2.0", 0xc0000000},
       {"setp.ne.f32 %p0, 0f7fc00000, 1.0" + truth, 0},
       {"setp.ltu.f32 %p0, 0f7fc00000, 1.0" + truth, 1},
       {"mov.b32 %r1, 0x3c007bff; add.f16x2 %r0, %r1, %r1", 0x40007c00},
       // The product is a tie, which an addend far below the last place of an f64 breaks.
       {"mov.b16 %h1, 0x3fc0; mov.b16 %h2, 0x3f83; mov.b16 %h3, 1; fma.rn.bf16 %h0, %h1, %h2, %h3" +
            half,
        0x3fc5}});
}

TEST(PtxInstructions, Conversions) {
  expect_values({{"cvt.rni.s32.f32 %r0, 2.5", 2},
                 {"cvt.rzi.u32.f32 %r0, -7.0", 0},
                 {"cvt.rzi.s8.f32 %r0, -1e9", -128},
                 {"cvt.rzi.s32.f32 %r0, 0f7fc00000", 0},
                 {"cvt.rzi.s32.f64 %r0, 0d7ff8000000000000", 0x80000000},
                 {"cvt.sat.u8.s32 %r0, 300", 255},
                 {"mov.b32 %r1, 0x180; cvt.s64.s8 %d0, %r1" + high_word, 0xffffffff},
                 {"cvt.rn.f32.u64 %r0, 0x8000008000000001", 0x5f000001},
                 {"cvt.rz.f16.f32 %h0, 1e9" + half, 0x7bff},
                 {"cvt.rn.relu.bf16x2.f32 %r0, 1.0, -1.0", 0x3f800000},
                 {"cvt.rna.tf32.f32 %r0, 0f3f801000", 0x3f802000},
                 {"cvt.rn.satfinite.e4m3x2.f32 %h0, 1e9, -0.001953125" + half, 0x7e81},
                 {"mov.b16 %h0, 0x7b3c; cvt.rn.f16x2.e5m2x2 %r0, %h0", 0x7b003c00},
                 {"cvt.pack.sat.s8.s32.b32 %r0, 300, -300, 0x1234", 0x12347f80}});
}

TEST(PtxInstructions, ThoseOfBlackwell) {
  expect_values(
      {{"mov.b64 %d1, 0x3f80000040000000; fma.rn.f32x2 %d0, %d1, %d1, %d1" + high_word, 0x40000000},
       {"max.abs.f32 %r0, 1.0, -4.0, 2.0", 0x40800000},
       {"mov.b16 %h0, 0x4000; fma.rn.f32.f16 %r0, %h0, %h0, 1.0", 0x40a00000},
       {"mov.b16 %h0, 0x4000; sub.f32.bf16 %r0, %h0, 1.0", 0x3f800000}},
      {.chip = "sm_100a"});
  expect_threads(
      "cvt.rn.f32.u32 %r1, %t; neg.f32 %r1, %r1; redux.sync.max.abs.NaN.f32 %r0, %r1, -1;",
      [](auto) { return 0x41f80000; }, {.chip = "sm_100a"});
}

TEST(PtxInstructions, AcrossLanes) {
  const std::string odd = "and.b32 %r1, %t, 1; setp.ne.u32 %p0, %r1, 0;";
  expect_threads("shfl.sync.down.b32 %r0|%p0, %t, 3, 31, -1; @!%p0 add.u32 %r0, %r0, 100;",
                 [](auto t) { return t < 29 ? t + 3 : t + 100; });
  expect_threads("mov.u32 %r0, %t; shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;",
                 [](auto t) { return t ^ 1; });
  expect_threads(odd + "vote.sync.ballot.b32 %r0, !%p0, -1;", [](auto) { return 0x55555555; });
  expect_threads(odd + "match.any.sync.b32 %r0, %r1, -1;",
                 [](auto t) { return 0x55555555U << t % 2; });
  expect_threads("sub.s32 %r1, 9, %t; redux.sync.min.s32 %r0, %r1, -1;", [](auto) { return -22; });
  expect_threads("elect.sync _|%p0, -1" + truth + ";", [](auto t) { return t == 0; });
  expect_threads(odd + "bar.red.popc.u32 %r0, 0, %p0;", [](auto) { return 35; }, {.block = {70}});
}

TEST(PtxInstructions, MatricesAreLoadedByRowsOrByColumns) {
  // Element (row, column) of the one matrix is 8 * row + column.
  const std::string load = R"(.shared .align 16 .b32 m[32];
    mov.u32 %r1, m; mad.lo.u32 %r2, %t, 4, %r1; mad.lo.u32 %r3, %t, 0x20002, 0x10000;
    st.shared.u32 [%r2], %r3; mad.lo.u32 %r2, %t, 16, %r1;
    ldmatrix.sync.aligned.m8n8.x1?.shared.b16 {%r0}, [%r2];)";
  expect_threads(filled(load, "?", ""), [](auto t) { return 2 * t + ((2 * t + 1) << 16); });
  expect_threads(filled(load, "?", ".trans"),
                 [](auto t) { return (t % 4 * 16 + t / 4) * 0x10001 + 0x80000; });
}

TEST(PtxInstructions, VariablesStartWithTheirInitialisers) {
  expect_values({{"ld.const.u32 %r0, [grid+8]", 3},
                 {"ld.const.u32 %r0, [grid+4]", 0},
                 {"ld.global.u64 %d0, [pointer]; ld.u32 %r0, [%d0]", 4},
                 {"ld.global.u64 %d0, [bytes]; ld.u32 %r0, [%d0]", 0x3fc00000},
                 {"atom.global.inc.u32 %r1, [count], 9; ld.u32 %r0, [count]", 1}},
                {.before = R"(.const .u32 grid[2][2] = {{1}, {3, 4}};
                   .global .f32 real = 1.5; .global .u32 count;
                   .global .u64 pointer = generic(grid)+12;
                   .global .align 8 .u8 bytes[] = {0xff(real), 0xff00(real), 0xff0000(real),
                     0xff000000(real), 0xff00000000(real), 0, 0, 0};)"});
}

TEST(PtxInstructions, GenericAddressesReachEverySpace) {
  expect_threads(R"(.shared .b32 s[32]; .local .b32 l;
    cvta.shared.u64 %d0, s; mad.wide.u32 %d0, %t, 4, %d0; cvta.local.u64 %d1, l;
    setp.lt.u32 %p0, %t, 10; setp.lt.u32 %p1, %t, 20;
    selp.b64 %d2, %d1, %own, %p1; selp.b64 %d2, %d0, %d2, %p0;
    st.u32 [%d2], %t; ld.u32 %r0, [%d2]; isspacep.local %p2, %d2; @%p2 add.u32 %r0, %r0, 100;)",
                 [](auto t) { return t >= 10 && t < 20 ? t + 100 : t; });
}

TEST(PtxInstructions, GridsAndBlocksHaveThreeAxes) {
  const Outcome outcome = check_body(R"(
    mov.u32 %r1, %tid.y; mov.u32 %r2, %tid.z; mov.u32 %r3, %ctaid.y; mov.u32 %r4, %ctaid.z;
    mad.lo.u32 %r0, %r2, 10, %r1; mad.lo.u32 %r0, %r3, 100, %r0; mad.lo.u32 %r0, %r4, 1000, %r0;
    red.global.max.u32 [%own], %r0;)",
                                     {.block = {3, 4, 5}, .grid = {2, 6, 7}});
  EXPECT_THAT(outcome, IsClean());
  EXPECT_THAT(outcome.y, testing::Each(6543));
}

TEST(PtxInstructions, WhatIsNotKnownIsNamedWithItsLine) {
  for (const auto& [body, name] :
       {std::pair("vadd.u32.u32.u32 %r0, %r1.b0, %r2;", "instruction `vadd.u32.u32.u32`"),
        {"add.wrap.s32 %r0, %r1, %r2;", "modifier .wrap"},
        {"add.s8 %r0, %r1, %r2;", "type .s8"},
        {"mov.u32 %r0, %smid;", "%smid"}}) {
    EXPECT_THAT([body = body] { check_body(body); },
                ThrowsMessage<Error>(AllOf(HasSubstr("line 8"), HasSubstr(name))));
  }
}

TEST(PtxInstructions, OneThatTheTargetLacksIsAnError) {
  EXPECT_THAT([] { check_body("redux.sync.add.s32 %r0, %t, -1;", {.chip = "sm_75"}); },
              ThrowsMessage<Error>(HasSubstr("which sm_75 lacks")));
  EXPECT_THAT([] { check_body("redux.sync.max.f32 %r0, %t, -1;", {.chip = "sm_120"}); },
              ThrowsMessage<Error>(HasSubstr("which sm_120 lacks")));
}

TEST(PtxInstructions, AnUnknownOneInAnotherKernelDoesNoHarm) {
  const std::string text =
      kernel_text("", ".entry exotic() { .reg .b32 r; tex.1d.v4.s32.s32 {r, r, r, r}, [r, {r}]; }");
  EXPECT_THAT(check_kernel(text, Target("nvptx:sm_90"), {1}, {1}, {Array({1}, u32)}, {.name = "k"}),
              IsClean());
}

}  // namespace
}  // namespace warpfold::ptx_test
