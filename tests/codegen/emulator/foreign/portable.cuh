// What lets kernels.cu compile both as CUDA and as HIP. Debian's HIP 5.2 headers suit neither
// clang 22 nor the newer chips, so the part of HIP that the kernels use is written here over
// clang's builtins. WAVE is the wave size.
#pragma once

#ifndef __HIP__

#include <cuda_fp16.h>

using LaneMask = unsigned;
__device__ inline int count_lanes(LaneMask lanes) { return __popc(lanes); }

#else

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(most) __attribute__((amdgpu_flat_work_group_size(1, most)))

constexpr int warpSize = WAVE;
using LaneMask = unsigned long long;
using __half = _Float16;
struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
};

#define WARPFOLD_XYZ(f) (dim3{f##_x(), f##_y(), f##_z()})
#define threadIdx WARPFOLD_XYZ(__builtin_amdgcn_workitem_id)
#define blockIdx WARPFOLD_XYZ(__builtin_amdgcn_workgroup_id)
#define blockDim WARPFOLD_XYZ(__builtin_amdgcn_workgroup_size)
#define gridDim grid_size()

// The hidden arguments start with it.
__device__ inline dim3 grid_size() {
  const unsigned* counts = (const unsigned*)__builtin_amdgcn_implicitarg_ptr();
  return {counts[0], counts[1], counts[2]};
}

#define expf __builtin_expf
#define fmaxf __builtin_fmaxf
#define rsqrtf __builtin_amdgcn_rsqf
#define __half2float(h) static_cast<float>(h)
#define __float2half(f) static_cast<__half>(f)
#define __float_as_int(f) __builtin_bit_cast(int, f)
#define __int_as_float(i) __builtin_bit_cast(float, i)
#define count_lanes __builtin_popcountll

#define atomicAdd(p, v) __hip_atomic_fetch_add(p, v, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#define atomicExch(p, v) __hip_atomic_exchange(p, v, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
__device__ inline int atomicCAS(int* place, int expected, int value) {
  __hip_atomic_compare_exchange_strong(place, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

__device__ inline void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
__device__ inline void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ inline int this_lane() {
  return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
}
__device__ inline LaneMask __ballot_sync(LaneMask, bool vote) {
  return __builtin_amdgcn_ballot_w64(vote);
}
__device__ inline bool __any_sync(LaneMask all, bool vote) { return __ballot_sync(all, vote) != 0; }

template <class T>
__device__ T __shfl_sync(LaneMask, T value, int source) {
  const int bits = __builtin_bit_cast(int, value);
#if WAVE == 64 && defined(__GFX11__)
  // There the instruction stays within half a wave, which LLVM forgets if the source is a constant.
  // The asm hides the source, and keeps the swap out of branches.
  int swapped = __builtin_amdgcn_permlane64(bits);
  asm volatile("" : "+v"(swapped), "+v"(source));
  const int near = __builtin_amdgcn_ds_bpermute(source * 4, bits);
  const int far = __builtin_amdgcn_ds_bpermute(source * 4, swapped);
  return __builtin_bit_cast(T, ((source ^ this_lane()) & 32) != 0 ? far : near);
#else
  return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute(source * 4, bits));
#endif
}
template <class T>
__device__ T __shfl_xor_sync(LaneMask all, T value, int flip) {
  return __shfl_sync(all, value, this_lane() ^ flip);
}
template <class T>
__device__ T __shfl_up_sync(LaneMask all, T value, int by) {
  return __shfl_sync(all, value, this_lane() < by ? this_lane() : this_lane() - by);
}

#endif

constexpr LaneMask all_lanes = ~LaneMask{0};
