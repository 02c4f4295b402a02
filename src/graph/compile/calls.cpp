#include "graph/compile/calls.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "graph/compile/size_names.h"
#include "schedules/automatic/constants.h"
#include "tensor/index.h"
#include "tensor/shapes.h"

namespace warpfold::graph {
namespace {

using tensor::text_of;

constexpr std::size_t most_cpu_variants = 6;

// What a model knows of a kernel's arguments, beyond their shapes.
struct Promises {
  std::vector<Shape> strides;  // For each leading parameter; empty if it is dense.
  std::vector<Expr> conditions;
  std::vector<Var> sizes;  // They follow the other arguments.
};

// A copy of `op` that relies on the promises.
Operator relying_on(const Operator& op, const Promises& promises) {
  if (op.variants().empty()) return op;
  std::vector<Variant> variants = op.variants();
  for (auto& [schedule, parameters] : variants) {
    schedule = schedule.clone();
    for (std::size_t i = 0; i < promises.strides.size(); ++i) {
      const Shape& strides = promises.strides[i];
      if (!strides.empty()) schedule.assume_strides(parameters.at(i).tensor, strides);
    }
    for (const Expr& condition : promises.conditions) schedule.assume(condition);
    for (const Var& size : promises.sizes) {
      parameters.emplace_back(size);
      schedule.assume(size >= 0);
    }
  }
  return Operator(std::move(variants));
}

// Text that is the same only for kernels that compute the same from the same arguments.
std::string key_of(const std::vector<Parameter>& parameters, const Promises& promises) {
  std::string key = text_of(promises.conditions);
  std::vector<Tensor> outputs;
  for (const Parameter& parameter : parameters) {
    key += " " + parameter.tensor.type().name() + text_of(parameter.tensor.shape());
    if (parameter.overwritten.definition()) key += " over " + parameter.overwritten.name();
    if (!parameter.tensor.definition()->is_input()) outputs.push_back(parameter.tensor);
  }
  for (const Shape& strides : promises.strides) key += text_of(strides);
  return key + Schedule(outputs).to_string();
}

// Numbers the graph's sizes in the order in which a key meets them, so that layers which differ
// only in which sizes they use share a kernel.
std::string renumbered(const std::string& key) {
  constexpr std::string_view prefix = "size";
  std::map<std::string, std::size_t> numbers;
  std::string result;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = key.find(prefix, done)) != std::string::npos;) {
    at += prefix.size();
    const std::size_t end = std::min(key.find_first_not_of("0123456789", at), key.size());
    result.append(key, done, at - done);
    done = end;
    if (end == at) continue;
    result +=
        std::to_string(numbers.try_emplace(key.substr(at, end - at), numbers.size()).first->second);
  }
  return result.append(key, done);
}

ir::ExprSet parts_of(const std::vector<Expr>& exprs) {
  ir::ExprSet parts;
  for (const Expr& e : exprs) ir::visit(e, [&](const Expr& part) { parts.insert(part); });
  return parts;
}

// Gives a formula's parameters, and passes it the sizes that it cannot read from their shapes. It
// may assume the model's equalities between them, which spares it checks of its indices.
std::vector<Parameter> pass_sizes(const Node& node, const Graph& graph, Call& call,
                                  Promises& promises) {
  Shape extents;
  for (const Tensor& value : call.tensors) extents = joined(std::move(extents), value.shape());
  for (const Node& stage : node.group) extents = joined(std::move(extents), stage.definition.shape);
  std::vector<Expr> exprs = joined(extents, node.definition.shape);
  for_each_expr(node, [&](const Expr& e) { exprs.push_back(e); });
  for (const Shape& strides : promises.strides) exprs = joined(std::move(exprs), strides);
  ir::ExprSet used = parts_of(exprs);
  const auto is_foreign = [&](const Expr& e) {
    return e->op == ir::Op::variable && !used.contains(e);
  };
  for (const auto& [condition, message, bounds_reads] : graph.requirements) {
    const bool helps = bounds_reads || condition->op == ir::Op::eq;
    if (helps && !ir::contains(condition, is_foreign)) promises.conditions.push_back(condition);
  }

  const SizeNames shorten(graph, extents, joined(exprs, promises.conditions));
  const auto shorten_all = [&](Shape& list) {
    std::ranges::transform(list, list.begin(), std::ref(shorten));
  };
  std::ranges::for_each(promises.strides, shorten_all);
  shorten_all(promises.conditions);
  shorten_all(exprs);
  std::vector<Parameter> parameters = parameters_of(node, std::ref(shorten));
  used = parts_of(exprs);
  for (const auto& [variable, value, range] : shorten.names()) {
    if (!used.contains(variable)) continue;
    if (range.low > 0) promises.conditions.push_back(variable >= range.low);
    if (range.finite()) promises.conditions.push_back(variable <= range.high);
  }

  for (const Parameter& parameter : parameters) {
    for (const Expr& size : parameter.tensor.shape()) used.erase(size);
  }
  const auto pass = [&](const Var& variable, const Expr& value) {
    if (!used.contains(variable)) return;
    promises.sizes.push_back(variable);
    call.sizes.push_back(value);
  };
  for (const Graph::Size& size : graph.sizes) pass(size.own, size.own);
  for (const SizeNames::Name& name : shorten.names()) pass(name.variable, name.value);
  return parameters;
}

Operators schedule_formula(const std::vector<Parameter>& parameters,
                           const std::vector<Tensor>& constants, Promises promises,
                           const Target& target) {
  // A model builds all its variants ahead of its runs. A GPU needs one for each length of row, but
  // a CPU gains little from its later choices.
  ops::ScheduleOptions options;
  if (!target.is_gpu()) options.most_variants = most_cpu_variants;
  const auto [run, packings] = ops::auto_schedule_packed(parameters, constants, target, options);
  std::vector<Packer> packers;
  for (const ops::Packing& packing : packings) {
    const std::size_t argument =
        std::ranges::find(parameters, packing.constant, &Parameter::tensor) - parameters.begin();
    const Promises source{.strides = {std::exchange(promises.strides[argument], {})}};
    packers.push_back({argument, "pack " + key_of({packing.constant, packing.stage}, source),
                       relying_on(ops::packing_operator(packing, "cpu"), source)});
  }
  return {relying_on(run, promises), std::move(packers)};
}

// Only its loops can tell what the user's operator does, and it may use any of the user's sizes.
void complete_user_call(const Node& node, const Graph& graph, const Target& target, Call& call) {
  const Operator given = node.make(target);
  Promises promises;
  if (!given.variants().empty() && !node.constant) {
    ir::ExprSet in_shapes;
    for (const Parameter& parameter : given.variants()[0].parameters) {
      if (!parameter.tensor.definition()) continue;
      in_shapes.insert(parameter.tensor.shape().begin(), parameter.tensor.shape().end());
    }
    for (const Graph::Size& size : graph.sizes) {
      if (in_shapes.contains(size.callers)) continue;
      call.sizes.push_back(size.own);
      promises.sizes.push_back(size.callers);
    }
  }
  const Operator op = relying_on(given, promises);
  call.key = "call " + op.ir_text();
  for (int v = 0; v < std::ssize(op.variants()); ++v) call.key += emit(op, target, Format::ir, v);
  call.make = [op] { return Operators{op}; };
}

}  // namespace

Call call_for(const Node& node, const ValueSet& constants, const Graph& graph,
              const ValueMap<Place>& places, const Target& target) {
  Call call{.kind = node.category.empty() ? "fused" : node.category,
            .tensors = node.kind == Kind::formula ? inputs_of(node) : node.operands};
  call.tensors.insert(call.tensors.end(), node.results.begin(), node.results.end());
  if (node.kind == Kind::call) complete_user_call(node, graph, target, call);
  if (node.kind != Kind::formula && node.kind != Kind::recurrence) return call;

  Promises promises;
  for (const Tensor& value : call.tensors) promises.strides.push_back(strides_of(value, places));
  const std::vector<Parameter> parameters =
      graph.sizes.empty() ? parameters_of(node) : pass_sizes(node, graph, call, promises);
  std::vector<Tensor> packable;
  for (std::size_t i = 0; i < call.tensors.size(); ++i) {
    if (!constants.contains(call.tensors[i])) continue;
    packable.push_back(parameters[i].tensor);
    call.key += fmt::format("constant {} ", i);
  }
  call.key += renumbered(key_of(parameters, promises) +
                         text_of({promises.sizes.begin(), promises.sizes.end()}));
  call.make = [=] { return schedule_formula(parameters, packable, promises, target); };
  return call;
}

Shape strides_of(const Tensor& value, const ValueMap<Place>& places) {
  const auto found = places.find(value);
  if (found == places.end() || is_dense(value.shape(), found->second.strides)) return {};
  return found->second.strides;
}

}  // namespace warpfold::graph
