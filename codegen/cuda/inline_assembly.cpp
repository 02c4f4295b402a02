#include "codegen/cuda/inline_assembly.h"

#include <fmt/format.h>

#include "codegen/cuda/spelling.h"
#include "codegen/nvidia/inline_ptx.h"
#include "warpfold/error.h"

namespace warpfold::codegen::cuda {
namespace {

void add_constraints(std::string_view mode, const Registers& registers,
                     std::vector<std::string>& out) {
  const DType type = registers.type;
  const std::string_view letters = type.is_float() ? "fd" : "rl";
  for (const std::string& value : registers.values) {
    out.push_back(fmt::format("\"{}{}\"({})", mode, letters[type.bits == 64 ? 1 : 0], value));
  }
}

}  // namespace

DType register_type(DType type, int lanes) {
  if (lanes % lanes_in_register(type) != 0 || type.is_bool()) {
    throw InputError("an operand of inline PTX must fill whole 32-bit registers");
  }
  return type.bits < 32 ? u32 : type;
}

std::vector<std::string> spell_ptx(const std::string& name, const Registers& result,
                                   const std::vector<Registers>& operands) {
  std::vector<int> counts;
  for (const Registers& operand : operands)
    counts.push_back(static_cast<int>(operand.values.size()));
  const nvidia::Assembly assembly =
      nvidia::number_registers(name, static_cast<int>(result.values.size()), counts, '%');
  std::vector<std::string> declared = result.values;
  for (std::size_t i = 0; i < declared.size() && assembly.tied; ++i)
    declared[i] += " = " + operands[0].values[i];
  std::vector<std::string> outputs;
  add_constraints(assembly.tied ? "+" : "=", result, outputs);
  std::vector<std::string> inputs;
  for (std::size_t i = assembly.tied ? 1 : 0; i < operands.size(); ++i)
    add_constraints("", operands[i], inputs);

  std::vector<std::string> lines;
  if (!declared.empty())
    lines.push_back(fmt::format("{} {};", type_name(result.type), fmt::join(declared, ", ")));
  lines.push_back(fmt::format(R"(asm volatile("{}" : {} : {} : "memory");)", assembly.text,
                              fmt::join(outputs, ", "), fmt::join(inputs, ", ")));
  return lines;
}

}  // namespace warpfold::codegen::cuda
