// Has products and convolutions read the codes of quantised values.
#include "tensor/quantized.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <list>
#include <utility>

#include "arith/simplify.h"
#include "graph/passes/passes.h"
#include "ir/matrix_unit.h"
#include "ir/typing.h"
#include "schedules/automatic/products/match.h"
#include "schedules/automatic/windows/window.h"
#include "tensor/index.h"

namespace warpfold::graph {
namespace {

using ir::Op;
using tensor::Quantized;

constexpr std::int64_t largest_nibble = 15;

struct Range {
  bool lies_in(const Range& other) const { return low >= other.low && high <= other.high; }

  std::int64_t low = 0;
  std::int64_t high = 0;
};

// Of an integer, from the masks and shifts that take it out of a byte.
Range range_of(const Expr& e, const ValueMap<Range>& known) {
  constexpr std::int64_t large = std::int64_t{1} << 40;
  if (e->op == Op::constant && std::abs(e->integer) < large) return {e->integer, e->integer};
  const bool is_small = e->type.is_integer() && e->type.bits < 64;
  const Range any =
      is_small ? Range{lowest(e->type)->integer, highest(e->type)->integer} : Range{-large, large};
  if (e->op == Op::read) {
    const auto found = known.find(tensor::tensor_of(e));
    return found != known.end() ? found->second : any;
  }
  if (!is_small || e->args.empty()) return any;
  const Range a = range_of(e->args[e->op == Op::select ? 1 : 0], known);
  const Range b = e->args.size() > 1 ? range_of(e->args.back(), known) : a;
  const auto bits_of = [](const Range& r) { return std::bit_ceil<std::uint64_t>(r.high + 1) - 1; };
  const auto range = [&]() -> Range {
    switch (e->op) {
      case Op::cast: return a;
      case Op::add: return {a.low + b.low, a.high + b.high};
      case Op::sub: return {a.low - b.high, a.high - b.low};
      case Op::select: return {std::min(a.low, b.low), std::max(a.high, b.high)};
      case Op::bit_and: return b.low >= 0 ? Range{0, b.high} : any;
      case Op::bit_xor:
        if (a.low < 0 || b.low < 0) return any;
        return {0, static_cast<std::int64_t>(bits_of(a) | bits_of(b))};
      case Op::shr:
        if (b.low != b.high || b.low < 0 || b.low >= e->type.bits) return any;
        return {a.low >> b.low, a.high >> b.low};
      default: return any;
    }
  }();
  return range.lies_in(any) ? range : any;
}

bool is_byte(DType type) { return type.bits == 8 && !type.is_bool(); }

class Dequantizer {
 public:
  Dequantizer(Graph& graph, const Target& target)
      : graph_(graph),
        target_(target),
        nodes_(std::make_move_iterator(graph.nodes.begin()),
               std::make_move_iterator(graph.nodes.end())) {}

  // Returns the integer sums that stand for sums of floats.
  ValueSet run() && {
    for (next_ = nodes_.begin(); next_ != nodes_.end(); ++next_) {
      if (next_->is_map() && next_->results.size() == 1) note_map(*next_);
      if (next_->is_tiled && !next_->constant && next_->group.empty()) read_codes(*next_);
      for (const Tensor& result : next_->results) producers_[result] = next_;
    }
    // The other readers of a value with new signs read that too, so that it alone is stored.
    for (Node& node : nodes_) {
      if (node.is_tiled) continue;
      replace_reads(node.definition, nullptr, [&](const Expr& read) {
        const auto found = resigned_.find(tensor::tensor_of(read));
        const bool moves = found != resigned_.end() && producers_.contains(found->first) &&
                           !is_constant(found->first) && !graph_.gathered.contains(found->first) &&
                           node.results != std::vector{found->second};
        return moves ? tensor::resigned(found->second(read->args)) : read;
      });
    }
    graph_.nodes = {std::make_move_iterator(nodes_.begin()), std::make_move_iterator(nodes_.end())};
    return std::move(sums_);
  }

 private:
  using Position = std::list<Node>::iterator;

  // A value's elements, from a tensor of codes that has its shape.
  struct Decoding {
    std::vector<Var> axes;
    Expr element;
  };

  bool is_constant(const Tensor& value) const {
    const auto found = producers_.find(value);
    return found != producers_.end() ? found->second->constant : graph_.constants.contains(value);
  }
  bool is_constant(const Expr& e) const {
    return !ir::contains(e, [&](const Expr& part) {
      return part->op == Op::read && !is_constant(tensor::tensor_of(part));
    });
  }

  Tensor add(Position before, Node node) {
    const Position added = nodes_.insert(before, std::move(node));
    producers_[added->results[0]] = added;
    return added->results[0];
  }

  // Zero points come as tensors even when they are all alike.
  Expr as_literal(const Expr& read) const {
    const auto found = graph_.constants.find(tensor::tensor_of(read));
    if (found == graph_.constants.end() || graph_.gathered.contains(found->first)) return read;
    const std::vector<double> values = found->second.values();
    const bool is_uniform =
        !values.empty() && std::ranges::count(values, values[0]) == std::ssize(values);
    return is_uniform ? ir::constant(read->type, static_cast<std::int64_t>(values[0])) : read;
  }

  // `e` with the decoding in place of each read that has one and is wanted.
  Expr decoded(const Expr& e, const std::function<bool(const Tensor&)>& is_wanted) const {
    return ir::rewrite(e, [&](const Expr& read) {
      if (read->op != Op::read) return read;
      const auto found = decodings_.find(tensor::tensor_of(read));
      if (found == decodings_.end() || !is_wanted(found->first)) return read;
      return ir::substitute(found->second.element, ir::zipped(found->second.axes, read->args));
    });
  }

  // A read of `code` from a tensor of the formula's shape.
  Expr stored(const Node& node, const Expr& code) {
    const Definition& formula = node.definition;
    if (code->op == Op::read && reads_in_place(formula, code)) return code;
    Node codes = node;
    codes.category.clear();
    codes.results = {placeholder(node.name, formula.shape, code->type)};
    codes.definition.body = {code};
    codes.definition.types = {code->type};
    return add(next_, std::move(codes))({formula.axes.begin(), formula.axes.end()});
  }

  // Weights of 4 bits say so with a mask, by which the automatic schedule knows to pack them.
  Quantized with_stored_code(const Node& node, Quantized value) {
    const Range range = range_of(value.code, ranges_);
    const std::int64_t shift = std::max<std::int64_t>(-range.low, 0);
    const Range zeros = range_of(value.zero, ranges_);
    if (!node.constant || range.high + shift > largest_nibble || zeros.low + shift < 0) {
      value.code = stored(node, value.code);
      return value;
    }
    const auto shifted = [&](const Expr& e) {
      return shift == 0 && e->type == u8 ? e : arith::simplify(cast(u8, cast(i32, e) + shift));
    };
    const Expr& code = value.code;
    const bool is_marked = code->op == Op::bit_and && code->type == u8 &&
                           ir::is_constant(code->args[1], largest_nibble);
    value.code = stored(node, is_marked ? code->args[0] : shifted(code)) & largest_nibble;
    value.zero = arith::simplify(cast(i32, shifted(ir::unwidened(value.zero))));
    return value;
  }

  void note_map(const Node& node) {
    const Tensor& result = node.results[0];
    const Expr& body = node.definition.body[0];
    if (result.type().is_integer() && node.constant) ranges_[result] = range_of(body, ranges_);
    if (is_byte(result.type()) || graph_.gathered.contains(result)) return;
    const Expr whole = decoded(body, [](const Tensor&) { return true; });
    Expr element = whole;
    if (ir::is_half(whole->type) && whole->op == Op::cast) element = whole->args[0];
    Expr changed;
    if (std::optional<Quantized> value = tensor::as_quantized(element)) {
      if (!ir::is_true(value->mask)) return;
      value->zero = arith::simplify(ir::rewrite(value->zero, [&](const Expr& e) {
        return e->op == Op::read && is_byte(e->type) ? as_literal(e) : e;
      }));
      changed = cast(element->type, with_stored_code(node, *value).value());
    } else if (const Expr code = code_in(element); code.defined() && node.constant) {
      const Expr read = stored(node, code);
      changed = ir::rewrite(element, [&](const Expr& e) { return ir::equal(e, code) ? read : e; });
    }
    if (changed.defined()) decodings_[result] = {node.definition.axes, cast(whole->type, changed)};
  }

  // The code of any other scaled value: an fp8, or an integer whose zero is a float.
  static Expr code_in(const Expr& e) {
    if (is_byte(e->type)) return e;
    const bool passes = e->op == Op::cast || e->op == Op::mul || e->op == Op::sub;
    return passes ? code_in(e->args[0]) : Expr();
  }

  Quantized resigned(const Quantized& factor) {
    Quantized changed = factor.resigned();
    if (factor.code->op != Op::read) return changed;
    const Tensor codes = tensor::tensor_of(factor.code);
    if (graph_.gathered.contains(codes)) return changed;
    Tensor& twin = resigned_[codes];
    if (!twin.definition()) {
      const auto element = [&](const Index& i) { return tensor::resigned(codes(i)); };
      const auto producer = producers_.find(codes);
      twin =
          add(producer != producers_.end() ? std::next(producer->second) : next_,
              map_node(codes.name(), placeholder(codes.name(), codes.shape(), changed.code->type),
                       element, is_constant(codes)));
    }
    changed.code = twin(factor.code->args);
    return changed;
  }

  void read_codes(Node& node) {
    if (!node.definition.is_reduce()) return;
    const auto with_codes = [&](const std::function<bool(const Tensor&)>& is_wanted) {
      Definition formula = node.definition;
      for (Expr& term : formula.reduction->values) term = decoded(term, is_wanted);
      return formula;
    };
    const Definition formula = with_codes([](const Tensor&) { return true; });
    std::optional<tensor::QuantizedFactors> factors = tensor::quantized_factors(formula);
    if (factors && tensor::sums_in_integers(formula, *factors)) {
      const auto flips = tensor::choose_signs(
          *factors, target_, [&](const Quantized& f) { return is_constant(f.code) ? 0.0 : 1.0; });
      for (const int side : {0, 1}) {
        if (flips[side]) (*factors)[side] = resigned((*factors)[side]);
      }
      replace(node, tensor::integer_product(formula, *factors));
    } else if (formula.reduction->combiner->single_op(0) == Op::max) {
      compare_codes(node, formula);
    } else if (!ops::match_window(node.definition)) {
      // Each tile of a product decodes the weights that it needs.
      node.definition =
          factors ? formula : with_codes([&](const Tensor& value) { return is_constant(value); });
    }
  }

  // The largest of some values with one positive scale has the largest code. A 16-bit one leaves
  // room below all codes for the padding.
  static void compare_codes(Node& node, Definition formula) {
    tensor::Reduction& pool = *formula.reduction;
    const Expr& term = pool.values[0];
    if (pool.values.size() > 1 || !pool.initial.empty() || term->type != f32) return;
    const bool is_padded =
        term->op == Op::select && ir::equal(arith::simplify(term->args[2]), lowest(f32));
    std::optional<Quantized> value = tensor::as_quantized(is_padded ? term->args[1] : term);
    if (!value || !value->scale.defined() || !ir::is_true(value->mask)) return;
    const Expr scale = arith::simplify(value->scale);
    if (scale->op != Op::constant || !(scale->real > 0) || !std::isfinite(scale->real) ||
        value->zero->op != Op::constant) {
      return;
    }
    const Expr code = cast(i16, value->code);
    pool.values = {is_padded ? select(term->args[0], code, lowest(i16)) : code};
    pool.combiner = Reducer::max(i16).combiner();
    const Var largest = std::exchange(pool.results[0], Var("largest", i16));
    value->code = pool.results[0];
    const Expr decoded = select(value->code == lowest(i16), lowest(f32), value->value());
    for (Expr& e : formula.body) e = ir::substitute(e, {{largest, decoded}});
    node.definition = std::move(formula);
  }

  // Gives each new stage a node. The first that is tiled stands for `node` in profiles.
  void replace(Node& node, const Tensor& result) {
    ValueMap<Tensor> values;
    for (const auto& stage : tensor::dependencies({result})) {
      if (stage->is_input()) continue;
      Node added{.name = node.name, .definition = *stage};
      replace_values(added.definition, values);
      if (stage == result.definition()) {
        added.results = node.results;
        node = std::move(added);
        return;
      }
      added.is_tiled = ops::match_window(added.definition) || ops::is_product(added.definition);
      if (added.is_tiled) added.category = std::exchange(node.category, {});
      added.results = {placeholder(node.name, stage->shape, stage->types[0])};
      if (node.definition.reduction->values[0]->type == f32) sums_.insert(added.results[0]);
      values[{stage, 0}] = add(next_, std::move(added));
    }
  }

  Graph& graph_;
  const Target& target_;
  std::list<Node> nodes_;
  Position next_;
  ValueMap<Position> producers_;
  ValueMap<Range> ranges_;
  ValueMap<Decoding> decodings_;
  ValueMap<Tensor> resigned_;
  ValueSet sums_;
};

}  // namespace

void multiply_codes(Graph& graph, const Target& target) {
  fold_constants(graph, true);
  const ValueSet sums = Dequantizer(graph, target).run();
  remove_dead_nodes(graph);
  if (sums.empty()) return;
  fold_constants(graph);
  inline_formulas(graph);
  fold_requantization(graph, sums, target);
}

}  // namespace warpfold::graph
