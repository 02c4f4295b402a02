// Instructions that read other lanes, and what the checker says when those are switched off.
#include "tests/codegen/emulator/amdgcn/assembly.h"
#include "tests/codegen/emulator/gpu_test.h"

namespace warpfold::amdgcn_test {
namespace {

using Kind = Fault::Kind;

/// What v0 must hold if each lane reads v1 of `source`, or keeps its value if that is negative.
std::function<Word(int)> from(const std::function<int(int lane)>& source) {
  return [=](int lane) { return source(lane) < 0 ? untouched : 100 + source(lane); };
}
std::function<Word(int)> flipped(int bits) {
  return from([=](int lane) { return lane ^ bits; });
}

const std::string wait = "; s_waitcnt lgkmcnt(0)";

TEST(AmdLanes, DppReadsEveryLaneBeforeItWritesAny) {
  expect_values(gfx942, {{"v_add_u32_dpp v1, v1, v1 row_shr:1 bound_ctrl:1; v_mov_b32 v0, v1",
                          [](int lane) { return lane % 16 == 0 ? 100 + lane : 199 + 2 * lane; }}});
}

TEST(AmdLanes, DppCrossesRowsOnGfx9) {
  const std::string move = "v_mov_b32_dpp v0, v1 ";
  expect_values(
      gfx90a,
      {{move + "row_bcast:15 row_mask:0xa", from([](int l) { return l & 16 ? (l & 48) - 1 : -1; })},
       {move + "row_bcast:31 row_mask:0xc", from([](int lane) { return lane >= 32 ? 31 : -1; })},
       {move + "wave_shr:1", from([](int lane) { return lane - 1; })},
       {move + "wave_rol:1", from([](int lane) { return (lane + 1) % 64; })},
       {move + "row_newbcast:3", from([](int lane) { return lane / 16 * 16 + 3; })}});
}

TEST(AmdLanes, LaterChipsFlipAndSelectWithinRows) {
  for (const Chip& chip : {gfx1030, gfx1100_wave64}) {
    expect_values(
        chip, {{"v_mov_b32_dpp v0, v1 row_xmask:11", flipped(11)},
               {"v_mov_b32_dpp v0, v1 dpp8:[7,6,5,4,3,2,1,0]", flipped(7)},
               {"s_mov_b32 s4, 0x76543210; v_permlanex16_b32 v0, v1, s4, 0xfedcba98", flipped(16)},
               {"v_permlane16_b32 v0, v1, 0, -1",
                from([](int lane) { return lane / 16 * 16 + (lane & 8 ? 15 : 0); })}});
  }
  expect_values(gfx1201_wave64,
                {{"v_permlane64_b32 v0, v1", flipped(32)},
                 {"v_xor_b32 v2, 3, v20; v_permlanex16_var_b32 v0, v1, v2", flipped(19)}});
}

TEST(AmdLanes, Gfx950SwapsRowsBetweenTwoRegisters) {
  expect_values(
      gfx950, {{"v_permlane16_swap_b32 v0, v1", from([](int l) { return l & 16 ? l - 16 : -1; })},
               {"v_permlane32_swap_b32 v1, v0", from([](int l) { return l < 32 ? l + 32 : -1; })}});
}

TEST(AmdLanes, TheLdsUnitPermutes) {
  const std::string swizzle = "ds_swizzle_b32 v0, v1 offset:swizzle";
  expect_values(gfx942,
                {{swizzle + "(SWAP,16)" + wait, flipped(16)},
                 {swizzle + "(QUAD_PERM,1,0,3,2)" + wait, flipped(1)},
                 {swizzle + "(BROADCAST,8,5)" + wait, from([](int l) { return l / 8 * 8 + 5; })},
                 {"ds_bpermute_b32 v0, v21, v1 offset:8" + wait,
                  from([](int lane) { return (lane + 2) % 64; })},
                 {"ds_permute_b32 v0, v21, v1 offset:8" + wait,
                  from([](int lane) { return (lane + 62) % 64; })}});
  const std::string across = "v_xor_b32 v2, 132, v21; ds_bpermute_b32 v0, v2, v1" + wait;
  expect_values(gfx1100_wave64, {{across, flipped(1)}});
  expect_values(gfx1201_wave64, {{across, flipped(33)}});
}

/// `code` with only the first 16 lanes on.
std::string in_branch(const std::string& code) {
  return "s_mov_b64 exec, 0xffff;" + code + "; s_mov_b64 exec, -1";
}

TEST(AmdLanes, UsingALaneThatIsOffIsAFault) {
  for (const std::string read :
       {"v_permlane64_b32 v0, v1", "v_permlanex16_b32 v0, v1, 0, 0",
        "v_readlane_b32 s4, v1, 16; v_mov_b32 v0, s4",
        "ds_swizzle_b32 v2, v1 offset:swizzle(SWAP,16); s_waitcnt lgkmcnt(0); v_max_u32 v0, v2, v1",
        "ds_bpermute_b32 v0, v21, v1 offset:4; s_waitcnt lgkmcnt(0)"}) {
    EXPECT_THAT(run(gfx1100_wave64, {read}).report, IsClean()) << read;
    EXPECT_THAT(run(gfx1100_wave64, {in_branch(read)}).report,
                Reports(Kind::divergent_shuffle, {read.substr(0, read.find(' ')), "switched off"}));
  }
  EXPECT_THAT(run(gfx942, {in_branch("v_add_u32_dpp v0, v1, v1 wave_shl:1 bound_ctrl:1")}).report,
              Reports(Kind::divergent_shuffle, {"thread 15 ", "wave_shl", "global_store_dword"}));
}

TEST(AmdLanes, OtherPeoplesKernelsMayReadALaneThatIsOffAndDiscardIt) {
  std::string ladder;
  for (const int step : {8, 4, 2, 1}) {
    ladder += fmt::format("ds_bpermute_b32 v2, v21, v1 offset:{}{}; v_add_u32 v1, v1, v2;",
                          4 * step, wait);
  }
  expect_values(gfx942,
                {{in_branch(ladder + "v_cmp_eq_u32 vcc, 0, v20; v_cndmask_b32 v0, v0, v1, vcc"),
                  [](int lane) { return lane == 0 ? 1720 : untouched; }}});
}

TEST(AmdLanes, SpillsAndWholeWaveModeMayUseLanesThatAreOff) {
  const std::string read = "; v_readlane_b32 s4, v5, 40";
  const std::string whole =
      "s_or_saveexec_b64 s[6:7], -1; v_mov_b32 v5, v1; s_mov_b64 exec, s[6:7]";
  expect_values(gfx942, {{in_branch(whole + read) + "; v_mov_b32 v0, s4", 140}});
  expect_values(gfx942,
                {{in_branch("v_writelane_b32 v5, 7, 40" + read) + "; v_mov_b32 v0, s4", 7}});
}

TEST(AmdLanes, WhatWasNeverSetIsPoison) {
  const auto is_huge =
      testing::AllOf(testing::Gt(0x50000000U), testing::Lt(0xe0000000U), testing::Ne(untouched));
  for (const std::string read :
       {"v_mov_b32 v0, v9", "v_mov_b32 v0, s9", "v_mov_b32_dpp v0, v1 row_mirror bound_ctrl:1",
        "scratch_load_dword v0, off, off offset:8; s_waitcnt vmcnt(0)"}) {
    EXPECT_THAT(run(gfx942, {read}, 5).words[0], is_huge) << read;
  }
}

}  // namespace
}  // namespace warpfold::amdgcn_test
