// The engine's kernels. Each takes any number of tokens or rows.
#pragma once

#include <warpfold/export.h>
#include <warpfold/ops.h>

inline std::vector<warpfold::Export> engine_exports() {
  using namespace warpfold;
  using On = const Target&;
  const Var n("n");
  const Shape keys{1, 1, n, 16};
  return {
      {"attention",
       [=](On t) { return ops::attention({1, 2, n, 16}, keys, keys, f32, {.causal = true}, t); }},
      {"softmax", [=](On t) { return ops::masked_softmax({n, 64}, f32, t); }},
      {"gate", [=](On t) { return ops::gate_experts({n, 16}, f32, 2, t); }},
      {"matvec", [=](On t) { return ops::int4_matvec(n, 128, 32, f32, t); }},
      {"norm", [=](On t) { return ops::add_rms_norm({n, 128}, f32, {-1}, 1e-5, t); }}};
}
