// Work that depends on constants alone.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>

#include "arith/simplify.h"
#include "graph/passes/passes.h"
#include "tensor/reference.h"
#include "warpfold/error.h"

namespace warpfold::graph {
namespace {

using ir::Op;

// The reference evaluator does this much in the time that it takes to load a kernel.
constexpr double most_evaluated = 1 << 15;

bool is_small(const Definition& formula) {
  double work = 1;
  const auto times = [&](const Expr& size) {
    work *= static_cast<double>(arith::simplify(size).constant().value_or(1 << 30));
  };
  std::ranges::for_each(formula.shape, times);
  if (formula.reduction) {
    for (const auto& axis : formula.reduction->axes) times(max(axis.extent, 1));
  }
  return work <= most_evaluated;
}

// Empty if an index is out of range.
std::vector<Array> evaluate(const Node& node, const ValueMap<Array>& constants) {
  std::vector<Parameter> parameters;
  std::vector<Argument> arguments;
  for (const Tensor& input : inputs_of(node)) {
    parameters.emplace_back(input);
    arguments.emplace_back(constants.at(input));
  }
  const auto stage = std::make_shared<const Definition>(node.definition);
  for (int i = 0; i < std::ssize(node.results); ++i) parameters.emplace_back(Tensor(stage, i));
  try {
    return tensor::evaluate(parameters, arguments);
  } catch (const InputError&) {
    return {};
  }
}

Expr literal_for(const Expr& read, const Graph& graph) {
  const Tensor value = tensor::tensor_of(read);
  const auto found = graph.constants.find(value);
  if (found == graph.constants.end() || found->second.size() != 1 || read->type.is_complex() ||
      graph.gathered.contains(value)) {
    return read;
  }
  if (read->type.is_float()) return ir::real_constant(read->type, found->second.values()[0]);
  std::int64_t bits = 0;
  std::memcpy(&bits, found->second.data(), read->type.bytes());
  return ir::constant(read->type, bits);
}

bool uses_sizes(const Node& node, const ir::ExprSet& sizes) {
  bool found = node.sets_sizes() || (node.kind == Kind::call && node.operands.empty());
  const auto search = [&](const Expr& e) {
    found = found || ir::contains(e, [&](const Expr& part) { return sizes.contains(part); });
  };
  for (const Tensor& result : node.results) std::ranges::for_each(result.shape(), search);
  for_each_expr(node, search);
  return found;
}

// Whether an error in the operand's last bit could move the result by a whole unit.
bool makes_whole(const Expr& e) {
  return e->op == Op::floor || e->op == Op::ceil || e->op == Op::round ||
         (e->op == Op::cast && e->type.is_integer());
}

// Rewrites one formula's chains. A factor is an expression of constants along one axis.
class AffineFolder {
 public:
  AffineFolder(const Node& node, ValueMap<Array>& constants) : node_(node), constants_(constants) {}

  Expr operator()(const Expr& e) {
    if (const auto found = done_.find(e); found != done_.end()) return found->second;
    Expr result = makes_whole(e) ? e : fold(e);
    if (!result.defined()) {
      std::vector<Expr> args;
      for (const Expr& arg : e->args) args.push_back((*this)(arg));
      result = ir::with_args(e, std::move(args));
    }
    return done_[e] = result;
  }

  // For what is rounded to a code, if it scales one of `sums`. Otherwise `e` itself.
  Expr requantized(const Expr& e, const ValueSet& sums, bool has_fma) {
    Chain chain{e};
    while (e->type == f32 && peel(chain)) ++chain.steps;
    const auto is_sum = [&](const Expr& part) {
      return part->op == Op::read && sums.contains(tensor::tensor_of(part));
    };
    if (chain.steps < 2 || !chain.axis.defined() || chain.x->op != Op::cast ||
        chain.x->args[0]->type != i32 || !ir::contains(chain.x, is_sum)) {
      return e;
    }
    const Expr scale = tabulate(chain.scale, chain.axis, f32);
    const Expr shift = tabulate(chain.shift, chain.axis, f32);
    if (!scale.defined() || !shift.defined()) return e;
    return has_fma ? fma(chain.x, scale, shift) : chain.x * scale + shift;
  }

 private:
  // `scale * x + shift`, in f64.
  struct Chain {
    Expr x;
    Expr scale = cast(f64, 1);
    Expr shift = cast(f64, 0);
    Expr axis;
    int steps = 0;
    bool scales = false;
    bool shifts = false;
    bool is_simplest = true;
  };

  bool is_factor(const Expr& e, Expr& axis) const {
    Expr found = axis;
    const bool varies = ir::contains(e, [&](const Expr& part) {
      if (part->op == Op::read) return !constants_.contains(tensor::tensor_of(part));
      if (part->op != Op::variable) return false;
      if (!found.defined()) found = part;
      return !ir::equal(found, part) || !length_of(part);
    });
    if (!varies) axis = found;
    return !varies;
  }

  std::optional<std::int64_t> length_of(const Expr& axis) const {
    const Definition& formula = node_.definition;
    for (std::size_t d = 0; d < formula.axes.size(); ++d) {
      if (ir::equal(formula.axes[d], axis)) return formula.shape[d].constant();
    }
    return std::nullopt;
  }

  // Takes the outermost operation of what is left into the chain.
  bool peel(Chain& c) const {
    const Expr e = c.x;
    const bool sum = e->op == Op::add || e->op == Op::sub;
    if (!sum && e->op != Op::mul && e->op != Op::div) return false;
    const bool right = is_factor(e->args[1], c.axis);
    if (!right && (e->op == Op::div || !is_factor(e->args[0], c.axis))) return false;
    const Expr& operand = e->args[right ? 1 : 0];
    const Expr factor = cast(f64, operand);
    c.is_simplest = c.is_simplest && !c.scales && !(sum && c.shifts) && e->op != Op::div &&
                    (operand->op == Op::read || operand->op == Op::constant);
    if (sum) c.shift = c.shift + c.scale * (e->op == Op::sub && right ? -factor : factor);
    if (e->op == Op::mul) c.scale = c.scale * factor;
    if (e->op == Op::div) c.scale = c.scale / factor;
    if (e->op == Op::sub && !right) c.scale = -c.scale;
    c.scales = c.scales || !sum || (e->op == Op::sub && !right);
    c.shifts = c.shifts || sum;
    c.x = e->args[right ? 0 : 1];
    return true;
  }

  // The factor as a new constant. Undefined unless all of it is in range and finite.
  Expr tabulate(const Expr& factor, const Expr& axis, DType type) {
    const Tensor table = placeholder(node_.name, {*length_of(axis)}, type);
    const Node node = map_node(
        node_.name, table,
        [&](const auto& i) { return cast(type, ir::substitute(factor, {{axis, i[0]}})); }, true);
    if (!is_small(node.definition)) return {};
    const std::vector<Array> values = evaluate(node, constants_);
    const auto is_finite = [](double v) { return std::isfinite(v); };
    if (values.empty() || !std::ranges::all_of(values[0].values(), is_finite)) return {};
    constants_[table] = values[0];
    return table(axis);
  }

  Expr fold(const Expr& e) {
    if (e->type != f32 && e->type != f64) return {};
    Chain chain{e};
    while (peel(chain)) ++chain.steps;
    // A lone quotient stays exact: what rounds it may be in another formula.
    const bool only_divides = chain.steps == 1 && e->op == Op::div;
    if (chain.is_simplest || only_divides || !chain.axis.defined()) return {};
    const Expr scale = chain.scales ? tabulate(chain.scale, chain.axis, e->type) : e;
    const Expr shift = chain.shifts ? tabulate(chain.shift, chain.axis, e->type) : e;
    if (!scale.defined() || !shift.defined()) return {};
    const Expr scaled = chain.scales ? (*this)(chain.x) * scale : (*this)(chain.x);
    return chain.shifts ? scaled + shift : scaled;
  }

  const Node& node_;
  ValueMap<Array>& constants_;
  ir::ExprMap<Expr> done_;
};

}  // namespace

void remove_dead_nodes(Graph& graph) {
  ValueSet live;
  for (const Graph::Port& output : graph.outputs) live.insert(output.value);
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(graph.nodes)) {
    const auto is_live = [&](const Tensor& result) { return live.contains(result); };
    if (!node.sets_sizes() && std::ranges::none_of(node.results, is_live)) continue;
    for (const Tensor& input : inputs_of(node)) live.insert(input);
    kept.push_back(std::move(node));
  }
  graph.nodes = {std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend())};
  std::erase_if(graph.constants, [&](const auto& entry) { return !live.contains(entry.first); });
}

void fold_constants(Graph& graph, bool only_scalars) {
  ir::ExprSet sizes;
  for (const Graph::Size& size : graph.sizes) sizes.insert(size.own);
  ValueSet deferred;
  std::vector<Node> kept;
  for (Node& node : graph.nodes) {
    replace_reads(node.definition, nullptr,
                  [&](const Expr& read) { return literal_for(read, graph); });
    const std::vector<Tensor> inputs = inputs_of(node);
    const auto is_known = [&](const Tensor& value) { return graph.constants.contains(value); };
    const auto is_fixed = [&](const Tensor& v) { return is_known(v) || deferred.contains(v); };
    node.constant = std::ranges::all_of(inputs, is_fixed) && !uses_sizes(node, sizes);
    if (node.constant && node.kind == Kind::formula && std::ranges::all_of(inputs, is_known) &&
        is_small(node.definition) &&
        (!only_scalars || same_size(element_count(node.definition.shape), 1))) {
      const std::vector<Array> values = evaluate(node, graph.constants);
      for (std::size_t i = 0; i < values.size(); ++i) graph.constants[node.results[i]] = values[i];
      if (!values.empty()) continue;
      node.constant = false;  // A run reports it, unless it lies in a side that is not taken.
    }
    if (node.constant) deferred.insert(node.results.begin(), node.results.end());
    kept.push_back(std::move(node));
  }
  graph.nodes = std::move(kept);
}

void fold_requantization(Graph& graph, const ValueSet& sums, const Target& target) {
  for (Node& node : graph.nodes) {
    if (!node.is_map() || node.constant) continue;
    AffineFolder folder(node, graph.constants);
    for (Expr& value : node.definition.body) {
      value = ir::rewrite(value, [&](const Expr& e) {
        if (e->op != Op::round) return e;
        const Expr scaled = arith::simplify(e->args[0], facts_of(node.definition));
        return ir::with_args(e, {folder.requantized(scaled, sums, target.has_fma())});
      });
    }
  }
}

void fold_affine_chains(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!node.is_map() || node.constant) continue;
    const arith::Facts facts = facts_of(node.definition);
    AffineFolder folder(node, graph.constants);
    for (Expr& value : node.definition.body) value = folder(arith::simplify(value, facts));
  }
}

}  // namespace warpfold::graph
