#include "warpfold/ops/products.h"
#include "schedules/named/table.h"
#include "warpfold/error.h"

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

const Family family{
    {"matmul", matmul},
    {"tropical_matmul", tropical_matmul},
    {"tropical_matmul_backward", tropical_matmul_backward},
};

}  // namespace
}  // namespace warpfold::by_name
