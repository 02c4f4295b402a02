#include "codegen/emulator/emulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>

#include "codegen/abandonable.h"
#include "codegen/emulator/machine.h"
#include "codegen/emulator/memory_checker.h"
#include "codegen/emulator/spirv/bitcode.h"
#include "codegen/emulator/tensor_map.h"
#include "codegen/shared_layout.h"
#include "ir/text.h"

namespace warpfold::codegen::emulator {
namespace {

using Role = Region::Role;

/// One call of a kernel.
struct Call {
  Run run;
  std::map<ir::Buffer, Region> globals;
  std::vector<Region*> outputs;
  std::map<ir::Buffer, ir::Buffer> overwriters;  ///< Of the inputs that this call overwrites.

  Region& region_of(const ir::Buffer& buffer) {
    return globals.at(overwriters.contains(buffer) ? overwriters.at(buffer) : buffer);
  }
};

Region flat_region(const ir::Buffer& buffer, Role role, void* origin, std::int64_t size) {
  return emulator::flat_region(buffer->name, role, origin, size, buffer->type.bytes());
}

/// "`x[i] = 0` (statement 3) at `st.global.u32 [%rd1], 0`".
std::string quote_statement(const Source& source, const Location& location) {
  const int line = location.lines.empty() ? 0 : location.lines.back().number;
  const std::string at = location.instruction.empty() ? "" : " at `" + location.instruction + "`";
  if (line < 1 || line > std::ssize(source.statements)) {
    return "a statement that the optimiser moved" + at;
  }
  constexpr std::size_t longest = 200;
  const auto [stmt, number] = source.statements[line - 1];
  // A fault may be found on a fiber, whose stack is too small to print a deep expression.
  const std::string text =
      std::async(std::launch::async, [stmt = stmt] { return ir::to_text(*stmt); }).get();
  return fmt::format("`{}{}` (statement {}){}", text.substr(0, longest),
                     text.size() > longest ? "..." : "", number, at);
}

/// Buffers that overlap become one region, with both names.
std::vector<Region> placed_regions(const ir::Function& function, const Entry& entry) {
  std::multimap<std::int64_t, ir::Buffer> buffers;
  for (const ir::Buffer& buffer : function.allocations) {
    if (buffer->scope == ir::Scope::shared)
      buffers.emplace(function.shared_offsets.at(buffer), buffer);
  }
  std::vector<Region> regions;
  for (const auto& [offset, buffer] : buffers) {
    Region region = flat_region(buffer, Role::shared, nullptr, buffer->size->integer);
    region.address = entry.dynamic_shared_address + offset;
    if (!regions.empty() && region.address < regions.back().address + regions.back().end) {
      const Region earlier = std::move(regions.back());
      regions.pop_back();
      const int bytes = std::min(earlier.element_bytes, region.element_bytes);
      const std::int64_t end =
          std::max<std::int64_t>(earlier.end, region.address - earlier.address + region.end);
      region = emulator::flat_region(earlier.name + "/" + region.name, Role::shared, nullptr,
                                     end / bytes, bytes);
      region.address = earlier.address;
    }
    regions.push_back(std::move(region));
  }
  return regions;
}

/// The shared arrays of a kernel's code, under the names and types of its buffers.
std::vector<Region> shared_regions(const ir::Function& function, const Entry& entry) {
  if (!function.shared_offsets.empty()) return placed_regions(function, entry);
  std::vector<Region> regions;
  const auto add = [&](const ir::Buffer& buffer, std::uint64_t address, std::int64_t bytes) {
    regions.push_back(flat_region(buffer, Role::shared, nullptr, bytes / buffer->type.bytes()));
    regions.back().address = address;
  };
  const std::string prefix = entry.name + "_shared";
  for (const SharedArray& array : entry.shared) {
    if (array.name.empty()) {
      std::int64_t end = 0;
      for (const SharedPlace& place : lay_out_shared(function)) {
        add(function.allocations[place.allocation], array.address + place.offset, place.bytes);
        end = place.offset + place.bytes;
      }
      if (end >= array.bytes) continue;
      // LLVM may move local buffers into the shared memory that is left.
      regions.push_back(emulator::flat_region("locals", Role::shared, nullptr, array.bytes - end));
      regions.back().address = array.address + end;
      regions.back().may_be_unset = true;
    } else if (const std::size_t found = array.name.find(prefix); found != std::string::npos) {
      // An optimiser may have split the array, and numbered its parts.
      const std::size_t position = std::stoul(array.name.substr(found + prefix.size()));
      add(function.allocations.at(position), array.address, array.bytes);
    }
  }
  return regions;
}

class EmulatedModule : public runtime::Module {
 public:
  /// Without `watched`, each launch stands alone and throws its first fault.
  EmulatedModule(const Backend& backend, ir::Program program, const ir::TargetInfo& target,
                 Guards guards, const std::unique_ptr<Call>* watched,
                 std::vector<Resources>* used = nullptr)
      : program_(std::move(program)),
        // Bitcode runs on the host, where a stray local index would overwrite the stack.
        guarded_(add_guards(program_,
                            backend.checks_bitcode() ? std::max(guards, Guards::local) : guards)),
        watched_(watched) {
    std::vector<std::string> symbols;
    for (std::size_t i = 0; i < program_.functions.size(); ++i) {
      signatures_.push_back(ir::signature_of(guarded_.program, i));
      symbols.push_back(signatures_.back().symbol);
    }
    const auto build = [assemble = used != nullptr](const Backend& self, const auto&... what) {
      std::vector<Resources> resources;
      std::string code =
          assemble ? self.checked_and_assembled(what..., resources) : self.checked_code(what...);
      return std::pair(std::move(code), std::move(resources));
    };
    const auto [code, resources] = run_abandonably(backend, guarded_.program, target, build);
    if (used) *used = resources;
    image_ = backend.checks_bitcode()
                 ? spirv::load_bitcode(code, symbols, target.arch, target.warp_size)
                 : load_image(code);
  }

  void launch(const runtime::LaunchCall& request) override {
    if (watched_) return run(request, **watched_);
    Call call;
    run(request, call);
    if (call.run.log.stopped()) {
      throw Error(call.run.log.faults().front().message +
                  ". Check the operator to see all its faults");
    }
  }

 private:
  void map_globals(const runtime::LaunchCall& request, Call& call) const {
    const std::int64_t* slots = request.slots;
    for (std::size_t i = 0; i < program_.parameters.size(); ++i) {
      const ir::ProgramParameter& parameter = program_.parameters[i];
      if (!parameter.buffer) continue;
      const bool output = parameter.role == ir::ProgramParameter::Role::output;
      const std::int64_t* own = slots + request.plan.parameters[i].slot;
      Region& region = call.globals[parameter.buffer] = flat_region(
          parameter.buffer, output ? Role::output : Role::input, reinterpret_cast<void*>(*own), 0);
      const std::size_t rank = parameter.shape.size();
      region.axes.resize(rank);
      for (std::size_t d = 0; d < rank; ++d) region.axes[d] = {own[1 + d], own[1 + rank + d]};
      if (parameter.complex) {
        for (auto& axis : region.axes) axis.stride *= 2;
        region.axes.push_back({2, 1});
      }
      if (output) call.outputs.push_back(&region);
      if (parameter.overwritten && call.globals.at(parameter.overwritten).origin == region.origin) {
        call.overwriters[parameter.overwritten] = parameter.buffer;
        region.holds_input = true;
      }
    }
    for (std::size_t i = 0; i < program_.temporaries.size(); ++i) {
      const ir::Buffer& buffer = program_.temporaries[i];
      const runtime::Temporary& place = request.code.temporaries[i];
      const std::int64_t address = slots[runtime::workspace_slot] + place.offset.evaluate(slots);
      call.globals[buffer] = flat_region(buffer, Role::temporary, reinterpret_cast<void*>(address),
                                         place.bytes.evaluate(slots) / buffer->type.bytes());
    }
    if (const ir::Buffer& word = program_.error_word) {
      call.globals[word] = flat_region(word, Role::error_word,
                                       reinterpret_cast<void*>(slots[runtime::error_slot]), 1);
    }
    for (const auto& [tripwire, buffer] : guarded_.tripwires) {
      Region& region = call.globals[tripwire] =
          flat_region(buffer, Role::tripwire, nullptr, ir::as_integer(buffer->size).value_or(0));
      region.element_bytes = tripwire->type.bytes();
    }
    for (auto& [buffer, region] : call.globals) region.measure();
  }

  void run(const runtime::LaunchCall& request, Call& call) const {
    if (call.globals.empty()) map_globals(request, call);
    const ir::Function& function = program_.functions[request.index];
    const ir::Signature& signature = signatures_[request.index];
    const Source& source = guarded_.sources[request.index];
    const auto entry = std::ranges::find(image_->entries(), signature.symbol, &Entry::name);
    if (entry == image_->entries().end()) throw Error("the code has no kernel " + signature.symbol);

    Surroundings surroundings{
        .shared = shared_regions(function, *entry),
        .kernel = source.name,
        .quote = [&](const Location& location) { return quote_statement(source, location); }};
    std::vector<std::uint64_t> values;
    const auto address_of = [&](const ir::Buffer& buffer) {
      Region& region = call.region_of(buffer);
      if (std::ranges::count(surroundings.buffers, &region) == 0) {
        region.place(surroundings.buffers.size());
        surroundings.buffers.push_back(&region);
      }
      return region.address;
    };
    for (const ir::Signature::Pointer& pointer : signature.pointers)
      values.push_back(address_of(pointer.buffer));
    for (const std::int64_t word : request.arguments.last(signature.words.size())) {
      values.push_back(word);
    }
    // The drivers get the arguments packed like this, whatever the binary says.
    const auto bytes = std::as_bytes(std::span(values));
    std::vector<std::byte> arguments(bytes.begin(), bytes.end());
    const runtime::Launch& planned = request.code.launches[request.index];
    for (std::size_t i = 0; i < planned.maps.size(); ++i) {
      runtime::TensorMapValues map = planned.maps[i].evaluate(request.slots);
      map.address = address_of(signature.maps[i]->map->source);
      arguments.resize(entry->parameters.at(values.size() + i).offset);
      std::ranges::copy(encode_map(map), std::back_inserter(arguments));
    }
    execute(*image_,
            {.entry = static_cast<std::size_t>(entry - image_->entries().begin()),
             .grid = {request.blocks, 1, 1},
             .block = {function.threads[0], 1, 1},
             .shared_bytes = planned.scratch_bytes.evaluate(request.slots),
             .arguments = std::move(arguments),
             .strict = true},
            std::move(surroundings), call.run);
  }

  const ir::Program program_;
  const GuardedProgram guarded_;
  const std::unique_ptr<Call>* watched_;
  std::vector<ir::Signature> signatures_;
  std::unique_ptr<Image> image_;
};

}  // namespace

std::unique_ptr<runtime::Module> load(const Backend& backend, const ir::Program& program,
                                      const ir::TargetInfo& target) {
  return std::make_unique<EmulatedModule>(backend, program, target, Guards::none, nullptr);
}

struct Checker::State {
  std::unique_ptr<Call> call;
};

Checker::Checker() : state_(std::make_unique<State>()) {}
Checker::~Checker() = default;

std::unique_ptr<runtime::Module> Checker::load(const Backend& backend, const ir::Program& program,
                                               const ir::TargetInfo& target, Guards guards,
                                               std::vector<Resources>* used) {
  return std::make_unique<EmulatedModule>(backend, program, target, guards, &state_->call, used);
}

void Checker::start(std::uint64_t seed, std::int64_t loop_limit) {
  state_->call.reset(new Call{.run = {.thorough = true, .seed = seed, .loop_limit = loop_limit}});
}

Counters Checker::counters() const { return state_->call->run.counters; }

Findings Checker::finish() {
  const std::unique_ptr<Call> call = std::move(state_->call);
  const bool finished = !call->run.log.stopped();
  for (Region* output : call->outputs) find_unwritten(*output, call->run.log);
  return {call->run.log.faults(), call->run.counters, finished};
}

}  // namespace warpfold::codegen::emulator
