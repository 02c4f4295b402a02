// Running a model on Python's tensors, whether it came from a builder or from a file.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "python/bindings.h"
#include "warpfold/model.h"

namespace warpfold::python {

/// Gives the plan for some inputs. It is called without the GIL.
using PlanFinder = std::function<Model(std::span<const Array> inputs)>;

/// `plans_on` is called with the GIL. `outputs` is empty, or has a tensor or None for each output.
std::vector<nb::object> run_model(const std::function<PlanFinder(Device)>& plans_on,
                                  const nb::list& tensors, const nb::list& outputs, State* state,
                                  int threads, std::optional<std::uintptr_t> stream);

void bind_state(nb::module_& m);

}  // namespace warpfold::python
