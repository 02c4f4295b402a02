// The checker, for kernels that other compilers made. warpfold/_checking.py prepares the arguments.
#include <nanobind/stl/pair.h>

#include "python/arrays.h"
#include "python/autograd.h"
#include "python/interrupts.h"
#include "warpfold/check_kernel.h"

namespace warpfold::python {
namespace {

using Extents = std::vector<std::int64_t>;
using Named = std::pair<std::string, nb::object>;

KernelArgument argument_of(const Named& named) {
  const auto& [name, value] = named;
  if (nb::isinstance<nb::tuple>(value)) {
    KernelArgument map(Exchange().borrow(value[0]), name);
    map.box = nb::cast<std::vector<int>>(value[1]);
    map.swizzle_bytes = nb::cast<int>(value[2]);
    return map;
  }
  if (!nb::isinstance<nb::bytes>(value)) return {Exchange().borrow(value), name};
  const auto bytes = nb::borrow<nb::bytes>(value);
  KernelArgument argument(std::span(static_cast<const std::byte*>(bytes.data()), bytes.size()));
  argument.name = name;
  return argument;
}

}  // namespace

void bind_foreign(nb::module_& m) {
  m.def(
      "_check_kernel",
      [](const nb::bytes& code, const std::optional<TargetOrName>& target, const Extents& grid,
         const Extents& block, const std::vector<Named>& named, std::int64_t shared_bytes,
         const std::string& name, std::uint64_t seed) {
        std::vector<KernelArgument> arguments;
        for (const Named& argument : named) arguments.push_back(argument_of(argument));
        const std::string_view text(code.c_str(), code.size());
        const KernelCheckOptions options{.shared_bytes = shared_bytes, .name = name, .seed = seed};
        // Machine code does not say which of its pointers it writes through.
        for (const auto& [label, value] : named)
          mark_written(nb::isinstance<nb::tuple>(value) ? value[0] : value);
        return without_gil([&] {
          return target ? check_kernel(text, target_of(*target), grid, block, arguments, options)
                        : check_kernel(text, grid, block, arguments, options);
        });
      },
      "code"_a, "target"_a.none(), "grid"_a, "block"_a, "arguments"_a, "shared_bytes"_a, "name"_a,
      "seed"_a,
      "Each argument is a name, with a tensor, the bytes of a value, or for a tensor map a tuple "
      "of a tensor, a box and a swizzle.");
  m.def(
      "_empty_launch",
      [] { return CheckReport{.ran_on = CheckReport::RanOn::emulator, .ok = true}; },
      "The report of a launch with no blocks.");
  m.def(
      "_relabel",
      [](CheckReport& report, const std::string& target, const std::string& note) {
        report.target = target;
        for (Fault& fault : report.faults) fault.message += note;
      },
      "report"_a, "target"_a, "note"_a, "Names the report's target, and adds to each fault.");
}

}  // namespace warpfold::python
