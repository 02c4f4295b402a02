#include "warpfold/ops/reductions.h"
#include "schedules/named/along_axis.h"
#include "schedules/named/table.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::by_name {
namespace {

Operator linear_recurrence(const Request& request) {
  return ops::linear_recurrence(request.shapes[0], request.type, request.settings.small("axis", -1),
                                request.target, request.settings.small("initial", 0) != 0);
}

const Family family{
    {"softmax", along_axis<ops::softmax>},
    {"log_softmax", along_axis<ops::log_softmax>},
    {"logsumexp", along_axis<ops::logsumexp>},
    {"sum", along_axis<ops::sum>},
    {"prod", along_axis<ops::prod>},
    {"mean", along_axis<ops::mean>},
    {"var", along_axis<ops::var>},
    {"max", along_axis<ops::max>},
    {"min", along_axis<ops::min>},
    {"any", along_axis<ops::any>},
    {"all", along_axis<ops::all>},
    {"argmax", along_axis<ops::argmax>},
    {"argmin", along_axis<ops::argmin>},
    {"cumsum", along_axis<ops::cumsum>},
    {"linear_recurrence", linear_recurrence},
};

}  // namespace
}  // namespace warpfold::by_name
