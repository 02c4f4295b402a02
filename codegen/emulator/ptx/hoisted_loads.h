// Keeps a compiler's speculation from being reported as a fault.
//
// A load from a constant address in shared memory cannot trap, so compilers move it out of the
// branch that guards it, and then discard its value in the lanes that had no business reading. PTX
// keeps no mark of that. So such a load is not checked where it stands, but a little later: where
// its value is used, and for the lanes that use it.
#pragma once

#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "codegen/emulator/ptx/draft.h"

namespace warpfold::codegen::emulator::ptx {

class Decoder;
struct Addressing;

/// For one copy of a function.
class HoistedLoads {
 public:
  /// Call this for such a load. Returns false if it has to be checked where it stands after all,
  /// because its value is used after a barrier.
  bool defer(Decoder& d, Value base, const Addressing& addressing,
             std::span<const Operand> results);
  /// Call this before each statement.
  void emit_checks(Decoder& d) const;

 private:
  struct Use {
    Site site = 0;
    const Operand* condition = nullptr;  ///< A predicate, if the value matters only under one.
    bool inverted = false;
  };
  struct Check {
    Use use;
    Value pending;
    Value base;
    const void* load = nullptr;
  };

  void index(const Module& module, const Function& function);
  bool find_uses(const Module& module, const Operand& result, Site writer, Site end, int depth,
                 std::vector<Use>& uses);

  /// By register: each statement that reads it, and the operand, or -1 for its guard.
  std::unordered_map<u32, std::vector<std::pair<Site, int>>> readers_;
  /// Sorted. A check may not move past one of these, as other threads' accesses could then come
  /// between it and its load.
  std::vector<Site> boundaries_;
  int budget_ = 0;
  std::multimap<Site, Check> checks_;
};

}  // namespace warpfold::codegen::emulator::ptx
