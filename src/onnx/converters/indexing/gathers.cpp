// Operators that move elements to places that other tensors give.
#include <fmt/core.h>

#include "onnx/converters.h"
#include "onnx/converters/indexing/ordering.h"
#include "schedules/tiling/rows.h"

namespace warpfold::graph::onnx {
namespace {

/// A stage takes its node's name, which an index out of range is reported under, only if it has an
/// axis.
Tensor gathered(const Call& c, const Shape& shape, const Body& body) {
  if (!shape.empty()) return c.compute(shape, body);
  return c.reshape(c.compute({1}, [&](const Index&) { return body({}); }), {});
}

Tensor gather(const Call& c) {
  const Tensor x = c[0];
  const Tensor at = c.indices(1);
  const int axis = c.axis(0, x.rank());
  const Expr& size = x.shape()[axis];
  const Shape shape =
      joined(joined(part(x.shape(), 0, axis), at.shape()), part(x.shape(), axis + 1));
  // One constant index makes a slice, which is checked now.
  Expr fixed;
  if (const std::optional<Expr> only = literal_of(at);
      only && c.sizes.proves(element_count(at.shape()) > 0)) {
    const std::int64_t index = modest((*only)->integer);
    const Expr place = index;
    c.sizes.require(place >= -size && place < size, "index {} is out of range for axis {} of {}",
                    index, axis, c.sizes.text(x.shape()));
    fixed = index < 0 ? c.sizes.simplify(size + place) : place;
  }
  const Body element = [&](const Index& i) {
    const int end = axis + at.rank();
    const Expr place = fixed.defined() ? fixed : from_end(at(part(i, axis, end)), size);
    return x(joined(inserted(part(i, 0, axis), axis, place), part(i, end)));
  };
  return fixed.defined() ? c.compute(shape, element) : gathered(c, shape, element);
}

/// The axis of GatherElements or ScatterElements, once the indices are found to fit the data.
int elements_axis(const Call& c) {
  const Tensor x = c[0];
  const Tensor at = c.indices(1);
  const int axis = c.axis(0, x.rank());
  const std::string message = fmt::format("indices of {} do not fit data of {}",
                                          c.sizes.text(at.shape()), c.sizes.text(x.shape()));
  expect(at.rank() == x.rank(), message);
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis) c.sizes.require(at.shape()[other] <= x.shape()[other], message);
  }
  return axis;
}

Tensor gather_elements(const Call& c) {
  const int axis = elements_axis(c);
  return c.compute(c[1].shape(), [&](const Index& i) {
    return c[0](replaced(i, axis, from_end(c[1](i), c[0].shape()[axis])));
  });
}

/// How many axes of the data each row of the indices of GatherND or ScatterND picks along.
int tuple_length(const Call& c, int batch) {
  expect(batch >= 0 && batch < c.indices(1).rank(), "its indices have too few axes");
  const std::int64_t length = c.sizes.constant(c[1].shape().back());
  expect(length <= c[0].rank() - batch, "its indices name more axes than its data has");
  return static_cast<int>(length);
}

Tensor gather_nd(const Call& c) {
  const Tensor x = c[0];
  const int batch = static_cast<int>(modest(c.whole("batch_dims", 0)));
  const int length = tuple_length(c, batch);
  const Tensor at = c.conform(c[1], joined(part(x.shape(), 0, batch), part(c[1].shape(), batch)));
  const int rows = at.rank() - 1;
  const Shape shape = joined(part(at.shape(), 0, rows), part(x.shape(), batch + length));
  return gathered(c, shape, [&](const Index& i) {
    Index from = part(i, 0, batch);
    for (int k = 0; k < length; ++k) {
      from.push_back(from_end(at(joined(part(i, 0, rows), {k})), x.shape()[batch + k]));
    }
    return x(joined(from, part(i, rows)));
  });
}

/// `old` after `update` has been applied for each point of `axes` that is sent to it.
Expr scattered(const Call& c, const Expr& old, const Expr& update, const std::vector<Var>& axes,
               const std::vector<Destination>& to, const Expr& where = true) {
  const std::string how = c.text("reduction", "none");
  const int since = how == "mean" ? 29 : how == "max" || how == "min" ? 18 : 0;
  expect(c.opset >= since, "the reduction {} needs opset {}", how, since);
  const auto apply = [&](const Reducer& reducer, const Tuple& values, const Tuple& initial) {
    return scatter(reducer, values, axes, to, {.initial = initial, .where = where});
  };
  if (how == "none") return apply(Reducer::last(old.type()), {update, true}, {old, true})[0];
  const DType type = widen(old).type();
  if (how == "mean") {
    const DType wide = type.is_float() || type == u64 ? type : i64;
    const auto add = [](const Tuple& a, const Tuple& b) { return Tuple{a[0] + b[0], a[1] + b[1]}; };
    const Tuple sums = apply(Reducer({number(wide, 0), number(i64, 0)}, add, Symmetry::bitwise),
                             {cast(wide, update), 1}, {cast(wide, old), 1});
    return cast(old.type(), sums[0] / cast(wide, sums[1]));
  }
  const Reducer reducer = how == "max" || (how == "add" && type.is_bool())   ? Reducer::max(type)
                          : how == "min" || (how == "mul" && type.is_bool()) ? Reducer::min(type)
                          : how == "add"                                     ? Reducer::sum(type)
                                                                             : Reducer::prod(type);
  return cast(old.type(), apply(reducer, {widen(update)}, {widen(old)})[0]);
}

Tensor scatter_elements(const Call& c) {
  const Tensor x = c[0];
  const Tensor at = c[1];
  const int axis = elements_axis(c);
  const Tensor updates = c.like(2, x, at.shape());
  return c.compute(x.shape(), [&](const Index& i) {
    Expr covered = true;
    for (int other = 0; other < x.rank(); ++other) {
      if (other == axis || c.sizes.proves(at.shape()[other] >= x.shape()[other])) continue;
      covered = covered && i[other] < at.shape()[other];
    }
    const Var k = reduce_axis("k", at.shape()[axis]);
    const Index from = replaced(i, axis, k);
    return scattered(c, x(i), updates(from), {k}, {{i[axis], from_end(at(from), x.shape()[axis])}},
                     covered);
  });
}

Tensor scatter_nd(const Call& c) {
  const Tensor x = c[0];
  const Tensor at = c[1];
  const int length = tuple_length(c, 0);
  expect(length > 0, "its indices name no axis");
  const Shape rows = part(at.shape(), 0, at.rank() - 1);
  const Tensor updates = c.like(2, x, joined(rows, part(x.shape(), length)));
  return c.compute(x.shape(), [&](const Index& i) {
    const std::vector<Var> axes = ops::reduce_axes(rows.empty() ? Shape{1} : rows);
    const Index row(axes.begin(), axes.begin() + std::ssize(rows));
    std::vector<Destination> to;
    for (int k = 0; k < length; ++k)
      to.push_back({i[k], from_end(at(joined(row, {k})), x.shape()[k])});
    return scattered(c, x(i), updates(joined(row, part(i, length))), axes, to);
  });
}

/// Exporters write a NonZero for each use of a mask. They share one result, so that their sizes are
/// known to be equal, and a run reads only one.
Tensor non_zero(const Call& c) {
  const Tensor x = c[0];
  Tensor& result = c.context.non_zeros[{x.definition(), x.component()}];
  if (result.definition()) return result;
  const Tensor flat = positions_where(c, element_count(x.shape()), [&](const Expr& k) {
    return cast(boolean, x(unflatten(k, x.shape())));
  });
  result = c.compute({x.rank(), flat.shape()[0]}, [&](const Index& i) {
    const Index place = unflatten(cast(index_type, flat(i[1])), x.shape());
    Expr value = 0;
    for (int k = 0; k < x.rank(); ++k)
      value = k == 0 ? place[0] : select(i[0] == k, place[k], value);
    return value;
  });
  return result;
}

Tensor compress(const Call& c) {
  const bool along = c.find<std::int64_t>("axis").has_value();
  const Tensor x = along ? c[0] : c.reshape(c[0], {element_count(c[0].shape())});
  const int axis = c.axis(0, x.rank());
  expect(c[1].rank() == 1 && c[1].type().is_bool(), "its condition must be a list of bools");
  const Tensor at = positions_where(c, c.sizes.smaller(c[1].shape()[0], x.shape()[axis]),
                                    [&](const Expr& k) { return c[1](k); });
  return c.compute(replaced(x.shape(), axis, at.shape()[0]),
                   [&](const Index& i) { return x(replaced(i, axis, at(i[axis]))); });
}

Tensor one_hot(const Call& c) {
  const int axis = c.axis(-1, c[0].rank() + 1);
  const Expr depth = c.host.evaluate(cast(i64, c.scalar(1)));
  c.sizes.require(depth >= 1, "its depth must be positive");
  const Tensor values = c.conform(c[2], {2});
  return c.compute(inserted(c[0].shape(), axis, depth), [&](const Index& i) {
    const Expr hot = cast(i64, c[0](without(i, axis)));
    const Expr on = hot == i[axis] || (c.opset >= 11 && hot == i[axis] - depth);
    return select(on, values(1), values(0));
  });
}

Tensor reverse_sequence(const Call& c) {
  const Tensor x = c[0];
  const std::vector<int> axes =
      positions({c.whole("batch_axis", 1), c.whole("time_axis", 0)}, x.rank());
  const Tensor lengths = c.conform(c.indices(1), {x.shape()[axes[0]]});
  return c.compute(x.shape(), [&](const Index& i) {
    const Expr length = cast(index_type, lengths(i[axes[0]]));
    const Expr& time = i[axes[1]];
    return x(replaced(i, axes[1], select(time < length, length - 1 - time, time)));
  });
}

const Family family({
    {"Compress", {9}, 2, "axis", compress},
    {"Gather", {1}, 2, "axis", gather},
    {"GatherElements", {11}, 2, "axis", gather_elements},
    {"GatherND", {11}, 2, "batch_dims@12", gather_nd},
    {"NonZero", {9}, 1, "", non_zero},
    {"OneHot", {9}, 3, "axis", one_hot},
    {"ReverseSequence", {10}, 2, "batch_axis=0|1 time_axis=0|1", reverse_sequence},
    {"Scatter", {9, 10}, 3, "axis", scatter_elements},
    {"ScatterElements", {11}, 3, "axis reduction@16=none|add|mul|max|min|mean", scatter_elements},
    {"ScatterND", {11}, 3, "reduction@16=none|add|mul|max|min|mean", scatter_nd},
});

}  // namespace
}  // namespace warpfold::graph::onnx
