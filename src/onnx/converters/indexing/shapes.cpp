// Operators that make tensors from sizes, tell sizes, or change them and keep the elements' order.
#include <fmt/core.h>

#include <algorithm>

#include "arith/polynomial.h"
#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

/// Input `input` as the sizes of a tensor.
Shape sizes_from(const Call& c, std::size_t input) {
  Shape shape = c.formulas(input);
  for (const Expr& size : shape) {
    c.sizes.require(size >= 0, "the shape {} has a negative size", c.sizes.text(shape));
  }
  return shape;
}

template <class T>
Array array_of(const std::vector<T>& values, bool scalar, DType type) {
  Array array(scalar ? Integers{} : Integers{std::ssize(values)}, type);
  std::ranges::copy(values, array.data<T>());
  return array;
}

Tensor constant(const Call& c) {
  expect(c.node.attributes.size() == 1, "it must have just one attribute");
  const auto& [name, attribute] = *c.node.attributes.begin();
  if (const auto* packed = std::get_if<Packed>(&attribute)) return c.context.constant(*packed);
  if (name == "value") return c.context.constant(c.need<Array>(name));
  const bool scalar = !name.ends_with('s');
  if (name.starts_with("value_int")) {
    const Integers values = scalar ? Integers{c.need<std::int64_t>(name)} : c.need<Integers>(name);
    return c.context.constant(array_of(values, scalar, i64));
  }
  const Reals values = scalar ? Reals{c.need<double>(name)} : c.need<Reals>(name);
  return c.context.constant(array_of<float>({values.begin(), values.end()}, scalar, f32));
}

Tensor constant_of_shape(const Call& c) {
  for (const auto& [name, attribute] : c.node.attributes) {
    const auto* packed = std::get_if<Packed>(&attribute);
    if (packed == nullptr) continue;
    const Tensor only = c.context.constant(*packed);
    c.sizes.require(element_count(only.shape()) == 1, "its value must have just one element");
    return c.mark(c.filled(sizes_from(c, 0), only(Index(only.rank(), 0))), c.type_of(only));
  }
  const std::optional<Array> value = c.find<Array>("value");
  expect(!value || value->size() == 1, "its value must have just one element");
  return c.filled(sizes_from(c, 0), value ? element_of(*value, 0) : 0.0F);
}

Tensor eye_like(const Call& c) {
  expect(c[0].rank() == 2, "its input must have two axes");
  const auto code = c.find<std::int64_t>("dtype");
  return c.compute(c[0].shape(), [&](const Index& i) {
    return cast(code ? element_type(*code) : c[0].type(), i[1] - i[0] == modest(c.whole("k", 0)));
  });
}

Tensor range(const Call& c) {
  const DType type = c.all()[0].type();
  expect(!type.is_bool(), "it does not take bool");
  const auto given = [&](int input) { return widen(c.scalar(input)); };
  const bool is_read = type.is_float() && c.host.reads_data(given(0));
  const Expr start = is_read ? given(0) : c.host.evaluate(given(0));
  const Expr step = c.host.constant(given(2));
  expect(step->integer != 0 || step->real != 0, "its step is zero");
  Expr count;
  if (type.is_float()) {
    count = c.host.evaluate(cast(i64, ceil((given(1) - given(0)) / step)));
  } else {
    const Expr limit = c.host.evaluate(given(1));
    // The difference is taken in floats, where it cannot overflow.
    const auto roughly = [](const Expr& e) {
      return static_cast<double>(e.constant().value_or(0));
    };
    expect(std::abs(roughly(limit) - roughly(start)) < 0x1p62 && std::abs(roughly(step)) < 0x1p62,
           "its range is too wide");
    count =
        step->integer > 0 ? ceil_div(limit - start, step) : ceil_div(start - limit, -step->integer);
  }
  return c.compute({c.sizes.larger(count, 0)}, [&](const Index& i) {
    return cast(type, start + cast(step.type(), i[0]) * step);
  });
}

Tensor shape(const Call& c) {
  const std::int64_t rank = c[0].rank();
  const auto bound = [&](const char* name, std::int64_t otherwise) {
    const std::int64_t axis = c.whole(name, otherwise);
    return std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const Shape sizes = part(c[0].shape(), bound("start", 0), bound("end", rank));
  return c.compute({sizes.size()}, [&](const Index& i) {
    Expr size = 0;
    for (std::size_t k = 0; k < sizes.size(); ++k) size = select(i[0] == k, sizes[k], size);
    return size;
  });
}

Tensor size(const Call& c) { return c.filled({}, c.sizes.simplify(element_count(c[0].shape()))); }

/// The number of elements in `whole` for each element of `known`, with common factors cancelled.
Expr remaining_size(const Call& c, Shape whole, const Shape& known) {
  Shape divisors;
  for (const Expr& size : known) {
    const auto same =
        std::ranges::find_if(whole, [&](const Expr& e) { return ir::equal(e, size); });
    if (same != whole.end() && !size.constant()) {
      whole.erase(same);
    } else {
      divisors.push_back(size);
    }
  }
  const auto total = arith::Polynomial::of(c.sizes.simplify(element_count(whole)));
  const auto by = arith::Polynomial::of(c.sizes.simplify(element_count(divisors)));
  expect(!by.terms.empty() || by.constant != 0, "a size of -1 beside one of 0 could be anything");
  if (total.terms.size() == 1 && by.terms.size() == 1 && total.constant == 0 && by.constant == 0) {
    if (const auto rest = arith::quotient(total.terms[0].atoms, by.terms[0].atoms)) {
      return element_count(*rest) * total.terms[0].coefficient / by.terms[0].coefficient;
    }
  }
  return total.to_expr() / by.to_expr();
}

/// Whether only a run can tell if one of the sizes is -1.
bool may_be_open(const Call& c, const Shape& shape) {
  const auto may_be = [&](const Expr& size) {
    return c.sizes.depends_on_data(size) && !c.sizes.proves(size >= 0);
  };
  return std::ranges::any_of(shape, may_be) &&
         std::ranges::count(shape, -1, &Expr::constant) == 0 &&
         !c.sizes.proves(element_count(shape) == element_count(c[0].shape()));
}

/// Has the run put sizes in place of a 0 or a -1.
Shape settled_by_run(const Call& c, Shape shape, const std::string& message) {
  const Shape old = c[0].shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    c.sizes.require(shape[axis] >= -1, message);
    if (c.flag("allowzero") || axis >= old.size()) continue;
    shape[axis] = c.sizes.simplify(select(shape[axis] == 0, old[axis], shape[axis]));
  }
  const Expr remaining = element_count(old) / max(-element_count(shape), 1);
  for (Expr& size : shape) {
    if (!c.sizes.proves(size >= 0)) size = c.host.as_size(select(size < 0, remaining, size));
  }
  c.sizes.require(element_count(shape) == element_count(old), message);
  return shape;
}

Tensor reshape(const Call& c) {
  const Shape old = c[0].shape();
  Shape shape = c.formulas(1);
  const std::string message =
      fmt::format("cannot reshape {} to {}", c.sizes.text(old), c.sizes.text(shape));
  if (may_be_open(c, shape)) return c.reshape(c[0], settled_by_run(c, shape, message));
  std::optional<int> open;
  Integers least;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Expr& size = shape[axis];
    if (size.constant() == -1 && !open) {
      open = axis;
      continue;
    }
    c.sizes.require(size >= 0, message);
    least.push_back(c.sizes.example(size).value_or(1));
    // A size of 0 stands for the input's, unless that is switched off.
    const bool inside = axis < std::ssize(old);
    if (c.flag("allowzero") || (inside && c.sizes.proves(size == old[axis]))) continue;
    if (c.sizes.decide(size == 0) == true) {
      expect(inside, message);
      size = old[axis];
    } else {
      c.sizes.require(inside ? size != 0 || old[axis] == 0 : size != 0, message);
    }
  }
  checked_bytes(least, c[0].type());
  if (open) shape[*open] = c.sizes.simplify(remaining_size(c, old, without(shape, *open)));
  c.sizes.require(element_count(shape) == element_count(old), message);
  return c.reshape(c[0], shape);
}

Tensor flatten_input(const Call& c) {
  const Shape old = c[0].shape();
  const int rank = c[0].rank();
  const int axis = c.whole("axis", 1) == rank ? rank : c.axis(1, rank);
  return c.reshape(c[0], {element_count(part(old, 0, axis)), element_count(part(old, axis))});
}

Tensor squeeze(const Call& c) {
  const Shape old = c[0].shape();
  const std::optional<Integers> named = c.fixed_list("axes", 13, 1);
  const std::vector<int> axes = positions(named.value_or(Integers{}), c[0].rank());
  std::vector<int> kept;
  for (int axis = 0; axis < c[0].rank(); ++axis) {
    const Expr is_one = old[axis] == 1;
    if (std::ranges::count(axes, axis) > 0) {
      c.sizes.require(is_one, "axis {} of {} is not 1", axis, c.sizes.text(old));
    } else if (!axes.empty()) {
      kept.push_back(axis);
    } else if (!c.sizes.decide(is_one).value_or(false)) {
      c.sizes.require(!is_one,
                      "axis {} has a size of 1 in only some runs, so the result has no fixed rank. "
                      "Name the axes to squeeze",
                      axis);
      kept.push_back(axis);
    }
  }
  Shape shape;
  for (const int axis : kept) shape.push_back(old[axis]);
  return c.compute(shape, [&](const Index& i) {
    Index from(old.size(), 0);
    for (std::size_t k = 0; k < kept.size(); ++k) from[kept[k]] = i[k];
    return c[0](from);
  });
}

Tensor unsqueeze(const Call& c) {
  const Integers named = c.opset < 13 ? c.need<Integers>("axes") : c.integers(1);
  expect(named.size() <= max_rank, "it adds too many axes");
  std::vector<int> axes = positions(named, c[0].rank() + static_cast<int>(named.size()));
  std::ranges::sort(axes);
  Shape shape = c[0].shape();
  for (const int axis : axes) shape = inserted(shape, axis, 1);
  return c.reshape(c[0], shape);
}

Tensor expand(const Call& c) {
  return c.compute(c.broadcast(c[0].shape(), sizes_from(c, 1)),
                   [&](const Index& i) { return c.spread(c[0], i); });
}

const Family family({
    {"Constant",
     {9},
     0,
     "value value_float@12 value_floats@12 value_int@12 value_ints@12",
     constant},
    {"ConstantOfShape", {9}, 1, "value", constant_of_shape},
    {"Expand", {8}, 2, "", expand},
    {"EyeLike", {9}, 1, "dtype k", eye_like},
    {"Flatten", {9}, 1, "axis", flatten_input},
    {"Identity", {1}, 1, "", +[](const Call& c) { return Values{c.value(0)}; }},
    {"Range", {11}, 3, "stash_type@27=1", range},
    {"Reshape", {5}, 2, "allowzero@14", reshape},
    {"Shape", {1}, 1, "start@15 end@15", shape},
    {"Size", {1}, 1, "", size},
    {"Squeeze", {1, 12}, 1, "axes", squeeze},
    {"Squeeze", {13}, 2, "", squeeze},
    {"Unsqueeze", {1, 12}, 1, "axes", unsqueeze},
    {"Unsqueeze", {13}, 2, "", unsqueeze},
});

}  // namespace
}  // namespace warpfold::graph::onnx
