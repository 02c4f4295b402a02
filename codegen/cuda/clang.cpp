#include "codegen/cuda/clang.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "codegen/external_tool.h"
#include "runtime/settings.h"

namespace warpfold::codegen::cuda {
namespace {

// What NVRTC declares of its own accord, as far as our source uses it.
constexpr std::string_view prelude = R"(
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(n) __attribute__((launch_bounds(n)))
#define __forceinline__ inline __attribute__((always_inline))
#define INLINE static __device__ __forceinline__

struct Index { unsigned x; };
#define threadIdx Index{(unsigned)__nvvm_read_ptx_sreg_tid_x()}
#define blockIdx Index{(unsigned)__nvvm_read_ptx_sreg_ctaid_x()}

#define PAIR(T, name) \
  typedef T name __attribute__((ext_vector_type(2))); \
  INLINE name make_##name(T x, T y) { return {x, y}; }
#define QUAD(T, name) \
  typedef T name __attribute__((ext_vector_type(4))); \
  INLINE name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
PAIR(float, float2) PAIR(int, int2) PAIR(unsigned, uint2)
QUAD(float, float4) QUAD(int, int4) QUAD(unsigned, uint4)
PAIR(double, double2) PAIR(long long, longlong2) PAIR(unsigned long long, ulonglong2)
template <class T, class U> INLINE void __stcs(T* place, U value) { *place = value; }

INLINE float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
INLINE unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
INLINE double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }
INLINE long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }

#define SHUFFLE_OF(T, name, builtin, last_lane) \
  INLINE T name(unsigned mask, T value, int b) { return builtin(mask, value, b, last_lane); }
#define SHUFFLE(name, mode, last_lane) \
  SHUFFLE_OF(int, name, __nvvm_shfl_sync_##mode##_i32, last_lane) \
  SHUFFLE_OF(unsigned, name, __nvvm_shfl_sync_##mode##_i32, last_lane) \
  SHUFFLE_OF(float, name, __nvvm_shfl_sync_##mode##_f32, last_lane)
SHUFFLE(__shfl_sync, idx, 31) SHUFFLE(__shfl_xor_sync, bfly, 31)
SHUFFLE(__shfl_up_sync, up, 0) SHUFFLE(__shfl_down_sync, down, 31)

#define REDUCE(T, name, op) \
  INLINE T __reduce_##name##_sync(unsigned mask, T value) { return __nvvm_redux_sync_##op(value, mask); }
#if __CUDA_ARCH__ >= 800
REDUCE(int, add, add) REDUCE(int, min, min) REDUCE(int, max, max)
REDUCE(unsigned, add, add) REDUCE(unsigned, min, umin) REDUCE(unsigned, max, umax)
REDUCE(unsigned, and, and) REDUCE(unsigned, or, or) REDUCE(unsigned, xor, xor)
#endif

#define MATH1(T, name, body) INLINE T name(T a) { return body(a); }
#define MATH2(T, name, body) INLINE T name(T a, T b) { return body(a, b); }
#define MATH3(T, name, body) INLINE T name(T a, T b, T c) { return body(a, b, c); }
#define NATIVE(n, name, op) MATH##n(float, name##f, __builtin_##op##f) MATH##n(double, name, __builtin_##op)
#define LIBRARY(n, name) \
  extern "C" __device__ float __nv_##name##f(OPERANDS##n(float)); \
  extern "C" __device__ double __nv_##name(OPERANDS##n(double)); \
  MATH##n(float, name##f, __nv_##name##f) MATH##n(double, name, __nv_##name)
#define OPERANDS1(T) T
#define OPERANDS2(T) T, T
NATIVE(1, fabs, fabs) NATIVE(1, floor, floor) NATIVE(1, ceil, ceil) NATIVE(1, rint, roundeven)
NATIVE(1, sqrt, sqrt) NATIVE(2, fmin, fmin) NATIVE(2, fmax, fmax) NATIVE(3, fma, fma)
LIBRARY(1, exp) LIBRARY(1, log) LIBRARY(1, tanh) LIBRARY(1, erf) LIBRARY(1, sin) LIBRARY(1, cos)
LIBRARY(2, pow)
)";

std::string find_clang() {
  const std::string chosen = runtime::environment("WARPFOLD_CLANG");
  const std::vector<std::string> candidates =
      !chosen.empty()
          ? std::vector<std::string>{chosen}
          : std::vector<std::string>{WARPFOLD_LLVM_TOOLS "/clang", find_on_path("clang-22")};
  for (const std::string& path : candidates) {
    if (access(path.c_str(), X_OK) == 0) return path;
  }
  throw Error(
      "there is no clang to turn the cuda back end's source into LLVM IR. "
      "Install clang-22 or set WARPFOLD_CLANG to it, or use the nvptx back end");
}

}  // namespace

std::string run_clang(const nvidia::Toolkit& toolkit, const std::string& source,
                      const nvidia::Chip& chip) {
  const ToolFolder folder;
  // clang-format off
  const std::vector<std::string> command{
      find_clang(), "-x", "cuda", "-std=c++17", "--cuda-device-only", "-nocudainc", "-nocudalib",
      "--cuda-path=" + folder.path(),
      fmt::format("--cuda-gpu-arch={}", chip.arch), fmt::format("--cuda-feature=+ptx{}", chip.ptx),
      "-Xclang", "-mlink-builtin-bitcode", "-Xclang", toolkit.required_libdevice(),
      "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-vectorize", "-fno-slp-vectorize",
      "-mllvm", "-disable-vector-combine",  // It splits vector loads, which NVRTC keeps whole.
      "-fno-unroll-loops", "-w", "-emit-llvm", "-S", "-include", folder.write("prelude.h", prelude),
      folder.write("kernel.cu", source), "-o", folder.path("kernel")};
  // clang-format on
  folder.run(command);
  return folder.read("kernel");
}

}  // namespace warpfold::codegen::cuda
