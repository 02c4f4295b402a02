// Matrix products over any semiring: their definitions, and a variant for each range of sizes.
#include "warpfold/ops/products.h"

#include <algorithm>
#include <limits>

#include "schedules/automatic/products/tiles.h"
#include "schedules/operators/products/factors.h"
#include "warpfold/error.h"

namespace warpfold::ops {
namespace {

constexpr int gpu_vector = 4;
constexpr int cpu_steps = 4;  // Of the depth, in an unrolled loop.
// Too few to fill a device with its largest tiles.
constexpr std::int64_t few_gpu_rows = 256;

// What one variant assumes of the run-time sizes.
struct Bounds {
  std::int64_t rows = 0;
  std::int64_t depth = 0;
  bool whole_vectors = false;
  std::int64_t depth_factor = 1;
};

// Over (value, k). In order of k, a later term wins only if it changes the value.
Reducer with_position(const Semiring& semiring, DType position, bool ordered) {
  const auto combine = [&](const Tuple& a, const Tuple& b) {
    const Expr value = semiring.plus(a[0], b[0]);
    const Expr kept = ordered ? a[1] : select(value != b[0], a[1], min(a[1], b[1]));
    return Tuple{value, select(value != a[0], b[1], kept)};
  };
  return {{semiring.zero, cast(position, -1)},
          combine,
          ordered ? Symmetry::ordered : Symmetry::commutative};
}

class Matmul {
 public:
  Matmul(const Factors& factors, Semiring semiring, Target target)
      : f_(factors),
        type_(factors.type),
        semiring_(std::move(semiring)),
        target_(std::move(target)),
        a_(placeholder("a", factors.a, type_)),
        b_(placeholder("b", factors.b, type_)) {
    if (!semiring_.zero.defined() || !semiring_.plus || !semiring_.times) {
      throw InputError("a semiring needs a zero, a plus and a times");
    }
    fold_rows();
  }

  Matmul(const Factors& factors, Target target)
      : Matmul(factors, Semiring::sum_product(factors.type), std::move(target)) {
    multiplies_and_adds_ = type_.is_float();
  }

  // Replaces b by a packed form, and returns the operator that makes it.
  Operator prepack() {
    const Factor& b = f_.b;
    const Tensor source = b_;
    const int rank = static_cast<int>(b.batch.size());
    width_ = target_.is_gpu() ? 1 : panel_width(b.outer, wide(), target_);
    Shape shape = b.batch;
    if (target_.is_gpu()) {
      shape.insert(shape.end(), {b.depth, b.outer});
    } else {
      const auto columns = b.outer.constant();
      shape.insert(shape.end(),
                   {columns ? (*columns + width_ - 1) / width_ : ceil_div(b.outer, width_), b.depth,
                    width_});
    }
    const Tensor packed = compute("packed", shape, [&](const Index& i) {
      const Expr j = target_.is_gpu() ? i.back() : i[rank] * width_ + i.back();
      const Index at = b.index({i.begin(), i.begin() + rank}, j, i[i.size() - 2]);
      return select(j < b.outer, source(at), cast(type_, 0));
    });
    b_ = placeholder("packed", shape, type_);
    return auto_schedule({source, packed}, target_);
  }

  Operator build(const Epilogue& epilogue, bool argmax) const {
    std::vector<Variant> variants;
    for (const Bounds& bounds : ladder()) variants.push_back(variant(bounds, epilogue, argmax));
    return Operator(std::move(variants));
  }

 private:
  DType wide() const { return semiring_.zero.type(); }
  bool is_packed() const { return width_ > 0; }

  // The batch axes that b lacks join the rows, so that all of them share each block of b.
  void fold_rows() {
    Shape sizes = f_.a.batch;
    sizes.push_back(f_.a.outer);
    const int first = f_.batch_rank + 1 - static_cast<int>(sizes.size());
    const auto shares_b = [&](int d) {
      const int own = d - (f_.batch_rank - static_cast<int>(f_.b.batch.size()));
      return own < 0 || f_.b.batch[own].constant() == 1;
    };
    for (int d = f_.batch_rank; d >= first && !f_.a.is_vector; --d) {
      const Expr& size = sizes[d - first];
      if (size.constant() == 1) continue;
      if (d < f_.batch_rank && (!shares_b(d) || rows_.constant().value_or(0) < 1 ||
                                (!f_.a.depth_last && rows_.constant() != 1))) {
        break;
      }
      const std::int64_t stride = *rows_.constant();
      row_axes_.insert(row_axes_.begin(), d);
      row_strides_.insert(row_strides_.begin(), stride);
      rows_ = size.constant() ? Expr(*size.constant() * stride)
              : stride == 1   ? size
                              : size * stride;
    }
    if (row_axes_.empty() && !f_.a.is_vector) {
      row_axes_ = {f_.batch_rank};
      row_strides_ = {1};
    }
  }

  // An index into the product, with these rows unfolded into it.
  Index with_row(Index i, const Expr& row) const {
    for (std::size_t n = 0; n < row_axes_.size(); ++n) {
      i[row_axes_[n]] = (n == 0 ? row : row % row_strides_[n - 1]) / row_strides_[n];
    }
    return i;
  }

  Expr operand(const Expr& element) const {
    const Expr value = cast(wide(), element);
    return semiring_.encode ? semiring_.encode(value) : value;
  }

  Tensor left() const {
    Shape shape(f_.batch_rank - f_.a.batch.size(), 1);
    shape.insert(shape.end(), f_.a.batch.begin(), f_.a.batch.end());
    shape.push_back(1);
    for (const int d : row_axes_) shape[d] = 1;
    shape.back() = rows_;
    shape.push_back(f_.a.depth);
    return compute("left", shape, [&](const Index& i) {
      Index at = f_.batch_of(i);
      at.push_back(0);
      at = with_row(at, i[f_.batch_rank]);
      return operand(a_(f_.a.index(f_.a.broadcast(f_.batch_of(at)), at.back(), i.back())));
    });
  }

  Tensor right() const {
    Shape shape = f_.b.batch;
    shape.insert(shape.end(), {f_.b.depth, f_.b.outer});
    return compute("right", shape, [&](const Index& i) {
      Index at(i.begin(), i.end() - 2);
      const Expr& k = i[i.size() - 2];
      const Expr& j = i.back();
      if (!is_packed()) return operand(b_(f_.b.index(at, j, k)));
      if (target_.is_gpu()) return operand(b_(i));
      at.insert(at.end(), {j / width_, k, j % width_});
      return operand(b_(at));
    });
  }

  Expr term(const Product& product, const Index& i, const Expr& k) const {
    Index at = f_.batch_of(i);
    for (int d = 0; d < f_.batch_rank; ++d) {
      if (product.left.stage.shape()[d].constant() == 1) at[d] = 0;
    }
    Expr row = 0;
    for (std::size_t n = 0; n < row_axes_.size(); ++n)
      row = row + i[row_axes_[n]] * row_strides_[n];
    at.insert(at.end(), {row, k});
    Index other = f_.b.broadcast(f_.batch_of(i));
    other.insert(other.end(), {k, f_.column_of(i)});
    return semiring_.times(product.left.stage(at), product.right.stage(other));
  }

  Expr decoded(const Expr& sum) const { return semiring_.decode ? semiring_.decode(sum) : sum; }

  // The sizes that must be multiples of a vector for a GPU to move whole ones.
  Shape vector_sizes() const { return {a_.shape().back(), b_.shape().back(), f_.b.outer}; }

  std::vector<Bounds> ladder() const {
    std::vector<Bounds> all;
    const auto is_fixed = [](const Expr& size) { return size.constant().has_value(); };
    const bool vectors = target_.is_gpu() && !std::ranges::all_of(vector_sizes(), is_fixed);
    if (!is_fixed(rows_) && f_.b.outer.constant().value_or(most_skinny + 1) > most_skinny) {
      all.push_back({.rows = 1, .whole_vectors = vectors});
      if (!is_packed() || target_.is_gpu()) all.push_back({most_skinny, 0, vectors});
    }
    if (!is_fixed(rows_) && target_.is_gpu()) all.push_back({few_gpu_rows, 0, vectors});
    if (vectors) all.push_back({.whole_vectors = true});
    if (!target_.is_gpu() && !is_fixed(f_.a.depth)) {
      all.push_back({.depth = most_shallow_depth, .depth_factor = cpu_steps});
      all.push_back({.depth = most_block_depth, .depth_factor = cpu_steps});
      all.push_back({.depth = most_block_depth});
    }
    all.emplace_back();
    return all;
  }

  Product describe(const Bounds& bounds) const {
    const auto whole = [&](const Expr& size) {
      return size.constant() ? *size.constant() % gpu_vector == 0 : bounds.whole_vectors;
    };
    const bool plain = wide() == type_ && !semiring_.encode;
    const bool one_column = f_.b.outer.constant() == 1;
    Product product{.left = {left(), f_.a.depth_last || f_.a.outer.constant() == 1,
                             whole(a_.shape().back()), plain, bounds.rows},
                    .right = {right(), one_column || (f_.b.depth_last && !is_packed()),
                              whole(b_.shape().back()), plain},
                    .row_axes = row_axes_,
                    .stores_vectors = whole(f_.b.outer),
                    .most_depth = bounds.depth,
                    .depth_factor = bounds.depth_factor,
                    .in_panels = is_packed() && !target_.is_gpu(),
                    .source_bytes = type_.bytes()};
    if (f_.b.outer.node() == rows_.node()) product.right.most = bounds.rows;
    if (!f_.b.is_vector) product.column_axes = {static_cast<int>(f_.shape.size()) - 1};
    product.temporaries = multiplies_and_adds_ ? 0 : 4;
    product.fused = multiplies_and_adds_;
    return product;
  }

  std::vector<Tensor> sums(const Product& product, const Epilogue& epilogue) const {
    const Var k = reduce_axis("k", f_.a.depth);
    const Reducer plus(
        {semiring_.zero},
        [&](const Tuple& a, const Tuple& b) { return Tuple{semiring_.plus(a[0], b[0])}; },
        Symmetry::commutative);
    return compute("matmul", f_.shape, [&](const Index& i) {
      const Expr sum = decoded(reduce(plus, {term(product, i, k)}, k)[0]);
      return Tuple{
          cast(epilogue.type.value_or(type_), epilogue.apply ? epilogue.apply(sum, i) : sum)};
    });
  }

  std::vector<Tensor> sums_and_positions(const Product& product, DType position) const {
    const Var k = reduce_axis("k", f_.a.depth);
    const Reducer plus = with_position(semiring_, position, product.ordered);
    return compute("matmul", f_.shape, [&](const Index& i) {
      const Tuple best = reduce(plus, {term(product, i, k), cast(position, k)}, k);
      const Expr value = decoded(best[0]);
      return Tuple{cast(type_, value), cast(i64, select(value == semiring_.zero, -1, best[1]))};
    });
  }

  Variant variant(const Bounds& bounds, const Epilogue& epilogue, bool argmax) const {
    Product product = describe(bounds);
    const DType position = wide().bytes() > i32.bytes() ? i64 : i32;
    if (argmax) {
      const auto is_skinny = [](const Expr& n) {
        return n.constant().value_or(most_skinny + 1) <= most_skinny;
      };
      product.ordered = !is_skinny(bounds.rows > 0 ? bounds.rows : rows_) && !is_skinny(f_.b.outer);
      product.accumulators = 2;
      product.temporaries = 3;
    }
    const std::vector<Tensor> outputs =
        argmax ? sums_and_positions(product, position) : sums(product, epilogue);
    product.result = outputs[0];

    Schedule s(outputs);
    tile_product(s, product, target_);
    if (argmax && position == i32) s.assume(f_.a.depth <= std::numeric_limits<std::int32_t>::max());
    if (bounds.rows > 0) s.assume(rows_ <= bounds.rows);
    if (bounds.depth > 0) s.assume(f_.a.depth <= bounds.depth);
    if (bounds.depth_factor > 1) s.assume(f_.a.depth % bounds.depth_factor == 0);
    for (const Expr& size : bounds.whole_vectors ? vector_sizes() : Shape()) {
      if (!size.constant()) s.assume(size % gpu_vector == 0);
    }
    std::vector<Parameter> parameters{a_, b_};
    parameters.insert(parameters.end(), epilogue.inputs.begin(), epilogue.inputs.end());
    parameters.insert(parameters.end(), outputs.begin(), outputs.end());
    return {s, parameters};
  }

  FactorPair f_;
  DType type_;
  Semiring semiring_;
  Target target_;
  Tensor a_;
  Tensor b_;
  bool multiplies_and_adds_ = false;  // In one instruction.
  int width_ = 0;  // Of the panels of a packed b; 1 on a GPU, which takes it row-major.
  // The product's axes that make up its rows, outermost first.
  std::vector<int> row_axes_;
  std::vector<std::int64_t> row_strides_;
  Expr rows_ = 1;
};

}  // namespace

Operator matmul(const Factors& factors, const Target& target, const Epilogue& epilogue) {
  return Matmul(factors, target).build(epilogue, false);
}

Operator matmul(const Factors& factors, const Semiring& semiring, const Target& target,
                const Epilogue& epilogue) {
  return Matmul(factors, semiring, target).build(epilogue, false);
}

Prepacked prepacked_matmul(const Factors& factors, const Target& target, const Epilogue& epilogue) {
  Matmul product(factors, target);
  Operator pack = product.prepack();
  return {std::move(pack), product.build(epilogue, false)};
}

Operator matmul_with_argmax(const Factors& factors, const Semiring& semiring,
                            const Target& target) {
  return Matmul(factors, semiring, target).build({}, true);
}

}  // namespace warpfold::ops
