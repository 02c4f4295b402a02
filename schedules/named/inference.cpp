#include "warpfold/ops/inference.h"

#include "schedules/named/table.h"

namespace warpfold::by_name {
namespace {

Operator masked_softmax(const Request& request) {
  return ops::masked_softmax(request.shapes[0], request.type, request.target);
}

Operator int4_matvec(const Request& request) {
  const std::vector<Shape>& shapes = request.shapes;
  const auto columns = shapes[0].size() == 1 ? shapes[0][0].constant() : std::nullopt;
  if (!columns || shapes.size() < 2 || shapes[1].empty()) {
    throw InputError(
        "int4_matvec needs the shapes of x and of the weights, as in --shape 4096 --shape "
        "rows,512");
  }
  const std::int64_t group = request.settings.integer("group").value_or(128);
  return ops::int4_matvec(shapes[1][0], *columns, group, request.type, request.target);
}

const Family family{{"masked_softmax", masked_softmax}, {"int4_matvec", int4_matvec}};

}  // namespace
}  // namespace warpfold::by_name
