// mma and wgmma: their rounding, and the faults of a pipeline. Triton's kernels confirm the
// layouts.
#include "tests/codegen/emulator/ptx/ptx_kernel.h"

namespace warpfold::ptx_test {
namespace {

using Kind = Fault::Kind;

/// Every element of the factors is 2^-`a` or 2^-`b`, and every sum starts as 1.
std::string uniform_product(int a, int b) {
  const auto halves = [](int power) { return std::to_string(((15 - power) << 10) * 0x10001); };
  return "mov.b32 %r4, " + halves(a) + "; mov.b32 %r5, " + halves(b) + R"(; mov.b32 %r6, 0f3F800000;
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
      {%r0, %r1, %r2, %r3}, {%r4, %r4, %r4, %r4}, {%r5, %r5}, {%r6, %r6, %r6, %r6};)";
}

TEST(PtxProducts, TermsBelowTheKeptBitsAreCutOffOneByOne) {
  const auto expect_steps = [](int b, const std::string& chip, std::uint32_t steps) {
    expect_threads(uniform_product(12, b), [=](auto) { return 0x3f800000 + steps; },
                   {.chip = chip});
  };
  expect_steps(12, "sm_80", 8);
  expect_steps(13, "sm_80", 0);
  expect_steps(13, "sm_90", 4);
  expect_steps(14, "sm_90", 0);
}

TEST(PtxProducts, IntegerSumsWrapUnlessTheySaturate) {
  const std::string product = R"(mov.b32 %r4, 0x01010101; mov.b32 %r6, 0x7fffffff;
    mma.sync.aligned.m8n8k16.row.col?.s32.s8.u8.s32 {%r0, %r1}, {%r4}, {%r4}, {%r6, %r6};)";
  expect_threads(filled(product, "?", ""), [](auto) { return 0x8000000f; });
  expect_threads(filled(product, "?", ".satfinite"), [](auto) { return 0x7fffffff; });
}

TEST(PtxProducts, AProductNeedsItsWholeWarpAndItsChip) {
  EXPECT_THAT(check_body("setp.eq.u32 %p0, %t, 7; @%p0 bra end;" + uniform_product(0, 0) +
                         "end: bar.sync 0; st.global.u32 [%own], %t;"),
              Reports(Kind::divergent_shuffle, {"thread 7"}));
  EXPECT_THAT([] { check_body(uniform_product(0, 0), {.chip = "sm_75"}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("needs sm_80")));
}

const Conditions one_group{.block = {128}, .chip = "sm_90a"};

/// Ones in registers times a static array, in which column j holds j + 1. Then `rest`.
std::string group_product(const std::string& rest) {
  return R"(.shared .align 128 .b32 unused[8]; .shared .align 128 .b16 right[128];
    st.shared.u32 [unused], 0;
    mov.u32 %r7, right; mad.lo.u32 %r6, %t, 2, %r7; bfe.u32 %r5, %t, 3, 3; add.u32 %r5, %r5, 1;
    cvt.rn.f16.u32 %h0, %r5; st.shared.b16 [%r6], %h0; fence.proxy.async; bar.sync 0;
    bfe.u32 %r7, %r7, 4, 14; cvt.u64.u32 %d0, %r7; or.b64 %d0, %d0, 0x80000;
    mov.b32 %r4, 0x3c003c00; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
      {%r0, %r1, %r2, %r3}, {%r4, %r4, %r4, %r4}, %d0, 0, 1, -1, 0;
    wgmma.commit_group.sync.aligned;)" +
         rest;
}

const std::string wait = "wgmma.wait_group.sync.aligned 0;";
const std::string use = "cvt.rzi.s32.f32 %r0, %r1;";

TEST(PtxProducts, ADescriptorReachesAStaticArray) {
  expect_threads(
      group_product(wait + use), [](auto t) { return -16 * (t % 4 * 2 + 2); }, one_group);
}

TEST(PtxProducts, SumsAndFactorsMustBeLeftAloneUntilTheWait) {
  const std::string finish = "st.global.u32 [%own], %r0;";
  EXPECT_THAT(check_body(group_product(use + wait + finish), one_group),
              Reports(Kind::missing_wait, {"without waiting for the product"}));
  const std::string overwrite = "bar.sync 0; st.shared.b16 [%r6], 0; bar.sync 0;";
  EXPECT_THAT(check_body(group_product(overwrite + wait + finish), one_group),
              Reports(Kind::missing_wait, {"factor overwritten"}));
  EXPECT_THAT(check_body(group_product(wait + overwrite + finish), one_group), IsClean());
  EXPECT_THAT(check_body(group_product(wait + finish), {.block = {96}, .chip = "sm_90a"}),
              Reports(Kind::divergent_shuffle, {"four whole warps"}));
}

}  // namespace
}  // namespace warpfold::ptx_test
