#include "runtime/models/input_packer.h"

#include <fmt/format.h>

#include "runtime/arrays/layout.h"
#include "runtime/driver.h"
#include "runtime/module.h"

namespace warpfold::runtime {

const std::optional<Kernel>& InputPacker::kernel_for(DType type, std::size_t rank) {
  const Known* found =
      known_.find([&](const Known& it) { return it.type == type && it.rank == rank; });
  return (found != nullptr ? *found : known_.add(Known{type, rank, source_(type, rank)})).kernel;
}

void InputPacker::pack(std::string_view name, const Array& input, void* to,
                       const RunOptions& options) {
  Context& context = context_of(input.device());
  if (!input.is_conjugated()) {
    if (layout_of(input).row_major()) {
      return context.copy(to, input.data(), input.size() * input.type().bytes(),
                          options.stream.handle());
    }
    if (const std::optional<Kernel>& kernel = kernel_for(input.type(), input.shape().size())) {
      std::array<Argument, 2> arguments{input, input};
      arguments[1].data = to;
      arguments[1].strides = nullptr;
      arguments[1].read_only = false;
      return run_layer(*kernel, name, arguments, options);
    }
  }
  if (context.capturing(options.stream.handle())) {
    throw InputError(fmt::format(
        "a graph cannot capture the copy that the input {} needs. Pass a row-major array", name));
  }
  Array::view(to, input.shape(), input.type(), input.device()).copy_from(input);
}

}  // namespace warpfold::runtime
