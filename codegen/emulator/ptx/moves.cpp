// mov, and the operations that change a value's width or pick between two values.
#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

void run_logic(Executor& warp, const Instruction& instruction) {
  const auto table = static_cast<Mask>(instruction.detail<Logic>());
  const Mask a = warp.predicate(instruction.source(0));
  const Mask b = warp.predicate(instruction.source(1));
  const auto where = [&](int row) { return -(table >> row & 1); };
  warp.write_predicate(instruction.result(), (~a & ~b & where(0)) | (~a & b & where(1)) |
                                                 (a & ~b & where(2)) | (a & b & where(3)));
}

/// Joins any number of parts that is a power of two.
Value pack_all(Decoder& d, std::span<const Operand> parts, int bits) {
  if (parts.size() == 1) return d.source(parts[0], {Type::Kind::untyped, bits});
  const std::size_t half = parts.size() / 2;
  const Value low = pack_all(d, parts.first(half), bits / 2);
  return pack(d, low, pack_all(d, parts.subspan(half), bits / 2), bits / 2);
}

void decode_mov(Decoder& d) {
  int count = d.take_vector();
  Type type = d.take_type("pred b16 b32 b64 b128 u16 u32 u64 s16 s32 s64 f32 f64");
  const Operand& to = d.operand(0);
  const Operand& from = d.operand(1);
  if (type.total_bits() == 128) {
    count = 2;
    type = types::b64;
  }
  const auto parts_of = [&](const Operand& vector) {
    const auto parts = static_cast<int>(vector.items.size());
    if ((parts != 2 && parts != 4) || type.bits < 8 * parts)
      d.malformed("cannot split its type so");
    return parts;
  };
  std::vector<Value> values;
  if (count > 1) {
    // Through temporaries, as the two vectors may share registers.
    for (const Operand& item : d.elements(from, count)) {
      d.copy(values.emplace_back(d.temporary(width_for(type))), d.source(item, type));
    }
  } else if (to.items.size() > 1) {
    const Value packed = d.source(from, type);
    count = parts_of(to);
    type = {Type::Kind::untyped, type.bits / count};
    for (int i = 0; i < count; ++i) values.push_back(extract(d, packed, type.bits, i));
  } else if (from.kind == Operand::Kind::vector && from.items.size() > 1) {
    values.push_back(pack_all(d, d.elements(from, parts_of(from)), type.bits));
  } else {
    values.push_back(d.source(from, type));
  }
  for (int i = count; i-- > 0;) d.assign(d.elements(to, count)[i], type, values[i]);
}

}  // namespace

Value extend(Decoder& d, Value value, Type type) {
  if (type.total_bits() >= 32) return value;
  const u32 mask = (1U << type.total_bits()) - 1;
  const u32 sign = type.is_signed() ? mask / 2 + 1 : 0;
  return d.map([](u32 x, u32 kept, u32 top) { return ((x & kept) ^ top) - top; }, value,
               d.word(mask), d.word(sign));
}

Value widen(Decoder& d, Value value, Type type) {
  if (value.width == Width::wide) return value;
  value = extend(d, value, type);
  return type.is_signed() ? d.map([](s32 x) { return s64{x}; }, value)
                          : d.map([](u32 x) { return u64{x}; }, value);
}

Value low_word(Decoder& d, Value wide) {
  return d.map([](u64 x) { return static_cast<u32>(x); }, wide);
}

Value extract(Decoder& d, Value packed, int bits, int i) {
  int shift = bits * i;
  if (packed.width == Width::wide) {
    packed = shift < 32 ? low_word(d, packed)
                        : d.map([](u64 x) { return static_cast<u32>(x >> 32); }, packed);
    shift %= 32;
  }
  if (shift >= 16) packed = d.map([](u32 x) { return x >> 16; }, packed);
  return shift % 16 != 0 ? d.map([](u32 x) { return x >> 8; }, packed) : packed;
}

Value pack(Decoder& d, Value low, Value high, int bits) {
  if (bits == 8) return d.map([](u32 a, u32 b) { return (a & 0xff) | b << 8; }, low, high);
  if (bits == 16) return d.map([](u32 a, u32 b) { return (a & 0xffff) | b << 16; }, low, high);
  return d.map([](u32 a, u32 b) { return a | u64{b} << 32; }, low, high);
}

Value select(Decoder& d, Value condition, Value if_true, Value if_false) {
  if (if_true.width == Width::wide) {
    return d.map([](bool c, u64 a, u64 b) { return b ^ ((a ^ b) & -u64{c}); }, condition, if_true,
                 if_false);
  }
  return d.map([](bool c, u32 a, u32 b) { return b ^ ((a ^ b) & -u32{c}); }, condition, if_true,
               if_false);
}

Value logic(Decoder& d, Logic function, Value a, Value b) {
  return d.compute(run_logic, Width::predicate, {a, b}, d.keep(function));
}

void add_moves(Opcodes& table) { table.any["mov"] = decode_mov; }

}  // namespace warpfold::codegen::emulator::ptx
