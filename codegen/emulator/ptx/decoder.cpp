#include "codegen/emulator/ptx/decoder.h"

#include <fmt/core.h>

#include <algorithm>

#include "warpfold/error.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Operand::Kind;
using Role = Draft::Register::Role;

const Opcodes& opcodes() {
  static const Opcodes table = [] {
    Opcodes result;
    for (const auto add :
         {add_moves, add_integer_arithmetic, add_bit_operations, add_float_arithmetic,
          add_comparisons, add_conversions, add_memory_accesses, add_atomics, add_async_copies,
          add_signals, add_clusters, add_cross_lane, add_matrix_moves, add_warp_products,
          add_group_products, add_control}) {
      add(result);
    }
    return result;
  }();
  return table;
}

int position_in(std::string_view names, std::string_view name) {
  for (int position = 0; !names.empty(); ++position) {
    const std::size_t length = std::min(names.find(' '), names.size());
    if (names.substr(0, length) == name) return position;
    names.remove_prefix(std::min(length + 1, names.size()));
  }
  return -1;
}

/// Its opcode with its modifiers.
std::string mnemonic(const Statement& statement) {
  std::string text(statement.opcode);
  for (const std::string_view modifier : statement.modifiers) text.append(".").append(modifier);
  return text.substr(0, 200);
}

}  // namespace

Frame make_frame(Draft& draft, const Function& function, const Frame* caller) {
  draft.count_parts(1 + std::ssize(function.registers) + std::ssize(function.parameters) +
                    std::ssize(function.results) + function.end - function.begin);
  if (!function.unknown_directive.empty()) {
    throw Error(fmt::format("PTX line {}: the emulator does not know the directive {}",
                            function.line, function.unknown_directive));
  }
  Frame frame{function, caller};
  for (const Type type : function.registers) {
    frame.registers.push_back(draft.add_register(width_for(type), Role::named));
  }
  frame.product_sums = find_product_sums(draft.module, function);
  return frame;
}

void decode_function(Draft& draft, Frame& frame) {
  const Function& function = frame.function;
  std::vector<u32> first_steps;
  for (Site site = function.begin; site < function.end; ++site) {
    first_steps.push_back(draft.steps.size());
    Decoder(draft, frame, site).run();
  }
  first_steps.push_back(draft.steps.size());
  for (const u32 step : frame.branches) {
    for (u32& target : draft.steps[step].targets) target = first_steps[target - function.begin];
  }
}

Decoder::Decoder(Draft& draft, Frame& frame, Site site)
    : draft_(draft), frame_(frame), site_(site), statement_(draft.module.statements[site]) {}

void Decoder::run() {
  const Opcodes& table = opcodes();
  const bool on_floats = table.floats.contains(statement_.opcode) &&
                         std::ranges::any_of(statement_.modifiers, [](std::string_view name) {
                           return type_named(name).value_or(Type()).is_float();
                         });
  const auto& family = on_floats ? table.floats : table.any;
  const auto found = family.find(statement_.opcode);
  if (found == family.end()) not_emulated("");

  frame_.hoisted_loads.emit_checks(*this);
  if (statement_.guard) decode_guard();
  check_product_sums(*this);
  found->second(*this);
  for (const auto& [to, from, type] : widenings_) copy(to, widen(*this, from, type));

  const std::size_t left = std::countr_one(taken_modifiers_);
  if (left < statement_.modifiers.size()) {
    not_emulated(fmt::format("the modifier .{}", statement_.modifiers[left]));
  }
  if (operands_read_ < operand_count()) malformed("has too many operands");
}

void Decoder::decode_guard() {
  const Operand& guard = *statement_.guard;
  Value value = named_register(guard, types::pred, false);
  const auto is_guard = [&](const Operand& other) {
    return other.kind == Kind::reg && other.index == guard.index;
  };
  if (operand_count() > 0 && std::ranges::any_of(statement_.operands[0].items, is_guard)) {
    // It writes its own guard, and then another result.
    value = logic(*this, Logic::first, value);
  }
  guard_ = value;
  guard_inversion_ = guard.negated ? all_lanes : 0;
}

void Decoder::drop_guard() {
  guard_ = Draft::always;
  guard_inversion_ = 0;
}

void Decoder::malformed(const std::string& what) const {
  refuse(statement_.line, fmt::format("`{}` {}", mnemonic(statement_), what));
}

void Decoder::not_emulated(const std::string& what) const {
  throw Error(fmt::format("PTX line {}: the emulator does not know {}`{}`", statement_.line,
                          what.empty() ? "the instruction " : what + " in ", mnemonic(statement_)));
}

void Decoder::needs(int capability) const {
  if (draft_.module.capability >= capability) return;
  malformed(fmt::format("is an instruction which {} lacks: it needs sm_{}", draft_.module.target,
                        capability));
}

bool Decoder::take(std::string_view name) { return take_any(name) == 0; }

int Decoder::take_any(std::string_view names) {
  for (std::size_t i = 0; i < statement_.modifiers.size(); ++i) {
    if ((taken_modifiers_ >> i & 1) != 0) continue;
    const int position = position_in(names, statement_.modifiers[i]);
    if (position < 0) continue;
    taken_modifiers_ |= u64{1} << i;
    return position;
  }
  return -1;
}

void Decoder::missing_modifier(std::string_view names) const {
  not_emulated(fmt::format("a form without one of ({})", names));
}

int Decoder::take_one(std::string_view names) {
  const int position = take_any(names);
  if (position < 0) missing_modifier(names);
  return position;
}

Type Decoder::take_type(std::string_view names) {
  for (std::size_t i = 0; i < statement_.modifiers.size(); ++i) {
    const std::string_view name = statement_.modifiers[i];
    const std::optional<Type> type =
        (taken_modifiers_ >> i & 1) != 0 ? std::nullopt : type_named(name);
    if (!type) continue;
    if (position_in(names, name) < 0) not_emulated(fmt::format("the type .{}", name));
    taken_modifiers_ |= u64{1} << i;
    return *type;
  }
  missing_modifier(names);
}

bool Decoder::has_type() const {
  for (std::size_t i = 0; i < statement_.modifiers.size(); ++i) {
    if ((taken_modifiers_ >> i & 1) == 0 && type_named(statement_.modifiers[i])) return true;
  }
  return false;
}

StateSpace Decoder::take_state_space() {
  using enum StateSpace;
  // An address itself says which block of a cluster has the shared memory.
  static constexpr StateSpace spaces[] = {generic, global, constant, local, shared,
                                          shared,  shared, param,    param, param};
  return spaces[1 + take_any("global const local shared shared::cta shared::cluster param "
                             "param::entry param::func")];
}

int Decoder::take_vector() { return 1 << (1 + take_any("v2 v4 v8")); }

const Operand& Decoder::operand(int i) {
  if (i >= operand_count()) malformed("has too few operands");
  operands_read_ = std::max(operands_read_, i + 1);
  return statement_.operands[i];
}

std::span<const Operand> Decoder::elements(const Operand& operand, int count) const {
  const std::span<const Operand> items =
      operand.kind == Kind::vector ? std::span(operand.items) : std::span(&operand, 1);
  if (std::ssize(items) != count) malformed(fmt::format("needs a vector of {}", count));
  return items;
}

std::pair<const Operand&, const Operand&> Decoder::pair(const Operand& operand) const {
  static const Operand sink;
  if (operand.kind == Kind::pair) return {operand.items[0], operand.items[1]};
  return {operand, sink};
}

Value Decoder::named_register(const Operand& operand, Type type, bool may_be_wider) const {
  if (operand.kind == Kind::special) {
    malformed(fmt::format("names {}, which is not a declared register", operand.name));
  }
  if (operand.kind != Kind::reg) malformed("has an operand of the wrong kind");
  const int bits = frame_.function.registers[operand.index].total_bits();
  if (bits != type.total_bits() && (!may_be_wider || bits < type.total_bits())) {
    malformed(fmt::format("needs {} bits where it has {}, which holds {}", type.total_bits(),
                          operand.name, bits));
  }
  return frame_.registers[operand.index];
}

Value Decoder::source(const Operand& operand, Type type, bool may_be_wider) {
  const Width width = width_for(type);
  if (operand.negated && type != types::pred) malformed("negates what is not a predicate");
  if (const std::optional<u64> bits = literal_bits(operand, type)) {
    return constant(width, type != types::pred ? *bits : *bits != 0 ? all_lanes : 0);
  }
  if (operand.kind == Kind::vector) return source(elements(operand, 1)[0], type, may_be_wider);
  if (operand.kind == Kind::function) not_emulated("the address of a function");
  if (operand.kind == Kind::variable && type != types::pred) {
    return constant(width, address_of(variable_of(operand)) + operand.value);
  }
  if (operand.value != 0) malformed("has an operand of the wrong kind");
  Value value = operand.kind == Kind::special ? special_register(*this, operand)
                                              : named_register(operand, type, may_be_wider);
  if (value.width == Width::wide && width == Width::word) value = low_word(*this, value);
  if (value.width == Width::word && width == Width::wide) value = widen(*this, value, types::b32);
  if (value.width != width) malformed("mixes a predicate with a number");
  return operand.negated ? logic(*this, Logic::not_first, value) : value;
}

Value Decoder::destination(const Operand& operand, Type type, bool may_be_wider) {
  if (operand.kind == Kind::sink) return temporary(width_for(type));
  if (operand.kind == Kind::vector) return destination(elements(operand, 1)[0], type, may_be_wider);
  if (operand.negated || operand.value != 0) malformed("needs a plain register for its result");
  const Value value = named_register(operand, type, may_be_wider);
  if (value.width == width_for(type)) return value;
  return widenings_.emplace_back(Widening{value, temporary(Width::word), type}).from;
}

void Decoder::assign(const Operand& operand, Type type, Value value, bool may_be_wider) {
  copy(destination(operand, type, may_be_wider), value);
}

u32 Decoder::variable_of(const Operand& operand) const {
  const auto found = frame_.arguments.find(operand.index);
  return found != frame_.arguments.end() ? found->second : operand.index;
}

u64 Decoder::address_of(u32 variable) {
  const Variable& declared = draft_.module.variables[variable];
  if (declared.space == StateSpace::global || declared.space == StateSpace::constant) {
    if (declared.external)
      malformed(fmt::format("uses {}, which another file defines", declared.name));
    return declared.address;
  }
  const auto [entry, is_new] = draft_.addresses.emplace(variable, 0);
  if (is_new) {
    Program& program = draft_.program;
    check_limit(declared.line, program.local_bytes + declared.bytes, limits::local_bytes,
                "bytes of local memory for each thread");
    entry->second = add_local_array(draft_, declared, program.local_bytes, false);
    program.local_bytes += round_up(declared.bytes, 8);
  }
  return entry->second;
}

Value Decoder::constant(Width width, u64 value) {
  if (width != Width::wide) value = static_cast<u32>(value);
  const auto [entry, is_new] = draft_.constants.try_emplace({width, value});
  if (is_new) entry->second = draft_.add_register(width, Role::constant, value);
  return entry->second;
}

Value Decoder::temporary(Width width) { return draft_.add_register(width, Role::temporary); }

Value Decoder::implicit(std::string_view name, Width width, Role role) {
  const auto [entry, is_new] = draft_.implicit.try_emplace(name);
  if (is_new) entry->second = draft_.add_register(width, role);
  return entry->second;
}

Value Decoder::offer(Value value) {
  static constexpr std::string_view names[] = {"offered predicate", "offered word", "offered wide"};
  const Value place = implicit(names[static_cast<int>(value.width)], value.width, Role::offered);
  copy(place, value);
  return place;
}

Draft::Step& Decoder::emit(Handler run, std::span<const Value> results,
                           std::span<const Value> sources, const void* details) {
  check_limit(statement_.line, std::ssize(draft_.steps), limits::instructions,
              "operations in a kernel, with its calls inlined");
  const auto first = static_cast<u32>(draft_.operands.size());
  for (const Value value : results) draft_.operands.push_back(value.id);
  for (const Value value : sources) draft_.operands.push_back(value.id);
  return draft_.steps.emplace_back(Draft::Step{{.run = run,
                                                .details = details,
                                                .guard = guard_.id,
                                                .guard_inversion = guard_inversion_,
                                                .site = site_,
                                                .results = static_cast<u16>(results.size()),
                                                .sources = static_cast<u16>(sources.size())},
                                               first});
}

Value Decoder::compute(Handler run, Width width, std::initializer_list<Value> sources,
                       const void* details) {
  const Value value = temporary(width);
  emit(run, {&value, 1}, sources, details);
  return value;
}

void Decoder::check_widths(std::initializer_list<Value> values,
                           std::span<const Width> widths) const {
  if (!std::ranges::equal(values, widths, {}, &Value::width)) not_emulated("this mix of types");
}

void Decoder::copy(Value to, Value from) {
  check_widths({from}, {&to.width, 1});
  const auto just_computed = [&] {
    if (draft_.registers[from.id].role != Role::temporary) return false;
    const Draft::Step& last = draft_.steps.back();
    return last.instruction.results == 1 && draft_.operands[last.first_operand] == from.id;
  };
  if (!just_computed()) {
    from = from.width == Width::predicate ? logic(*this, Logic::first, from)
           : from.width == Width::word    ? map([](u32 x) { return x; }, from)
                                          : map([](u64 x) { return x; }, from);
  }
  draft_.operands[draft_.steps.back().first_operand] = to.id;
}

}  // namespace warpfold::codegen::emulator::ptx
