// The members of Call that define tensors: elementwise work, broadcasting and views.
#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "graph/indexing.h"
#include "onnx/call.h"
#include "onnx/state.h"

namespace warpfold::graph::onnx {

Tensor Call::compute(const Shape& shape, const Body& body) const {
  Shape simple;
  Integers least;
  for (const Expr& size : shape) {
    simple.push_back(sizes.simplify(size));
    least.push_back(sizes.example(simple.back()).value_or(1));
  }
  checked_bytes(least, u8);
  std::string name = node.op;
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  Tensor result = warpfold::compute(name, simple, body);
  checked_bytes(least, result.type());
  return result;
}

Tensor Call::filled(const Shape& shape, const Expr& value) const {
  return compute(shape, [&](const Index&) { return value; });
}

Tensor Call::map(const Tensor& x, const std::function<Expr(const Expr&)>& f) const {
  return compute(x.shape(), [&](const Index& i) { return f(x(i)); });
}

Expr Call::converted(const ElementType& to, const Expr& x) const {
  const bool saturate = flag("saturate", true);
  if (to.small != nullptr) {
    return to.small->is_exponent() ? power_of_two(x, text("round_mode", "up"), saturate)
                                   : to.small->nearest(x);
  }
  const DType type = to.held_as;
  if (!type.is_fp8() || !saturate) return cast(type, x);
  const double most = type == f8e4m3 ? 448 : type == f8e4m3fnuz ? 240 : 57344;
  return cast(type, clamp(cast(x.type() == f64 ? f64 : f32, x), -most, most));
}

Tensor Call::as(DType type, const Tensor& x) const {
  return x.type() == type ? x : map(x, [&](const Expr& value) { return cast(type, value); });
}

Tensor Call::add_bias(const Tensor& x, const Tensor& bias, int axis) const {
  if (!bias.definition()) return x;
  const Tensor list = conform(bias, {x.shape()[axis]});
  return compute(x.shape(), [&](const Index& i) {
    return cast(bias.type(), widen(x(i)) + widen(list(i[axis])));
  });
}

Tensor Call::zip(const Tensors& operands, const std::function<Expr(const Tuple&)>& f) const {
  Shape shape;
  for (const Tensor& x : operands) shape = broadcast(shape, x.shape());
  return compute(shape, [&](const Index& i) {
    Tuple values;
    for (const Tensor& x : operands) values.push_back(spread(x, i));
    return f(values);
  });
}

Shape Call::broadcast(const Shape& a, const Shape& b) const {
  Shape shape = a.size() >= b.size() ? a : b;
  for (std::size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Expr& m = a[a.size() - back];
    const Expr& n = b[b.size() - back];
    Expr& size = shape[shape.size() - back];
    if (sizes.proves(m == 1) || sizes.proves(n == 1)) {
      size = sizes.proves(n == 1) ? m : n;
    } else if (const Expr same = sizes.simplify(m == n); sizes.depends_on_data(same)) {
      const auto may_stretch = [&](const Expr& own) {
        if (!sizes.depends_on_data(own)) return sizes.decide(own == 1) == true;
        context.stretchable.insert(own);
        return true;
      };
      const Expr first_stretches = may_stretch(m) ? m == 1 : Expr(false);
      const Expr second_stretches = may_stretch(n) ? n == 1 : Expr(false);
      sizes.require(same || first_stretches || second_stretches,
                    "the shapes {} and {} do not broadcast", sizes.text(a), sizes.text(b));
      size = ir::is_false(second_stretches) ? n : sizes.simplify(select(first_stretches, n, m));
    } else if (sizes.decide(m == n).value_or(true)) {
      sizes.require(m == n, "{} must equal {}", m.to_string(), n.to_string());
      size = n.constant() ? n : m;
    } else if (sizes.decide(m == 1) == true) {
      size = n;
    } else {
      sizes.require(n == 1, "the shapes {} and {} do not broadcast", sizes.text(a), sizes.text(b));
      size = m;
    }
  }
  return shape;
}

void Call::stretch(const Tensor& x, const Shape& shape) const {
  const std::string message =
      fmt::format("{} does not broadcast to {}", sizes.text(x.shape()), sizes.text(shape));
  const Shape both = broadcast(shape, x.shape());
  expect(both.size() == shape.size(), message);
  for (std::size_t i = 0; i < both.size(); ++i) sizes.require(both[i] == shape[i], message);
}

Expr Call::spread(const Tensor& x, const Index& index) const {
  Index own = part(index, index.size() - x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr& size = x.shape()[axis];
    if (context.stretchable.contains(size)) own[axis] = min(own[axis], size - 1);
    if (sizes.proves(size == 1)) own[axis] = 0;
  }
  return x(own);
}

Tensor Call::conform(const Tensor& x, const Shape& shape) const {
  if (std::ranges::equal(x.shape(), shape, ir::equal)) return x;
  const std::string message = fmt::format("an input has the shape {} where {} is needed",
                                          sizes.text(x.shape()), sizes.text(shape));
  expect(x.shape().size() == shape.size(), message);
  for (int axis = 0; axis < x.rank(); ++axis)
    sizes.require(x.shape()[axis] == shape[axis], message);
  return warpfold::compute("same", shape, [&](const Index& i) { return x(i); });
}

Tensor Call::reshape(const Tensor& x, const Shape& shape) const {
  const Shape& old = x.shape();
  if (std::ranges::equal(old, shape, ir::equal)) return x;
  return compute(shape, [&](const Index& i) {
    // Each run of axes whose sizes have the same product is mapped by itself, which spares the
    // divisions.
    Index from;
    std::size_t done = 0;
    for (std::size_t end = 0; end <= shape.size(); ++end) {
      const Shape run = part(shape, done, end);
      for (std::size_t old_end = from.size(); old_end <= old.size(); ++old_end) {
        const Shape old_run = part(old, from.size(), old_end);
        if (!sizes.proves(element_count(run) == element_count(old_run))) continue;
        from = joined(from, unflatten(flatten(part(i, done, end), run), old_run));
        done = end;
        break;
      }
    }
    const Expr rest = flatten(part(i, done), part(shape, done));
    return x(joined(from, unflatten(rest, part(old, from.size()))));
  });
}

Tensor Call::transpose(const Tensor& x, const std::vector<int>& order) const {
  Shape shape;
  for (const int axis : order) shape.push_back(x.shape()[axis]);
  return compute(shape, [&](const Index& i) {
    Index from(i.size());
    for (std::size_t k = 0; k < i.size(); ++k) from[order[k]] = i[k];
    return x(from);
  });
}

Tensor Call::move_axis(const Tensor& x, int from, int to) const {
  std::vector<int> order = first_axes(x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return from == to ? x : transpose(x, order);
}

Tensor Call::concat(const Tensors& parts, int axis) const {
  if (Tensor all = append_to_cache(*this, parts, axis); all.definition()) return all;
  // A chain of selects is kept this short, so that no expression grows deep.
  // The sum of sizes that depend on the data is shorter still, as all later reasoning repeats it.
  const auto varies = [&](const Tensor& x) {
    return axis < x.rank() && sizes.depends_on_data(x.shape()[axis]);
  };
  constexpr std::ptrdiff_t most_varying = 8;
  const bool abbreviates = std::ranges::count_if(parts, varies) > most_varying;
  const std::ptrdiff_t most_parts = abbreviates ? most_varying : 64;
  Tensors kept;
  if (std::ssize(parts) > most_parts) {
    for (auto first = parts.begin(); first != parts.end();) {
      const auto last = first + std::min(most_parts, parts.end() - first);
      const Tensor group = concat({std::exchange(first, last), last}, axis);
      const Expr& size = group.shape()[axis];
      kept.push_back(abbreviates && varies(group) ? narrow(group, axis, 0, host.as_size(size))
                                                  : group);
    }
    return concat(kept, axis);
  }
  const Shape& first = parts.at(0).shape();
  Expr length = 0;
  for (const Tensor& x : parts) {
    expect_type(x, parts[0]);
    expect(x.rank() == parts[0].rank(), "its inputs differ in their numbers of axes");
    const Expr& size = x.shape()[axis];
    const Tensor same = conform(x, replaced(first, axis, size));
    if (size.constant() == 0) continue;
    kept.push_back(same);
    length = sizes.simplify(length + size);
  }
  if (kept.size() <= 1) return kept.empty() ? parts[0] : kept[0];
  return compute(replaced(first, axis, length),
                 [&](const Index& i) { return concat_element(kept, axis, i); });
}

Tensors Call::split(const Tensor& x, int axis, const Shape& lengths) const {
  const Expr& size = x.shape()[axis];
  const std::string message =
      fmt::format("cannot split {} into {}", sizes.text({size}), sizes.text(lengths));
  Tensors parts;
  Expr begin = 0;
  for (const Expr& length : lengths) {
    sizes.require(length >= 0, message);
    parts.push_back(narrow(x, axis, begin, length));
    begin = sizes.simplify(begin + length);
  }
  sizes.require(begin == size, message);
  return parts;
}

Tensor Call::narrow(const Tensor& x, int axis, const Expr& begin, const Expr& count) const {
  return compute(replaced(x.shape(), axis, count),
                 [&](const Index& i) { return x(replaced(i, axis, i[axis] + begin)); });
}

}  // namespace warpfold::graph::onnx
