#include "codegen/emulator/amdgcn/padding.h"

#include <algorithm>
#include <vector>

namespace warpfold::codegen::emulator::amdgcn {
namespace {

/// Whether some path from `from` reads the register before it writes it. A wrong "no" costs only a
/// report, so a write under a mask counts as a write, calls are passed over, and the search is
/// short.
bool is_read(const Instruction* from, Operand::Kind kind, int index) {
  const auto names_it = [&](const Operand& operand) {
    return operand.kind == kind && index >= operand.index && index < operand.index + operand.words;
  };
  std::vector<const Instruction*> starts{from};
  int budget = 1 << 12;
  for (std::size_t done = 0; done < starts.size(); ++done) {
    for (const Instruction* step = starts[done]; budget-- > 0; ++step) {
      if (std::ranges::any_of(step->sources, names_it)) return true;
      if (std::ranges::any_of(step->results, names_it)) break;
      if (step->target != nullptr && std::ranges::count(starts, step->target) == 0) {
        starts.push_back(step->target);
      }
      if (!step->falls_through) break;
    }
  }
  return false;
}

}  // namespace

int padding_of(const Instruction& load) {
  const Operand& result = load.results[0];
  const int bytes = load.transfer.bytes;
  if (!result.present() || bytes < 4 || load.transfer.paired ||
      load.transfer.transposed_bits != 0 || load.atomic_compute != nullptr) {
    return 0;
  }
  // Three bytes may have become a word. The scalar unit loads nothing smaller.
  if (bytes == 4 && result.is_vector()) return 1;
  int words = result.words;
  while (words > 1 && !is_read(&load + 1, result.kind, result.index + words - 1)) --words;
  return bytes - (4 * words - 3);
}

}  // namespace warpfold::codegen::emulator::amdgcn
