// The operator library. Each function schedules its operator for `target`; the kernel takes the
// inputs in order and then the outputs. Any size may be a run-time Var.
#pragma once

#include "warpfold/ops/attention.h"
#include "warpfold/ops/convolution.h"
#include "warpfold/ops/epilogue.h"
#include "warpfold/ops/gradients.h"
#include "warpfold/ops/indexing.h"
#include "warpfold/ops/inference.h"
#include "warpfold/ops/named.h"
#include "warpfold/ops/norms.h"
#include "warpfold/ops/products.h"
#include "warpfold/ops/recurrent.h"
#include "warpfold/ops/reductions.h"
#include "warpfold/ops/softmax.h"
#include "warpfold/ops/transposes.h"
