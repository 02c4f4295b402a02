#include "codegen/nvidia/inline_ptx.h"

#include <fmt/core.h>

#include <numeric>

#include "warpfold/error.h"

namespace warpfold::codegen::nvidia {
namespace {

constexpr std::string_view prefix = "ptx ";

}  // namespace

Expr ptx(const std::string& text, DType type, std::vector<Expr> operands, int lanes) {
  return ir::call(std::string(prefix) + text, type, std::move(operands), lanes);
}

ir::Call ptx(const std::string& text, std::vector<Expr> operands) {
  return {std::string(prefix) + text, std::move(operands)};
}

bool is_ptx(std::string_view name) { return name.starts_with(prefix); }

Assembly number_registers(std::string_view name, int results, const std::vector<int>& operands,
                          char sigil) {
  const auto refuse = [](std::string_view what) {
    throw InputError(fmt::format("a call of inline PTX {}", what));
  };
  Assembly assembly{.tied = name.find("$+") != std::string_view::npos};
  if (assembly.tied && (operands.empty() || operands[0] != results)) {
    refuse("has `$+`, but its first operand is unlike its result");
  }
  const int first_read = assembly.tied ? 1 : 0;
  for (std::size_t at = prefix.size(); at < name.size(); ++at) {
    const char c = name[at];
    if (c < ' ' || c > '~' || c == '"' || c == '\\' || c == '%') {
      refuse("may hold only printable characters, other than quotes, `\\` and `%`");
    }
    if (c != '$') {
      assembly.text += c;
      continue;
    }
    const char which = ++at < name.size() ? name[at] : '$';
    const bool is_result = which == 'r' || which == '+';
    const int operand = which - '0';
    if (!is_result && (operand < first_read || operand >= std::ssize(operands))) {
      refuse(fmt::format("has no operand `${}`", which));
    }
    const int first = is_result ? 0
                                : std::accumulate(operands.begin() + first_read,
                                                  operands.begin() + operand, results);
    for (int i = 0; i < (is_result ? results : operands[operand]); ++i) {
      assembly.text += fmt::format("{}{}{}", i == 0 ? "" : ", ", sigil, first + i);
    }
  }
  return assembly;
}

}  // namespace warpfold::codegen::nvidia
