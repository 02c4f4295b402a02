#include "graph/indexing.h"

#include <algorithm>

#include "arith/simplify.h"

namespace warpfold::graph {
namespace {

using arith::Polynomial;
using ir::Op;

bool is_one(const Expr& size) { return ir::is_constant(size, 1); }

Expr address_of(const std::vector<Expr>& index, const Strided& place) {
  Expr address = place.offset;
  for (std::size_t d = 0; d < index.size(); ++d) address = address + index[d] * place.strides[d];
  return address;
}

// Walks a tree of selects, knowing the run of the axis that each branch is taken for.
class ConcatFinder {
 public:
  ConcatFinder(const Definition& formula, std::size_t axis) : formula_(formula), concat_{axis} {}

  std::optional<Concat> find(std::int64_t length) && {
    struct Branch {
      Expr e;
      std::int64_t begin;
      std::int64_t end;
    };
    std::vector<Branch> pending{{formula_.body[0], 0, length}};
    while (!pending.empty()) {
      const auto [e, begin, end] = pending.back();
      pending.pop_back();
      if (begin >= end) continue;
      if (e->op != Op::select) {
        if (!add_part(e, begin, end)) return std::nullopt;
        continue;
      }
      const Expr test = arith::simplify(e->args[0]);
      const bool below = test->op == Op::lt;
      if ((!below && test->op != Op::le) || !ir::equal(test->args[below ? 0 : 1], axis())) {
        return std::nullopt;
      }
      const auto limit = ir::as_integer(test->args[below ? 1 : 0]);
      if (!limit) return std::nullopt;
      pending.push_back({e->args[below ? 2 : 1], std::max(begin, *limit), end});
      pending.push_back({e->args[below ? 1 : 2], begin, std::min(end, *limit)});
    }
    return concat_.parts.size() > 1 ? std::optional(std::move(concat_)) : std::nullopt;
  }

 private:
  const Var& axis() const { return formula_.axes[concat_.axis]; }

  bool add_part(const Expr& read, std::int64_t begin, std::int64_t end) {
    if (read->op != Op::read) return false;
    Definition part{.shape = formula_.shape, .axes = formula_.axes};
    part.shape[concat_.axis] = end - begin;
    concat_.parts.push_back({tensor::tensor_of(read), begin});
    return reads_in_place(part, ir::substitute(read, {{axis(), axis() + begin}}));
  }

  const Definition& formula_;
  Concat concat_;
};

}  // namespace

arith::Facts facts_of(const Shape& shape, const std::vector<Var>& axes) {
  arith::Facts facts;
  for (const Expr& size : shape) {
    if (size.constant()) continue;
    ir::visit(size, [&](const Expr& part) {
      if (part->op == Op::variable) facts.assume(part >= 0);
    });
    facts.assume(size > 0);
    // No factor of a product that is not zero is zero.
    const Polynomial sum = Polynomial::of(size);
    if (sum.terms.size() != 1 || sum.constant != 0) continue;
    for (const Expr& factor : sum.terms[0].atoms) {
      if (factor->op == Op::variable) facts.assume(factor > 0);
    }
  }
  for (std::size_t d = 0; d < axes.size(); ++d) facts.bind(axes[d], 0, shape[d]);
  return facts;
}

arith::Facts facts_of(const Definition& definition) {
  arith::Facts facts = facts_of(definition.shape, definition.axes);
  if (!definition.reduction) return facts;
  for (const auto& axis : definition.reduction->axes) {
    facts.bind(axis.var, axis.begin, axis.begin + axis.extent);
  }
  return facts;
}

Shape row_major(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t d = shape.size(); d-- > 1;) {
    strides[d - 1] = arith::simplify(strides[d] * shape[d]);
  }
  return strides;
}

bool same_strides(const Shape& shape, const Shape& a, const Shape& b) {
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (!is_one(shape[d]) && !same_size(a[d], b[d])) return false;
  }
  return true;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  return same_strides(shape, strides, row_major(shape));
}

Expr lone_read(const Node& node) {
  if (!node.is_map() || node.results.size() != 1) return {};
  const Expr& body = node.definition.body[0];
  return body->op == Op::read && !is_gather(body) ? body : Expr();
}

std::optional<Strided> trace_read(const Definition& formula, const Expr& read,
                                  const Strided& source) {
  if (is_gather(read)) return std::nullopt;
  const arith::Facts facts = facts_of(formula);
  Polynomial rest = Polynomial::of(arith::simplify(address_of(read->args, source), facts));
  Strided place{.strides = Shape(formula.axes.size())};
  Expr dense = 1;
  for (std::size_t d = formula.axes.size(); d-- > 0;) {
    const auto linear = arith::as_linear(rest, formula.axes[d]);
    if (!linear || std::ranges::any_of(
                       formula.axes, [&](const Var& axis) { return linear->stride.uses(axis); })) {
      return std::nullopt;
    }
    rest = linear->base;
    place.strides[d] = is_one(formula.shape[d]) ? dense : linear->stride.to_expr();
    dense = arith::simplify(place.strides[d] * formula.shape[d]);
  }
  place.offset = rest.to_expr();
  return place;
}

std::optional<Strided> trace_read(const Definition& formula, const Expr& read) {
  return trace_read(formula, read, {0, row_major(tensor::tensor_of(read).shape())});
}

bool reads_in_place(const Definition& formula, const Expr& read) {
  if (!std::ranges::equal(formula.shape, tensor::tensor_of(read).shape(), same_size)) return false;
  for (std::size_t d = 0; d < formula.axes.size(); ++d) {
    if (same_size(read->args[d], formula.axes[d])) continue;
    if (!is_one(formula.shape[d]) || !same_size(read->args[d], 0)) return false;
  }
  return true;
}

std::optional<ir::ExprMap<Expr>> invert_read(const Definition& formula, const Expr& read,
                                             const std::vector<Var>& axes) {
  ir::ExprMap<Expr> inverse;
  if (reads_in_place(formula, read)) {
    for (std::size_t d = 0; d < axes.size(); ++d) inverse[formula.axes[d]] = axes[d];
    return inverse;
  }
  const Shape shape = tensor::tensor_of(read).shape();
  const auto place = trace_read(formula, read);
  if (!place || !same_size(place->offset, 0)) return std::nullopt;
  const arith::Facts facts = facts_of(shape, axes);
  const Expr position = address_of({axes.begin(), axes.end()}, {0, row_major(shape)});
  // The axes must be the digits of the position, in some order.
  Expr unit = 1;
  for (bool found = true; found;) {
    found = false;
    for (std::size_t d = 0; d < formula.axes.size(); ++d) {
      const bool next = is_one(formula.shape[d]) || same_size(place->strides[d], unit);
      if (!next || inverse.contains(formula.axes[d])) continue;
      inverse[formula.axes[d]] = arith::simplify(position / unit % formula.shape[d], facts);
      unit = arith::simplify(unit * formula.shape[d]);
      found = true;
    }
  }
  const bool whole = inverse.size() == formula.axes.size() && same_size(unit, element_count(shape));
  return whole ? std::optional(inverse) : std::nullopt;
}

Expr concat_element(const std::vector<Tensor>& parts, std::size_t axis, std::vector<Expr> index) {
  Shape starts{0};
  for (const Tensor& part : parts) starts.push_back(starts.back() + part.shape()[axis]);
  const Expr position = index[axis];
  Expr value;
  for (std::size_t k = parts.size(); k-- > 0;) {
    index[axis] = position - starts[k];
    const Expr own = parts[k](index);
    value = value.defined() ? select(position < starts[k + 1], own, value) : own;
  }
  return value;
}

std::optional<Concat> as_concat(const Node& node) {
  const Definition& formula = node.definition;
  if (!node.is_map() || node.results.size() != 1 || formula.body[0]->op != Op::select) {
    return std::nullopt;
  }
  for (std::size_t d = 0; d < formula.axes.size(); ++d) {
    if (formula.shape[d].constant() && ir::uses(formula.body[0]->args[0], formula.axes[d])) {
      return ConcatFinder(formula, d).find(*formula.shape[d].constant());
    }
  }
  return std::nullopt;
}

}  // namespace warpfold::graph
