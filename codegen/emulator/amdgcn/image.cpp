// An AMD code object, as the checker sees it.
#include "codegen/emulator/image.h"

#include <deque>

#include "codegen/emulator/amdgcn/disassembler.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator {
namespace amdgcn {
namespace {

class CodeObjectImage final : public Image {
 public:
  explicit CodeObjectImage(std::string_view bytes) : object_(read_code_object(bytes)) {
    for (const Kernel& kernel : object_.kernels) {
      entries_.push_back(kernel.entry);
      programs_.emplace_back(object_, kernel, lines_);
    }
  }

  const std::string& arch() const override { return object_.chip.name; }
  const std::vector<Entry>& entries() const override { return entries_; }
  bool in_lockstep() const override { return true; }

  std::vector<Segment> segments(const Launch& launch) const override {
    const Kernel& kernel = object_.kernels.at(launch.entry);
    std::vector<Segment> all{{"arguments", arguments_address, argument_segment(kernel, launch)},
                             {"dispatch packet", packet_address, dispatch_packet(kernel, launch)}};
    all.insert(all.end(), object_.data.begin(), object_.data.end());
    return all;
  }

  std::unique_ptr<Warp> make_warp(const Launch& launch, int index, Block& block) const override {
    return std::make_unique<Wave>(programs_.at(launch.entry), launch, index, block);
  }

  Location locate(Site site) const override {
    const std::size_t offset = site - object_.code_address;
    if (offset >= object_.code.size() || entries_.empty()) return {};
    // The wave size changes only how masks are printed. Take that of the nearest kernel before.
    const Kernel* owner = &object_.kernels.front();
    for (const Kernel& kernel : object_.kernels) {
      if (site - kernel.descriptor.code < site - owner->descriptor.code) owner = &kernel;
    }
    const std::string_view code = std::string_view(object_.code).substr(offset);
    return {disassemble(object_.chip, owner->entry.warp_size, code).text, lines_.of(site)};
  }

 private:
  const CodeObject object_;
  mutable SourceLines lines_{object_};
  std::vector<Entry> entries_;
  mutable std::deque<Program> programs_;
};

}  // namespace
}  // namespace amdgcn

std::unique_ptr<Image> load_code_object(std::string_view bytes) {
  return std::make_unique<amdgcn::CodeObjectImage>(bytes);
}

}  // namespace warpfold::codegen::emulator
