/* Exported by Warpfold for cpu:x86-64, rocm:gfx942. */
#ifndef WARPFOLD_LIBRARY_stored_H
#define WARPFOLD_LIBRARY_stored_H

/* The types of the C API, and of the libraries that Warpfold exports. */
#ifndef WARPFOLD_C_TYPES_H
#define WARPFOLD_C_TYPES_H

#include <stddef.h>
#include <stdint.h>
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

/* NOLINTBEGIN(modernize-*,performance-enum-size): this is C. */

typedef enum {
  WARPFOLD_OK = 0,
  WARPFOLD_FAILED = 1,    /* A driver, a device or a tool is missing or failed. */
  WARPFOLD_BAD_INPUT = 2, /* An argument or a file is at fault. */
  WARPFOLD_OUT_OF_MEMORY = 3
} WarpfoldStatus;

typedef enum { WARPFOLD_TENSOR = 0, WARPFOLD_INTEGER = 1, WARPFOLD_REAL = 2 } WarpfoldKind;

/* Only the member that `kind` names is read. */
typedef struct {
  WarpfoldKind kind;
  const DLTensor* tensor;
  int64_t integer;
  double real;
} WarpfoldArgument;

/* Zeros are the defaults, as is a null pointer in place of the whole. */
typedef struct {
  void* stream;    /* A CUstream or a hipStream_t. */
  void* workspace; /* On the tensors' device, and aligned to 256 bytes. */
  size_t workspace_bytes;
  int threads; /* On a CPU. 0 means one a core. */
  /* Replaces the thread pool: calls task(work, 0) to task(work, count - 1) and waits for them. */
  void (*parallel_for)(void* context, int count, void (*task)(void* work, int index), void* work);
  void* context;
} WarpfoldRunOptions;

/* NOLINTEND(modernize-*,performance-enum-size) */

#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Picks and loads the code for a device. After this, a call that is given its workspace never
   allocates, loads or synchronises, so a graph can capture it. */
WarpfoldStatus stored_load(DLDevice);
/* Waits for a stream, and fails if a kernel met an index out of range. */
WarpfoldStatus stored_synchronize(DLDevice, void* /* stream */);
/* The message of this thread's last failure. */
const char* stored_error(void);

WarpfoldStatus stored_shares(
    const DLTensor* /* x: f32[rows, 4] */,
    double /* factor: f32 */,
    const DLTensor* /* output y: f32[rows, 4] */,
    const WarpfoldRunOptions*);
WarpfoldStatus stored_shares_workspace(
    const DLTensor* /* x: f32[rows, 4] */,
    double /* factor: f32 */,
    const DLTensor* /* output y: f32[rows, 4] */,
    size_t* /* bytes */);

WarpfoldStatus stored_net(
    const DLTensor* /* x: f32[3, 2] */,
    const DLTensor* /* output y: f32[2] */,
    const WarpfoldRunOptions*);
WarpfoldStatus stored_net_workspace(
    const DLTensor* /* x: f32[3, 2] */,
    const DLTensor* /* output y: f32[2] */,
    size_t* /* bytes */);

#ifdef __cplusplus
}
#endif
#endif
