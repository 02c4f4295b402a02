// Decodes the instructions that reach memory.
#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/memory.h"
#include "codegen/emulator/amdgcn/wait_counters.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

/// What a mnemonic such as ds_read2st64_b32 or global_load_d16_hi_i8 says after its first word.
struct Form {
  enum class Action : std::uint8_t { load, store, atomic };

  Action action = Action::load;
  int bytes = 0;
  bool is_signed = false;
  bool half = false;  ///< It moves half of a register.
  bool upper = false;
  bool to_lds = false;
  int transposed_bits = 0;
  int pair_stride = 0;  ///< For two addresses, how many elements one unit of their offsets is.
  Atomic atomic;

  int words() const { return (bytes + 3) / 4; }
};

/// Zero if the word names no size.
int bytes_in(std::string_view word) {
  if (is_among(word, "byte ubyte sbyte b8 u8 i8")) return 1;
  if (is_among(word, "short ushort sshort b16 u16 i16")) return 2;
  for (const int words : {1, 2, 3, 4, 8, 16}) {
    if (word == "b" + std::to_string(32 * words) ||
        word == (words == 1 ? "dword" : "dwordx" + std::to_string(words))) {
      return 4 * words;
    }
  }
  return 0;
}

std::optional<Form> atomic_form(std::string name) {
  if (const std::size_t at = name.find("_rtn"); at != std::string::npos) name.erase(at, 4);
  const Atomic atomic = atomic_named(name);
  if (atomic.compute == nullptr) return std::nullopt;
  return Form{.action = Form::Action::atomic, .bytes = atomic.bytes, .atomic = atomic};
}

std::optional<Form> form_of(std::string_view name) {
  Form form;
  if (strip_prefix(name, "store") || strip_prefix(name, "write")) {
    form.action = Form::Action::store;
    if (name.starts_with("xchg")) return atomic_form("store" + std::string(name));
  } else if (!strip_prefix(name, "load") && !strip_prefix(name, "read")) {
    strip_prefix(name, "atomic_");
    return atomic_form(std::string(name));
  }
  if (strip_suffix(name, "_tr_b16")) form.transposed_bits = 16;
  if (strip_suffix(name, "_tr_b8")) form.transposed_bits = 8;
  form.to_lds = strip_prefix(name, "_lds");
  for (const std::string_view word : split(name, '_')) {
    if (word == "2" || word == "2addr") {
      form.pair_stride = 1;
    } else if (word == "2st64" || word == "stride64") {
      form.pair_stride = 64;
    } else if (word == "d16" || word == "hi") {
      form.half = true;
      form.upper = word == "hi";
    } else if (!word.empty()) {
      form.bytes = bytes_in(word);
      form.is_signed = is_among(word, "sbyte sshort i8 i16");
      if (form.bytes == 0) return std::nullopt;
    }
  }
  return form.bytes == 0 ? std::nullopt : std::optional(form);
}

Operand data_operand(const Decoding& d, std::size_t i, const Form& form, int values = 1) {
  Operand operand = d.vector(i, form.words() * values);
  if (form.half || (form.action == Form::Action::store && form.bytes < 4)) {
    operand.bits = 16;
    operand.shift = form.upper ? 16 : 0;
  }
  return operand;
}

/// Reads the modifiers that steer the caches. Returns whether they ask for an atomic's old value.
bool decode_policy(Decoding& d, const Form& form, Instruction& to) {
  const bool first = d.flag("glc") || d.flag("sc0");
  const bool second = d.flag("sc1") || d.flag("scope") || d.flag("scc");
  const bool third = d.flag("dlc");
  const bool streams = d.flag("slc");
  d.flag("nt");
  const std::string_view hint = d.modifier("th").value_or("");
  // Volatile and atomic accesses bypass a cache. With slc, the same bits only say not to keep data.
  to.transfer.strong = second || ((first || third) && !streams);
  const bool swaps = d.name.find("swap") != std::string_view::npos;
  d.polls = swaps || (to.transfer.strong && form.action == Form::Action::load);
  return first || hint.find("RETURN") != std::string_view::npos;
}

void decode_lds_destination(const Decoding& d, const Form& form, Instruction& to) {
  if (form.action != Form::Action::load || (form.bytes != 4 && form.bytes != 16) ||
      d.chip.cdna == 0 || to.run == access_scratch) {
    d.refuse("this access to the LDS");
  }
  to.transfer.to_lds = true;
}

void decode_shared(Decoding& d, const Form& form, Instruction& to) {
  const bool paired = form.pair_stride != 0;
  std::size_t at = 0;
  if (form.action == Form::Action::load || d.name.find("_rtn") != std::string_view::npos) {
    to.results[0] = data_operand(d, at++, form, paired ? 2 : 1);
  }
  to.sources[vector_address] = d.vector(at++, 1);
  if (form.action != Form::Action::load) {
    to.sources[first_data] = data_operand(d, at++, form);
    if (paired || form.atomic.values == 2) to.sources[extra_source] = data_operand(d, at++, form);
  }
  d.expect_operands(at);
  const int unit = paired ? form.pair_stride * form.bytes : 1;
  to.transfer.paired = paired;
  to.transfer.offset = static_cast<int>(d.number(paired ? "offset0" : "offset").value_or(0)) * unit;
  to.transfer.second_offset = static_cast<int>(d.number("offset1").value_or(0)) * unit;
}

/// Flat, global and scratch instructions.
void decode_addressed(Decoding& d, const Form& form, Instruction& to) {
  const bool returns = decode_policy(d, form, to) && form.action == Form::Action::atomic;
  std::size_t at = 0;
  if (form.to_lds) {
    decode_lds_destination(d, form, to);
  } else if (form.action == Form::Action::load || returns) {
    to.results[0] = data_operand(d, at++, form);
  }
  const std::size_t address = at++;
  if (form.action != Form::Action::load) {
    to.sources[first_data] = data_operand(d, at++, form, form.atomic.values);
  }
  const Type base = to.run == access_scratch ? Type::b32 : Type::b64;
  if (to.run != access_flat && d.any(at++).is_scalar()) {
    to.sources[scalar_address] = d.source(at - 1, base);
  }
  d.expect_operands(at);
  if (to.run != access_scratch || d.any(address).present()) {
    const bool whole = base == Type::b64 && !to.sources[scalar_address].present();
    to.sources[vector_address] = d.vector(address, whole ? 2 : 1);
  }
  to.transfer.offset = static_cast<std::int32_t>(d.number("offset").value_or(0));
}

void decode_buffer(Decoding& d, const Form& form, Instruction& to) {
  const bool returns = decode_policy(d, form, to) && form.action == Form::Action::atomic;
  std::size_t at = 0;
  if (d.flag("lds")) {
    decode_lds_destination(d, form, to);
  } else {
    const Operand data = data_operand(d, at++, form, form.atomic.values);
    if (form.action != Form::Action::load) to.sources[first_data] = data;
    if (form.action == Form::Action::load || returns) {
      to.results[0] = data;
      to.results[0].words = static_cast<std::uint8_t>(form.words());
    }
  }
  d.expect_operands(at + 3);
  Transfer& transfer = to.transfer;
  transfer.has_index = d.flag("idxen");
  transfer.has_offset = d.flag("offen");
  transfer.offset = static_cast<std::int32_t>(d.number("offset").value_or(0));
  if (const int words = transfer.has_index + transfer.has_offset; words > 0) {
    to.sources[vector_address] = d.vector(at, words);
  }
  const Operand buffer = d.any(at + 1);
  if (!buffer.is_scalar() || buffer.words != 4) d.reject("names no buffer");
  to.sources[scalar_address] = buffer;
  to.sources[extra_source] = d.source(at + 2, Type::b32);
}

void decode_scalar_load(Decoding& d, const Form& form, Instruction& to) {
  d.expect_operands(3);
  decode_policy(d, form, to);
  to.results[0] = d.any(0);
  if (!to.results[0].is_scalar() || to.results[0].words != form.words()) d.refuse("this form");
  to.sources[scalar_address] = d.source(1, Type::b64);
  to.sources[extra_source] = d.source(2, Type::b32);
  to.transfer.offset = static_cast<std::int32_t>(d.number("offset").value_or(0));
}

bool decode_cache(Decoding& d) {
  if (!is_among(d.name,
                "buffer_wbinvl1 buffer_wbinvl1_vol buffer_wbl2 buffer_invl2 buffer_inv "
                "buffer_gl0_inv buffer_gl1_inv global_inv global_wb global_wbinv")) {
    return false;
  }
  Instruction instruction = d.step(maintain_cache);
  instruction.immediate =
      d.name.starts_with("global_wb") ? WaitCounters::stores : WaitCounters::loads;
  d.ignore_modifiers();
  d.emit(instruction);
  return true;
}

}  // namespace

bool decode_memory(Decoding& d) {
  struct Family {
    std::string_view prefix;
    Instruction::Handler run;
    void (*decode)(Decoding&, const Form&, Instruction&);
  };
  static constexpr std::array<Family, 6> families{{{"ds_", access_shared, decode_shared},
                                                   {"global_", access_global, decode_addressed},
                                                   {"scratch_", access_scratch, decode_addressed},
                                                   {"flat_", access_flat, decode_addressed},
                                                   {"buffer_", access_buffer, decode_buffer},
                                                   {"s_", load_scalars, decode_scalar_load}}};
  for (const Family& family : families) {
    std::string_view name = d.name;
    if (!strip_prefix(name, family.prefix)) continue;
    if (family.run == load_scalars && !name.starts_with("load")) return false;
    const std::optional<Form> form = form_of(name);
    if (!form) return decode_cache(d);
    Instruction instruction = d.step(family.run);
    instruction.loads = true;
    instruction.transfer.bytes = static_cast<std::uint8_t>(form->bytes);
    instruction.transfer.sign_extends = form->is_signed;
    instruction.transfer.transposed_bits = static_cast<std::uint8_t>(form->transposed_bits);
    instruction.atomic_compute = form->atomic.compute;
    instruction.transfer.compares = name.find("cmp") != std::string_view::npos;
    family.decode(d, *form, instruction);
    d.emit(instruction);
    return true;
  }
  return false;
}

}  // namespace warpfold::codegen::emulator::amdgcn
