// MatMul, Gemm, GroupedMatMul and Einsum.
#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>

#include "onnx/converters.h"
#include "onnx/converters/layers/layers.h"

namespace warpfold::graph::onnx {

Tensor matmul(const Call& c, const Tensor& a, const Tensor& b, std::optional<DType> result) {
  const std::string message =
      fmt::format("cannot multiply {} by {}", c.sizes.text(a.shape()), c.sizes.text(b.shape()));
  expect(a.rank() > 0 && b.rank() > 0 && !a.type().is_bool(), message);
  if (a.rank() == 1) {
    const Tensor y = matmul(c, c.reshape(a, {1, a.shape()[0]}), b, result);
    return c.reshape(y, without(y.shape(), y.rank() - (b.rank() == 1 ? 1 : 2)));
  }
  if (b.rank() == 1) {
    const Tensor y = matmul(c, a, c.reshape(b, {b.shape()[0], 1}), result);
    return c.reshape(y, without(y.shape(), y.rank() - 1));
  }
  const Expr& depth = b.shape()[b.rank() - 2];
  c.sizes.require(a.shape().back() == depth, message);
  const Shape batch =
      c.broadcast(part(a.shape(), 0, a.rank() - 2), part(b.shape(), 0, b.rank() - 2));
  const auto operand = [&](const Tensor& x, const Shape& matrix) {
    Shape leading = part(batch, batch.size() + 2 - x.rank());
    for (std::size_t axis = 0; axis < leading.size(); ++axis) {
      if (c.sizes.proves(x.shape()[axis] == 1)) leading[axis] = 1;
    }
    const Shape shape = joined(leading, matrix);
    const auto may_stretch = [&](const Expr& size) { return c.context.stretchable.contains(size); };
    if (std::ranges::none_of(part(x.shape(), 0, leading.size()), may_stretch)) {
      return c.conform(x, shape);
    }
    return c.compute(shape, [&](const Index& i) { return c.spread(x, i); });
  };
  const Tensor left = operand(a, {a.shape()[a.rank() - 2], depth});
  return c.builder.matmul(left, operand(b, {depth, b.shape().back()}), result);
}

namespace {

Tensor gemm(const Call& c) {
  const auto operand = [&](const Tensor& x, bool transposed) {
    return transposed && x.rank() > 1 ? c.move_axis(x, x.rank() - 1, x.rank() - 2) : x;
  };
  expect((c[0].rank() == 2 || c.opset >= 29) && c[1].rank() == 2, "its operands must be matrices");
  const Tensor a = operand(c[0], c.flag("transA"));
  const Tensor b = operand(c.like(1, a), c.flag("transB"));
  const double alpha = c.real("alpha", 1);
  const double beta = c.has(2) ? c.real("beta", 1) : 0;
  if (alpha == 1 && beta == 0) return matmul(c, a, b);
  const DType type = a.type();
  const Tensor y = matmul(c, a, b, wide_type(type));
  if (beta != 0) c.stretch(c.like(2, a), y.shape());
  const bool exact = type.is_integer() && is_whole(alpha) && is_whole(beta);
  const auto scaled = [&](const Expr& x, double by) {
    if (exact) return x * ir::constant(type, static_cast<std::int64_t>(by));
    const Expr real = cast(real_type(type), x);
    return by == 1 ? real : real * by;
  };
  return c.compute(y.shape(), [&](const Index& i) {
    const Expr own = scaled(y(i), alpha);
    return cast(type, beta == 0 ? own : own + scaled(c.spread(c[2], i), beta));
  });
}

Tensor grouped_matmul(const Call& c) {
  const Tensor x = c[0];
  expect(x.rank() == 2 && c[1].rank() == 3 && c.indices(2).rank() == 2,
         "its input and its indices must have two axes, and its weights three");
  const bool transposed = c.flag("transB");
  const Tensor weights = c.like(1, x, replaced(c[1].shape(), transposed ? 2 : 1, x.shape()[1]));
  const Expr& width = weights.shape()[transposed ? 1 : 2];
  const Tensor groups = c.conform(c[2], {x.shape()[0], c[2].shape()[1]});
  const Tensor bias = c.optional(3, x, {weights.shape()[0], width});
  return c.compute(joined(groups.shape(), {width}), [&](const Index& i) {
    const Var k = reduce_axis("k", x.shape()[1]);
    const Expr group = groups(i[0], i[1]);
    const Expr weight = transposed ? weights(group, i[2], k) : weights(group, k, i[2]);
    const Expr sum = reduce_sum(widen(x(i[0], k)) * widen(weight), k);
    return cast(x.type(), c.has(3) ? sum + widen(bias(group, i[2])) : sum);
  });
}

/// A letter of an equation, or for an axis of an ellipsis its negative distance from the end.
using Label = int;
using Labels = std::vector<Label>;
using Point = std::map<Label, Expr>;

/// The labels of one term of an equation. `rank` counts the axes of its ellipsis too, and is
/// negative to give that ellipsis `-rank - 1` axes instead.
Labels parse_term(std::string_view term, int rank) {
  Labels labels;
  const std::size_t dots = term.find("...");
  for (std::size_t i = 0; i < term.size(); ++i) {
    if (i == dots) {
      const int count = rank < 0 ? -rank - 1 : rank - static_cast<int>(term.size()) + 3;
      for (int back = count; back > 0; --back) labels.push_back(-back);
      i += 2;
    } else {
      expect((term[i] >= 'a' && term[i] <= 'z') || (term[i] >= 'A' && term[i] <= 'Z'),
             "its equation has the malformed term " + quote(term));
      labels.push_back(term[i]);
    }
  }
  expect(rank < 0 || std::ssize(labels) == rank, "the term {} does not fit an input of {} axes",
         quote(term), rank);
  return labels;
}

/// Multiplies the operands from left to right, and sums over each label as soon as it can.
class Einsum {
 public:
  explicit Einsum(const Call& call) : c_(call) {
    std::string equation = c_.need<std::string>("equation");
    std::erase(equation, ' ');
    const std::size_t arrow = equation.find("->");
    std::string terms = equation.substr(0, arrow) + ",";
    const Tensors inputs = c_.all();
    expect(std::ranges::count(terms, ',') == std::ssize(inputs) && inputs.size() <= max_rank,
           "its equation must have one term for each input");
    expect(!inputs[0].type().is_bool(), "its inputs must hold numbers");
    std::map<Label, int> uses;
    for (const Tensor& x : inputs) {
      const std::size_t comma = terms.find(',');
      const Labels labels = parse_term(terms.substr(0, comma), x.rank());
      terms.erase(0, comma + 1);
      for (int axis = 0; axis < x.rank(); ++axis) {
        Expr& size = sizes_.try_emplace(labels[axis], 1).first->second;
        size = c_.broadcast({size}, {x.shape()[axis]})[0];
        ++uses[labels[axis]];
      }
      factors_.push_back(as_factor(x, labels));
    }
    if (arrow == std::string::npos) {
      for (const auto& [label, count] : uses) {
        if (label < 0 || count == 1) output_.push_back(label);
      }
      return;
    }
    const Label least = uses.empty() ? 0 : std::min(uses.begin()->first, 0);
    output_ = parse_term(std::string_view(equation).substr(arrow + 2), least - 1);
    for (const Label label : output_) {
      expect(uses.contains(label) && std::ranges::count(output_, label) == 1,
             "each letter of its result must be in an input, and in the result once");
    }
  }

  Tensor result() {
    // Partial results stay in f32. A lone product needs no cast: its sum is made in f32 anyway.
    if (!is_one_product()) {
      for (Factor& factor : factors_) {
        factor.read = [read = factor.read](const Point& point) { return widen(read(point)); };
      }
    }
    Factor total = factors_[0];
    for (std::size_t next = 1; next < factors_.size(); ++next) {
      std::set<Label> needed(output_.begin(), output_.end());
      for (std::size_t later = next + 1; later < factors_.size(); ++later) {
        needed.insert(factors_[later].labels.begin(), factors_[later].labels.end());
      }
      total = multiply(total, factors_[next], needed);
    }
    return c_.as(c_[0].type(), summed(total, output_));
  }

 private:
  struct Factor {
    std::set<Label> labels;
    std::function<Expr(const Point&)> read;
  };

  Factor as_factor(const Tensor& x, const Labels& labels) const {
    return {{labels.begin(), labels.end()}, [this, x, labels](const Point& point) {
              Index index;
              for (const Label label : labels) index.push_back(point.at(label));
              return c_.spread(x, index);
            }};
  }

  bool is_one_product() const {
    return factors_.size() == 2 && std::ranges::all_of(sizes_, [&](const auto& entry) {
             const Label label = entry.first;
             return std::ranges::count(output_, label) > 0 ||
                    (factors_[0].labels.contains(label) && factors_[1].labels.contains(label));
           });
  }

  /// A tensor with one axis for each of `axes`. The factor's other labels are summed over.
  Tensor summed(const Factor& factor, const Labels& axes) const {
    Shape shape;
    for (const Label label : axes) shape.push_back(sizes_.at(label));
    return c_.compute(shape, [&](const Index& i) {
      Point point;
      for (std::size_t axis = 0; axis < axes.size(); ++axis) point[axes[axis]] = i[axis];
      std::vector<Var> others;
      for (const Label label : factor.labels) {
        if (point.contains(label)) continue;
        point[label] = others.emplace_back(reduce_axis("k", sizes_.at(label)));
      }
      return others.empty() ? factor.read(point) : reduce_sum(factor.read(point), others);
    });
  }

  /// The factor, summed over each label that is in neither set. The output's labels come first.
  Factor keeping(const Factor& factor, const std::set<Label>& needed,
                 const std::set<Label>& also = {}) const {
    Labels axes;
    for (const Labels& labels : {output_, Labels(factor.labels.begin(), factor.labels.end())}) {
      std::ranges::copy_if(labels, std::back_inserter(axes), [&](Label label) {
        return factor.labels.contains(label) && std::ranges::count(axes, label) == 0 &&
               (needed.contains(label) || also.contains(label));
      });
    }
    return axes.size() == factor.labels.size() ? factor : as_factor(summed(factor, axes), axes);
  }

  Factor multiply(const Factor& a, const Factor& b, const std::set<Label>& needed) const {
    const Factor left = keeping(a, needed, b.labels);
    const Factor right = keeping(b, needed, a.labels);
    Factor both{left.labels, [left = left.read, right = right.read](const Point& point) {
                  return left(point) * right(point);
                }};
    both.labels.insert(right.labels.begin(), right.labels.end());
    return keeping(both, needed);
  }

  const Call& c_;
  Point sizes_;
  std::vector<Factor> factors_;
  Labels output_;
};

const Family family({
    {"Einsum", {12}, many, "equation", +[](const Call& c) { return Einsum(c).result(); }},
    {"Gemm", {9}, 3, "alpha beta transA transB", gemm},
    {"GroupedMatMul", {29}, 4, "transB", grouped_matmul},
    {"MatMul", {9}, 2, "", +[](const Call& c) { return matmul(c, c[0], c.like(1, c[0])); }},
});

}  // namespace
}  // namespace warpfold::graph::onnx
