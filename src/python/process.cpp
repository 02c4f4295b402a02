// What concerns the whole process: signals, forks and the number of threads.
#include <string>

#include "python/interrupts.h"
#include "runtime/fork.h"
#include "runtime/threads.h"

namespace warpfold::python {
namespace {

unsigned long main_thread = 0;

void set_threads(int threads) {
  if (threads < 0) {
    throw InputError("cannot run on " + std::to_string(threads) +
                     " threads. Ask for 1 or more, or 0 for all");
  }
  runtime::limit_default_threads(threads);
}

}  // namespace

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

bool signal_raised() {
  const nb::gil_scoped_acquire held;
  return PyErr_CheckSignals() != 0;
}

void bind_process(nb::module_& m) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  // A compile on the main thread takes the GIL now and then, so a fork must wait without it.
  runtime::leave_forks_to_caller();
  const auto in_child = [] {
    runtime::after_fork();
    main_thread = PyThread_get_thread_ident();
  };
  nb::module_::import_("os").attr("register_at_fork")(
      "before"_a = nb::cpp_function(runtime::before_fork, WithoutGil()),
      "after_in_parent"_a = nb::cpp_function(runtime::after_fork),
      "after_in_child"_a = nb::cpp_function(in_child));

  m.def("set_threads", set_threads, "threads"_a,
        "Limits the CPU threads of every call and compile that does not name a number. 0, the "
        "default, means one a core.");
}

}  // namespace warpfold::python
