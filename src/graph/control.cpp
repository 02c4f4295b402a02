// ModelBuilder's loops and branches.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>

#include "graph/indexing.h"
#include "graph/recorder.h"
#include "tensor/index.h"
#include "warpfold/model.h"

namespace warpfold {
namespace {

using graph::Control;
using graph::Graph;
using Tensors = std::vector<Tensor>;

// What a loop and a branch share as they are recorded. Its expressions are in the graph's own
// sizes.
class ControlDraft {
 public:
  ControlDraft(ModelBuilder& builder, graph::Draft& draft, const std::string& kind)
      : name(draft.name_or(kind)), builder_(builder), draft_(draft) {}

  // A condition or a count, which the host reads from the device if it has to.
  Expr on_host(const Expr& e) const {
    if (!ir::contains(e, ir::Op::read)) return draft_.in_own_sizes(e, name);
    const Tensor value = compute(name, {}, [&] { return max(cast(i64, e), 0); });
    const Expr size = own(builder_.size_from(value, highest(index_type)));
    return e.type().is_bool() ? size != 0 : size;
  }

  Expr own(const Expr& size) const { return draft_.in_own_sizes(size, name); }
  std::size_t count_sizes() const { return draft_.graph.sizes.size(); }

  struct Size {
    std::size_t position;
    Var own;
    Var callers;
  };
  Size add_size(const std::string& size_name) const {
    draft_.add_size(Var(size_name));
    return {count_sizes() - 1, draft_.graph.sizes.back().own, draft_.graph.sizes.back().callers};
  }

  // In the caller's sizes. Undefined if it uses any but the graph's first `count`.
  Expr from_first(std::size_t count, const Expr& size) const {
    ir::ExprMap<Expr> callers;
    for (const Graph::Size& known : std::span(draft_.graph.sizes).first(count)) {
      callers[known.own] = known.callers;
    }
    const auto is_later = [&](const Expr& e) {
      return e->op == ir::Op::variable && !callers.contains(e);
    };
    return ir::contains(size, is_later) ? Expr() : ir::substitute(size, callers);
  }

  void add_output(const Tensor& tensor) const {
    const Tensor value = draft_.value_of(tensor);
    draft_.graph.outputs.push_back({value.name(), value});
  }

  Tensor add_result(const Shape& shape, DType type) {
    Tensor result = placeholder(name, shape, type);
    node.results.push_back(draft_.declare(result));
    return result;
  }

  void finish() {
    for (Control::Body& body : control.bodies) {
      body.graph.sizes = draft_.graph.sizes;
      for (const Graph::Port& input : body.graph.inputs) {
        if (std::ranges::count(node.results, input.value) == 0)
          node.operands.push_back(input.value);
      }
    }
    node.name = name;
    node.control = std::make_shared<const Control>(std::move(control));
    draft_.graph.nodes.push_back(std::move(node));
  }

  const std::string name;
  graph::Node node{.kind = graph::Kind::control};
  Control control;

 private:
  ModelBuilder& builder_;
  graph::Draft& draft_;
};

std::string describe(const Tensor& tensor) {
  return tensor.type().name() + " " + tensor::text_of(graph::simplified(tensor.shape()));
}

// Gives the loop a result that holds this output of all its iterations. `known` sizes were there
// before the loop, and `trips` is its number of iterations if that is one of their formulas.
Tensor collect(ControlDraft& loop, const Tensor& output, std::size_t known, const Expr& trips) {
  Control::Body& body = loop.control.bodies[0];
  const Shape& given = output.shape();
  const auto add_size = [&] {
    ControlDraft::Size size = loop.add_size("collected");
    loop.control.first_sizes.push_back({size.position, 0});
    return size;
  };
  const ControlDraft::Size rows = add_size();
  body.sizes.push_back({rows.position, rows.own + given[0]});
  const Expr total = trips.defined() ? loop.from_first(known, trips * given[0]) : Expr();
  Shape shape{total.defined() ? total : rows.callers};
  for (const Expr& each : part(given, 1)) {
    if (shape.emplace_back(loop.from_first(known, each)).defined()) continue;
    const ControlDraft::Size size = add_size();
    shape.back() = size.callers;
    body.sizes.push_back({size.position, select(given[0] == 0, size.own, each)});
    body.graph.requirements.push_back(
        {rows.own == 0 || given[0] == 0 || size.own == each,
         loop.name + ": an output must keep its shape from one iteration to the next"});
  }
  Tensor result = loop.add_result(shape, output.type());
  body.destinations.push_back(
      {loop.node.results.back(), rows.own * graph::element_count(part(given, 1))});
  return result;
}

}  // namespace

Tensors ModelBuilder::branch(const Expr& condition, const std::function<Tensors()>& then,
                             const std::function<Tensors()>& otherwise) {
  ControlDraft branch(*this, *draft_, "branch");
  branch.control.condition = branch.on_host(cast(boolean, condition));
  if (const auto taken = branch.control.condition.constant())
    return *taken != 0 ? then() : otherwise();

  const std::size_t known = branch.count_sizes();
  std::vector<Control::Body>& bodies = branch.control.bodies;
  std::vector<Tensors> given;
  for (const auto* body : {&then, &otherwise}) {
    bodies.push_back({draft_->record_body([&] {
      for (const Tensor& tensor : given.emplace_back((*body)())) branch.add_output(tensor);
    })});
  }
  if (given[0].size() != given[1].size()) {
    throw InputError(fmt::format("one side of {} gives {} tensors, and the other {}", branch.name,
                                 given[0].size(), given[1].size()));
  }
  Tensors results;
  for (std::size_t i = 0; i < given[0].size(); ++i) {
    const Tensor& a = bodies[0].graph.outputs[i].value;
    const Tensor& b = bodies[1].graph.outputs[i].value;
    if (a.type() != b.type() || a.rank() != b.rank()) {
      throw InputError(fmt::format("one side of {} gives {} where the other gives {}", branch.name,
                                   describe(given[0][i]), describe(given[1][i])));
    }
    Shape shape;
    for (int d = 0; d < a.rank(); ++d) {
      const bool is_alike = graph::same_size(a.shape()[d], b.shape()[d]);
      if (shape.emplace_back(is_alike ? branch.from_first(known, a.shape()[d]) : Expr()).defined())
        continue;
      const ControlDraft::Size size = branch.add_size("taken");
      shape.back() = size.callers;
      bodies[0].sizes.push_back({size.position, a.shape()[d]});
      bodies[1].sizes.push_back({size.position, b.shape()[d]});
    }
    results.push_back(branch.add_result(shape, a.type()));
    for (Control::Body& body : bodies) body.destinations.push_back({branch.node.results.back()});
  }
  branch.finish();
  return results;
}

Steps ModelBuilder::loop(const Tensors& initial,
                         const std::function<Iteration(const Var&, const Tensors&)>& body,
                         const LoopOptions& options) {
  ControlDraft loop(*this, *draft_, "loop");
  Control& control = loop.control;
  if (options.count.defined() && !options.count.type().is_integer()) {
    throw InputError(fmt::format("the count of {} must be an integer", loop.name));
  }
  if (options.varying_axes.size() > initial.size()) {
    throw InputError(
        fmt::format("{} has varying axes for more tensors than its state has", loop.name));
  }
  const Expr count =
      options.count.defined() ? loop.on_host(cast(index_type, options.count)) : Expr();
  const Expr enters = loop.on_host(cast(boolean, options.condition));
  for (const Tensor& first : initial) loop.node.operands.push_back(draft_->value_of(first));
  control.carried = initial.size();

  const std::size_t known = loop.count_sizes();
  const ControlDraft::Size iteration = loop.add_size("iteration");
  control.first_sizes.push_back({iteration.position, 0});
  control.condition = count.defined() ? iteration.own < count : Expr(true);
  Steps all;
  std::map<std::pair<std::size_t, int>, std::size_t> varying;
  for (std::size_t i = 0; i < initial.size(); ++i) {
    Shape shape = initial[i].shape();
    for (const int axis :
         i < options.varying_axes.size() ? options.varying_axes[i] : std::vector<int>()) {
      if (axis < 0 || axis >= initial[i].rank() || varying.contains({i, axis})) {
        throw InputError(
            fmt::format("{} has no axis {}, or it is named twice", initial[i].name(), axis));
      }
      const ControlDraft::Size size = loop.add_size("carried");
      control.first_sizes.push_back({varying[{i, axis}] = size.position, loop.own(shape[axis])});
      shape[axis] = size.callers;
    }
    all.state.push_back(loop.add_result(shape, initial[i].type()));
  }

  Control::Body repeated{.sizes = {{iteration.position, iteration.own + 1}}};
  Expr goes_on;
  repeated.graph = draft_->record_body([&] {
    if (count.defined()) draft_->graph.requirements.push_back({control.condition, loop.name, true});
    const Iteration one = body(iteration.callers, all.state);
    if (one.state.size() != initial.size()) {
      throw InputError(fmt::format("{} has {} tensors of state, and its body returns {}", loop.name,
                                   initial.size(), one.state.size()));
    }
    goes_on = loop.on_host(cast(boolean, one.go_on));
    for (std::size_t i = 0; i < initial.size(); ++i) {
      const Tensor& old = all.state[i];
      const Tensor& next = one.state[i];
      const std::string misfit = fmt::format("{} cannot carry {} in place of {}", loop.name,
                                             describe(next), describe(old));
      if (next.type() != old.type() || next.rank() != old.rank()) throw InputError(misfit);
      if (next == old) continue;
      for (int d = 0; d < next.rank(); ++d) {
        if (varying.contains({i, d})) {
          repeated.sizes.push_back({varying[{i, d}], loop.own(next.shape()[d])});
        } else {
          require(next.shape()[d] == old.shape()[d], misfit + ". Name the axis as a varying one");
        }
      }
      loop.add_output(next);
      repeated.destinations.push_back({loop.node.results[i]});
    }
    for (const Tensor& output : one.outputs) {
      if (output.rank() == 0)
        throw InputError(output.name() + " needs an axis to be appended along");
      loop.add_output(output);
    }
  });

  const bool may_stop = !ir::is_true(enters) || !ir::is_true(goes_on);
  if (may_stop) {
    const ControlDraft::Size going = loop.add_size("going");
    control.first_sizes.push_back({going.position, enters});
    repeated.sizes.push_back({going.position, goes_on});
    control.condition = control.condition && going.own != 0;
  }
  const std::vector<Graph::Port> outputs = repeated.graph.outputs;
  const std::size_t updated = repeated.destinations.size();
  control.bodies.push_back(std::move(repeated));
  const Expr trips = may_stop || !count.defined() ? Expr() : max(count, 0);
  for (const Graph::Port& output : std::span(outputs).subspan(updated)) {
    all.outputs.push_back(collect(loop, output.value, known, trips));
  }
  loop.finish();
  return all;
}

}  // namespace warpfold
