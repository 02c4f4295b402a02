// Float arithmetic. An approximate instruction gives the nearest value, and a product and a sum are
// never fused, although the assembler may fuse those that have no rounding modifier.
#include "codegen/emulator/ptx/reals.h"

#include <cfenv>

namespace warpfold::codegen::emulator::ptx {
namespace {

using types::f32;
using types::f64;

constexpr std::string_view all_floats = "f16 f16x2 bf16 bf16x2 f32 f32x2 f64";
constexpr std::string_view unpaired_or_halves = "f16 f16x2 bf16 bf16x2 f32 f64";

bool is_bfloat(Type type) { return type.kind == Type::Kind::bfloat; }

/// The modifiers that most instructions have.
struct Form {
  Type type;
  Type source_type;  ///< Of all sources but the last. It differs in such as `add.f32.f16`.
  bool ftz = false;
  bool sat = false;
  bool relu = false;
};

Form take_form(Decoder& d, std::string_view type_names, int bfloat_capability = 90) {
  const Type type = d.take_type(type_names);
  if (is_bfloat(type)) d.needs(bfloat_capability);
  if (type.bits == 32 && type.count == 2) d.needs(100);
  return {type, type, type != f64 && d.take("ftz")};
}

using Reals = std::span<const Value>;

/// Assigns `compute` of the first `count` sources, for each element of the type.
void elementwise(Decoder& d, const Form& form, int count,
                 const std::function<Value(Reals)>& compute) {
  const Type element = form.type.element();
  Value results[2];
  for (int i = 0; i < form.type.count; ++i) {
    Value sources[3];
    for (int k = 0; k < count; ++k) {
      const Type type = k + 1 < count ? form.source_type : form.type;
      sources[k] = real_of(d, d.source(k + 1, type), type, i, form.ftz);
    }
    Value value = compute({sources, sources + count});
    if (form.sat) value = saturate(d, value);
    if (form.relu) value = rectify(d, value);
    value = bits_of(d, value, element);
    results[i] = form.ftz ? flush(d, value, element) : value;
  }
  d.result(form.type,
           form.type.count == 1 ? results[0] : pack(d, results[0], results[1], element.bits));
}

template <class T>
struct Fused {
  T operator()(T a, T b, T c) const { return canonical(std::fma(a, b, c)); }
};

#ifdef __x86_64__
/// The baseline of x86-64 has no such instruction, so it would call the C library for each lane.
template <class T>
[[gnu::target("avx2,fma"), gnu::flatten]] void fused_natively(Executor& warp,
                                                              const Instruction& instruction) {
  Lanewise<Fused<T>>::template run<true>(warp, instruction);
}
#endif

template <class T>
Value fused(Decoder& d, Reals x) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return d.compute(fused_natively<T>, width_of<T>, {x[0], x[1], x[2]});
  }
#endif
  return d.map_slowly(Fused<T>(), x[0], x[1], x[2]);
}

/// For halves. An inexact sum is made odd, so that rounding it again gives what rounding once
/// would.
double fused_to_odd(double a, double b, double c) {
  const double product = a * b;
  const double sum = product + c;
  const double from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  if (!std::isfinite(sum) || error == 0 || std::bit_cast<u64>(sum) % 2 != 0) return sum;
  return std::nextafter(sum, error > 0 ? INFINITY : -INFINITY);
}

/// `.ftz` flushes `a * b + c` if it is below the least normal number when rounded to all 24 bits,
/// even where the host, rounding it as a subnormal, has come up to that number.
Value flush_product(Decoder& d, Value rounded, Value a, Value b, Value c) {
  return d.map(
      [](float result, float x, float y, float z) {
        const auto doubled = static_cast<float>(2 * (double{x} * y + z));
        return std::abs(doubled) < 0x1p-125F ? std::copysign(0.0F, result) : result;
      },
      rounded, a, b, c);
}

void decode_arithmetic(Decoder& d) {
  const std::string_view opcode = d.statement().opcode;
  const bool is_fma = opcode == "fma" || opcode == "mad";
  Form form = take_form(d, all_floats, is_fma ? 80 : 90);
  const bool is_half = form.type.bits == 16;
  if (form.type == f32 && opcode != "mul" && d.has_type()) {
    d.needs(100);
    form.source_type = d.take_type("f16 bf16");
  }
  form.sat = form.type != f64 && d.take("sat");
  form.relu = is_fma && is_half && d.take("relu");
  if (form.relu) d.needs(80);
  if (is_half) d.take("rn");
  const Rounding mode =
      (is_half ? std::nullopt : take_rounding(d)).value_or(Rounding::nearest_even);

  elementwise(d, form, is_fma ? 3 : 2, [&](Reals x) {
    if (is_fma && is_half) {
      return d.map_slowly([](float a, float b, float c) { return fused_to_odd(a, b, c); }, x[0],
                          x[1], x[2]);
    }
    return with_rounding(d, mode, [&] {
      const Value value = by_precision(x[0], [&]<class T>(T) {
        if (is_fma) return fused<T>(d, x);
        if (opcode == "add") return d.map([](T a, T b) { return canonical(a + b); }, x[0], x[1]);
        if (opcode == "sub") return d.map([](T a, T b) { return canonical(a - b); }, x[0], x[1]);
        return d.map([](T a, T b) { return canonical(a * b); }, x[0], x[1]);
      });
      if (!form.ftz || is_half || (!is_fma && opcode != "mul")) return value;
      return flush_product(d, value, x[0], x[1], is_fma ? x[2] : d.word(0));
    });
  });
}

Value quotient(Decoder& d, Rounding mode, Value a, Value b) {
  return with_rounding(d, mode, [&] {
    return by_precision(
        a, [&]<class T>(T) { return d.map([](T x, T y) { return canonical(x / y); }, a, b); });
  });
}

Rounding required_rounding(Decoder& d) { return static_cast<Rounding>(d.take_one("rn rz rm rp")); }

void decode_div(Decoder& d) {
  const Form form = take_form(d, "f32 f64");
  const int approximation = form.type == f32 ? d.take_any("approx full") : -1;
  const Rounding mode = approximation >= 0 ? Rounding::nearest_even : required_rounding(d);
  elementwise(d, form, 2, [&](Reals x) {
    if (approximation != 0) return quotient(d, mode, x[0], x[1]);
    // It multiplies by the reciprocal, which for a huge divisor is flushed to zero.
    return d.map_slowly(
        [](float a, float b) {
          return canonical(std::abs(b) > 0x1p126F ? a * std::copysign(0.0F, b) : a / b);
        },
        x[0], x[1]);
  });
}

/// The coarse f64 forms ignore the lower word of their operand, and clear that of their result.
double upper_word(double x) {
  const u64 bits = std::isnan(x) ? 0x7fffffff00000000 : std::bit_cast<u64>(flushed(x));
  return std::bit_cast<double>(bits >> 32 << 32);
}

void decode_rcp(Decoder& d) {
  const Form form = take_form(d, "f32 f64");
  const bool approximate = d.take("approx");
  if (approximate && form.type == f64) {
    d.take_one("ftz");
    return d.result(f64, d.map_slowly([](double x) { return upper_word(1 / upper_word(x)); },
                                      d.source(1, f64)));
  }
  const Rounding mode = approximate ? Rounding::nearest_even : required_rounding(d);
  const u64 one = form.type == f64 ? std::bit_cast<u64>(1.0) : std::bit_cast<u32>(1.0F);
  elementwise(d, form, 1,
              [&](Reals x) { return quotient(d, mode, d.constant(x[0].width, one), x[0]); });
}

void decode_sqrt(Decoder& d) {
  const Form form = take_form(d, "f32 f64");
  const Rounding mode =
      form.type == f32 && d.take("approx") ? Rounding::nearest_even : required_rounding(d);
  elementwise(d, form, 1, [&](Reals x) {
    return with_rounding(d, mode, [&] {
      return by_precision(x[0], [&]<class T>(T) {
        return d.map_slowly([](T a) { return canonical(std::sqrt(a)); }, x[0]);
      });
    });
  });
}

void decode_rsqrt(Decoder& d) {
  const Form form = take_form(d, "f32 f64");
  d.take_one("approx");
  const bool coarse = form.type == f64 && d.take("ftz");
  elementwise(d, form, 1, [&](Reals x) {
    if (coarse)
      return d.map_slowly([](double a) { return upper_word(1 / std::sqrt(upper_word(a))); }, x[0]);
    return by_precision(x[0], [&]<class T>(T) {
      return d.map_slowly([](T a) { return canonical(static_cast<T>(1 / std::sqrt(double{a}))); },
                          x[0]);
    });
  });
}

void decode_transcendental(Decoder& d) {
  const std::string_view opcode = d.statement().opcode;
  const Form form =
      take_form(d, opcode == "ex2" || opcode == "tanh" ? "f16 f16x2 bf16 bf16x2 f32" : "f32");
  d.take_one("approx");
  if (opcode == "tanh" || form.type.bits == 16) d.needs(75);
  elementwise(d, form, 1, [&](Reals x) {
    if (opcode == "ex2") return d.map_slowly([](float a) { return canonical(std::exp2(a)); }, x[0]);
    if (opcode == "lg2") return d.map_slowly([](float a) { return canonical(std::log2(a)); }, x[0]);
    if (opcode == "sin") return d.map_slowly([](float a) { return canonical(std::sin(a)); }, x[0]);
    if (opcode == "cos") return d.map_slowly([](float a) { return canonical(std::cos(a)); }, x[0]);
    return d.map_slowly([](float a) { return canonical(std::tanh(a)); }, x[0]);
  });
}

Value magnitude(Decoder& d, Value real) {
  return by_precision(
      real, [&]<class T>(T) { return d.map([](T x) { return canonical(std::abs(x)); }, real); });
}

void decode_neg_or_abs(Decoder& d) {
  elementwise(d, take_form(d, unpaired_or_halves, 80), 1, [&](Reals x) {
    if (d.statement().opcode == "abs") return magnitude(d, x[0]);
    return by_precision(x[0],
                        [&]<class T>(T) { return d.map([](T a) { return canonical(-a); }, x[0]); });
  });
}

/// As `extreme`, with no branch, so that it vectorises.
template <bool greatest>
float extreme_number(float a, float b) {
  const u32 if_a_wins = std::bit_cast<u32>((greatest ? a > b : a < b) ? a : b);
  const u32 if_b_wins = std::bit_cast<u32>((greatest ? b > a : b < a) ? b : a);
  // The two differ only for a NaN, or for zeros of opposite signs.
  const auto ordered =
      std::bit_cast<float>(greatest ? if_a_wins & if_b_wins : if_a_wins | if_b_wins);
  return canonical(std::isnan(a) ? b : std::isnan(b) ? a : ordered);
}

Value extreme_of(Decoder& d, Value a, Value b, bool greatest, bool nan) {
  if (a.width == Width::wide) {
    return d.map_slowly(
        [](double x, double y, u32 most) { return extreme(x, y, most != 0, false); }, a, b,
        d.word(greatest));
  }
  const Value number =
      greatest ? d.map([](float x, float y) { return extreme_number<true>(x, y); }, a, b)
               : d.map([](float x, float y) { return extreme_number<false>(x, y); }, a, b);
  if (!nan) return number;
  return d.map([](float x, float y, u32 z) { return std::isunordered(x, y) ? 0x7fffffffU : z; }, a,
               b, number);
}

void decode_min_or_max(Decoder& d) {
  const Form form = take_form(d, unpaired_or_halves, 80);
  const bool nan = form.type != f64 && d.take("NaN");
  const bool xor_sign = form.type != f64 && d.take("xorsign");
  const int count = form.type == f32 && !xor_sign && d.operand_count() == 4 ? 3 : 2;
  const bool absolute = xor_sign ? d.take_one("abs") == 0 : count == 3 && d.take("abs");
  d.needs(count == 3 ? 100 : xor_sign ? 86 : nan || form.type.bits == 16 ? 80 : 0);
  elementwise(d, form, count, [&](Reals x) {
    const auto source = [&](int i) { return absolute ? magnitude(d, x[i]) : x[i]; };
    Value value = source(0);
    for (int i = 1; i < count; ++i) {
      value = extreme_of(d, value, source(i), d.statement().opcode == "max", nan);
    }
    if (!xor_sign) return value;
    return d.map_slowly(
        [](float z, u32 a, u32 b) { return canonical((a ^ b) >> 31 != 0 ? -z : z); }, value, x[0],
        x[1]);
  });
}

void decode_copysign(Decoder& d) {
  const Type type = d.take_type("f32 f64");
  const Value sign = d.source(1, type);
  d.result(type, by_precision(sign, [&]<class T>(T) {
             return d.map([](T from, T x) { return std::copysign(x, from); }, sign,
                          d.source(2, type));
           }));
}

void decode_testp(Decoder& d) {
  // The classes that each test accepts, from bit 0: NaN, infinite, subnormal, and normal or zero.
  static constexpr u32 classes[] = {0b1100, 0b0010, 0b1110, 0b0001, 0b1000, 0b0100};
  const u32 accepted = classes[d.take_one("finite infinite number notanumber normal subnormal")];
  const Value value = d.source(1, d.take_type("f32 f64"));
  d.result(types::pred, by_precision(value, [&]<class T>(T) {
             return d.map_slowly(
                 [](T x, u32 wanted) {
                   const int bit = std::isnan(x)                        ? 0
                                   : std::isinf(x)                      ? 1
                                   : std::fpclassify(x) == FP_SUBNORMAL ? 2
                                                                        : 3;
                   return (wanted >> bit & 1) != 0;
                 },
                 value, d.word(accepted));
           }));
}

void set_host_rounding(Executor& /*warp*/, const Instruction& instruction) {
  std::fesetround(instruction.detail<int>());
}

}  // namespace

std::optional<Rounding> take_rounding(Decoder& d) {
  const int mode = d.take_any("rn rz rm rp");
  return mode < 0 ? std::nullopt : std::optional(static_cast<Rounding>(mode));
}

// No branch or wait lies between the two changes of mode, so the warp cannot stop between them.
Value with_rounding(Decoder& d, Rounding mode, const std::function<Value()>& emit) {
  if (mode == Rounding::nearest_even) return emit();
  static constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  d.emit(set_host_rounding, {}, {}, &modes[static_cast<int>(mode)]);
  const Value value = emit();
  d.emit(set_host_rounding, {}, {}, &modes[0]);
  return value;
}

Value flush(Decoder& d, Value bits, Type element) {
  const u32 sign = 1U << (element.bits - 1);
  const u32 exponent = element == f32       ? 0x7f800000
                       : is_bfloat(element) ? BFloat::infinity
                                            : Half::infinity;
  return d.map([](u32 x, u32 field, u32 kept) { return (x & field) == 0 ? x & kept : x; }, bits,
               d.word(exponent), d.word(sign));
}

Value saturate(Decoder& d, Value real) {
  return by_precision(real, [&]<class T>(T) {
    return d.map([](T x) { return x > 0 ? std::min(x, T{1}) : 0; }, real);
  });
}

Value rectify(Decoder& d, Value real) {
  return by_precision(real,
                      [&]<class T>(T) { return d.map([](T x) { return x <= 0 ? 0 : x; }, real); });
}

void add_float_arithmetic(Opcodes& table) {
  for (const char* name : {"add", "sub", "mul", "fma", "mad"})
    table.floats[name] = decode_arithmetic;
  for (const char* name : {"ex2", "lg2", "sin", "cos", "tanh"})
    table.any[name] = decode_transcendental;
  table.floats["neg"] = table.floats["abs"] = decode_neg_or_abs;
  table.floats["min"] = table.floats["max"] = decode_min_or_max;
  table.floats["div"] = decode_div;
  table.any.insert({{"rcp", decode_rcp},
                    {"sqrt", decode_sqrt},
                    {"rsqrt", decode_rsqrt},
                    {"copysign", decode_copysign},
                    {"testp", decode_testp}});
}

}  // namespace warpfold::codegen::emulator::ptx
