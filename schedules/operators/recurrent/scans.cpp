#include "schedules/operators/recurrent/scans.h"

#include <fmt/core.h>

#include <algorithm>

#include "schedules/tiling/rows.h"
#include "warpfold/error.h"
#include "warpfold/ops/recurrent.h"

namespace warpfold::ops {
namespace {

using Tensors = std::vector<Tensor>;

DType state_type(DType type) { return type == f64 ? f64 : f32; }

void require_axes(const std::string& op, const Shape& shape, DType type, const std::string& axes) {
  require_float(op, type);
  if (std::ssize(shape) == std::ranges::count(axes, ',') + 1) return;
  throw InputError(
      fmt::format("{} takes tensors of [{}], but its first has {} axes", op, axes, shape.size()));
}

Operator scheduled(const Tensors& inputs, const Tensor& first, const Steps& steps,
                   const Target& target) {
  std::vector<Parameter> parameters(inputs.begin(), inputs.end());
  if (first.definition()) parameters.emplace_back(first);
  parameters.insert(parameters.end(), {steps.outputs[0], steps.state[0]});
  return auto_schedule(parameters, target);
}

Tensor state_input(bool wanted, const Shape& shape, DType type) {
  return wanted ? placeholder("initial", shape, state_type(type)) : Tensor();
}

}  // namespace

Tensor first_state(const Tensor& first, const Shape& shape, const Tensor& like) {
  return compute("first", shape, [&](const Index& i) {
    return cast(state_type(like.type()), first.definition() ? first(i) : 0);
  });
}

Steps selective_scan_of(const Tensor& u, const Tensor& delta, const Tensor& a, const Tensor& b,
                        const Tensor& c, const Tensor& d, const Tensor& first) {
  const Shape shape{u.shape()[0], u.shape()[1], a.shape()[1]};
  const auto step = [&](const Var& t, const Tensors& state) {
    const Tensor h = compute("h", shape, [&](Var row, Var channel, Var n) {
      const Expr dt = widened(delta(row, channel, t));
      return exp(dt * widened(a(channel, n))) * state[0](row, channel, n) +
             dt * widened(u(row, channel, t)) * widened(b(row, n, t));
    });
    const Var n = reduce_axis("n", shape[2]);
    const Tensor y = compute("y", part(shape, 0, 2), [&](Var row, Var channel) {
      return cast(u.type(), reduce_sum(widened(c(row, n, t)) * h(row, channel, n), n) +
                                widened(d(channel)) * widened(u(row, channel, t)));
    });
    return Steps{{h}, {y}};
  };
  return recurrence("selective_scan", {first_state(first, shape, u)}, u.shape()[2], step, {2});
}

Steps wkv6_of(const Tensor& r, const Tensor& k, const Tensor& v, const Tensor& w, const Tensor& u,
              const Tensor& first) {
  const Expr& width = r.shape()[3];
  const Shape shape = replaced(r.shape(), 2, width);
  const Tensor decay =
      compute("decay", w.shape(), [&](const Index& i) { return exp(-exp(widened(w(i)))); });
  const auto step = [&](const Var& t, const Tensors& state) {
    const auto update = [&](const Var& row, const Var& head, const Var& i, const Var& j) {
      return widened(k(row, head, t, i)) * widened(v(row, head, t, j));
    };
    const Var i = reduce_axis("i", width);
    const Tensor y = compute("y", without(shape, 2), [&](Var row, Var head, Var j) {
      const Expr seen = state[0](row, head, i, j) + widened(u(head, i)) * update(row, head, i, j);
      return cast(r.type(), reduce_sum(widened(r(row, head, t, i)) * seen, i));
    });
    const Tensor s = compute("s", shape, [&](Var row, Var head, Var key, Var j) {
      return decay(row, head, t, key) * state[0](row, head, key, j) + update(row, head, key, j);
    });
    return Steps{{s}, {y}};
  };
  return recurrence("wkv6", {first_state(first, shape, r)}, r.shape()[2], step, {2});
}

Steps rg_lru_of(const Tensor& x, const Tensor& a, const Tensor& first) {
  const Shape shape = without(x.shape(), 1);
  const auto step = [&](const Var& t, const Tensors& state) {
    const Tensor h = compute("h", shape, [&](Var row, Var channel) {
      const Expr gate = widened(a(row, t, channel));
      return gate * state[0](row, channel) +
             sqrt(max(1 - gate * gate, 0)) * widened(x(row, t, channel));
    });
    return Steps{{h}, {compute("y", shape, [&](const Index& i) { return cast(x.type(), h(i)); })}};
  };
  return recurrence("rg_lru", {first_state(first, shape, x)}, x.shape()[1], step, {1});
}

Operator selective_scan(const Shape& shape, std::int64_t states, DType type, const Target& target,
                        bool initial) {
  require_axes("selective_scan", shape, type, "batch, channels, length");
  const Shape by_state = replaced(shape, 1, states);
  const Tensors in{placeholder("u", shape, type),
                   placeholder("delta", shape, type),
                   placeholder("A", {shape[1], states}, state_type(type)),
                   placeholder("B", by_state, type),
                   placeholder("C", by_state, type),
                   placeholder("D", {shape[1]}, state_type(type))};
  const Tensor first = state_input(initial, replaced(shape, 2, states), type);
  return scheduled(in, first, selective_scan_of(in[0], in[1], in[2], in[3], in[4], in[5], first),
                   target);
}

Operator wkv6(const Shape& shape, DType type, const Target& target, bool initial) {
  require_axes("wkv6", shape, type, "batch, heads, length, width");
  if (!shape[3].constant()) throw InputError("wkv6 needs a constant width");
  Tensors in;
  for (const char* name : {"r", "k", "v", "w"}) in.push_back(placeholder(name, shape, type));
  in.push_back(placeholder("u", {shape[1], shape[3]}, type));
  const Tensor first = state_input(initial, replaced(shape, 2, shape[3]), type);
  return scheduled(in, first, wkv6_of(in[0], in[1], in[2], in[3], in[4], first), target);
}

Operator rg_lru(const Shape& shape, DType type, const Target& target, bool initial) {
  require_axes("rg_lru", shape, type, "batch, length, channels");
  const Tensors in{placeholder("x", shape, type), placeholder("a", shape, type)};
  const Tensor first = state_input(initial, without(shape, 1), type);
  return scheduled(in, first, rg_lru_of(in[0], in[1], first), target);
}

}  // namespace warpfold::ops
