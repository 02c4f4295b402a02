#include "tests/codegen/emulator/amdgcn/assembly.h"

#include <fmt/format.h>

#include <algorithm>

#include "codegen/external_tool.h"
#include "codegen/rocm/llvm_target.h"

namespace warpfold::amdgcn_test {
namespace {

constexpr int row_words = 128;

constexpr const char* frame = R"(.text
.globl k
.p2align 8
.type k,@function
k:
s_load_dwordx2 s[20:21], s[0:1], 0
v_mov_b32 v20, v0
v_lshlrev_b32 v21, 2, v0
s_waitcnt lgkmcnt(0)
{code}
s_endpgm
.size k, .-k
.rodata
.p2align 6
.amdhsa_kernel k
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_group_segment_fixed_size 1024
.amdhsa_private_segment_fixed_size 64
.amdhsa_next_free_vgpr 32
.amdhsa_next_free_sgpr 32
{directives}
.end_amdhsa_kernel
.amdgpu_metadata
---
amdhsa.version: [1, 2]
amdhsa.target: amdgcn-amd-amdhsa--{chip}
amdhsa.kernels:
  - {{.name: k, .symbol: k.kd, .kernarg_segment_size: 8, .kernarg_segment_align: 8,
     .group_segment_fixed_size: 1024, .private_segment_fixed_size: 64, .wavefront_size: {wave},
     .sgpr_count: 32, .vgpr_count: 32, .max_flat_workgroup_size: 128,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer}}]}}
...
.end_amdgpu_metadata
)";

}  // namespace

std::string assemble(const Chip& chip, const std::vector<std::string>& pieces,
                     const std::string& directives) {
  const bool gfx9 = chip.generation() == 9;
  const char* add = gfx9 ? "v_add_u32" : "v_add_nc_u32";
  std::string code;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    code += fmt::format(
        "v_mov_b32 v0, {0:#x}; {1} v1, 100, v20; {2}; {1} v22, {3}, v21;"
        "global_store_dword v22, v0, s[20:21];",
        untouched, add, pieces[i], i * row_words * sizeof(Word));
  }
  std::string all_directives = directives;
  if (!gfx9) all_directives += fmt::format("; .amdhsa_wavefront_size32 {:d}", chip.wave == 32);
  if (gfx9 && chip.name >= "gfx90a") all_directives += "; .amdhsa_accum_offset 24";
  if (directives.find("denorm_mode_32") == std::string::npos) {
    all_directives += "; .amdhsa_float_denorm_mode_32 3";
  }
  std::string text = fmt::format(fmt::runtime(frame), fmt::arg("code", code),
                                 fmt::arg("directives", all_directives),
                                 fmt::arg("chip", chip.name), fmt::arg("wave", chip.wave));
  std::ranges::replace(text, ';', '\n');
  const codegen::ToolFolder folder;
  folder.run({WARPFOLD_LLVM_MC, "-triple=amdgcn-amd-amdhsa", "-mcpu=" + chip.name,
              fmt::format("-mattr=+wavefrontsize{}{}", chip.wave,
                          chip.generation() >= 11 ? ",+real-true16" : ""),
              "-filetype=obj", folder.write("k.s", text), "-o", folder.path("k.o")});
  return codegen::rocm::link_code_object(folder.read("k.o"));
}

Outcome run(const Chip& chip, const std::vector<std::string>& pieces, int threads,
            const std::string& directives) {
  // A last row is there for the pieces' own use.
  std::vector<Word> words((pieces.size() + 1) * row_words);
  CheckReport report =
      check_kernel(assemble(chip, pieces, directives), {1}, {threads == 0 ? chip.wave : threads},
                   {Array::view(words.data(), {std::ssize(words)}, u32)});
  return {std::move(report), std::move(words)};
}

void expect_values(const Chip& chip, const std::vector<Case>& cases,
                   const std::string& directives) {
  std::vector<std::string> pieces;
  pieces.reserve(cases.size());
  for (const Case& one : cases) pieces.push_back(one.code);
  const Outcome outcome = run(chip, pieces, 0, directives);
  EXPECT_TRUE(outcome.report.ok) << outcome.report.to_string();
  for (std::size_t i = 0; i < cases.size(); ++i) {
    for (int lane = 0; lane < chip.wave; ++lane) {
      const Word found = outcome.words[i * row_words + lane];
      if (found == cases[i].value(lane)) continue;
      ADD_FAILURE() << fmt::format("on {}, `{}` gives lane {} {:#x}, not {:#x}", chip.name,
                                   cases[i].code, lane, found, cases[i].value(lane));
      break;
    }
  }
}

std::string with(const std::vector<Word>& values) {
  std::string code;
  for (std::size_t i = 0; i < values.size(); ++i) {
    code += fmt::format("v_mov_b32 v{}, {:#x};", i + 2, values[i]);
  }
  return code;
}

}  // namespace warpfold::amdgcn_test
