// Assembles small kernels for AMD chips, and runs them under the checker.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "warpfold/check_kernel.h"

namespace warpfold::amdgcn_test {

using Word = std::uint32_t;

struct Chip {
  std::string name;
  int wave = 64;

  int generation() const { return std::stoi(name.substr(3, name.size() - 5)); }
};

inline const Chip gfx900{"gfx900"};
inline const Chip gfx90a{"gfx90a"};
inline const Chip gfx942{"gfx942"};
inline const Chip gfx950{"gfx950"};
inline const Chip gfx1030{"gfx1030", 32};
inline const Chip gfx1100{"gfx1100", 32};
inline const Chip gfx1100_wave64{"gfx1100"};
inline const Chip gfx1201{"gfx1201", 32};
inline const Chip gfx1201_wave64{"gfx1201"};

/// What v0 holds before each piece of code.
inline constexpr Word untouched = 0xaaaabbbb;

/// A kernel of one argument, which runs each of `pieces` in turn and stores v0 after it, in a row
/// of 128 words. Semicolons separate instructions. A piece finds 100 plus its thread's index in v1,
/// that index in v20, four times it in v21, and the argument in s[20:21]. It has 1,024 bytes of LDS
/// and 64 of scratch memory. `directives` go into the kernel descriptor.
std::string assemble(const Chip& chip, const std::vector<std::string>& pieces,
                     const std::string& directives = "");

struct Outcome {
  CheckReport report;
  std::vector<Word> words;
};

/// One block, of one wave unless `threads` is given.
Outcome run(const Chip& chip, const std::vector<std::string>& pieces, int threads = 0,
            const std::string& directives = "");

/// Some code, and what it must leave in each lane of v0.
struct Case {
  Case(std::string code, Word value) : code(std::move(code)), value([=](int) { return value; }) {}
  Case(std::string code, std::function<Word(int lane)> value)
      : code(std::move(code)), value(std::move(value)) {}

  std::string code;
  std::function<Word(int lane)> value;
};

void expect_values(const Chip& chip, const std::vector<Case>& cases,
                   const std::string& directives = "");

/// Code that puts `values` into v2, v3 and so on.
std::string with(const std::vector<Word>& values);

}  // namespace warpfold::amdgcn_test
