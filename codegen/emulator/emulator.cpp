#include "codegen/emulator/emulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "codegen/emulator/machine.h"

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
  return {buffer->name, role, buffer->type.bytes(), static_cast<std::byte*>(origin), {{size, 1}}};
}

class EmulatedModule : public runtime::Module {
 public:
  /// Without `watched`, each launch stands alone and throws its first fault.
  EmulatedModule(const Backend& backend, ir::Program program, ir::TargetInfo target,
                 const std::unique_ptr<Call>* watched)
      : program_(std::move(program)),
        guarded_(guard_local_buffers(program_)),
        target_(std::move(target)),
        watched_(watched) {
    std::vector<std::string> symbols;
    for (std::size_t i = 0; i < program_.functions.size(); ++i) {
      signatures_.push_back(ir::signature_of(guarded_.program, i));
      symbols.push_back(signatures_.back().symbol);
    }
    code_ = move_to_host(backend.device_bitcode(guarded_.program, target_), symbols);
  }

  void launch(const runtime::LaunchCall& request) override {
    if (watched_) return run(request, **watched_);
    Call call{.run = {.loop_limit = std::int64_t{1} << 33}};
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

  /// The buffer of a kernel that a shared array stands for, or null.
  ir::Buffer buffer_of(const SharedArray& array, std::size_t kernel) const {
    // The optimiser may have split the array, and numbered its parts.
    const std::string name = array.symbol.substr(0, array.symbol.find('.'));
    const std::vector<ir::Buffer>& allocations = program_.functions[kernel].allocations;
    for (std::size_t i = 0; i < allocations.size(); ++i) {
      if (name == fmt::format("{}_shared{}", signatures_[kernel].symbol, i)) return allocations[i];
    }
    return nullptr;
  }

  void run(const runtime::LaunchCall& request, Call& call) const {
    if (call.globals.empty()) map_globals(request, call);
    const std::size_t kernel = request.index;
    const int threads = program_.functions[kernel].threads[0];
    Launch launch{target_, code_, kernel, request.blocks, threads, {}, {nullptr}};

    std::deque<std::vector<std::byte>> storage;
    std::deque<Region> shared;
    for (const SharedArray& array : code_.shared) {
      const ir::Buffer buffer = buffer_of(array, kernel);
      launch.regions.push_back(nullptr);
      if (!buffer) continue;
      Region& region = shared.emplace_back(flat_region(buffer, Role::shared,
                                                       storage.emplace_back(array.bytes).data(),
                                                       array.bytes / buffer->type.bytes()));
      region.address = array.alignment;
      region.measure();
      launch.regions.back() = &region;
    }
    const ir::Signature& signature = signatures_[kernel];
    for (const ir::Signature::Pointer& pointer : signature.pointers) {
      launch.arguments.push_back(pointer_to(launch.regions.size()));
      launch.regions.push_back(&call.region_of(pointer.buffer));
    }
    for (const std::int64_t word : request.arguments.last(signature.words.size())) {
      launch.arguments.push_back(word);
    }
    call.run.log.enter(&guarded_.sources[kernel]);
    execute(launch, call.run);
    call.run.log.enter(nullptr);
  }

  const ir::Program program_;
  const GuardedProgram guarded_;
  const ir::TargetInfo target_;
  const std::unique_ptr<Call>* watched_;
  std::vector<ir::Signature> signatures_;
  HostCode code_;
};

}  // namespace

std::unique_ptr<runtime::Module> load(const Backend& backend, const ir::Program& program,
                                      const ir::TargetInfo& target) {
  return std::make_unique<EmulatedModule>(backend, program, target, nullptr);
}

struct Checker::State {
  std::unique_ptr<Call> call;
};

Checker::Checker() : state_(std::make_unique<State>()) {}
Checker::~Checker() = default;

std::unique_ptr<runtime::Module> Checker::load(const Backend& backend, const ir::Program& program,
                                               const ir::TargetInfo& target) {
  return std::make_unique<EmulatedModule>(backend, program, target, &state_->call);
}

void Checker::start(std::uint64_t seed, std::int64_t loop_limit) {
  state_->call.reset(new Call{.run = {.thorough = true, .seed = seed, .loop_limit = loop_limit}});
}

Findings Checker::finish() {
  const std::unique_ptr<Call> call = std::move(state_->call);
  const bool finished = !call->run.log.stopped();
  for (Region* output : call->outputs) call->run.memory.find_unwritten(*output);
  return {call->run.log.faults(), call->run.counters, finished};
}

}  // namespace warpfold::codegen::emulator
