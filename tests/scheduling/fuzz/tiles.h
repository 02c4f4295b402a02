// Random products, each with a random schedule for a matrix unit.
#pragma once

#include "tests/scheduling/fuzz/problem.h"
#include "warpfold/schedule.h"

namespace warpfold::fuzz {

struct TiledProduct {
  Problem problem;
  Schedule schedule;
};

TiledProduct random_tiled_product(Random& random);

}  // namespace warpfold::fuzz
