// The decoded instructions of one kernel, and of the functions that it has called so far.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "codegen/emulator/amdgcn/instruction.h"
#include "codegen/emulator/amdgcn/source_lines.h"

namespace warpfold::codegen::emulator::amdgcn {

/// Any number of threads may use it at once.
class Program {
 public:
  Program(const CodeObject& object, const Kernel& kernel, SourceLines& lines)
      : object(object), kernel(kernel), lines(lines) {}

  const CodeObject& object;
  const Kernel& kernel;
  SourceLines& lines;

  /// The first step at `address`; the next ones follow it in memory. Decodes whatever branches can
  /// reach from there, and throws if any of that is damaged or not emulated.
  const Instruction* at(Word address);
  /// Whether it reads global memory in a way that can wait for another block.
  bool polls() const { return polls_; }

 private:
  class Discovery;

  std::mutex mutex_;
  std::deque<std::vector<Instruction>> runs_;
  std::unordered_map<Word, const Instruction*> starts_;
  std::atomic<bool> polls_ = false;
};

}  // namespace warpfold::codegen::emulator::amdgcn
