#include "codegen/emulator/amdgcn/source_lines.h"

#include <llvm/DebugInfo/DWARF/DWARFContext.h>
#include <llvm/Support/MemoryBuffer.h>

namespace warpfold::codegen::emulator::amdgcn {

SourceLines::SourceLines(const CodeObject& object) : object_(object) {}
SourceLines::~SourceLines() = default;

const std::vector<Location::Line>& SourceLines::of(Site site) {
  const std::scoped_lock lock(mutex_);
  const auto [place, is_new] = found_.try_emplace(site);
  std::vector<Location::Line>& lines = place->second;
  if (!is_new) return lines;
  if (!context_) {
    llvm::StringMap<std::unique_ptr<llvm::MemoryBuffer>> sections;
    for (const auto& [name, bytes] : object_.debug_sections) {
      sections[name] = llvm::MemoryBuffer::getMemBuffer(bytes, name, false);
    }
    const auto ignore = [](llvm::Error error) { llvm::consumeError(std::move(error)); };
    context_ = llvm::DWARFContext::create(sections, 8, true, ignore, ignore);
  }
  const llvm::DIInliningInfo frames = context_->getInliningInfoForAddress(
      {site}, {llvm::DILineInfoSpecifier::FileLineInfoKind::AbsoluteFilePath});
  for (Word i = 0; i < frames.getNumberOfFrames(); ++i) {
    const llvm::DILineInfo& frame = frames.getFrame(i);
    if (frame.Line != 0) lines.push_back({frame.FileName, static_cast<int>(frame.Line)});
  }
  return lines;
}

}  // namespace warpfold::codegen::emulator::amdgcn
