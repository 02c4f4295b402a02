#include "codegen/emulator/amdgcn/source_lines.h"

#include <llvm/DebugInfo/DWARF/DWARFCompileUnit.h>
#include <llvm/DebugInfo/DWARF/DWARFContext.h>
#include <llvm/DebugInfo/DWARF/DWARFDebugAbbrev.h>
#include <llvm/Support/MemoryBuffer.h>

#include <algorithm>
#include <array>

namespace warpfold::codegen::emulator::amdgcn {
namespace {

namespace dwarf = llvm::dwarf;

/// From version 5 on, the header of a line table names the forms in which it lists directories and
/// files. LLVM crashes on one that does not exist.
bool has_known_forms(const llvm::DataExtractor& data, std::uint64_t at) {
  constexpr std::array known{dwarf::DW_FORM_string, dwarf::DW_FORM_line_strp, dwarf::DW_FORM_strp,
                             dwarf::DW_FORM_udata,  dwarf::DW_FORM_data1,     dwarf::DW_FORM_data2,
                             dwarf::DW_FORM_data16};
  if (data.getU32(&at) >= dwarf::DW_LENGTH_lo_reserved) return false;
  const std::uint16_t version = data.getU16(&at);
  if (version < 5) return true;
  at += 11;  // Fields of fixed size.
  const int opcodes = data.getU8(&at);
  at += std::max(opcodes - 1, 0);
  if (!data.isValidOffset(at)) return false;
  for (int list = 0; list < 2; ++list) {
    std::vector<dwarf::Form> forms(data.getU8(&at));
    for (dwarf::Form& form : forms) {
      data.getULEB128(&at);  // What the field means.
      form = static_cast<dwarf::Form>(data.getULEB128(&at));
      if (std::ranges::find(known, form) == known.end()) return false;
    }
    const std::uint64_t entries = data.getULEB128(&at);
    if (entries > data.size()) return false;
    for (std::uint64_t i = 0; i < entries * forms.size(); ++i) {
      llvm::DWARFFormValue::skipValue(forms[i % forms.size()], data, &at,
                                      {version, 8, dwarf::DWARF32});
      if (!data.isValidOffset(at)) return false;
    }
  }
  return true;
}

/// LLVM follows the length of an attribute out of its section, and recurses over nested entries.
bool stays_in_bounds(llvm::DWARFUnit& unit) {
  constexpr int deepest = 256;
  const llvm::DWARFAbbreviationDeclarationSet* const kinds = unit.getAbbreviations();
  const llvm::DataExtractor data = unit.getDebugInfoExtractor();
  const std::uint64_t end = unit.getNextUnitOffset();
  if (kinds == nullptr || end > data.size()) return false;
  int depth = 0;
  for (std::uint64_t at = unit.getOffset() + unit.getHeaderSize(); at < end;) {
    const std::uint64_t start = at;
    const auto* const kind = kinds->getAbbreviationDeclaration(data.getULEB128(&at));
    depth += kind == nullptr ? -1 : kind->hasChildren() ? 1 : 0;
    if (at == start || depth > deepest) return false;
    if (kind == nullptr) continue;
    for (const auto& attribute : kind->attributes()) {
      const std::uint64_t before = at;
      if (attribute.Form == dwarf::DW_FORM_indirect ||
          !llvm::DWARFFormValue::skipValue(attribute.Form, data, &at, unit.getFormParams()) ||
          at < before || at > end) {
        return false;
      }
    }
  }
  return true;
}

bool has_readable_lines(llvm::DWARFContext& context, Site site) {
  llvm::DWARFCompileUnit* const unit = context.getCompileUnitForCodeAddress(site);
  if (unit == nullptr) return false;
  const auto start = dwarf::toSectionOffset(unit->getUnitDIE().find(dwarf::DW_AT_stmt_list));
  return start && has_known_forms({context.getDWARFObj().getLineSection().Data, true, 8}, *start);
}

}  // namespace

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
    sound_ = std::ranges::all_of(context_->normal_units(),
                                 [](const auto& unit) { return stays_in_bounds(*unit); });
  }
  if (!sound_ || !has_readable_lines(*context_, site)) return lines;
  const llvm::DIInliningInfo frames = context_->getInliningInfoForAddress(
      {site}, {llvm::DILineInfoSpecifier::FileLineInfoKind::AbsoluteFilePath});
  for (Word i = 0; i < frames.getNumberOfFrames(); ++i) {
    const llvm::DILineInfo& frame = frames.getFrame(i);
    if (frame.Line != 0) lines.push_back({frame.FileName, static_cast<int>(frame.Line)});
  }
  return lines;
}

}  // namespace warpfold::codegen::emulator::amdgcn
