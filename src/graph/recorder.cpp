#include "graph/recorder.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <span>

#include "arith/simplify.h"
#include "graph/indexing.h"
#include "graph/on_exit.h"
#include "schedules/automatic/products/match.h"
#include "schedules/automatic/windows/window.h"
#include "tensor/recurrence.h"
#include "warpfold/error.h"
#include "warpfold/model.h"

namespace warpfold::graph {

// Each tensor keeps all that it reads alive, so they go last first, one at a time.
Draft::~Draft() {
  values_.clear();
  while (!kept_.empty()) kept_.pop_back();
}

// A stage is recorded only when something needs it, perhaps many labels later. Variables are
// numbered in the order in which they are made, so its axes tell which label it was defined under.
void Draft::set_label(const std::string& text) { labels_[Var("now")->integer] = text; }

std::string Draft::name_at(const Var& made, const std::string& otherwise) const {
  const std::string& label = std::prev(labels_.upper_bound(made->integer))->second;
  return label.empty() ? otherwise : label;
}

void Draft::add_size(const Var& size) {
  if (own_sizes_.contains(size)) return;
  const Var own(fmt::format("size{}", graph.sizes.size()));
  graph.sizes.push_back({own, size});
  own_sizes_[size] = own;
  facts_.assume(own >= 0);
}

Expr Draft::in_own_sizes(const Expr& e, const std::string& user) const {
  ir::visit(e, [&](const Expr& part) {
    if (part->op == ir::Op::read || (part->op == ir::Op::variable && !own_sizes_.contains(part))) {
      throw InputError(fmt::format(
          "{} depends on {}, which is not a size of the model. A size stands alone in the shape "
          "of an input, or comes from size_from",
          user, part->name));
    }
  });
  return arith::simplify(ir::substitute(e, own_sizes_), facts_);
}

Tensor Draft::declare(const Tensor& tensor) {
  Shape shape;
  for (const Expr& size : tensor.shape()) shape.push_back(in_own_sizes(size, tensor.name()));
  kept_.push_back(tensor);
  return values_[tensor] = placeholder(tensor.name(), shape, tensor.type());
}

Tensor Draft::value_of(const Tensor& tensor) {
  std::vector<Tensor> pending{tensor};
  while (!pending.empty()) {
    const Tensor stage = pending.back();
    const std::size_t waiting = pending.size();
    if (!knows(stage) && belongs_outside(stage)) capture(stage);
    if (!knows(stage)) {
      const Stage& definition = stage.definition();
      const std::string name = stage.name();
      if (definition->is_input()) {
        throw InputError(name + " is not a tensor of this model. Make it with input or constant");
      }
      const bool recurs = tensor::is_recurrence(*definition);
      if (definition->has_inner_stages() && !recurs) {
        throw InputError(name + " is a fold over tensors. Schedule it, and add it with call");
      }
      const std::vector<Stage> group = recurs ? group_of(definition) : std::vector{definition};
      for (const Stage& member : std::views::reverse(group)) {
        const std::vector<Expr> reads = tensor::reads_of(*member);
        for (const Expr& read : std::views::reverse(reads)) {
          const Tensor source = tensor::tensor_of(read);
          if (!knows(source) && std::ranges::count(group, source.definition()) == 0) {
            pending.push_back(source);
          }
        }
      }
      if (pending.size() > waiting) continue;
      if (recurs) {
        add_recurrence(group);
      } else if (const auto history = tensor::as_history(*definition)) {
        add_history(definition, history->recurrence);
      } else {
        add_formula(definition);
      }
    }
    pending.pop_back();
  }
  return values_.at(tensor);
}

void Draft::add(Node node) {
  node.name = name_or(node.name);
  for (Tensor& operand : node.operands) operand = value_of(operand);
  for (Tensor& result : node.results) result = declare(result);
  graph.nodes.push_back(std::move(node));
}

Tensor Draft::add_layer(const std::string& category, const Tensor& stage) {
  const Tensor value = value_of(stage);
  Node& node = graph.nodes.back();
  node.name = name_or(category);
  node.category = category;
  Tensor result = placeholder(node.name, simplified(stage.shape()), stage.type());
  values_[result] = value;
  return result;
}

Node Draft::formula_for(const Stage& stage) {
  Node node{.name = stage->axes.empty() ? stage->name : name_at(stage->axes[0], stage->name),
            .definition = *stage};
  Definition& formula = node.definition;
  for (int i = 0; i < std::ssize(stage->types); ++i) node.results.push_back(declare({stage, i}));
  formula.shape = node.results[0].shape();
  if (!own_sizes_.empty()) {
    update_exprs(formula, [&](const Expr& e) { return ir::substitute(e, own_sizes_); });
  }
  replace_values(formula, values_);
  return node;
}

void Draft::add_formula(const Stage& stage) {
  Node node = formula_for(stage);
  node.is_tiled = ops::match_window(node.definition) || ops::is_product(node.definition);
  note_gathers(node);
  graph.nodes.push_back(std::move(node));
}

void Draft::note_gathers(Node& node) {
  std::optional<arith::Facts> facts;
  const auto check = [&](const Expr& read, const Expr& guard) {
    if (read->op != ir::Op::read || reads_in_place(node.definition, read)) return read;
    node.gathers = node.gathers || is_gather(read);
    if (!facts) {
      facts = facts_of(node.definition);
      for (const Graph::Requirement& requirement : graph.requirements) {
        if (requirement.bounds_reads) facts->assume(requirement.condition);
      }
    }
    arith::Facts here = *facts;
    here.assume(guard);
    here.assume(arith::simplify(guard, *facts));  // Proofs simplify first.
    const Tensor value = tensor::tensor_of(read);
    for (std::size_t d = 0; d < read->args.size(); ++d) {
      if (arith::proves(0 <= read->args[d] && read->args[d] < value.shape()[d], here)) continue;
      graph.gathered.insert(value);
    }
    return read;
  };
  for_each_expr(node, [&](const Expr& e) { tensor::rewrite_guarded(e, true, check); });
}

// The stages inside the recurrence, and then itself. A map of the model's inputs alone could be no
// other kernel's epilogue, so it joins them too.
std::vector<Draft::Stage> Draft::group_of(const Stage& recurrence) const {
  const tensor::Stages all = tensor::dependencies({{recurrence, 0}});
  const auto is_model_input = [&](const Expr& read) {
    const auto value = values_.find(tensor::tensor_of(read));
    return value != values_.end() &&
           std::ranges::count(graph.inputs, value->second, &Graph::Port::value) > 0;
  };
  std::set<Stage> members{recurrence};
  for (const Stage& stage : std::views::reverse(all)) {
    if (!members.contains(stage)) continue;
    if (stage->has_inner_stages()) {
      const tensor::InnerStages inner = tensor::inner_stages(*stage);
      members.insert(inner.before.begin(), inner.before.end());
      members.insert(inner.each_step.begin(), inner.each_step.end());
    }
    for (const Expr& read : tensor::reads_of(*stage)) {
      const Tensor source = tensor::tensor_of(read);
      const Definition& map = *source.definition();
      if (!map.is_input() && !map.reduction && !knows(source) && outer_.empty() &&
          std::ranges::all_of(tensor::reads_of(map), is_model_input)) {
        members.insert(source.definition());
      }
    }
  }
  std::vector<Stage> group;
  std::ranges::copy_if(all, std::back_inserter(group),
                       [&](const Stage& stage) { return members.contains(stage); });
  return group;
}

void Draft::add_recurrence(const std::vector<Stage>& group) {
  Node node{.kind = Kind::recurrence, .category = "recurrence"};
  for (const Stage& stage : group) node.group.push_back(formula_for(stage));
  node.name = node.group.back().name;
  node.results = node.group.back().results;
  node.operands = inputs_of(node);
  for (const Stage& stage : std::span(group).first(group.size() - 1)) {
    for (int i = 0; i < std::ssize(stage->types); ++i) values_.erase({stage, i});
  }
  graph.nodes.push_back(std::move(node));
}

// A recurrence stores the steps of only those outputs that something needs.
void Draft::add_history(const Stage& stage, const Tensor& recurrence) {
  Node& node = *std::ranges::find_if(graph.nodes.rbegin(), graph.nodes.rend(), [&](const Node& it) {
    return std::ranges::count(it.results, values_.at(recurrence)) > 0;
  });
  node.results.push_back(node.group.emplace_back(formula_for(stage)).results[0]);
}

// All graphs of a model number their sizes in one list, which the current one holds.
void Draft::swap_with(Scope& other) {
  std::swap(graph, other.graph);
  std::swap(graph.sizes, other.graph.sizes);
  std::swap(values_, other.values);
  std::swap(start_, other.start);
}

Graph Draft::record_body(const std::function<void()>& describe) {
  if (outer_.size() == ModelBuilder::deepest_nesting) {
    throw InputError(
        fmt::format("loops and branches may be nested at most {} deep", outer_.size()));
  }
  const std::size_t known_sizes = graph.sizes.size();
  swap_with(outer_.emplace_back(Scope{.start = Var("now")->integer}));
  Graph body;
  {
    const OnExit leave([&] {
      swap_with(outer_.back());
      body = std::move(outer_.back().graph);
      outer_.pop_back();
      for (const Graph::Size& size : graph.sizes | std::views::drop(known_sizes)) {
        own_sizes_.erase(size.callers);
      }
    });
    describe();
  }
  return body;
}

void Draft::refuse_in_body(const std::string& name) const {
  if (outer_.empty()) return;
  throw InputError(fmt::format(
      "{} belongs to the whole model, so it cannot be added or updated inside a loop or a branch",
      name));
}

bool Draft::is_constant(const Tensor& placeholder) const {
  return std::ranges::any_of(outer_, [&](const Scope& scope) {
    const auto value = scope.values.find(placeholder);
    return value != scope.values.end() && scope.graph.constants.contains(value->second);
  });
}

// What comes from constants alone is defined again in a body, which can then fold and pack it.
bool Draft::belongs_outside(const Tensor& tensor) const {
  const Definition& stage = *tensor.definition();
  if (outer_.empty() || stage.is_input()) return !outer_.empty();
  const auto has_it = [&](const Scope& scope) { return scope.values.contains(tensor); };
  const bool is_older = !stage.axes.empty() && stage.axes[0]->integer < start_;
  if (!is_older && std::ranges::none_of(outer_, has_it)) return false;
  const auto is_fixed = [&](const Stage& source) {
    const auto is_known = [](const Expr& size) { return size.constant().has_value(); };
    return source->is_input() ? is_constant({source, 0})
                              : !source->is_fold() && std::ranges::all_of(source->shape, is_known);
  };
  return !std::ranges::all_of(tensor::dependencies({tensor}), is_fixed);
}

Tensor Draft::value_outside(const Tensor& tensor) {
  Scope body = std::move(outer_.back());
  outer_.pop_back();
  swap_with(body);
  const OnExit come_back([&] {
    swap_with(body);
    outer_.push_back(std::move(body));
  });
  return value_of(tensor);
}

void Draft::capture(const Tensor& tensor) {
  const Tensor value = value_outside(tensor);
  values_[tensor] = value;
  const ValueMap<Array>& constants = outer_.back().graph.constants;
  if (constants.contains(value)) {
    graph.constants[value] = constants.at(value);
  } else if (std::ranges::count(graph.inputs, value, &Graph::Port::value) == 0) {
    graph.inputs.push_back({value.name(), value});
  }
}

}  // namespace warpfold::graph
