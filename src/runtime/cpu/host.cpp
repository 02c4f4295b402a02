#include "runtime/cpu/host.h"

#include <algorithm>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace warpfold::runtime {

namespace {

#ifdef __x86_64__
// For the features that __builtin_cpu_supports does not know in every compiler.
bool has_all(unsigned leaf, unsigned bits) {
  unsigned unused = 0;
  unsigned ecx = 0;
  return __get_cpuid(leaf, &unused, &unused, &ecx, &unused) != 0 && (ecx & bits) == bits;
}

bool has_avx_vnni() {
  constexpr unsigned avx_vnni = 1U << 4;
  unsigned unused = 0;
  unsigned eax = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & avx_vnni) != 0;
}

std::vector<std::string_view> find_levels() {
  constexpr unsigned extended = 0x80000001;
  __builtin_cpu_init();
  const bool v2 = has_all(1, bit_CMPXCHG16B | bit_POPCNT | bit_SSE4_2 | bit_SSSE3) &&
                  has_all(extended, bit_LAHF_LM);
  const bool v3 = v2 && has_all(1, bit_F16C | bit_FMA | bit_MOVBE) &&
                  has_all(extended, bit_LZCNT) && __builtin_cpu_supports("avx2") &&
                  __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool v4 = v3 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
  const bool vnni = v4 && __builtin_cpu_supports("avx512vnni");
  std::vector<std::string_view> levels{"x86-64"};
  if (v2) levels.emplace_back("x86-64-v2");
  if (v3) levels.emplace_back("x86-64-v3");
  if (v3 && has_avx_vnni()) levels.emplace_back("x86-64-v3+vnni");
  if (v4) levels.emplace_back("x86-64-v4");
  if (vnni) levels.emplace_back("x86-64-v4+vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) levels.emplace_back("x86-64-v4+vnni+bf16");
  return levels;
}
#elif defined(__aarch64__)
std::vector<std::string_view> find_levels() { return {"armv8-a"}; }
#else
std::vector<std::string_view> find_levels() { return {"unknown"}; }
#endif

// Those that it runs, the highest last.
const std::vector<std::string_view>& levels() {
  static const std::vector<std::string_view> found = find_levels();
  return found;
}

}  // namespace

std::string_view host_arch() { return levels().back(); }
bool host_runs(std::string_view arch) { return std::ranges::count(levels(), arch) > 0; }

}  // namespace warpfold::runtime
