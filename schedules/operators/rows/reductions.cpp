// Reductions: definitions alone, which the automatic schedule tiles.
#include "warpfold/ops/reductions.h"

#include <algorithm>

#include "schedules/operators/rows/moments.h"
#include "schedules/operators/rows/one_pass.h"
#include "schedules/tiling/rows.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

// The type to compute in, for an operator that takes only floats.
DType wide_type(const std::string& op, DType type) {
  if (type.is_float()) return type == f64 ? f64 : f32;
  throw InputError(op + " takes f16, bf16, f32 or f64, not " + type.name());
}

// An input, and stages that reduce it over some of its axes.
class Reduction {
 public:
  Reduction(std::string name, const Shape& shape, DType type, const Axes& axes)
      : name_(std::move(name)), x_(placeholder("x", shape, type)), reduced_(shape.size()) {
    for (const int axis : axes) {
      Var& k = reduced_[Rows(name_, shape, axis).axis];
      if (k.defined())
        throw InputError(name_ + " is given the axis " + std::to_string(axis) + " twice");
      k = reduce_axis("k", shape[&k - reduced_.data()]);
    }
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (!reduced_[d].defined()) {
        kept_.push_back(shape[d]);
        continue;
      }
      axes_.push_back(reduced_[d]);
      const auto known = shape[d].constant();
      count_ = known && count_.constant() ? *known * *count_.constant() : count_ * shape[d];
    }
  }

  const Tensor& input() const { return x_; }
  const std::vector<Var>& axes() const { return axes_; }

  // Whether a second pass over each row would have to read it from a GPU's memory again.
  bool needs_one_pass(const Target& target) const {
    if (!target.is_gpu()) return false;
    const bool contiguous = !reduced_.empty() && reduced_.back().defined();
    const Rows rows(name_, contiguous ? Shape{count_} : Shape{count_, target.vector_bytes()}, 0);
    return !gpu_tiles(rows, x_.type(), target).back().holds_row;
  }

  DType wide() const { return wide_type(name_, x_.type()); }

  // `body` takes the element that the reduction is at, and the index of the result.
  template <class Body>
  Tensor stage(const std::string& name, const Body& body) const {
    return compute(name, kept_, [&](const Index& row) {
      Index element;
      auto next = row.begin();
      for (const Var& k : reduced_) element.push_back(k.defined() ? k : *next++);
      return body(x_(element), row);
    });
  }

  Expr average(const Expr& value) const { return reduce_sum(value, axes_) / cast(wide(), count_); }

  template <class Body>
  Operator finish(const Target& target, const Body& body) const {
    return auto_schedule({x_, stage(name_, body)}, target);
  }

 private:
  std::string name_;
  Tensor x_;
  std::vector<Var> reduced_;  // Defined for each axis that is reduced.
  std::vector<Var> axes_;
  Shape kept_;
  Expr count_ = 1;
};

Operator plain(const Reduction& r, Expr (*reduce_all)(const Expr&, const ReduceAxes&),
               const Target& target) {
  return r.finish(target, [&](const Expr& x, const Index&) { return reduce_all(x, r.axes()); });
}

// Integers are added and multiplied in 64 bits, as in NumPy.
Expr widened(const Expr& x) {
  return x.type().is_integer() ? cast(x.type().is_signed() ? i64 : u64, x) : x;
}

Operator total(const Reduction& r, Expr (*reduce_all)(const Expr&, const ReduceAxes&),
               const Target& target) {
  return r.finish(target,
                  [&](const Expr& x, const Index&) { return reduce_all(widened(x), r.axes()); });
}

// The greatest or least of 0 or 1 for each element, in lanes as wide as the elements.
Operator truth(const Reduction& r, Expr (*reduce_all)(const Expr&, const ReduceAxes&),
               const Target& target) {
  const DType type = r.input().type();
  const DType flag{DType::Kind::uint, std::clamp<std::uint8_t>(type.bits, u8.bits, u32.bits)};
  return r.finish(target, [&](const Expr& x, const Index&) {
    return cast(boolean, reduce_all(cast(flag, cast(boolean, x)), r.axes()));
  });
}

Operator position_of(const std::string& name, const Shape& shape, DType type, int axis,
                     const Reducer& reducer, const Target& target) {
  const Expr length = Rows(name, shape, axis).length();
  if (length.constant() == 0) throw InputError(name + " of an empty axis has no answer");
  const Reduction r(name, shape, type, {axis});
  Operator op = r.finish(target, [&](const Expr& x, const Index&) {
    return reduce(reducer, {x, r.axes()[0]}, r.axes())[1];
  });
  for (Variant variant : op.variants()) variant.schedule.assume(length > 0);
  return op;
}

}  // namespace

Operator sum(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return total({"sum", shape, type, axes}, reduce_sum, target);
}

Operator prod(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return total({"prod", shape, type, axes}, reduce_prod, target);
}

Operator max(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return plain({"max", shape, type, axes}, reduce_max, target);
}

Operator min(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return plain({"min", shape, type, axes}, reduce_min, target);
}

Operator any(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return truth({"any", shape, type, axes}, reduce_max, target);
}

Operator all(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  return truth({"all", shape, type, axes}, reduce_min, target);
}

Operator mean(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  const Reduction r("mean", shape, type, axes);
  return r.finish(target, [&](const Expr& x, const Index&) {
    return cast(type, r.average(cast(r.wide(), x)));
  });
}

Operator var(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  const Reduction r("var", shape, type, axes);
  const RowSpace space("var", shape, type, axes);
  const Tensor& x = r.input();
  const bool one_pass = r.needs_one_pass(target);
  const Tensor origin = origin_of(space, x, may_drift(space) && !target.is_gpu());
  const Tensor y = space.per_row("var", [&](const Index& i, const Index& row) {
    const Tuple moments = one_pass ? running_moments(space, x(i))
                                   : moments_about_origin(space, space.widened(x(i)) - origin(row));
    return cast(type, moments.back());
  });
  return auto_schedule({x, y}, target);
}

Operator logsumexp(const Shape& shape, DType type, const Axes& axes, const Target& target) {
  const Reduction r("logsumexp", shape, type, axes);
  // A lone row's peak would take a kernel of its own.
  if (r.needs_one_pass(target) || (target.is_gpu() && axes.size() == shape.size())) {
    return r.finish(target, [&](const Expr& x, const Index&) {
      const Tuple sum = reduce(shifted_exponentials(r.wide()), {cast(r.wide(), x), 1}, r.axes());
      return cast(type, log(sum[1]) + sum[0]);
    });
  }
  // An infinite peak is not subtracted, so that it gives an infinity rather than NaN.
  const Tensor shift = r.stage("shift", [&](const Expr& x, const Index&) {
    const Expr peak = reduce(Reducer::max_number(r.wide()), {cast(r.wide(), x)}, r.axes())[0];
    return select(abs(peak) < highest(r.wide()), peak, 0);
  });
  return r.finish(target, [&](const Expr& x, const Index& row) {
    return cast(type, log(reduce_sum(exp(cast(r.wide(), x) - shift(row)), r.axes())) + shift(row));
  });
}

Operator argmax(const Shape& shape, DType type, int axis, const Target& target) {
  return position_of("argmax", shape, type, axis, Reducer::argmax(type), target);
}

Operator argmin(const Shape& shape, DType type, int axis, const Target& target) {
  return position_of("argmin", shape, type, axis, Reducer::argmin(type), target);
}

Operator cumsum(const Shape& shape, DType type, int axis, const Target& target) {
  const int along = Rows("cumsum", shape, axis).axis;
  const Tensor x = placeholder("x", shape, type);
  const Tensor y = compute("cumsum", shape,
                           [&](const Index& i) { return scan_sum(widened(x(i)), Var(i[along])); });
  return auto_schedule({x, y}, target);
}

}  // namespace warpfold::ops
