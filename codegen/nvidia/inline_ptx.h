// Calls that stand for PTX, which both of NVIDIA's back ends write as inline assembly.
//
// The name of such a call is "ptx " and then its text. There `$0` to `$9` are the registers of an
// operand, with commas between, and `$r` those of the result. `$+` is the result too, which then
// starts as operand 0. Elements narrower than 32 bits are packed into words.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/program.h"

namespace warpfold::codegen::nvidia {

Expr ptx(const std::string& text, DType type, std::vector<Expr> operands, int lanes = 1);
ir::Call ptx(const std::string& text, std::vector<Expr> operands = {});
bool is_ptx(std::string_view name);

struct Assembly {
  std::string text;
  bool tied = false;  ///< Whether it has `$+`.
};

/// Numbers the registers after `sigil`: the result's, and then each operand's, less any that is
/// tied. Throws InputError if the text names an operand that it lacks, or could leave its quotes.
Assembly number_registers(std::string_view name, int results, const std::vector<int>& operands,
                          char sigil);

}  // namespace warpfold::codegen::nvidia
