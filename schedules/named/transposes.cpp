#include "warpfold/ops/transposes.h"

#include "schedules/named/table.h"

namespace warpfold::by_name {
namespace {

Operator transpose(const Request& request) {
  const std::vector<int> axes = request.settings.list("axes").value_or(std::vector<int>());
  return ops::transpose(request.shapes[0], request.type, axes, request.target);
}

Operator symmetrize(const Request& request) {
  return ops::symmetrize(request.shapes[0], request.type, request.target);
}

const Family family{{"transpose", transpose}, {"symmetrize", symmetrize}};

}  // namespace
}  // namespace warpfold::by_name
