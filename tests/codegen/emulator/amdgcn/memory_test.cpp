// Loads, stores and atomic operations, and the waits that must follow them.
#include "tests/codegen/emulator/amdgcn/assembly.h"
#include "tests/codegen/emulator/gpu_test.h"

namespace warpfold::amdgcn_test {
namespace {

using Kind = Fault::Kind;

const std::string wait = "; s_waitcnt vmcnt(0) lgkmcnt(0);";

Word own(int lane) { return 100 + lane; }

TEST(AmdMemory, SixteenBitLoadsKeepTheOtherHalfUnlessRegistersHaveEcc) {
  const std::string stored = with({0x1234f678}) + "ds_write_b32 v21, v2;";
  const std::string upper = stored + "ds_read_u16_d16_hi v0, v21" + wait;
  for (const Chip& chip : {gfx900, gfx1100}) {
    expect_values(
        chip, {{upper, 0xf678bbbb},
               {stored + "ds_read_i8_d16 v0, v21 offset:1" + wait, 0xaaaafff6},
               {stored + "ds_read_i16 v0, v21" + wait, 0xfffff678},
               {stored + "ds_write_b8_d16_hi v21, v0; ds_read_b32 v0, v21" + wait, 0x1234f6aa}});
  }
  expect_values(gfx942, {{upper, 0xf6780000}});
}

TEST(AmdMemory, PairedAccessesScaleTheirOffsets) {
  expect_values(gfx942, {{"ds_write2st64_b32 v21, v20, v1 offset0:1 offset1:2; v_mov_b32 v2, v21;"
                          "ds_read2_b32 v[2:3], v2 offset0:128 offset1:64" +
                              wait + "v_sub_u32 v0, v2, v3",
                          100}});
}

TEST(AmdMemory, WordsMayBeStoredAtAnyAddress) {
  const Outcome outcome =
      run(gfx1100, {with({0x44332211}) + "global_store_b32 v21, v2, s[20:21] offset:513"}, 1);
  EXPECT_THAT(outcome.report, IsClean());
  EXPECT_EQ(outcome.words[128], 0x33221100);
  EXPECT_EQ(outcome.words[129], 0x44);
}

TEST(AmdMemory, BuffersGiveZeroOutsideTheirRangeWordByWord) {
  const std::string buffer =
      "s_mov_b64 s[4:5], s[20:21]; s_movk_i32 s6, 40; s_mov_b32 s7, 0x31027000;"
      "s_movk_i32 s8, 512; buffer_store_dword v1, v21, s[4:7], s8 offen" +
      wait + "buffer_load_dwordx2 v[2:3], v21, s[4:7], s8 offen" + wait + "v_mov_b32 v0, ";
  for (const Chip& chip : {gfx942, gfx1201}) {
    expect_values(chip, {{buffer + "v2", [](int lane) { return lane < 10 ? own(lane) : 0; }}});
    expect_values(chip, {{buffer + "v3", [](int lane) { return lane < 9 ? own(lane + 1) : 0; }}});
  }
}

TEST(AmdMemory, FlatAddressesReachLdsAndScratchThroughTheirApertures) {
  const std::string load = "; v_mov_b32 v3, s5; flat_load_dword v0, v[2:3]" + wait;
  for (const Chip& chip : {gfx942, gfx1100}) {
    expect_values(
        chip,
        {{"ds_write_b32 v21, v1; s_mov_b64 s[4:5], src_shared_base; v_mov_b32 v2, v21" + load, own},
         {"scratch_store_dword off, v1, off offset:12; s_mov_b64 s[4:5], src_private_base;"
          "v_mov_b32 v2, 12" +
              load,
          own}});
  }
  EXPECT_THAT(run(gfx942, {"scratch_store_dword off, v1, off offset:64"}).report,
              Reports(Kind::out_of_range, {"byte 64 of its local memory"}));
}

TEST(AmdMemory, AtomicOperationsTakeTheLanesInTurn) {
  const std::string zeroed = with({0, 1, 5}) + "ds_write_b32 v21, v2;";
  const auto first_wins = [](int lane) { return lane == 0 ? 0 : 100; };
  expect_values(gfx942,
                {{zeroed + "ds_add_rtn_u32 v0, v2, v3" + wait, [](int lane) { return lane; }},
                 {zeroed + "ds_inc_rtn_u32 v0, v2, v4" + wait, [](int l) { return l % 6; }},
                 {zeroed + "ds_cmpst_rtn_b32 v0, v2, v2, v1" + wait, first_wins}});
  expect_values(gfx1100, {{zeroed + "ds_cmpstore_rtn_b32 v0, v2, v1, v2" + wait, first_wins}});
  expect_values(
      gfx1100,
      {{zeroed + "global_atomic_cmpswap_b32 v0, v2, v[1:2], s[20:21] offset:512 glc" + wait,
        first_wins}});
}

TEST(AmdMemory, OnlyAtomicOperationsMustBeAligned) {
  EXPECT_THAT(run(gfx1100, {"global_atomic_add_u32 v21, v1, s[20:21] offset:514"}, 1).report,
              Reports(Kind::misaligned, {"global_atomic_add_u32"}));
}

TEST(AmdMemory, TheEndOfALoadIsJudgedOnlyIfItsRegistersAreRead) {
  const std::string written = "v_lshlrev_b32 v6, 4, v20; ds_write_b96 v6, v[2:4];";
  const std::string load = with({1, 2, 3}) + written + "ds_read_b128 v[8:11], v6" + wait;
  EXPECT_THAT(run(gfx942, {load + "v_mov_b32 v0, v10"}).report, IsClean());
  EXPECT_THAT(run(gfx942, {load + "s_cbranch_execz 0; v_cmp_eq_u32 vcc, 0, v11"}).report,
              Reports(Kind::uninitialized, {"ds_read_b128"}));
  // The argument has 1,024 bytes.
  const std::string last = "s_load_dwordx4 s[4:7], s[20:21], 1012" + wait;
  EXPECT_THAT(run(gfx942, {last + "v_mov_b32 v0, s6"}).report, IsClean());
  EXPECT_THAT(run(gfx942, {last + "v_mov_b32 v0, s7"}).report, Reports(Kind::out_of_range));
}

struct Waiting {
  Chip chip;
  std::string loads;
  std::string enough;
  std::string too_little;
  std::string use = "v_mov_b32 v0, v2";
};

TEST(AmdMemory, ARegisterIsReadyOnlyOnceItsCounterShowsIt) {
  const std::string global = "global_load_dword v2, v21, s[20:21];";
  const std::string store = "global_store_dword v21, v1, s[20:21] offset:512;";
  const std::string shared = "ds_write_b32 v21, v1; ds_read_b32 v2, v21;";
  const std::string scalar = "s_load_dword s4, s[0:1], 0;";
  const std::string flat = "v_mov_b32 v4, s20; v_mov_b32 v5, s21; flat_load_dword v2, v[4:5];";
  const std::vector<Waiting> cases{
      {gfx942, global + "global_load_dword v3, v21, s[20:21];", "s_waitcnt vmcnt(1)",
       "s_waitcnt vmcnt(2)"},
      {gfx942, global, "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)", "v_mov_b32 v2, 0"},
      // Stores count with loads on gfx9, and apart from them later.
      {gfx942, global + store, "s_waitcnt vmcnt(1)", "s_nop 0"},
      {gfx1100, global + store, "s_waitcnt vmcnt(0)", "s_waitcnt vmcnt(1)"},
      {gfx1100, shared + "ds_swizzle_b32 v3, v1;", "s_waitcnt lgkmcnt(1)", "s_waitcnt lgkmcnt(2)"},
      // A scalar load may finish before or after anything.
      {gfx1100, shared + scalar, "s_waitcnt lgkmcnt(0)", "s_waitcnt lgkmcnt(1)"},
      {gfx1100, scalar + "s_load_dword s5, s[0:1], 4;", "s_waitcnt lgkmcnt(0)",
       "s_waitcnt lgkmcnt(1)", "v_mov_b32 v0, s4"},
      {gfx942, flat + store, "s_waitcnt vmcnt(0) lgkmcnt(0)", "s_waitcnt vmcnt(1) lgkmcnt(0)"},
      {gfx1201, scalar, "s_wait_kmcnt 0", "s_wait_dscnt 0", "s_mov_b32 s5, s4"},
      {gfx1201, shared, "s_wait_loadcnt_dscnt 0x100", "s_wait_loadcnt_dscnt 1"},
      {gfx1201, global, "s_wait_loadcnt 0", "s_wait_storecnt 0"}};
  for (const auto& [chip, loads, enough, too_little, use] : cases) {
    EXPECT_THAT(run(chip, {loads + enough + ";" + use}).report, IsClean()) << loads;
    EXPECT_THAT(run(chip, {loads + too_little + ";" + use}).report,
                Reports(Kind::missing_wait, {use.substr(use.find(' '))}))
        << loads;
  }
}

TEST(AmdMemory, ABarrierOrdersOnlyAccessesThatWereWaitedFor) {
  const auto exchange = [](const Chip& chip, const std::string& store, const std::string& waits,
                           const std::string& load, const std::string& directives = "") {
    const std::string barrier =
        chip.generation() < 12 ? "s_barrier" : "s_barrier_signal -1; s_barrier_wait -1";
    return run(chip,
               {fmt::format("{}; {}; {}; v_xor_b32 v2, 256, v21; {}{}", store, waits, barrier, load,
                            wait)},
               128, directives)
        .report;
  };
  for (const Chip& chip : {gfx942, gfx1201}) {
    EXPECT_THAT(exchange(chip, "ds_write_b32 v21, v1", wait, "ds_read_b32 v0, v2"), IsClean());
    EXPECT_THAT(exchange(chip, "ds_write_b32 v21, v1", "", "ds_read_b32 v0, v2"),
                Reports(Kind::race));
  }
  // Global memory needs the wait only where a block's waves may be behind different caches.
  const std::string store = "global_store_dword v21, v1, s[20:21] offset:512";
  const std::string load = "global_load_dword v0, v2, s[20:21] offset:512";
  EXPECT_THAT(exchange(gfx942, store, "", load), IsClean());
  EXPECT_THAT(exchange(gfx1100, store, "", load, ".amdhsa_workgroup_processor_mode 0"), IsClean());
  EXPECT_THAT(exchange(gfx1100, store, "s_waitcnt_vscnt null, 0", load), IsClean());
  EXPECT_THAT(exchange(gfx1100, store, wait, load), Reports(Kind::race));
}

}  // namespace
}  // namespace warpfold::amdgcn_test
