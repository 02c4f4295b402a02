// Instructions that concern one lane give the values that AMD's ISA guides document.
#include <bit>

#include "tests/codegen/emulator/amdgcn/assembly.h"

namespace warpfold::amdgcn_test {
namespace {

Word bits(float x) { return std::bit_cast<Word>(x); }

constexpr Word quiet_nan = 0x7fc00000;
constexpr Word signalling_nan = 0x7f800001;
// Halves.
constexpr Word one_and_two = 0x4000'3c00;
constexpr Word three_and_four = 0x4400'4200;

TEST(AmdArithmetic, ScalarInstructionsSetTheirConditionCode) {
  const std::string value = "; v_mov_b32 v0, s4";
  const std::string flag = "; s_cselect_b32 s4, 1, 0" + value;
  expect_values(gfx942, {{"s_add_u32 s4, -1, 2" + flag, 1},
                         {"s_add_i32 s4, -1, 2" + flag, Word{0}},
                         {"s_add_i32 s4, 0x7fffffff, 1" + flag, 1},
                         {"s_sub_u32 s4, 1, 2; s_subb_u32 s4, 7, 3" + value, 3},
                         {"s_and_b32 s4, 1, 2" + flag, Word{0}},
                         {"s_cmp_eq_u32 1, 1; s_mul_i32 s4, 0, 0" + flag, 1},
                         {"s_movk_i32 s4, 0x8000" + value, 0xffff8000},
                         {"s_mov_b32 s4, -1; s_cmpk_eq_i32 s4, 0xffff" + flag, 1},
                         {"s_mov_b32 s4, -1; s_cmpk_eq_u32 s4, 0xffff" + flag, Word{0}},
                         {"s_mov_b32 s5, 0xf80; s_bfe_i32 s4, s5, 0x80004" + value, 0xfffffff8},
                         {"s_mov_b64 s[4:5], 0x80000000; v_mov_b32 v0, s5", Word{0}},
                         {"s_mov_b64 s[4:5], -2; v_mov_b32 v0, s5", 0xffffffff},
                         {"s_ff1_i32_b64 s4, 0" + value, 0xffffffff},
                         {"s_flbit_i32 s4, 0xffff0000" + value, 16},
                         {"s_absdiff_i32 s4, 2, 7" + value, 5},
                         {"s_mov_b32 s7, 9; s_mov_b32 m0, 2; s_movrels_b32 s4, s5" + value, 9}});
}

TEST(AmdArithmetic, ScalarFloatsAreThoseOfTheVectorUnit) {
  const std::string value = "; v_mov_b32 v0, s4";
  expect_values(
      gfx1201,
      {{"s_mov_b32 s4, 1.0; s_fmac_f32 s4, 2.0, 4.0" + value, bits(9)},
       {"s_mov_b32 s4, -1; s_add_f16 s4, 1.0, 2.0" + value, 0x4200},
       {"s_cvt_hi_f32_f16 s4, 0x40003c00" + value, bits(2)},
       {"s_cmp_nlt_f32 0x7fc00000, 1.0; s_cselect_b32 s4, 5, 6" + value, 5},
       {"s_mov_b32 exec_lo, 0; v_s_rcp_f32 s4, -4.0; s_mov_b32 exec_lo, -1" + value, bits(-0.25)}});
}

TEST(AmdArithmetic, IntegersCarrySaturateAndPermute) {
  expect_values(
      gfx950,
      {{with({0xffffffff, 5}) + "v_add_co_u32 v4, vcc, v2, v20; v_addc_co_u32 v0, vcc, 0, v3, vcc",
        [](int lane) { return lane == 0 ? 5 : 6; }},
       {"v_sub_u32_e64 v0, 7, v20 clamp", [](int lane) { return std::max(7 - lane, 0); }},
       {with({0x7fffffff}) + "v_add_i32 v0, v2, 1 clamp", 0x7fffffff},
       {with({0xff800001}) + "v_mul_i32_i24 v0, 2, v2", 0xff000002},
       {with({0xffffffff}) + "v_mad_u64_u32 v[4:5], vcc, v2, v2, -1; v_mov_b32 v0, v5", 0xfffffffe},
       {with({0x8899aabb, 0x11223344, 0x0d0c0b07}) + "v_perm_b32 v0, v2, v3, v4", 0xff00ff88},
       {with({1, 0x80000000}) + "v_alignbit_b32 v0, v2, v3, 63", 3},
       {with({0xf0f0, 0xcccc, 0xaaaa}) + "v_bitop3_b32 v0, v2, v3, v4 bitop3:0x1e", 0x1e1e},
       {with({0x01ff0203, 0x04050607}) + "v_dot4_i32_i8 v0, v2, v3, 1", 33},
       {"v_mbcnt_lo_u32_b32 v0, -1, 0; v_mbcnt_hi_u32_b32 v0, -1, v0",
        [](int lane) { return lane; }},
       {"v_accvgpr_write_b32 a3, v1; v_accvgpr_read_b32 v0, a3",
        [](int lane) { return lane + 100; }},
       {with({7, 8, 9}) + "s_set_gpr_idx_on 2, gpr_idx(SRC0); v_mov_b32 v0, v2; s_set_gpr_idx_off",
        9}});
  expect_values(gfx1030, {{with({7, 8, 9}) + "s_mov_b32 m0, 1; v_movrels_b32 v0, v2", 8},
                          {with({7}) + "v_swap_b32 v0, v2; v_xor_b32 v0, v0, v2", untouched ^ 7}});
}

TEST(AmdArithmetic, WhatBecomesOfTheUpperHalfDependsOnTheGeneration) {
  const std::string halves = with({one_and_two, three_and_four});
  expect_values(gfx900, {{halves + "v_add_f16 v0, v2, v3", 0x4400},
                         {halves + "v_fma_legacy_f16 v0, v2, v3, v2", 0x4400},
                         {halves + "v_fma_f16 v0, v2, v3, v2", 0xaaaa4400},
                         {halves + "v_fma_f16 v0, v2, v3, v2 op_sel:[1,0,0,1]", 0x4700bbbb}});
  expect_values(gfx1030, {{halves + "v_add_f16 v0, v2, v3", 0xaaaa4400}});
  for (const Chip& chip : {gfx1100, gfx1201_wave64}) {
    expect_values(chip, {{halves + "v_add_f16 v0.h, v2.h, v3.l", 0x4500bbbb},
                         {halves + "v_add_f16_e64 v0.l, -v2.l, v3.h", 0xaaaa4200},
                         {"v_swap_b16 v0.l, v0.h", 0xbbbbaaaa}});
  }
}

TEST(AmdArithmetic, SdwaReadsAndWritesParts) {
  const std::string move = with({0x1280ff34}) + "v_mov_b32_sdwa v0, ";
  for (const Chip& chip : {gfx942, gfx1030}) {
    expect_values(
        chip, {{move + "v2 dst_sel:DWORD src0_sel:BYTE_2", 0x80},
               {move + "sext(v2) dst_sel:DWORD src0_sel:BYTE_2", 0xffffff80},
               {move + "v2 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:WORD_1", 0xaaaa80bb},
               {move + "v2 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:WORD_1", 0xffff8000},
               {move + "v2 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:DWORD", 0xff340000}});
  }
}

TEST(AmdArithmetic, PackedAndDualInstructionsReadBeforeTheyWrite) {
  const std::string halves = with({one_and_two, three_and_four});
  expect_values(
      gfx942,
      {{halves + "v_pk_add_f16 v0, v2, v3 neg_hi:[1,0]", 0x4000'4400},
       {halves + "v_pack_b32_f16 v0, 2.0, -v3", 0xc200'4000},
       {halves + "v_pk_mul_f16 v0, v3, 2.0", 0x0000'4600},
       {halves + "v_pk_mul_f16 v0, v3, 2.0 op_sel_hi:[1,0]", 0x4800'4600},
       {"v_pk_add_u16 v0, v0, 0 op_sel:[1,0] op_sel_hi:[0,0]", 0xbbbbaaaa},
       {with({bits(3), bits(5)}) +
            "v_pk_mul_f32 v[2:3], v[2:3], 2.0 op_sel:[1,0] op_sel_hi:[0,0]; v_sub_f32 v0, v2, v3",
        bits(4)},
       {with({1, 2, 30, 40}) +
            "v_pk_mov_b32 v[2:3], v[4:5], v[2:3] op_sel:[1,0]; v_sub_u32 v0, v2, v3",
        39},
       {halves + "v_fma_mixhi_f16 v0, v2, -v3, 1.0 op_sel:[1,0,0] op_sel_hi:[1,1,0]", 0xc500bbbb},
       {halves + "v_dot2_f32_f16 v0, v2, v3, 1.0", bits(12)}});
  expect_values(gfx1100, {{with({1, 20}) + "v_dual_mov_b32 v2, v3 :: v_dual_mov_b32 v3, v2;"
                                           "v_sub_nc_u32 v0, v2, v3",
                           19}});
}

TEST(AmdArithmetic, ExtremesTreatNansAsTheirNamesAndModesSay) {
  const std::string quiet = with({quiet_nan, bits(1), bits(2)});
  const std::string signalling = with({signalling_nan, bits(1)}) + "v_max_f32 v0, v2, v3";
  expect_values(gfx950, {{quiet + "v_max3_f32 v0, v3, v2, v4", bits(2)},
                         {quiet + "v_maximum3_f32 v0, v3, v2, v4", quiet_nan},
                         {quiet + "v_maximum3_f32 v0, v3, v4, v2", quiet_nan},
                         {quiet + "v_med3_f32 v0, v2, v3, v4", bits(1)},
                         {with({0, bits(-0.0F)}) + "v_min_f32 v0, v2, v3", bits(-0.0F)},
                         {quiet + "v_max_f32_e64 v0, v2, v2 clamp", Word{0}},
                         {signalling, signalling_nan | quiet_nan}});
  expect_values(gfx950, {{signalling, bits(1)}}, ".amdhsa_ieee_mode 0");
}

TEST(AmdArithmetic, TheModeRegisterSetsRoundingAndSubnormals) {
  const std::string doubled = with({1}) + "v_add_f32 v0, v2, v2";
  const std::string sum = with({bits(0x1p-30F)}) + "v_add_f32 v0, 1.0, v2";
  expect_values(gfx1030,
                {{doubled, Word{0}},
                 {"s_denorm_mode 15;" + doubled, 2},
                 {with({1}) + "v_log_f32 v0, v2", 0xff800000},
                 {sum, bits(1)},
                 {"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1;" + sum, bits(1) + 1}},
                ".amdhsa_float_denorm_mode_32 0");
}

TEST(AmdArithmetic, ConversionsRoundOnceAndSaturate) {
  expect_values(gfx950, {{with({bits(65520)}) + "v_cvt_f16_f32 v0, v2", 0x7c00},
                         {with({bits(0x1.8p-24F)}) + "v_cvt_f16_f32 v0, v2", 2},
                         {with({bits(1e9)}) + "v_cvt_pkrtz_f16_f32 v0, v2, -1.0", 0xbc00'7bff},
                         {with({0x3f818000}) + "v_cvt_pk_bf16_f32 v0, v2, 2.0", 0x4000'3f82},
                         {with({bits(3e9)}) + "v_cvt_i32_f32 v0, v2", 0x7fffffff},
                         {with({quiet_nan}) + "v_cvt_u32_f32 v0, v2", Word{0}},
                         {with({bits(-0.5)}) + "v_rndne_f32 v0, v2", bits(-0.0F)},
                         {with({bits(-1e-20)}) + "v_fract_f32 v0, v2", bits(1) - 1},
                         // The exact result lies just under a tie, which f32 would round it to.
                         {with({0x4200, 0x6801, 0x8001}) + "v_fma_f16 v0, v2, v3, v4", 0xaaaa6e01},
                         {"v_cvt_f32_f64 v0, 0x40590000", bits(100)}});
}

}  // namespace
}  // namespace warpfold::amdgcn_test
