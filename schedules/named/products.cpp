// Products and attention, by name.
#include <algorithm>

#include "schedules/named/table.h"
#include "warpfold/error.h"
#include "warpfold/ops/attention.h"
#include "warpfold/ops/inference.h"
#include "warpfold/ops/products.h"

namespace warpfold::by_name {
namespace {

// Without a shape of its own, b makes the product square.
ops::Factors factors_of(const Request& request) {
  ops::Factors factors{.a = request.shapes[0],
                       .type = request.type,
                       .transpose_a = request.settings.small("transpose_a", 0) != 0,
                       .transpose_b = request.settings.small("transpose_b", 0) != 0};
  factors.b = request.shapes[std::min<std::size_t>(request.shapes.size() - 1, 1)];
  if (request.shapes.size() == 1 && factors.b.size() > 1 &&
      factors.transpose_a == factors.transpose_b) {
    std::swap(factors.b.back(), factors.b[factors.b.size() - 2]);
  }
  return factors;
}

ops::Semiring semiring_of(const Request& request) {
  const std::string name = request.settings.text("semiring").value_or("max_plus");
  if (name == "max_plus") return ops::Semiring::max_plus(request.type);
  if (name == "min_plus") return ops::Semiring::min_plus(request.type);
  if (name == "max_mul") return ops::Semiring::max_mul(request.type);
  throw InputError("there is no semiring " + name + ". Choose max_plus, min_plus or max_mul");
}

Operator matmul(const Request& request) { return ops::matmul(factors_of(request), request.target); }

Operator tropical_matmul(const Request& request) {
  const ops::Factors factors = factors_of(request);
  const ops::Semiring semiring = semiring_of(request);
  return request.settings.small("argmax", 0) != 0
             ? ops::matmul_with_argmax(factors, semiring, request.target)
             : ops::matmul(factors, semiring, request.target);
}

Operator tropical_matmul_backward(const Request& request) {
  return ops::matmul_backward(factors_of(request), semiring_of(request), request.target);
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

// A shape that is left out is the one before it. Those after the third are of the mask, the bias,
// the lengths and the page table, of which all but the mask have a setting.
Operator attention(const Request& request) {
  const std::vector<Shape>& shapes = request.shapes;
  const auto shape = [&](std::size_t i) { return shapes[std::min(i, shapes.size() - 1)]; };
  const auto is_set = [&](const char* key) { return request.settings.small(key, 0) != 0; };
  ops::AttentionOptions options{.causal = is_set("causal"),
                                .scale = request.settings.real("scale"),
                                .window = request.settings.integer("window").value_or(0),
                                .soft_cap = request.settings.real("soft_cap").value_or(0),
                                .align_to_last_key = is_set("align_to_last_key"),
                                .lengths = is_set("lengths")};
  std::size_t left = shapes.size();
  const auto take_last = [&](const char* name) {
    if (left <= 3) throw InputError(std::string("attention needs the shape of its ") + name);
    return shapes[--left];
  };
  if (is_set("paged")) options.page_table = take_last("page table");
  if (options.lengths) take_last("lengths");
  if (is_set("bias")) options.bias = take_last("bias");
  if (left > 3) options.mask = take_last("mask");
  return ops::attention(shape(0), shape(1), shape(2), request.type, options, request.target);
}

const Family family{
    {"matmul", matmul},
    {"tropical_matmul", tropical_matmul},
    {"tropical_matmul_backward", tropical_matmul_backward},
    {"int4_matvec", int4_matvec},
    {"attention", attention},
};

}  // namespace
}  // namespace warpfold::by_name
