// Compiling and calling kernels.

#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "driver/stored.h"
#include "python/arrays.h"
#include "python/autograd.h"
#include "python/interrupts.h"
#include "runtime/arguments.h"
#include "runtime/driver.h"
#include "scheduling/graph.h"

namespace warpfold::python {
namespace {

using Role = runtime::PlanParameter::Role;

struct Compiled {
  Kernel kernel;
  // For a pickle, which holds every variant's code.
  std::function<std::string()> store;
};

// A tensor or a tuple of them, which `arrays` then view.
nb::object allocate_outputs(const runtime::Plan& plan, const Exchange& exchange,
                            std::span<const Argument> inputs, std::vector<Array>& arrays) {
  std::vector<std::vector<std::int64_t>> shapes = runtime::output_shapes(plan, inputs).shapes;
  nb::list tensors;
  for (const runtime::PlanParameter& parameter : plan.parameters) {
    if (parameter.role != Role::output) continue;
    auto [tensor, array] = exchange.allocate(std::move(shapes[arrays.size()]), parameter.type);
    arrays.push_back(std::move(array));
    tensors.append(tensor);
  }
  return shapes.size() == 1 ? nb::object(tensors[0]) : nb::tuple(tensors);
}

nb::object run(const Compiled& self, Exchange& exchange, nb::handle values,
               std::vector<Argument> arguments, int threads) {
  const runtime::Plan& plan = runtime::plan_of(self.kernel);
  const bool inputs_alone = arguments.size() < plan.parameters.size();
  for (std::size_t i = 0; i < std::min(arguments.size(), plan.parameters.size()); ++i) {
    if (inputs_alone || plan.parameters[i].role == Role::input) {
      exchange.realign(arguments[i]);
    } else if (plan.parameters[i].role == Role::output) {
      mark_written(nb::object(values[i]));
    }
  }
  std::vector<Array> outputs;
  nb::object result = nb::none();
  if (inputs_alone) {
    result = allocate_outputs(plan, exchange, arguments, outputs);
    arguments = runtime::with_outputs(plan, arguments, outputs);
  }
  const RunOptions options{.stream = exchange.stream(), .threads = threads};
  exchange.queue([&](const runtime::Allocator& scratch) {
    runtime::run_kernel(self.kernel, arguments, options, scratch);
  });
  return result;
}

nb::object call(const Compiled& self, const nb::args& values, int threads,
                std::optional<std::uintptr_t> stream) {
  refuse_if_differentiated(values, "a kernel");
  Exchange exchange(stream);
  return run(self, exchange, values, exchange.arguments(values), threads);
}

// Calls the kernel that `known` has for this operator, these settings, and the tensors' types,
// devices and shapes. If it has none, `make` is asked for one.
nb::object call_by_name(const nb::dict& known, nb::handle make, nb::handle name, nb::handle inputs,
                        const nb::dict& settings, nb::handle values) {
  if (is_differentiated(values)) {
    const nb::object op =
        nb::module_::import_("warpfold.torch").attr("_DIFFERENTIABLE").attr("get")(name);
    if (op.is_none()) refuse_if_differentiated(values, nb::str(name).c_str());
    return op(*inputs, **settings);
  }
  Exchange exchange;
  std::vector<Argument> arguments = exchange.arguments(values);
  std::string tensors;
  const auto add = [&](auto value) {
    tensors.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  tensors.reserve(64 * arguments.size());
  for (const Argument& x : arguments) {
    if (x.kind != Argument::Kind::tensor) continue;
    add(std::array<int, 5>{static_cast<int>(x.type.kind), x.type.bits,
                           static_cast<int>(x.device.kind), x.device.index,
                           static_cast<int>(x.shape.size())});
    for (const std::int64_t size : x.shape) add(size);
  }
  const nb::tuple key =
      nb::make_tuple(name, nb::tuple(settings.values()), nb::bytes(tensors.data(), tensors.size()));
  nb::object kernel = known.get(key, nb::none());
  if (kernel.is_none()) known[key] = kernel = make(name, inputs, settings);
  return run(nb::cast<const Compiled&>(kernel), exchange, values, std::move(arguments), 0);
}

std::string describe_kernel(const Compiled& self) {
  const runtime::Plan& plan = runtime::plan_of(self.kernel);
  std::string inputs;
  std::string outputs;
  for (const runtime::PlanParameter& parameter : plan.parameters) {
    std::string& list = parameter.role == Role::output ? outputs : inputs;
    list += (list.empty() ? "" : ", ") + parameter.name + ": " + parameter.type.name();
    if (parameter.role != Role::scalar) list += parameter.shape_text;
  }
  return "<Kernel (" + inputs + ") -> (" + outputs + ") on " + Device{plan.device}.name() + ">";
}

Compiled compile_kernel(const Operator& op, const TargetOrName& given, bool emulate, bool verify) {
  const Target target = target_of(given);
  const auto store = [op, target, emulate] {
    if (emulate && target.is_gpu()) throw InputError("an emulated kernel cannot be pickled");
    return driver::store_kernel(op, target);
  };
  return {without_gil([&] { return compile(op, target, {emulate, verify}); }), store};
}

// A copy of the operator that also stores each of `stages`, from the place where it computes them.
// Gives the position of each among the outputs, and how many of those are new.
std::tuple<Operator, std::vector<std::size_t>, std::size_t> storing(
    const Operator& op, const std::vector<Tensor>& stages) {
  if (op.variants().empty()) throw InputError("IR text has no stages to show");
  std::vector<Variant> variants = op.variants();
  std::vector<Tensor> outputs;
  for (const Parameter& parameter : variants[0].parameters) {
    const auto& definition = parameter.tensor.definition();
    if (definition && !definition->is_input()) outputs.push_back(parameter.tensor);
  }
  const std::size_t own = outputs.size();
  std::vector<std::size_t> positions;
  for (const Tensor& stage : stages) {
    for (int i = 0; i < std::ssize(stage.definition()->types); ++i) {
      const Tensor value(stage.definition(), i);
      if (std::ranges::count(outputs, value) == 0) outputs.push_back(value);
    }
    positions.push_back(std::ranges::find(outputs, stage) - outputs.begin());
  }
  for (auto& [schedule, parameters] : variants) {
    schedule = schedule.clone();
    for (const Tensor& added : std::span(outputs).subspan(own)) {
      scheduling::Node& node = const_cast<scheduling::Graph&>(schedule.graph()).at(added);
      node.output = true;
      node.inlined = false;
      parameters.emplace_back(added);
    }
  }
  return {Operator(std::move(variants)), positions, outputs.size() - own};
}

}  // namespace

void bind_kernels(nb::module_& m) {
  nb::class_<Compiled>(m, "Kernel",
                       "A compiled operator. It may be called from many threads at once.")
      .def("__call__", call, "arguments"_a, "threads"_a = 0, "stream"_a = nb::none(),
           nb::sig("def __call__(self, *arguments: object, threads: int = 0, stream: int | None = "
                   "None) -> typing.Any"),
           "Given every argument, it writes the outputs. Given the inputs alone, it returns them.")
      .def("__repr__", describe_kernel)
      .def("__getstate__",
           [](const Compiled& self) {
             const std::string bytes = without_gil(self.store);
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("__setstate__", [](Compiled* self, const nb::bytes& state) {
        std::string bytes(state.c_str(), state.size());
        Kernel kernel = driver::restore_kernel(bytes);
        new (self) Compiled{std::move(kernel), [bytes = std::move(bytes)] { return bytes; }};
      });
  m.def("_call_by_name", call_by_name,
        nb::sig("def _call_by_name(*arguments: object) -> typing.Any"));
  m.def("_storing", storing, "op"_a, "show"_a);
  m.def("_compile", compile_kernel, "op"_a, "target"_a, "emulate"_a, "verify"_a);
  m.def(
      "synchronize",
      [] {
        (nb::gil_scoped_release(), runtime::synchronize_used_devices());
        release_finished_tensors();
      },
      "Waits for every stream of each device in use, and raises if a kernel met an index out of "
      "range.");
}

}  // namespace warpfold::python
