#include "schedules/operators/rows/softmax.h"

#include <limits>

#include "schedules/tiling/rows.h"
#include "tensor/index.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::ops {
namespace {

struct Softmax {
  DType wide() const { return x.type() == f64 ? f64 : f32; }
  Expr input(const Index& i) const { return cast(wide(), x(i)); }
  // What a row's sum of exponentials becomes, once, for all its elements to use.
  Expr normaliser(const Expr& sum) const { return logarithm ? log(sum) : fast_reciprocal(sum); }

  Tensor output(const Tensor& peak, const Tensor& e, const Tensor& total) const {
    return compute(logarithm ? "log_softmax" : "softmax", rows.shape, [&](const Index& i) {
      const Index row = rows.row_of(i);
      return cast(x.type(), logarithm ? input(i) - peak(row) - total(row) : e(i) * total(row));
    });
  }

  Tensor exponentials(const Tensor& peak) const {
    return compute("e", rows.shape,
                   [&](const Index& i) { return fast_exp(input(i) - peak(rows.row_of(i))); });
  }

  Rows rows;
  Tensor x;
  bool logarithm;
};

// Maximum, exponentials and their sum, with the row kept close by in between.
struct ThreePass {
  explicit ThreePass(const Softmax& op) {
    const Rows& rows = op.rows;
    const Var k = reduce_axis("k", rows.length());
    peak = compute("peak", rows.row_shape(), [&](const Index& row) {
      return reduce(Reducer::max_number(op.wide()), {op.input(rows.element(row, k))}, k)[0];
    });
    e = op.exponentials(peak);
    total = compute("total", rows.row_shape(), [&](const Index& row) {
      return op.normaliser(reduce_sum(e(rows.element(row, k)), k));
    });
    y = op.output(peak, e, total);
  }

  Tensor peak, e, total, y;
};

// Over (peak, sum of exp(x - peak)). A finite identity keeps -inf entries from making NaN.
Reducer online_softmax(DType type) {
  const double least =
      type == f64 ? std::numeric_limits<double>::lowest() : std::numeric_limits<float>::lowest();
  const auto merge = [](const Tuple& a, const Tuple& b) {
    const Expr rises = b[0] > a[0];
    const Expr scale = fast_exp(-abs(b[0] - a[0]));
    return Tuple{select(rises, b[0], a[0]),
                 fma(select(rises, a[1], b[1]), scale, select(rises, b[1], a[1]))};
  };
  return {{cast(type, least), cast(type, 0)}, merge, Symmetry::commutative};
}

// Each element is read once into registers and written once.
Variant on_chip(const Softmax& op, const GpuTile& tile) {
  const ThreePass t(op);
  Schedule s({t.y});
  const Var row = tile.apply(s[t.y], op.rows);
  for (const Tensor& stage : {s.cache_read(op.x, local), t.peak, t.e, t.total}) {
    s[stage].compute_at(s[t.y], row).tile_like(s[t.y]);
  }
  return {s, {op.x, t.y}};
}

// Many blocks share each row: one pass finds its peak and sum together, and another writes it.
Variant online(const Softmax& op, const GpuTile& tile) {
  const Rows& rows = op.rows;
  const Var k = reduce_axis("k", rows.length());
  const std::vector<Tensor> stats = compute("stats", rows.row_shape(), [&](const Index& row) {
    const Tuple r = reduce(online_softmax(op.wide()), {op.input(rows.element(row, k)), 1}, k);
    // The product is NaN if the peak is +inf.
    return Tuple{r[0], op.normaliser(r[1] + 0 * r[0])};
  });
  const Tensor e = op.exponentials(stats[0]);
  const Tensor y = op.output(stats[0], e, stats[1]);

  Schedule s({y});
  if (!op.logarithm) s[e].compute_inline();
  for (const auto& [stage, reader] : {std::pair(stats[0], stats[0]), {y, op.logarithm ? y : e}}) {
    const Var row = tile.apply(s[stage], rows, stage == y ? Along::maps : Along::reduces);
    s[s.cache_read(op.x, local, {reader})].compute_at(s[stage], row).tile_like(s[stage]);
  }
  return {s, {op.x, y}};
}

Operator build(const Shape& shape, DType type, int axis, const Target& target, bool logarithm) {
  const std::string name = logarithm ? "log_softmax" : "softmax";
  if (!type.is_float()) {
    throw InputError(name + " takes f16, bf16, f32 or f64, not " + type.name());
  }
  const Softmax op{Rows(name, shape, axis, target), placeholder("x", shape, type), logarithm};
  if (!target.is_gpu()) return auto_schedule({op.x, ThreePass(op).y}, target);
  std::vector<Variant> variants;
  const Knobs knobs = row_knobs(name, {op.x, ThreePass(op).y}, target);
  for (const GpuTile& tile : gpu_tiles(op.rows, type, target, knobs)) {
    variants.push_back(tile.holds_row ? on_chip(op, tile) : online(op, tile));
    for (const Expr& condition : tile.assumptions) variants.back().schedule.assume(condition);
  }
  return Operator(std::move(variants));
}

}  // namespace

Tensor softmax_of(const Tensor& x, int axis, bool logarithm) {
  const std::string name = logarithm ? "log_softmax" : "softmax";
  if (!x.type().is_float()) {
    throw InputError(name + " takes f16, bf16, f32 or f64, not " + x.type().name());
  }
  return ThreePass({Rows(name, x.shape(), axis), x, logarithm}).y;
}

Operator softmax(const Shape& shape, DType type, int axis, const Target& target) {
  return build(shape, type, axis, target, false);
}

Operator log_softmax(const Shape& shape, DType type, int axis, const Target& target) {
  return build(shape, type, axis, target, true);
}

}  // namespace warpfold::ops
