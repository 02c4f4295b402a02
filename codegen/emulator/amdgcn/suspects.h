// Follows the values that were read from lanes that are switched off.
//
// Correct HIP code makes such reads: in `if (lane < 16) v += __shfl_down(v, 8)` half of the lanes
// do, and their sums are never used. So in other people's kernels the read becomes a fault only
// when its value reaches memory or a scalar register.
#pragma once

#include <algorithm>
#include <vector>

#include "codegen/emulator/amdgcn/instruction.h"

namespace warpfold::codegen::emulator::amdgcn {

/// The lanes of a value that depend on such a read, and one of those reads.
struct Suspicion {
  LaneSet lanes = 0;
  Site read = 0;

  Suspicion only(LaneSet these) const { return {lanes & these, read}; }
  Suspicion operator|(const Suspicion& other) const {
    return {lanes | other.lanes, lanes != 0 ? read : other.read};
  }
};

class Suspects {
 public:
  bool any() const { return !registers_.empty(); }
  void clear() { registers_.clear(); }

  Suspicion of(const Operand& operand) const {
    Suspicion all;
    if (!operand.is_vector()) return all;
    const std::size_t end = std::min<std::size_t>(operand.index + operand.words, registers_.size());
    for (std::size_t i = operand.index; i < end; ++i) all = all | registers_[i];
    return all;
  }

  /// Records that the lanes `written` of the operand got a new value.
  void assign(const Operand& operand, LaneSet written, const Suspicion& suspicion) {
    if (!operand.is_vector() || (!any() && suspicion.lanes == 0)) return;
    const std::size_t end = operand.index + operand.words;
    if (registers_.size() < end) registers_.resize(end);
    for (std::size_t i = operand.index; i < end; ++i) {
      registers_[i] = suspicion | registers_[i].only(~written);
    }
  }

 private:
  std::vector<Suspicion> registers_;
};

}  // namespace warpfold::codegen::emulator::amdgcn
