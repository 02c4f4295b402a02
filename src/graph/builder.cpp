// ModelBuilder: checks what it is told, and hands it to the recorder.
#include <fmt/format.h>

#include <algorithm>

#include "graph/indexing.h"
#include "graph/recorder.h"
#include "schedules/operators/convolution/definitions.h"
#include "schedules/operators/products/factors.h"
#include "schedules/operators/rows/softmax.h"
#include "tensor/index.h"
#include "tensor/shapes.h"
#include "warpfold/model.h"

namespace warpfold {
namespace {

using graph::Kind;
using Sizes = std::vector<std::int64_t>;

std::string shape_text(const Tensor& x) { return tensor::text_of(graph::simplified(x.shape())); }

void add_port(std::vector<graph::Graph::Port>& ports, graph::Graph::Port port) {
  if (std::ranges::count(ports, port.name, &graph::Graph::Port::name) > 0) {
    throw InputError("the name " + port.name + " is given twice. Name each input and output once");
  }
  ports.push_back(std::move(port));
}

void check_types(const std::string& op, const Tensor& a, const Tensor& b) {
  if (a.type() == b.type()) return;
  throw InputError(fmt::format("{} takes operands of one type, but was given {} and {}", op,
                               a.type().name(), b.type().name()));
}

int checked_axis(const Tensor& cache, int axis) {
  if (axis >= -cache.rank() && axis < cache.rank()) return axis < 0 ? axis + cache.rank() : axis;
  throw InputError(fmt::format("the cache {} has no axis {}", cache.name(), axis));
}

}  // namespace

ModelBuilder::ModelBuilder() : draft_(std::make_shared<graph::Draft>()) {}

const graph::Graph& ModelBuilder::graph() const { return draft_->graph; }
void ModelBuilder::label(const std::string& text) { draft_->set_label(text); }

Tensor ModelBuilder::input(const std::string& name, const Shape& shape, DType type) {
  draft_->refuse_in_body(name);
  Tensor tensor = placeholder(name, shape, type);
  for (const Expr& size : tensor.shape()) {
    if (size->op == ir::Op::variable) draft_->add_size(Var(size));
  }
  add_port(draft_->graph.inputs, {name, draft_->declare(tensor), shape_text(tensor)});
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
  draft_->refuse_in_body(name);
  Tensor value = draft_->value_of(tensor);
  add_port(draft_->graph.outputs, {name, std::move(value), shape_text(tensor)});
}

Tensor ModelBuilder::state(const std::string& name, const Shape& shape, DType type) {
  draft_->refuse_in_body(name);
  Tensor tensor = placeholder(name, shape, type);
  add_port(draft_->graph.inputs, {name, draft_->declare(tensor), shape_text(tensor), true});
  return tensor;
}

void ModelBuilder::update(const Tensor& state, const Tensor& next) {
  draft_->refuse_in_body(state.name());
  graph::Graph& graph = draft_->graph;
  const auto found =
      std::ranges::find(graph.inputs, draft_->value_of(state), &graph::Graph::Port::value);
  if (found == graph.inputs.end() || !found->is_state) {
    throw InputError(fmt::format("{} is not part of the state. Make it with state", state.name()));
  }
  graph::Graph::Port port = *found;
  if (std::ranges::count(graph.outputs, port.name, &graph::Graph::Port::name) > 0) {
    throw InputError(
        fmt::format("the state {} is updated twice, or has an output's name", port.name));
  }
  const std::string misfit =
      fmt::format("the state {} is {} {}, but its next value is {} {}", port.name,
                  state.type().name(), port.shape_text, next.type().name(), shape_text(next));
  if (next.type() != state.type() || next.rank() != state.rank()) throw InputError(misfit);
  if (next == state) return;
  for (int d = 0; d < state.rank(); ++d) require(next.shape()[d] == state.shape()[d], misfit);
  const bool is_alike = std::ranges::equal(next.shape(), state.shape(), graph::same_size);
  port.value = draft_->value_of(
      is_alike ? next : compute(port.name, state.shape(), [&](const Index& i) { return next(i); }));
  graph.outputs.push_back(std::move(port));
}

void ModelBuilder::state(const Var& length) {
  draft_->refuse_in_body(length.name());
  std::vector<graph::Graph::Size>& sizes = draft_->graph.sizes;
  const auto clashes = [&](const graph::Graph::Size& size) {
    return ir::equal(size.callers, length) ||
           (size.next.defined() && size.callers->name == length->name);
  };
  if (length->type != index_type || std::ranges::any_of(sizes, clashes)) {
    throw InputError(
        fmt::format("the length {} must be a new size, with a name of its own", length->name));
  }
  draft_->add_size(length);
  sizes.back().next = sizes.back().own;
}

void ModelBuilder::update(const Var& length, const Expr& next) {
  draft_->refuse_in_body(length.name());
  const auto is_it = [&](const graph::Graph::Size& size) {
    return ir::equal(size.callers, length);
  };
  const auto size = std::ranges::find_if(draft_->graph.sizes, is_it);
  if (size == draft_->graph.sizes.end() || !size->next.defined()) {
    throw InputError(fmt::format("{} is not part of the state. Add it with state", length->name));
  }
  const Expr own = draft_->in_own_sizes(cast(index_type, next), length->name);
  if (ir::equal(size->next, size->own)) size->next = own;
  if (graph::same_size(size->next, own)) return;
  draft_->graph.requirements.push_back(
      {size->next == own, fmt::format("the caches of length {} must grow alike", length->name)});
}

Tensor ModelBuilder::rows_of(const Tensor& cache, int axis, const Expr& length) {
  axis = checked_axis(cache, axis);
  const Expr& capacity = cache.shape()[axis];
  const Expr fits = draft_->in_own_sizes(length <= capacity, cache.name());
  const std::string message = fmt::format(
      "the cache is full: it has room for {} rows. Reset or truncate the state, or give the model "
      "a larger capacity",
      capacity.to_string());
  if (ir::is_false(fits)) throw InputError(message);
  std::vector<graph::Graph::Requirement>& known = draft_->graph.requirements;
  const auto is_it = [&](const auto& it) {
    return it.bounds_reads && ir::equal(it.condition, fits);
  };
  if (!ir::is_true(fits) && std::ranges::none_of(known, is_it))
    known.push_back({fits, message, true});
  return compute(cache.name(), replaced(cache.shape(), axis, length),
                 [&](const Index& i) { return cache(i); });
}

Tensor ModelBuilder::append(const Tensor& cache, const Tensor& rows, int axis, const Var& length) {
  axis = checked_axis(cache, axis);
  const std::string misfit =
      fmt::format("cannot append {} {} to the cache {}, which is {} {}", rows.type().name(),
                  tensor::text_of(rows.shape()), cache.name(), cache.type().name(),
                  tensor::text_of(cache.shape()));
  if (rows.type() != cache.type() || rows.rank() != cache.rank()) throw InputError(misfit);
  for (int d = 0; d < cache.rank(); ++d) {
    if (d != axis) require(rows.shape()[d] == cache.shape()[d], misfit);
  }
  const Var row = reduce_axis("row", rows.shape()[axis]);
  const Tensor next = compute(cache.name(), cache.shape(), [&](const Index& i) {
    return scatter(Reducer::last(cache.type()), {rows(replaced(i, axis, row)), true}, row,
                   {{i[axis], length + row}}, {.initial = {cache(i), true}})[0];
  });
  Tensor all = rows_of(next, axis, length + rows.shape()[axis]);
  update(length, length + rows.shape()[axis]);
  update(cache, next);
  return all;
}

Tensor ModelBuilder::conv(const Tensor& x, const Tensor& weights, const Window& window,
                          std::int64_t groups, std::optional<DType> result) {
  check_types("conv", x, weights);
  const Tensor y = draft_->add_layer(
      "conv",
      ops::conv_of(x, weights, {.window = window, .groups = groups, .epilogue = {.type = result}}));
  require(x.shape()[1] == weights.shape()[1] * groups,
          y.name() + ": the channels of x must be those of the weights, times the groups");
  require(weights.shape()[0] % groups == 0, y.name() + ": the groups must divide the filters");
  return y;
}

Tensor ModelBuilder::max_pool(const Tensor& x, const Sizes& size, const Window& window,
                              PoolEdges edges) {
  return draft_->add_layer("max_pool", ops::max_pool_of(x, {size, window, edges.ceil_mode}));
}

Tensor ModelBuilder::avg_pool(const Tensor& x, const Sizes& size, const Window& window,
                              PoolEdges edges) {
  return draft_->add_layer(
      "avg_pool", ops::average_pool_of(x, {size, window, edges.ceil_mode, edges.count_padding}));
}

Tensor ModelBuilder::matmul(const Tensor& a, const Tensor& b, std::optional<DType> result) {
  check_types("matmul", a, b);
  return draft_->add_layer("matmul", ops::matmul_of(a, b, result.value_or(a.type())));
}

Tensor ModelBuilder::softmax(const Tensor& x, int axis) {
  return draft_->add_layer("softmax", ops::softmax_of(x, axis, false));
}

Tensor ModelBuilder::log_softmax(const Tensor& x, int axis) {
  return draft_->add_layer("log_softmax", ops::softmax_of(x, axis, true));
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
  draft_->add({.kind = Kind::call,
               .name = name,
               .category = "call",
               .operands = inputs,
               .results = outputs,
               .make = std::move(make)});
}

Var ModelBuilder::size_from(const Tensor& count, const Expr& most) {
  if (count.rank() != 0 || !count.type().is_integer()) {
    throw InputError(fmt::format("a size comes from an integer with no axes, but {} is {} {}",
                                 count.name(), count.type().name(),
                                 tensor::text_of(count.shape())));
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

Var ModelBuilder::run_number() {
  Var number("run");
  draft_->add_size(number);
  draft_->graph.sizes.back().counts_runs = true;
  return number;
}

void ModelBuilder::require(const Expr& condition, const std::string& message) {
  const Expr own = draft_->in_own_sizes(cast(boolean, condition), "a requirement");
  if (ir::is_false(own)) throw InputError(message);
  if (!ir::is_true(own)) draft_->graph.requirements.push_back({own, message});
}

}  // namespace warpfold
