// Attention and rotary embeddings as plain definitions, from which the automatic schedule derives
// one pass over the keys.
#include "arith/simplify.h"
#include "onnx/converters/attention/attention.h"
#include "onnx/converters/layers/layers.h"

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

Tensor rotate(const Call& c, const Tensor& x, const Expr& half, bool interleaved,
              const std::function<Expr(bool, const Index&)>& table) {
  const Expr turned = c.sizes.simplify(2 * half);
  c.sizes.require(half >= 0 && turned <= x.shape()[3], "it turns more elements than a head has");
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr pair = interleaved ? i[3] / 2 : i[3] % half;
    const Expr is_first = interleaved ? i[3] % 2 == 0 : i[3] < half;
    const Expr partner = interleaved ? i[3] + 1 - i[3] % 2 * 2 : (i[3] + half) % turned;
    const Expr own = widen(x(i)) * widen(table(false, {i[0], i[2], pair}));
    const Expr other = widen(x(replaced(i, 3, partner))) * widen(table(true, {i[0], i[2], pair}));
    // The sign is a factor, so that no read is conditional.
    const Expr sign = select(is_first, number(own.type(), -1), number(own.type(), 1));
    const Expr value = cast(x.type(), own + sign * other);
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
  Shape queries = in_.q.shape();
  const Shape keys{queries[0], in_.k.shape()[1], in_.k.shape()[2], queries[3]};
  in_.k = c.conform(in_.k, keys);
  in_.v = c.conform(in_.v, replaced(keys, 3, in_.v.shape()[3]));
  c.sizes.require(keys[1] > 0 && queries[1] % keys[1] == 0, "its heads do not divide into groups");
  group_ = c.sizes.simplify(queries[1] / keys[1]);
  queries_ = queries[2];
  // Over a cache, the heads of a group become rows of one head, which then reads its keys once.
  if (in_.start && !in_.bias && group_.constant() > 1) {
    stacked_ = std::exchange(group_, 1).constant().value();
    const Tensor heads = in_.q;
    in_.q = c.compute({queries[0], keys[1], queries_ * stacked_, queries[3]}, [&](const Index& i) {
      return heads(i[0], i[1] * stacked_ + i[2] % stacked_, i[2] / stacked_, i[3]);
    });
    queries = in_.q.shape();
  }

  // A sweep never stores the stages of this shape, so they may be larger than the memory.
  const Shape shape = replaced(queries, 3, keys[2]);
  const Var d = reduce_axis("d", queries[3]);
  scaled_ = compute("scores", shape, [&](const Index& i) {
    const Expr term =
        cast(real_, in_.q(replaced(i, 3, d))) * cast(real_, in_.k(i[0], i[1] / group_, i[3], d));
    return reduce_sum(term, d) * (in_.scale ? *in_.scale : 1 / sqrt(cast(real_, queries[3])));
  });
  const double cap = in_.soft_cap;
  capped_ = cap > 0 ? compute("scores", shape,
                              [&](const Index& i) { return cap * tanh(scaled_(i) / cap); })
                    : scaled_;
  const Expr hidden = lowest(real_);
  masked_ = compute("scores", shape, [&](const Index& i) {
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
  powers_ = compute("scores", shape,
                    [&](const Index& i) { return fast_exp(masked_(i) - peak_(part(i, 0, 3))); });
  total_ =
      reduce_rows(c, rows, [&](const Index& i) { return reduce_sum(powers_(i), rows.along()); });
}

Expr Attention::is_within_bounds(const Index& i) const {
  // Row r is query r / stacked_. These are linear in r, as the bounds of a sweep must be.
  const Expr key = in_.start ? i[3] - in_.start({i[0]}) : i[3];
  Expr seen = in_.length ? i[3] < in_.length({i[0]}) : true;
  if (in_.after) seen = arith::both(seen, (key - *in_.after) * stacked_ <= i[2]);
  if (in_.before) seen = arith::both(seen, i[2] < (key + *in_.before + 1) * stacked_);
  return seen;
}

Expr Attention::share_of(const Expr& sum, const Index& row) const {
  Expr total = total_(row);
  if (in_.sink)
    total =
        total + exp(cast(real_, in_.sink({row[1] * stacked_ + row[2] % stacked_})) - peak_(row));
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
  return [this, queries = queries_, keys = shape[3]](const Index& i) {
    const Expr start = in_.start ? in_.start({i[0]}) : 0;
    Expr shown = in_.length ? i[2] < in_.length({i[0]}) : true;
    if (in_.after && !c_.sizes.proves(keys <= start + queries + *in_.after)) {
      shown = arith::both(shown, i[2] < start + queries + *in_.after);
    }
    return in_.before ? arith::both(shown, start - *in_.before <= i[2]) : shown;
  };
}

Tensor Attention::unstacked(const Tensor& x) const {
  if (stacked_ == 1) return x;
  const Shape& old = x.shape();
  return c_.compute({old[0], old[1] * stacked_, queries_, old[3]}, [&](const Index& i) {
    return x(i[0], i[1] / stacked_, i[2] * stacked_ + i[1] % stacked_, i[3]);
  });
}

Tensor Attention::result(bool joins_heads) const {
  const Body shown = in_.is_clean ? Body() : shown_values();
  // The result is stored as it is wanted, unless its heads are stacked.
  const bool swaps = joins_heads && stacked_ == 1;
  Shape shape = replaced(masked_.shape(), 3, in_.v.shape()[3]);
  if (swaps) std::swap(shape[1], shape[2]);
  const Var j = reduce_axis("j", masked_.shape()[3]);
  Tensor y = unstacked(c_.compute(shape, [&](const Index& i) {
    const Index row = swaps ? Index{i[0], i[2], i[1]} : part(i, 0, 3);
    const Index key{i[0], row[1] / group_, j};
    const Expr value = in_.v(joined(key, {i[3]}));
    const Expr seen = shown ? shown(key) : true;
    const Expr kept = ir::is_true(seen) ? value : select(seen, value, number(value.type(), 0));
    const Expr sum = reduce_sum(powers_(joined(row, {j})) * cast(real_, kept), j);
    return cast(in_.q.type(), share_of(sum, row));
  }));
  if (!joins_heads) return y;
  if (!swaps) y = c_.transpose(y, {0, 2, 1, 3});
  return c_.reshape(y, {shape[0], queries_, y.shape()[2] * shape[3]});
}

Tensor Attention::step(Step which) const {
  const Tensor& scores =
      which == Step::scaled ? scaled_ : (which == Step::capped ? capped_ : masked_);
  return unstacked(c_.compute(masked_.shape(), [&](const Index& i) {
    return cast(in_.q.type(),
                which == Step::weights ? share_of(powers_(i), part(i, 0, 3)) : scores(i));
  }));
}

}  // namespace warpfold::graph::onnx
