// Long work that runs without the GIL, and that Ctrl-C can stop.
#pragma once

#include <optional>

#include "python/bindings.h"
#include "runtime/interrupt.h"

namespace warpfold::python {

/// Only that thread runs Python's signal handlers.
bool on_main_thread();
/// Takes the GIL to run them. Returns true, with Python's error set, if one raised.
bool signal_raised();

/// Call it with the GIL. It raises what a signal handler does, such as KeyboardInterrupt.
template <class Work>
auto without_gil(const Work& work) {
  try {
    std::optional<runtime::Interruptible> scope;
    if (on_main_thread()) scope.emplace(signal_raised);
    const nb::gil_scoped_release released;
    return work();
  } catch (const runtime::Interrupted&) {
    throw nb::python_error();
  }
}

}  // namespace warpfold::python
