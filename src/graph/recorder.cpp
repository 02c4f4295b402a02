#include "graph/recorder.h"

#include <fmt/core.h>

#include <ranges>

#include "arith/simplify.h"
#include "graph/indexing.h"
#include "schedules/automatic/products/match.h"
#include "schedules/automatic/windows/window.h"
#include "warpfold/error.h"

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
    if (!knows(stage)) {
      const std::string name = stage.name();
      if (stage.definition()->is_input()) {
        throw InputError(name + " is not a tensor of this model. Make it with input or constant");
      }
      if (stage.definition()->has_inner_stages()) {
        throw InputError(name + " is a fold over tensors. Schedule it, and add it with call");
      }
      const std::vector<Expr> reads = tensor::reads_of(*stage.definition());
      for (const Expr& read : std::views::reverse(reads)) {
        if (!knows(tensor::tensor_of(read))) pending.push_back(tensor::tensor_of(read));
      }
      if (pending.size() > waiting) continue;
      add_formula(stage.definition());
    }
    pending.pop_back();
  }
  return values_.at(tensor);
}

void Draft::add(Node node) {
  node.name = name_at(Var("now"), node.name);
  for (Tensor& operand : node.operands) operand = value_of(operand);
  for (Tensor& result : node.results) result = declare(result);
  graph.nodes.push_back(std::move(node));
}

Tensor Draft::add_layer(const std::string& category, const Tensor& stage) {
  const Tensor value = value_of(stage);
  Node& node = graph.nodes.back();
  node.name = name_at(Var("now"), category);
  node.category = category;
  Tensor result = placeholder(node.name, simplified(stage.shape()), stage.type());
  values_[result] = value;
  return result;
}

void Draft::add_formula(const std::shared_ptr<const Definition>& stage) {
  Node node{.name = stage->axes.empty() ? stage->name : name_at(stage->axes[0], stage->name),
            .definition = *stage};
  Definition& formula = node.definition;
  for (int i = 0; i < std::ssize(stage->types); ++i) node.results.push_back(declare({stage, i}));
  formula.shape = node.results[0].shape();
  if (!own_sizes_.empty()) {
    update_exprs(formula, [&](const Expr& e) { return ir::substitute(e, own_sizes_); });
  }
  replace_reads(formula, nullptr,
                [&](const Expr& read) { return values_.at(tensor::tensor_of(read))(read->args); });
  node.is_tiled = ops::match_window(formula) || ops::is_product(formula);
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

}  // namespace warpfold::graph
