/* Compiles and runs a softmax through the C API. */
#include <stdio.h>
#include <warpfold/c_api.h>

int main(void) {
  float in[2][4] = {{1, 2, 3, 4}, {5, 5, 5, 5}};
  float out[2][4];
  int64_t shape[] = {2, 4};
  DLTensor x = {in, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  DLTensor y = {out, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  WarpfoldArgument arguments[] = {{.tensor = &x}, {.tensor = &y}};

  WarpfoldKernel* softmax = NULL;
  if (warpfold_compile_operator("softmax", "rows,4", "f32", "axis=-1", "cpu", &softmax) != WARPFOLD_OK ||
      warpfold_run(softmax, arguments, 2, NULL) != WARPFOLD_OK) {
    fprintf(stderr, "%s\n", warpfold_error());
    return 1;
  }
  warpfold_release(softmax);
  printf("%.3f\n", out[1][0]);
  return out[1][0] > 0.2499F && out[1][0] < 0.2501F ? 0 : 1;
}
