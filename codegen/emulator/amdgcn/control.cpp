// Branches, calls, barriers, the MODE register, and instructions that only tune the chip.
#include <fmt/format.h>

#include <algorithm>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using State = Wave::State;

void nothing(Wave& /*wave*/, const Instruction& /*instruction*/) {}

void go_to(Wave& wave, const Instruction& from, const Instruction* target) {
  wave.next = target;
  if (target->site <= from.site && wave.block.iterate(from.site, wave.index, wave.served())) {
    wave.state = State::paused;
  }
}

/// `immediate` says whether it is taken when the source is not zero, or when it is.
void branch(Wave& wave, const Instruction& instruction) {
  if ((wave.read(instruction.sources[0]) != 0) == (instruction.immediate != 0)) {
    go_to(wave, instruction, instruction.target);
  }
}

/// `immediate` is the address of the next instruction.
void jump(Wave& wave, const Instruction& instruction) {
  const std::uint64_t address = wave.read(instruction.sources[0]) - load_address;
  const CodeObject& object = wave.program.object;
  if (address - object.code_address >= object.code.size()) {
    wave.abandon(instruction, "jumps to an address where there is no code");
  }
  if (instruction.results[0].present()) {
    wave.write(instruction.results[0], load_address + instruction.immediate);
  }
  go_to(wave, instruction, wave.program.at(static_cast<Word>(address)));
}

void get_pc(Wave& wave, const Instruction& instruction) {
  wave.write(instruction.results[0], load_address + instruction.immediate);
}

void end(Wave& wave, const Instruction& /*instruction*/) {
  wave.state = State::ended;
  wave.block.exit(wave.index, wave.threads);
}

void trap(Wave& wave, const Instruction& instruction) {
  wave.abandon(instruction, "reaches code that must never run");
}

void signal_barrier(Wave& wave, const Instruction& instruction) {
  if (wave.ticket) wave.abandon(instruction, "signals a barrier twice without waiting for it");
  Completed completed = wave.completed();
  // Warpfold's barriers promise to order shared memory alone, whatever a chip happens to do.
  if (wave.launch.strict) completed.global = 0;
  wave.ticket = wave.block.arrive({.site = instruction.site,
                                   .warp = wave.index,
                                   .lanes = wave.served(),
                                   .whole_warp = true,
                                   .completed = completed});
}

void await_barrier(Wave& wave, const Instruction& instruction) {
  // A block of one wave has no barrier to wait for.
  if (!wave.ticket && wave.launch.threads() > wave.size) {
    wave.block.abandon(Fault::Kind::divergent_barrier, instruction.site, wave.thread(0),
                       "waits for a barrier that its wave has not signalled");
  }
  wave.state = State::at_barrier;
}

// Hardware registers. `immediate` is the operand that names some bits of one.
constexpr Word mode_register = 1;
constexpr Word apertures_register = 15;
constexpr Word hardware_bits(Word id, int first, int count) {
  return id | first << 6 | (count - 1) << 11;
}
int first_bit(Word operand) { return static_cast<int>(field(operand, 6, 5)); }
int bit_count(Word operand) { return static_cast<int>(field(operand, 11, 5)) + 1; }

void get_register(Wave& wave, const Instruction& instruction) {
  const Word bits = instruction.immediate;
  const Word value =
      field(bits, 0, 6) == mode_register ? wave.mode : shared_aperture | private_aperture >> 16;
  wave.write(instruction.results[0], field(value, first_bit(bits), bit_count(bits)));
}

void set_mode(Wave& wave, const Instruction& instruction) {
  const int first = first_bit(instruction.immediate);
  const Word mask = field(~Word{0}, 0, bit_count(instruction.immediate)) << first;
  const auto value = static_cast<Word>(wave.read(instruction.sources[0]) << first);
  wave.mode = (wave.mode & ~mask) | (value & mask);
}

/// `immediate` says which operands of vector instructions are now offset by the source.
void index_registers(Wave& wave, const Instruction& instruction) {
  wave.indexed_operands = instruction.immediate;
  if (!instruction.sources[0].present()) return;
  Word& m0 = wave.scalars[scalar::m0];
  m0 = (m0 & 0xffff0f00) | instruction.immediate << 12 |
       field(wave.read(instruction.sources[0]), 0, 8);
}

Word relative_target(const Decoding& d) {
  return d.end + static_cast<Word>(static_cast<std::int16_t>(d.word) * 4);
}

bool decode_branch(Decoding& d, Instruction& to) {
  std::string_view test = d.name;
  if (!strip_prefix(test, "s_cbranch_")) {
    if (test != "s_branch") return false;
    d.falls_through = false;
  } else if (test == "scc0" || test == "scc1") {
    to.sources[0] = {.kind = Operand::Kind::scalar, .index = scalar::scc};
  } else if (is_among(test, "vccz vccnz execz execnz")) {
    to.sources[0] = d.mask_register(test.starts_with("vcc") ? scalar::vcc : scalar::exec);
  } else {
    return false;
  }
  to.run = branch;
  to.immediate = test.ends_with("1") || test.ends_with("nz");
  d.branch_target = relative_target(d);
  return true;
}

bool decode_call(Decoding& d, Instruction& to) {
  if (!is_among(d.name, "s_getpc_b64 s_setpc_b64 s_swappc_b64 s_call_b64")) return false;
  to.run = d.name == "s_getpc_b64" ? get_pc : jump;
  to.immediate = d.end;
  d.falls_through = d.name != "s_setpc_b64";
  if (d.falls_through) to.results[0] = d.result(0, Type::b64);
  if (d.name == "s_call_b64") {
    to.sources[0] = {.kind = Operand::Kind::constant, .value = load_address + relative_target(d)};
  } else if (to.run == jump) {
    to.sources[0] = d.source(d.falls_through ? 1 : 0, Type::b64);
  }
  return true;
}

bool decode_barrier(Decoding& d, Instruction& to) {
  if (d.name == "s_barrier") {
    d.emit(d.step(signal_barrier));
  } else if (d.name != "s_barrier_signal" && d.name != "s_barrier_wait") {
    return false;
  } else if (field(d.any(0).value, 0, 16) != 0xffff) {
    d.refuse("any barrier but the whole block's");
  }
  to.run = d.name == "s_barrier_signal" ? signal_barrier : await_barrier;
  return true;
}

bool decode_state(Decoding& d, Instruction& to) {
  const Word id = field(d.word, 0, 6);
  if (d.name == "s_round_mode" || d.name == "s_denorm_mode") {
    to.run = set_mode;
    to.immediate = hardware_bits(mode_register, d.name == "s_round_mode" ? 0 : 4, 4);
    to.sources[0] = d.source(0, Type::b32);
  } else if (d.name == "s_setreg_b32" || d.name == "s_setreg_imm32_b32") {
    // A kernel for gfx10 says where its scratch memory is, which we know.
    const bool places_scratch = d.chip.generation == 10 && (id == 20 || id == 21);
    if (id != mode_register && !places_scratch) d.refuse("this hardware register");
    to.run = places_scratch ? nothing : set_mode;
    to.immediate = field(d.word, 0, 16);
    to.sources[0] = d.source(1, Type::b32);
  } else if (d.name == "s_getreg_b32") {
    if (id != mode_register && (id != apertures_register || d.chip.generation >= 12)) {
      d.refuse("this hardware register");
    }
    to.run = get_register;
    to.immediate = field(d.word, 0, 16);
    to.results[0] = d.result(0, Type::b32);
  } else if (d.name == "s_set_gpr_idx_on") {
    to.run = index_registers;
    to.immediate = field(d.word, 8, 4);
    to.sources[0] = d.source(0, Type::b32);
  } else if (d.name == "s_set_gpr_idx_off") {
    to.run = index_registers;
  } else {
    return false;
  }
  return true;
}

bool decode_plain(Decoding& d, Instruction& to) {
  constexpr std::string_view hints =
      "s_nop v_nop s_delay_alu s_clause s_sleep s_wakeup s_setprio s_inst_prefetch "
      "s_set_inst_prefetch_distance s_icache_inv s_dcache_inv s_gl1_inv s_version";
  if (is_among(d.name, hints) || d.text == "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)") {
    d.ignore_modifiers();
    to.run = nothing;
    return true;
  }
  if (!is_among(d.name, "s_endpgm s_trap s_code_end")) return false;
  to.run = d.name == "s_endpgm" ? end : trap;
  d.falls_through = false;
  return true;
}

}  // namespace

bool decode_control(Decoding& d) {
  Instruction instruction = d.step(nullptr);
  for (const auto decode :
       {decode_plain, decode_branch, decode_barrier, decode_call, decode_state}) {
    if (!decode(d, instruction)) continue;
    d.emit(instruction);
    return true;
  }
  return false;
}

}  // namespace warpfold::codegen::emulator::amdgcn
