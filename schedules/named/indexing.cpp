// The operators that pick or move elements, by name.

#include "warpfold/ops/indexing.h"
#include "schedules/named/table.h"
#include "warpfold/error.h"
#include "warpfold/ops/transposes.h"

namespace warpfold::by_name {
namespace {

Reducer reducer_of(const Request& request) {
  const DType type = request.type;
  const DType wide = type.is_float() && type.bits < 32 ? f32 : type;
  const std::string name = request.settings.text("reduce").value_or("sum");
  if (name == "sum") return Reducer::sum(wide);
  if (name == "prod") return Reducer::prod(wide);
  if (name == "max") return Reducer::max(type);
  if (name == "min") return Reducer::min(type);
  if (name == "last") return Reducer::last(type);
  throw InputError("reduce cannot be " + name + ". Choose sum, prod, max, min or last");
}

const Shape& second_shape(const Request& request, const std::string& input) {
  if (request.shapes.size() > 1) return request.shapes[1];
  throw InputError("the shape of the " + input + " is missing. Give it as a second --shape");
}

int axis_of(const Request& request) { return request.settings.small("axis", -1); }

Operator gather(const Request& request) {
  return ops::gather(request.shapes[0], second_shape(request, "indices"), request.type,
                     axis_of(request), request.target);
}

Operator scatter(const Request& request) {
  return ops::scatter(request.shapes[0], second_shape(request, "indices"), request.type,
                      axis_of(request), reducer_of(request), request.target);
}

Operator segment_reduce(const Request& request) {
  const Shape& offsets = second_shape(request, "offsets");
  if (offsets.size() != 1) throw InputError("the offsets must have one dimension");
  return ops::segment_reduce(request.shapes[0], offsets[0], request.type, axis_of(request),
                             reducer_of(request), request.target);
}

Operator segment_reduce_by_ids(const Request& request) {
  const auto segments = request.settings.integer("segments");
  if (!segments) throw InputError("the number of segments is missing. Give --set segments=N");
  return ops::segment_reduce_by_ids(request.shapes[0], *segments, request.type, axis_of(request),
                                    reducer_of(request), request.target);
}

Operator topk(const Request& request) {
  return ops::topk(request.shapes[0], request.type,
                   {.k = request.settings.integer("k").value_or(1),
                    .axis = axis_of(request),
                    .largest = request.settings.small("largest", 1) != 0},
                   request.target);
}

ops::SortOptions order_of(const Request& request) {
  return {.axis = axis_of(request), .descending = request.settings.small("descending", 0) != 0};
}

Operator sort(const Request& request) {
  return ops::sort(request.shapes[0], request.type, order_of(request), request.target);
}

Operator argsort(const Request& request) {
  return ops::argsort(request.shapes[0], request.type, order_of(request), request.target);
}

Operator gate_experts(const Request& request) {
  return ops::gate_experts(request.shapes[0], request.type,
                           request.settings.integer("k").value_or(1), request.target);
}

Operator transpose(const Request& request) {
  const std::vector<int> axes = request.settings.list("axes").value_or(std::vector<int>());
  return ops::transpose(request.shapes[0], request.type, axes, request.target);
}

Operator symmetrize(const Request& request) {
  return ops::symmetrize(request.shapes[0], request.type, request.target);
}

const Family family{
    {"argsort", argsort},
    {"gate_experts", gate_experts},
    {"gather", gather},
    {"scatter", scatter},
    {"segment_reduce", segment_reduce},
    {"segment_reduce_by_ids", segment_reduce_by_ids},
    {"sort", sort},
    {"topk", topk},
    {"transpose", transpose},
    {"symmetrize", symmetrize},
};

}  // namespace
}  // namespace warpfold::by_name
