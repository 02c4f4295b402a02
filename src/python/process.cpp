// What concerns the whole process: signals, forks, memory and the number of threads.
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <string>
#include <string_view>

#include "python/interrupts.h"
#include "runtime/cpu/threads.h"
#include "runtime/fork.h"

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

// LLVM's initialisers lie all through the library, so loading it leaves over 20 MiB of code mapped
// that will never run again. Any page that is needed comes back from the file.
int release_startup_code(dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) {
  if (!std::string_view(library->dlpi_name).ends_with("/libwarpfold.so")) return 0;
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0) continue;
    const std::uintptr_t page = getpagesize();
    const std::uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    const std::uintptr_t first = (start + page - 1) / page * page;
    const std::uintptr_t end = (start + segment.p_memsz) / page * page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
  return 1;
}

}  // namespace

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

bool signal_raised() {
  const nb::gil_scoped_acquire held;
  return PyErr_CheckSignals() != 0;
}

void bind_process(nb::module_& m) {
  dl_iterate_phdr(release_startup_code, nullptr);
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
