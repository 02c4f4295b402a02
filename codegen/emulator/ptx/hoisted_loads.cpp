#include "codegen/emulator/ptx/hoisted_loads.h"

#include <algorithm>

#include "codegen/emulator/ptx/memory.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Operand::Kind;

/// How far a value is followed: through this many instructions in a row, to this many readers.
constexpr int deepest_use = 4;
constexpr int most_uses = 64;

/// Those that a compiler would hoist along with a load.
bool is_cheap(const Statement& statement) {
  static constexpr std::string_view opcodes[] = {
      "add", "sub", "mul", "mad", "fma", "min", "max", "neg",  "abs",  "and", "or",
      "xor", "not", "shl", "shr", "cvt", "mov", "bfe", "prmt", "setp", "selp"};
  return std::ranges::count(opcodes, statement.opcode) != 0 &&
         std::ranges::count(statement.modifiers, "cc") == 0;
}

bool synchronises(const Statement& statement) {
  static constexpr std::string_view names[] = {"bar",     "barrier", "membar",  "fence",
                                               "atom",    "red",     "call",    "volatile",
                                               "relaxed", "acquire", "release", "aligned"};
  const auto is_one = [](std::string_view name) { return std::ranges::count(names, name) != 0; };
  return is_one(statement.opcode) || std::ranges::any_of(statement.modifiers, is_one);
}

template <class Visit>
void for_each_register(const Operand& operand, const Visit& visit) {
  if (operand.kind == Kind::reg) visit(operand.index);
  for (const Operand& item : operand.items) for_each_register(item, visit);
}

struct Load {
  Site site = 0;
  Addressing addressing;
};

/// A register holds this in the lanes that have loaded and not been checked. No poison equals it.
constexpr u32 unchecked = 1;

/// Its sources are that register, the condition and the base. All lanes read one address, so the
/// second read adds no bank conflict.
void run_check(Executor& warp, const Instruction& instruction) {
  if (!warp.block().thorough()) return;
  const Mask waiting = lanes_holding(warp.read<u32>(instruction.source(0)), unchecked);
  const Mask lanes = warp.lanes() & waiting & warp.predicate(instruction.source(1));
  if (lanes == 0) return;
  const auto& [site, addressing] = instruction.detail<Load>();
  Payload data;
  load(warp, site, addressing, {warp, addressing, instruction.source(2), lanes}, data.data());
  Row<u32> left{};
  for_each_lane(waiting & ~lanes, [&](int lane) { left[lane] = unchecked; });
  warp.write(instruction.result(), left);
}

}  // namespace

void HoistedLoads::index(const Module& module, const Function& function) {
  Site after_last_boundary = function.begin;
  for (Site site = function.begin; site < function.end; ++site) {
    const Statement& statement = module.statements[site];
    const auto note = [&](const Operand& operand, int position) {
      for_each_register(operand, [&](u32 id) { readers_[id].emplace_back(site, position); });
      // A loop that holds a barrier puts one between its later iterations and all that precedes it.
      if (operand.kind == Kind::label && operand.index < after_last_boundary)
        boundaries_.push_back(operand.index);
    };
    if (statement.guard) note(*statement.guard, -1);
    const bool writes_first = is_cheap(statement) || statement.opcode == "ld";
    for (int i = writes_first ? 1 : 0; i < std::ssize(statement.operands); ++i)
      note(statement.operands[i], i);
    if (synchronises(statement)) {
      boundaries_.push_back(site);
      after_last_boundary = site + 1;
    }
  }
  for (const std::vector<Operand>& table : function.branch_tables) {
    for (const Operand& label : table) boundaries_.push_back(label.index);
  }
  boundaries_.push_back(function.end);
  std::ranges::sort(boundaries_);
}

/// Adds the uses of a result of `writer`. Returns false unless all lie between it and `end`.
bool HoistedLoads::find_uses(const Module& module, const Operand& result, Site writer, Site end,
                             int depth, std::vector<Use>& uses) {
  std::vector<u32> written;
  for_each_register(result, [&](u32 id) { written.push_back(id); });
  for (const u32 id : written) {
    for (const auto& [site, position] : readers_[id]) {
      if (site <= writer || site >= end || --budget_ < 0) return false;
      const Statement& reader = module.statements[site];
      const std::vector<Operand>& operands = reader.operands;
      const bool joins_predicates = (reader.opcode == "and" || reader.opcode == "or") &&
                                    operands.size() == 3 &&
                                    std::ranges::count(reader.modifiers, "pred") != 0;
      const std::size_t before = uses.size();
      if (reader.guard) {
        uses.push_back({site, position < 0 ? nullptr : &*reader.guard});
      } else if (reader.opcode == "selp" && operands.size() == 4 && position < 3) {
        uses.push_back({site, &operands[3], position == 2});
      } else if (joins_predicates) {
        uses.push_back({site, &operands[3 - position], reader.opcode == "or"});
      } else if (!is_cheap(reader) || depth == deepest_use ||
                 !find_uses(module, operands[0], site, end, depth + 1, uses)) {
        uses.resize(before);
        uses.push_back({site});
      }
    }
  }
  return true;
}

bool HoistedLoads::defer(Decoder& d, Value base, const Addressing& addressing,
                         std::span<const Operand> results) {
  const Module& module = d.draft().module;
  if (boundaries_.empty()) index(module, d.frame().function);
  budget_ = most_uses;
  const Site end = *std::ranges::upper_bound(boundaries_, d.site());
  std::vector<std::vector<Use>> uses;
  for (const Operand& result : results) {
    if (!find_uses(module, result, d.site(), end, 0, uses.emplace_back())) return false;
  }
  if (std::ranges::all_of(uses, &std::vector<Use>::empty)) return false;

  const int size = addressing.bytes / static_cast<int>(results.size());
  for (int i = 0; i < std::ssize(results); ++i) {
    Addressing element = addressing;
    if (results.size() > 1) element.skipped |= ~(((1U << size) - 1) << i * size);
    // A word may hold several narrow values, of which only some were ever written.
    if (std::ranges::any_of(uses[i], &Use::condition))
      element.speculation = Access::Speculation::possible;
    const Load* load = d.keep(Load{d.site(), element});
    for (const Use& use : uses[i]) {
      const Value pending = d.draft().add_register(Width::word, Draft::Register::Role::named);
      d.copy(pending, d.word(unchecked));
      checks_.emplace(use.site, Check{use, pending, base, load});
    }
  }
  return true;
}

void HoistedLoads::emit_checks(Decoder& d) const {
  for (auto [at, end] = checks_.equal_range(d.site()); at != end; ++at) {
    const auto& [use, pending, base, load] = at->second;
    Value condition = use.condition ? d.source(*use.condition, types::pred) : Draft::always;
    if (use.inverted) condition = logic(d, Logic::not_first, condition);
    d.emit(run_check, {&pending, 1}, std::array{pending, condition, base}, load);
  }
}

}  // namespace warpfold::codegen::emulator::ptx
