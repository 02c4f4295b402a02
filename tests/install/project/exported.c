#include "rows.h"

int main(void) {
  float in[4] = {5, 5, 5, 5};
  float out[4];
  int64_t shape[] = {1, 4};
  DLTensor x = {in, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  DLTensor y = {out, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  return rows_softmax(&x, &y, NULL) == WARPFOLD_OK && out[0] > 0.2499F && out[0] < 0.2501F ? 0 : 1;
}
