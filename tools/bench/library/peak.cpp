// Loops of additions and maxima that touch no memory: the most max-plus work that a core can do.

#include <cstdint>

namespace warpfold::bench {

#if defined(__x86_64__)

// Eight chains of additions, and beside each addition a maximum that does not wait for it.
#define WARPFOLD_PEAK_LOOP(add, r)                                                            \
  asm volatile(                                                                               \
      "vzeroall\n"                                                                            \
      "1:\n"                                                                                  \
      ".irp i,0,1,2,3,4,5,6,7\n" add " %%" r "14, %%" r "15, %%" r                            \
      "\\i\n.endr\n"                                                                          \
      ".irp i,8,9,10,11,12,13,8,9\nvmaxps %%" r "14, %%" r "15, %%" r                         \
      "\\i\n.endr\n"                                                                          \
      "dec %0\n"                                                                              \
      "jnz 1b\n"                                                                              \
      "vzeroupper"                                                                            \
      : "+r"(rounds)                                                                          \
      :                                                                                       \
      : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", \
        "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

/// Returns the operations done, counting each lane, or 0 if this processor has no such loop.
extern "C" std::int64_t warpfold_bench_peak(int as_fma, std::int64_t rounds) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || rounds < 1) return 0;
  const bool wide = __builtin_cpu_supports("avx512f");
  const std::int64_t operations = rounds * 16 * (wide ? 16 : 8);
  if (wide && as_fma != 0) WARPFOLD_PEAK_LOOP("vfmadd231ps", "zmm");
  if (wide && as_fma == 0) WARPFOLD_PEAK_LOOP("vaddps", "zmm");
  if (!wide && as_fma != 0) WARPFOLD_PEAK_LOOP("vfmadd231ps", "ymm");
  if (!wide && as_fma == 0) WARPFOLD_PEAK_LOOP("vaddps", "ymm");
  return operations;
}

#else

extern "C" std::int64_t warpfold_bench_peak(int /*as_fma*/, std::int64_t /*rounds*/) { return 0; }

#endif

}  // namespace warpfold::bench
