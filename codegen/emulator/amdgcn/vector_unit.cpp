// Runs a vector operation: fetches its sources, applies modifiers and modes, and writes under EXEC.
#include <algorithm>

#include "codegen/emulator/amdgcn/bits.h"
#include "codegen/emulator/amdgcn/cross_lane.h"
#include "codegen/emulator/amdgcn/operations.h"
#include "codegen/emulator/floats.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using Buffer = std::array<Word, std::size_t{2} * max_lanes>;

constexpr Word sign_bit = 0x80000000;

/// The MODE register.
struct Mode {
  Word bits;

  /// To nearest, keeping subnormals.
  bool is_default() const { return field(bits, 0, 8) == 0xf0; }
  Rounding rounding(Type type) const {
    constexpr std::array modes{Rounding::nearest_even, Rounding::up, Rounding::down,
                               Rounding::toward_zero};
    return modes[field(bits, type == Type::f32 ? 0 : 2, 2)];
  }
  bool flushes(Type type, bool results) const {
    if (type != Type::f32 && type != Type::f16 && type != Type::f64) return false;
    return field(bits, (type == Type::f32 ? 4 : 6) + results, 1) == 0;
  }
  bool clamps_nan_to_zero() const { return field(bits, 8, 1) != 0; }
  bool is_ieee() const { return field(bits, 9, 1) != 0; }
  bool saturates_halves() const { return field(bits, 23, 1) != 0; }
};

template <class Change>
void change_lanes(Word* words, int lanes, const Change& change) {
  for (int lane = 0; lane < lanes; ++lane) words[lane] = change(words[lane]);
}

/// Of values as they are in registers.
void flush_subnormals(Type type, Word* words, int lanes) {
  if (type == Type::f64) {
    for (int lane = 0; lane < lanes; ++lane) {
      set_lane(words, lane, flushed(lane_value<double>(words, lane)));
    }
    return;
  }
  const Word exponent = type == Type::f16 ? Half::infinity : 0x7f800000;
  const Word sign = type == Type::f16 ? Half::sign : sign_bit;
  change_lanes(words, lanes, [=](Word x) { return (x & exponent) == 0 ? x & sign : x; });
}

/// Takes the part of each word that the operand names, widens it, and applies abs and neg.
void prepare(const Operand& source, Mode mode, Word* words, int lanes) {
  const Type type = source.type;
  if (const int bits = source.bits; bits < 32) {
    const int shift = source.shift;
    const bool extends = source.sign_extends || (type == Type::i16 && bits == 16);
    const Word kept = !extends ? field(~Word{0}, 0, bits) : type == Type::u16 ? 0xffff : ~Word{0};
    change_lanes(words, lanes, [=](Word x) { return sign_extended(x >> shift, bits) & kept; });
  }
  if (mode.flushes(type, false)) flush_subnormals(type, words, lanes);
  if (type == Type::f16) {
    change_lanes(words, lanes, [](Word x) { return std::bit_cast<Word>(Half::decode(x)); });
  } else if (type == Type::bf16) {
    change_lanes(words, lanes, [](Word x) { return x << 16; });
  }
  if ((source.clear | source.flip) != 0) {
    change_lanes(source.words == 2 ? words + max_lanes : words, lanes,
                 [keep = ~source.clear, flip = source.flip](Word x) { return (x & keep) ^ flip; });
  }
}

const Word* fetch(Wave& wave, const Operand& source, int lanes, Word* buffer) {
  const Mode mode{wave.mode};
  const bool as_it_is =
      !source.is_modified() && (mode.is_default() || !mode.flushes(source.type, false));
  if (source.is_vector()) {
    const Word* values = wave.lanes_of(source.index);
    if (as_it_is) return values;
    std::copy_n(values, (source.words - 1) * max_lanes + lanes, buffer);
    prepare(source, mode, buffer, lanes);
  } else if (source.type == Type::mask) {
    spread(wave.read(source), buffer, lanes);
  } else {
    set_lane(buffer, 0, wave.read(source));
    if (!as_it_is) prepare(source, mode, buffer, 1);
    for (int at = 0; at < source.words * max_lanes; at += max_lanes) {
      std::fill_n(buffer + at, lanes, Word{buffer[at]});
    }
  }
  return buffer;
}

template <class T>
void scale_and_clamp(const Output& output, Mode mode, Word* words, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    T x = lane_value<T>(words, lane);
    if (output.scale != 1) x = x * output.scale + 0;  // Which also turns -0 into +0.
    if (output.clamps && (mode.clamps_nan_to_zero() || !std::isnan(x))) {
      x = x > 0 ? std::min<T>(x, 1) : 0;
    }
    set_lane(words, lane, x);
  }
}

/// Half::encode to nearest, in a form that vectorises.
Word nearest_half(Word bits) {
  const Word size = bits & ~sign_bit;
  // Adding 0.5 leaves just the bits that a subnormal half has.
  const Word subnormal = std::bit_cast<Word>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000;
  const Word normal = (size - 0x38000000 + 0xfff + field(size, 13, 1)) >> 13;
  const Word half = size > 0x7f800000    ? 0x7e00 | field(size, 13, 10)
                    : size >= 0x47800000 ? Half::infinity
                    : size < 0x38800000  ? subnormal
                                         : normal;
  return half | (bits & sign_bit) >> 16;
}

void narrow_to_half(Mode mode, Word* words, int lanes) {
  const Rounding rounding = mode.rounding(Type::f16);
  if (rounding == Rounding::nearest_even && !mode.saturates_halves()) {
    return change_lanes(words, lanes, nearest_half);
  }
  change_lanes(words, lanes, [&](Word bits) {
    constexpr float largest = 65504;
    const auto x = std::bit_cast<float>(bits);
    const bool saturates = mode.saturates_halves() && std::isfinite(x);
    return Half::encode(saturates ? std::clamp(x, -largest, largest) : x, rounding);
  });
}

/// Turns the operation's values into those of the result's type.
void finish(const Instruction& instruction, Mode mode, Word* words, int lanes) {
  const Type type = instruction.results[0].type;
  if (const Output& output = instruction.output; output.clamps || output.scale != 1) {
    (type == Type::f64 ? scale_and_clamp<double> : scale_and_clamp<float>)(output, mode, words,
                                                                           lanes);
  }
  if (type == Type::f16) narrow_to_half(mode, words, lanes);
  if (type == Type::bf16) {
    change_lanes(words, lanes, [](Word x) { return BFloat::encode(std::bit_cast<float>(x)); });
  }
  if (!mode.is_default() && mode.flushes(type, true)) flush_subnormals(type, words, lanes);
}

/// Moves a value of 8 or 16 bits to its place in the register.
void place(const Instruction& instruction, const Word* old, Word* __restrict words, int lanes) {
  const int bits = instruction.results[0].bits;
  const int shift = instruction.results[0].shift;
  const Word own = field(~Word{0}, 0, bits) << shift;
  const Word kept = instruction.output.rest == Output::Rest::preserved ? ~own : 0;
  const Word taken = instruction.output.rest == Output::Rest::sign_extended ? ~Word{0} : own;
  for (int lane = 0; lane < lanes; ++lane) {
    const Word moved = static_cast<Word>(sign_extended(words[lane], bits)) << shift;
    words[lane] = (moved & taken) | (old[lane] & kept);
  }
}

Suspicion suspicion_of(const Wave& wave, const Instruction& instruction, const Suspicion& first) {
  const auto source = [&](int i) { return wave.suspects.of(instruction.sources[i]); };
  if (!instruction.selects) return first | source(1) | source(2);
  const LaneSet second = wave.read(instruction.sources[2]);
  return first.only(~second) | source(1).only(second);
}

void execute(Wave& wave, const Instruction& instruction) {
  const Mode mode{wave.mode};
  const Operand& result = instruction.results[0];
  // The scalar unit's float instructions come here too.
  const bool uniform = result.is_scalar() && result.type != Type::mask;
  const int lanes = uniform ? 1 : wave.size;
  alignas(64) std::array<Buffer, 4> staged;
  alignas(64) std::array<Word, flags_at + max_lanes> out;
  Sources in{.immediate = instruction.immediate};
  Gathered written{wave.exec()};
  int i = 0;
  if (instruction.routed) {
    staged[0] = {};
    written =
        gather(wave, instruction, instruction.route, instruction.sources[0], staged[0].data());
    prepare(instruction.sources[0], mode, staged[0].data(), lanes);
    in.lanes[i++] = staged[0].data();
  } else if (wave.suspects.any()) {
    written.suspicion = wave.suspects.of(instruction.sources[0]).only(written.lanes);
  }
  for (; i < 4 && instruction.sources[i].present(); ++i) {
    in.lanes[i] = fetch(wave, instruction.sources[i], lanes, staged[i].data());
  }

  const Compute compute = instruction.compute_in_ieee_mode != nullptr && mode.is_ieee()
                              ? instruction.compute_in_ieee_mode
                              : instruction.compute;
  if (mode.is_default()) {
    compute(in, out.data(), lanes);
  } else {
    const auto call = [&](int count) { return compute(in, out.data(), count), 0; };
    rounded(mode.rounding(result.type), call, lanes);
  }
  finish(instruction, mode, out.data(), lanes);

  if (wave.suspects.any() || written.suspicion.lanes != 0) {
    const Suspicion suspicion = suspicion_of(wave, instruction, written.suspicion);
    wave.suspects.assign(result, written.lanes,
                         suspicion.only(written.lanes | written.suspicion.lanes));
  }
  if (result.is_vector()) {
    if (result.bits < 32) place(instruction, wave.lanes_of(result.index), out.data(), lanes);
    wave.write_lanes(result, out.data(), written.lanes);
  } else if (uniform) {
    wave.write(result,
               result.index == scalar::scc ? out[flags_at] & 1 : field(out[0], 0, result.bits));
  }
  for (const Operand& mask : instruction.results) {
    if (mask.type == Type::mask) wave.write(mask, collect(&out[flags_at], lanes) & written.lanes);
  }
}

/// The chip uses the first register in place of one that does not exist.
void execute_indexed(Wave& wave, Instruction instruction, Word operands, Word offset) {
  for (int i = 0; i < 4; ++i) {
    Operand& operand = i < 3 ? instruction.sources[i] : instruction.results[0];
    if (field(operands, i, 1) == 0 || !operand.is_vector()) continue;
    const std::int64_t index = std::int64_t{operand.index} + offset;
    operand.index = index + operand.words <= wave.descriptor.vector_registers ? index : 0;
  }
  execute(wave, instruction);
}

}  // namespace

void compute_vector(Wave& wave, const Instruction& instruction) {
  if (wave.indexed_operands == 0) return execute(wave, instruction);
  execute_indexed(wave, instruction, wave.indexed_operands, field(wave.scalars[scalar::m0], 0, 8));
}

void compute_relative(Wave& wave, const Instruction& instruction) {
  execute_indexed(wave, instruction, instruction.immediate, wave.scalars[scalar::m0]);
}

}  // namespace warpfold::codegen::emulator::amdgcn
