// Branches, calls, exits and traps.
#include <fmt/core.h>

#include <algorithm>

#include "codegen/emulator/ptx/memory.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using Kind = Operand::Kind;

/// Makes `step`, the last one, go to these statements of the function.
void set_targets(Decoder& d, Draft::Step& step, std::vector<u32> statements) {
  step.targets = std::move(statements);
  step.falls_through = d.statement().guard.has_value();
  d.frame().branches.push_back(d.draft().steps.size() - 1);
}

u32 statement_at(Decoder& d, const Operand& label) {
  if (label.kind != Kind::label) d.malformed("needs a label");
  return label.index;
}

void decode_bra(Decoder& d) {
  d.take("uni");
  set_targets(d, d.emit(Executor::jump, {}, {}), {statement_at(d, d.operand(0))});
}

void run_indexed_branch(Executor& warp, const Instruction& instruction) {
  const View<u32> indices = warp.read<u32>(instruction.source(0));
  for (Mask rest = warp.lanes(); rest != 0;) {
    const int first = std::countr_zero(rest);
    if (indices[first] >= instruction.detail<std::size_t>()) {
      warp.block().abandon(
          Fault::Kind::runaway, instruction.site, warp.thread(first),
          fmt::format("branches by the index {}, which is past its table", indices[first]));
    }
    const Mask lanes = rest & lanes_holding(indices, indices[first]);
    warp.branch(instruction, instruction.target(indices[first]), lanes);
    rest &= ~lanes;
  }
}

void decode_brx(Decoder& d) {
  d.take_one("idx");
  d.take("uni");
  const Value index = d.source(0, types::b32);
  if (d.operand(1).kind != Kind::table) d.malformed("needs a table of labels");
  std::vector<u32> targets;
  for (const Operand& label : d.frame().function.branch_tables[d.operand(1).index]) {
    targets.push_back(statement_at(d, label));
  }
  d.draft().count_parts(std::ssize(targets));
  Draft::Step& step = d.emit(run_indexed_branch, {}, {&index, 1}, d.keep(targets.size()));
  set_targets(d, step, std::move(targets));
}

void decode_exit(Decoder& d) {
  d.emit(Executor::exit, {}, {}).falls_through = d.statement().guard.has_value();
}

void decode_ret(Decoder& d) {
  d.take("uni");
  if (!d.frame().caller) return decode_exit(d);
  set_targets(d, d.emit(Executor::jump, {}, {}), {d.frame().function.end});
}

void decode_trap(Decoder& d) {
  const auto run = [](Executor& warp, const Instruction& instruction) {
    warp.block().abandon(Fault::Kind::runaway, instruction.site,
                         warp.thread(std::countr_zero(warp.lanes())),
                         "reaches code that must never run");
  };
  d.emit(run, {}, {}).falls_through = d.statement().guard.has_value();
}

/// The text that a variable of the file starts with, from a generic address within it.
std::string string_at(const Module& module, u64 address) {
  for (const Variable& variable : module.variables) {
    const u64 offset = address - window_of(variable.space) - variable.address;
    if (offset >= variable.initial.size()) continue;
    const std::string_view rest(reinterpret_cast<const char*>(&variable.initial[offset]),
                                std::min<u64>(variable.initial.size() - offset, 1000));
    return std::string(rest.substr(0, rest.find('\0')));
  }
  return "?";
}

/// Its sources are the addresses of three parameters: the condition's text, the file and the line.
void fail_assertion(Executor& warp, const Instruction& instruction) {
  const int lane = std::countr_zero(warp.lanes());
  const auto parameter = [&](int i, int bytes) {
    const Addressing addressing{.space = StateSpace::param, .bytes = bytes};
    Payload data;
    load(warp, instruction.site, addressing,
         {warp, addressing, instruction.source(i), lane_bit[lane]}, data.data());
    u64 value = 0;
    std::memcpy(&value, &data[lane * bytes], bytes);
    return value;
  };
  const auto& module = instruction.detail<Module>();
  warp.block().abandon(
      Fault::Kind::runaway, instruction.site, warp.thread(lane),
      fmt::format("fails the assertion `{}` at {}:{}", string_at(module, parameter(0, 8)),
                  string_at(module, parameter(1, 8)), parameter(2, 4)));
}

void inline_call(Decoder& d, const Function& callee, std::span<const Operand> results,
                 std::span<const Operand> arguments) {
  int depth = 0;
  for (const Frame* frame = &d.frame(); frame; frame = frame->caller, ++depth) {
    if (&frame->function == &callee) d.not_emulated(fmt::format("recursion, of {},", callee.name));
  }
  check_limit(d.statement().line, depth, limits::nesting, "nested calls");
  if (callee.is_kernel || results.size() != callee.results.size() ||
      arguments.size() != callee.parameters.size()) {
    d.malformed(fmt::format("does not match the declaration of {}", callee.name));
  }
  Draft& draft = d.draft();
  const std::size_t skip = draft.steps.size();
  if (d.statement().guard) {
    d.invert_guard();
    d.emit(Executor::jump, {}, {});
    d.drop_guard();
  }

  Frame frame = make_frame(draft, callee, &d.frame());
  const auto bind = [&](const Operand& formal, const Operand& actual) {
    if (actual.kind != Kind::variable) d.not_emulated("a register that is passed as a `.param`");
    frame.arguments[formal.index] = d.variable_of(actual);
  };
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Operand& formal = callee.parameters[i];
    if (formal.kind == Kind::reg) {
      d.copy(frame.registers[formal.index], d.source(arguments[i], callee.registers[formal.index]));
    } else {
      bind(formal, arguments[i]);
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (callee.results[i].kind != Kind::reg) bind(callee.results[i], results[i]);
  }
  decode_function(draft, frame);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Operand& formal = callee.results[i];
    if (formal.kind == Kind::reg)
      d.assign(results[i], callee.registers[formal.index], frame.registers[formal.index]);
  }
  if (d.statement().guard) draft.steps[skip].targets = {static_cast<u32>(draft.steps.size())};
}

void decode_call(Decoder& d) {
  d.take("uni");
  int next = 0;
  const auto list = [&]() -> std::span<const Operand> {
    if (next == d.operand_count() || d.operand(next).kind != Kind::list) return {};
    return d.operand(next++).items;
  };
  const std::span<const Operand> results = list();
  const Operand& name = d.operand(next++);
  const std::span<const Operand> arguments = list();
  if (name.kind != Kind::function) d.not_emulated("a call through a pointer");
  const Module& module = d.draft().module;
  const Function& callee = module.functions[name.index];
  if (callee.defined) return inline_call(d, callee, results, arguments);
  if (callee.name != "__assertfail" || arguments.size() != 5) {
    d.not_emulated(fmt::format("the function {}, which this file does not define,", callee.name));
  }
  const Value sources[] = {d.source(arguments[0], types::b64), d.source(arguments[1], types::b64),
                           d.source(arguments[2], types::b64)};
  d.emit(fail_assertion, {}, sources, &module);
}

}  // namespace

void add_control(Opcodes& table) {
  table.any.insert({{"bra", decode_bra},
                    {"brx", decode_brx},
                    {"call", decode_call},
                    {"ret", decode_ret},
                    {"exit", decode_exit},
                    {"trap", decode_trap},
                    {"brkpt", decode_trap}});
  // No time is modelled.
  table.any["nanosleep"] = [](Decoder& d) { d.source(0, d.take_type("u32")); };
  // Each kernel finishes before the next starts.
  table.any["griddepcontrol"] = [](Decoder& d) {
    d.needs(90);
    d.take_one("launch_dependents wait");
  };
}

}  // namespace warpfold::codegen::emulator::ptx
