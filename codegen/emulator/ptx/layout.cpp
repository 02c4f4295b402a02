#include <algorithm>
#include <numeric>

#include "codegen/emulator/ptx/draft.h"
#include "codegen/emulator/ptx/executor.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

constexpr u32 none = ~u32{0};

struct BasicBlock {
  u32 begin = 0;  ///< Its steps.
  u32 end = 0;
  std::vector<u32>
      successors;  ///< The targets of its last step, then the next block if it may run.
  std::vector<u32> predecessors;
  /// When a depth-first search entered and left it.
  u32 entered = none;
  u32 left = none;
  bool heads_loop = false;
  u32 loop = none;           ///< The header of the innermost loop round it, other than itself.
  std::vector<u32> members;  ///< The blocks whose `loop` it is, in postorder.
  u32 address = 0;
  u32 latch_address = 0;  ///< Of the one branch back to it, if it heads a loop.
};

class Layout {
 public:
  explicit Layout(Draft& draft) : draft_(draft), program_(draft.program) {}

  void run() {
    find_blocks();
    search();
    find_loops();
    write_blocks();
    for (const auto& [operand, from] : branches_) {
      u32& target = program_.operands[operand];
      target = goes_back(from, target) ? blocks_[target].latch_address : blocks_[target].address;
    }
    for (std::size_t i = 0; i < program_.code.size(); ++i) {
      program_.code[i].operands = program_.operands.data() + first_operands_[i];
    }
  }

 private:
  void find_blocks() {
    const std::vector<Draft::Step>& steps = draft_.steps;
    std::vector<u32> block_at(steps.size() + 1, none);
    block_at[0] = 0;
    for (u32 i = 0; i < steps.size(); ++i) {
      for (const u32 target : steps[i].targets) block_at[target] = 0;
      if (!steps[i].targets.empty() || !steps[i].falls_through) block_at[i + 1] = 0;
    }
    for (u32 i = 0; i < steps.size(); ++i) {
      if (block_at[i] != none) blocks_.push_back({.begin = i});
      block_at[i] = blocks_.size() - 1;
      blocks_.back().end = i + 1;
    }
    for (BasicBlock& block : blocks_) {
      const Draft::Step& last = steps[block.end - 1];
      for (const u32 target : last.targets) block.successors.push_back(block_at[target]);
      if (last.falls_through) block.successors.push_back(block_at[block.end]);
    }
  }

  void search() {
    u32 clock = 0;
    std::vector<std::pair<u32, u32>> path{{0, 0}};  // A block, and its next successor.
    blocks_[0].entered = clock++;
    while (!path.empty()) {
      const u32 at = path.back().first;
      if (path.back().second == blocks_[at].successors.size()) {
        blocks_[at].left = clock++;
        postorder_.push_back(at);
        path.pop_back();
        continue;
      }
      const u32 next = blocks_[at].successors[path.back().second++];
      blocks_[next].predecessors.push_back(at);
      if (blocks_[next].entered != none) continue;
      blocks_[next].entered = clock++;
      path.emplace_back(next, 0);
    }
  }

  /// Whether the search reached `from` through `to`.
  bool goes_back(u32 from, u32 to) const {
    return blocks_[to].entered <= blocks_[from].entered && blocks_[from].left <= blocks_[to].left;
  }

  /// Inner loops first. Each then stands as its header alone, in a union-find forest.
  void find_loops() {
    std::vector<u32> merged_into(blocks_.size());
    std::iota(merged_into.begin(), merged_into.end(), 0);
    const auto outermost = [&](u32 block) {
      while (merged_into[block] != block)
        block = merged_into[block] = merged_into[merged_into[block]];
      return block;
    };
    for (const u32 header : postorder_) {
      std::vector<u32> pending = blocks_[header].predecessors;
      while (!pending.empty()) {
        const u32 block = outermost(pending.back());
        pending.pop_back();
        if (!goes_back(block, header)) continue;
        blocks_[header].heads_loop = true;
        if (block == header) continue;
        blocks_[block].loop = merged_into[block] = header;
        const std::vector<u32>& more = blocks_[block].predecessors;
        pending.insert(pending.end(), more.begin(), more.end());
      }
    }
  }

  void write_blocks() {
    struct Item {
      u32 block;
      bool is_latch;
    };
    std::vector<Item> pending;  // The last is written first.
    for (const u32 block : postorder_) {
      const u32 loop = blocks_[block].loop;
      if (loop == none) {
        pending.push_back({block, false});
      } else {
        blocks_[loop].members.push_back(block);
      }
    }
    while (!pending.empty()) {
      const auto [index, is_latch] = pending.back();
      pending.pop_back();
      BasicBlock& block = blocks_[index];
      if (is_latch) {
        write_latch(index);
        continue;
      }
      if (block.heads_loop) pending.push_back({index, true});
      for (const u32 member : block.members) pending.push_back({member, false});
      block.address = program_.code.size();
      for (u32 i = block.begin; i < block.end; ++i) write(draft_.steps[i]);
      const Draft::Step& last = draft_.steps[block.end - 1];
      for (std::size_t i = 0; i < last.targets.size(); ++i) add_target(index, block.successors[i]);
      if (last.falls_through &&
          (pending.empty() || pending.back().block != block.successors.back())) {
        write_jump(last.instruction.site);
        add_target(index, block.successors.back());
      }
    }
  }

  void write_latch(u32 header) {
    BasicBlock& block = blocks_[header];
    const u32 from = *std::ranges::find_if(block.predecessors,
                                           [&](u32 other) { return goes_back(other, header); });
    block.latch_address = program_.code.size();
    write_jump(draft_.steps[blocks_[from].end - 1].instruction.site);
    program_.operands.push_back(block.address);
  }

  void write(const Draft::Step& step) {
    program_.code.push_back(step.instruction);
    first_operands_.push_back(program_.operands.size());
    const auto first = draft_.operands.begin() + step.first_operand;
    program_.operands.insert(program_.operands.end(), first,
                             first + step.instruction.results + step.instruction.sources);
  }

  void write_jump(Site site) {
    // The last step is the kernel's own exit, whose guard is always true.
    write({{.run = Executor::jump, .guard = draft_.steps.back().instruction.guard, .site = site}});
  }

  void add_target(u32 from, u32 to) {
    branches_.emplace_back(program_.operands.size(), from);
    program_.operands.push_back(to);
  }

  Draft& draft_;
  Program& program_;
  std::vector<BasicBlock> blocks_;
  std::vector<u32> postorder_;
  std::vector<u32> first_operands_;
  std::vector<std::pair<u32, u32>> branches_;  // An operand that names a block, and its own block.
};

}  // namespace

void lay_out(Draft& draft) { Layout(draft).run(); }

}  // namespace warpfold::codegen::emulator::ptx
