#include "warpfold/ops/attention.h"

#include <algorithm>

#include "schedules/named/table.h"

namespace warpfold::by_name {
namespace {

// A shape that is left out is the one before it. A fourth is the mask's.
Operator attention(const Request& request) {
  const std::vector<Shape>& shapes = request.shapes;
  const auto shape = [&](std::size_t i) { return shapes[std::min(i, shapes.size() - 1)]; };
  ops::AttentionOptions options{.causal = request.settings.small("causal", 0) != 0,
                                .scale = request.settings.real("scale")};
  if (shapes.size() > 3) options.mask = shapes[3];
  return ops::attention(shape(0), shape(1), shape(2), request.type, options, request.target);
}

const Family family{{"attention", attention}};

}  // namespace
}  // namespace warpfold::by_name
