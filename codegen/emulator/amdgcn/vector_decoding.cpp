// Decodes the instructions that operations.h computes, in every encoding. A packed or a dual
// instruction becomes a step for each of its halves.
#include <algorithm>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/operations.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using Kind = Operand::Kind;

bool is_float(Type type) {
  return type == Type::f16 || type == Type::bf16 || type == Type::f32 || type == Type::f64;
}

const Operation* find(std::string_view prefix, std::string_view rest) {
  return Operations::find(std::string(prefix).append(rest));
}

/// The parts of a signature.
struct Signature {
  explicit Signature(std::string_view types)
      : results(types.substr(0, types.find_first_of("=+"))),
        sources(types.substr(results.size() + 1)),
        accumulates(types[results.size()] == '+') {}

  std::string_view results;
  std::string_view sources;
  bool accumulates;
};

Instruction step_of(const Decoding& d, const Operation& operation) {
  Instruction instruction = d.step(compute_vector);
  instruction.compute = operation.compute;
  instruction.compute_in_ieee_mode = operation.in_ieee_mode;
  instruction.immediate = operation.immediate;
  return instruction;
}

Instruction move(const Decoding& d, const Operand& to, const Operand& from) {
  Instruction instruction = step_of(d, *find("v_mov_b32", ""));
  instruction.results[0] = to;
  instruction.sources[0] = from;
  return instruction;
}

/// Emits two steps that read their sources before either writes.
void emit_together(Decoding& d, const Instruction& first, Instruction second) {
  const Operand& result = first.results[0];
  const auto spare = static_cast<std::uint16_t>(d.kernel.descriptor.vector_registers);
  bool saved = false;
  for (Operand& source : second.sources) {
    const bool other_half = source.bits == 16 && result.bits == 16 && source.shift != result.shift;
    if (!source.is_vector() || !result.is_vector() || source.index != result.index || other_half) {
      continue;
    }
    source.index = spare;
    if (std::exchange(saved, true)) continue;
    d.emit(move(d, {.kind = Kind::vector, .index = spare},
                {.kind = Kind::vector, .index = result.index}));
  }
  d.emit(first);
  d.emit(second);
}

void select_upper_half(const Decoding& d, Operand& operand) {
  if (operand.bits != 16) d.refuse("op_sel on this operand");
  operand.shift = 16;
}

void decode_clamp(Decoding& d, const Operation& operation, Instruction& to) {
  const Type type = to.results[0].type;
  if (is_float(type)) {
    if (const auto factor = d.number("mul")) to.output.scale = static_cast<float>(*factor);
    if (d.flag("div")) to.output.scale = 0.5;
    to.output.clamps = d.flag("clamp");
  } else if (operation.saturating != nullptr && d.flag("clamp")) {
    to.compute = operation.saturating;
  }
}

/// SDWA names a byte or a half of each operand.
void decode_parts(Decoding& d, Instruction& to) {
  const auto select = [&](std::string_view key, Operand& operand) {
    const std::string_view part = d.modifier(key).value_or("DWORD");
    if (part == "DWORD") return;
    operand.bits = part.starts_with("BYTE") ? 8 : 16;
    operand.shift = static_cast<std::uint8_t>((part.back() - '0') * operand.bits);
  };
  select("src0_sel", to.sources[0]);
  select("src1_sel", to.sources[1]);
  const bool whole = d.text.find("dst_sel:DWORD") != std::string_view::npos;
  select("dst_sel", to.results[0]);
  const auto rest = d.modifier("dst_unused");
  to.output.rest = whole || rest == "UNUSED_PAD" ? Output::Rest::zeroed
                   : rest == "UNUSED_SEXT"       ? Output::Rest::sign_extended
                                                 : Output::Rest::preserved;
}

void decode_halves(Decoding& d, Instruction& to) {
  // On gfx9 the instructions that are older than op_sel clear the upper half of their register.
  const bool old = d.has_suffix || d.name.find("legacy") != std::string_view::npos;
  if (d.chip.generation == 9 && old && d.name != "v_mac_f16") to.output.rest = Output::Rest::zeroed;
  int length = 0;
  const Word upper = d.list("op_sel", 1, &length).value_or(0);
  // The result comes last, unless the instruction is of the packed kind.
  const bool has_result = !d.name.starts_with("v_dot") || to.results[0].bits == 16;
  for (int i = 0; i < length; ++i) {
    if (field(upper, i, 1) == 0) continue;
    Operand& operand = i == length - 1 && has_result ? to.results[0] : to.sources[i];
    if (d.name.starts_with("v_align") && i == 2) operand.bits = 16;
    select_upper_half(d, operand);
  }
}

/// The sources of a dot product are pairs, or say by `neg_lo` whether they are signed.
void decode_dot(Decoding& d, Instruction& to) {
  if (d.name.find("_iu") != std::string_view::npos) {
    to.immediate = d.list("neg_lo").value_or(0);
    return;
  }
  if (!is_float(to.results[0].type)) return;
  const Word low = d.list("neg_lo").value_or(0);
  const Word high = d.list("neg_hi").value_or(0);
  if (field(high, 2, 1) != field(low, 2, 1)) d.refuse("neg_hi on the addend");
  for (int i = 0; i < 2; ++i) {
    if (to.sources[i].is_modified()) d.refuse("a modifier on a pair");
    to.sources[i].flip = field(low, i, 1) << 15 | field(high, i, 1) << 31;
  }
  to.sources[2].flip ^= field(low, 2, 1) << 31;
}

/// Reads the operands from `at` on.
void decode_sources(Decoding& d, const Signature& signature, std::size_t at, Instruction& to) {
  for (std::size_t i = 0; i < signature.sources.size(); ++i) {
    const Type type{signature.sources[i]};
    if (signature.accumulates && i + 1 == signature.sources.size()) {
      to.sources[i] = to.results[0];
    } else if (type == Type::mask && at == d.operand_count()) {
      to.sources[i] = d.mask_register(scalar::vcc);
    } else {
      to.sources[i] = d.source(at++, type);
    }
  }
  d.expect_operands(at);
}

std::optional<Instruction> decode_plain(Decoding& d) {
  std::string_view name = d.name;
  const bool sets_exec = strip_prefix(name, "v_cmpx_");
  const bool sets_scc = name.starts_with("s_cmp_");
  const bool upper_source = name == "s_cvt_hi_f32_f16";
  if (upper_source) name = "s_cvt_f32_f16";
  // The scalar unit's float instructions are named after the vector unit's.
  const bool uniform = strip_prefix(name, "v_s_") || strip_prefix(name, "s_");
  if (!uniform && !strip_prefix(name, "v_dual_") && !strip_prefix(name, "v_") && !sets_exec)
    return {};
  const Operation* operation = find(sets_exec ? "v_cmp_" : "v_", name);
  if (operation == nullptr) return {};

  const Signature signature(operation->types);
  Instruction to = step_of(d, *operation);
  std::size_t at = 0;
  if (sets_scc) {
    to.results[0] = {.kind = Kind::scalar, .index = scalar::scc};
  } else if (sets_exec && d.chip.generation >= 10) {
    to.results[0] = d.mask_register(scalar::exec);
  } else {
    for (; at < signature.results.size(); ++at) {
      to.results[at] = d.result(at, Type{signature.results[at]});
    }
    if (sets_exec) to.results[1] = d.mask_register(scalar::exec);
  }
  if (to.results[0].is_vector() == (uniform || signature.results == "m")) d.refuse("this form");
  decode_sources(d, signature, at, to);
  if (upper_source) select_upper_half(d, to.sources[0]);
  if (name.starts_with("movrel")) to.run = compute_relative;
  // It takes bits, but its literal is that of a double.
  if (name.ends_with("class_f64")) to.sources[0].value = d.any(at, Type::f64).value;
  if (name.starts_with("dot")) decode_dot(d, to);
  if (name.starts_with("bitop3")) to.immediate = d.number("bitop3").value_or(0);
  to.selects = name.starts_with("cndmask");
  decode_clamp(d, *operation, to);
  decode_halves(d, to);
  if (d.text.find("src0_sel") != std::string_view::npos) {
    decode_parts(d, to);
  }
  if (signature.accumulates) to.sources[signature.sources.size() - 1] = to.results[0];
  if (!uniform) decode_dpp(d, to);
  return to;
}

/// The lower or upper element of a packed operand.
Operand element(Operand pair, Type type, bool upper, bool negated) {
  if (is_narrow(type)) {
    pair.bits = 16;
    pair.shift = upper ? 16 : 0;
  } else if (pair.kind == Kind::constant) {
    pair.value >>= upper ? 32 : 0;
  } else {
    pair.index += upper;
  }
  pair.type = type;
  pair.words = 1;
  pair.flip = !negated ? 0 : is_float(type) ? 0x80000000 : 0x8000;
  return pair;
}

Operand packed_operand(const Decoding& d, std::size_t i, Type type) {
  if (is_narrow(type)) return d.source(i, type == Type::f16 ? Type::two_f16 : Type::b32);
  const Operand operand = d.any(i);
  return operand.kind == Kind::constant ? operand : d.source(i, Type::b64);
}

bool decode_packed(Decoding& d, std::string_view name) {
  const Operation* operation = find("v_", name);
  if (operation == nullptr) return false;
  const Signature signature(operation->types);
  const bool moves = name == "mov_b32";  // It takes one element from each of two sources.
  d.expect_operands(1 + signature.sources.size() + moves - signature.accumulates);
  const std::array<Word, 2> upper{d.list("op_sel").value_or(0), d.list("op_sel_hi").value_or(7)};
  const std::array<Word, 2> negated{d.list("neg_lo").value_or(0), d.list("neg_hi").value_or(0)};
  const Type type{signature.results[0]};
  const Operand result = packed_operand(d, 0, type);
  if (!result.is_vector()) d.refuse("this form");
  Instruction both = step_of(d, *operation);
  both.results[0].type = type;
  decode_clamp(d, *operation, both);
  std::array halves{both, both};
  for (int half = 0; half < 2; ++half) {
    Instruction& to = halves[half];
    to.results[0] = element(result, type, half == 1, false);
    for (int i = 0; i < std::ssize(signature.sources); ++i) {
      const Type from{signature.sources[i]};
      const int which = moves ? half : i;
      to.sources[i] = signature.accumulates && i == 2
                          ? to.results[0]
                          : element(packed_operand(d, 1 + which, from), from,
                                    field(upper[moves ? 0 : half], which, 1) != 0,
                                    field(negated[half], which, 1) != 0);
    }
  }
  emit_together(d, halves[0], halves[1]);
  return true;
}

/// A multiply-add in f32, each of whose operands may be a half.
bool decode_mixed(Decoding& d) {
  std::string_view name = d.name;
  const bool fused = strip_prefix(name, "v_fma_mix");
  if (!(fused || strip_prefix(name, "v_mad_mix")) || !is_among(name, "_f32 lo_f16 hi_f16")) {
    return false;
  }
  const Operation& operation = *find(fused ? "v_fma" : "v_mad", "_f32");
  Instruction to = step_of(d, operation);
  to.results[0] = d.result(0, name == "_f32" ? Type::f32 : Type::f16);
  if (name == "hi_f16") select_upper_half(d, to.results[0]);
  const Word upper = d.list("op_sel").value_or(0);
  const Word narrow = d.list("op_sel_hi").value_or(0);
  for (int i = 0; i < 3; ++i) {
    const bool half = field(narrow, i, 1) != 0;
    to.sources[i] = d.source(1 + i, half ? Type::f16 : Type::f32);
    if (half && field(upper, i, 1) != 0) select_upper_half(d, to.sources[i]);
  }
  decode_clamp(d, operation, to);
  decode_dpp(d, to);
  d.emit(to);
  return true;
}

}  // namespace

void Operations::add(std::string_view names, const Operation& operation) {
  for (const std::string_view name : split(names, ' ')) table_.emplace(name, operation);
}

const Operation* Operations::find(const std::string& name) {
  static const Operations all = [] {
    Operations table;
    add_integer_operations(table);
    add_float_operations(table);
    add_conversions(table);
    add_comparisons(table);
    return table;
  }();
  const auto found = all.table_.find(name);
  return found == all.table_.end() ? nullptr : &found->second;
}

bool decode_vector(Decoding& d) {
  if (std::string_view name = d.name; strip_prefix(name, "v_pk_")) return decode_packed(d, name);
  if (decode_mixed(d)) return true;
  if (d.name == "v_swap_b32" || d.name == "v_swap_b16") {
    const Operand a = d.vector(0, 1);
    const Operand b = d.vector(1, 1);
    emit_together(d, move(d, a, b), move(d, b, a));
    return true;
  }
  const std::optional<Instruction> first = decode_plain(d);
  if (!first) return false;
  const std::size_t joint = d.text.find(" :: ");
  if (joint == std::string_view::npos) {
    d.emit(*first);
    return true;
  }
  d.parse(d.text.substr(joint + 4));
  const std::optional<Instruction> second = decode_plain(d);
  if (second) emit_together(d, *first, *second);
  return second.has_value();
}

}  // namespace warpfold::codegen::emulator::amdgcn
