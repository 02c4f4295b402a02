// The operator library. Each function schedules its operator for `target`; the kernel takes the
// inputs in order and then the outputs. Any size may be a run-time Var.
#pragma once

#include "warpfold/ops/norms.h"
#include "warpfold/ops/reductions.h"
#include "warpfold/ops/softmax.h"
