#include "codegen/emulator/amdgcn/program.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/disassembler.h"
#include "codegen/emulator/amdgcn/padding.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

void go_on(Wave& wave, const Instruction& instruction) { wave.next = instruction.target; }

void stray(Wave& wave, const Instruction& instruction) {
  wave.abandon(instruction, "runs past the end of its function");
}

Instruction last_step(Instruction::Handler run, Site site) {
  return {.run = run, .site = site, .falls_through = false};
}

void decode(Decoding& d) {
  const bool known =
      d.name.starts_with("v_")
          ? decode_matrix(d) || decode_cross_lane(d) || decode_vector(d) || decode_control(d)
          : decode_scalar(d) || decode_wait(d) || decode_memory(d) || decode_control(d) ||
                decode_cross_lane(d) || decode_vector(d);
  if (!known) d.refuse(fmt::format("the instruction {}", d.name));
  d.expect_no_more_modifiers();
}

}  // namespace

/// Decodes what one address leads to. The program changes only if all of it can be decoded.
class Program::Discovery {
 public:
  Discovery(Program& program, Word start) : program_(program), object_(program.object) {
    first_ = object_.code_address;
    end_ = first_ + static_cast<Word>(object_.code.size());
    if (start < first_ || start >= end_ || start % sizeof(Word) != 0) {
      damaged(fmt::format("kernel {} goes to {:#x}, where there is no instruction",
                          program.kernel.entry.name, start));
    }
    const auto after = object_.function_ends.upper_bound(start);
    if (after != object_.function_ends.begin() && start < std::prev(after)->second) {
      first_ = std::max(first_, std::prev(after)->first);
      end_ = std::min(end_, std::prev(after)->second);
    }
    decode_run(start);
    // The list grows meanwhile.
    for (std::size_t done = 0; done < branches_.size();) {
      const Word target = branches_[done++].target;
      if (inside(target) && !known(target)) decode_run(target);
    }
  }

  void commit() && {
    for (const auto& [address, place] : places_) program_.starts_[address] = &step(place);
    for (const auto& [place, target] : branches_) {
      Instruction& branch = step(place);
      branch.target = inside(target) ? program_.starts_.at(target)
                                     : runs_.emplace_back(1, last_step(stray, branch.site)).data();
    }
    for (std::vector<Instruction>& run : runs_) {
      for (Instruction& step : run) step.transfer.padding = padding_of(step);
      program_.runs_.push_back(std::move(run));
    }
  }

 private:
  struct Place {
    std::size_t run;
    std::size_t step;
  };
  struct Branch {
    Place place;
    Word target;
  };

  bool inside(Word address) const { return address >= first_ && address < end_; }
  bool known(Word address) const {
    return places_.contains(address) || program_.starts_.contains(address);
  }
  Instruction& step(Place place) { return runs_[place.run][place.step]; }

  /// Goes on until control cannot fall through, or falls into code that is already decoded.
  void decode_run(Word address) {
    const std::size_t run = runs_.size();
    std::vector<Instruction>& steps = runs_.emplace_back();
    while (inside(address) && !known(address)) {
      const std::string_view code =
          std::string_view(object_.code).substr(address - object_.code_address, end_ - address);
      const Kernel& kernel = program_.kernel;
      const Disassembled found = disassemble(object_.chip, kernel.entry.warp_size, code);
      if (found.bytes == 0) {
        damaged(fmt::format("kernel {} has no valid instruction at {:#x}{}", kernel.entry.name,
                            address, found.text.empty() ? "" : ", but `" + found.text + "`"));
      }
      Word word = 0;
      std::memcpy(&word, code.data(), sizeof word);
      places_[address] = {run, steps.size()};
      Decoding d(object_.chip, kernel, address, address + found.bytes, word, found.text, steps);
      decode(d);
      if (d.polls) program_.polls_ = true;
      if (d.branch_target) branches_.push_back({{run, steps.size() - 1}, *d.branch_target});
      steps.back().falls_through = d.falls_through;
      if (!d.falls_through) return;
      address = d.end;
    }
    branches_.push_back({{run, steps.size()}, address});
    steps.push_back(last_step(go_on, steps.back().site));
  }

  Program& program_;
  const CodeObject& object_;
  Word first_ = 0;  // Of the function.
  Word end_ = 0;
  std::vector<std::vector<Instruction>> runs_;
  std::unordered_map<Word, Place> places_;
  std::vector<Branch> branches_;
};

const Instruction* Program::at(Word address) {
  const std::scoped_lock lock(mutex_);
  if (!starts_.contains(address)) Discovery(*this, address).commit();
  return starts_.at(address);
}

}  // namespace warpfold::codegen::emulator::amdgcn
