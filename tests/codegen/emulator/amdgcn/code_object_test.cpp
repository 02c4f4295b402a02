// Whole code objects: those that Warpfold ships, with faults planted in them, and damaged ones.
#include "codegen/emulator/amdgcn/code_object.h"

#include <warpfold/warpfold.h>

#include <fstream>
#include <random>
#include <set>

#include "codegen/emulator/amdgcn/disassembler.h"
#include "codegen/rocm/chips.h"
#include "tests/codegen/against_cpu.h"
#include "tests/codegen/emulator/amdgcn/assembly.h"
#include "tests/codegen/emulator/gpu_test.h"

namespace warpfold::amdgcn_test {
namespace {

namespace amdgcn = codegen::emulator::amdgcn;
namespace lowered = codegen::lowered;
using Kind = Fault::Kind;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<std::string> targets() {
  if (!test::is_full_run()) return {"rocm:gfx90a", "rocm:gfx1100,warp=64", "rocm:gfx1201"};
  std::vector<std::string> names;
  for (const codegen::rocm::Chip& chip : codegen::rocm::chips) {
    for (const int warp : std::set{chip.family.warp_size, chip.family.other_warp_size}) {
      names.push_back(fmt::format("rocm:{},warp={}", chip.arch, warp));
    }
  }
  return names;
}

using AmdChip = GpuTest;
INSTANTIATE_TEST_SUITE_P(, AmdChip, testing::ValuesIn(targets()), target_label);

TEST_P(AmdChip, EveryOperationGivesWhatItDoesOnTheCpu) {
  lowered::expect_every_operation_as_on_cpu(target, warp == 32 ? 1 : 2);
}

TEST_P(AmdChip, AWideProductKeepsTheMaskOfA24BitFactor) {
  const Array x = Array::from_values({4}, i64, {0x7f800003, 5, 0x1000001, 0xffffffff});
  const CheckReport report = as_written(R"(input x: i64[4] output y: i64[8]
    kernel k threads(4) {
      let a = x[thread_x]
      y[thread_x] = (a & 0xffffff) * 1001 + a
      let pair = x[ramp(thread_x & 2, 1, 2)]
      y[ramp(4 + thread_x, 1, 2) if (thread_x & 1) == 0] = (pair & 0xffffff) * 1001 + pair })",
                                        {x});
  const std::vector<double> found = report.outputs.at(0).values();
  for (int i = 0; i < 8; ++i) {
    const auto a = static_cast<std::int64_t>(x.values()[i % 4]);
    EXPECT_EQ(found[i], (a & 0xffffff) * 1001 + a) << i;
  }
}

TEST_P(AmdChip, ProductsOfBytesAreNotAllTakenForADotProduct) {
  const Array x = Array::from_values({8}, i8, {2, -3, 5, 7, -11, 13, 17, 19});
  const CheckReport report = as_written(R"(input x: i8[8] output y: i32[2]
    kernel k threads(2) {
      let i = thread_x
      y[i] = i32(x[i]) * i32(x[i + 2]) + (i32(x[i + 4]) * i32(x[i + 6]) >> i32(x[i + 3] & 3)) })",
                                        {x});
  EXPECT_EQ(report.outputs.at(0).values()[0], 2 * 5 + (-11 * 17 >> 3));
}

TEST_P(AmdChip, LlvmMayKeepALocalBufferInSharedMemory) {
  const std::string text = R"(input x: i32[64] output y: i32[8]
    kernel k threads(8) {
      shared s: i32[3]
      local r: i8[200]
      s[thread_x if thread_x < 3] = 1
      barrier
      for i in 0..index(x[0] & 1) + 34 { r[i] = i8(x[i + 1]) }
      y[thread_x] = i32(r[thread_x & 31]) + s[2] })";
  const std::string binary = harness_for(target).emit(text, Format::binary);
  EXPECT_GT(amdgcn::read_code_object(binary).kernels[0].descriptor.shared_bytes, 8 * 200);
  EXPECT_THAT(as_written(text), IsClean());
}

TEST_P(AmdChip, ABarrierAtTheTopOfALoopWaitsForTheLastIteration) {
  EXPECT_THAT(as_written(R"(input x: i32[128] output y: i32[128]
    kernel k threads(128) {
      shared s: i32[128]
      s[thread_x] = x[thread_x]
      let turns = index(x[0] & 1) + 2
      y[thread_x] = i32(turns)
      barrier
      for i in 0..turns {
        barrier
        let other = s[127 - thread_x]
        barrier
        s[thread_x] = other + 1
      }
      y[thread_x] = s[thread_x] })"),
              IsClean());
}

/// Each of 128 threads sums a value from the other end of the block over its wave.
const std::string reversed_sums = R"(input x: i32[128] output y: i32[128]
  kernel k threads(128) {
    shared s: i32[128]
    s[thread_x] = x[thread_x]
    barrier
    let total = s[127 - thread_x] + shuffle_xor(x[thread_x], 1)
    if thread_x < 120 { y[thread_x] = total } })";

TEST_P(AmdChip, TheInstructionsThatAreCheckedAreThoseThatShip) {
  const codegen::BackendHarness harness = harness_for(target);
  std::vector<ir::Program> programs{harness.program(lowered::every_exchange(harness.target))};
  for (const Operator& op : {ops::softmax({3, 1000}, f16, -1, target),
                             ops::matmul({.a = {40, 24}, .b = {24, 72}}, target)}) {
    const auto keep = [&](const ir::Program& program) { programs.push_back(program); };
    EXPECT_THAT(driver::check_edited(op, target, {}, emulated, keep), IsClean());
  }
  for (const ir::Program& program : programs) {
    const std::string checked = harness.backend.checked_code(program, harness.target);
    const std::string shipped = harness.backend.emit(program, harness.target, Format::binary);
    EXPECT_NE(checked, shipped);
    EXPECT_TRUE(amdgcn::read_code_object(checked).code == amdgcn::read_code_object(shipped).code);
  }
}

/// Replaces each instruction that starts with `prefix` by s_nop.
std::string without(std::string binary, const std::string& prefix) {
  const amdgcn::CodeObject object = amdgcn::read_code_object(binary);
  const std::size_t start = binary.find(object.code);
  for (std::size_t at = 0; at < object.code.size();) {
    const auto [text, bytes] = amdgcn::disassemble(object.chip, object.kernels[0].entry.warp_size,
                                                   std::string_view(object.code).substr(at));
    if (text.starts_with(prefix)) {
      for (Word i = 0; i < bytes; i += 4) binary.replace(start + at + i, 4, "\0\0\x80\xbf", 4);
    }
    at += std::max<Word>(bytes, 4);
  }
  return binary;
}

CheckReport check_sums(const std::string& binary) {
  const Array x = Array::from_values({128}, i32, std::vector<double>(128, 1));
  return check_kernel(binary, {1}, {128}, {x, Array({120}, i32)}, {.loop_limit = 1 << 12});
}

TEST_P(AmdChip, AShippedBinaryFailsWithoutItsWaitsItsBarrierOrItsMask) {
  const std::string binary = harness_for(target).emit(reversed_sums, Format::binary);
  EXPECT_THAT(check_sums(binary), IsClean());
  EXPECT_THAT(check_sums(without(binary, "s_wait")), Reports(Kind::missing_wait));
  EXPECT_THAT(check_sums(without(binary, "s_barrier")), Reports(Kind::race));
  EXPECT_THAT(check_sums(without(without(binary, "s_and_saveexec"), "v_cmpx")),
              Reports(Kind::out_of_range, {"thread 120 "}));
  EXPECT_THAT(check_sums(without(binary, "s_endpgm")), Reports(Kind::runaway));
}

TEST(AmdCodeObject, TheOldWave64BinaryReadsALaneThatIsOff) {
  std::ifstream file(WARPFOLD_TEST_DATA "/sunk_permlane.hsaco", std::ios::binary);
  const std::string binary(std::istreambuf_iterator<char>(file), {});
  const Array x = Array::from_values({5, 1000}, i32, std::vector<double>(5000, 1));
  EXPECT_THAT(check_kernel(binary, {2}, {256}, {x, Array({5}, i32)}),
              Reports(Kind::divergent_shuffle, {"v_permlane64_b32", "switched off"}));
}

TEST(AmdCodeObject, WhatIsNotEmulatedIsNamed) {
  const auto names = [](const std::string& what) {
    return ThrowsMessage<Error>(HasSubstr("does not know " + what));
  };
  EXPECT_THAT([] { run(gfx942, {"v_cubeid_f32 v0, v1, v1, v1"}); },
              names("the instruction v_cubeid_f32"));
  EXPECT_THAT([] { run(gfx900, {"ds_read_b32 v0, v21 gds"}); }, names("the modifier gds"));
  EXPECT_THAT([] { run(gfx900, {"v_mov_b32 v0, src_lds_direct"}); },
              names("the operand src_lds_direct"));
  EXPECT_THAT([] { run(gfx1100, {"v_mov_b32 v0, v200"}); },
              ThrowsMessage<InputError>(HasSubstr("more registers than its kernel asks for")));
}

TEST(AmdCodeObject, WordsThatCrashLlvmAreDamage) {
  // A literal where none fits, twice, and an SDWA instruction that selects no part.
  for (const std::string words :
       {"0xe2507349, 0xff90bdd7", "0xd1ea1aaa, 0x32b5fea9", "0x7e0002f9, 0x00070601"}) {
    EXPECT_THAT([&] { run(gfx900, {".long " + words}); },
                ThrowsMessage<InputError>(HasSubstr("no valid instruction")));
  }
}

TEST(AmdCodeObject, ADamagedLineTableGivesNoLines) {
  // The assembler writes version 5, with a list of forms, when it is given a file 0.
  const std::string good = assemble(gfx942, {R"(.file 0 "/here" "k.cu"; .loc 0 7; s_nop 1;
    .pushsection .debug_abbrev; .byte 1, 0x11, 0, 0x10, 0x17, 0x11, 1, 0x12, 6, 0, 0, 0; .popsection;
    .pushsection .debug_info; .long 25; .short 5; .byte 1, 8; .long 0; .byte 1; .long 0; .quad 0;
    .long 0x100000; .popsection)"});
  const amdgcn::CodeObject object = amdgcn::read_code_object(good);
  const auto lines = [&](const std::string& binary) {
    return codegen::emulator::load_code_object(binary)->locate(object.code_address + 40).lines;
  };
  ASSERT_EQ(lines(good).size(), 1);
  EXPECT_EQ(lines(good)[0].file, "/here/k.cu");
  EXPECT_EQ(lines(good)[0].number, 7);
  const std::string& table = object.debug_sections.at("debug_line");
  int without_lines = 0;
  for (std::size_t i = 0; i < table.size(); ++i) {
    for (const char byte : {'\x02', '\x7f', '\xff'}) {
      std::string bad = good;
      bad[good.find(table) + i] = byte;
      without_lines += lines(bad).empty() ? 1 : 0;
    }
  }
  EXPECT_GT(without_lines, 20);
}

TEST_P(AmdChip, DamageGivesAnErrorOrAReport) {
  const codegen::BackendHarness harness = harness_for(target);
  const std::string good =
      harness.backend.checked_code(harness.program(reversed_sums), harness.target);
  for (std::size_t size = 0; size < good.size(); size += 61) {
    EXPECT_THROW(codegen::emulator::load_code_object(good.substr(0, size)), InputError) << size;
  }
  const std::size_t code = good.find(amdgcn::read_code_object(good).code);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  int faulty = 0;
  for (int round = 0; round < 1000; ++round) {
    // A third of the rounds change the instructions, which are a small part of the file.
    std::string bad = good;
    for (int changes = 1 + static_cast<int>(random() % 6); changes > 0; --changes) {
      const std::size_t at = round % 3 == 0 ? code + random() % 128 : random() % bad.size();
      bad[at] = static_cast<char>(random() % 4 == 0 ? 0xff : random());
    }
    try {
      faulty += check_sums(bad).ok ? 0 : 1;
      codegen::emulator::load_code_object(bad)->locate(amdgcn::read_code_object(bad).code_address);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
  EXPECT_GT(faulty, 10);
}

}  // namespace
}  // namespace warpfold::amdgcn_test
