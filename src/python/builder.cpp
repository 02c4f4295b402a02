// ModelBuilder, and the model that it compiles to. warpfold/_compiled_model.py wraps the latter.
#include <nanobind/stl/tuple.h>

#include <mutex>

#include "graph/compile/lower.h"
#include "graph/compile/weights.h"
#include "graph/graph.h"
#include "python/arrays.h"
#include "python/interrupts.h"
#include "python/model_runs.h"
#include "runtime/fork.h"
#include "runtime/models/network.h"
#include "runtime/models/run_layout.h"
#include "warpfold/model.h"

namespace warpfold::python {
namespace {

using Sizes = std::vector<std::int64_t>;
using Type = std::optional<DType>;

std::string describe_builder(const ModelBuilder& builder) {
  const auto listed = [](const std::vector<graph::Graph::Port>& ports) {
    std::string text;
    for (const graph::Graph::Port& port : ports) {
      text += text.empty() ? "" : ", ";
      text += port.name + ": " + port.value.type().name() + port.shape_text;
    }
    return "(" + text + ")";
  };
  return "<ModelBuilder " + listed(builder.graph().inputs) + " -> " +
         listed(builder.graph().outputs) + ">";
}

// Binds a member whose Window is four keywords, which follow the `others`.
template <class Function, class... Others>
void def_windowed(nb::class_<ModelBuilder>& builder, const char* name, const char* doc,
                  Function function, const Others&... others) {
  builder.def(name, function, others..., "strides"_a = Sizes(), "dilations"_a = Sizes(),
              "pads_before"_a = Sizes(), "pads_after"_a = Sizes(), doc);
}

void bind_layers(nb::class_<ModelBuilder>& builder) {
  def_windowed(
      builder, "conv",
      "Cross-correlates [batch, channels, spatial...] with [filters, channels / groups, "
      "window...]. `result` is the result's type, if it is not the operands'.",
      [](ModelBuilder& self, const Tensor& x, const Tensor& weights, std::int64_t groups,
         Type result, const Sizes& strides, const Sizes& dilations, const Sizes& before,
         const Sizes& after) {
        return self.conv(x, weights, {strides, dilations, before, after}, groups, result);
      },
      "x"_a, "weights"_a, nb::kw_only(), "groups"_a = 1, "result"_a = nb::none());
  def_windowed(
      builder, "conv_transpose",
      "A transposed convolution, by weights of [channels, filters / groups, window...]. Padding "
      "crops the result.",
      [](ModelBuilder& self, const Tensor& x, const Tensor& weights, std::int64_t groups,
         const Sizes& extra, Type result, const Sizes& strides, const Sizes& dilations,
         const Sizes& before, const Sizes& after) {
        return self.conv_transpose(x, weights, {strides, dilations, before, after}, groups, extra,
                                   result);
      },
      "x"_a, "weights"_a, nb::kw_only(), "groups"_a = 1, "output_padding"_a = Sizes(),
      "result"_a = nb::none());
  def_windowed(
      builder, "max_pool", "The maximum of each window. An empty size takes the whole image.",
      [](ModelBuilder& self, const Tensor& x, const Sizes& size, bool ceil_mode,
         const Sizes& strides, const Sizes& dilations, const Sizes& before, const Sizes& after) {
        return self.max_pool(x, size, {strides, dilations, before, after}, {ceil_mode});
      },
      "x"_a, "size"_a, nb::kw_only(), "ceil_mode"_a = false);
  def_windowed(
      builder, "avg_pool", "The mean of each window. An empty size takes the whole image.",
      [](ModelBuilder& self, const Tensor& x, const Sizes& size, bool ceil_mode, bool count_padding,
         const Sizes& strides, const Sizes& dilations, const Sizes& before, const Sizes& after) {
        return self.avg_pool(x, size, {strides, dilations, before, after},
                             {ceil_mode, count_padding});
      },
      "x"_a, "size"_a, nb::kw_only(), "ceil_mode"_a = false, "count_padding"_a = false);
  builder
      .def("matmul", &ModelBuilder::matmul, "a"_a, "b"_a, "result"_a = nb::none(),
           "[..., m, k] by [..., k, n]. The leading axes broadcast.")
      .def("softmax", &ModelBuilder::softmax, "x"_a, "axis"_a = -1, "The softmax along an axis.")
      .def("log_softmax", &ModelBuilder::log_softmax, "x"_a, "axis"_a = -1,
           "The logarithm of the softmax along an axis.");
}

void bind_control(nb::class_<ModelBuilder>& builder) {
  using Tensors = std::vector<Tensor>;
  using Body = std::function<std::tuple<Tensors, Tensors, Expr>(Var, Tensors)>;
  builder.def("branch", &ModelBuilder::branch, "condition"_a, "then"_a, "otherwise"_a,
              "A run computes only the tensors of one function. The condition may read tensors.");
  builder.def(
      "loop",
      [](ModelBuilder& self, const Tensors& initial, const Body& body,
         const std::optional<Expr>& count, const Expr& condition,
         const std::vector<std::vector<int>>& varying_axes) {
        const auto iterate = [&](const Var& i, const Tensors& state) {
          const auto [next, outputs, go_on] = body(i, state);
          return Iteration{next, outputs, go_on};
        };
        const Steps all =
            self.loop(initial, iterate, {count.value_or(Expr()), condition, varying_axes});
        return std::tuple(all.state, all.outputs);
      },
      "initial"_a, "body"_a, nb::kw_only(), "count"_a = nb::none(), "condition"_a = true,
      "varying_axes"_a = std::vector<std::vector<int>>(),
      "A run repeats body(i, state), which returns the next state, outputs to append, and whether "
      "to go on. Returns the last state and all the outputs.");
}

void bind_model_builder(nb::module_& m) {
  nb::class_<ModelBuilder> builder(
      m, "ModelBuilder", constructed_in_python(),
      "Describes a network, for compile(). Write what lies between its layers with compute().");
  builder.def(nb::init<>())
      .def("input", &ModelBuilder::input, "name"_a, "shape"_a, "dtype"_a.sig("f32") = f32,
           "Adds an input. A size may be a Var, or a formula of those that stand alone in a shape.")
      .def(
          "constant",
          [](ModelBuilder& self, nb::handle values, const std::string& name) {
            return self.constant(aligned(Exchange().borrow(values)), name);
          },
          "values"_a, "name"_a = "constant",
          "Adds weights from a CPU tensor, which must not change until compile() returns.")
      .def("output", &ModelBuilder::output, "name"_a, "tensor"_a, "Names a tensor as an output.")
      .def("call", &ModelBuilder::call, "name"_a, "make"_a, "inputs"_a, "outputs"_a,
           "Calls the operator that `make` gives for the target. `outputs` are new placeholders.")
      .def("size_from", &ModelBuilder::size_from, "count"_a, "most"_a,
           "A run-time size with the value of an integer tensor that has no axes.")
      .def("run_number", &ModelBuilder::run_number,
           "A size that counts the model's runs, from 0, for use as a stream of random numbers.")
      .def("require", &ModelBuilder::require, "condition"_a, "message"_a,
           "Makes a run raise InputError unless its sizes meet the condition.")
      .def("state",
           nb::overload_cast<const std::string&, const Shape&, DType>(&ModelBuilder::state),
           "name"_a, "shape"_a, "dtype"_a.sig("f32") = f32,
           "Adds a tensor that stays in a State between runs, and starts as zeros.")
      .def("state", nb::overload_cast<const Var&>(&ModelBuilder::state), "length"_a,
           "Makes a Var a run-time size that stays in the State, and starts as 0.")
      .def("update", nb::overload_cast<const Tensor&, const Tensor&>(&ModelBuilder::update),
           "state"_a, "next"_a, "Leaves a value in that state for the next run.")
      .def("update", nb::overload_cast<const Var&, const Expr&>(&ModelBuilder::update), "length"_a,
           "next"_a, "Leaves a value in that size for the next run.")
      .def("append", &ModelBuilder::append, "cache"_a, "rows"_a, "axis"_a, "length"_a,
           "Adds rows to a cache in place, and their number to its length. Returns all its rows.")
      .def("rows_of", &ModelBuilder::rows_of, "cache"_a, "axis"_a, "length"_a,
           "The first rows of a cache, without copying them.")
      .def("label", &ModelBuilder::label, "text"_a,
           "Names the layers that are added from now on, for profiles and errors.")
      .def("__repr__", describe_builder);
  bind_layers(builder);
  bind_control(builder);
}

std::vector<Array> borrow_all(Exchange& exchange, const nb::list& tensors) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const nb::handle tensor : tensors) arrays.push_back(aligned(exchange.borrow(tensor)));
  return arrays;
}

std::vector<nb::object> run(const Model& model, const nb::list& tensors, const nb::list& outputs,
                            State* state, int threads, std::optional<std::uintptr_t> stream) {
  const auto plans_on = [&](Device) -> PlanFinder {
    return [&](std::span<const Array>) { return model; };
  };
  return run_model(plans_on, tensors, outputs, state, threads, stream);
}

std::vector<LayerProfile> profile(const Model& model, const nb::list& tensors, State* given,
                                  int threads) {
  Exchange exchange;
  const std::vector<Array> inputs = borrow_all(exchange, tensors);
  State state = given != nullptr ? *given : State();
  return without_gil([&] {
    return model.profile(state, inputs, {.stream = exchange.stream(), .threads = threads});
  });
}

// Only the first phase can be laid out without a run.
std::vector<Sizes> output_shapes(const Model& model, const std::vector<Sizes>& shapes) {
  const runtime::Network& network = model.network();
  if (const auto& read = network.plan().phases[0].read) {
    throw InputError("the size " + read->name + " depends on the inputs' values. Run the model");
  }
  if (network.plan().phases[0].jump) throw InputError("it has a loop or a branch. Run the model");
  std::vector<Array> inputs;
  std::int64_t unread = 0;
  for (std::size_t i = 0; i < model.inputs().size(); ++i) {
    inputs.push_back(Array::view(&unread, shapes.at(i), model.inputs()[i].type));
  }
  runtime::RunLayout layout(network.plan(), network.kernels());
  layout.set_sizes(inputs, Sizes(network.plan().kept_sizes.size()));
  layout.phase(0);
  std::vector<Sizes> results;
  for (std::size_t i = 0; i < model.outputs().size(); ++i) {
    results.push_back(layout.shape(inputs.size() + i));
  }
  return results;
}

// Models that are compiled with the same one keep a single copy of the weights that they share.
struct SharedWeights {
  graph::SharedWeights weights;
  runtime::ForkSafeMutex mutex;
};

Model compile_with(const ModelBuilder& builder, const Target& target, const CompileOptions& options,
                   SharedWeights* shared) {
  if (shared == nullptr) return compile(builder, target, options);
  const std::scoped_lock lock(shared->mutex);
  return graph::compile_sharing(builder, target, options, &shared->weights);
}

void bind_network(nb::module_& m) {
  nb::class_<SharedWeights>(m, "_SharedWeights").def(nb::init<>());
  nb::class_<LayerProfile>(m, "LayerProfile", "One kernel call of a model's run.")
      .def_ro("name", &LayerProfile::name, "Its label, or else its stage's name.")
      .def_ro("kind", &LayerProfile::kind, "Such as 'conv', 'matmul' or 'fused'.")
      .def_ro("shape", &LayerProfile::shape, "Of its last result, as that lies in memory.")
      .def_ro("milliseconds", &LayerProfile::milliseconds, "None from the emulator.")
      .def_ro("live_bytes", &LayerProfile::live_bytes, "The activations and workspace in use.")
      .def("__repr__", [](const LayerProfile& layer) {
        const nb::str time =
            layer.milliseconds ? nb::str(", {:.3f} ms").format(*layer.milliseconds) : nb::str("");
        return nb::str("<LayerProfile {}: {} {}{}>")
            .format(layer.name, layer.kind, layer.shape, time);
      });
  nb::class_<Model>(m, "_Network")
      .def(
          "__init__",
          [](Model* self, const ModelBuilder& builder, const TargetOrName& given, bool emulate,
             bool verify, SharedWeights* shared) {
            const Target target = target_of(given);
            new (self) Model(without_gil(
                [&] { return compile_with(builder, target, {emulate, verify}, shared); }));
          },
          "builder"_a, "target"_a, "emulate"_a, "verify"_a, "shared"_a.none() = nb::none())
      .def("inputs", [](const Model& self) { return std::vector(self.inputs()); })
      .def("outputs", [](const Model& self) { return std::vector(self.outputs()); })
      .def("kernels", &Model::kernels)
      .def("weight_bytes", [](const Model& self) { return self.network().weight_bytes(); })
      .def("output_shapes", output_shapes, "shapes"_a)
      .def("profile", profile, "tensors"_a, "state"_a.none(), "threads"_a,
           nb::sig("def profile(self, tensors: list[typing.Any], state: State | None, "
                   "threads: int) -> list[LayerProfile]"))
      .def("run", run, "tensors"_a, "outputs"_a, "state"_a.none(), "threads"_a, "stream"_a.none(),
           nb::sig("def run(self, tensors: list[typing.Any], outputs: list[typing.Any], "
                   "state: State | None, threads: int, stream: int | None) -> list[typing.Any]"));
}

}  // namespace

void bind_builder(nb::module_& m) {
  bind_model_builder(m);
  bind_network(m);
}

}  // namespace warpfold::python
