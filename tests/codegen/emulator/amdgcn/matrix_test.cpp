// MFMA, WMMA and the loads that feed them. Triton's kernels confirm the layouts that it uses.
#include <bit>

#include "tests/codegen/emulator/amdgcn/assembly.h"
#include "tests/codegen/emulator/gpu_test.h"

namespace warpfold::amdgcn_test {
namespace {

using Kind = Fault::Kind;

Word bits(float x) { return std::bit_cast<Word>(x); }

TEST(AmdMatrix, InAWave64EachGenerationHasItsOwnOrderOfRows) {
  // Row i of the left factor is all i, and the right one is all ones. v0 gets a lane's second sum.
  const std::string factors =
      "v_and_b32 v2, 15, v20; v_mul_u32_u24 v2, 0x10101, v2; v_lshl_or_b32 v2, v2, 8, v2;"
      "v_mov_b32 v3, v2; v_mov_b32 v4, v2; v_mov_b32 v5, v2; v_mov_b32 v6, 0x01010101;"
      "v_mov_b32 v7, v6; v_mov_b32 v8, v6; v_mov_b32 v9, v6;";
  const auto expect_rows = [&](const Chip& chip, const std::string& product, int (*row)(int)) {
    expect_values(chip, {{factors + product + ", 3; v_mov_b32 v0, v13",
                          [=](int lane) -> Word { return 3 + 16 * row(lane / 16); }}});
  };
  expect_rows(gfx90a, "v_mfma_i32_16x16x16i8 v[12:15], v2, v6", [](int i) { return 4 * i + 1; });
  expect_rows(gfx1100_wave64, "v_wmma_i32_16x16x16_iu8 v[12:15], v[2:5], v[6:9]",
              [](int i) { return 4 + i; });
  expect_rows(gfx1201_wave64, "v_wmma_i32_16x16x16_iu8 v[12:15], v2, v6",
              [](int i) { return i % 2 * 8 + i / 2 * 4 + 1; });
}

TEST(AmdMatrix, TheSameBytesAreHalfAsLargeOnGfx942) {
  const std::string product =
      with({0x40404040, 0x40404040, 0xc4c4c4c4, 0xc4c4c4c4}) +
      "v_mfma_f32_16x16x32_fp8_bf8 v[8:11], v[2:3], v[4:5], 1.0; v_mov_b32 v0, v8";
  expect_values(gfx942, {{product, bits(1 + 32 * 1 * -2)}});
  expect_values(gfx950, {{product, bits(1 + 32 * 2 * -4)}});
}

TEST(AmdMatrix, Gfx90aFlushesSubnormalHalves) {
  const std::string product = with({0x00010001, 0x00010001, 0x3c003c00, 0x3c003c00}) +
                              "v_mfma_f32_16x16x16f16 v[8:11], v[2:3], v[4:5], 0; v_mov_b32 v0, v8";
  expect_values(gfx90a, {{product, 0}});
  expect_values(gfx942, {{product, bits(0x1p-20F)}});
}

TEST(AmdMatrix, WmmaNeedsEveryLaneAndOnGfx11RepeatedFactors) {
  const std::string product = "v_wmma_i32_16x16x16_iu8 v[8:15], v[2:5], v[2:5], 0;";
  EXPECT_THAT(run(gfx1100, {with({1, 1, 1, 1}) + "v_mov_b32 v3, v20;" + product}).report,
              Reports(Kind::divergent_shuffle, {"thread 16", "same left factor as thread 0"}));
  EXPECT_THAT(run(gfx1100, {with({1, 1, 1, 1}) + "s_mov_b32 exec_lo, 7;" + product +
                            "s_mov_b32 exec_lo, -1"})
                  .report,
              Reports(Kind::divergent_shuffle, {"lane 3 is switched off"}));
}

TEST(AmdMatrix, FormsWithSeveralBlocksAreRefused) {
  EXPECT_THROW(run(gfx90a, {"v_mfma_f32_16x16x4f16 v[4:19], v[2:3], v[2:3], 0"}), Error);
  EXPECT_THROW(run(gfx942, {"v_mfma_f32_16x16x4_4b_f16 v[4:19], v[2:3], v[2:3], 0"}), Error);
}

TEST(AmdMatrix, ALoadIntoTheLdsLandsWhenItIsWaitedFor) {
  const std::string load =
      "global_store_dword v21, v1, s[20:21] offset:512; s_waitcnt vmcnt(0); s_movk_i32 m0, 8;"
      "global_load_lds_dword v21, s[20:21] offset:512;";
  const std::string read = "ds_read_b32 v0, v21 offset:520; s_waitcnt vmcnt(0) lgkmcnt(0)";
  expect_values(gfx942,
                {{load + "s_waitcnt vmcnt(0);" + read, [](int lane) { return 100 + lane; }}});
  EXPECT_THAT(run(gfx942, {load + read}).report, Reports(Kind::unstable_result));
}

}  // namespace
}  // namespace warpfold::amdgcn_test
