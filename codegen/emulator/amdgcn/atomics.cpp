// What each atomic operation leaves in memory.
#include <algorithm>
#include <bit>

#include "codegen/emulator/amdgcn/decoding.h"
#include "codegen/emulator/amdgcn/memory.h"
#include "codegen/emulator/amdgcn/operations.h"
#include "codegen/emulator/floats.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using std::uint64_t;

template <class T, class F>
Atomic atomic(F /*function*/) {
  constexpr int values = std::is_invocable_v<F, T, T> ? 1 : 2;
  const auto compute = [](uint64_t old, uint64_t a, [[maybe_unused]] uint64_t b) -> uint64_t {
    const auto as = [](uint64_t bits) { return std::bit_cast<T>(static_cast<BitsOf<T>>(bits)); };
    if constexpr (values == 1) {
      return std::bit_cast<BitsOf<T>>(static_cast<T>(F{}(as(old), as(a))));
    } else {
      return std::bit_cast<BitsOf<T>>(static_cast<T>(F{}(as(old), as(a), as(b))));
    }
  };
  return {compute, sizeof(T), values};
}

template <class T>
Atomic on_any_type(std::string_view name) {
  if (name == "min" || name == "max") {
    if constexpr (std::is_integral_v<T>) {
      return name == "min" ? atomic<T>([](T old, T x) { return std::min(old, x); })
                           : atomic<T>([](T old, T x) { return std::max(old, x); });
    } else {
      return name == "min" ? atomic<T>([](T old, T x) { return extreme(old, x, false, false); })
                           : atomic<T>([](T old, T x) { return extreme(old, x, true, false); });
    }
  }
  // The LDS took the value to compare with first, until gfx11 renamed the instruction.
  if (name == "cmpst")
    return atomic<T>([](T old, T wanted, T x) { return old == wanted ? x : old; });
  if (name == "cmpswap" || name == "cmpstore") {
    return atomic<T>([](T old, T x, T wanted) { return old == wanted ? x : old; });
  }
  if constexpr (!std::is_integral_v<T> || std::is_unsigned_v<T>) {
    if (name == "add") return atomic<T>([](T old, T x) { return old + x; });
  }
  return {};
}

template <class T>
Atomic on_unsigned(std::string_view name) {
  if (is_among(name, "swap wrxchg storexchg")) return atomic<T>([](T, T x) { return x; });
  if (name == "sub") return atomic<T>([](T old, T x) { return old - x; });
  if (name == "rsub") return atomic<T>([](T old, T x) { return x - old; });
  if (name == "and") return atomic<T>([](T old, T x) { return old & x; });
  if (name == "or") return atomic<T>([](T old, T x) { return old | x; });
  if (name == "xor") return atomic<T>([](T old, T x) { return old ^ x; });
  if (name == "mskor") return atomic<T>([](T old, T mask, T x) { return (old & ~mask) | x; });
  if (name == "inc") return atomic<T>([](T old, T top) { return old >= top ? 0 : old + 1; });
  if (name == "dec") {
    return atomic<T>([](T old, T top) { return old == 0 || old > top ? top : old - 1; });
  }
  if (name == "cond_sub") return atomic<T>([](T old, T x) { return old >= x ? old - x : old; });
  if (name == "csub" || name == "sub_clamp") {
    return atomic<T>([](T old, T x) { return old >= x ? old - x : 0; });
  }
  return on_any_type<T>(name);
}

template <class Format>
Atomic add_pairs() {
  return atomic<Word>([](Word old, Word x) {
    const auto sum = [&](int at) {
      const double a = Format::decode(field(old, at, 16));
      return Format::encode(a + Format::decode(field(x, at, 16))) << at;
    };
    return sum(0) | sum(16);
  });
}

}  // namespace

Atomic atomic_named(std::string_view name) {
  if (name == "pk_add_f16") return add_pairs<Half>();
  if (name == "pk_add_bf16") return add_pairs<BFloat>();
  // Mnemonics end in their type, or before gfx11 may be like "smin" and "fmax_x2".
  bool wide = strip_suffix(name, "_x2");
  char kind = 'u';
  if (name.ends_with("32") || name.ends_with("64")) {
    wide = name.ends_with("64");
    kind = name[name.size() - 3];
    name.remove_suffix(4);
    strip_suffix(name, "_num");
  } else if (is_among(name, "smin smax umin umax fmin fmax fcmpswap")) {
    kind = name[0] == 's' ? 'i' : name[0];
    name.remove_prefix(1);
  }
  if (kind == 'f') return wide ? on_any_type<double>(name) : on_any_type<float>(name);
  if (kind == 'i') return wide ? on_any_type<std::int64_t>(name) : on_any_type<std::int32_t>(name);
  return wide ? on_unsigned<uint64_t>(name) : on_unsigned<Word>(name);
}

}  // namespace warpfold::codegen::emulator::amdgcn
