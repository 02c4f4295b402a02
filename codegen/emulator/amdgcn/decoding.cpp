#include "codegen/emulator/amdgcn/decoding.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "codegen/emulator/floats.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using Kind = Operand::Kind;
constexpr auto npos = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool unwrap(std::string_view& token, std::string_view open, std::string_view close) {
  return strip_prefix(token, open) && strip_suffix(token, close);
}

std::optional<Operand> named_register(std::string_view token) {
  const bool high = strip_suffix(token, "_hi");
  const bool half = high || strip_suffix(token, "_lo");
  const auto named = [&](int index, bool pair) {
    return Operand{.kind = Kind::scalar,
                   .words = static_cast<std::uint8_t>(pair && !half ? 2 : 1),
                   .index = static_cast<std::uint16_t>(index + high)};
  };
  if (token == "vcc") return named(scalar::vcc, true);
  if (token == "exec") return named(scalar::exec, true);
  if (token == "flat_scratch") return named(scalar::flat_scratch, true);
  if (token == "m0") return named(scalar::m0, false);
  if (token == "src_scc") return named(scalar::scc, false);
  return std::nullopt;
}

std::uint64_t float_bits(double value, Type type) {
  if (type == Type::f16 || type == Type::two_f16 || type == Type::u16) return Half::encode(value);
  if (type == Type::bf16 || type == Type::two_bf16) {
    return BFloat::encode(value, Rounding::toward_zero);
  }
  if (!is_wide(type)) return std::bit_cast<Word>(static_cast<float>(value));
  // The chip's 1 / (2 pi) is not the nearest one.
  return value > 0 && value < 0.5 ? 0x3fc45f306dc9c882 : std::bit_cast<std::uint64_t>(value);
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(parts.back().size() + 1, text.size()));
  }
  return parts;
}

bool is_among(std::string_view name, std::string_view names) {
  for (std::size_t at = names.find(name); at != npos; at = names.find(name, at + 1)) {
    const std::size_t end = at + name.size();
    if ((at == 0 || names[at - 1] == ' ') && (end == names.size() || names[end] == ' '))
      return true;
  }
  return false;
}

Decoding::Decoding(const Chip& chip, const Kernel& kernel, Site site, Word end, Word word,
                   std::string_view text, std::vector<Instruction>& steps)
    : chip(chip), kernel(kernel), end(end), word(word), text(text), site_(site), steps_(steps) {
  parse(text.substr(0, text.find(" :: ")));
}

void Decoding::parse(std::string_view part) {
  name = part.substr(0, part.find(' '));
  part.remove_prefix(name.size());
  has_suffix = false;
  for (const std::string_view suffix : {"_dpp", "_sdwa", "_e32", "_e64"}) {
    has_suffix |= strip_suffix(name, suffix);
  }
  operands_.clear();
  // Commas separate the operands, and spaces the modifiers that follow them.
  for (bool is_operand = true; strip_prefix(part, " ");) {
    std::size_t length = 0;
    for (int depth = 0; length < part.size() && (part[length] != ' ' || depth > 0); ++length) {
      depth += (part[length] == '(') - (part[length] == ')');
    }
    std::string_view token = part.substr(0, length);
    part.remove_prefix(length);
    if (token.empty()) continue;
    const bool more = strip_suffix(token, ",");
    (is_operand ? operands_ : modifiers_).push_back(token);
    is_operand = more;
  }
}

void Decoding::expect_operands(std::size_t count) const {
  if (operands_.size() != count) refuse("this form");
}

std::int64_t Decoding::integer(std::string_view digits) const {
  std::string_view rest = digits;
  const bool negative = strip_prefix(rest, "-");
  const int base = strip_prefix(rest, "0x") ? 16 : 10;
  std::uint64_t value = 0;
  const auto [stop, error] = std::from_chars(rest.begin(), rest.end(), value, base);
  if (error != std::errc() || stop != rest.end()) refuse(fmt::format("the operand {}", digits));
  return static_cast<std::int64_t>(negative ? -value : value);
}

Operand Decoding::constant(std::string_view token, Type type) const {
  Operand operand{.kind = Kind::constant};
  if (token == "null") return operand;
  if (token == "src_shared_base" || token == "src_private_base") {
    const Word aperture = token == "src_shared_base" ? shared_aperture : private_aperture;
    operand.value = std::uint64_t{aperture} << 32;
    return operand;
  }
  const bool literal = unwrap(token, "lit(", ")") || token.starts_with("0x");
  if (double value = 0; token.find('.') != npos &&
                        std::from_chars(token.begin(), token.end(), value).ptr == token.end()) {
    operand.value = float_bits(value, type);
    return operand;
  }
  operand.value = integer(token);
  if (literal && operand.value >> 32 == 0) {
    // A literal has 32 bits, which are the upper ones of a double.
    if (type == Type::f64) operand.value <<= 32;
    if (type == Type::i64) operand.value = static_cast<std::int32_t>(operand.value);
  }
  return operand;
}

/// Such as v3, v3.h, s[4:7], a0 and ttmp9.
std::optional<Operand> Decoding::numbered_register(std::string_view token) const {
  const std::size_t digits = token.find_first_of("[0123456789");
  const std::string_view file = token.substr(0, digits);
  if (digits == npos || (file != "v" && file != "s" && file != "a" && file != "ttmp")) return {};
  token.remove_prefix(digits);
  Operand operand{.kind = file == "v" || file == "a" ? Kind::vector : Kind::scalar};
  if (strip_suffix(token, ".h")) operand.shift = 16;
  if (operand.shift != 0 || strip_suffix(token, ".l")) operand.bits = 16;
  const bool range = unwrap(token, "[", "]");
  std::int64_t first = integer(token.substr(0, token.find(':')));
  const std::int64_t count = range ? integer(token.substr(token.find(':') + 1)) - first + 1 : 1;
  if (file == "ttmp") first += scalar::ttmp;
  if (file == "a") first += kernel.descriptor.first_accumulator;
  const int limit = operand.is_vector() ? kernel.descriptor.vector_registers : scalar::m0;
  if (first + count > limit) reject("uses more registers than its kernel asks for");
  operand.index = static_cast<std::uint16_t>(first);
  operand.words = static_cast<std::uint8_t>(count);
  return operand;
}

Operand Decoding::any(std::size_t i, Type type) const {
  if (i >= operands_.size()) refuse("this form");
  std::string_view token = operands_[i];
  if (token == "off") return {};
  const bool negated = unwrap(token, "neg(", ")") ||
                       (token.size() > 1 && !is_digit(token[1]) && strip_prefix(token, "-"));
  const bool absolute = unwrap(token, "|", "|");
  const bool sign_extends = unwrap(token, "sext(", ")");
  std::optional<Operand> found = numbered_register(token);
  if (!found) found = named_register(token);
  Operand operand = found ? *found : constant(token, type);
  operand.type = type;
  operand.sign_extends = sign_extends;
  if (is_narrow(type)) operand.bits = 16;
  const Word sign = type == Type::u16 || type == Type::i16 ? 0x8000 : 0x80000000;
  operand.clear = absolute ? sign : 0;
  operand.flip = negated ? sign : 0;
  return operand;
}

Operand Decoding::source(std::size_t i, Type type) const {
  Operand operand = any(i, type);
  const int words = type == Type::mask ? wave_size() / 32 : is_wide(type) ? 2 : 1;
  if (operand.kind == Kind::constant) operand.words = static_cast<std::uint8_t>(words);
  if (!operand.present() || operand.words != words || (type == Type::mask && operand.is_vector())) {
    refuse(fmt::format("the operand {}", operands_[i]));
  }
  return operand;
}

Operand Decoding::result(std::size_t i, Type type) const {
  Operand operand = source(i, type);
  if (operands_[i] == "null") {
    operand.kind = Kind::scalar;
    operand.index = scalar::discarded;
  }
  if (operand.kind == Kind::constant) reject("writes to a constant");
  return operand;
}

Operand Decoding::vector(std::size_t i, int words) const {
  const Operand operand = any(i);
  if (!operand.is_vector() || operand.words != words) {
    refuse(fmt::format("the operand {}", operands_[i]));
  }
  return operand;
}

Operand Decoding::mask_register(int index) const {
  return {.kind = Kind::scalar,
          .type = Type::mask,
          .words = static_cast<std::uint8_t>(wave_size() / 32),
          .index = static_cast<std::uint16_t>(index)};
}

std::optional<std::string_view> Decoding::modifier(std::string_view key) {
  for (auto at = modifiers_.begin(); at != modifiers_.end(); ++at) {
    std::string_view rest = *at;
    if (!strip_prefix(rest, key) || !(rest.empty() || strip_prefix(rest, ":"))) continue;
    modifiers_.erase(at);
    return rest;
  }
  return std::nullopt;
}

std::optional<std::int64_t> Decoding::number(std::string_view key) {
  const auto value = modifier(key);
  return value ? std::optional(integer(*value)) : std::nullopt;
}

std::optional<Word> Decoding::list(std::string_view key, int bits, int* length) {
  const auto value = modifier(key);
  if (!value) return std::nullopt;
  Word packed = 0;
  int count = 0;
  for (const char c : *value) {
    if (is_digit(c)) packed |= static_cast<Word>(c - '0') << (bits * count++);
  }
  if (length != nullptr) *length = count;
  return packed;
}

void Decoding::expect_no_more_modifiers() const {
  if (!modifiers_.empty()) refuse(fmt::format("the modifier {}", modifiers_.front()));
}

void Decoding::refuse(std::string_view what) const {
  throw Error(fmt::format("the emulator does not know {}, in `{}` at {:#x} of kernel {} for {}",
                          what, text, site_, kernel.entry.name, chip.name));
}

void Decoding::reject(std::string_view why) const {
  damaged(fmt::format("`{}` at {:#x} of kernel {} {}", text, site_, kernel.entry.name, why));
}

}  // namespace warpfold::codegen::emulator::amdgcn
