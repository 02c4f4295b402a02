#include "graph/compile/calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "scheduling/reads.h"
#include "tensor/index.h"
#include "warpfold/ops/products.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::graph {
namespace {

constexpr std::array kind_names{"fused",   "conv",        "max_pool", "avg_pool", "matmul",
                                "softmax", "log_softmax", "call",     "size"};

std::string text_of(const Shape& shape) {
  std::string text = "[";
  for (const Expr& size : shape) text += size.to_string() + ",";
  return text + "]";
}

Shape logical_shape(const Tensor& value, ops::Layout layout) {
  Shape shape = value.shape();
  if (layout == ops::Layout::channels_last) {
    std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  }
  return shape;
}

void assume_strides(const Operator& op, std::size_t position, const Shape& strides) {
  if (strides.empty()) return;
  for (Variant variant : op.variants()) {
    variant.schedule.assume_strides(variant.parameters.at(position).tensor, strides);
  }
}

Operator with_scalars(const Operator& op, const std::vector<Var>& scalars) {
  if (scalars.empty()) return op;
  std::vector<Variant> variants = op.variants();
  for (Variant& variant : variants) {
    variant.schedule = variant.schedule.clone();
    for (const Var& scalar : scalars) {
      variant.parameters.emplace_back(scalar);
      variant.schedule.assume(scalar >= 0);
    }
  }
  return Operator(std::move(variants));
}

// The model's requirements that equate the sizes in `used`. A kernel that assumes them needs no
// checks of its indices.
std::vector<Expr> equalities_among(const ir::ExprSet& used, const Graph& graph) {
  const auto is_foreign = [&](const Expr& e) {
    return e->op == ir::Op::variable && !used.contains(e);
  };
  std::vector<Expr> equalities;
  for (const auto& [condition, message] : graph.requirements) {
    if (condition->op == ir::Op::eq && !ir::contains(condition, is_foreign)) {
      equalities.push_back(condition);
    }
  }
  return equalities;
}

Operators from_prepacked(const ops::Prepacked& prepacked, const Target& target) {
  const bool for_host = !target.is_gpu() && target.has_device();
  return {prepacked.run, for_host ? prepacked.pack
                                  : auto_schedule(prepacked.pack.variants()[0].parameters, "cpu")};
}

// Kernels get names of their own for the model's values, so that equal layers are equal.
class CallMaker {
 public:
  CallMaker(const Node& node, bool packs, const Target& target)
      : node_(node), packs_(packs), target_(target) {
    call_.kind = call_.key = kind_names.at(static_cast<std::size_t>(node.kind));
    call_.tensors = node.operands;
  }

  Call run(const Graph& graph, const ValueMap<Place>& places) && {
    if (node_.kind == Kind::custom) return std::move(*this).custom(graph);
    const std::function<Operators()> make = node_.kind == Kind::formula ? formula() : library();
    call_.tensors.insert(call_.tensors.end(), node_.results.begin(), node_.results.end());
    std::vector<Shape> strides;
    for (const Tensor& value : call_.tensors) {
      strides.push_back(strides_of(value, places));
      call_.key += fmt::format(" {}{}{}", value.type().name(), text_of(value.shape()),
                               text_of(strides.back()));
    }
    const ir::ExprSet used = expressions_used(graph, strides);
    const std::vector<Expr> equalities = equalities_among(used, graph);
    call_.key += text_of(equalities);
    call_.make = [make, strides, equalities, scalars = scalars_for(graph, used)] {
      Operators made = make();
      for (std::size_t i = 0; i < strides.size(); ++i) {
        const bool packed = made.pack && i == 1;
        assume_strides(packed ? *made.pack : made.run, packed ? 0 : i, strides[i]);
      }
      for (Variant variant : made.run.variants()) {
        for (const Expr& equality : equalities) variant.schedule.assume(equality);
      }
      made.run = with_scalars(made.run, scalars);
      return made;
    };
    return std::move(call_);
  }

 private:
  Tensor argument_for(const Tensor& value) {
    call_.tensors.push_back(value);
    return placeholder(fmt::format("x{}", call_.tensors.size() - 1), value.shape(), value.type());
  }

  ir::ExprSet expressions_used(const Graph& graph, const std::vector<Shape>& strides) const {
    if (graph.sizes.empty()) return {};
    ir::ExprSet used;
    const auto note = [&](const Expr& e) {
      ir::visit(e, [&](const Expr& part) { used.insert(part); });
    };
    for_each_expr(node_, note);
    for (const Node& guest : node_.guests) std::ranges::for_each(guest.definition.shape, note);
    for (const Shape& list : strides) std::ranges::for_each(list, note);
    for (const Tensor& value : call_.tensors) std::ranges::for_each(value.shape(), note);
    return used;
  }

  // The sizes that the call uses and that cannot be read from its tensors.
  std::vector<Var> scalars_for(const Graph& graph, ir::ExprSet used) {
    // An operator has its own formulas for its result's sizes, in which none need stand alone.
    const std::size_t derived = node_.kind == Kind::formula ? 0 : node_.results.size();
    for (const Tensor& value : std::span(call_.tensors).first(call_.tensors.size() - derived)) {
      for (const Expr& size : value.shape()) used.erase(size);
    }
    std::vector<Var> scalars;
    for (std::size_t i = 0; i < graph.sizes.size(); ++i) {
      if (!used.contains(graph.sizes[i].own)) continue;
      call_.sizes.push_back(i);
      scalars.push_back(graph.sizes[i].own);
    }
    return scalars;
  }

  std::function<Operators()> formula() {
    ValueMap<Tensor> renamed;
    std::vector<Parameter> parameters;
    for (const Tensor& input : inputs_of(node_)) {
      parameters.emplace_back(renamed[input] = argument_for(input));
    }
    const auto add_stage = [&](const Node& stage, const std::string& name) {
      Definition definition = stage.definition;
      definition.name = name;
      scheduling::replace_reads(definition, nullptr, [&](const Expr& read) {
        return renamed.at(tensor::tensor_of(read))(read->args);
      });
      const auto shared = std::make_shared<const Definition>(std::move(definition));
      for (int i = 0; i < std::ssize(stage.results); ++i) renamed[stage.results[i]] = {shared, i};
    };
    for (std::size_t i = 0; i < node_.guests.size(); ++i) {
      add_stage(node_.guests[i], fmt::format("stage{}", i));
    }
    add_stage(node_, "fused");
    for (const Tensor& result : node_.results) parameters.emplace_back(renamed.at(result));
    call_.key += meaning_of(parameters);
    return [parameters, target = target_] { return Operators{auto_schedule(parameters, target)}; };
  }

  ops::Epilogue epilogue_for(const Fringe& fringe, const Shape& shape) {
    call_.key += "|";
    if (!fringe.body.defined()) return {};
    ops::Epilogue epilogue;
    ValueMap<Tensor> renamed;
    const Expr body = ir::rewrite(fringe.body, [&](const Expr& e) {
      if (e->op != ir::Op::read) return e;
      Tensor& input = renamed[tensor::tensor_of(e)];
      if (!input.definition())
        input = epilogue.inputs.emplace_back(argument_for(tensor::tensor_of(e)));
      return input(e->args);
    });
    epilogue.apply = [body, element = fringe.element, axes = fringe.axes](const Expr& value,
                                                                          const Index& index) {
      ir::ExprMap<Expr> values{{element, cast(element->type, value)}};
      for (std::size_t d = 0; d < axes.size(); ++d) values[axes[d]] = cast(index_type, index[d]);
      return ir::substitute(body, values);
    };
    const Tensor element = placeholder("element", shape, fringe.element->type);
    call_.key += meaning_of(
        {compute("fringe", shape, [&](const Index& i) { return epilogue.apply(element(i), i); })});
    return epilogue;
  }

  std::function<Operators()> library() {
    const Node& n = node_;
    const ops::Window& w = n.window;
    call_.key +=
        fmt::format(" {}/{}/{}/{}/{} {} {} {} {} {} {} {} {} {}", fmt::join(w.strides, ","),
                    fmt::join(w.dilations, ","), fmt::join(w.pads_before, ","),
                    fmt::join(w.pads_after, ","), fmt::join(n.pool_size, ","), n.ceil_mode,
                    n.count_padding, n.groups, n.transpose_a, n.transpose_b, n.axis,
                    static_cast<int>(n.layout), static_cast<int>(n.result_layout), packs_);
    const DType type = n.operands[0].type();
    const Shape x = logical_shape(n.operands[0], n.layout);
    const Shape second = n.operands.back().shape();
    const ops::Epilogue before = epilogue_for(n.prologue, x);
    ops::Epilogue after = epilogue_for(n.epilogue, logical_shape(n.results[0], n.result_layout));
    after.type = n.results[0].type();
    if (n.kind == Kind::conv) {
      const ops::ConvOptions options{w, n.groups, n.layout, n.result_layout, before, after};
      return [=, packs = packs_, target = target_] {
        if (!packs) return Operators{ops::conv(x, second, type, options, target)};
        return from_prepacked(ops::prepacked_conv(x, second, type, options, target), target);
      };
    }
    if (n.kind == Kind::matmul) {
      const ops::Factors factors{x, second, type, n.transpose_a, n.transpose_b};
      return [=, packs = packs_, target = target_] {
        if (!packs) return Operators{ops::matmul(factors, target, after)};
        return from_prepacked(ops::prepacked_matmul(factors, target, after), target);
      };
    }
    if (n.is_pool()) {
      const ops::PoolOptions options{n.pool_size, w,      n.ceil_mode, n.count_padding,
                                     n.layout,    before, after};
      return [=, pool = n.kind == Kind::max_pool ? ops::max_pool : ops::average_pool,
              target = target_] { return Operators{pool(x, type, options, target)}; };
    }
    return [=, softmax = n.kind == Kind::softmax ? ops::softmax : ops::log_softmax, axis = n.axis,
            target = target_] { return Operators{softmax(second, type, axis, target)}; };
  }

  // Only its loops can tell what the caller's operator does, and it may use any of their sizes.
  Call custom(const Graph& graph) && {
    call_.tensors.insert(call_.tensors.end(), node_.results.begin(), node_.results.end());
    Operator op = node_.make(target_);
    if (!op.variants().empty()) {
      ir::ExprSet given;
      for (const Parameter& parameter : op.variants()[0].parameters) {
        if (!parameter.tensor.definition()) continue;
        given.insert(parameter.tensor.shape().begin(), parameter.tensor.shape().end());
      }
      std::vector<Var> scalars;
      for (std::size_t i = 0; i < graph.sizes.size() && !node_.constant; ++i) {
        if (given.contains(graph.sizes[i].callers)) continue;
        call_.sizes.push_back(i);
        scalars.push_back(graph.sizes[i].callers);
      }
      op = with_scalars(op, scalars);
    }
    call_.key += op.ir_text();
    for (int v = 0; v < std::ssize(op.variants()); ++v)
      call_.key += emit(op, target_, Format::ir, v);
    call_.make = [op] { return Operators{op}; };
    return std::move(call_);
  }

  const Node& node_;
  bool packs_;
  const Target& target_;
  Call call_;
};

}  // namespace

Call call_for(const Node& node, bool packs, const Graph& graph, const ValueMap<Place>& places,
              const Target& target) {
  return CallMaker(node, packs, target).run(graph, places);
}

Shape strides_of(const Tensor& value, const ValueMap<Place>& places) {
  const auto found = places.find(value);
  if (found == places.end() || is_dense(value.shape(), found->second.strides)) return {};
  return found->second.strides;
}

std::string meaning_of(const std::vector<Parameter>& parameters) {
  std::vector<Tensor> outputs;
  for (const Parameter& parameter : parameters) {
    if (!parameter.tensor.definition()->is_input()) outputs.push_back(parameter.tensor);
  }
  return Schedule(outputs).to_string();
}

}  // namespace warpfold::graph
