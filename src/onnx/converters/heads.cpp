// Attention and rotary embeddings as plain definitions, from which the automatic schedule derives
// one pass over the keys.
#include "arith/simplify.h"
#include "onnx/converters/attention.h"
#include "onnx/converters/rows.h"

namespace warpfold::graph::onnx {

Tensor split_heads(const Call& c, const Tensor& x, std::int64_t heads) {
  expect(x.rank() == 3, "an input must have three axes");
  const Shape& old = x.shape();
  c.sizes.require(modest(heads) > 0 && old[2] % heads == 0,
                  "its last axis does not divide into heads");
  return c.transpose(c.reshape(x, {old[0], old[1], heads, old[2] / heads}), {0, 2, 1, 3});
}

Tensor after_past(const Call& c, std::size_t input, const Tensor& x) {
  if (!c.has(input)) return x;
  expect(c[input].rank() == 4, "its past must have four axes");
  return c.concat({c[input], x}, 2);
}

Tensor with_rows(const Call& c, const Shape& shape, const Body& cache, const Tensor& rows, int axis,
                 const Body& position) {
  return c.compute(shape, [&](const Index& i) {
    const Var row = reduce_axis("row", rows.shape()[axis]);
    const Index from = replaced(i, axis, row);
    return scatter(Reducer::last(rows.type()), {rows(from), true}, row, {{i[axis], position(from)}},
                   {.initial = {cache(i), true}})[0];
  });
}

Tensor rotate(const Call& c, const Tensor& x, const Expr& half, bool interleaved,
              const std::function<Expr(bool, const Index&)>& table) {
  const Expr turned = c.sizes.simplify(2 * half);
  c.sizes.require(half >= 0 && turned <= x.shape()[3], "it turns more elements than a head has");
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr pair = interleaved ? i[3] / 2 : i[3] % half;
    const Expr a = widen(x(replaced(i, 3, interleaved ? 2 * pair : pair)));
    const Expr b = widen(x(replaced(i, 3, interleaved ? 2 * pair + 1 : pair + half)));
    const Expr cosine = widen(table(false, {i[0], i[2], pair}));
    const Expr sine = widen(table(true, {i[0], i[2], pair}));
    const Expr is_first = interleaved ? i[3] % 2 == 0 : i[3] < half;
    // Both branches read the same elements, so that no read is conditional.
    const Expr value =
        cast(x.type(), select(is_first, cosine, sine) * a + select(is_first, -sine, cosine) * b);
    return c.sizes.proves(turned == x.shape()[3]) ? value : select(i[3] < turned, value, x(i));
  });
}

Tensor rotate(const Call& c, const Tensor& x, const Tensor& cosines, const Tensor& sines,
              bool interleaved, const Body& position) {
  expect_type(cosines, x);
  expect_type(sines, x);
  expect(cosines.rank() == 2, "its tables must have two axes");
  const Tensor same = c.conform(sines, cosines.shape());
  return rotate(c, x, cosines.shape()[1], interleaved, [&](bool is_sine, const Index& at) {
    return (is_sine ? same : cosines)(position(part(at, 0, 2)), at[2]);
  });
}

Attention::Attention(const Call& c, AttentionInputs inputs)
    : c_(c), in_(std::move(inputs)), real_(in_.in_f64 ? f64 : wide_type(in_.q.type())) {
  const Shape queries = in_.q.shape();
  const Shape keys{queries[0], in_.k.shape()[1], in_.k.shape()[2], queries[3]};
  in_.k = c.conform(in_.k, keys);
  in_.v = c.conform(in_.v, replaced(keys, 3, in_.v.shape()[3]));
  c.sizes.require(keys[1] > 0 && queries[1] % keys[1] == 0, "its heads do not divide into groups");
  group_ = c.sizes.simplify(queries[1] / keys[1]);

  const Shape shape = replaced(queries, 3, keys[2]);
  const Var d = reduce_axis("d", queries[3]);
  scaled_ = c.compute(shape, [&](const Index& i) {
    const Expr term =
        cast(real_, in_.q(replaced(i, 3, d))) * cast(real_, in_.k(i[0], i[1] / group_, i[3], d));
    return reduce_sum(term, d) * (in_.scale ? *in_.scale : 1 / sqrt(cast(real_, queries[3])));
  });
  const double cap = in_.soft_cap;
  capped_ = cap > 0 ? c.map(scaled_, [&](const Expr& x) { return cap * tanh(x / cap); }) : scaled_;
  const Expr hidden = lowest(real_);
  masked_ = c.compute(shape, [&](const Index& i) {
    Expr score = capped_(i);
    if (in_.bias) {
      const Expr bias = cast(real_, in_.bias(i));
      score = select(bias == hidden, hidden, score + bias);
    }
    // Bounds on the key, outermost, let whole tiles be skipped.
    const Expr seen = is_within_bounds(i);
    return ir::is_true(seen) ? score : select(seen, score, hidden);
  });

  const Rows rows = Rows::from_axis(shape, 3);
  peak_ = reduce_rows(c, rows, [&](const Index& i) {
    const Expr top = reduce(Reducer::max_number(real_), {masked_(i)}, rows.along())[0];
    return select(top > hidden, top, 0);
  });
  powers_ =
      c.compute(shape, [&](const Index& i) { return fast_exp(masked_(i) - peak_(part(i, 0, 3))); });
  total_ =
      reduce_rows(c, rows, [&](const Index& i) { return reduce_sum(powers_(i), rows.along()); });
}

Expr Attention::is_within_bounds(const Index& i) const {
  const Expr position = in_.start ? in_.start({i[0]}) + i[2] : i[2];
  Expr seen = in_.length ? i[3] < in_.length({i[0]}) : true;
  if (in_.after) seen = arith::both(seen, i[3] <= position + *in_.after);
  if (in_.before) seen = arith::both(seen, position - *in_.before <= i[3]);
  return seen;
}

Expr Attention::share_of(const Expr& sum, const Index& row) const {
  Expr total = total_(row);
  if (in_.sink) total = total + exp(cast(real_, in_.sink({row[1]})) - peak_(row));
  return select(total_(row) == 0, 0, sum / total);
}

// Whether any query sees a key, for a batch, a head of the values and that key. A weight of 0 would
// not hide a NaN.
Body Attention::shown_values() const {
  const Shape& shape = masked_.shape();
  if (in_.bias) {
    const Tensor shown = c_.compute(part(in_.v.shape(), 0, 3), [&](const Index& i) {
      const std::vector<Var> k = reduce_axes({group_, shape[2]});
      const Index at{i[0], i[1] * group_ + k[0], k[1], i[2]};
      const Expr counts = cast(real_, in_.bias(at)) != lowest(real_);
      return reduce_max(cast(u8, select(is_within_bounds(at), counts, false)), k);
    });
    return [shown](const Index& i) { return shown(i) != 0; };
  }
  return [this, queries = shape[2], keys = shape[3]](const Index& i) {
    const Expr start = in_.start ? in_.start({i[0]}) : 0;
    Expr shown = in_.length ? i[2] < in_.length({i[0]}) : true;
    if (in_.after && !c_.sizes.proves(keys <= start + queries + *in_.after)) {
      shown = arith::both(shown, i[2] < start + queries + *in_.after);
    }
    return in_.before ? arith::both(shown, start - *in_.before <= i[2]) : shown;
  };
}

Tensor Attention::result(bool joins_heads) const {
  const Body shown = in_.is_clean ? Body() : shown_values();
  Shape shape = replaced(masked_.shape(), 3, in_.v.shape()[3]);
  if (joins_heads) std::swap(shape[1], shape[2]);
  const auto row_of = [&](const Index& i) {
    return joins_heads ? Index{i[0], i[2], i[1]} : part(i, 0, 3);
  };
  const Var j = reduce_axis("j", masked_.shape()[3]);
  const Tensor sums = c_.compute(shape, [&](const Index& i) {
    const Index key{i[0], row_of(i)[1] / group_, j};
    const Expr value = in_.v(joined(key, {i[3]}));
    const Expr seen = shown ? shown(key) : true;
    const Expr kept = ir::is_true(seen) ? value : select(seen, value, number(value.type(), 0));
    return reduce_sum(powers_(joined(row_of(i), {j})) * cast(real_, kept), j);
  });
  Tensor y = c_.compute(
      shape, [&](const Index& i) { return cast(in_.q.type(), share_of(sums(i), row_of(i))); });
  return joins_heads ? c_.reshape(y, {shape[0], shape[1], shape[2] * shape[3]}) : y;
}

Tensor Attention::step(Step which) const {
  if (which == Step::weights) {
    return c_.compute(masked_.shape(), [&](const Index& i) {
      return cast(in_.q.type(), share_of(powers_(i), part(i, 0, 3)));
    });
  }
  return c_.as(in_.q.type(), which == Step::scaled   ? scaled_
                             : which == Step::capped ? capped_
                                                     : masked_);
}

}  // namespace warpfold::graph::onnx
