// Gathers, scatters and reductions over segments.
#include "warpfold/ops/indexing.h"

#include <algorithm>
#include <functional>
#include <string>

#include "schedules/tiling/loops.h"
#include "schedules/tiling/rows.h"
#include "tensor/index.h"
#include "tensor/shapes.h"
#include "warpfold/error.h"

namespace warpfold::ops {
namespace {

// A CPU task's share of one row.
constexpr int elements_per_task = 4096;
constexpr int line_bytes = 64;
// An output of this many times a core's cache gets streaming stores. A smaller one fits the shared
// cache, which serves several threads faster than memory does.
constexpr std::int64_t caches_to_stream = 64;
// Accumulators that stay in a CPU's first cache.
constexpr int columns_at_once = 2048;
// Long rows are each a stream, and a core reads several streams faster than one.
constexpr int rows_per_visit = 4;

// The indices along an axis of some data, and the elements that they pick.
struct Picks {
  Picks(const std::string& name, const Shape& data, const Shape& sizes, int position)
      : axis(Rows(name, data, position).axis), indices(placeholder("indices", sizes, i64)) {
    const auto differ = [&](int d) {
      const auto ours = sizes[d].constant();
      return d != axis && ours && data[d].constant().value_or(*ours) != *ours;
    };
    bool fits = sizes.size() == 1 || sizes.size() == data.size();
    for (int d = 0; d < std::ssize(sizes) && fits && sizes.size() > 1; ++d) fits = !differ(d);
    if (!fits) {
      throw InputError("the indices of " + name +
                       " must have rank 1, or the data's rank and its sizes off the axis");
    }
    shape = replaced(data, axis, sizes[are_slices() ? 0 : axis]);
    if (!are_slices()) indices = placeholder("indices", shape, i64);
  }

  bool are_slices() const { return indices.rank() == 1; }
  Expr operator()(const Index& i) const { return are_slices() ? indices(i[axis]) : indices(i); }

  int axis;
  Tensor indices;
  Shape shape;
};

// Converts data to a reducer's operands, and its results back.
class Operands {
 public:
  Operands(const std::string& name, const Reducer& reducer, DType type)
      : types_(reducer.types()), type_(type) {
    if (types_.size() > 2 || (types_.size() == 2 && types_[1] != boolean && types_[1] != i64)) {
      throw InputError(name +
                       " takes a reducer of one value, or of a value and a bool or an i64. "
                       "For any other, write the stage with compute");
    }
  }

  DType wide() const { return types_[0]; }

  Tuple of(const Expr& value, const Expr& position) const {
    Tuple operands{cast(wide(), value)};
    if (types_.size() == 2) operands.push_back(types_[1] == i64 ? position : Expr(true));
    return operands;
  }

  Tuple outputs(Tuple results) const {
    results[0] = cast(type_, results[0]);
    if (types_.size() == 2 && types_[1] == boolean) results.pop_back();
    return results;
  }

 private:
  std::vector<DType> types_;
  DType type_;
};

std::vector<Parameter> parameters(std::vector<Parameter> inputs,
                                  const std::vector<Tensor>& outputs) {
  inputs.insert(inputs.end(), outputs.begin(), outputs.end());
  return inputs;
}

void gather_on_cpu(Stage stage, const Tensor& x, const Tensor& y, const Picks& picks,
                   const Target& target) {
  std::vector<Var> loops = stage.loops();
  Index next(loops.begin(), loops.end());
  const auto [task, element] = stage.split(loops.back(), elements_per_task);
  loops.back() = task;
  stage.parallel(stage.fuse(loops));
  const bool along_rows = picks.axis + 1 == y.rank();
  if (picks.are_slices() && !along_rows) {
    vectorize_on_cpu(stage, element, y.shape().back(), y.type(), target);
    const std::int64_t bytes =
        tensor::element_count(y.shape()).constant().value_or(0) * y.type().bytes();
    if (bytes >= caches_to_stream * target.cache_bytes()) stage.stream_stores();
    return;
  }
  const auto [line, inner] = stage.split(element, line_bytes / y.type().bytes());
  stage.unroll(inner);
  if (!along_rows || y.rank() == 1) return;
  // A row is read in random order, so the next one is prefetched in order meanwhile.
  next[y.rank() - 2] = next[y.rank() - 2] + 1;
  stage.prefetch(x(next), line);
}

void segments_on_cpu(Stage stage, const Shape& shape, int axis, const Reducer& reducer,
                     const Target& target) {
  std::vector<Var> loops = stage.loops();
  const Var k = loops.back();
  loops.pop_back();
  const DType type = reducer.types()[0];
  if (axis + 1 < std::ssize(shape)) {
    const auto [slab, column] = stage.split(loops.back(), columns_at_once);
    const auto [step, lane] = vectorize_on_cpu(stage, column, shape.back(), type, target);
    const int long_row = prefetch_distance / type.bytes();
    const bool are_streams = shape.back().constant().value_or(long_row) >= long_row;
    const auto [visit, row] = stage.split(k, are_streams ? rows_per_visit : 1);
    stage.reorder({visit, step, row, lane}).unroll(row);
    loops.back() = slab;
  } else if (reducer.symmetry() != Symmetry::ordered) {
    stage.vectorize(stage.split(k, target.vector_bytes() / type.bytes())[1]);
  }
  const Var innermost = loops.back();
  loops.pop_back();
  stage.parallel(innermost);
  if (!loops.empty()) stage.parallel(stage.fuse(loops));
}

}  // namespace

Operator gather(const Shape& shape, const Shape& indices, DType type, int axis,
                const Target& target) {
  const Picks picks("gather", shape, indices, axis);
  const Tensor x = placeholder("x", shape, type);
  const Tensor y = compute("gather", picks.shape,
                           [&](const Index& i) { return x(replaced(i, picks.axis, picks(i))); });
  const Schedule s({y});
  const bool contiguous = picks.are_slices() && picks.axis + 1 < y.rank();
  const int lanes = target.vector_bytes() / type.bytes();
  if (!target.is_gpu()) {
    gather_on_cpu(s[y], x, y, picks, target);
  } else if (contiguous && shape.back().constant().value_or(1) % lanes == 0) {
    std::vector<Var> loops = s[y].loops();
    const auto [vector, lane] = s[y].split(loops.back(), lanes);
    loops.back() = vector;
    one_thread_each(s[y].vectorize(lane), loops, target);
  } else {
    one_thread_each(s[y], s[y].loops(), target);
  }
  return {s, {x, picks.indices, y}};
}

Operator scatter(const Shape& shape, const Shape& indices, DType type, int axis,
                 const Reducer& reducer, const Target& target) {
  const Picks picks("scatter", shape, indices, axis);
  const Operands operands("scatter", reducer, type);
  const Tensor x = placeholder("x", shape, type);
  const Tensor updates = placeholder("updates", picks.shape, type);
  const Var k = reduce_axis("k", picks.shape[picks.axis]);
  const std::vector<Tensor> y = compute("scatter", shape, [&](const Index& i) {
    const Index update = replaced(i, picks.axis, k);
    return operands.outputs(warpfold::scatter(reducer, operands.of(updates(update), k), k,
                                              {{i[picks.axis], picks(update)}},
                                              {.initial = operands.of(x(i), -1)}));
  });
  std::vector<Parameter> all = parameters({x, picks.indices, updates}, y);
  all[3] = in_place(y[0], x);
  return auto_schedule(all, target);
}

Operator segment_reduce(const Shape& shape, const Expr& offsets, DType type, int axis,
                        const Reducer& reducer, const Target& target) {
  const Rows rows("segment_reduce", shape, axis);
  const Operands operands("segment_reduce", reducer, type);
  const Tensor x = placeholder("x", shape, type);
  if (offsets.constant() == 0) throw InputError("segment_reduce needs at least one offset");
  const Tensor starts = placeholder("offsets", {offsets}, i64);
  // An offset out of range is reported by reading starts(-1), and clamped so that x needs no check.
  const auto offset = [&](const Expr& segment) {
    const Expr given = cast(index_type, starts(segment));
    const Expr valid = given >= 0 && given <= rows.length();
    return min(max(select(valid, given, cast(index_type, starts(-1))), 0), rows.length());
  };
  const Shape reduced = replaced(shape, rows.axis, offsets - 1);
  const std::vector<Tensor> y = compute("segment_reduce", reduced, [&](const Index& i) {
    const Var k = reduce_axis("k", offset(i[rows.axis]), offset(i[rows.axis] + 1));
    return operands.outputs(reduce(reducer, operands.of(x(replaced(i, rows.axis, k)), k), k));
  });
  const Schedule s(y);
  if (target.is_gpu()) {
    const std::int64_t count = std::max<std::int64_t>(offsets.constant().value_or(0) - 1, 1);
    spread_on_gpu(s[y[0]], reduced, rows.length().constant().value_or(0) / count, target);
  } else {
    Index element;
    for (int d = 0; d < x.rank(); ++d) element.push_back(s[y[0]].axis(d));
    prefetch_past(s[y[0]], x(replaced(element, rows.axis, s[y[0]].reduce_axis())), target);
    segments_on_cpu(s[y[0]], reduced, rows.axis, reducer, target);
  }
  return {s, parameters({x, starts}, y)};
}

Operator segment_reduce_by_ids(const Shape& shape, const Expr& segments, DType type, int axis,
                               const Reducer& reducer, const Target& target) {
  const Rows rows("segment_reduce_by_ids", shape, axis);
  const Operands operands("segment_reduce_by_ids", reducer, type);
  const Tensor x = placeholder("x", shape, type);
  const Tensor ids = placeholder("ids", {rows.length()}, i64);
  const Var k = reduce_axis("k", rows.length());
  const std::vector<Tensor> y =
      compute("segment_reduce", replaced(shape, rows.axis, segments), [&](const Index& i) {
        return operands.outputs(warpfold::scatter(
            reducer, operands.of(x(replaced(i, rows.axis, k)), k), k, {{i[rows.axis], ids(k)}}));
      });
  return auto_schedule(parameters({x, ids}, y), target);
}

}  // namespace warpfold::ops
