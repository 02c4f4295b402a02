// Writes a network once, for the model builder and as plain definitions for the reference
// evaluator.
#pragma once

#include <warpfold/model.h>

#include <cmath>
#include <map>
#include <ranges>

#include "tensor/index.h"
#include "tensor/reference.h"
#include "tests/support/on_targets.h"

namespace warpfold::test {

using Sizes = std::vector<std::int64_t>;

inline Array noise(const Sizes& shape, int seed = 0, DType type = f32) {
  return array(shape, type, [&](std::int64_t i) { return std::sin(seed + 0.7 * (i * i % 1009)); });
}

inline Tensor relu(const Tensor& x) {
  return compute("relu", x.shape(), [&](const Index& i) { return max(x(i), 0); });
}

inline Tensor add(const Tensor& a, const Tensor& b) {
  return compute("add", a.shape(), [&](const Index& i) { return a(i) + b(i); });
}

inline Tensor add_along(const Tensor& x, int axis, const Tensor& bias) {
  return compute("bias", x.shape(), [&](const Index& i) { return x(i) + bias(i[axis]); });
}

inline Tensor reshape(const Tensor& x, const Shape& shape) {
  return compute("reshape", shape, [&](const Index& i) {
    Expr position = 0;
    for (std::size_t d = 0; d < i.size(); ++d) position = position * shape[d] + i[d];
    Index from(x.rank());
    for (int d = x.rank(); d-- > 0; position = position / x.shape()[d]) {
      from[d] = d > 0 ? position % x.shape()[d] : position;
    }
    return x(from);
  });
}

inline Tensor transpose(const Tensor& x, const std::vector<int>& axes) {
  Shape shape;
  for (const int axis : axes) shape.push_back(x.shape()[axis]);
  return compute("transpose", shape, [&](const Index& i) {
    Index from(i.size());
    for (std::size_t d = 0; d < i.size(); ++d) from[axes[d]] = i[d];
    return x(from);
  });
}

inline Tensor slice(const Tensor& x, int axis, std::int64_t begin, const Expr& length,
                    int step = 1) {
  Shape shape = x.shape();
  shape[axis] = length;
  return compute("slice", shape, [&](Index i) {
    i[axis] = i[axis] * step + begin;
    return x(i);
  });
}

inline Tensor concat(const std::vector<Tensor>& parts, int axis) {
  std::int64_t end = 0;
  for (const Tensor& part : parts) end += *part.shape()[axis].constant();
  Shape shape = parts[0].shape();
  shape[axis] = end;
  return compute("concat", shape, [&](Index i) {
    const Expr position = i[axis];
    Expr value;
    for (const Tensor& part : std::views::reverse(parts)) {
      const std::int64_t begin = end - *part.shape()[axis].constant();
      i[axis] = position - begin;
      value = value.defined() ? select(position < end, part(i), value) : part(i);
      end = begin;
    }
    return value;
  });
}

/// Keeps the axis, with length 1.
inline Tensor sum_along(const Tensor& x, int axis) {
  Shape shape = x.shape();
  const Var k = reduce_axis("k", std::exchange(shape[axis], 1));
  return compute("sum", shape, [&](Index i) {
    i[axis] = k;
    return reduce_sum(x(i), k);
  });
}

class Net {
 public:
  using Describe = std::function<void(Net&)>;

  /// If `plain`, there is no model. If `written_out`, the model uses none of the builder's
  /// operators.
  Net(const Describe& describe, bool plain, bool written_out = false)
      : plain_(plain), written_out_(plain || written_out) {
    describe(*this);
  }

  ModelBuilder builder;

  Tensor input(const Shape& shape, DType type = f32) {
    const std::string name = "in" + std::to_string(inputs_.size());
    return inputs_.emplace_back(plain_ ? placeholder(name, shape, type)
                                       : builder.input(name, shape, type));
  }

  Tensor weights(const Sizes& shape) {
    const Array& values = values_.emplace_back(noise(shape, static_cast<int>(values_.size()) + 1));
    if (!plain_) return builder.constant(values);
    return constants_.emplace_back(placeholder("w", {shape.begin(), shape.end()}, f32));
  }

  void output(const Tensor& y) {
    if (!plain_) builder.output("out" + std::to_string(outputs_.size()), y);
    outputs_.push_back(compute("out", y.shape(), [&](const Index& i) { return y(i); }));
  }

  /// With an odd window, padded so that the image keeps its size.
  Tensor conv(const Tensor& x, std::int64_t filters, std::int64_t size = 3) {
    const Tensor w = weights({filters, *x.shape()[1].constant(), size, size});
    const Sizes pads(2, size / 2);
    if (!written_out_) return builder.conv(x, w, {{}, {}, pads, pads});
    const Var c = reduce_axis("c", x.shape()[1]);
    const Var r = reduce_axis("r", size);
    const Var s = reduce_axis("s", size);
    return compute("conv", {x.shape()[0], filters, x.shape()[2], x.shape()[3]},
                   [&](const Index& i) {
                     const Expr row = i[2] + r - size / 2;
                     const Expr column = i[3] + s - size / 2;
                     const Expr inside =
                         0 <= row && row < x.shape()[2] && 0 <= column && column < x.shape()[3];
                     return reduce_sum(
                         select(inside, x(i[0], c, row, column), 0) * w(i[1], c, r, s), {c, r, s});
                   });
  }

  /// Over squares of 2 by 2.
  Tensor max_pool(const Tensor& x) {
    if (!written_out_) return builder.max_pool(x, {2, 2}, {{2, 2}});
    const Var r = reduce_axis("r", 2);
    const Var s = reduce_axis("s", 2);
    const Shape& n = x.shape();
    return compute("pool", {n[0], n[1], *n[2].constant() / 2, *n[3].constant() / 2},
                   [&](const Index& i) {
                     return reduce_max(x(i[0], i[1], 2 * i[2] + r, 2 * i[3] + s), {r, s});
                   });
  }

  /// `b` has two axes, or the leading ones of `a`.
  Tensor matmul(const Tensor& a, const Tensor& b) {
    if (!written_out_) return builder.matmul(a, b);
    Shape shape = a.shape();
    const Var k = reduce_axis("k", std::exchange(shape.back(), b.shape().back()));
    return compute("product", shape, [&](Index i) {
      Index j(i.end() - b.rank(), i.end());
      j[b.rank() - 2] = i.back() = k;
      return reduce_sum(a(i) * b(j), k);
    });
  }

  Tensor softmax(const Tensor& x, int axis) {
    if (!written_out_) return builder.softmax(x, axis);
    const Tensor e = compute("e", x.shape(), [&](const Index& i) { return exp(x(i)); });
    const Tensor total = sum_along(e, axis);
    return compute("softmax", x.shape(), [&](const Index& i) {
      Index row = i;
      row[axis] = 0;
      return e(i) / total(row);
    });
  }

  std::vector<Array> evaluate(const std::vector<Array>& inputs) const {
    std::vector<Parameter> parameters(inputs_.begin(), inputs_.end());
    parameters.insert(parameters.end(), constants_.begin(), constants_.end());
    parameters.insert(parameters.end(), outputs_.begin(), outputs_.end());
    std::vector<Argument> arguments(inputs.begin(), inputs.end());
    arguments.insert(arguments.end(), values_.begin(), values_.end());
    return tensor::evaluate(parameters, arguments, {.in_f64 = true});
  }

 private:
  bool plain_;
  bool written_out_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> constants_;
  std::vector<Array> values_;
  std::vector<Tensor> outputs_;
};

inline void expect_close(const Array& actual, const Array& expected, double tolerance = 1e-4) {
  ASSERT_EQ(actual.shape(), expected.shape());
  double largest = 1e-6;
  for (const double value : expected.values()) largest = std::max(largest, std::abs(value));
  EXPECT_THAT(actual.values(),
              testing::Pointwise(testing::DoubleNear(tolerance * largest), expected.values()));
}

inline Model compile_for(const ModelBuilder& builder, const Target& target) {
  return compile(builder, target, {.emulate = !target.has_device()});
}

inline std::vector<Array> on_device(std::vector<Array> arrays, const Model& model) {
  for (Array& array : arrays) array = array.to(model.device());
  return arrays;
}

/// Compares the model with the reference on each set of inputs. Returns its calls' kinds, in order.
inline std::string checked_calls(const Net::Describe& describe, const Target& target,
                                 const std::vector<std::vector<Array>>& runs) {
  const Model model = compile_for(Net(describe, false).builder, target);
  const Net plain(describe, true);
  std::vector<Array> outputs;
  for (const std::vector<Array>& inputs : runs) {
    model.run(on_device(inputs, model), outputs);
    const std::vector<Array> expected = plain.evaluate(inputs);
    EXPECT_EQ(outputs.size(), expected.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) expect_close(outputs[i], expected.at(i));
  }
  std::string kinds;
  for (const LayerProfile& layer : model.profile(on_device(runs[0], model))) {
    kinds += (kinds.empty() ? "" : " ") + layer.kind;
  }
  return kinds;
}

}  // namespace warpfold::test
