// Kernels as people write them in CUDA and HIP, to try the checker on other compilers' code.
// They are compiled twice: as they stand, and with PLANT_FAULTS, which takes the second form of
// each RIGHT_OR_WRONG and leaves out what is NEEDED.
#include "portable.cuh"

#ifdef PLANT_FAULTS
#define RIGHT_OR_WRONG(right, wrong) wrong
#else
#define RIGHT_OR_WRONG(right, wrong) right
#endif
#define NEEDED(code) RIGHT_OR_WRONG(code, )
#define KERNEL extern "C" __global__ void

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Combine>
__device__ float warp_reduce(float value, Combine combine) {
  for (int flip = warpSize / 2; flip > 0; flip /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, flip));
  }
  return value;
}

template <class Combine>
__device__ float block_reduce(float value, Combine combine) {
  __shared__ float partial[32];
  value = warp_reduce(value, combine);
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = value;
  NEEDED(__syncthreads());
  value = partial[0];
  for (unsigned w = 1; w < blockDim.x / warpSize; ++w) value = combine(value, partial[w]);
  __syncthreads();
  return value;
}

KERNEL softmax(const float* __restrict__ x, float* __restrict__ y, int columns) {
  x += blockIdx.x * columns;
  y += blockIdx.x * columns;
  float peak = -3e38f;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) peak = fmaxf(peak, x[i]);
  peak = block_reduce(peak, Max());
  float total = 0;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) total += expf(x[i] - peak);
  total = block_reduce(total, Sum());
  for (int i = threadIdx.x; i < columns; i += blockDim.x) y[i] = expf(x[i] - peak) / total;
}

// A thread holds four elements of a row. `bias` may be null.
KERNEL __launch_bounds__(256)
    layer_norm(const float4* x, const float4* bias, float4* y, int quads, float epsilon) {
  const bool inside = threadIdx.x < quads;
  const float4 v = inside ? x[blockIdx.x * quads + threadIdx.x] : float4{0, 0, 0, 0};
  const float mean = block_reduce(v.x + v.y + v.z + v.w, Sum()) / (4 * quads);
  const float4 d{v.x - mean, v.y - mean, v.z - mean, v.w - mean};
  const float squares = inside ? d.x * d.x + d.y * d.y + d.z * d.z + d.w * d.w : 0;
  const float r = rsqrtf(block_reduce(squares, Sum()) / (4 * quads) + epsilon);
  if (!inside) return;
  const float4 b = bias ? bias[threadIdx.x] : float4{0, 0, 0, 0};
  y[blockIdx.x * quads + threadIdx.x] = {d.x * r + b.x, d.y * r + b.y, d.z * r + b.z,
                                         d.w * r + b.w};
}

// The inclusive sums of each block's elements.
KERNEL scan(const int* x, int* y) {
  __shared__ int totals[32];
  const int lane = threadIdx.x % warpSize;
  const int warp = threadIdx.x / warpSize;
  int value = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (int by = 1; by < warpSize; by *= 2) {
    const int before = __shfl_up_sync(all_lanes, value, by);
    if (lane >= by) value += before;
  }
  if (lane == warpSize - 1) totals[warp] = value;
  NEEDED(__syncthreads());
  for (int w = 0; w < warp; ++w) value += totals[w];
  y[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

KERNEL histogram(const unsigned char* x, unsigned* counts, long long n) {
  __shared__ unsigned bins[64];
  if (threadIdx.x < 64) bins[threadIdx.x] = 0;
  NEEDED(__syncthreads());
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    atomicAdd(&bins[x[i] / 4], 1u);
  }
  __syncthreads();
  if (threadIdx.x < 64) atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}

// Blocks of 32 by 8 threads.
KERNEL transpose(const float* x, float* y, int rows, int columns) {
  __shared__ float tile[32][33];
  for (int j = threadIdx.y; j < 32; j += 8) {
    const int row = blockIdx.y * 32 + j;
    const int column = blockIdx.x * 32 + threadIdx.x;
    if (row < rows && column < columns) tile[j][threadIdx.x] = x[row * columns + column];
  }
  NEEDED(__syncthreads());
  for (int j = threadIdx.y; j < 32; j += 8) {
    const int row = blockIdx.y * 32 + threadIdx.x;
    const int column = blockIdx.x * 32 + j;
    if (row < rows && column < columns) y[column * rows + row] = tile[threadIdx.x][j];
  }
}

// Blocks of 16 by 16 threads. The barrier that goes is the one that guards the tiles' reuse.
KERNEL product(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float left[16][16];
  __shared__ float right[16][16];
  const int tx = threadIdx.x;
  const int ty = threadIdx.y;
  const int row = blockIdx.y * 16 + ty;
  const int column = blockIdx.x * 16 + tx;
  float sum = 0;
  for (int from = 0; from < k; from += 16) {
    left[ty][tx] = row < m && from + tx < k ? a[row * k + from + tx] : 0;
    right[ty][tx] = column < n && from + ty < k ? b[(from + ty) * n + column] : 0;
    __syncthreads();
    for (int i = 0; i < 16; ++i) sum += left[ty][i] * right[i][tx];
    NEEDED(__syncthreads());
  }
  if (row < m && column < n) c[row * n + column] = sum;
}

// A block of 32 threads sums its elements through shared memory.
KERNEL warp_sum(const int* x, int* y) {
  __shared__ int sums[32];
  sums[threadIdx.x] = x[blockIdx.x * 32 + threadIdx.x];
  for (int half = 16; half > 0; half /= 2) {
    NEEDED(__syncwarp());
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = sums[0];
}

// Whichever block finishes last adds up the sums of all.
KERNEL last_block_sum(const int* x, int* sums, unsigned* finished, int* total) {
  __shared__ int sum;
  __shared__ bool last;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, x[blockIdx.x * blockDim.x + threadIdx.x]);
  __syncthreads();
  if (threadIdx.x == 0) {
    sums[blockIdx.x] = sum;
    NEEDED(__threadfence());
    last = atomicAdd(finished, 1u) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (last && threadIdx.x < gridDim.x) atomicAdd(total, sums[threadIdx.x]);
}

// Each block takes the next tile, and waits for the sum of those before it, plus one.
KERNEL chained_sums(const int* x, int* next_tile, volatile int* sums) {
  if (threadIdx.x != 0) return;
  const int tile = atomicAdd(next_tile, 1);
  int before = 1;
  while (tile > 0 && (before = sums[tile - 1]) == 0) {
  }
  sums[tile] = before + x[tile];
}

// The first thread of every 64 adds its number to the total, under a lock.
KERNEL locked_sum(int* lock, int* total) {
  if (threadIdx.x % 64 != 0) return;
  NEEDED(while (atomicCAS(lock, 0, 1) != 0){});
  __threadfence();
  *total += blockIdx.x * blockDim.x + threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL reverse(short* x) {
  extern __shared__ short staged[];
  staged[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
  NEEDED(__syncthreads());
  x[blockIdx.x * blockDim.x + threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

// The threads past the end leave before the barrier.
KERNEL differences(const float* x, float* y, int n) {
  __shared__ float near[257];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  NEEDED(if (i >= n) return);
  near[threadIdx.x + 1] = x[i];
  if (threadIdx.x == 0) near[0] = i > 0 ? x[i - 1] : 0;
  __syncthreads();
  y[i] = near[threadIdx.x + 1] - near[threadIdx.x];
}

// Keeps the positive elements, in any order.
KERNEL compact(const int* x, int* y, int* count, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const int lane = threadIdx.x % warpSize;
  const bool keep = i < n && x[i] > 0;
  if (!__any_sync(all_lanes, keep)) return;
  const LaneMask keepers = __ballot_sync(all_lanes, keep);
  const int kept = count_lanes(keepers);
  int start = 0;
  if (lane == 0) start = RIGHT_OR_WRONG(atomicAdd(count, kept), (*count += kept) - kept);
  start = __shfl_sync(all_lanes, start, 0);
  if (keep) y[start + count_lanes(keepers & ((LaneMask{1} << lane) - 1))] = x[i];
}

// A block of 128 threads sorts 256 keys.
KERNEL bitonic_sort(float* x) {
  __shared__ float keys[256];
  x += blockIdx.x * 256;
  for (int i = threadIdx.x; i < 256; i += 128) keys[i] = x[i];
  __syncthreads();
  for (int run = 2; run <= 256; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      const int low = 2 * threadIdx.x - threadIdx.x % gap;
      const float a = keys[low], b = keys[low + gap];
      if ((a > b) == ((low & run) == 0)) keys[low] = b, keys[low + gap] = a;
      NEEDED(__syncthreads());
    }
  }
  for (int i = threadIdx.x; i < 256; i += 128) x[i] = keys[i];
}

KERNEL half_axpy(__half a, const __half* x, __half* y, float* wide, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (RIGHT_OR_WRONG(i >= n, i > n)) return;
  y[i] = a * x[i] + y[i];
  wide[i] = __half2float(y[i]) + __half2float(__float2half(i / 3.0f));
}

struct Polynomial {
  signed char degree;
  double coefficients[4];
  float shift;
};

KERNEL evaluate(char negate, Polynomial p, double* x) {
  double sum = 0;
  for (int i = p.degree; i >= 0; --i) sum = sum * (x[threadIdx.x] + p.shift) + p.coefficients[i];
  x[threadIdx.x] = negate ? -sum : sum;
}

// A thread sorts its row, of at most 40, in a local array.
KERNEL medians(const int* x, int* y, int columns) {
  int sorted[40];
  for (int i = 0; i < columns; ++i) {
    const int value = x[threadIdx.x * columns + i];
    int place = i;
    for (; place > 0 && sorted[place - 1] > value; --place) sorted[place] = sorted[place - 1];
    sorted[place] = value;
  }
  y[threadIdx.x] = sorted[columns / 2];
}

// The greatest element, through compare-and-swap, and the sums in both precisions.
KERNEL statistics(const float* x, float* peak, float* sum, double* squares) {
  const float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  int* const bits = reinterpret_cast<int*>(peak);
  int seen = *bits, expected;
  do {
    expected = seen;
    seen = atomicCAS(bits, expected, __float_as_int(fmaxf(__int_as_float(expected), value)));
  } while (seen != expected);
  atomicAdd(sum, value);
  atomicAdd(squares, static_cast<double>(value) * value);
}

__constant__ unsigned primes[5] = {3, 251, 65521, 16777213, 4294967291};

// A grid and blocks of three dimensions, a table, and division in 64 bits.
KERNEL residues(unsigned long long* y, unsigned long long factor) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const unsigned i = block * blockDim.x * blockDim.y * blockDim.z + thread;
  y[i] = i * factor % primes[i % 5] + i * factor / (i + 1);
}

__device__ __noinline__ int sum_of(const int* values, int count) {
  int sum = 0;
  for (int i = 0; i < count; ++i) sum += values[i];
  return sum;
}

// One function is called with a pointer to shared memory, and with one to global memory.
KERNEL window_sums(const int* x, int* y) {
  __shared__ int squares[128 + 3];
  squares[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
  NEEDED(if (threadIdx.x < 3) squares[128 + threadIdx.x] = 0);
  __syncthreads();
  y[threadIdx.x] = sum_of(squares + threadIdx.x, 4) + sum_of(x, threadIdx.x % 5);
}

// Its names are mangled.
namespace blas {
template <class T>
__global__ void scale(T* x, T factor) {
  x[threadIdx.x] *= factor;
}
template __global__ void scale(float*, float);
template __global__ void scale(long long*, long long);
}  // namespace blas

#ifndef __HIP__

KERNEL special_functions(const float* x, float* y) {
  const float v = x[threadIdx.x];
  y[threadIdx.x] = sinf(v * 1e6f) + tanhf(v) + erff(v) + powf(fabsf(v), 1.5f) + log1pf(v * v);
}

// For each element: how many of its warp equal it, their warp's sum, and the block's positives.
KERNEL votes(const int* x, int* y) {
  const int value = x[threadIdx.x];
  y[3 * threadIdx.x] = __popc(__match_any_sync(all_lanes, value));
  y[3 * threadIdx.x + 1] = __reduce_add_sync(all_lanes, value);
  y[3 * threadIdx.x + 2] = __syncthreads_count(value > 0);
}

// The odd lanes swap values in pairs.
KERNEL odd_lanes(int* x) {
  if (threadIdx.x % 2 == 0) return;
  x[threadIdx.x] = __shfl_xor_sync(RIGHT_OR_WRONG(0xaaaaaaaa, 0x0000aaaa), x[threadIdx.x], 2);
}

#endif
