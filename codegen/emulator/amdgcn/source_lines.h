// The source lines of a code object's instructions, from its DWARF.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "codegen/emulator/amdgcn/code_object.h"

namespace llvm {
class DWARFContext;
}

namespace warpfold::codegen::emulator::amdgcn {

/// In Warpfold's own code, the line of a load that LLVM has hoisted out of its statement.
inline constexpr int hoisted_line = 1 << 30;

/// Reads nothing until it is asked. Any number of threads may use it at once.
class SourceLines {
 public:
  explicit SourceLines(const CodeObject& object);
  ~SourceLines();

  /// As Location::lines. Debug information that is missing or damaged gives none.
  const std::vector<Location::Line>& of(Site site);

 private:
  const CodeObject& object_;
  std::mutex mutex_;
  std::unique_ptr<llvm::DWARFContext> context_;
  bool sound_ = false;  // Whether LLVM can safely read it.
  std::map<Site, std::vector<Location::Line>> found_;
};

}  // namespace warpfold::codegen::emulator::amdgcn
