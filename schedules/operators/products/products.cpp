// The definitions of matrix products over any semiring.
#include "warpfold/ops/products.h"

#include <limits>

#include "schedules/automatic/constants.h"
#include "schedules/automatic/products/tiles.h"
#include "schedules/operators/products/factors.h"
#include "warpfold/error.h"

namespace warpfold::ops {
namespace {

struct Matmul {
  Matmul(const Factors& factors, Semiring arithmetic)
      : f(factors),
        semiring(std::move(arithmetic)),
        a(placeholder("a", factors.a, factors.type)),
        b(placeholder("b", factors.b, factors.type)),
        k(reduce_axis("k", f.a.depth)) {
    if (!semiring.zero.defined() || !semiring.plus || !semiring.times) {
      throw InputError("a semiring needs a zero, a plus and a times");
    }
  }

  Expr term(const Index& i) const {
    const auto operand = [&](const Tensor& source, const StoredFactor& factor, const Expr& outer) {
      const Index at = factor.index(factor.broadcast(f.batch_of(i)), outer, k);
      const Expr value = cast(semiring.zero.type(), source(at));
      return semiring.encode ? semiring.encode(value) : value;
    };
    return semiring.times(operand(a, f.a, f.row_of(i)), operand(b, f.b, f.column_of(i)));
  }

  Expr decoded(const Expr& sum) const { return semiring.decode ? semiring.decode(sum) : sum; }

  Tensor sums(const Epilogue& epilogue) const {
    const auto plus = [&](const Tuple& x, const Tuple& y) {
      return Tuple{semiring.plus(x[0], y[0])};
    };
    const Reducer reducer({semiring.zero}, plus, Symmetry::commutative);
    return compute("matmul", f.shape, [&](const Index& i) {
      const Expr sum = decoded(reduce(reducer, {term(i)}, k)[0]);
      return cast(epilogue.type.value_or(a.type()), epilogue.apply ? epilogue.apply(sum, i) : sum);
    });
  }

  std::vector<Parameter> parameters(const Epilogue& epilogue) const {
    std::vector<Parameter> all{a, b};
    all.insert(all.end(), epilogue.inputs.begin(), epilogue.inputs.end());
    all.emplace_back(sums(epilogue));
    return all;
  }

  // A reducer that meets the terms in order is cheaper, as a later term wins only if it changes the
  // value. But a skinny product has little to do in parallel unless it may reorder them.
  std::vector<Variant> with_argmax(bool ordered, const Target& target) const {
    const DType position = semiring.zero.type().bytes() > i32.bytes() ? i64 : i32;
    const auto combine = [&](const Tuple& x, const Tuple& y) {
      const Expr value = semiring.plus(x[0], y[0]);
      const Expr kept = ordered ? x[1] : select(value != y[0], x[1], min(x[1], y[1]));
      return Tuple{value, select(value != x[0], y[1], kept)};
    };
    const Reducer reducer({semiring.zero, cast(position, -1)}, combine,
                          ordered ? Symmetry::ordered : Symmetry::commutative);
    const std::vector<Tensor> outputs = compute("matmul", f.shape, [&](const Index& i) {
      const Tuple best = reduce(reducer, {term(i), cast(position, k)}, k);
      const Expr value = decoded(best[0]);
      return Tuple{cast(a.type(), value), cast(i64, select(value == semiring.zero, -1, best[1]))};
    });
    std::vector<Variant> variants =
        auto_schedule({a, b, outputs[0], outputs[1]}, target).variants();
    for (Variant& variant : variants) {
      if (position != i32) break;
      variant.schedule.assume(f.a.depth <= std::numeric_limits<std::int32_t>::max());
    }
    return variants;
  }

  FactorPair f;
  Semiring semiring;
  Tensor a;
  Tensor b;
  Var k;
};

}  // namespace

Tensor matmul_of(const Tensor& a, const Tensor& b, DType result_type) {
  const DType type = (Var("a", a.type()) * Var("b", b.type())).type();
  Matmul product({a.shape(), b.shape(), type}, Semiring::sum_product(type));
  product.a = a;
  product.b = b;
  return product.sums({.type = result_type});
}

Operator matmul(const Factors& factors, const Target& target, const Epilogue& epilogue) {
  return matmul(factors, Semiring::sum_product(factors.type), target, epilogue);
}

Operator matmul(const Factors& factors, const Semiring& semiring, const Target& target,
                const Epilogue& epilogue) {
  return auto_schedule(Matmul(factors, semiring).parameters(epilogue), target);
}

Prepacked prepacked_matmul(const Factors& factors, const Target& target, const Epilogue& epilogue) {
  const Matmul product(factors, Semiring::sum_product(factors.type));
  return auto_schedule_prepacked(product.parameters(epilogue), product.b, target);
}

Operator matmul_with_argmax(const Factors& factors, const Semiring& semiring,
                            const Target& target) {
  const Matmul product(factors, semiring);
  const FactorPair& f = product.f;
  Expr rows = f.a.outer;
  for (const Expr& size : f.b.batch.empty() ? f.a.batch : Shape()) rows = size * rows;
  const auto is_skinny = [](const Expr& size) {
    return size.constant().value_or(most_skinny + 1) <= most_skinny;
  };
  const bool skinny = is_skinny(rows) || is_skinny(f.b.outer);
  std::vector<Variant> variants = product.with_argmax(!skinny, target);
  if (skinny || rows.constant()) return Operator(std::move(variants));
  std::vector<Variant> few_rows = product.with_argmax(false, target);
  for (Variant& variant : few_rows) variant.schedule.assume(rows <= most_skinny);
  variants.insert(variants.begin(), few_rows.begin(), few_rows.end());
  return Operator(std::move(variants));
}

}  // namespace warpfold::ops
