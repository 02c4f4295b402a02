#include "python/model_runs.h"

#include <mutex>

#include "python/arrays.h"
#include "python/autograd.h"
#include "python/interrupts.h"
#include "runtime/models/network.h"

namespace warpfold::python {

std::vector<nb::object> run_model(const std::function<PlanFinder(Device)>& plans_on,
                                  const nb::list& tensors, const nb::list& outputs, State* state,
                                  int threads, std::optional<std::uintptr_t> stream) {
  refuse_if_differentiated(tensors, "a model");
  refuse_if_differentiated(outputs, "a model");
  Exchange exchange(stream);
  std::vector<Array> inputs;
  for (const nb::handle tensor : tensors) inputs.push_back(aligned(exchange.borrow(tensor)));
  runtime::RunHooks hooks;
  std::vector<Array> arrays;
  for (const nb::handle tensor : outputs) {
    hooks.is_bound.push_back(!tensor.is_none());
    arrays.push_back(tensor.is_none() ? Array() : exchange.borrow(tensor));
    if (!tensor.is_none()) mark_written(tensor);
  }
  const PlanFinder plan_for = plans_on(exchange.device());
  exchange.queue([&](const runtime::Allocator& scratch) {
    std::unique_lock<runtime::ForkSafeMutex> turn;
    if (state != nullptr) {
      hooks.state = &state->store();
      turn = std::unique_lock(hooks.state->planning);
    }
    const Model model = plan_for(inputs);
    hooks.scratch = scratch;
    if (model.device().kind == exchange.device().kind) hooks.outputs = exchange.allocator();
    model.network().run(inputs, arrays, {.stream = exchange.stream(), .threads = threads}, hooks);
  });
  std::vector<nb::object> results;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const bool is_bound = i < hooks.is_bound.size() && hooks.is_bound[i];
    results.push_back(is_bound ? nb::object(outputs[i]) : exchange.give(arrays[i]));
  }
  return results;
}

void bind_state(nb::module_& m) {
  nb::class_<State>(m, "State", constructed_in_python(),
                    "What a model keeps between runs for one sequence, or one batch of them.")
      .def(nb::init<>())
      .def("reset", &State::reset, WithoutGil(),
           "Starts again from zeros, after which the batch may have another size.")
      .def("copy", &State::clone, WithoutGil(), "A state of its own that goes on from this point.")
      .def("__copy__", &State::clone, WithoutGil())
      .def(
          "__deepcopy__",
          [](const State& self, nb::handle) { return without_gil([&] { return self.clone(); }); },
          "memo"_a)
      .def_prop_ro(
          "length", [](const State& self) { return without_gil([&] { return self.length(); }); },
          "The rows in its longest cache.")
      .def("truncate", &State::truncate, "length"_a, WithoutGil(),
           "Forgets the rows of each cache from this one on.")
      .def("names", &State::names, WithoutGil(), "Those of the tensors that it holds.")
      .def(
          "get",
          [](const State& self, const std::string& name) {
            return Exchange().give(without_gil([&] { return self.get(name); }));
          },
          "name"_a, nb::sig("def get(self, name: str) -> Array"),
          "A copy of a tensor. A cache has its whole capacity.")
      .def(
          "set",
          [](State& self, const std::string& name, nb::handle values) {
            const Array array = aligned(Exchange().borrow(values));
            without_gil([&] { self.set(name, array); });
          },
          "name"_a, "values"_a, "Copies a tensor in, as for a first value other than zeros.")
      .def("__repr__", [](const State& self) {
        const auto [names, length] =
            without_gil([&] { return std::pair(self.names(), self.length()); });
        return nb::str("<State of {} tensors, length {}>").format(names.size(), length);
      });
}

}  // namespace warpfold::python
