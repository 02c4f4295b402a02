// Building definitions from the user's formulas.
#include "tensor/definition.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "ir/typing.h"
#include "tensor/fold.h"
#include "warpfold/error.h"

namespace warpfold {
namespace {

using ir::Op;
using tensor::Definition;
using tensor::Reduction;

const Definition& checked(const std::shared_ptr<const Definition>& definition) {
  if (!definition) throw InputError("a tensor is used before it is defined");
  return *definition;
}

Expr as_index(const Expr& e, const std::string& what) {
  if (!e.type().is_integer()) {
    throw InputError(
        fmt::format("{} must be an integer, but {} is {}", what, e.to_string(), e->type.name()));
  }
  if (e->op == Op::constant) return e->type == index_type ? e : Expr(e->integer);
  return cast(index_type, e);
}

// A reduction axis carries its bounds until a reduction takes it.
const tensor::ReduceAxis* bounds_of(const Expr& e) {
  return e->op == Op::variable ? static_cast<const tensor::ReduceAxis*>(e->source.get()) : nullptr;
}

Shape checked_shape(const std::string& name, const Shape& shape) {
  Shape sizes;
  double elements = 1;
  for (const Expr& size : shape) {
    sizes.push_back(as_index(size, "a size of " + name));
    const std::int64_t value = ir::as_integer(sizes.back()).value_or(1);
    if (value < 0 || ir::contains(size, Op::read) || ir::contains(size, Op::reduced)) {
      throw InputError(
          fmt::format("{} cannot have the size {}: a size is not negative, and is "
                      "made of constants and run-time scalars",
                      name, size.to_string()));
    }
    elements *= static_cast<double>(std::max<std::int64_t>(value, 1));
  }
  if (elements > 0x1p56) throw InputError(name + " has more than 2^56 elements");
  return sizes;
}

// Gives literals the reducer's types, and refuses any other mismatch.
Tuple typed_for(const ir::Combiner& combiner, const Tuple& values, const std::string& what) {
  if (values.size() != combiner.identity.size()) {
    throw InputError(fmt::format("the reducer combines {} values, but {} has {}",
                                 combiner.identity.size(), what, values.size()));
  }
  Tuple typed;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const DType type = combiner.identity[i]->type;
    const DType given = values[i].type();
    const bool adapts = ir::is_literal(values[i])
                            ? ir::fits(values[i], type.part())
                            : values[i]->op == Op::constant ||
                                  (values[i]->typing == ir::Typing::real && type.is_float()) ||
                                  (given.is_index() && type.is_integer());
    if (given != type && !adapts) {
      throw InputError(fmt::format("the reducer combines {}, but {} has {}. Cast it", type.name(),
                                   what, given.name()));
    }
    typed.push_back(cast(type, values[i]));
  }
  return typed;
}

Tuple results_of(Reduction reduction) {
  for (std::size_t i = reduction.results.size(); i < reduction.combiner->identity.size(); ++i) {
    reduction.results.emplace_back("reduced", reduction.combiner->identity[i]->type);
  }
  const auto shared = std::make_shared<const Reduction>(std::move(reduction));
  Tuple results;
  for (const Var& result : shared->results) {
    results.push_back(ir::make({.op = Op::reduced,
                                .type = result->type,
                                .integer = std::ssize(results),
                                .source = shared}));
  }
  return results;
}

// Moves the one reduction out of the body, leaving variables for its results.
void extract_reduction(Definition& definition) {
  const auto refuse = [&] {
    throw InputError(fmt::format(
        "{} holds more than one reduction, scan, scatter or fold. Give each its own compute",
        definition.name));
  };
  const void* found = nullptr;
  for (Expr& value : definition.body) {
    value = ir::rewrite(value, [&](const Expr& node) -> Expr {
      if (node->op != Op::reduced) return node;
      if (found != nullptr && found != node->source.get()) refuse();
      found = node->source.get();
      definition.reduction = *static_cast<const Reduction*>(found);
      return node->args.empty() ? definition.reduction->results.at(node->integer) : node->args[0];
    });
  }
  tensor::for_each_expr(definition, [&](const Expr& e) {
    if (ir::contains(e, Op::reduced)) refuse();
  });
}

void check_axes(const Definition& definition) {
  const auto& reduction = definition.reduction;
  const auto refuse_free_axes = [&](const Expr& e, const ir::ExprSet& bound) {
    ir::visit(e, [&](const Expr& node) {
      if (bounds_of(node) == nullptr || bound.contains(node)) return;
      throw InputError(
          fmt::format("{} uses the reduction axis {} outside the values reduced over it",
                      definition.name, node->name));
    });
  };
  for (const Expr& e : definition.body) refuse_free_axes(e, {});
  if (!reduction) return;
  ir::ExprSet bound;
  for (const auto& axis : reduction->axes) {
    for (const Expr& e : {axis.begin, axis.extent}) refuse_free_axes(e, {});
    if (!bound.insert(axis.var).second) {
      throw InputError(fmt::format("{} reduces over {} twice", definition.name, axis.var.name()));
    }
  }
  for (const Expr& e : reduction->initial) refuse_free_axes(e, {});
  for (const Expr& e : reduction->values) refuse_free_axes(e, bound);
  for (const Destination& to : reduction->destinations()) refuse_free_axes(to.index, bound);
  refuse_free_axes(reduction->where, bound);
  const auto is_scanned = [&](const Var& axis) { return definition.scans_along(axis); };
  if (definition.scan() != nullptr && std::ranges::none_of(definition.axes, is_scanned)) {
    throw InputError(fmt::format("{} scans along {}, which is not one of its own axes",
                                 definition.name, definition.scan()->axis.name()));
  }
}

void check_destinations(const Definition& definition) {
  const auto refuse = [&](const std::string& problem) {
    throw InputError(definition.name + " " + problem);
  };
  const Reduction& reduction = *definition.reduction;
  ir::ExprSet unused(definition.axes.begin(), definition.axes.end());
  for (const auto& axis : reduction.axes) {
    if (ir::contains(axis.begin + axis.extent,
                     [&](const Expr& e) { return e->op == Op::read || unused.contains(e); })) {
      refuse(
          fmt::format("scatters over {}, whose bounds are not sizes. Use `where` to drop updates",
                      axis.var.name()));
    }
  }
  for (const Destination& to : reduction.destinations()) {
    if (unused.erase(to.axis) == 0) {
      refuse(fmt::format("scatters along {}, which is not one of its own axes, or is named twice",
                         to.axis.to_string()));
    }
    Tuple update = reduction.values;
    update.push_back(reduction.where);
    for (const Destination& other : reduction.destinations()) update.push_back(other.index);
    if (std::ranges::any_of(update, [&](const Expr& e) { return ir::uses(e, to.axis); })) {
      refuse(fmt::format("scatters along {}, so its updates cannot use that axis. Use its index",
                         to.axis->name));
    }
  }
}

Reduction reduction_of(const Reducer& reducer, const Tuple& values, const ReduceAxes& axes,
                       const Tuple& initial) {
  const ir::Combiner& combiner = *reducer.combiner();
  Reduction reduction{reducer.combiner(), typed_for(combiner, values, "the input")};
  if (!initial.empty()) reduction.initial = typed_for(combiner, initial, "the initial value");
  for (const Var& axis : axes) {
    const tensor::ReduceAxis* bounds = axis.defined() ? bounds_of(axis) : nullptr;
    if (bounds == nullptr) {
      throw InputError(axis.name() + " is not a reduction axis. Make one with reduce_axis");
    }
    reduction.axes.push_back({axis, bounds->begin, bounds->extent});
  }
  return reduction;
}

// The results of `build`, which is given the reducer and its operands. The built-in sum and product
// of halves are made in f32 instead, and stay there until something rounds them.
template <class Build>
Tuple accumulated(const Reducer& reducer, const Tuple& values, const Tuple& initial,
                  const Build& build) {
  const ir::Combiner& combiner = *reducer.combiner();
  const DType type = combiner.identity[0]->type;
  const auto op = combiner.single_op(0);
  if (!ir::is_half(type) || combiner.identity.size() > 1 ||
      reducer.symmetry() != Symmetry::bitwise || (op != Op::add && op != Op::mul)) {
    return results_of(build(reducer, values, initial));
  }
  const auto widened = [&](const Tuple& given, const std::string& what) {
    const Expr typed = typed_for(combiner, given, what)[0];
    return Tuple{ir::summand(given[0]->type == type ? given[0] : typed)};
  };
  const Tuple wide = results_of(
      build(op == Op::add ? Reducer::sum(f32) : Reducer::prod(f32), widened(values, "the input"),
            initial.empty() ? initial : widened(initial, "the initial value")));
  return {ir::Promotion{type, ir::Typing::held}.result(wide[0])};
}

template <class D, class Visitor>
void each_expr(D& definition, const Visitor& visitor) {
  if (auto& reduction = definition.reduction) {
    for (auto& axis : reduction->axes) {
      visitor(axis.begin);
      visitor(axis.extent);
    }
    visitor(reduction->where);
    for (auto& to : reduction->destinations()) visitor(to.index);
    for (auto& e : reduction->values) visitor(e);
    for (auto& e : reduction->initial) visitor(e);
  }
  for (auto& e : definition.body) visitor(e);
  if (definition.moved_to.defined()) visitor(definition.moved_to);
}

}  // namespace

std::string Tensor::name() const {
  const Definition& definition = checked(definition_);
  return definition.types.size() == 1 ? definition.name
                                      : fmt::format("{}_{}", definition.name, component_);
}
DType Tensor::type() const { return checked(definition_).types.at(component_); }
const Shape& Tensor::shape() const { return checked(definition_).shape; }

Expr Tensor::operator()(const std::vector<Expr>& indices) const {
  if (indices.size() != shape().size()) {
    throw InputError(fmt::format("{} has {} dimensions, but is read with {} indices", name(),
                                 rank(), indices.size()));
  }
  ir::Node node{
      .op = Op::read, .type = type(), .integer = component_, .name = name(), .source = definition_};
  for (const Expr& index : indices) node.args.push_back(as_index(index, "an index of " + name()));
  return ir::make(std::move(node));
}

Tensor placeholder(const std::string& name, const Shape& shape, DType type) {
  Definition definition{name, checked_shape(name, shape), {type.is_index() ? i64 : type}};
  return {std::make_shared<const Definition>(std::move(definition)), 0};
}

std::vector<Tensor> detail::define(const std::string& name, const Shape& shape, int arity,
                                   const std::function<Tuple(const std::vector<Var>&)>& body) {
  if (arity >= 0 && arity != std::ssize(shape)) {
    throw InputError(fmt::format("{} has {} dimensions, but its body takes {} indices", name,
                                 shape.size(), arity));
  }
  Definition definition{name, checked_shape(name, shape)};
  for (std::size_t i = 0; i < shape.size(); ++i) {
    definition.axes.emplace_back(shape.size() <= 2 ? std::string(1, "ij"[i])
                                                   : fmt::format("i{}", i));
  }
  for (const Expr& value : body(definition.axes)) {
    definition.body.push_back(value.type().is_index() ? cast(i64, value) : ir::settled(value));
    definition.types.push_back(definition.body.back()->type);
  }
  if (definition.body.empty()) throw InputError(name + " has no value");
  extract_reduction(definition);
  check_axes(definition);
  if (definition.is_scatter()) check_destinations(definition);
  if (definition.has_inner_stages()) tensor::check_inner_stages(definition);
  const auto shared = std::make_shared<const Definition>(std::move(definition));
  std::vector<Tensor> tensors;
  for (int i = 0; i < std::ssize(shared->types); ++i) tensors.emplace_back(shared, i);
  return tensors;
}

Var reduce_axis(const std::string& name, const Expr& extent) {
  return reduce_axis(name, 0, extent);
}

Var reduce_axis(const std::string& name, const Expr& begin, const Expr& end) {
  const Expr first = as_index(begin, "the start of " + name);
  const Expr last = as_index(end, "the end of " + name);
  ir::Node node = *Var(name).node();
  node.source =
      std::make_shared<const tensor::ReduceAxis>(tensor::ReduceAxis{{}, first, last - first});
  return Var(ir::make(std::move(node)));
}

Reducer::Reducer(const Tuple& identity, const Combine& combine, Symmetry symmetry) {
  if (identity.empty()) throw InputError("a reducer needs an identity");
  ir::Combiner combiner{.symmetry = symmetry};
  for (const Expr& value : identity) {
    const DType type = value.type().is_index() ? i64 : value->type;
    const std::string suffix = identity.size() > 1 ? std::to_string(combiner.later.size()) : "";
    combiner.identity.push_back(cast(type, value));
    combiner.earlier.emplace_back("a" + suffix, type);
    combiner.later.emplace_back("b" + suffix, type);
  }
  const Tuple earlier(combiner.earlier.begin(), combiner.earlier.end());
  const Tuple later(combiner.later.begin(), combiner.later.end());
  combiner.result = typed_for(combiner, combine(earlier, later), "its result");

  ir::ExprSet operands;
  const auto refuse_outsiders = [&](const Expr& e) {
    if (e->op == Op::read || e->op == Op::reduced ||
        (e->op == Op::variable && !operands.contains(e))) {
      throw InputError(
          fmt::format("a reducer may use only its operands and constants, but this one uses {}",
                      e.to_string()));
    }
  };
  for (const Expr& e : combiner.identity) ir::visit(e, refuse_outsiders);
  operands.insert(earlier.begin(), earlier.end());
  operands.insert(later.begin(), later.end());
  for (const Expr& e : combiner.result) ir::visit(e, refuse_outsiders);
  combiner_ = std::make_shared<const ir::Combiner>(std::move(combiner));
}

Tuple reduce(const Reducer& reducer, const Tuple& values, const ReduceAxes& axes,
             const Tuple& initial) {
  return accumulated(reducer, values, initial,
                     [&](const Reducer& by, const Tuple& terms, const Tuple& first) {
                       return reduction_of(by, terms, axes, first);
                     });
}

Tuple scatter(const Reducer& reducer, const Tuple& values, const ReduceAxes& axes,
              const std::vector<Destination>& to, const ScatterOptions& options) {
  if (axes.empty() || to.empty()) {
    throw InputError("a scatter needs an axis of updates and a destination");
  }
  if (!options.where.type().is_bool()) {
    throw InputError("`where` must be a condition, but is " + options.where.to_string());
  }
  const auto build = [&](const Reducer& by, const Tuple& updates, const Tuple& first) {
    Reduction reduction = reduction_of(by, updates, axes, first);
    reduction.where = options.where;
    auto& destinations = reduction.kind.emplace<tensor::Scatter>().destinations;
    for (const auto& [axis, index] : to) {
      destinations.push_back(
          {as_index(axis, "a scatter's axis"), as_index(index, "a scatter's index")});
    }
    return reduction;
  };
  return accumulated(reducer, values, options.initial, build);
}

Tuple scan(const Reducer& reducer, const Tuple& values, const Var& axis, ScanOptions options) {
  return accumulated(reducer, values, {}, [&](const Reducer& by, const Tuple& terms, const Tuple&) {
    return Reduction{.combiner = by.combiner(),
                     .values = typed_for(*by.combiner(), terms, "the input"),
                     .kind = tensor::Scan{Var(static_cast<const Expr&>(axis)), options.exclusive,
                                          options.reverse}};
  });
}

Tuple fold(const Tuple& state, const Expr& steps,
           const std::function<Tuple(const Var&, const Tuple&)>& next) {
  if (state.empty()) throw InputError("a fold needs a state");
  Tuple zeros;
  for (const Expr& value : state) zeros.push_back(ir::constant(value.type(), 0));
  const Reducer later(zeros, [](const Tuple&, const Tuple& b) { return b; });
  const Var step = reduce_axis("step", steps);
  Reduction reduction = reduction_of(later, state, step, state);
  for (const Expr& value : reduction.initial) reduction.results.emplace_back("state", value->type);
  const Tuple values = next(step, {reduction.results.begin(), reduction.results.end()});
  reduction.values = typed_for(*later.combiner(), values, "the next state");
  reduction.kind = tensor::ValueFold{};
  return results_of(std::move(reduction));
}

Tuple fold(const std::vector<Tensor>& state, const Expr& steps,
           const std::function<std::vector<Tensor>(const Var&)>& next, const Tuple& result) {
  const Var step("step");
  const auto reduction = std::make_shared<const Reduction>(
      tensor::fold_of(state, next(step), {step, 0, as_index(steps, "a fold's steps")}));
  Tuple marked;
  for (const Expr& value : result) {
    marked.push_back(ir::make({.op = Op::reduced,
                               .type = value.type(),
                               .args = {ir::settled(value)},
                               .source = reduction}));
  }
  return marked;
}

namespace tensor {

std::span<Destination> Reduction::destinations() {
  auto* scatter = std::get_if<Scatter>(&kind);
  return scatter != nullptr ? scatter->destinations : std::span<Destination>();
}

std::span<const Destination> Reduction::destinations() const {
  const auto* scatter = std::get_if<Scatter>(&kind);
  return scatter != nullptr ? scatter->destinations : std::span<const Destination>();
}

Tensor stage_of(Definition definition) {
  return {std::make_shared<const Definition>(std::move(definition)), 0};
}

Tensor tensor_of(const Expr& read) {
  return {std::static_pointer_cast<const Definition>(read->source),
          static_cast<int>(read->integer)};
}

void for_each_expr(const Definition& definition, const std::function<void(const Expr&)>& visitor) {
  each_expr(definition, visitor);
}

void update_exprs(Definition& definition, const std::function<Expr(const Expr&)>& update) {
  each_expr(definition, [&](Expr& e) { e = update(e); });
}

std::vector<std::shared_ptr<const Definition>> dependencies(const std::vector<Tensor>& outputs) {
  std::vector<std::shared_ptr<const Definition>> order;
  std::set<const Definition*> seen;
  // Depth first, on a stack of its own, as a chain of stages may be long. A stage is met twice: to
  // push what it reads, and again when those are in the order.
  std::vector<std::pair<std::shared_ptr<const Definition>, bool>> stack;
  for (const Tensor& output : std::views::reverse(outputs)) {
    stack.emplace_back(output.definition(), false);
  }
  while (!stack.empty()) {
    const auto [stage, is_ready] = stack.back();
    stack.pop_back();
    if (is_ready) order.push_back(stage);
    if (!seen.insert(&checked(stage)).second) continue;
    stack.emplace_back(stage, true);
    const auto first_read = std::ssize(stack);
    for_each_expr(*stage, [&](const Expr& e) {
      ir::visit(e, [&](const Expr& node) {
        if (node->op == Op::read) stack.emplace_back(tensor_of(node).definition(), false);
      });
    });
    std::reverse(stack.begin() + first_read, stack.end());
  }
  return order;
}

}  // namespace tensor
}  // namespace warpfold
