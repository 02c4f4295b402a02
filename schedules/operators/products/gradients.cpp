// The backward pass of a product whose sum picks one term: each gradient goes to that term's
// factors.
#include "schedules/operators/products/factors.h"
#include "warpfold/error.h"
#include "warpfold/ops/products.h"

namespace warpfold::ops {

Operator matmul_backward(const Factors& factors, const Semiring& semiring, const Target& target) {
  if (!semiring.zero.defined() || !semiring.slopes) {
    throw InputError("the backward pass needs a semiring with a zero and slopes");
  }
  const FactorPair f(factors);
  const DType wide = semiring.zero.type();
  const Tensor a = placeholder("a", factors.a, factors.type);
  const Tensor b = placeholder("b", factors.b, factors.type);
  const Tensor argmax = placeholder("argmax", f.shape, i64);
  const Tensor gradient = placeholder("gradient", f.shape, factors.type);

  const auto gradient_of = [&](bool left) {
    const StoredFactor& own = left ? f.a : f.b;
    const StoredFactor& other = left ? f.b : f.a;
    return compute(left ? "gradient_a" : "gradient_b", own.stored, [&](const Index& i) {
      // The updates run along the product's axes that this operand lacks or is broadcast over.
      std::vector<Var> axes;
      Index at;
      const auto add_axis = [&](const Expr& size) {
        return axes.emplace_back(reduce_axis("n", size));
      };
      for (int d = 0; d < f.batch_rank; ++d) {
        const int e = d - f.batch_rank + static_cast<int>(own.batch.size());
        at.push_back(e >= 0 && own.batch[e].constant() != 1 ? i[e] : add_axis(f.shape[d]));
      }
      const Expr mine = own.is_vector ? Expr(0) : i[i.size() - (own.depth_last ? 2 : 1)];
      const Expr theirs = add_axis(other.outer);
      const Expr& row = left ? mine : theirs;
      const Expr& column = left ? theirs : mine;
      const Index batch = at;
      if (!f.a.is_vector) at.push_back(row);
      if (!f.b.is_vector) at.push_back(column);

      const Expr k = argmax(at);
      const Tuple slopes =
          semiring.slopes(cast(wide, a(f.a.index(f.a.broadcast(batch), row, k))),
                          cast(wide, b(f.b.index(f.b.broadcast(batch), column, k))));
      if (slopes.size() != 2) throw InputError("a semiring's slopes are two: by a and by b");
      const Expr update = cast(wide, gradient(at)) * slopes[left ? 0 : 1];
      const Expr& depth = i[i.size() - (own.depth_last ? 1 : 2)];
      return cast(factors.type,
                  scatter(Reducer::sum(wide), {update}, axes, {{depth, k}}, {.where = k != -1})[0]);
    });
  };
  return auto_schedule({a, b, argmax, gradient, gradient_of(true), gradient_of(false)}, target);
}

}  // namespace warpfold::ops
