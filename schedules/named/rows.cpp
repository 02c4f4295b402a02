// Reductions, scans, softmax and the norms, by name.
#include <numeric>

#include "schedules/named/table.h"
#include "warpfold/ops/gradients.h"
#include "warpfold/ops/inference.h"
#include "warpfold/ops/norms.h"
#include "warpfold/ops/reductions.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::by_name {
namespace {

// For an operator whose only setting is its axis, or its list of axes.
template <auto Function>
Operator along_axis(const Request& request) {
  if constexpr (std::is_invocable_v<decltype(Function), Shape, DType, int, Target>) {
    return Function(request.shapes[0], request.type, request.settings.small("axis", -1),
                    request.target);
  } else {
    return Function(request.shapes[0], request.type,
                    request.settings.list("axis").value_or(std::vector{-1}), request.target);
  }
}

Operator masked_softmax(const Request& request) {
  return ops::masked_softmax(request.shapes[0], request.type, request.target);
}

Operator linear_recurrence(const Request& request) {
  return ops::linear_recurrence(request.shapes[0], request.type, request.settings.small("axis", -1),
                                request.target, request.settings.small("initial", 0) != 0);
}

double epsilon_of(const Request& request, double otherwise = 1e-5) {
  return request.settings.real("eps").value_or(otherwise);
}

// `axes` adjacent axes, from `axis` on.
ops::Axes axes_of(const Request& request) {
  const int count = request.settings.small("axes", 1);
  if (count < 1 || count > std::ssize(request.shapes[0])) {
    throw InputError("axes counts the axes to normalise, from 1 to the input's rank");
  }
  ops::Axes axes(count);
  std::iota(axes.begin(), axes.end(), request.settings.small("axis", -count));
  return axes;
}

template <auto Function>
Operator normalising(const Request& request) {
  return Function(request.shapes[0], request.type, axes_of(request), epsilon_of(request),
                  request.target);
}

template <auto Function>
Operator labelled(const Request& request) {
  return Function(request.shapes[0], request.type, request.settings.small("axis", -1),
                  request.settings.integer("ignore_index"), request.target);
}

Operator group_norm(const Request& request) {
  return ops::group_norm(request.shapes[0], request.type,
                         request.settings.integer("groups").value_or(1), epsilon_of(request),
                         request.target);
}

Operator l2_normalize(const Request& request) {
  return ops::l2_normalize(request.shapes[0], request.type, axes_of(request),
                           epsilon_of(request, 1e-12), request.target);
}

const Family family{
    {"softmax", along_axis<ops::softmax>},
    {"masked_softmax", masked_softmax},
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
    {"layer_norm", normalising<ops::layer_norm>},
    {"rms_norm", normalising<ops::rms_norm>},
    {"add_rms_norm", normalising<ops::add_rms_norm>},
    {"group_norm", group_norm},
    {"l2_normalize", l2_normalize},
    {"cross_entropy", labelled<ops::cross_entropy>},
    {"softmax_backward", along_axis<ops::softmax_backward>},
    {"log_softmax_backward", along_axis<ops::log_softmax_backward>},
    {"layer_norm_backward", normalising<ops::layer_norm_backward>},
    {"rms_norm_backward", normalising<ops::rms_norm_backward>},
    {"cross_entropy_backward", labelled<ops::cross_entropy_backward>},
};

}  // namespace
}  // namespace warpfold::by_name
