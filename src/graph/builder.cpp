// Records what a ModelBuilder is told as a Graph.
#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "graph/indexing.h"
#include "scheduling/reads.h"
#include "tensor/index.h"
#include "warpfold/model.h"
#include "warpfold/ops/products.h"

namespace warpfold {
namespace graph {

class Draft {
 public:
  Draft() = default;
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  // Each tensor keeps all that it reads alive, so they go last first, one at a time.
  ~Draft() {
    values_.clear();
    while (!kept_.empty()) kept_.pop_back();
  }

  Graph graph;
  std::string label;

  void add_size(const Var& size) {
    if (own_sizes_.contains(size)) return;
    const Var own(fmt::format("size{}", graph.sizes.size()));
    graph.sizes.push_back({own, size});
    own_sizes_[size] = own;
    facts_.assume(own >= 0);
  }

  /// An expression of the caller's sizes, in the graph's own.
  Expr in_own_sizes(const Expr& e, const std::string& user) const {
    ir::visit(e, [&](const Expr& part) {
      if (part->op == ir::Op::read ||
          (part->op == ir::Op::variable && !own_sizes_.contains(part))) {
        throw InputError(fmt::format(
            "{} depends on {}, which is not a size of the model. A size stands alone in the shape "
            "of an input, or comes from size_from",
            user, part->name));
      }
    });
    return arith::simplify(ir::substitute(e, own_sizes_), facts_);
  }

  /// Gives the caller's tensor a new value of the graph.
  Tensor declare(const Tensor& tensor) {
    Shape shape;
    for (const Expr& size : tensor.shape()) shape.push_back(in_own_sizes(size, tensor.name()));
    kept_.push_back(tensor);
    return values_[tensor] = placeholder(tensor.name(), shape, tensor.type());
  }

  bool knows(const Tensor& tensor) const { return values_.contains(tensor); }

  /// The value for any tensor, with a formula for each stage that is new.
  Tensor value_of(const Tensor& tensor) {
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
        const std::vector<Expr> reads = scheduling::reads_of(*stage.definition());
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

  /// Adds a node, which has the caller's operands and results.
  void add(Node node) {
    if (!label.empty()) node.name = label;
    for (Tensor& operand : node.operands) operand = value_of(operand);
    for (Tensor& result : node.results) result = declare(result);
    graph.nodes.push_back(std::move(node));
  }

  /// The same for an operator with one result, by default of its operands' type.
  Tensor add(Node node, Shape shape, std::optional<DType> type = {}) {
    for (const Tensor& operand : node.operands) {
      if (operand.type() == node.operands[0].type()) continue;
      throw InputError(fmt::format("{} takes operands of one type, but was given {} and {}",
                                   node.name, node.operands[0].type().name(),
                                   operand.type().name()));
    }
    for (Expr& size : shape) size = arith::simplify(size);
    Tensor result = placeholder(label.empty() ? node.name : label, shape,
                                type.value_or(node.operands[0].type()));
    node.results = {result};
    add(std::move(node));
    return result;
  }

 private:
  void add_formula(const std::shared_ptr<const Definition>& stage) {
    Node node{.name = stage->name, .definition = *stage};
    for (int i = 0; i < std::ssize(stage->types); ++i) node.results.push_back(declare({stage, i}));
    node.definition.shape = node.results[0].shape();
    if (!own_sizes_.empty()) {
      update_exprs(node, [&](const Expr& e) { return ir::substitute(e, own_sizes_); });
    }
    replace_reads(
        node, [&](const Expr& read) { return values_.at(tensor::tensor_of(read))(read->args); });
    note_gathers(node);
    graph.nodes.push_back(std::move(node));
  }

  void note_gathers(const Node& node) {
    std::optional<arith::Facts> facts;
    const auto check = [&](const Expr& read, const Expr& guard) {
      if (read->op != ir::Op::read || reads_in_place(node.definition, read)) return read;
      if (!facts) facts = facts_of(node.definition);
      arith::Facts here = *facts;
      here.assume(guard);
      const Tensor value = tensor::tensor_of(read);
      for (std::size_t d = 0; d < read->args.size(); ++d) {
        if (arith::proves(0 <= read->args[d] && read->args[d] < value.shape()[d], here)) continue;
        graph.gathered.insert(value);
      }
      return read;
    };
    for_each_expr(node, [&](const Expr& e) { scheduling::rewrite_guarded(e, true, check); });
  }

  ValueMap<Tensor> values_;
  std::vector<Tensor> kept_;
  ir::ExprMap<Expr> own_sizes_;
  arith::Facts facts_;
};

}  // namespace graph

namespace {

using graph::Kind;
using Sizes = std::vector<std::int64_t>;

std::string text_of(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Expr& size : shape) sizes.push_back(arith::simplify(size).to_string());
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

void check_unique(const std::vector<graph::Graph::Port>& ports, const std::string& name) {
  if (std::ranges::count(ports, name, &graph::Graph::Port::name) == 0) return;
  throw InputError(
      fmt::format("the name {} is given twice. Name each input and output once", name));
}

// The fast schedules are for two spatial axes, so a row is given to them as an image of height 1.
Tensor as_image(const Tensor& row) {
  const Shape& s = row.shape();
  return compute(row.name(), {s[0], s[1], 1, s[2]},
                 [&](const Index& i) { return row(i[0], i[1], i[3]); });
}

Tensor as_row(const Tensor& image) {
  const Shape& s = image.shape();
  return compute(image.name(), {s[0], s[1], s[3]},
                 [&](const Index& i) { return image(i[0], i[1], 0, i[2]); });
}

Sizes with_height(Sizes sizes, std::int64_t height) {
  if (!sizes.empty()) sizes.insert(sizes.begin(), height);
  return sizes;
}

Window with_height(const Window& window) {
  return {with_height(window.strides, 1), with_height(window.dilations, 1),
          with_height(window.pads_before, 0), with_height(window.pads_after, 0)};
}

Tensor add_pool(graph::Draft& draft, Kind kind, const Tensor& x, const Sizes& size,
                const Window& window, PoolEdges edges) {
  const Shape shape = ops::pool_shape(x.shape(), {size, window, edges.ceil_mode});
  if (x.rank() == 3) {
    return as_row(
        add_pool(draft, kind, as_image(x), with_height(size, 1), with_height(window), edges));
  }
  return draft.add({.kind = kind,
                    .name = kind == Kind::max_pool ? "max_pool" : "avg_pool",
                    .operands = {x},
                    .window = window,
                    .pool_size = size,
                    .ceil_mode = edges.ceil_mode,
                    .count_padding = edges.count_padding},
                   shape);
}

Tensor add_softmax(graph::Draft& draft, Kind kind, const Tensor& x, int axis) {
  const std::string name = kind == Kind::softmax ? "softmax" : "log_softmax";
  if (axis < -x.rank() || axis >= x.rank()) {
    throw InputError(fmt::format("{} has no axis {} in shape {}", name, axis, text_of(x.shape())));
  }
  return draft.add(
      {.kind = kind, .name = name, .operands = {x}, .axis = axis < 0 ? axis + x.rank() : axis},
      x.shape());
}

}  // namespace

ModelBuilder::ModelBuilder() : draft_(std::make_shared<graph::Draft>()) {}

const graph::Graph& ModelBuilder::graph() const { return draft_->graph; }
void ModelBuilder::label(const std::string& text) { draft_->label = text; }

Tensor ModelBuilder::input(const std::string& name, const Shape& shape, DType type) {
  check_unique(draft_->graph.inputs, name);
  Tensor tensor = placeholder(name, shape, type);
  for (const Expr& size : tensor.shape()) {
    if (size->op == ir::Op::variable) draft_->add_size(Var(size));
  }
  draft_->graph.inputs.push_back({name, draft_->declare(tensor), text_of(tensor.shape())});
  return tensor;
}

Tensor ModelBuilder::constant(const Array& values, const std::string& name) {
  if (values.device() != Device{} || (values.size() != 0 && values.data() == nullptr)) {
    throw InputError(fmt::format("the constant {} must be an array on the cpu", name));
  }
  Tensor tensor = placeholder(name, {values.shape().begin(), values.shape().end()}, values.type());
  draft_->graph.constants[draft_->declare(tensor)] = values;
  return tensor;
}

void ModelBuilder::output(const std::string& name, const Tensor& tensor) {
  check_unique(draft_->graph.outputs, name);
  draft_->graph.outputs.push_back({name, draft_->value_of(tensor), text_of(tensor.shape())});
}

Tensor ModelBuilder::conv(const Tensor& x, const Tensor& weights, const Window& window,
                          std::int64_t groups, std::optional<DType> result) {
  const Shape shape = ops::conv_shape(x.shape(), weights.shape(), {window, groups});
  if (x.rank() == 3)
    return as_row(conv(as_image(x), as_image(weights), with_height(window), groups, result));
  return draft_->add({.kind = Kind::conv,
                      .name = "conv",
                      .operands = {x, weights},
                      .window = window,
                      .groups = groups},
                     shape, result);
}

Tensor ModelBuilder::max_pool(const Tensor& x, const Sizes& size, const Window& window,
                              PoolEdges edges) {
  return add_pool(*draft_, Kind::max_pool, x, size, window, edges);
}

Tensor ModelBuilder::avg_pool(const Tensor& x, const Sizes& size, const Window& window,
                              PoolEdges edges) {
  return add_pool(*draft_, Kind::average_pool, x, size, window, edges);
}

Tensor ModelBuilder::matmul(const Tensor& a, const Tensor& b, std::optional<DType> result) {
  return draft_->add({.kind = Kind::matmul, .name = "matmul", .operands = {a, b}},
                     ops::product_shape({a.shape(), b.shape(), a.type()}), result);
}

Tensor ModelBuilder::softmax(const Tensor& x, int axis) {
  return add_softmax(*draft_, Kind::softmax, x, axis);
}

Tensor ModelBuilder::log_softmax(const Tensor& x, int axis) {
  return add_softmax(*draft_, Kind::log_softmax, x, axis);
}

void ModelBuilder::call(const std::string& name, std::function<Operator(const Target&)> make,
                        const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  const auto is_new = [&](const Tensor& output) {
    return output.definition() && output.definition()->is_input() && !draft_->knows(output) &&
           std::ranges::count(outputs, output) == 1;
  };
  if (!make || outputs.empty() || !std::ranges::all_of(outputs, is_new)) {
    throw InputError(fmt::format(
        "the call of {} needs an operator, and a new placeholder for each of its outputs", name));
  }
  draft_->add({.kind = Kind::custom,
               .name = name,
               .operands = inputs,
               .results = outputs,
               .make = std::move(make)});
}

Var ModelBuilder::size_from(const Tensor& count, const Expr& most) {
  if (count.rank() != 0 || !count.type().is_integer()) {
    throw InputError(fmt::format("a size comes from an integer with no axes, but {} is {} {}",
                                 count.name(), count.type().name(), text_of(count.shape())));
  }
  draft_->add({.kind = Kind::size,
               .name = count.name(),
               .operands = {compute(count.name(), {}, [&] { return cast(i64, count()); })},
               .size = draft_->graph.sizes.size(),
               .most = draft_->in_own_sizes(cast(index_type, most), count.name())});
  Var size(count.name());
  draft_->add_size(size);
  return size;
}

void ModelBuilder::require(const Expr& condition, const std::string& message) {
  const Expr own = draft_->in_own_sizes(cast(boolean, condition), "a requirement");
  if (ir::is_false(own)) throw InputError(message);
  if (!ir::is_true(own)) draft_->graph.requirements.push_back({own, message});
}

}  // namespace warpfold
