#pragma once

#include "warpfold/check.h"
#include "warpfold/compile.h"
#include "warpfold/error.h"
#include "warpfold/ops.h"
#include "warpfold/runtime.h"
#include "warpfold/schedule.h"
#include "warpfold/target.h"
#include "warpfold/tensor.h"
