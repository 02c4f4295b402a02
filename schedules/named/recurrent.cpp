// The state-space scans, by name.
#include "warpfold/ops/recurrent.h"

#include "schedules/named/table.h"
#include "warpfold/error.h"

namespace warpfold::by_name {
namespace {

constexpr std::int64_t usual_states = 16;

bool has_initial(const Request& request) { return request.settings.small("initial", 0) != 0; }

// The third shape, if there is one, is that of A.
Operator selective_scan(const Request& request) {
  const std::vector<Shape>& shapes = request.shapes;
  const Expr states = shapes.size() > 2 && !shapes[2].empty() ? shapes[2].back() : usual_states;
  if (!states.constant()) throw InputError("selective_scan needs a constant number of states");
  return ops::selective_scan(shapes[0], *states.constant(), request.type, request.target,
                             has_initial(request));
}

template <auto Function>
Operator scan(const Request& request) {
  return Function(request.shapes[0], request.type, request.target, has_initial(request));
}

const Family family{
    {"selective_scan", selective_scan},
    {"wkv6", scan<ops::wkv6>},
    {"rg_lru", scan<ops::rg_lru>},
};

}  // namespace
}  // namespace warpfold::by_name
