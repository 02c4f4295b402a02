#include <algorithm>
#include <numeric>

#include "warpfold/ops/transposes.h"

namespace warpfold::ops {

Operator transpose(const Shape& shape, DType type, const std::vector<int>& axes,
                   const Target& target) {
  const auto rank = static_cast<int>(shape.size());
  std::vector<int> reversed(rank);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  std::vector<int> order = axes.empty() ? reversed : axes;
  for (int& axis : order) axis += axis < 0 ? rank : 0;
  if (!std::ranges::is_permutation(order, reversed)) {
    throw InputError("transpose needs each of its input's " + std::to_string(rank) + " axes once");
  }
  Shape permuted;
  for (const int axis : order) permuted.push_back(shape[axis]);
  const Tensor x = placeholder("x", shape, type);
  const Tensor y = compute("transpose", permuted, [&](const std::vector<Expr>& index) {
    std::vector<Expr> source(rank);
    for (int d = 0; d < rank; ++d) source[order[d]] = index[d];
    return x(source);
  });
  return auto_schedule({x, y}, target);
}

Operator symmetrize(const Shape& shape, DType type, const Target& target) {
  const Tensor x = placeholder("x", shape, type);
  const std::size_t rank = shape.size();
  if (rank < 2 || shape[rank - 1].to_string() != shape[rank - 2].to_string()) {
    throw InputError("symmetrize needs a square matrix: its last two sizes must be the same");
  }
  if (!type.part().is_float()) {
    throw InputError("symmetrize needs floats or complex numbers, not " + type.name());
  }
  const Tensor y = compute("symmetrize", shape, [&](const std::vector<Expr>& index) {
    std::vector<Expr> mirror = index;
    std::swap(mirror[rank - 1], mirror[rank - 2]);
    return (x(index) + conj(x(mirror))) * 0.5;
  });
  return auto_schedule({x, y}, target);
}

}  // namespace warpfold::ops
