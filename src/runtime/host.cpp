#include "runtime/host.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace warpfold::runtime {

#ifdef __x86_64__
namespace {

// For the features that __builtin_cpu_supports does not know in every compiler.
bool has_all(unsigned leaf, unsigned bits) {
  unsigned unused = 0;
  unsigned ecx = 0;
  return __get_cpuid(leaf, &unused, &unused, &ecx, &unused) != 0 && (ecx & bits) == bits;
}

std::string_view x86_level() {
  constexpr unsigned extended = 0x80000001;
  __builtin_cpu_init();
  if (!has_all(1, bit_CMPXCHG16B | bit_POPCNT | bit_SSE4_2 | bit_SSSE3) ||
      !has_all(extended, bit_LAHF_LM)) {
    return "x86-64";
  }
  if (!has_all(1, bit_F16C | bit_FMA | bit_MOVBE) || !has_all(extended, bit_LZCNT) ||
      !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi") ||
      !__builtin_cpu_supports("bmi2")) {
    return "x86-64-v2";
  }
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  return wide ? "x86-64-v4" : "x86-64-v3";
}

}  // namespace

std::string_view host_arch() {
  static const std::string_view level = x86_level();
  return level;
}
#elif defined(__aarch64__)
std::string_view host_arch() { return "armv8-a"; }
#else
std::string_view host_arch() { return "unknown"; }
#endif

}  // namespace warpfold::runtime
