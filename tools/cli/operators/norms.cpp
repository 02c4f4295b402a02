#include "warpfold/ops/norms.h"
#include "tools/cli/operators.h"

namespace warpfold::cli {
namespace {

template <auto Function>
Operator normalising(const Request& request) {
  const double epsilon = request.settings.real("eps").value_or(1e-5);
  return Function(request.shapes[0], request.type, {-1}, epsilon, request.target);
}

const Family family{
    {"layer_norm", normalising<ops::layer_norm>},
    {"rms_norm", normalising<ops::rms_norm>},
};

}  // namespace
}  // namespace warpfold::cli
