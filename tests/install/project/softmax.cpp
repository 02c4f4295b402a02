#include <warpfold/warpfold.h>

#include <cmath>

int main() {
  using namespace warpfold;
  const Array y({1, 4}, f32);
  compile(ops::softmax({1, 4}, f32, -1, "cpu"), "cpu")(
      Array::from_values({1, 4}, f32, {5, 5, 5, 5}), y);
  return std::abs(y.values()[0] - 0.25) < 1e-6 ? 0 : 1;
}
