// Attention as its plain formula, from which the automatic schedule derives one pass.
#include "warpfold/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "arith/simplify.h"
#include "tensor/index.h"
#include "warpfold/error.h"

namespace warpfold::ops {
namespace {

void need(bool holds, const std::string& what) {
  if (!holds) throw InputError("attention needs " + what);
}

class Attention {
 public:
  Attention(const Shape& queries, const Shape& keys, const Shape& values, DType type,
            const AttentionOptions& options)
      : options_(options),
        wide_(type == f64 ? f64 : f32),
        q_(input("q", queries, type)),
        k_(input("k", keys, type)),
        v_(input("v", values, type)) {
    need(type.is_float() && type.bits >= 16, "f16, bf16, f32 or f64, not " + type.name());
    need(q_.rank() == 4 && k_.rank() == 4 && v_.rank() == 4,
         "q, k and v of four axes: [batch, heads, length, width]");
    need(queries[3].constant() > 0 && values[3].constant() > 0, "constant widths above 0");
    need(options.window >= 0, "a window that is not negative");
    need(options.soft_cap >= 0 && std::isfinite(options.soft_cap), "a finite soft cap above 0");
    need_that(queries[3] == keys[3], "q and k of one width");
    for (int d = 0; d < 3; ++d)
      need_that(keys[d] == values[d], "k and v alike but for their widths");
    if (queries[1].node() != keys[1].node()) {
      const auto heads = queries[1].constant();
      const auto shared_heads = keys[1].constant();
      need(heads && shared_heads > 0 && *heads % *shared_heads == 0,
           "as many heads in q as in k, or a constant multiple");
      group_ = std::max<std::int64_t>(*heads / *shared_heads, 1);
    }
    const std::optional<Shape>& table = options.page_table;
    need(!table || (table->size() == 2 && keys[2].constant()),
         "a page table of [batch, pages], and pages of a constant size");
    need_that(queries[0] == (table ? *table : keys)[0],
              table ? "q and the page table of one batch size" : "q and k of one batch size");
    shape_ = replaced(queries, 3, table ? (*table)[1] * keys[2] : keys[2]);
    need_that(shape_[3] > 0, "at least one key");
    if (options.mask) mask_ = broadcast_input("mask", *options.mask, boolean);
    if (options.bias) bias_ = broadcast_input("bias", *options.bias, type);
    if (options.lengths) lengths_ = input("lengths", {queries[0]}, i32);
    if (table) table_ = input("page_table", *table, i32);
  }

  Operator scheduled(const Target& target) {
    const Tensor scores = compute("scores", shape_, [&](const Index& i) { return score(i); });
    const Shape rows = part(shape_, 0, 3);
    const Var j = reduce_axis("j", shape_[3]);
    const Tensor peak = compute("peak", rows, [&](const Index& i) {
      const Expr top = reduce(Reducer::max_number(wide_), {scores(joined(i, {j}))}, j)[0];
      return select(top > lowest(wide_), top, 0);
    });
    const auto weight = [&](const Index& row) {
      return fast_exp(scores(joined(row, {j})) - peak(row));
    };
    const Tensor total =
        compute("total", rows, [&](const Index& i) { return reduce_sum(weight(i), j); });
    parameters_.emplace_back(
        compute("attention", joined(rows, {v_.shape()[3]}), [&](const Index& i) {
          const Index row = part(i, 0, 3);
          const Expr sum = reduce_sum(weight(row) * at_key(v_, i, j, i[3]), j);
          return cast(q_.type(), sum / select(total(row) == 0, 1, total(row)));
        }));
    Operator op = auto_schedule(parameters_, target);
    for (Variant variant : op.variants()) {
      for (const Expr& condition : assumptions_) variant.schedule.assume(condition);
    }
    return op;
  }

 private:
  Tensor input(const std::string& name, const Shape& shape, DType type) {
    return parameters_.emplace_back(placeholder(name, shape, type)).tensor;
  }

  Tensor broadcast_input(const std::string& name, const Shape& shape, DType type) {
    need(shape.size() <= 4, "a " + name + " of at most four dimensions");
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (shape[d].constant() == 1) continue;
      need_that(shape[d] == shape_[4 - shape.size() + d],
                "a " + name + " whose sizes are 1 or those of [batch, heads, queries, keys]");
    }
    return input(name, shape, type);
  }

  // What the sizes do not decide is left for each call to check.
  void need_that(const Expr& condition, const std::string& what) {
    const std::optional<std::int64_t> known = arith::simplify(condition).constant();
    need(known != 0, what);
    if (!known) assumptions_.push_back(condition);
  }

  static Expr broadcast(const Tensor& tensor, const Index& score) {
    Index i = part(score, 4 - tensor.rank());
    for (int d = 0; d < tensor.rank(); ++d) {
      if (tensor.shape()[d].constant() == 1) i[d] = 0;
    }
    return tensor(i);
  }

  Expr at_key(const Tensor& cache, const Index& query, const Expr& j, const Expr& d) const {
    const Expr head = query[1] / group_;
    const Expr& page = k_.shape()[2];
    return cast(wide_, options_.page_table ? cache(table_(query[0], j / page), head, j % page, d)
                                           : cache(query[0], head, j, d));
  }

  Expr score(const Index& i) const {
    const Expr& j = i[3];
    const Var d = reduce_axis("d", q_.shape()[3]);
    const auto width = static_cast<double>(*q_.shape()[3].constant());
    Expr value = reduce_sum(cast(wide_, q_(replaced(i, 3, d))) * at_key(k_, i, j, d), d) *
                 options_.scale.value_or(1 / std::sqrt(width));
    if (options_.soft_cap > 0) value = tanh(value / options_.soft_cap) * options_.soft_cap;
    if (options_.bias) value = value + cast(wide_, broadcast(bias_, i));

    const Expr keys =
        options_.lengths ? min(cast(index_type, lengths_(i[0])), shape_[3]) : shape_[3];
    const Expr position = options_.align_to_last_key ? i[2] + keys - shape_[2] : i[2];
    Expr seen = options_.lengths ? j < keys : true;
    if (options_.causal) seen = arith::both(seen, j <= position);
    if (options_.window > 0) {
      // No tensor is so long, and a longer window would overflow.
      const std::int64_t reach = std::min(options_.window, std::int64_t{1} << 60);
      seen = arith::both(seen, position - reach < j && j < position + reach);
    }
    if (options_.mask) seen = arith::both(seen, broadcast(mask_, i));
    return ir::is_true(seen) ? value : select(seen, value, lowest(wide_));
  }

  const AttentionOptions& options_;
  const DType wide_;
  std::vector<Parameter> parameters_;
  std::vector<Expr> assumptions_;
  Tensor q_, k_, v_, mask_, bias_, lengths_, table_;
  std::int64_t group_ = 1;  // Heads of q for each of k.
  Shape shape_;             // Of the scores.
};

}  // namespace

Operator attention(const Shape& q, const Shape& k, const Shape& v, DType type,
                   const AttentionOptions& options, const Target& target) {
  return Attention(q, k, v, type, options).scheduled(target);
}

}  // namespace warpfold::ops
