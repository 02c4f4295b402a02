#include "codegen/emulator/amdgcn/source_lines.h"

#include <llvm/DebugInfo/DWARF/DWARFContext.h>
#include <llvm/Support/MemoryBuffer.h>

namespace warpfold::codegen::emulator::amdgcn {

std::vector<Location::Line> source_lines(const CodeObject& object, Site site) {
  llvm::StringMap<std::unique_ptr<llvm::MemoryBuffer>> sections;
  for (const auto& [name, bytes] : object.debug_sections) {
    sections[name] = llvm::MemoryBuffer::getMemBuffer(bytes, name, false);
  }
  const auto ignore = [](llvm::Error error) { llvm::consumeError(std::move(error)); };
  const auto context = llvm::DWARFContext::create(sections, 8, true, ignore, ignore);
  const llvm::DIInliningInfo frames = context->getInliningInfoForAddress(
      {site}, {llvm::DILineInfoSpecifier::FileLineInfoKind::AbsoluteFilePath});
  std::vector<Location::Line> lines;
  for (Word i = 0; i < frames.getNumberOfFrames(); ++i) {
    const llvm::DILineInfo& frame = frames.getFrame(i);
    if (frame.Line != 0) lines.push_back({frame.FileName, static_cast<int>(frame.Line)});
  }
  return lines;
}

}  // namespace warpfold::codegen::emulator::amdgcn
