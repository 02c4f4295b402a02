/* Warpfold from C: compile an operator, IR text or an ONNX file, and run it on DLPack tensors.
   Every function may be called from many threads at once. */
#ifndef WARPFOLD_C_API_H
#define WARPFOLD_C_API_H

#include "warpfold/c_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A compiled operator or model. */
typedef struct WarpfoldKernel WarpfoldKernel; /* NOLINT(modernize-use-using) */

const char* warpfold_version(void);
/* The message of this thread's last failure. It lasts until the next one. */
const char* warpfold_error(void);

/* These take their texts as the command line does. A null target is "cpu". On failure `*kernel` is
   null. Shapes and settings are lists with spaces between, such as "rows,768 768" and "eps=1e-6";
   a null type is "f32". */
WarpfoldStatus warpfold_compile_operator(const char* name, const char* shapes, const char* type,
                                         const char* settings, const char* target,
                                         WarpfoldKernel** kernel);
WarpfoldStatus warpfold_compile_ir(const char* text, const char* target, WarpfoldKernel** kernel);
WarpfoldStatus warpfold_compile_onnx(const char* path, const char* target, WarpfoldKernel** kernel);
void warpfold_release(WarpfoldKernel* kernel);

/* Scalars count as inputs. A name is null past the last one. */
const char* warpfold_input_name(const WarpfoldKernel* kernel, int position);
const char* warpfold_output_name(const WarpfoldKernel* kernel, int position);

/* Queues a run on every argument in order. A model's are its inputs and then its outputs. */
WarpfoldStatus warpfold_run(const WarpfoldKernel* kernel, const WarpfoldArgument* arguments,
                            int count, const WarpfoldRunOptions* options);
/* The same on the inputs alone. It allocates the outputs, whose deleters the caller must call. */
WarpfoldStatus warpfold_call(const WarpfoldKernel* kernel, const WarpfoldArgument* inputs,
                             int input_count, DLManagedTensor** outputs, int output_count,
                             const WarpfoldRunOptions* options);
/* Waits for a stream, and fails if a kernel met an index out of range. */
WarpfoldStatus warpfold_synchronize(DLDevice device, void* stream);

/* After these two, a run that is given its workspace never allocates, compiles, loads or
   synchronises, so a graph can capture it. To find a model's workspace, it is run once. */
WarpfoldStatus warpfold_load(const WarpfoldKernel* kernel, DLDevice device);
WarpfoldStatus warpfold_workspace_bytes(const WarpfoldKernel* kernel,
                                        const WarpfoldArgument* arguments, int count,
                                        size_t* bytes);

#ifdef __cplusplus
}
#endif
#endif
