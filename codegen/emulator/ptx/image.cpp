// A PTX file as the checker sees it. Each kernel is decoded when it is first launched.
#include "codegen/emulator/image.h"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "codegen/emulator/ptx/decoder.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator {
namespace ptx {
namespace {

/// Dynamic shared memory comes first, and the static arrays follow it far apart.
constexpr u32 shared_spacing = 1 << 20;
/// But wgmma keeps only 18 bits of an address. For it they lie close together, the dynamic last.
constexpr u32 packed_alignment = 1 << 10;
constexpr u32 least_dynamic_address = 1024;

struct Kernel {
  const Function* function = nullptr;
  std::vector<u32> segments;  ///< The global and constant variables that it can reach.
  std::unordered_map<u32, u32> shared_addresses;
  mutable std::unique_ptr<const Program> program;
};

/// Adds to `found` all that `next` leads to from it, counting the work against a limit.
template <class Next>
void close_over(std::set<u32>& found, int line, s64& work, const Next& next) {
  std::vector<u32> pending(found.begin(), found.end());
  while (!pending.empty()) {
    const std::vector<u32>& more = next(pending.back());
    pending.pop_back();
    check_limit(line, work += 1 + std::ssize(more), limits::parts,
                "uses of functions and variables by kernels");
    for (const u32 item : more) {
      if (found.insert(item).second) pending.push_back(item);
    }
  }
}

class PtxImage final : public Image {
 public:
  explicit PtxImage(std::string_view text) : text_(text), module_(parse(text_)) {
    s64 work = 0;
    for (u32 i = 0; i < module_.functions.size(); ++i) {
      if (module_.functions[i].is_kernel && module_.functions[i].defined) add_kernel(i, work);
    }
  }

  const std::string& arch() const override { return module_.target; }
  const std::vector<Entry>& entries() const override { return entries_; }
  bool in_lockstep() const override { return false; }

  std::vector<Segment> segments(const Launch& launch) const override {
    std::vector<Segment> result;
    for (const u32 index : kernels_.at(launch.entry).segments) {
      const Variable& variable = module_.variables[index];
      result.push_back({std::string(variable.name), window_of(variable.space) + variable.address,
                        variable.initial, variable.space == StateSpace::global});
      result.back().bytes.resize(variable.bytes);
    }
    return result;
  }

  std::unique_ptr<Warp> make_warp(const Launch& launch, int index, Block& block) const override {
    const Kernel& kernel = kernels_.at(launch.entry);
    const Entry& entry = entries_[launch.entry];
    if (!entry.parameters.empty() &&
        launch.arguments.size() < entry.parameters.back().offset + entry.parameters.back().bytes) {
      throw InputError(
          fmt::format("the arguments are too few for the parameters of {}", entry.name));
    }
    const std::scoped_lock lock(mutex_);
    if (!kernel.program) kernel.program = decode(kernel, entry);
    return std::make_unique<Executor>(*kernel.program, launch, index, block);
  }

  Location locate(Site site) const override {
    const Statement& statement = module_.statements.at(site);
    Location location;
    for (const char c : statement.text.substr(0, 200)) {
      const bool space = c <= ' ';
      if (!space || !location.instruction.ends_with(' ')) location.instruction += space ? ' ' : c;
    }
    if (location.instruction.ends_with(' ')) location.instruction.pop_back();
    for (int at = statement.position; at >= 0; at = module_.positions[at].inlined_at) {
      const Position& position = module_.positions[at];
      const auto file = module_.files.find(position.file);
      if (position.line == 0) continue;
      location.lines.push_back({file != module_.files.end() ? file->second : "", position.line});
    }
    if (location.lines.empty())
      location.instruction += fmt::format(" (PTX line {})", statement.line);
    return location;
  }

 private:
  void add_kernel(u32 index, s64& work) {
    const Function& function = module_.functions[index];
    Kernel& kernel = kernels_.emplace_back(Kernel{&function});
    Entry& entry = entries_.emplace_back(Entry{.name = std::string(function.name),
                                               .warp_size = warp_size,
                                               .max_threads = function.max_threads,
                                               .required_threads = function.required_threads,
                                               .dynamic_shared_address = least_dynamic_address,
                                               .cluster = function.cluster});
    u64 end = 0;
    for (const Operand& parameter : function.parameters) {
      const Variable& variable = module_.variables[parameter.index];
      const u64 offset = round_up(end, variable.alignment);
      end = offset + variable.bytes;
      check_limit(variable.line, static_cast<s64>(end), limits::parameter_bytes,
                  "bytes of parameters");
      entry.parameters.push_back(
          {offset, static_cast<std::size_t>(variable.bytes), variable.pointer});
    }

    std::set<u32> functions{index};
    std::set<u32> variables;
    close_over(functions, function.line, work, [&](u32 i) -> const std::vector<u32>& {
      const Function& reached = module_.functions[i];
      work += std::ssize(reached.variables);
      variables.insert(reached.variables.begin(), reached.variables.end());
      return reached.callees;
    });
    close_over(variables, function.line, work,
               [&](u32 i) -> const std::vector<u32>& { return module_.variables[i].variables; });
    place_variables(variables, kernel, entry);
  }

  void place_variables(const std::set<u32>& variables, Kernel& kernel, Entry& entry) const {
    std::vector<u32> dynamic;
    s64 static_bytes = 0;
    u64 packed_end = packed_alignment;
    for (const u32 index : variables) {
      const Variable& variable = module_.variables[index];
      if (variable.space == StateSpace::global || variable.space == StateSpace::constant) {
        if (!variable.external) kernel.segments.push_back(index);
      } else if (variable.space == StateSpace::shared && variable.external) {
        dynamic.push_back(index);
        entry.dynamic_shared_address =
            std::max<u32>(entry.dynamic_shared_address, variable.alignment);
      } else if (variable.space == StateSpace::shared) {
        check_limit(variable.line, static_bytes += variable.bytes, limits::shared_bytes,
                    "bytes of shared memory");
        check_limit(variable.line, std::ssize(entry.shared) + 1, INT32_MAX / shared_spacing,
                    "shared arrays");
        const auto address = static_cast<u32>(
            packs_shared_ ? packed_end : (entry.shared.size() + 1) * shared_spacing);
        packed_end = round_up(packed_end + variable.bytes + 1, packed_alignment);
        entry.shared.push_back({std::string(variable.name), address, variable.bytes});
        kernel.shared_addresses[index] = address;
      }
    }
    if (packs_shared_) entry.dynamic_shared_address = static_cast<u32>(packed_end);
    for (const u32 index : dynamic) kernel.shared_addresses[index] = entry.dynamic_shared_address;
  }

  std::unique_ptr<const Program> decode(const Kernel& kernel, const Entry& entry) const {
    const Function& function = *kernel.function;
    Draft draft{module_, function, kernel.shared_addresses};
    for (std::size_t i = 0; i < function.parameters.size(); ++i) {
      const u32 index = function.parameters[i].index;
      draft.addresses[index] =
          add_local_array(draft, module_.variables[index], entry.parameters[i].offset, true);
    }
    Frame frame = make_frame(draft, function, nullptr);
    decode_function(draft, frame);
    draft.steps.push_back({.instruction = {.run = Executor::exit}, .falls_through = false});
    allocate_registers(draft);
    lay_out(draft);
    return std::make_unique<const Program>(std::move(draft.program));
  }

  const std::string text_;
  const Module module_;
  const bool packs_shared_ =
      std::ranges::count(module_.statements, "wgmma", &Statement::opcode) > 0;
  std::vector<Entry> entries_;
  std::vector<Kernel> kernels_;
  mutable std::mutex mutex_;  // For Kernel::program.
};

}  // namespace
}  // namespace ptx

std::unique_ptr<Image> load_ptx(std::string_view text) {
  return std::make_unique<ptx::PtxImage>(text);
}

}  // namespace warpfold::codegen::emulator
