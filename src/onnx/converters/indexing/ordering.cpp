// TopK and Unique.
#include "onnx/converters/indexing/ordering.h"

#include <fmt/core.h>

#include <limits>

#include "onnx/converters.h"
#include "warpfold/ops/indexing.h"

namespace warpfold::graph::onnx {
namespace {

Expr is_unordered(const Expr& x) { return x.type().is_float() ? is_nan(x) : false; }

/// One pass of a merge sort. It takes keys and their positions, which are in order within runs of
/// 2^level, and that level. Each element finds its source by a binary search.
Operator merge_runs(const Shape& shape, DType type, int axis, bool descending,
                    const Target& target) {
  const Tensor keys = placeholder("keys", shape, type);
  const Tensor places = placeholder("places", shape, i64);
  const Tensor level = placeholder("level", {}, i64);
  const Tensors merged = compute("merged", shape, [&](const Index& i) {
    const Expr n = cast(i64, shape[axis]);
    const Expr run = cast(i64, 1) << level();
    const Expr rank = cast(i64, i[axis]) & (2 * run - 1);
    const Expr first = cast(i64, i[axis]) - rank;
    const Expr second = min(first + run, n);
    const Expr end = min(second + run, n);
    const auto at = [&](const Expr& k) {
      return replaced(i, axis, clamp(cast(index_type, k), 0, shape[axis] - 1));
    };
    const auto precedes = [&](const Expr& j, const Expr& k) {
      const Expr a = keys(at(descending ? k : j));
      const Expr b = keys(at(descending ? j : k));
      return a < b || (is_unordered(b) && !is_unordered(a));
    };
    // The bounds of how many of the earlier results come from the first run.
    const Tuple bounds{max(rank - (end - second), 0), min(rank, second - first)};
    const auto halve = [&](const Var&, const Tuple& now) {
      const Expr middle = (now[0] + now[1]) >> 1;
      const Expr fewer = now[0] == now[1] || precedes(second + rank - 1 - middle, first + middle);
      return Tuple{select(fewer, now[0], middle + 1), select(fewer, middle, now[1])};
    };
    const Expr taken = fold(bounds, cast(index_type, select(run < n, level() + 1, 0)), halve)[0];
    const Expr left = first + taken;
    const Expr right = second + rank - taken;
    const Index from =
        at(select(left >= second || (right < end && precedes(right, left)), right, left));
    return Tuple{keys(from), places(from)};
  });
  return auto_schedule({keys, places, level, merged[0], merged[1]}, target);
}

/// The library's sort of a run-time length has kernels for each range of lengths, which take half a
/// minute to compile. These passes share one, and those that a short row does not need only copy.
Tensor order_by_merging(const Call& c, Tensor keys, int axis, bool descending) {
  constexpr int most_levels = 32;
  const Shape shape = keys.shape();
  c.sizes.require(shape[axis] <= std::int64_t{1} << most_levels,
                  "it has too many elements to sort");
  const auto make = [=, own = operator_shape(shape), type = keys.type()](const Target& target) {
    return merge_runs(own, type, axis, descending, target);
  };
  Tensor places = c.compute(shape, [&](const Index& i) { return i[axis]; });
  for (int level = 0;
       !c.sizes.proves(shape[axis] <= std::int64_t{1} << level) && level < most_levels; ++level) {
    const Tensors next{placeholder("keys", shape, keys.type()), placeholder("places", shape, i64)};
    const Tensor count = c.filled({}, cast(i64, level));
    c.builder.call("merge", make, {keys, places, count}, next);
    keys = next[0];
    places = next[1];
  }
  return places;
}

/// The positions of at least the `count` best, where only a run knows that count.
Tensor best_positions(const Call& c, const Tensor& x, int axis, const Expr& count, bool largest) {
  constexpr std::int64_t longest_padded = 1 << 16;
  const Expr& length = x.shape()[axis];
  const std::int64_t room = c.sizes.upper_bound(length).value_or(0);
  const std::int64_t k = c.sizes.upper_bound(count).value_or(room);
  if (k <= 0 || k >= room || (room > longest_padded && !length.constant())) {
    return order_of(c, x, axis, largest);
  }
  // A short row is padded to its bound, with elements that come last.
  const DType type = x.type();
  const Expr last = largest           ? lowest(type)
                    : type.is_float() ? number(type, std::numeric_limits<double>::quiet_NaN())
                                      : highest(type);
  const Tensor padded = c.compute(replaced(x.shape(), axis, room), [&](const Index& i) {
    return select(i[axis] < length, x(i), last);
  });
  return ops::topk(padded, {.k = k, .axis = axis, .largest = largest}).indices;
}

Values top_k(const Call& c) {
  const Tensor x = c[0];
  const int axis = c.axis(-1, x.rank());
  const bool largest = c.flag("largest", true);
  const Expr wanted =
      c.opset < 10 ? c.need<std::int64_t>("k") : c.host.evaluate(cast(i64, c.scalar(1)));
  c.sizes.require(wanted >= 0 && x.shape()[axis] >= wanted,
                  "cannot take {} elements along axis {} of {}", wanted.to_string(), axis,
                  c.sizes.text(x.shape()));
  if (c.sizes.depends_on_data(wanted)) {
    const Tensor best = c.narrow(best_positions(c, x, axis, wanted, largest), axis, 0, wanted);
    return {c.compute(best.shape(), [&](const Index& i) { return x(replaced(i, axis, best(i))); }),
            best};
  }
  const std::int64_t k = c.sizes.constant(wanted);
  if (k == 0) {
    const Tensor none = c.narrow(x, axis, 0, 0);
    return {none, c.filled(none.shape(), 0)};
  }
  const ops::TopK top = ops::topk(x, {.k = k, .axis = axis, .largest = largest});
  return {top.values, top.indices};
}

/// Moves each element of a row of `values` to the place that `to` gives, in a row of `length`.
Tensor sent(const Call& c, const Body& values, const Tensor& to, const Expr& length) {
  const int last = to.rank() - 1;
  return c.compute(replaced(to.shape(), last, length), [&](const Index& i) {
    const Var k = reduce_axis("k", to.shape().back());
    const Index from = replaced(i, last, k);
    return scatter(Reducer::last(i64), {cast(i64, values(from)), true}, k,
                   {{i[last], to(from)}})[0];
  });
}

/// Each row of a matrix of keys, in order.
struct Ranking {
  Ranking(const Call& c, const Tensor& keys) : order(order_of(c, keys, 1, /*descending=*/false)) {
    const Tensor run_starts = c.compute(keys.shape(), [&](const Index& i) {
      const Expr own = keys(i[0], order(i));
      const Expr before = keys(i[0], order(i[0], max(i[1] - 1, 0)));
      const Expr same = own == before || (is_unordered(own) && is_unordered(before));
      return scan(Reducer::max(i64), {cast(i64, select(same, 0, i[1]))}, Var(i[1]))[0];
    });
    ranks = sent(c, run_starts, order, keys.shape()[1]);
  }

  Tensor order;
  Tensor ranks;  ///< For each key, how many are less.
};

/// Ranks the columns of a matrix as words. Each round joins neighbouring rows' ranks into one key.
Ranking rank_columns(const Call& c, const Tensor& matrix) {
  const Expr& count = matrix.shape()[1];
  std::int64_t rows = c.sizes.constant(matrix.shape()[0]);
  Ranking ranking(c, rows > 0 ? matrix : c.filled({1, count}, 0));
  if (rows > 1) c.sizes.require(count < std::int64_t{1} << 31, "it has too many slices");
  for (; rows > 1; rows = (rows + 1) / 2) {
    const Tensor joined = c.compute({(rows + 1) / 2, count}, [&](const Index& i) {
      return ranking.ranks(2 * i[0], i[1]) << 32 | ranking.ranks(min(2 * i[0] + 1, rows - 1), i[1]);
    });
    ranking = Ranking(c, joined);
  }
  return ranking;
}

Values unique(const Call& c) {
  const bool along = c.find<std::int64_t>("axis").has_value();
  const Tensor x = along ? c[0] : c.reshape(c[0], {element_count(c[0].shape())});
  const int axis = c.axis(0, x.rank());
  const Expr& count = x.shape()[axis];
  const Shape slice = without(x.shape(), axis);
  const Ranking ranking =
      rank_columns(c, c.compute({element_count(slice), count}, [&](const Index& i) {
        return x(inserted(unflatten(i[0], slice), axis, i[1]));
      }));
  // The sort is stable, so the first of a run of equal slices is also the first in the input.
  const auto first_like = [&](const Expr& k) { return ranking.order(0, ranking.ranks(0, k)); };
  const auto in_turn = [&](const Expr& k) {
    return c.flag("sorted", true) ? ranking.order(0, k) : cast(i64, k);
  };
  const Tensor turns = positions_where(
      c, count, [&](const Expr& k) { return first_like(in_turn(k)) == in_turn(k); });
  const Tensor firsts = c.map(turns, in_turn);
  const Tensor numbers = sent(c, [](const Index& i) { return i[0]; }, firsts, count);
  const Tensor inverse =
      c.compute({count}, [&](const Index& i) { return numbers(first_like(i[0])); });
  const Tensor counts = c.compute(firsts.shape(), [&](const Index& i) {
    const Var k = reduce_axis("k", count);
    return scatter_sum(cast(i64, 1), k, {{i[0], inverse(k)}});
  });
  const Tensor y = c.compute(replaced(x.shape(), axis, firsts.shape()[0]),
                             [&](const Index& i) { return x(replaced(i, axis, firsts(i[axis]))); });
  return {y, firsts, inverse, counts};
}

const Family family({
    {"TopK", {1, 9}, 1, "axis k", top_k},
    {"TopK", {10}, 2, "axis largest@11 sorted@11", top_k},
    {"Unique", {11}, 1, "axis sorted=0|1", unique},
});

}  // namespace

Tensor positions_where(const Call& c, const Expr& count,
                       const std::function<Expr(const Expr&)>& holds) {
  const Tensor before = c.compute({count}, [&](const Index& i) {
    return scan_sum(cast(i64, holds(i[0])), Var(i[0]), {.exclusive = true});
  });
  const Tensor total = c.compute({}, [&](const Index&) {
    const Var k = reduce_axis("k", count);
    return reduce_sum(cast(i64, holds(k)), k);
  });
  const Var found = c.builder.size_from(total, before.shape()[0]);
  c.sizes.add_computed(found, before.shape()[0]);
  return c.compute({found}, [&](const Index& i) {
    const Var k = reduce_axis("k", before.shape()[0]);
    return scatter(Reducer::last(i64), {cast(i64, k), true}, k, {{i[0], before(k)}},
                   {.where = holds(k)})[0];
  });
}

Shape operator_shape(const Shape& shape) {
  Shape own = shape;
  for (std::size_t axis = 0; axis < own.size(); ++axis) {
    if (!own[axis].constant()) own[axis] = Var(fmt::format("n{}", axis));
  }
  return own;
}

Tensor order_of(const Call& c, const Tensor& x, int axis, bool descending) {
  const Tensor keys = c.as(x.type().is_bool() ? u8 : x.type(), x);
  if (!x.shape()[axis].constant()) return order_by_merging(c, keys, axis, descending);
  Tensor order = placeholder("order", keys.shape(), i64);
  const auto make = [=, shape = operator_shape(keys.shape()), type = keys.type()](const Target& t) {
    return ops::argsort(shape, type, {.axis = axis, .descending = descending}, t);
  };
  c.builder.call("sort", make, {keys}, {order});
  return order;
}

}  // namespace warpfold::graph::onnx
